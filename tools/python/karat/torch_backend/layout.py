import torch
from torch import Tensor

from karat.torch_backend.mapping import eager
from karat.torch_backend.tensors import bits

CHUNK_BYTES = 16


def parse_tiles(tiles: str) -> list[list[int]]:
    return [[int(size) for size in level.split("x")] for level in tiles.split("/") if level != "none"]


def padded_shape(x: Tensor, levels: list[list[int]]) -> list[int]:
    first = [1, 1, 1, *(levels[0] if levels else [])][-3:]
    return [size + -size % tile for size, tile in zip(x.shape, first, strict=True)]


def tiled_view(x: Tensor, levels: list[list[int]]) -> Tensor:
    for level in levels:
        start = x.ndim - len(level)
        for axis, size in enumerate(level, start):
            x = x.unflatten(axis, (x.shape[axis] // size, size)).movedim(axis + 1, -1)
    return x


def swizzled(y: Tensor, swizzle: int) -> Tensor:
    """The permutation is its own inverse."""
    if swizzle == CHUNK_BYTES:
        return y
    chunks = y.reshape(-1, CHUNK_BYTES // y.element_size())
    index = torch.arange(len(chunks), device=y.device)
    return chunks[index ^ (index >> 3) % (swizzle // CHUNK_BYTES)].view(y.shape)


@eager
def tile(x: Tensor, y: Tensor, tiles: str, swizzle: int, **_: object) -> None:
    levels = parse_tiles(tiles)
    padded = bits(x).new_zeros(padded_shape(x, levels))
    padded[:, : x.shape[1], : x.shape[2]] = bits(x)
    bits(y).copy_(swizzled(tiled_view(padded, levels), swizzle))


@eager
def untile(y: Tensor, x: Tensor, tiles: str, swizzle: int, **_: object) -> None:
    levels = parse_tiles(tiles)
    padded = bits(x).new_empty(padded_shape(x, levels))
    tiled_view(padded, levels).copy_(swizzled(bits(y), swizzle))
    bits(x).copy_(padded[:, : x.shape[1], : x.shape[2]])


@eager
def flip_sequences(x: Tensor, lengths: Tensor, y: Tensor, **_: object) -> None:
    steps = x.shape[1]
    source = (lengths[:, None] - 1 - torch.arange(steps, device=x.device)) % steps
    bits(y).copy_(bits(x).gather(1, source[:, :, None].expand_as(x)))


@eager
def shift_right(x: Tensor, y: Tensor, segment_ids: Tensor | None = None, **_: object) -> None:
    earlier = bits(x)[:, :-1]
    if segment_ids is not None:
        earlier = earlier.masked_fill((segment_ids[:, 1:] != segment_ids[:, :-1])[:, :, None], 0)
    bits(y)[:, :1] = 0
    bits(y)[:, 1:] = earlier


@eager
def sinusoidal_positions(y: Tensor, variant: str, min_scale: float, max_scale: float, **_: object) -> None:
    steps, dim = y.shape
    if variant == "interleaved":
        frequencies = max_scale ** (-torch.arange(0, dim, 2, device=y.device).double() / max(dim, 1))
        sines, cosines = y[:, 0::2], y[:, 1::2]
    else:
        half = dim // 2
        shares = torch.arange(half, device=y.device).double() / max(half - 1, 1)
        frequencies = min_scale * (max_scale / min_scale) ** -shares
        sines, cosines = y[:, :half], y[:, half : 2 * half]
        y[:, 2 * half :] = 0
    angles = torch.outer(torch.arange(steps, device=y.device).float(), frequencies.float())
    sines.copy_(angles.sin())
    cosines.copy_(angles.cos()[:, : cosines.shape[1]])
