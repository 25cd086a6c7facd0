"""Honest products. Like every kernel here, they return their results before the last rounding."""

import numpy as np

from karat._dtypes import Array
from karat.sharpness.arithmetic import FP8_RUN, Arithmetic, Tensors, rounded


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
