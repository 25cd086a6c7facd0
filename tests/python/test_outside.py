"""Goldens made by the reference cannot vouch for it, so code from outside karat computes them again."""

import numpy as np
import pytest
from golden_files import CHECKED, DTYPES, GOLDEN_DIR, WRITTEN, read_goldens
from outside import load_recipes, recompute, widen

RECIPES = load_recipes()
FILES = sorted(GOLDEN_DIR.glob("*.h5"))

# Two fp64 computations agree far more closely than a kernel has to, unless the kernel is fp64 too.
SHARE_OF_BOUND = 2.0**-10


def scalars(array):
    return np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array


def agrees_in_bits(expectation, result):
    stored = scalars(expectation.arrays["bits"])
    result = scalars(result.astype(DTYPES[expectation.dtype]))
    same = stored.view(f"u{stored.itemsize}") == result.view(f"u{stored.itemsize}")
    return same if expectation.kind == "copied" else same | (np.isnan(stored) & np.isnan(result))


def agrees_in_value(expectation, result, state, written_tolerance):
    value = scalars(expectation.arrays["value"])
    result = scalars(widen(result))
    slack = expectation.arrays["bound"] * (1 if expectation.dtype in ("f64", "c128") else SHARE_OF_BOUND)
    largest = np.abs(value[np.isfinite(value) & (state == WRITTEN)]).max(initial=0)
    slack = np.where(state == WRITTEN, (written_tolerance or 0) * largest, slack)
    return (result == value) | (np.isnan(result) & np.isnan(value)) | (np.abs(result - value) <= slack)


def cross_check(golden, recipe):
    """Returns how many elements were compared."""
    compared = 0
    results = recompute(recipe.function, golden)
    assert results.keys() == golden.expected.keys(), golden.line
    for name, expectation in golden.expected.items():
        stored = expectation.arrays["value" if expectation.kind == "bounded" else "bits"]
        result = results[name]
        assert result.shape == stored.shape, f"{golden.line}: {name}"
        state = expectation.arrays.get("state", np.full(scalars(stored).shape, CHECKED))
        counts = (state == CHECKED) | ((state == WRITTEN) & (recipe.written_tolerance is not None))
        if expectation.kind == "bounded":
            agrees = agrees_in_value(expectation, result, state, recipe.written_tolerance)
        else:
            agrees = agrees_in_bits(expectation, result)
        wrong = np.argwhere(counts & ~agrees)
        if len(wrong) > 0:
            first = tuple(wrong[0][: stored.ndim].tolist())
            pytest.fail(
                f"{golden.line}: {len(wrong)} elements differ; {name}{list(first)} is {stored[first]} "
                f"in the golden and {result[first]} outside"
            )
        compared += counts.sum()
    return compared


@pytest.fixture(autouse=True)
def quiet_special_values():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_outside_code_agrees(path):
    assert path.stem in RECIPES, f"add @outside('{path.stem}') to a module in tests/python/outside/"
    assert sum(cross_check(golden, RECIPES[path.stem]) for golden in read_goldens(path)) > 0


def test_every_recipe_has_goldens():
    assert RECIPES and set(RECIPES) <= {path.stem for path in FILES}


def test_goldens_stay_under_10_mb():
    assert sum(path.stat().st_size for path in FILES) < 10_000_000


@pytest.mark.parametrize(("op", "output", "array"), [("add", "y", "bits"), ("gemm", "d", "value")])
def test_a_wrong_golden_is_noticed(op, output, array):
    goldens = read_goldens(GOLDEN_DIR / f"{op}.h5")
    golden = next(each for each in goldens if each.expected[output].arrays[array].size > 0)
    golden.expected[output].arrays[array].flat[0] *= 1 + 2.0**-22
    with pytest.raises(pytest.fail.Exception, match="1 elements differ"):
        cross_check(golden, RECIPES[op])
