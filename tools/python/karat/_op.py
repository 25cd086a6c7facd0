"""A user's own op: its declaration, as the karat program reads it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from karat._errors import Error

Arrays = Literal["numpy", "torch", "jax"]
Scalar = bool | int | float | str

_AXIS = re.compile(r"(\w+(?:\*\w+)*)(?://?([1-9]\d*))?([+-]\d+)?", re.ASCII)
_KINDS = {bool: "flag", int: "integer", float: "real", str: "choice"}


@dataclass(frozen=True)
class Tensor:
    """A tensor of an own op that needs more than a shape.

    shape: axes separated by commas, such as "t,1,d/2" or "n,2*d"; "" for a scalar.
    dtype: a fixed dtype; by default the case's `dtype`, or i64 if `below` is given.
    below: makes the input indices, from 0 up to but not including this, which is written like an axis.
    values: a value class for this input in every case, such as "positive".
    """

    shape: str
    dtype: str | None = None
    below: str | None = None
    values: str | None = None


@dataclass(frozen=True)
class Op:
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
        """For each input that the op updates, the name that the result has in cases and reports."""
        return {name: f"{name}_out" for name in self.outputs if name in self.inputs}

    def declaration(self) -> dict[str, Any]:
        tensors = [self._tensor(name, each, False) for name, each in self.inputs.items()]
        tensors += [
            self._tensor(self.in_place.get(name, name), each, True) for name, each in self.outputs.items()
        ]
        names = [name for tensor in tensors for axis in tensor["shape"] for name in axis["dims"]]
        names += [name for tensor in tensors for axis in tensor["below"] for name in axis["dims"]]
        return {
            "name": self.name,
            "dims": [name for name in dict.fromkeys(names) if name not in self.attributes],
            "dtypes": list(self.dtypes),
            "attributes": [
                self._attribute(name, values, name in names) for name, values in self.attributes.items()
            ],
            "tensors": tensors,
            "where": self.where,
            "golden_cases": list(self.golden_cases),
        }

    def _tensor(self, name: str, tensor: Tensor, is_output: bool) -> dict[str, Any]:
        if not isinstance(tensor.shape, str):
            raise Error(
                f'{self.name}: the shape of {name} must be text such as "t,h,d", got {tensor.shape!r}'
            )
        return {
            "name": name,
            "is_output": is_output,
            "shape": [self._axis(name, text) for text in tensor.shape.split(",") if text.strip()],
            "dtype": tensor.dtype or ("i64" if tensor.below else ""),
            "below": [self._axis(name, str(tensor.below))] if tensor.below else [],
            "values": tensor.values or "",
        }

    def _axis(self, tensor: str, text: str) -> dict[str, Any]:
        match = _AXIS.fullmatch(re.sub(r"\s*([*/+-])\s*", r"\1", text.strip()))
        if not match:
            raise Error(
                f"{self.name}: an axis of {tensor} must be like 1, d, 2*d, h*d, d/2 or n+1, got {text!r}"
            )
        factors = match[1].split("*")
        return {
            "dims": [each for each in factors if not each.isdecimal()],
            "factors": [int(each) for each in factors if each.isdecimal()],
            "divisor": int(match[2] or 1),
            "addend": int(match[3] or 0),
        }

    def _attribute(self, name: str, values: Sequence[Scalar], is_in_a_shape: bool) -> dict[str, Any]:
        types = {type(value) for value in values}
        kind = "real" if types == {int, float} else _KINDS.get(next(iter(types))) if len(types) == 1 else None
        if kind is None or (is_in_a_shape and kind != "integer"):
            wanted = "integers" if is_in_a_shape else "flags, numbers or words, all of one kind"
            raise Error(f"{self.name}: the attribute {name} needs one or more {wanted}, got {values!r}")
        return {"name": name, "kind": kind, "values": [str(value) for value in values]}


declared_ops: dict[str, Op] = {}
