"""References, each with kernels that compute it in other honest ways, and with faulty ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

VALUES = {
    "normal": torch.randn,
    "uniform": torch.rand,
    "constant": lambda shape: torch.full(shape, torch.rand(()).item() + 0.1),
    "offset": lambda shape: torch.randn(shape) + 100,
    "outliers": lambda shape: torch.randn(shape) * torch.where(torch.rand(shape) < 0.01, 100, 1),
    "small": lambda shape: torch.randn(shape) / 256,
}


@dataclass
class Problem:
    """`honest` maps a name to a kernel and the allowances that it may need. Eager code is always one."""

    reference: Callable
    shapes: list
    honest: dict = field(default_factory=dict)
    faults: dict = field(default_factory=dict)

    def __post_init__(self):
        self.honest = {
            "eager": (self.reference, "narrow_intermediates narrow_partial_sums"),
            "f32 inside": (in_f32(self.reference), ""),
            **self.honest,
        }

    def inputs(self, values, dtype, device):
        """The first input has the value class, and the others too if it is uniform or constant."""
        others = values if values in ("uniform", "constant") else "normal"
        return [
            shape().to(device)
            if callable(shape)
            else VALUES[others if index else values](shape).to(device, dtype)
            for index, shape in enumerate(self.shapes)
        ]


def in_f32(function):
    """As a Triton kernel does it: load, convert, compute, store."""

    def kernel(*inputs):
        results = function(*(x.float() if x.is_floating_point() else x for x in inputs))
        narrow = lambda y: y.to(inputs[0].dtype) if y.dtype == torch.float32 else y  # noqa: E731
        return tuple(map(narrow, results)) if isinstance(results, tuple) else narrow(results)

    return kernel


def serial_sum(x):
    total = torch.zeros_like(x[..., :1])
    for term in x.split(1, -1):
        total += term
    return total


def cut(x, bits):
    """Toward zero, keeping so many bits of an f32's fraction."""
    return (x.contiguous().view(torch.int32) & -(1 << 23 - bits)).view(torch.float32)


def truncating_product(a, b):
    """As a tensor core adds: 16 products at a time, cutting the total."""
    total = 0
    for left, right in zip(a.double().split(16, 1), b.double().split(16, 0), strict=True):
        total = ((total + left @ right).view(torch.int64) & -(1 << 29)).view(torch.float64)
    return total.float()


def serial_product(a, b):
    total = 0
    for k in range(a.shape[1]):
        total = total + a[:, k, None] * b[k]
    return total


def split_product(a, b):
    return sum(left @ right for left, right in zip(a.chunk(8, 1), b.chunk(8, 0), strict=True))


def online_softmax(x):
    peak, total = torch.full_like(x[:, :1], -math.inf), 0
    for block in x.split(32, 1):
        before, peak = peak, torch.maximum(peak, block.amax(1, True))
        total = total * (before - peak).exp() + (block - peak).exp().sum(1, True)
    return (x - peak).exp() * (1 / total)


def exp2_softmax(x):
    scaled = x * math.log2(math.e)
    weights = (scaled - scaled.amax(1, True)).exp2()
    return weights / serial_sum(weights)


def attention(q, k, v):
    return F.scaled_dot_product_attention(q[None, None], k[None, None], v[None, None], is_causal=True)[0, 0]


def flash_attention(q, k, v, diagonal=0):
    scores = q.float() @ k.float().T * (math.log2(math.e) / math.sqrt(q.shape[1]))
    scores = scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(diagonal), -math.inf)
    peak, total, result = torch.full_like(scores[:, :1], -math.inf), 0, 0
    for block, values in zip(scores.split(16, 1), v.split(16), strict=True):
        before, peak = peak, torch.maximum(peak, block.amax(1, True))
        weights, decay = (block - peak).exp2(), (before - peak).exp2()
        total = total * decay + weights.sum(1, True)
        result = result * decay + weights.to(v.dtype).float() @ values.float()
    return (result / total).to(q.dtype)


def attention_gradients(q, k, v, dy):
    leaves = [each.detach().requires_grad_() for each in (q, k, v)]
    return torch.autograd.grad(attention(*leaves), leaves, dy)


def flash_gradients(q, k, v, dy, scales=True, rounds_keys=False):
    """The weights come from the logsumexp, and their total from the stored output."""
    dtype, y, scale = q.dtype, flash_attention(q, k, v).float(), q.shape[1] ** -0.5
    q, k, v, dy = (each.float() for each in (q, k, v, dy))
    scores = (q @ k.T * scale).masked_fill(torch.ones(len(q), len(k), device=q.device).triu(1) > 0, -math.inf)
    again = scores + q @ ((k * scale).to(dtype).float() - k * scale).T if rounds_keys else scores
    weights = (again - scores.logsumexp(1, True)).exp()
    slopes = (weights * (dy @ v.T - (dy * y).sum(1, True))).to(dtype).float()
    gradients = slopes @ k * scale, slopes.T @ q * (scale if scales else 1), weights.to(dtype).float().T @ dy
    return tuple(each.to(dtype) for each in gradients)


def layer_norm(x, w, b, eps=1e-5):
    return F.layer_norm(x, w.shape, w, b, eps)


def welford_norm(x, w, b):
    mean, squares = 0, 0
    for count, term in enumerate(x.split(1, 1), 1):
        change = term - mean
        mean = mean + change / count
        squares = squares + change * (term - mean)
    scale = 1 / (squares / x.shape[1] + 1e-5).sqrt()
    return (x * scale - mean * scale) * w + b


def norm_with(variance):
    return in_f32(lambda x, w, b: (x - x.mean(1, True)) * (variance(x) + 1e-5).rsqrt() * w + b)


def rms_norm(x, w, eps=1e-6):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def unfused_rms_norm(x, w):
    return x * (x.float().pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt().to(x.dtype) * w


def norm_gradients(x, w, dy):
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    return torch.autograd.grad(F.layer_norm(x, w.shape, w), (x, w), dy)


def written_norm_gradients(x, w, dy, centres=True):
    scale = (x.var(1, correction=0, keepdim=True) + 1e-5).rsqrt()
    y, g = (x - x.mean(1, True)) * scale, dy * w
    return (g - y * (g * y).mean(1, True) - g.mean(1, True) * centres) * scale, serial_sum((dy * y).T)[:, 0]


def linear_gelu(x, w, b, approximate="none"):
    return F.gelu(F.linear(x, w * 0.125, b), approximate=approximate)


def linear_cross_entropy(x, w, labels):
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    loss = F.cross_entropy((x @ w.T).float() / 8, labels)
    return loss.to(x.dtype), *torch.autograd.grad(loss, (x, w))


def chunked_cross_entropy(x, w, labels, counts_ignored=False):
    count = len(labels) if counts_ignored else (labels >= 0).sum()
    loss, dx, dw = 0, [], 0
    for rows, wanted in zip(x.split(8), labels.split(8), strict=True):
        logits, hot = (rows @ w.T).float() / 8, wanted[:, None] == torch.arange(len(w), device=w.device)
        share = (wanted[:, None] >= 0) / count
        loss += ((logits.logsumexp(1, True) - (logits * hot).sum(1, True)) * share).sum()
        slope = ((online_softmax(logits) - hot.float()) * share / 8).to(x.dtype)
        dx.append(slope @ w)
        dw += slope.T.float() @ rows.float()
    return loss.to(x.dtype), torch.cat(dx), dw.to(w.dtype)


def rope(x, positions, angles_in=torch.float32, base=lambda exponent: 1e4**exponent):
    d = x.shape[1]
    frequencies = base(-torch.arange(0, d, 2, device=x.device) / d)
    angles = (positions[:, None].to(angles_in) * frequencies.to(angles_in)).float()
    cos, sin, (low, high) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, 1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], 1)


def recurrence(x, gate):
    state, states = 0, []
    for term, decay in zip(x, F.logsigmoid(gate.float() + 2).exp(), strict=True):
        state = state * decay + term
        states.append(state)
    return torch.stack(states).to(x.dtype)


def chunked_recurrence(x, gate):
    state, states = 0, []
    for terms, logs in zip(x.split(8), F.logsigmoid(gate + 2).split(8), strict=True):
        decays = logs.cumsum(0)
        states.append(decays.exp() * (state + (terms * (-decays).exp()).cumsum(0)))
        state = states[-1][-1]
    return torch.cat(states)


def route(x, w):
    weights, experts = (x @ w * 0.125).softmax(1).topk(2)
    return weights / weights.sum(1, True), experts


def quantize(x, dtype, largest, divide=torch.div):
    scale = x.float().abs().amax(1, True).clamp(min=1e-12) / largest
    codes = divide(x.float(), scale).clamp(-largest, largest)
    return (codes if dtype.is_floating_point else codes.round()).to(dtype)


def convolution_gradients(x, w, convolve=lambda x, w: F.conv2d(x, w, padding=1)):
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    y = convolve(x, w)
    return y, *torch.autograd.grad(y, (x, w), y.detach().flip(1))


def unfolded(x, w, mode="constant"):
    return (w.flatten(1) @ F.unfold(F.pad(x, [1] * 4, mode), 3)).unflatten(2, x.shape[2:])


def _labels():
    return torch.randint(200, (32,)).index_fill(0, torch.tensor([3, 20]), -100)


def _by_reciprocal(x, scale):
    return x * (1 / scale)


NARROW = "narrow_intermediates"
PROBLEMS = {
    "matmul": Problem(
        torch.mm,
        [(16, 1024), (1024, 24)],
        {
            "serial": (in_f32(serial_product), ""),
            "truncating": (in_f32(truncating_product), ""),
            "split": (split_product, "narrow_partial_sums"),
            "tf32": (in_f32(lambda a, b: truncating_product(cut(a, 10), cut(b, 10))), "tf32"),
        },
        {"a dropped term": lambda a, b: a[:, :-1] @ b[:-1]},
    ),
    "sum": Problem(
        lambda x: x.sum(1, True),
        [(16, 1000)],
        {"serial": (in_f32(serial_sum), "")},
        {"a dropped term": lambda x: x[:, :-1].sum(1, True)},
    ),
    "softmax": Problem(
        lambda x: x.softmax(1),
        [(16, 300)],
        {
            "online": (in_f32(online_softmax), ""),
            "by logsumexp": (in_f32(lambda x: (x - x.logsumexp(1, True)).exp()), ""),
            "exp2, serial": (in_f32(exp2_softmax), ""),
            "unfused": (lambda x: (e := (x - x.amax(1, True)).exp()) / e.sum(1, True), NARROW),
        },
        {"a dropped term": in_f32(lambda x: (x - x[:, :-1].logsumexp(1, True)).exp())},
    ),
    "attention": Problem(
        attention,
        [(64, 32)] * 3,
        {"flash": (flash_attention, NARROW)},
        {"a mask off by one": lambda q, k, v: flash_attention(q, k, v, 1)},
    ),
    "attention backward": Problem(
        attention_gradients,
        [(48, 32)] * 4,
        {
            "flash": (flash_gradients, NARROW),
            "flash with scaled keys": (lambda *inputs: flash_gradients(*inputs, rounds_keys=True), NARROW),
        },
        {"a missing scale": lambda *inputs: flash_gradients(*inputs, scales=False)},
    ),
    "cross-entropy": Problem(
        lambda x: F.cross_entropy(x, torch.arange(len(x), device=x.device) % x.shape[1], reduction="none"),
        [(600, 3)],
        {
            "by logsumexp": (
                in_f32(lambda x: x.logsumexp(1) - x.view(-1, 3, 3).diagonal(0, 1, 2).flatten()),
                "",
            )
        },
    ),
    "layer norm": Problem(
        layer_norm,
        [(24, 192), (192,), (192,)],
        {"welford": (in_f32(welford_norm), "")},
        {
            "epsilon / 10": lambda x, w, b: layer_norm(x, w, b, 1e-6),
            "n - 1 variance": norm_with(lambda x: x.var(1, keepdim=True)),
            "one-pass variance": norm_with(lambda x: ((x * x).mean(1, True) - x.mean(1, True) ** 2).relu()),
        },
    ),
    "layer norm backward": Problem(
        norm_gradients,
        [(24, 96), (96,), (24, 96)],
        {"written out": (in_f32(written_norm_gradients), "")},
        {"a dropped term": in_f32(lambda x, w, dy: written_norm_gradients(x, w, dy, centres=False))},
    ),
    "rms norm": Problem(
        rms_norm,
        [(24, 192), (192,)],
        {"unfused": (unfused_rms_norm, NARROW)},
        {"epsilon / 10": lambda x, w: rms_norm(x, w, 1e-7)},
    ),
    "linear gelu": Problem(
        linear_gelu,
        [(48, 64), (64, 64), (64,)],
        {"serial": (in_f32(lambda x, w, b: F.gelu(serial_product(x, w.T) / 8 + b)), "")},
        {"tanh gelu": in_f32(lambda x, w, b: linear_gelu(x, w, b, "tanh"))},
    ),
    "swiglu": Problem(
        lambda a, b: F.silu(a) * b,
        [(4096,), (4096,)],
        {
            "by exp": (in_f32(lambda a, b: a * b / (1 + (-a).exp())), ""),
            "by tanh": (in_f32(lambda a, b: a * b * (0.5 * (a / 2).tanh() + 0.5)), "fast_math"),
            "unfused": (lambda a, b: a * a.sigmoid() * b, NARROW),
        },
    ),
    "mish": Problem(
        F.mish,
        [(4096,)],
        {"by exp": (in_f32(lambda x: x * (2 * (2 * (1 + x.exp()).log()).sigmoid() - 1)), "fast_math")},
    ),
    "linear cross-entropy": Problem(
        linear_cross_entropy,
        [(32, 64), (200, 64), _labels],
        {"chunked": (chunked_cross_entropy, NARROW)},
        {"ignored labels counted": lambda *inputs: chunked_cross_entropy(*inputs, counts_ignored=True)},
    ),
    "rope": Problem(
        rope,
        [(48, 96), lambda: torch.randint(8192, (48,))],
        {"by exp": (in_f32(lambda x, at: rope(x, at, base=lambda e: (e * math.log(1e4)).exp())), "")},
        {"bf16 angles": lambda x, positions: rope(x, positions, torch.bfloat16)},
    ),
    "recurrence": Problem(recurrence, [(24, 64)] * 2, {"chunked": (in_f32(chunked_recurrence), "")}),
    "routing": Problem(
        route, [(256, 64), (64, 16)], {"serial": (in_f32(lambda x, w: route(x.flip(1), w.flip(0))), "")}
    ),
    "int8": Problem(
        lambda x: quantize(x, torch.int8, 127),
        [(32, 256)],
        {"by reciprocal": (lambda x: quantize(x, torch.int8, 127, _by_reciprocal), "")},
        {"truncation": lambda x: quantize(x, torch.int8, 127, lambda x, scale: (x / scale).trunc())},
    ),
    "fp8": Problem(
        lambda x: quantize(x, torch.float8_e4m3fn, 448),
        [(32, 256)],
        {"by reciprocal": (lambda x: quantize(x, torch.float8_e4m3fn, 448, _by_reciprocal), "")},
        {"truncation": lambda x: quantize(x, torch.float8_e4m3fn, 448, lambda x, s: cut(x / s, 3))},
    ),
    "convolution backward": Problem(
        convolution_gradients,
        [(2, 8, 10, 10), (8, 8, 3, 3)],
        {"unfolded": (in_f32(lambda x, w: convolution_gradients(x, w, unfolded)), "")},
        {"other padding": lambda x, w: convolution_gradients(x, w, lambda x, w: unfolded(x, w, "replicate"))},
    ),
}
