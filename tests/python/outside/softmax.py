from functools import partial

import jax
import numpy as np

from outside import outside

softmax = jax.jit(jax.nn.softmax, static_argnames="axis")


def visibility(shape, mask, mask_tensor=None):
    rows, cols = shape[-2:]
    if mask_tensor is not None:
        return np.broadcast_to(mask_tensor == 0, shape)
    diagonal = {"causal": 0, "causal_bottom_right": cols - rows}.get(mask, cols)
    return np.broadcast_to(np.tri(rows, cols, diagonal, dtype=bool), shape)


@outside("softmax_fwd")
def softmax_fwd(x, mask_tensor=None, scale=1.0, axis=-1, mask="none", mask_fill="exclude", empty_row="zero"):
    visible = visibility(x.shape, mask, mask_tensor)
    if mask_fill == "minus_10000":
        z = np.where(visible, scale * x, -10000.0)
        is_zeroed = z.max(axis, keepdims=True, initial=-np.inf) == -10000
        return {"y": np.where(is_zeroed, 0, softmax(z, axis=axis))}
    y = softmax(np.where(visible, scale * x, -np.inf), axis=axis)
    empty = 1 / max(x.shape[axis], 1) if empty_row == "uniform" else 0
    return {"y": np.where(visible.any(axis, keepdims=True), y, empty)}


@partial(jax.jit, static_argnames="axis")
def softmax_gradient(dy, y, scale, axis):
    """Autodiff of a softmax whose result at x = 0 is exactly `y`, which after rounding need not sum to 1."""

    def probabilities(x):
        weights = y * jax.numpy.exp(scale * x)
        return weights / (1 + (weights - y).sum(axis, keepdims=True))

    return jax.vjp(probabilities, jax.numpy.zeros_like(y))[1](dy)[0]


@outside("softmax_bwd")
def softmax_bwd(dy, y, scale=1.0, axis=-1, mask="none"):
    visible = visibility(y.shape, mask)
    dx = softmax_gradient(np.where(visible, dy, 0), np.where(visible, y, 0), scale, axis)
    return {"dx": np.where(visible, dx, 0)}
