from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from outside import outside
from outside.cast import fp8_statistics


def gains(stored, zero_centered_gamma, round_gamma):
    g = stored["gamma"].astype(np.float64) + zero_centered_gamma
    return g.astype(stored["gamma"].dtype).astype(np.float64) if round_gamma else g


def statistics(x, epsilon, centered):
    mu = x.mean(axis=1) if centered else jnp.zeros(len(x))
    spread = x.var(axis=1) if centered else jnp.square(x).mean(axis=1)
    return mu, jax.lax.rsqrt(spread + epsilon)


@partial(jax.jit, static_argnames="centered")
def forward(x, g, beta, epsilon, centered):
    mu, rsigma = statistics(x, epsilon, centered)
    return (x - mu[:, None]) * rsigma[:, None] * g + beta, mu, rsigma


@partial(jax.jit, static_argnames="centered")
def backward(dy, x, mu, rsigma, g, centered):
    """Autodiff of a forward pass whose statistics have exactly the saved values.

    Those are rounded, so each is written as its saved value plus a change that is zero at `x`.
    """

    def normalise(moved, g, beta):
        moved_mu = mu + ((moved - x).mean(axis=1, keepdims=True) if centered else 0)
        growth = (jnp.square(moved - mu) - jnp.square(x - mu)).mean(axis=1, keepdims=True)
        return (moved - moved_mu) * jax.lax.rsqrt(rsigma**-2 + growth) * g + beta

    mu, rsigma = mu[:, None], rsigma[:, None]
    return jax.vjp(normalise, x, g, jnp.zeros_like(g))[1](dy)


def declare(name, centered):
    @outside(f"{name}_fwd")
    def norm_fwd(
        x,
        stored,
        beta=0.0,
        scale=None,
        amax_in=0.0,
        epsilon=1e-6,
        zero_centered_gamma=False,
        round_gamma=False,
        amax_nan="ignore",
    ):
        y, mu, rsigma = forward(x, gains(stored, zero_centered_gamma, round_gamma), beta, epsilon, centered)
        results = {"y": y, "rsigma": rsigma} | ({"mu": mu} if centered else {})
        if scale is None:
            return results
        return results | {"y": y * scale} | fp8_statistics(np.asarray(y), scale, amax_in, amax_nan)

    @outside(f"{name}_bwd")
    def norm_bwd(dy, x, rsigma, stored, mu=None, zero_centered_gamma=False, round_gamma=False):
        g = gains(stored, zero_centered_gamma, round_gamma)
        dx, dgamma, dbeta = backward(dy, x, mu if centered else np.zeros_like(rsigma), rsigma, g, centered)
        return {"dx": dx, "dgamma": dgamma} | ({"dbeta": dbeta} if centered else {})


declare("layernorm", centered=True)
declare("rmsnorm", centered=False)
