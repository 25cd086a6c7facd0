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


def scales_for(amax, info, scale_rule, amax_floor):
    if scale_rule == "mx":
        exponent = np.frexp(amax.astype(np.float64))[1] - info.maxexp
        return np.float32(np.ldexp(1.0, np.where(amax > 0, exponent, -127).clip(-127, 127)))
    scale = np.maximum(amax, np.float32(amax_floor)) / np.float32(info.max)
    fraction, exponent = np.frexp(scale)
    return scale if scale_rule == "amax" else np.ldexp(np.float32(1), exponent - (fraction == 0.5))


def round_ties_to_zero(y, dtype):
    """Searches the list of all magnitudes; argmin takes the first, and so the smaller, of two."""
    magnitudes = (
        np.arange(2 ** (ml_dtypes.finfo(dtype).bits - 1), dtype=np.uint8).view(dtype).astype(np.float64)
    )
    magnitudes = magnitudes[np.isfinite(magnitudes)]
    nearest = magnitudes[np.abs(np.abs(y)[..., None] - magnitudes).argmin(axis=-1)]
    return np.copysign(nearest, y) + 0.0


@outside("block_quantize")
def block_quantize(x, dtypes, block_m=1, block_n=128, scale_rule="amax", amax_floor=1e-4, tie="even"):
    info = ml_dtypes.finfo(dtypes["q"])
    block = (block_m, block_n)
    scale = scales_for(block_maxima(np.float32(x), block), info, scale_rule, amax_floor)
    y = np.float32(x) * spread(1 / scale, x.shape, block)
    y = y.clip(-np.float32(info.max), np.float32(info.max))
    return {"q": y if tie == "even" else round_ties_to_zero(y, dtypes["q"]), "scale": scale}


@outside("block_dequantize")
def block_dequantize(q, scale, block_m=1, block_n=128):
    return {"x": np.float32(q) * spread(np.float32(scale), q.shape, (block_m, block_n))}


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
