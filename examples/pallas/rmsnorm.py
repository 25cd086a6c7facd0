"""A Pallas rmsnorm with one program per row. Without a GPU, Pallas interprets it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

import karat


def normalize_row(x_ref: Any, gamma_ref: Any, y_ref: Any, *, cols: int, epsilon: float) -> None:
    x = x_ref[...].astype(jnp.float32)
    rsigma = jax.lax.rsqrt(jnp.sum(x * x) / cols + epsilon)
    y_ref[...] = (x * rsigma * gamma_ref[...]).astype(y_ref.dtype)


@karat.kernel("rmsnorm_fwd", where="dtype=f32,f16,bf16 cols<=8192", arrays="jax")
@functools.partial(jax.jit, static_argnames="epsilon")
def rmsnorm(x: jax.Array, gamma: jax.Array, epsilon: float) -> jax.Array:
    rows, cols = x.shape
    width = pl.next_power_of_2(cols)  # as a block's size must be on the GPU
    padded = jnp.pad(x, ((0, 0), (0, width - cols)))
    one_row = pl.BlockSpec((None, width), lambda row: (row, 0))
    y: jax.Array = pl.pallas_call(
        functools.partial(normalize_row, cols=cols, epsilon=epsilon),
        out_shape=jax.eval_shape(jnp.empty_like, padded),
        grid=(rows,),
        in_specs=[one_row, pl.BlockSpec((width,), lambda row: (0,))],
        out_specs=one_row,
        compiler_params=pltriton.CompilerParams(),
        interpret=jax.default_backend() == "cpu",
    )(padded, jnp.pad(gamma, (0, width - cols)))
    return y[:, :cols]
