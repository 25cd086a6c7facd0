import jax.numpy as jnp

from outside import outside

SUBSCRIPTS = {"nt": "mk,nk->mn", "nn": "mk,kn->mn", "tn": "km,kn->mn", "tt": "km,nk->mn"}


@outside("gemm")
def gemm(a, b, c=0.0, layout="nt"):
    return {"d": jnp.einsum(SUBSCRIPTS[layout], a, b) + c}
