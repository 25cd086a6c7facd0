import functools

import jax
import jax.numpy as jnp
import numpy as np

from outside import outside
from outside.block_scale import quantized
from outside.cast import fp8_statistics, to_fp8

FUNCTIONS = {
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "qgelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "srelu": lambda x: jax.nn.relu(x) ** 2,
    "gelu_erf": functools.partial(jax.nn.gelu, approximate=False),
}
GATED = dict(zip(["geglu", "swiglu", "qgeglu", "reglu", "sreglu", "geglu_erf"], FUNCTIONS, strict=True))


@functools.partial(jax.jit, static_argnums=(1, 2))
def value_and_slope(x, name, relu_nan):
    """The slope is kept apart from `dy`, since autodiff of relu selects where the op has to multiply."""
    pair = jax.jvp(FUNCTIONS[name], (x,), (jnp.ones_like(x),))
    at_nan = 0.0 if name in ("relu", "srelu") and relu_nan == "zero" else jnp.nan
    return [jnp.where(jnp.isnan(x), at_nan, each) for each in pair]


def gate_columns(width, gate_layout):
    """Of the activated inputs, and of the linear ones."""
    if gate_layout == "interleaved":
        return np.arange(width).reshape(-1, 2).T
    return np.arange(width).reshape(2, -1)[:: 1 if gate_layout == "act_first" else -1]


def clamped_swiglu(a, g, limit, slope, offset):
    a = jnp.minimum(a, limit)
    return a * jax.nn.sigmoid(slope * a) * (jnp.clip(g, -limit, limit) + offset)


def activate(x, kind, relu_nan, gate_layout="act_first", clamp=None):
    if kind in FUNCTIONS:
        return np.asarray(value_and_slope(x, kind, relu_nan)[0])
    a, g = (x[:, columns] for columns in gate_columns(x.shape[1], gate_layout))
    return (
        activate(a, GATED[kind], relu_nan) * g if kind in GATED else np.asarray(clamped_swiglu(a, g, *clamp))
    )


def gradient(dy, x, kind, relu_nan, gate_layout="act_first", clamp=None):
    if kind in FUNCTIONS:
        return dy * np.asarray(value_and_slope(x, kind, relu_nan)[1])
    columns = gate_columns(x.shape[1], gate_layout)
    a, g = (x[:, each] for each in columns)
    if kind in GATED:
        parts = gradient(dy * g, a, GATED[kind], relu_nan), dy * activate(a, GATED[kind], relu_nan)
    else:
        slopes = jax.grad(lambda a, g: clamped_swiglu(a, g, *clamp).sum(), (0, 1))(a, g)
        parts = [dy * each for each in slopes]
    return np.hstack(parts)[:, np.argsort(columns.ravel())]


def with_statistics(name, r, scale, amax_in, amax_nan):
    if scale is None:
        return {name: r}
    return {name: r * scale, **fp8_statistics(r, scale, amax_in, amax_nan)}


def exact_cast(r, scale, dtype, saturate):
    return np.float32(r).astype(dtype) if scale is None else to_fp8(r, scale, dtype, saturate)


@outside("activation_fwd")
def activation_fwd(
    x,
    dtypes,
    call,
    quantize=False,
    kind="gelu",
    relu_nan="zero",
    scale=None,
    amax_in=0.0,
    amax_nan="ignore",
    saturate=True,
    gate_layout="act_first",
    limit=7.0,
    slope=1.702,
    offset=1.0,
):
    value = activate(x, kind, relu_nan, gate_layout, (limit, slope, offset))
    if quantize:
        return call(quantized, r=value)
    results = with_statistics("y", value, scale, amax_in, amax_nan)
    if kind == "relu":
        results["y"] = exact_cast(value, scale, dtypes["y"], saturate)
    return results


@outside("activation_bwd")
def activation_bwd(
    dy,
    x,
    kind="gelu",
    relu_nan="zero",
    scale=None,
    amax_in=0.0,
    amax_nan="ignore",
    gate_layout="act_first",
    limit=7.0,
    slope=1.702,
    offset=1.0,
):
    dx = gradient(dy, x, kind, relu_nan, gate_layout, (limit, slope, offset))
    return with_statistics("dx", dx, scale, amax_in, amax_nan)
