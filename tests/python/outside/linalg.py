import numpy as np
from scipy.linalg import get_lapack_funcs

from outside import outside


def as_matrices(tensor, layout):
    return tensor.swapaxes(1, 2) if layout == "col" else tensor


def without_open_columns(matrix, stored):
    """Zeros for a column that is not finite, or near overflow, and for all that it reaches."""
    limit = float(np.finfo(stored["a"].dtype).max) / 16 / sum(matrix.shape)
    is_sound = (np.maximum(abs(matrix.real), abs(matrix.imag)) < limit).all(0)
    if not is_sound[: len(matrix)].all():
        is_sound = np.logical_and.accumulate(is_sound)
    return np.where(is_sound, matrix, 0)


@outside("getrf", written_tolerance=1e-8)
def getrf(a, stored, layout="col"):
    matrices = as_matrices(a, layout)
    lu = np.zeros_like(matrices)
    pivots = np.zeros((len(a), min(a.shape[1:])), np.int32)
    info = np.zeros(len(a), np.int32)
    for b in range(len(a) if a.size else 0):
        lu[b], pivots[b], info[b] = get_lapack_funcs("getrf", [a])(without_open_columns(matrices[b], stored))
    return {"lu": as_matrices(lu, layout), "pivots": pivots + 1, "info": info}


@outside("geqrf", written_tolerance=1e-8)
def geqrf(a, stored, layout="col"):
    matrices = as_matrices(a, layout)
    qr = np.zeros_like(matrices)
    tau = np.zeros((len(a), min(a.shape[1:])), a.dtype)
    for b in range(len(a) if a.size else 0):
        qr[b], tau[b], _, _ = get_lapack_funcs("geqrf", [a])(without_open_columns(matrices[b], stored))
    return {"qr": as_matrices(qr, layout), "tau": tau}
