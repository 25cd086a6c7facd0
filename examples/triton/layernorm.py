"""A Triton layernorm, as it should be and with each of two common bugs."""

import torch
import triton
import triton.language as tl

import karat


@triton.jit  # type: ignore[untyped-decorator]
def normalize_row(
    x: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    y: tl.tensor,
    x_pitch: tl.tensor,
    y_pitch: tl.tensor,
    cols: tl.tensor,
    epsilon: tl.tensor,
    block: tl.constexpr,
    bug: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if bug != "narrow_offsets":
        row = row.to(tl.int64)  # row * pitch can pass 2^31
    lanes = tl.arange(0, block)
    in_row = lanes < cols

    values = tl.load(x + row * x_pitch + lanes, mask=in_row, other=0).to(tl.float32)
    centred = values - tl.sum(values) / cols
    if bug != "unmasked_variance":
        centred = tl.where(in_row, centred, 0)  # lanes past the row's end now hold minus the mean
    rsigma = tl.rsqrt(tl.sum(centred * centred) / cols + epsilon)

    result = centred * rsigma * tl.load(gamma + lanes, mask=in_row) + tl.load(beta + lanes, mask=in_row)
    tl.store(y + row * y_pitch + lanes, result, mask=in_row)


def declare(name: str) -> None:
    @karat.kernel("layernorm_fwd", name=name, where="dtype=f32,f16 cols<=8192 strides=padded", arrays="torch")
    def layernorm(
        x: torch.Tensor, gamma: torch.Tensor, beta: torch.Tensor, y: torch.Tensor, epsilon: float
    ) -> None:
        rows, cols = x.shape
        block = triton.next_power_of_2(cols)
        normalize_row[(rows,)](x, gamma, beta, y, x.stride(0), y.stride(0), cols, epsilon, block, bug=name)


declare("unmasked_variance")
declare("narrow_offsets")
declare("fixed")
