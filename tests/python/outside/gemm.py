import functools
import inspect

import numpy as np

from outside import outside
from outside.activation import activate, gradient
from outside.block_scale import unswizzled

AXES = {
    "nt": "mk,nk->mn",
    "nn": "mk,kn->mn",
    "tn": "km,kn->mn",
    "tt": "km,nk->mn",
    "bmk_bnk_mn": "gmk,gnk->mn",
    "bhr_hdr_bhd": "mgk,gnk->mgn",
    "bhd_hdr_bhr": "mgk,gkn->mgn",
    "bhd_bhr_hdr": "kgm,kgn->gmn",
}


def contract(subscripts, a, b):
    with np.errstate(invalid="ignore"):
        return np.einsum(subscripts, a, b)


def dequantize(codes, scales, axes, **blocks):
    """`blocks` is keyed by the letters of `axes`."""
    for axis, letter in enumerate(axes):
        extent = codes.shape[axis]
        scales = scales.repeat(blocks.get(letter, 1) or extent, axis).take(range(extent), axis)
    with np.errstate(invalid="ignore"):
        return codes * scales


def dequantize_both(subscripts, a, a_scale, b, b_scale, blocks):
    a_axes, b_axes = subscripts.split("->")[0].split(",")
    return (
        dequantize(a, a_scale, a_axes, m=blocks[0], k=blocks[1]),
        dequantize(b, b_scale, b_axes, n=blocks[2], k=blocks[3]),
    )


def finish(
    sums, c=0.0, bias=0.0, aux=None, alpha=1.0, beta=1.0, kind="none", epilogue="act", with_aux=False,
    relu_nan="zero", gate_layout="act_first", limit=7.0, slope=1.702, offset=1.0,
):  # fmt: skip
    pre = alpha * sums + (beta * c if beta else 0) + bias
    if kind == "none":
        return {"d": pre}
    rows, form = pre.reshape(-1, pre.shape[-1]), (kind, relu_nan, gate_layout, (limit, slope, offset))
    d = gradient(rows, aux.reshape(len(rows), -1), *form) if epilogue == "dact" else activate(rows, *form)
    return {"d": d.reshape(*pre.shape[:-1], -1)} | ({"aux": pre} if with_aux else {})


def with_epilogue(product):
    """`product` returns the sums. If it takes `bias`, it also returns that for each row."""
    own, others = inspect.signature(product).parameters, inspect.signature(finish).parameters

    @functools.wraps(product)
    def whole(**given):
        sums = product(**{name: given[name] for name in given if name in own})
        if "bias" in own:
            sums, given["bias"] = sums
        return finish(sums, **{name: given[name] for name in given if name in others})

    names = [each.replace(kind=each.KEYWORD_ONLY) for each in (others | own).values() if each.name != "sums"]
    whole.__signature__ = inspect.Signature(names)
    return whole


@outside("gemm")
@with_epilogue
def gemm(a, b, layout="nt"):
    return contract(AXES[layout], a, b)


@outside("scaled_gemm")
@with_epilogue
def scaled_gemm(
    a, a_scale, b, b_scale, a_zero=None, layout="nt", a_dtype="", scale_dtype="", scale_layout="plain",
    a_block_m=1, a_block_k=None, b_block_n=None, b_block_k=None, head_left=0, head_mid=0, head_right=0,
):  # fmt: skip
    usual = (0, 1, 0) if a_dtype == "i8" else (16, 1, 16) if scale_dtype == "e4m3" else (128, 128, 128)
    given = a_block_k, b_block_n, b_block_k
    blocks = a_block_m, *(usual[i] if size is None else size for i, size in enumerate(given))
    if scale_layout == "swizzled":
        a_scale = unswizzled(a_scale) if layout[0] == "n" else unswizzled(a_scale).T
        b_scale = unswizzled(b_scale) if layout[1] == "t" else unswizzled(b_scale).T
    if a_zero is not None:
        a = a - (a_zero[:, None] if layout[0] == "n" else a_zero)
    d = contract(AXES[layout], *dequantize_both(AXES[layout], a, a_scale, b, b_scale, blocks))
    if head_mid > 0:
        heads = d.reshape(len(d), -1, head_left + head_right)
        d = np.insert(heads, [head_left] * head_mid, 0, axis=2).reshape(len(d), -1)
    return d


@outside("einsum")
def einsum(a, b, c=0.0, expr="bhr_hdr_bhd"):
    return {"d": contract(AXES[expr], a, b) + c}


@outside("scaled_einsum")
def scaled_einsum(
    a,
    a_scale,
    b,
    b_scale,
    c=0.0,
    expr="bhr_hdr_bhd",
    a_block_m=1,
    a_block_k=128,
    b_block_n=128,
    b_block_k=128,
):
    blocks = a_block_m, a_block_k, b_block_n, b_block_k
    return einsum(*dequantize_both(AXES[expr], a, a_scale, b, b_scale, blocks), c, expr)


def along_m(grouping, layout):
    """The subscripts of every row of `a` times every matrix of `b`."""
    is_nt = (layout or ("nn" if grouping == "ragged" else "nt")) == "nt"
    return f"{'gmk' if grouping == 'm_masked' else 'mk'},{'gnk' if is_nt else 'gkn'}->gmn"


def pick_rows(products, grouping, stored):
    rows = np.arange(products.shape[1])
    if grouping == "m_masked":
        return products
    if grouping == "m_contiguous":
        return products[stored["group_ids"], rows]
    ends = stored["group_ends"] if grouping == "m_psum" else stored["group_sizes"].cumsum()
    return products[np.searchsorted(ends[:-1], rows, side="right"), rows]


def split_terms(x, sizes, rows, layout):
    """Each group as [terms, rows]."""
    if layout != "nt":
        return np.split(x, sizes.cumsum()[:-1])
    return [part.reshape(rows, -1).T for part in np.split(x, rows * sizes.cumsum()[:-1])]


def along_k(a_groups, b_groups, bias):
    sums = np.stack([contract(AXES["tn"], *pair) for pair in zip(a_groups, b_groups, strict=True)])
    return sums, 0.0 if bias is None else bias[:, None]


def grouped_sums(a, b, m, n, stored, bias, grouping, layout):
    if grouping == "k_contiguous":
        sizes = stored["group_sizes"]
        return along_k(split_terms(a, sizes, m, layout), split_terms(b, sizes, n, layout), bias)
    products = contract(along_m(grouping, layout), a, b)
    biases = np.broadcast_to(0.0 if bias is None else bias[:, None], products.shape)
    return pick_rows(products, grouping, stored), pick_rows(biases, grouping, stored)


@outside("grouped_gemm")
@with_epilogue
def grouped_gemm(a, b, m, n, stored, bias=None, grouping="m_contiguous", layout=""):
    return grouped_sums(a, b, m, n, stored, bias, grouping, layout)


@outside("scaled_grouped_gemm")
@with_epilogue
def scaled_grouped_gemm(
    a, a_scale, b, b_scale, m, n, k, stored, bias=None, grouping="m_contiguous", layout="",
    a_block_m=1, a_block_k=128, b_block_n=None, b_block_k=128,
):  # fmt: skip
    if b_block_n is None:
        b_block_n = 1 if grouping == "k_contiguous" else 128
    if grouping != "k_contiguous":
        blocks = a_block_m, a_block_k, b_block_n, b_block_k
        a, b = dequantize_both(along_m(grouping, layout), a, a_scale, b, b_scale, blocks)
        return grouped_sums(a, b, m, n, stored, bias, grouping, layout)
    sizes = stored["group_sizes"]

    def groups(codes, scales, rows, block_rows, block_k):
        parts = np.split(scales.T if layout == "nt" else scales, (-(-sizes // (block_k or k))).cumsum())
        pairs = zip(split_terms(codes, sizes, rows, layout), parts[:-1], strict=True)
        return [dequantize(*pair, "km", k=block_k, m=block_rows) for pair in pairs]

    return along_k(
        groups(a, a_scale, m, a_block_m, a_block_k), groups(b, b_scale, n, b_block_n, b_block_k), bias
    )


@outside("hc_prenorm_gemm")
def hc_prenorm_gemm(a, b, k, num_splits=1):
    runs = np.arange(k) // 64
    splits = [np.isin(runs, own) for own in np.array_split(np.unique(runs), num_splits)]
    return {
        "d": np.stack([contract(AXES["nt"], a[:, terms], b[:, terms]) for terms in splits]),
        "sqr_sum": np.stack([np.square(a[:, terms]).sum(1) for terms in splits]),
    }


def unpacked(words, order=range(8)):
    """The nibbles of little-endian words, along the last axis."""
    raw = np.ascontiguousarray(words).view(np.uint8).reshape(*words.shape, 4)
    nibbles = np.stack([raw & 15, raw >> 4], -1).reshape(*words.shape, 8)
    return nibbles[..., list(order)].reshape(len(words), 8 * words.shape[1]).astype(int)


@outside("weight_only_gemm")
def weight_only_gemm(
    a, code, n, k, scale=None, zero=None, group_index=None, packing="k8", group=128, zero_offset=0
):
    if packing == "q4_0":
        blocks = np.ascontiguousarray(code).view([("scale", "<f2"), ("bytes", "u1", 16)])
        codes = np.concatenate([blocks["bytes"] % 16, blocks["bytes"] // 16], -1) - 8.0
        return {"d": contract(AXES["nt"], a, (codes * blocks["scale"][..., None]).reshape(n, -1)[:, :k])}
    # AWQ fills a word's nibbles with these columns.
    order = np.argsort([0, 2, 4, 6, 1, 3, 5, 7]) if packing == "n8" else range(8)
    codes = unpacked(code, order)[:, :n] if packing == "n8" else unpacked(code.T)[:, :k].T
    if zero is None:
        zeros = np.full(scale.shape, 8)
    else:
        zeros = (unpacked(zero, order)[:, :n] if zero.dtype == np.int32 else zero) + zero_offset
    groups = np.arange(k) // (group or k) if group_index is None else group_index
    with np.errstate(invalid="ignore"):
        return {"d": contract(AXES["nn"], a, (codes - zeros[groups]) * scale[groups])}


@outside("fused_moe")
def fused_moe(
    x, w1, w2, ids, weights, w1_scale=None, w2_scale=None, x_scale=None, expert_offset=0, w_block_n=128,
    w_block_k=128, kind="swiglu", gate_layout="act_first", limit=7.0, slope=1.702, offset=1.0,
):  # fmt: skip
    """Every token through every expert. The stored value leaves `requantize` to its bound."""
    if w1_scale is not None:
        w1 = dequantize(w1, w1_scale, "gnk", n=w_block_n, k=w_block_k)
        w2 = dequantize(w2, w2_scale, "gnk", n=w_block_n, k=w_block_k)
    if x_scale is not None:
        x = dequantize(x, x_scale, "mk", k=w_block_k)
    out = np.zeros(x.shape)
    for expert, (up, down) in enumerate(zip(w1, w2, strict=True)):
        share = np.sum(weights, 1, where=ids == expert_offset + expert, keepdims=True)
        out += share * (activate(x @ up.T, kind, "zero", gate_layout, (limit, slope, offset)) @ down.T)
    return {"out": out}
