"""PyTorch as a backend: `--backend torch`. Importing this package declares its kernels.

A mapping is a function named after its op that fills the output buffers it is handed. docs/torch-backend.md
lists the mappings, their allowances and PyTorch's known failures.
"""

from karat.torch_backend import (
    activation,
    attention,
    block_scale,
    cache,
    cast,
    decode,
    gemm,
    layout,
    linalg,
    loss,
    moe,
    norm,
    recurrent,
    rope,
    selection,
    softmax,
    weights,
)

__all__ = [
    "INEXPRESSIBLE",
    "activation",
    "attention",
    "block_scale",
    "cache",
    "cast",
    "decode",
    "gemm",
    "layout",
    "linalg",
    "loss",
    "moe",
    "norm",
    "recurrent",
    "rope",
    "selection",
    "softmax",
    "weights",
]

# The ops that PyTorch cannot express, each with the reason. Every other op must have a mapping.
INEXPRESSIBLE: dict[str, str] = {}
