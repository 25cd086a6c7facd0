"""Runs one f16 attention head whose output has NaNs in it, and saves every step's tensors to dump.npz."""

import numpy as np
from numpy.typing import NDArray

Halves = NDArray[np.float16]


def product(a: Halves, b: Halves) -> Halves:
    return np.asarray(a.astype(np.float32) @ b.astype(np.float32), np.float16)


def softmax(scores: Halves, scale: float) -> Halves:
    weights = np.exp(scale * scores.astype(np.float32))  # the bug: the row's maximum is not subtracted
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float16)


def main() -> None:
    q, k, v = np.random.RandomState(0).standard_normal((3, 32, 64)).astype(np.float16)
    q[5, 9] = k[20, 9] = 30  # an outlier channel, as trained models have
    with np.errstate(over="ignore", invalid="ignore"):
        scores = product(q, k.T)
        probabilities = softmax(scores, 0.125)
        out = product(probabilities, v)
    np.savez("dump.npz", q=q, k=k, v=v, scores=scores, probabilities=probabilities, out=out)
    print(f"{np.isnan(out).sum()} NaNs in out")


if __name__ == "__main__":
    main()
