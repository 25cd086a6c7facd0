"""Three ops that are not in the catalogue, each with a kernel. NumPy stands in for a GPU.

karat fuzz --backend examples/python_ops/kernels.py --cases 2000
"""

from typing import Any

import numpy as np

import karat


def rope_in_float64(x: Any, cos: Any, sin: Any) -> Any:
    first, second = np.split(x, 2, axis=-1)
    return x * cos + np.concatenate([-second, first], axis=-1) * sin


rope = karat.op(
    "rope",
    inputs={"x": "t,h,d", "cos": "t,1,d", "sin": "t,1,d"},
    outputs={"y": "t,h,d"},
    where="d%2=0",
    reference=rope_in_float64,
)


@karat.kernel(rope, where="dtype=f32,bf16")
def my_rope(x: Any, cos: Any, sin: Any, y: Any, d: int) -> None:
    x, cos, sin = (each.astype(np.float32) for each in (x, cos, sin))
    low, high = np.s_[..., : d // 2], np.s_[..., d // 2 :]
    y[low] = x[low] * cos[low] - x[high] * sin[low]
    y[high] = x[high] * cos[high] + x[low] * sin[high]


def cross_entropy_in_float64(logits: Any, labels: Any, n: int) -> Any:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(n), labels]


cross_entropy = karat.op(
    "cross_entropy",
    inputs={"logits": "n,v", "labels": karat.Tensor("n", below="v")},
    outputs={"loss": karat.Tensor("n", dtype="f32")},
    reference=cross_entropy_in_float64,
)


@karat.kernel(cross_entropy, where="dtype=f32,bf16")
def my_cross_entropy(logits: Any, labels: Any, n: int) -> Any:
    logits = logits.astype(np.float32)
    peak = logits.max(axis=1)
    logsumexp = peak + np.log(np.exp(logits - peak[:, None]).cumsum(axis=1)[:, -1])
    return logsumexp - logits[np.arange(n), labels]


def add_rmsnorm_in_float64(x: Any, residual: Any, gamma: Any, eps: float) -> Any:
    total = x + residual
    return {"x": total / np.sqrt((total**2).mean(axis=1, keepdims=True) + eps) * gamma, "residual": total}


add_rmsnorm = karat.op(
    "add_rmsnorm",
    inputs={"x": "rows,cols", "residual": "rows,cols", "gamma": "cols"},
    outputs={"x": "rows,cols", "residual": "rows,cols"},
    attributes={"eps": [1e-5, 1e-6]},
    reference=add_rmsnorm_in_float64,
)


@karat.kernel(add_rmsnorm, where="dtype=f32,bf16")
def my_add_rmsnorm(x: Any, residual: Any, gamma: Any, eps: float) -> None:
    total = x.astype(np.float32) + residual.astype(np.float32)
    residual[...] = total
    x[...] = total / np.sqrt((total**2).mean(axis=1, keepdims=True) + eps) * gamma.astype(np.float32)
