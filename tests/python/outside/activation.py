import functools

import jax
import jax.numpy as jnp
import numpy as np

from outside import outside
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


def activate(x, kind, relu_nan):
    """f and f' of the activated half, and the linear half or None."""
    a, g = np.split(x, 2, axis=1) if kind in GATED else (x, None)
    return *map(np.asarray, value_and_slope(a, GATED.get(kind, kind), relu_nan)), g


def gradient(dy, x, kind, relu_nan):
    value, slope, g = activate(x, kind, relu_nan)
    return dy * slope if g is None else np.hstack([dy * g * slope, dy * value])


def with_statistics(name, r, scale, amax_in, amax_nan):
    if scale is None:
        return {name: r}
    return {name: r * scale, **fp8_statistics(r, scale, amax_in, amax_nan)}


def exact_cast(r, scale, dtype, saturate):
    return np.float32(r).astype(dtype) if scale is None else to_fp8(r, scale, dtype, saturate)


@outside("activation_fwd")
def activation_fwd(
    x, dtypes, kind="gelu", relu_nan="zero", scale=None, amax_in=0.0, amax_nan="ignore", saturate=True
):
    value, _, g = activate(x, kind, relu_nan)
    results = with_statistics("y", value if g is None else value * g, scale, amax_in, amax_nan)
    if kind == "relu":
        results["y"] = exact_cast(value, scale, dtypes["y"], saturate)
    return results


@outside("activation_bwd")
def activation_bwd(dy, x, kind="gelu", relu_nan="zero", scale=None, amax_in=0.0, amax_nan="ignore"):
    return with_statistics("dx", gradient(dy, x, kind, relu_nan), scale, amax_in, amax_nan)
