"""Honest products. Like every kernel here, they return their results before the last rounding."""

import numpy as np

from karat._dtypes import Array
from karat.sharpness.arithmetic import FP8_RUN, Arithmetic, Tensors, rounded
from karat.sharpness.rowwise import gelu, swiglu_fwd


def block_scales(x: Tensors, a_part: object = ..., b_part: object = ...) -> Array | None:
    """[runs, m, n] for the rows a[a_part] and b[b_part], if the op has scales."""
    if "a_scale" not in x:
        return None

    def spread(name: str, part: object) -> Array:
        (rows, terms), scales = x[name][part].shape, x[f"{name}_scale"][part]  # type: ignore[call-overload]
        by_row: Array = scales.repeat(rows // len(scales), 0)
        return np.broadcast_to(by_row, (rows, terms // FP8_RUN)).T

    products: Array = spread("a", a_part)[:, :, None] * spread("b", b_part)[:, None, :]
    return products


def gemm(x: Tensors, math: Arithmetic) -> Tensors:
    d = math.split_product(x["a"], x["b"], block_scales(x))
    if "c" not in x:
        return {"d": d}
    return {"d": x["c"] + (rounded(d, math.out_dtype) if math.allowance == "narrow_intermediates" else d)}


def grouped_gemm(x: Tensors, math: Arithmetic) -> Tensors:
    """For full groups under `m_masked`."""
    groups = range(len(x["b"]))
    return {"d": np.stack([math.split_product(x["a"][e], x["b"][e], block_scales(x, e, e)) for e in groups])}


def einsum(x: Tensors, math: Arithmetic) -> Tensors:
    heads = range(len(x["b"]))
    d = [math.split_product(x["a"][:, e], x["b"][e], block_scales(x, np.s_[:, e], e)) for e in heads]
    return {"d": np.stack(d, 1)}


def hc_prenorm_gemm(x: Tensors, math: Arithmetic) -> Tensors:
    return {"d": math.product(x["a"], x["b"])[None], "sqr_sum": math.step((x["a"] * x["a"]).sum(1))[None]}


def biased_gelu(x: Tensors, math: Arithmetic) -> Tensors:
    pre = math.step(math.step(math.product(x["a"], x["b"]) / 64) + x["bias"])
    return {"d": gelu(pre, math)[0], "aux": pre}


def swiglu(x: Tensors, math: Arithmetic) -> Tensors:
    return {"d": swiglu_fwd({"x": math.step(math.product(x["a"], x["b"], block_scales(x)) / 64)}, math)["y"]}


def int8(x: Tensors, math: Arithmetic) -> Tensors:
    sums = (x["a"] - x["a_zero"][:, None]).astype(np.float64) @ x["b"].T
    return {"d": sums.astype(np.float32) * x["a_scale"] * x["b_scale"].T}


def nvfp4(x: Tensors, math: Arithmetic) -> Tensors:
    a, b = (x[name] * x[f"{name}_scale"].repeat(16, 1) for name in "ab")
    return {"d": a @ b.T}


def weight_only_gemm(x: Tensors, math: Arithmetic) -> Tensors:
    """For k8. The weights are rounded to the input dtype, and in unfused code their two parts too."""
    codes = (x["code"][:, None] >> 4 * np.arange(8)[:, None] & 15).reshape(-1, x["code"].shape[1])
    scales = x["scale"].repeat(len(codes) // len(x["scale"]), 0)
    weights = math.step(codes.astype(np.float32) * scales) - math.step(8 * scales)
    return {"d": x["a"] @ rounded(weights, math.dtype)}


def fused_moe(x: Tensors, math: Arithmetic) -> Tensors:
    """With scales it is for `requantize`, and they are one for each matrix and token."""
    is_scaled, dtype = "w1_scale" in x, math.out_dtype
    out = np.zeros(x["x"].shape, np.float32)
    for expert, (w1, w2) in enumerate(zip(x["w1"], x["w2"], strict=True)):
        rows, choices = np.nonzero(x["ids"] == expert)
        pre = math.product(x["x"][rows], w1) * (
            x["x_scale"][rows] * x["w1_scale"][expert] if is_scaled else 1
        )
        with np.errstate(over="ignore"):  # far in a sigmoid's tail
            h = rounded(swiglu_fwd({"x": rounded(pre, dtype)}, math)["y"], dtype)
        scale = np.abs(h).max(1, keepdims=True) / 448
        y = (
            math.product(rounded(h / scale, "e4m3"), w2) * scale * x["w2_scale"][expert]
            if is_scaled
            else h @ w2.T
        )
        np.add.at(out, rows, x["weights"][rows, choices, None] * rounded(y, dtype))
    return {"out": out}
