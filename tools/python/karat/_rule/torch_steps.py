"""Computes one modelled ATen op in fp64, and adds its error if the run is a noisy one."""

import functools
from collections.abc import Callable, Set
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from karat._rule import torch_ops as ops
from karat._rule.formats import F32, F64, Format, coarsest, narrow_steps
from karat._rule.noise import DECLARED, FUNCTION, FUNCTIONS, UNDECLARED, Noise, Sum, Values
from karat._rule.runner import Runner
from karat._rule.torch_tensor import FORMAT_OF, Declared, Origin, each_tensor, is_float, wide_dtype

# An opaque op on 16-bit tensors may round its own steps to that format, though not as many as in f32.
_NARROW_OPAQUE = 1 / 16


class TorchNoise(Noise):
    xp = torch

    def cast(self, x: Values, to: Format) -> Values:
        if x.is_complex():
            return torch.complex(self.cast(x.real, to), self.cast(x.imag, to))
        return x.to(getattr(torch, to.name)).double()

    def positions(self, x: Values) -> Values:
        return torch.arange(x.numel(), device=x.device).view(x.shape)

    def add_errors(self, x: Values, size: Values, hashes: tuple[Values, Values], scale: float) -> Values:
        return x.addcmul(size, hashes[0], value=scale).addcmul_(size, hashes[1], value=scale)

    def shake(self, x: Values, size: Values, unit: float, **kinds: bool) -> Values:
        if x.is_complex():
            return torch.complex(*(self.shake(part, size, unit, **kinds) for part in (x.real, x.imag)))
        return super().shake(x, size, unit, **kinds)


def _promote(a: Any, b: Any) -> Any:
    """PyTorch promotes no FP8 dtype, but some ops take one beside f32 scales."""
    if FORMAT_OF[a].is_fp8 or FORMAT_OF[b].is_fp8:
        return min(a, b, key=FORMAT_OF.__getitem__)
    return torch.promote_types(a, b)


class Call:
    """An op with its arguments. Every float tensor among them is Declared, and listed in `floats`.

    dtype: that of the result, by PyTorch's rules of promotion.
    source: the coarsest format that its operands come from, or are held in.
    """

    def __init__(self, op: Any, name: str, args: Any, kwargs: dict[str, Any], floats: list[Declared]) -> None:
        self.op, self.name, self.args, self.kwargs, self.floats = op, name, args, kwargs, floats
        dtypes = {each.declared for each in floats if each.wide.dim()} or {each.declared for each in floats}
        if kwargs.get("dtype") in FORMAT_OF:
            dtypes = {kwargs["dtype"]}
        self.dtype: Any = functools.reduce(_promote, dtypes) if dtypes else torch.get_default_dtype()
        narrow = [each.format for each in floats if each.format.is_narrow]
        self.source = coarsest([each.origin.source for each in floats] + narrow)

    def map(self, function: Callable[[Any], Any]) -> tuple[Any, dict[str, Any]]:
        return each_tensor(function, self.args), self.kwargs and each_tensor(function, self.kwargs)

    def run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("dtype") in FORMAT_OF:
            kwargs = kwargs | {"dtype": wide_dtype(kwargs["dtype"])}
        return self.op(*args, **kwargs)

    def declare(self, results: Any, origin: Origin) -> Any:
        def declare(y: Any) -> Any:
            if not is_float(y):
                return y
            dtype = self.dtype
            if y.is_complex() != dtype.is_complex:
                dtype = torch.promote_types(dtype, torch.complex64) if y.is_complex() else dtype.to_real()
            own = Origin(origin.source, origin.cast, origin.is_settled)
            return Declared(y if y.dtype is torch.float64 else y.to(wide_dtype(y.dtype)), dtype, own)

        return each_tensor(declare, results)


def _like(y: Any, shaken: Any) -> Any:
    """With the layout that the op gave its result, on which the reference's views rely."""
    return shaken if shaken.stride() == y.stride() else torch.empty_like(y).copy_(shaken)


class Steps:
    """The arithmetic of one run. What it learns about the reference goes to `runner`."""

    def __init__(self, noise: Noise | None, runner: Runner) -> None:
        self.noise = noise
        self._runner = runner
        self._relevant = runner.relevant

    def read(self, x: Any, source: Format | None = None, weight: float = UNDECLARED) -> Any:
        """A tensor's values as a kernel may hold them for a step on data of the format `source`."""
        if not isinstance(x, Declared):
            return x
        noise, origin, declared = self.noise, x.origin, x.format
        if origin.is_settled:
            return x.wide
        if noise is None:
            if narrow_steps(coarsest([source, declared])):
                self._relevant.add("narrow_intermediates")
            return x.wide
        if narrow := origin.cast or noise.intermediates(declared):
            return _like(x.wide, noise.narrow(x.wide, narrow, DECLARED, overflows=True))
        if narrow := noise.intermediates(source):
            return _like(x.wide, noise.narrow(x.wide, narrow, weight))
        return x.wide

    def _operands(self, call: Call, weight: float = UNDECLARED) -> tuple[Any, dict[str, Any]]:
        return call.map(lambda x: self.read(x, call.source, weight))

    def _working(self, dtype: Any) -> Format:
        return self._runner.working if FORMAT_OF[dtype] == F64 else F32

    def _shaken(self, call: Call, y: Any, size: Any, by_position: bool = False, drift: Any = 0) -> Any:
        assert self.noise is not None
        working = self._working(call.dtype)
        if call.source is None and (call.name == "div" or call.name not in ("pow", *FUNCTIONS)):
            is_inexact = self.noise.cast(y, working) != y  # arithmetic on indices is exact where it can be
            size, drift = size * is_inexact, is_inexact.double() * drift
        leaning = y if isinstance(drift, int) else y * (1 + drift * (self.noise.lean * working.unit))
        shaken = self.noise.shake(leaning, size, working.unit, by_position=by_position)
        return _like(y, self.noise.settle(shaken, working))

    def blur(self, x: Declared, size: Callable[[Any, Any], Any], other: Declared, is_narrow: bool) -> Any:
        if self.noise is None:
            return x
        unit = self._unit_of_blur(x, is_narrow)
        with _disable_current_modes():
            shaken = self.noise.shake(x.wide, size(x.wide, other.wide).abs(), unit, by_position=True)
            return Declared(shaken, x.dtype, x.origin)

    def rescore(self, total: Declared, weights: Declared, scores: Declared, dim: int) -> Any:
        """A softmax's total from scores that were rounded otherwise. The errors of equal scores add up."""
        if self.noise is None:
            return total
        unit = self._unit_of_blur(total, is_narrow=True)
        with _disable_current_modes():
            errors = self.noise.shake(scores.wide, scores.wide.abs(), unit) - scores.wide
            change = (weights.wide * errors).nan_to_num(0, 0, 0).sum(dim, keepdim=True)
            return Declared(total.wide + change, total.dtype, total.origin)

    def _unit_of_blur(self, x: Declared, is_narrow: bool) -> float:
        narrow = self.noise.intermediates(x.origin.source) if self.noise and is_narrow else None
        return narrow.unit * UNDECLARED if narrow else self._working(x.dtype).unit * FUNCTION

    def move(self, call: Call) -> Any:
        origin = Origin(is_settled=True)

        def operand(x: Any) -> Any:
            if not isinstance(x, Declared):
                return x
            if x.format <= FORMAT_OF[call.dtype]:
                origin.absorb(x.origin)
                return x.wide
            origin.absorb(Origin(x.origin.source, is_settled=True))
            return self.read(x)

        return call.declare(call.run(*call.map(operand)), origin)

    def finite(self, call: Call) -> Any:
        """nan_to_num's defaults are the ends of the tensor's format, or of its data's if that is fp64."""
        x = call.args[0]
        nan, high, low = [*call.args[1:], None, None, None][:3]
        largest = (x.origin.source or F64 if x.format == F64 else x.format).largest
        call.args = x, nan, largest if high is None else high, -largest if low is None else low
        return self.move(call)

    def decide(self, call: Call) -> Any:
        self._runner.has_decisions = True
        args, kwargs = self._operands(call)
        if self.noise and self.noise.rounds and call.name in ops.COMPARISONS:
            # A threshold is compared in the tensor's dtype.
            held_in = narrow_steps(call.source) or self._working(call.dtype)
            args = [self.noise.constant(x, held_in) if isinstance(x, float) else x for x in args]
        return call.declare(call.run(args, kwargs), Origin(call.source, is_settled=True))

    def rank(self, call: Call) -> Any:
        if self.noise is None or call.kwargs.get("stable") or not call.args[0].dim():
            return self.decide(call)
        (x, *rest), kwargs = self._operands(call)
        values, indices = call.run([self.noise.jitter(x.double()), *rest], kwargs)
        values = values if call.floats else values.round().to(x.dtype)
        return call.declare((values, indices), Origin(call.source, is_settled=True))

    def pointwise(self, call: Call) -> Any:
        args, kwargs = self._operands(call)
        if not call.floats:
            args = each_tensor(lambda x: x.double(), args)
        noise, name, working = self.noise, call.name, self._working(call.dtype)
        is_of_constant = len(call.floats) < 2 or any(each.origin.source is None for each in call.floats)
        if noise is None:
            if name in FUNCTIONS or name == "pow":
                self._relevant.add("fast_math")
            elif name in ops.ADDITIONS and not is_of_constant:
                self._relevant.add("expanded_differences")
            return call.declare(call.run(args, kwargs), Origin(call.source))

        held_in = noise.intermediates(call.source) or working
        if name != "pow":
            args = [noise.constant(x, held_in) if isinstance(x, float) else x for x in args]
        y, drift = call.run(args, kwargs), 0.0
        if name in ops.ADDITIONS:
            size, drift = noise.of_addition(y, args[0], is_of_constant), 1.0
        elif name == "pow":
            size = noise.of_power(y, args[1], working)
        elif name in FUNCTIONS:
            size = noise.of_function(FUNCTIONS[name], args[0], y, working)
        else:
            size = noise.of_step(y)
        return call.declare(self._shaken(call, y, size, drift=drift or 0), Origin(call.source))

    def ramp(self, call: Call) -> Any:
        y = call.run(call.args, call.kwargs)
        if self.noise and y.numel():
            y = self._shaken(call, y, self.noise.of_step(y.abs() + y[0].abs()))
        return call.declare(y, Origin())

    def long_product(self, call: Call) -> Any:
        args, kwargs = self._operands(call, DECLARED)
        y = call.run(args, kwargs)
        if narrow_steps(call.source):
            self._relevant.add("narrow_partial_sums")
        if self.noise and is_float(y) and args[0].dim():
            factors = args[0].numel() // max(y.numel(), 1)
            factors = torch.ones_like(y.real).cumsum(args[1]) if call.name == "cumprod" else factors
            y = self._shaken(
                call, y, self.noise.of_long_product(y, factors, call.source, self._working(call.dtype))
            )
        return call.declare(y, Origin(call.source))

    def summation(self, call: Call) -> Any:
        model = ops.SUMMATIONS[call.name]
        args, kwargs = self._operands(call, DECLARED)
        results = call.run(args, kwargs)
        is_fp8 = model.is_product and sum(bool((s := x.origin.source) and s.is_fp8) for x in call.floats) > 1
        if self.noise:
            results = self._add_sum_errors(call, model, is_fp8, args, kwargs, results)
        else:
            self._relevant.update(_allowances_of_sum(call, model, is_fp8))
        is_statistic = not model.is_product and not FORMAT_OF[call.dtype].is_narrow
        source = narrow_steps(call.source) or call.source
        return call.declare(results, Origin(source, is_settled=is_statistic))

    def _add_sum_errors(
        self, call: Call, model: ops.Summation, is_fp8: bool, args: Any, kwargs: Any, results: Any
    ) -> Any:
        noise, working = self.noise, self._working(call.dtype)
        assert noise is not None
        factors = {key: abs(kwargs[key]) ** 2 for key in ("alpha", "beta") if key in kwargs}
        squares = call.run(each_tensor(_squared, args), kwargs | factors)
        addend = model.addend(args) if model.addend else None
        narrow = noise.intermediates(call.source)

        def with_error(y: Any, squares: Any) -> Any:
            if not is_float(y) or not y.numel():
                return y
            if model.terms:
                terms = max(model.terms(args, y), 1)
            else:
                ones = each_tensor(lambda x: torch.ones_like(x) if is_float(x) else x, args)
                terms = call.run(ones, kwargs).abs().clamp(min=1)
            squares = squares.abs() / terms if model.is_mean else squares.abs()
            total = Sum(terms, squares, model.is_product, model.order(args), is_fp8, call.source)
            size, drift = noise.of_sum(y, total, working)
            if narrow and addend is not None and kwargs.get("beta") != 0:
                product = y - addend * kwargs.get("beta", 1)
                size = torch.hypot(size, product.abs() * (narrow.unit / working.unit))
            y = _like(y, noise.overflowed(y, total, working))
            if noise.rounds:  # sums of equal terms are equal in most kernels, and then they tie
                y = _like(y, noise.cast(y, working))
            return self._shaken(call, y, size, by_position=not noise.rounds, drift=drift)

        if isinstance(results, tuple):
            return tuple(map(with_error, results, squares))
        return with_error(results, squares)

    def stable(self, call: Call, is_wide: bool) -> Any:
        """An op of which nothing more is known. Unless `is_wide`, it runs in the declared dtypes."""
        self._runner.has_decisions = True
        noise, is_pointwise = self.noise, torch.Tag.pointwise in call.op.tags
        unit = self._working(call.dtype).unit
        if noise and not is_pointwise and (narrow := noise.intermediates(FORMAT_OF[call.dtype])):
            unit = narrow.unit * _NARROW_OPAQUE
        extent = max(call.args[0].shape[2:] + tuple(call.args[1])) if call.name in ops.RESAMPLINGS else 0

        def operand(x: Any) -> Any:
            if not isinstance(x, Declared):
                return x
            values = self.read(x, call.source)
            if noise and not call.op._schema.is_mutable:
                size = noise.of_opaque(values, is_pointwise=True)
                values = _like(values, noise.shake(values, size, unit))
            return values if is_wide else values.to(x.dtype)

        def result(y: Any) -> Any:
            if not is_float(y):
                return y
            wide = y.to(wide_dtype(y.dtype))
            if noise:
                size = noise.of_opaque(wide, is_pointwise, extent)
                wide = _like(wide, noise.shake(wide, size, unit, by_position=not is_pointwise))
                if FORMAT_OF[y.dtype].is_narrow:
                    wide = _like(wide, noise.shake(wide, noise.typical(wide), FORMAT_OF[y.dtype].unit))
            return (
                call.declare(wide, Origin(call.source))
                if is_wide
                else Declared(wide, y.dtype, Origin(call.source))
            )

        args, kwargs = call.map(operand)
        results = call.run(args, kwargs) if is_wide else call.op(*args, **kwargs)
        for index, (given, passed) in enumerate(zip(call.args, args, strict=True)):
            alias = call.op._schema.arguments[index].alias_info
            if isinstance(given, Declared) and alias and alias.is_write:
                given.wide.copy_(result(passed).wide)
                given.origin.absorb(Origin(call.source))
                results = given if results is passed else results
        return each_tensor(lambda y: y if isinstance(y, Declared) else result(y), results)


def _squared(x: Any) -> Any:
    if not is_float(x):
        return x
    return x * x.conj_physical() if x.is_complex() else x * x


def _allowances_of_sum(call: Call, model: ops.Summation, is_fp8: bool) -> Set[str]:
    narrow = narrow_steps(call.source)
    is_held_narrow = all(each.origin.is_settled or each.format.is_narrow for each in call.floats)
    found = {
        "narrow_partial_sums": narrow,
        "narrow_intermediates": narrow and model.addend,
        "tf32": model.is_product and not is_held_narrow,
        "fp8_fast_accum": is_fp8,
    }
    return {name for name, applies in found.items() if applies}
