from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from outside import outside
from outside.block_scale import quantized
from outside.cast import fp8_statistics


def gains(stored, zero_centered_gamma, round_gamma):
    g = stored["gamma"].astype(np.float64) + zero_centered_gamma
    return g.astype(stored["gamma"].dtype).astype(np.float64) if round_gamma else g


def statistics(x, epsilon, centered):
    mu = x.mean(axis=1) if centered else jnp.zeros(len(x))
    spread = x.var(axis=1) if centered else jnp.square(x).mean(axis=1)
    return mu, jax.lax.rsqrt(spread + epsilon)


@partial(jax.jit, static_argnames="centered")
def normalise(x, epsilon, centered):
    mu, rsigma = statistics(x, epsilon, centered)
    return (x - mu[:, None]) * rsigma[:, None], mu, rsigma


def gate_factors(gate, gate_kind):
    return 1.0 if gate is None else np.asarray(getattr(jax.nn, gate_kind)(gate))


def for_each_row(mod, rows_per_mod, rows):
    return 0.0 if mod is None else mod.repeat(rows_per_mod, axis=0)[:rows]


@partial(jax.jit, static_argnames="centered")
def backward(dy, x, mu, rsigma, g, centered):
    """Autodiff of a forward pass whose statistics have exactly the saved values.

    Those are rounded, so each is written as its saved value plus a change that is zero at `x`.
    """

    def moved_forward(moved, g, beta):
        moved_mu = mu + ((moved - x).mean(axis=1, keepdims=True) if centered else 0)
        growth = (jnp.square(moved - mu) - jnp.square(x - mu)).mean(axis=1, keepdims=True)
        return (moved - moved_mu) * jax.lax.rsqrt(rsigma**-2 + growth) * g + beta

    mu, rsigma = mu[:, None], rsigma[:, None]
    return jax.vjp(moved_forward, x, g, jnp.zeros_like(g))[1](dy)


def declare(name, centered):
    @outside(f"{name}_fwd")
    def norm_fwd(
        x,
        stored,
        call,
        beta=0.0,
        residual=None,
        gate=None,
        mod_scale=None,
        mod_shift=None,
        scale=None,
        amax_in=0.0,
        epsilon=1e-6,
        zero_centered_gamma=False,
        round_gamma=False,
        amax_nan="ignore",
        norm_input="exact",
        round_before_gain=False,
        gate_at="after",
        gate_kind="silu",
        rows_per_mod=1,
        quantize=False,
    ):
        results = {}
        if residual is not None:
            x = x + residual
            results["residual_out"] = np.float32(x).astype(stored["residual"].dtype)
            x = np.float64(results["residual_out"]) if norm_input == "rounded" else x
        factors = gate_factors(gate, gate_kind)
        n, mu, rsigma = map(
            np.asarray, normalise(x * factors if gate_at == "before" else x, epsilon, centered)
        )
        results |= {"rsigma": rsigma} | ({"mu": mu} if centered else {})
        n = np.float64(n.astype(stored["gamma"].dtype)) if round_before_gain else n
        y = (n * gains(stored, zero_centered_gamma, round_gamma) + beta) * (
            factors if gate_at == "after" else 1
        )
        y = y * (1 + for_each_row(mod_scale, rows_per_mod, len(y))) + for_each_row(
            mod_shift, rows_per_mod, len(y)
        )
        if quantize:
            return results | call(quantized, r=y)
        if scale is None:
            return results | {"y": y}
        return results | {"y": y * scale} | fp8_statistics(y, scale, amax_in, amax_nan)

    @outside(f"{name}_bwd")
    def norm_bwd(
        dy, x, rsigma, stored, mu=None, dresidual_out=0.0, zero_centered_gamma=False, round_gamma=False
    ):
        g = gains(stored, zero_centered_gamma, round_gamma)
        dx, dgamma, dbeta = backward(dy, x, mu if centered else np.zeros_like(rsigma), rsigma, g, centered)
        return {"dx": dx + dresidual_out, "dgamma": dgamma} | ({"dbeta": dbeta} if centered else {})


declare("layernorm", centered=True)
declare("rmsnorm", centered=False)
