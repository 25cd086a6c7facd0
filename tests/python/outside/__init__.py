"""Each op computed again by code from outside karat: JAX in x64, NumPy, SciPy and ml_dtypes.

Every module in this folder is imported. It marks one function per op:

    @outside("gemm")
    def gemm(a, b, c=0.0, layout="nt"):
        return {"d": ...}

The function receives what it names:

- Inputs, as NumPy arrays, with floats widened to float64 or complex128. An absent one keeps its default.
- Dims and attributes. Case lines omit defaults, so state each as the op's page does. Values are read as the
  default's type (a real is an f32 value); without a default, or with None, whole numbers are ints.
- `stored`, a dict of the inputs in their own dtypes; `dtypes`, a dict of each output's NumPy dtype.
- `call`, which calls another function with what that one names, and with the keywords given.

It returns every output, unrounded and after any FP8 scale. A bit-exact output is cast to its dtype, so return
it already in that dtype where the way of rounding or a NaN's payload matters. Unspecified and untouched
elements may hold anything. JAX compiles each eager operation for each shape, so put larger formulas under
`jax.jit`.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
from golden_files import DTYPES

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_x64", True)


@dataclass
class Recipe:
    function: Callable
    written_tolerance: float | None


RECIPES = {}


def outside(op, written_tolerance=None):
    """Elements that the op judges by its own check have no bound. With `written_tolerance` their stored
    values are compared too, to that share of the output's largest magnitude."""

    def register(function):
        assert op not in RECIPES, f"{op} is computed twice"
        RECIPES[op] = Recipe(function, written_tolerance)
        return function

    return register


def takes_everything(optional, defaults):
    """Names these inputs and attributes for `outside`, and hands over those that a case has as one dict."""
    every = dict.fromkeys(optional) | defaults

    def decorate(function):
        def recipe(**given):
            return function({name: value for name, value in (every | given).items() if value is not None})

        recipe.__signature__ = inspect.Signature(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value)
            for name, value in every.items()
        )
        return recipe

    return decorate


def load_recipes():
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return RECIPES


def widen(array):
    if array.dtype.kind in "iub":
        return array
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def parse_word(text, default):
    if text in ("true", "false"):
        return text == "true"
    if isinstance(default, float):
        return float(np.float32(text))
    return int(text) if not isinstance(default, str) and text.lstrip("-").isdigit() else text


def recompute(function, golden, **given):
    words = dict(word.split("=", 1) for word in golden.line.split()[1:])
    available = {name: widen(array) for name, array in golden.inputs.items()}
    available["stored"] = golden.inputs
    available["dtypes"] = {name: DTYPES[each.dtype] for name, each in golden.expected.items()}
    available["call"] = lambda other, **keywords: recompute(other, golden, **keywords)
    available |= given
    arguments = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name in available:
            arguments[name] = available[name]
        elif name in words:
            arguments[name] = parse_word(words[name], parameter.default)
        elif isinstance(parameter.default, float):
            arguments[name] = float(np.float32(parameter.default))
    return {name: np.asarray(result) for name, result in function(**arguments).items()}
