"""The residual checks pass LAPACK, and kernels with serial sums, on matrices whose roundings agree."""

import numpy as np
import pytest
from package import karat
from scipy.linalg import get_lapack_funcs

from karat.sharpness.arithmetic import Arithmetic
from karat.sharpness.factorizations import getrf


def arrow(n):
    a = np.eye(n)
    a[-1], a[:, -1] = 0.3, 0.7
    return a


def growing(n):
    """Wilkinson's matrix, whose last column doubles at each step."""
    a = np.eye(n) - np.tri(n, k=-1)
    a[:, -1] = 0.3
    return a


RANDOM = np.random.default_rng(0)
MATRICES = {
    "constant": np.full((4096, 4), 0.3),
    "two values": RANDOM.choice([0.3, 0.7], (4096, 8)),
    "two signs": RANDOM.choice([-0.3, 0.3], (4096, 8)),
    "nearly constant": 1000 + RANDOM.random((20000, 3)) / 10,
    "positive": 0.5 + RANDOM.random((4096, 8)),
    "one peak": np.eye(8192, 4) + (2 + RANDOM.random((8192, 4)) / 4) * 1e-4,
    "ramps": np.add.outer(np.arange(2000.0), np.arange(12.0)) / 7,
    "identity plus a constant": np.eye(200) + 0.3,
    "arrow": arrow(400),
    "growing": growing(40),
    "hilbert": 1 / (1 + np.add.outer(np.arange(60), np.arange(60))),
}


def serial_geqrf(a):
    qr, tau = a.copy(), np.zeros(a.shape[1], a.dtype)
    for j in range(a.shape[1]):
        if not qr[j + 1 :, j].any() and qr[j, j].imag == 0:
            continue
        largest = 2.0 ** np.frexp(abs(qr[j:, j]).max())[1].item()
        x = qr[j:, j] / largest
        beta = -np.copysign(np.sqrt((x * x.conj()).real.cumsum()[-1]), x[0].real)
        tau[j], v = (beta - x[0]) / beta, x / (x[0] - beta)
        v[0] = 1
        dots = (v.conj()[:, None] * qr[j:, j + 1 :]).cumsum(0)[-1]
        qr[j:, j + 1 :] -= np.outer(v, tau[j].conj() * dots)
        qr[j, j], qr[j + 1 :, j] = beta * largest, v[1:]
    return qr, tau


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
@pytest.mark.parametrize("name", MATRICES)
def test_correct_factors_pass(name, dtype):
    a = (MATRICES[name] * (0.6 + 0.7j if dtype == np.complex64 else 1)).astype(dtype)
    lapack_getrf, lapack_geqrf = get_lapack_funcs(["getrf", "geqrf"], [a])
    lu, pivots, info = lapack_getrf(a)
    results = [("getrf", {"lu": lu, "pivots": pivots + 1})]
    if info == 0 and name not in ("constant", "ramps"):
        results.append(("getrf", getrf({"a": a[None]}, Arithmetic("f32", "f32", ""))))
    for qr, tau in (lapack_geqrf(a)[:2], serial_geqrf(a)):
        results += [("geqrf", {"qr": qr, "tau": tau}), ("geqrf", {"qr": qr})]
    for op, outputs in results:
        karat.assert_correct(f"{op} layout=row", {"a": a}, outputs)
