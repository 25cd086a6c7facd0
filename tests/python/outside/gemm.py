import numpy as np

from outside import outside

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


@outside("gemm")
def gemm(a, b, c=0.0, layout="nt"):
    return {"d": contract(AXES[layout], a, b) + c}


@outside("scaled_gemm")
def scaled_gemm(
    a, a_scale, b, b_scale, c=0.0, layout="nt", a_block_m=1, a_block_k=128, b_block_n=128, b_block_k=128,
    head_left=0, head_mid=0, head_right=0,
):  # fmt: skip
    blocks = a_block_m, a_block_k, b_block_n, b_block_k
    d = gemm(*dequantize_both(AXES[layout], a, a_scale, b, b_scale, blocks), c, layout)["d"]
    if head_mid > 0:
        heads = d.reshape(len(d), -1, head_left + head_right)
        d = np.insert(heads, [head_left] * head_mid, 0, axis=2).reshape(len(d), -1)
    return {"d": d}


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


def along_k(a_groups, b_groups, c):
    return {"d": np.stack([contract(AXES["tn"], *pair) for pair in zip(a_groups, b_groups, strict=True)]) + c}


@outside("grouped_gemm")
def grouped_gemm(a, b, m, n, stored, c=0.0, grouping="m_contiguous", layout=""):
    if grouping != "k_contiguous":
        return {"d": pick_rows(contract(along_m(grouping, layout), a, b), grouping, stored)}
    sizes = stored["group_sizes"]
    return along_k(split_terms(a, sizes, m, layout), split_terms(b, sizes, n, layout), c)


@outside("scaled_grouped_gemm")
def scaled_grouped_gemm(
    a, a_scale, b, b_scale, m, n, k, stored, c=0.0, grouping="m_contiguous", layout="",
    a_block_m=1, a_block_k=128, b_block_n=None, b_block_k=128,
):  # fmt: skip
    if b_block_n is None:
        b_block_n = 1 if grouping == "k_contiguous" else 128
    if grouping != "k_contiguous":
        blocks = a_block_m, a_block_k, b_block_n, b_block_k
        a, b = dequantize_both(along_m(grouping, layout), a, a_scale, b, b_scale, blocks)
        return grouped_gemm(a, b, m, n, stored, c, grouping, layout)
    sizes = stored["group_sizes"]

    def groups(codes, scales, rows, block_rows, block_k):
        parts = np.split(scales.T if layout == "nt" else scales, (-(-sizes // (block_k or k))).cumsum())
        pairs = zip(split_terms(codes, sizes, rows, layout), parts[:-1], strict=True)
        return [dequantize(*pair, "km", k=block_k, m=block_rows) for pair in pairs]

    return along_k(
        groups(a, a_scale, m, a_block_m, a_block_k), groups(b, b_scale, n, b_block_n, b_block_k), c
    )


@outside("hc_prenorm_gemm")
def hc_prenorm_gemm(a, b, k, num_splits=1):
    runs = np.arange(k) // 64
    splits = [np.isin(runs, own) for own in np.array_split(np.unique(runs), num_splits)]
    return {
        "d": np.stack([contract(AXES["nt"], a[:, terms], b[:, terms]) for terms in splits]),
        "sqr_sum": np.stack([np.square(a[:, terms]).sum(1) for terms in splits]),
    }
