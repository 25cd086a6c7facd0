"""An op that a user declares with `karat.op`."""

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from karat import _own_op
from karat._arrays import load_framework
from karat._axes import Axis, dims_in, parse_shape
from karat._dtypes import Array, dtype_name, to_numpy
from karat._errors import Error, Unsupported
from karat._own_op import Case, OwnOp, Params, Scalar
from karat._rule import Rule
from karat._signature import ByName, by_output_name

Arrays = Literal["numpy", "torch", "jax"]
ShapeLike = str | Callable[..., Sequence[int] | int]

_SIGNALLING_NAN = 0x7FF0_0000_0000_0001
_KINDS = {bool: "flag", int: "integer", float: "real", str: "choice"}


@dataclass(frozen=True)
class Tensor:
    """A tensor of an own op that needs more than a shape.

    shape: axes separated by commas, such as "t,1,d/2" or "n,t-k+1"; "" for a scalar. Or a function that takes
        dims and attributes by name and returns the sizes.
    dtype: a fixed dtype, "bool" among them; by default the case's `dtype`, or i64 if `below` is given.
    below: makes the input indices, from 0 up to but not including this, which is written like an axis.
    values: a value class for this input in every case, such as "positive".
    make: returns the input's elements. By name it may take `rng` (a NumPy Generator), `shape`, `values` (the
        elements that the input would have had), dims, attributes and the inputs before it.
    optional: some cases lack the input, and functions then get None.
    judge: for an output that has several right results. By name it takes inputs, dims, attributes and the
        kernel's outputs, and returns False or says what is wrong, if anything is.
    """

    shape: ShapeLike
    dtype: str | None = None
    below: str | None = None
    values: str | None = None
    make: Callable[..., Any] | None = None
    optional: bool = False
    judge: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Op(OwnOp):
    """What `karat.op` returns."""

    name: str
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    reference: Callable[..., Any]
    where: str
    attributes: Mapping[str, Sequence[Scalar]]
    dtypes: Sequence[str]
    arrays: Arrays
    golden_cases: Sequence[str]

    @property
    def in_place(self) -> dict[str, str]:
        return {name: f"{name}_out" for name in self.outputs if name in self.inputs}

    @property
    def masks(self) -> Collection[str]:
        return [name for name, tensor in self._tensors.items() if tensor.dtype == "bool"]

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return dict(self.inputs) | {
            self.in_place.get(name, name): each for name, each in self.outputs.items()
        }

    def declaration(self) -> dict[str, Any]:
        tensors = self.tensors({})
        in_text = [
            dim
            for key in ("shape", "below")
            for each in tensors
            for axis in each[key]
            for dim in dims_in(axis)
        ]
        functions = [tensor.shape for tensor in self._tensors.values() if callable(tensor.shape)]
        names = in_text + [name for function in functions for name in ByName(function).required]
        dims = [name for name in dict.fromkeys(names) if name not in self.attributes and name != "dtype"]
        self._check_functions([*dims, "dtype", *self.attributes])
        return {
            "name": self.name,
            "dims": dims,
            "dtypes": list(self.dtypes),
            "attributes": [
                self._attribute(name, each, name in in_text) for name, each in self.attributes.items()
            ],
            "where": self.where,
            "golden_cases": list(self.golden_cases),
            "tensors": tensors,
            "has_plain_shapes": not functions,
        }

    def _check_functions(self, params: list[str]) -> None:
        def check(what: str, function: Callable[..., Any], known: list[str]) -> None:
            for argument in ByName(function).required:
                if argument not in known:
                    raise Error(
                        f"{self.name}: {what} takes {argument!r}, which is none of {', '.join(known)}"
                    )

        check("the reference", self.reference, [*self.inputs, *params])
        for place, (name, tensor) in enumerate(self._tensors.items()):
            if tensor.judge if name in self.inputs else tensor.make or tensor.optional:
                raise Error(
                    f"{self.name}: make and optional are for inputs and judge for outputs, unlike in {name}"
                )
            if tensor.make:
                earlier = list(self.inputs)[:place]
                check(f"the make of {name}", tensor.make, ["rng", "shape", "values", *earlier, *params])
            if tensor.judge:
                check(f"the judge of {name}", tensor.judge, [*self._tensors, *params])

    def tensors(self, params: Params) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "is_output": name not in self.inputs,
                "shape": self._sizes(name, tensor.shape, params)
                if callable(tensor.shape)
                else self._axes(name, tensor.shape),
                "dtype": "u8" if tensor.dtype == "bool" else tensor.dtype or ("i64" if tensor.below else ""),
                "below": self._axes(name, str(tensor.below))[:1] if tensor.below else [],
                "values": tensor.values or "",
                "is_optional": tensor.optional,
                "is_made": bool(tensor.make or tensor.dtype == "bool"),
                "is_judged": bool(tensor.judge),
            }
            for name, tensor in self._tensors.items()
        ]

    def _axes(self, tensor: str, text: str) -> list[Axis]:
        if not isinstance(text, str):
            raise Error(
                f'{self.name}: the shape of {tensor} must be text such as "t,h,d", or a function, got '
                f"{text!r}"
            )
        try:
            return parse_shape(text)
        except SyntaxError:
            raise Error(
                f"{self.name}: an axis of {tensor} must be like 1, d, h*d, d/2, t-k+1 or ceil_div(n,128), "
                f"got {text!r}"
            ) from None

    def _sizes(self, tensor: str, function: Callable[..., Any], params: Params) -> list[int]:
        if not params:  # for the declaration
            return []
        try:
            returned = ByName(function)(params)
        except ZeroDivisionError:
            raise Unsupported(f"the shape of {tensor} divides by 0") from None
        try:
            sizes = [operator.index(size) for size in (returned if np.ndim(returned) else [returned])]
        except TypeError:
            raise Error(f"the shape of {tensor} must be whole numbers, got {returned!r}") from None
        if not all(0 <= size < 2**62 for size in sizes):
            raise Unsupported(f"{tensor} would have the shape {sizes}")
        return sizes

    def _attribute(self, name: str, values: Sequence[Scalar], is_in_a_shape: bool) -> dict[str, Any]:
        types = {type(value) for value in values}
        kind = "real" if types == {int, float} else _KINDS.get(next(iter(types))) if len(types) == 1 else None
        if kind is None or (is_in_a_shape and kind != "integer"):
            wanted = "integers" if is_in_a_shape else "flags, numbers or words, all of one kind"
            raise Error(f"{self.name}: the attribute {name} needs one or more {wanted}, got {values!r}")
        return {"name": name, "kind": kind, "values": [str(value) for value in values]}

    def _widened(self, arrays: _own_op.Arrays) -> _own_op.Arrays:
        return {
            name: array.astype(
                bool if name in self.masks else np.int64 if array.dtype.kind in "iu" else np.float64
            )
            for name, array in arrays.items()
        }

    def make(self, case: Case, name: str, drawn: Array, earlier: _own_op.Arrays, key: int) -> Array:
        tensor, rng = self.inputs[name], np.random.default_rng(key)
        if name in self.masks:
            drawn = (rng.random(drawn.shape) < rng.choice([0.5, 0.5, 0.9, 0.1, 1])).astype(np.uint8)
        if tensor.make is None:
            return drawn
        offered = {"rng": rng, "shape": drawn.shape, "values": self._widened({name: drawn})[name]}
        made = to_numpy(ByName(tensor.make)(offered | dict(case.params) | self._widened(earlier)))
        if made.shape != drawn.shape:
            raise Error(f"the make of {name} must return the shape {drawn.shape}, got {made.shape}")
        if drawn.dtype.kind in "iu" and (made.astype(drawn.dtype) != made).any():
            raise Error(
                f"the make of {name} must return {drawn.dtype} values, got "
                f"{made[made.astype(drawn.dtype) != made][0]}"
            )
        return made.astype(drawn.dtype)

    def rule(self, case: Case, inputs: _own_op.Arrays, shapes: Mapping[str, tuple[int, ...]]) -> Rule:
        function = ByName(self.reference)

        def reference(arrays: dict[str, Any]) -> dict[str, Any]:
            returned = by_output_name(function(dict(case.params) | arrays), list(self.outputs))
            returned = {name: arrays[name] for name in self.in_place} | returned
            results = {self.in_place.get(name, name): each for name, each in returned.items()}
            for name, shape in shapes.items():
                if name not in results:
                    raise Error(f"it must return every output ({', '.join(self.outputs)}), got no {name}")
                if tuple(np.shape(results[name])) != shape:
                    raise Error(f"{name} must have the shape {shape}, got {tuple(np.shape(results[name]))}")
            return {name: results[name] for name in shapes}

        stored = {name: dtype_name(array) for name, array in inputs.items() if array.dtype.kind not in "iu"}
        rule = Rule(reference, self._widened(inputs), self.arrays, stored=stored)
        for name, dtype in rule.dtypes.items():
            if "float" in dtype and dtype != "float64":
                raise Error(f"it must compute in float64, but {name} is {dtype}")
        return rule

    def _updated_bits(self, case: Case, arrays: _own_op.Arrays, name: str) -> Array:
        framework = load_framework(self.arrays)
        with framework.wide(), np.errstate(all="ignore"):
            given = {key: framework.from_numpy(each.copy()) for key, each in arrays.items()}
            returned = by_output_name(ByName(self.reference)(dict(case.params) | given), list(self.outputs))
            return np.ascontiguousarray(to_numpy((given | returned)[name])).view(np.int64)

    def find_stray_change(self, case: Case, inputs: _own_op.Arrays, outputs: _own_op.Arrays) -> str:
        """An element is left alone if it comes through the reference both as it is and as a signalling NaN.

        Arithmetic would quiet the NaN. It takes indices or a mask to name only some elements.
        """
        if not any(each.dtype.kind in "iu" for each in inputs.values()):
            return ""
        for name, updated in self.in_place.items():
            if updated not in outputs or inputs[name].dtype.kind in "iu":
                continue
            wide = self._widened(inputs)
            marks = _SIGNALLING_NAN + np.arange(wide[name].size).reshape(wide[name].shape)
            try:
                is_kept = self._updated_bits(case, wide | {name: marks.view(np.float64)}, name) == marks
            except Exception:  # the reference may refuse NaN
                continue
            before, after = wide[name], outputs[updated].astype(np.float64)
            is_stray = is_kept & (before != after) & ~(np.isnan(before) & np.isnan(after))
            if is_stray.any():
                is_stray &= self._updated_bits(case, wide, name) == wide[name].view(np.int64)
            if is_stray.any():
                at = tuple(np.argwhere(is_stray)[0])
                return (
                    f"the op leaves {updated}[{','.join(map(str, at))}] alone, so it must stay "
                    f"{before[at]:.9g}, got {after[at]:.9g}"
                )
        return ""

    def judge(self, case: Case, inputs: _own_op.Arrays, outputs: _own_op.Arrays) -> str:
        judges = {name: tensor.judge for name, tensor in self._tensors.items() if tensor.judge}
        framework = load_framework(self.arrays)
        for name, function in judges.items():
            with framework.wide():
                arrays = {
                    key: framework.from_numpy(each) for key, each in self._widened(inputs | outputs).items()
                }
                try:
                    verdict = ByName(function)(dict(case.params) | arrays)
                except AssertionError as error:
                    verdict = str(error) or False
            if isinstance(verdict, str) and verdict:
                return f"the judge of {name} says: {verdict}"
            if not isinstance(verdict, str | None) and not np.all(to_numpy(verdict)):
                return f"the judge of {name} rejects it"
        return ""
