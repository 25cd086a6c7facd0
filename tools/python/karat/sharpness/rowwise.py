"""Honest softmax, norms, activations and the other ops that work on rows or elements."""

from collections.abc import Callable

import numpy as np

from karat._dtypes import Array
from karat.sharpness.arithmetic import Arithmetic, Tensors, rounded

EPSILON = 1e-6
GELU_FACTOR, GELU_CUBE = (2 / np.pi) ** 0.5, 0.044715
FAST_TANH_BITS = 11


def softmax_fwd(x: Tensors, math: Arithmetic) -> Tensors:
    powers = math.step(math.exp(math.step(x["x"] - x["x"].max(-1, keepdims=True))))
    return {"y": powers * math.function(1 / math.step(powers.sum(-1, keepdims=True)))}


def softmax_bwd(x: Tensors, math: Arithmetic) -> Tensors:
    dot = math.step(math.step(x["dy"] * x["y"]).sum(-1, keepdims=True))
    return {"dx": x["y"] * math.step(x["dy"] - dot)}


def row_means(values: Array) -> Array:
    means: Array = values.mean(1, keepdims=True)
    return means


def norm_fwd(x: Tensors, math: Arithmetic) -> Tensors:
    mu = math.step(row_means(x["x"])) if "beta" in x else np.zeros_like(x["x"][:, :1])
    centered = math.step(x["x"] - mu)
    variance = math.step(row_means(math.step(centered * centered)))
    rsigma = math.step(math.function(1 / np.sqrt(math.step(variance + EPSILON))))
    y = math.step(centered * rsigma) * x["gamma"]
    y = math.step(y) + x["beta"] if "beta" in x else y
    return {"y": y * x.get("scale", 1), "mu": mu[:, 0], "rsigma": rsigma[:, 0]}


def fused_norm_fwd(x: Tensors, math: Arithmetic) -> Tensors:
    """With a residual, a gate after the norm, and modulation of each row."""
    y = math.step(norm_fwd(x | {"x": math.step(x["x"] + x["residual"])}, math)["y"])
    y = math.step(y * math.step(silu(x["gate"], math)[0]))
    return {"y": math.step(y * math.step(1 + x["mod_scale"])) + x["mod_shift"]}


def in_blocks(kernel: Callable[[Tensors, Arithmetic], Tensors]) -> Callable[[Tensors, Arithmetic], Tensors]:
    """For `quantize=true`."""
    return lambda x, math: block_quantize(
        {"x": math.step(kernel(x | {"scale": np.ones(1, np.float32)}, math)["y"])}, math
    )


def norm_bwd(x: Tensors, math: Arithmetic) -> Tensors:
    dy, rsigma = x["dy"], x["rsigma"][:, None]
    n = math.step((math.step(x["x"] - x["mu"][:, None]) if "mu" in x else x["x"]) * rsigma)
    t = math.step(dy * x["gamma"])
    centered = math.step(t - row_means(t)) if "mu" in x else t
    dx = rsigma * math.step(centered - math.step(n * row_means(math.step(t * n))))
    return {"dx": dx, "dgamma": math.column_sums(math.step(dy * n)), "dbeta": math.column_sums(dy)}


def gelu(x: Array, math: Arithmetic) -> tuple[Array, Array]:
    """The function and its slope."""
    inner = math.step(GELU_FACTOR * math.step(x + math.step(GELU_CUBE * x**3)))
    tanh = math.step(math.function(np.tanh(inner), FAST_TANH_BITS))
    cdf = 0.5 * math.step(1 + tanh)
    pdf = math.step(0.5 * GELU_FACTOR * math.step(1 - tanh * tanh) * math.step(1 + 3 * GELU_CUBE * x * x))
    return x * cdf, cdf + math.step(x * pdf)


def silu(x: Array, math: Arithmetic) -> tuple[Array, Array]:
    sigmoid = math.step(math.function(1 / (1 + math.exp(-x))))
    return x * sigmoid, sigmoid * math.step(1 + math.step(x * math.step(1 - sigmoid)))


def gelu_fwd(x: Tensors, math: Arithmetic) -> Tensors:
    return {"y": gelu(x["x"], math)[0] * x.get("scale", 1)}


def gelu_bwd(x: Tensors, math: Arithmetic) -> Tensors:
    return {"dx": x["dy"] * math.step(gelu(x["x"], math)[1]) * x.get("scale", 1)}


def swiglu_fwd(x: Tensors, math: Arithmetic) -> Tensors:
    a, g = np.split(x["x"], 2, 1)
    return {"y": math.step(silu(a, math)[0]) * g * x.get("scale", 1)}


def clamped_swiglu_fwd(x: Tensors, math: Arithmetic) -> Tensors:
    a, g = np.split(x["x"], 2, 1)
    a = np.minimum(a, 7)
    sigmoid = math.step(math.function(1 / (1 + math.exp(-math.step(np.float32(1.702) * a)))))
    return {"y": math.step(a * sigmoid) * math.step(g.clip(-7, 7) + 1)}


def swiglu_bwd(x: Tensors, math: Arithmetic) -> Tensors:
    a, g = np.split(x["x"], 2, 1)
    value, slope = map(math.step, silu(a, math))
    return {"dx": np.hstack([math.step(x["dy"] * g) * slope, x["dy"] * value]) * x.get("scale", 1)}


def cast_transpose(x: Tensors, math: Arithmetic) -> Tensors:
    """For `fusion=dact_dbias`. `y_t` is left out, since it has to hold the bits of `y`."""
    result = x["dy"] * math.step(gelu(x["x"], math)[1])
    return {"y": result * x.get("scale", 1), "dbias": math.column_sums(math.step(result))}


def block_quantize(x: Tensors, math: Arithmetic) -> Tensors:
    blocks = x["x"].reshape(len(x["x"]), -1, 128)
    scale = np.abs(blocks).max(2, keepdims=True) * rounded(np.array(1 / 448), "f32")
    return {"q": (blocks * math.function(1 / scale)).reshape(x["x"].shape), "scale": scale[..., 0]}


def nvfp4_dequantize(x: Tensors, math: Arithmetic) -> Tensors:
    return {"x": x["q"] * math.step(x["scale"] * math.function(1 / x["global_scale"])).repeat(16, axis=1)}


def sinusoidal_positions(_: Tensors, math: Arithmetic) -> Tensors:
    """For `len=4096 dim=64`."""
    frequencies = math.exp(np.arange(0, 64, 2, dtype=np.float32) * np.float32(-np.log(10000) / 64))
    angles = np.outer(np.arange(4096, dtype=np.float32), frequencies)
    return {"y": math.function(np.stack([np.sin(angles), np.cos(angles)], 2)).reshape(4096, 64)}
