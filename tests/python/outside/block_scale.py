import ml_dtypes
import numpy as np

from outside import outside


def spread(scale, shape, block):
    """Each block's scale at every one of its elements."""
    rows, cols = (
        np.arange(extent) // (size or max(extent, 1)) for extent, size in zip(shape, block, strict=True)
    )
    return scale[np.ix_(rows, cols)]


def block_maxima(x, block):
    for axis, size in enumerate(block):
        x = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[axis], size or max(x.shape[axis], 1)), axis)
    return x


def largest_code(dtype):
    return np.float32(127 if dtype == np.int8 else ml_dtypes.finfo(dtype).max)


def scales_for(amax, qmax, scale_rule, amax_floor, global_scale):
    if scale_rule == "nvfp4":
        steps = np.arange(0x7F, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64)
        # Of two that are equally near, the even code.
        distance = np.abs(np.minimum(amax * global_scale / 6, 448)[..., None] - steps)
        return steps[(distance * (1 + np.arange(0x7F) % 2 * 2.0**-50)).argmin(axis=-1)]
    if scale_rule == "mx":
        exponent = np.frexp(amax.astype(np.float64))[1] - np.frexp(qmax)[1]
        return np.float32(np.ldexp(1.0, np.where(amax > 0, exponent, -127).clip(-127, 127)))
    scale = np.float32(np.maximum(amax, np.float32(amax_floor)) / qmax)
    fraction, exponent = np.frexp(scale)
    return scale if scale_rule == "amax" else np.ldexp(np.float32(1), exponent - (fraction == 0.5))


def round_codes(y, dtype, tie):
    """Searches the list of all magnitudes; argmin takes the first of two."""
    if tie == "even":
        return np.rint(y) if dtype == np.int8 else y
    codes = np.arange(8 if dtype == ml_dtypes.float4_e2m1fn else 128, dtype=np.uint8)
    magnitudes = codes.view(dtype).astype(np.float64)
    magnitudes = magnitudes[np.isfinite(magnitudes)][:: 1 if tie == "zero" else -1]
    nearest = np.copysign(magnitudes[np.abs(np.abs(y)[..., None] - magnitudes).argmin(axis=-1)], y)
    return nearest + 0.0 if tie == "zero" else nearest


def swizzled(scale):
    padded = np.pad(scale, [(0, -scale.shape[0] % 128), (0, -scale.shape[1] % 4)])
    tiles = padded.reshape(-1, 4, 32, padded.shape[1] // 4, 4)
    return tiles.transpose(0, 3, 2, 1, 4).reshape(padded.shape)


def unswizzled(scale):
    return scale.reshape(-1, scale.shape[1] // 4, 32, 4, 4).transpose(0, 3, 2, 1, 4).reshape(scale.shape)


def quantized(
    r,
    dtypes,
    global_scale=1.0,
    block_m=1,
    block_n=None,
    scale_rule="amax",
    amax_floor=1e-4,
    tie="even",
    scale_layout="plain",
):
    """`q` and `scale`. From an f32 `r` they are exact, and from an f64 one `q` is unrounded."""
    dtype, qmax = dtypes["q"], largest_code(dtypes["q"])
    block = (block_m, (16 if scale_rule == "nvfp4" else 128) if block_n is None else block_n)
    scale = scales_for(block_maxima(r, block), qmax, scale_rule, amax_floor, global_scale)
    each = spread(scale, r.shape, block)
    if r.dtype == np.float64:
        q = r * global_scale / each
    else:
        q = round_codes((r / each if dtype == np.int8 else r * (1 / each)).clip(-qmax, qmax), dtype, tie)
    return {"q": q, "scale": swizzled(scale) if scale_layout == "swizzled" else scale}


@outside("block_quantize")
def block_quantize(x, call, scale_rule="amax"):
    return call(quantized, r=x if scale_rule == "nvfp4" else np.float32(x))


@outside("block_dequantize")
def block_dequantize(q, scale, global_scale=None, block_m=1, block_n=128, scale_layout="plain"):
    each = spread(unswizzled(scale) if scale_layout == "swizzled" else scale, q.shape, (block_m, block_n))
    return {"x": np.float32(q) * np.float32(each) if global_scale is None else q * each / global_scale}


def pad_to_four(array, axis):
    return np.pad(array, [(0, -extent % 4 if i == axis else 0) for i, extent in enumerate(array.shape)])


def pack_exponents(scale):
    """[kb, mn] powers of two as [cdiv(kb, 4), mn] words."""
    codes = pad_to_four(scale.astype(ml_dtypes.float8_e8m0fnu).view(np.uint8), 0)
    return np.ascontiguousarray(codes.T).view("<i4").T


@outside("scale_layout")
def scale_layout(stored, g=1, mn=0, k=0, format="mn_major", block_mn=1, block_k=128, out_rows=None):
    scale = stored["scale"]
    if format == "packed_ue8m0_k_grouped":
        groups = np.split(scale, np.cumsum(-(-stored["group_sizes"] // block_k)))[:-1]
        words = np.concatenate([pack_exponents(group) for group in groups if len(group) > 0])
        rows = out_rows or (k + g * (4 * block_k - 1)) // (4 * block_k)
        return {"out": np.pad(words, [(0, rows - len(words)), (0, -mn % 4)])}
    out = scale.repeat(block_mn, axis=1)[:, :mn].swapaxes(1, 2)
    if format == "packed_ue8m0":
        out = np.stack([pack_exponents(group) for group in out])
    return {"out": pad_to_four(out, 2)}
