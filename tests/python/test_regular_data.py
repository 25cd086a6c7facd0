"""Honest kernels pass on users' tensors whose roundings do not average out as random data's do."""

import itertools

import numpy as np
import pytest
from package import karat

from karat.sharpness import attention, rowwise
from karat.sharpness.arithmetic import Arithmetic, dtype_of, rounded

pytestmark = pytest.mark.filterwarnings("ignore")


def low_rank(rank):
    return lambda r, m, k: r.standard_normal((m, rank)) @ r.standard_normal((rank, k)) / rank**0.5


def centred(x):
    return x - x.mean(1, keepdims=True)


# Each makes m lines of k terms.
PATTERNS = {
    "normal": lambda r, m, k: r.standard_normal((m, k)),
    "constant": lambda r, m, k: np.full((m, k), r.uniform(0.5, 2)),
    "two values": lambda r, m, k: r.choice([r.uniform(1, 1.1), -r.uniform(0.9, 1)], (m, k)),
    "nine values": lambda r, m, k: r.choice(centred(r.standard_normal((1, 9)))[0], (m, k)),
    "alternating": lambda r, m, k: np.tile([r.uniform(1, 1.1), -r.uniform(0.9, 1)], (m, k // 2)),
    "periodic": lambda r, m, k: np.tile(r.standard_normal((m, 16)), k // 16),
    "sorted": lambda r, m, k: np.sort(r.standard_normal((m, k))),
    "sawtooth": lambda r, m, k: np.sort(r.standard_normal((m, k // 64, 64))).reshape(m, k),
    "positive": lambda r, m, k: r.uniform(0.5, 1.5, (m, k)),
    "relu": lambda r, m, k: r.standard_normal((m, k)).clip(0),
    "skewed": lambda r, m, k: centred(r.lognormal(0, 1, (m, k))),
    "offset lines": lambda r, m, k: r.standard_normal((m, k)) / 4 + 2 * r.standard_normal((m, 1)),
    "offset terms": lambda r, m, k: r.standard_normal((m, k)) / 4 + 2 * r.standard_normal((1, k)),
    "large first": lambda r, m, k: r.standard_normal((m, k)) / 8 * np.where(np.arange(k) == 0, 200, 1),
    "equal lines": lambda r, m, k: np.tile(r.standard_normal(k), (m, 1)),
    "rank 1": low_rank(1),
    "rank 3": low_rank(3),
}


def draw(pattern, random, m, k, dtype):
    return rounded(PATTERNS[pattern](random, m, k).astype(np.float32), dtype)


def stored(values, dtype):
    return rounded(values, dtype).astype(dtype_of(dtype))


def lanes(count):
    """An f32 loop over k, with the terms dealt out to so many accumulators."""

    def product(a, b):
        terms = (a[:, None] * b[None]).reshape(len(a), len(b), -1, count)
        return terms.cumsum(2, dtype=np.float32)[:, :, -1].sum(2)

    return product


PRODUCTS = {
    "loop": (Arithmetic("f32", "f32", ""), lanes(1)),
    "two lanes": (Arithmetic("f32", "f32", ""), lanes(2)),
    "tf32": (Arithmetic("f32", "f32", "tf32"), None),
    "split": (Arithmetic("bf16", "bf16", "narrow_partial_sums"), None),
    "fp8": (Arithmetic("e4m3", "f32", ""), None),
    "fast fp8": (Arithmetic("e4m3", "f32", "fp8_fast_accum"), None),
}


def check_product(kind, left, right, seed=0):
    math, product = PRODUCTS[kind]
    random = np.random.default_rng(seed)
    a, b = (draw(pattern, random, 32, 2048, math.dtype) for pattern in (left, right))
    inputs = {"a": stored(a, math.dtype), "b": stored(b, math.dtype)}
    case = "gemm"
    if math.is_fp8:
        case = "scaled_gemm a_block_m=0 a_block_k=0 b_block_n=0 b_block_k=0"
        inputs |= dict.fromkeys(["a_scale", "b_scale"], np.ones((1, 1), np.float32))
    d = (product or math.split_product)(a, b)
    karat.assert_correct(case, inputs, {"d": stored(d, math.out_dtype)}, allow=math.allowance)


def test_fp8_runs_of_one_sign_that_cancel():
    math, random = PRODUCTS["fp8"][0], np.random.default_rng(0)
    a = np.full((32, 256), 1.375, np.float32)
    b = np.tile(rounded(np.linspace(-8, 8, 256, dtype=np.float32), "e4m3"), (32, 1))
    a_scale, b_scale = random.uniform(0.25, 4, (2, 32, 2)).astype(np.float32)
    d = math.product(a, b, np.einsum("mr,nr->rmn", a_scale, b_scale))
    inputs = {"a": stored(a, "e4m3"), "b": stored(b, "e4m3"), "a_scale": a_scale, "b_scale": b_scale}
    karat.assert_correct("scaled_gemm b_block_n=1", inputs, {"d": d})


ATTENTIONS = {
    "bf16": Arithmetic("bf16", "bf16", ""),
    "tf32": Arithmetic("f32", "f32", "tf32"),
    "unfused": Arithmetic("bf16", "bf16", "narrow_intermediates"),
    "fp8": Arithmetic("e4m3", "bf16", ""),
}


def check_attention(kind, scores, values, seed=0):
    """With `values` None, v is k, as in self-attention without projections."""
    math = ATTENTIONS[kind]
    random = np.random.default_rng(seed)

    def tokens(pattern, count, size=1):
        return rounded(size * draw(pattern, random, 32, count, "f32").T, math.dtype)[None, :, None]

    x = {"q": tokens(scores, 64, 0.5), "k": tokens(scores, 1024)}
    x["v"] = x["k"] if values is None else tokens(values, 1024)
    inputs = {name: stored(each, math.dtype) for name, each in x.items()}
    if math.is_fp8:
        x["p_scale"] = np.full(1, 256, np.float32)
        inputs |= {f"{name}_scale_inv": np.ones(1, np.float32) for name in "qkv"} | {"p_scale": x["p_scale"]}
    forward = attention.attention_fwd(x, math)
    outputs = {"o": stored(forward["o"], math.out_dtype), "lse": forward["lse"].astype(np.float32)}
    karat.assert_correct("attention_fwd", inputs, outputs, allow=math.allowance)
    if math.is_fp8:
        return
    x |= {
        "o": rounded(forward["o"], math.dtype),
        "lse": outputs["lse"],
        "dout": tokens(values or "normal", 64),
    }
    gradients = attention.attention_bwd(x, math)
    inputs |= outputs | {"dout": stored(x["dout"], math.dtype)}
    outputs = {name: stored(gradients[name], math.dtype) for name in ("dq", "dk", "dv")}
    karat.assert_correct("attention_bwd", inputs, outputs, allow=math.allowance)


NORMS = {
    "f32": Arithmetic("f32", "f32", ""),
    "unfused": Arithmetic("bf16", "bf16", "narrow_intermediates"),
    "split": Arithmetic("bf16", "bf16", "narrow_partial_sums"),
}


def check_norm_gradients(kind, of_x, of_dy, seed=0):
    math = NORMS[kind]
    random = np.random.default_rng(seed)
    x = {name: draw(each, random, 32, 2048, math.dtype).T for name, each in (("x", of_x), ("dy", of_dy))}
    x["gamma"] = draw("normal", random, 1, 32, math.dtype)[0]
    inputs = {name: stored(each, math.dtype) for name, each in x.items()}
    wide = x["x"].astype(np.float64)
    saved = {
        "mu": wide.mean(1).astype(np.float32),
        "rsigma": ((wide.var(1) + 1e-6) ** -0.5).astype(np.float32),
    }
    outputs = {name: stored(each, math.dtype) for name, each in rowwise.norm_bwd(x | saved, math).items()}
    karat.assert_correct("layernorm_bwd", inputs | saved, outputs, allow=math.allowance)


def some_pairs(kinds):
    """Every pattern with itself and with one other, the kinds taking turns."""
    names = list(PATTERNS)
    pairs = [*zip(names, names, strict=True), *zip(names, names[8:] + names[:8], strict=True)]
    return [(kind, *pair) for kind, pair in zip(itertools.cycle(kinds), pairs)]


@pytest.mark.parametrize(("kind", "left", "right"), some_pairs(PRODUCTS))
def test_products(kind, left, right):
    check_product(kind, left, right)


@pytest.mark.parametrize(
    ("kind", "scores", "values"), some_pairs(ATTENTIONS) + [(kind, "normal", None) for kind in ATTENTIONS]
)
def test_attention(kind, scores, values):
    check_attention(kind, scores, values)


def test_attention_whose_gradients_round_with_a_bias():
    check_attention("bf16", "constant", "equal lines", seed=1)


@pytest.mark.parametrize(("kind", "of_x", "of_dy"), some_pairs(NORMS))
def test_norm_gradients(kind, of_x, of_dy):
    check_norm_gradients(kind, of_x, of_dy)
