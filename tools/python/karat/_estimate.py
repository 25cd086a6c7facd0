"""Estimates an own op's error bound by rerunning its reference on perturbed inputs.

Every float input is multiplied by 1 + e, with an independent small e per element. An output element then
moves by about e times the root of the sum of its squared terms, which is the scale of its rounding errors.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from karat._dtypes import Array

Arrays = dict[str, Array]
Reference = Callable[[Arrays], Arrays]

# Enough that a chance underestimate, against the constants below, is rarer than one in 10^9 elements.
_RERUNS = 6
_NARROW_RERUNS = 24
_MIRROR_RERUNS = 2
# The f32 roundings that a short formula may make, and those to the input dtype under an allowance.
_STEPS = 32
_NARROW_STEPS = 3
_F32_SMALLEST_NORMAL = 2.0**-126


@dataclass(frozen=True)
class Arithmetic:
    """What the tolerance table and the allowances say. The narrow unit is 0 if steps stay in f32."""

    unit: float
    largest: float
    narrow_unit: float
    narrow_underflow: float
    narrow_largest: float


def _is_float(array: Array) -> bool:
    return array.dtype.kind == "f"


def _sensitivity(reference: Reference, inputs: Arrays, results: Arrays, size: float, reruns: int) -> Arrays:
    """The RMS change of each result per unit of relative change in the inputs."""
    random = np.random.default_rng(0)
    squares = {name: np.zeros(result.shape) for name, result in results.items()}
    for _ in range(reruns):
        perturbed = {
            name: array * (1 + size * math.sqrt(12) * (random.random(array.shape) - 0.5))
            if _is_float(array)
            else array
            for name, array in inputs.items()
        }
        for name, moved in reference(perturbed).items():
            squares[name] += np.where(moved == results[name], 0, moved - results[name]) ** 2
    return {name: np.sqrt(total / reruns) / size for name, total in squares.items()}


def _mirror_scale(reference: Reference, inputs: Arrays, size: float) -> Arrays:
    """The scale of each result when the inputs change sign.

    A result may be tiny, and insensitive too, only because terms cancel inside a kernel: 1 + tanh(x) far to
    the left, or logsumexp(x) - x[label] for a dominant label. The terms then show on the other side.
    """
    mirrored = {name: -array if _is_float(array) else array for name, array in inputs.items()}
    try:
        results = reference(mirrored)
        sensitivity = _sensitivity(reference, mirrored, results, size, _MIRROR_RERUNS)
    except Exception:  # the op need not be defined there
        return {}
    return {name: np.nan_to_num(abs(result) + sensitivity[name]) for name, result in results.items()}


def estimate(
    reference: Reference, inputs: Arrays, arithmetic: Arithmetic, integers: list[str]
) -> dict[str, tuple[Array, Array]]:
    """Each output's value and bound. A bound of NaN leaves the element unspecified.

    The outputs named in `integers` are exact wherever no rerun changes them.
    """
    floats = [array for array in inputs.values() if _is_float(array)]
    largest_input = max([1.0, *(abs(array).max(initial=0, where=np.isfinite(array)) for array in floats)])
    terms = max([1, *(extent for array in inputs.values() for extent in array.shape)])
    size = max(_STEPS * arithmetic.unit, arithmetic.narrow_unit)

    results = reference(inputs)
    sensitivity = _sensitivity(
        reference, inputs, results, size, _NARROW_RERUNS if arithmetic.narrow_unit else _RERUNS
    )
    mirror = _mirror_scale(reference, inputs, size)
    estimates = {}
    for name, value in results.items():
        hidden = np.minimum(mirror.get(name, 0), largest_input)
        scale = abs(value) + sensitivity[name]
        # In a sum of n terms, errors of mixed sign grow as the root of n, and those of one sign as n.
        bound = arithmetic.unit * (
            _STEPS * (scale + hidden) + 4 * math.sqrt(terms) * sensitivity[name] + terms / 2 * abs(value)
        )
        bound += _F32_SMALLEST_NORMAL * largest_input**2
        limit = arithmetic.largest
        if arithmetic.narrow_unit:
            bound += _NARROW_STEPS * (
                arithmetic.narrow_unit * np.maximum(scale, hidden)
                + arithmetic.narrow_underflow * largest_input
            )
            limit = arithmetic.narrow_largest
        is_exact = (np.isinf(value) | (name in integers)) & (sensitivity[name] == 0)
        is_bounded = (scale < limit / 2) & (name not in integers)
        estimates[name] = value, np.where(is_exact, 0, np.where(is_bounded, bound, np.nan))
    return estimates
