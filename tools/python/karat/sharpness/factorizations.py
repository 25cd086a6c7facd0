"""Honest LU and QR of one row-major matrix, a column at a time in the matrix's own dtype."""

import numpy as np

from karat.sharpness.arithmetic import Arithmetic, Tensors


def getrf(x: Tensors, math: Arithmetic) -> Tensors:
    lu, pivots = x["a"][0].copy(), []
    for j in range(min(lu.shape)):
        column = lu[j:, j]
        sizes = abs(column) if math.allowance == "modulus_pivots" else abs(column.real) + abs(column.imag)
        pivots.append(j + int(sizes.argmax()))
        lu[[j, pivots[j]]] = lu[[pivots[j], j]]
        lu[j + 1 :, j] /= lu[j, j]
        lu[j + 1 :, j + 1 :] -= np.outer(lu[j + 1 :, j], lu[j, j + 1 :])
    return {"lu": lu[None], "pivots": np.array([pivots], np.int32) + 1}


def geqrf(x: Tensors, _: Arithmetic) -> Tensors:
    qr = x["a"][0].copy()
    tau = np.zeros(min(qr.shape), qr.dtype)
    for j in range(len(tau)):
        alpha = qr[j, j]
        if j + 1 == len(qr) and alpha.imag == 0:
            break
        beta = -np.copysign(np.linalg.norm(qr[j:, j]), alpha.real)
        tau[j] = (beta - alpha) / beta
        v = qr[j:, j] / (alpha - beta)
        v[0] = 1
        qr[j:, j + 1 :] -= np.outer(tau[j].conj() * v, v.conj() @ qr[j:, j + 1 :])
        qr[j, j], qr[j + 1 :, j] = beta, v[1:]
    return {"qr": qr[None], "tau": tau[None]}
