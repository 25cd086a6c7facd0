import numpy as np

from outside import outside


def tiled(array, tiles, fill):
    """Each level pads the last axes, splits them in two, and moves the positions behind the counts."""
    for level in [] if tiles == "none" else tiles.split("/"):
        sizes = [int(size) for size in level.split("x")]
        kept = array.ndim - len(sizes)
        padding = [(0, -extent % size) for extent, size in zip(array.shape[kept:], sizes, strict=True)]
        array = np.pad(array, [(0, 0)] * kept + padding, constant_values=fill)
        pairs = [(extent // size, size) for extent, size in zip(array.shape[kept:], sizes, strict=True)]
        array = array.reshape(array.shape[:kept] + sum(pairs, ()))
        array = array.swapaxes(-2, -3) if len(sizes) == 2 else array
    return array


def sources(shape, itemsize, tiles, swizzle):
    """For each element of y, its flat index in x, or -1 in the padding."""
    index = tiled(np.arange(np.prod(shape)).reshape(shape), tiles, -1)
    if swizzle == 16:
        return index
    chunks = index.reshape(-1, swizzle // 16, 16 // itemsize)
    row = np.arange(len(chunks))[:, None]
    flips = {128: row % 8, 64: row // 2 % 4, 32: row // 4 % 2}[swizzle]
    return chunks[row, np.arange(swizzle // 16) ^ flips].reshape(index.shape)


@outside("tile")
def tile(stored, tiles="8x8", swizzle=16):
    x = stored["x"]
    return {"y": np.append(x, np.zeros(1, x.dtype))[sources(x.shape, x.itemsize, tiles, swizzle)]}


@outside("untile")
def untile(stored, m, n, batch=1, tiles="8x8", swizzle=16):
    y = stored["y"]
    x = np.zeros(batch * m * n + 1, y.dtype)
    x[sources((batch, m, n), y.itemsize, tiles, swizzle)] = y
    return {"x": x[:-1].reshape(batch, m, n)}


@outside("flip_sequences")
def flip_sequences(stored, lengths):
    flipped = [np.roll(row[::-1], length, axis=0) for row, length in zip(stored["x"], lengths, strict=True)]
    return {"y": np.stack(flipped)}


@outside("shift_right")
def shift_right(stored, segment_ids=None):
    y = np.zeros_like(stored["x"])
    y[:, 1:] = stored["x"][:, :-1]
    if segment_ids is not None:
        y[:, 1:][np.diff(segment_ids) != 0] = 0
    return {"y": y}


@outside("sinusoidal_positions")
def sinusoidal_positions(dim, len=2048, variant="interleaved", min_scale=1.0, max_scale=10000.0):
    if variant == "split":
        waves = np.exp(
            1j * np.outer(np.arange(len), np.geomspace(min_scale, min_scale**2 / max_scale, dim // 2))
        )
        return {"y": np.hstack([waves.imag, waves.real, np.zeros((len, dim % 2))])}
    waves = np.exp(1j * np.outer(np.arange(len), max_scale ** (-np.arange(0, dim, 2) / dim)))
    return {"y": np.stack([waves.imag, waves.real], axis=-1).reshape(len, dim + dim % 2)[:, :dim]}
