"""What karat.torch and karat.jax share: each op's arguments, and the case that a call stands for."""

import functools
import inspect
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from karat._dtypes import LONG_NAMES
from karat._errors import Error
from karat._library import ask

_HINT = "launch."
_RANDOM_STATE = re.compile(r" (?:seed|offset)=\S+")
_KINDS = {"dim": int, "integer": int, "real": float, "flag": bool}
TAKEN_AS = {long: short for short, long in LONG_NAMES.items()} | {"bool": "u8", "float4_e2m1fn_x2": "e2m1"}
HELD_AS = LONG_NAMES | {"tf32": "float32", "e2m1": "uint8"}


@dataclass(frozen=True, eq=False)
class Declaration:
    """tools/frameworks/signature.h describes the tensors' fields."""

    name: str
    summary: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    always: frozenset[str]
    params: Mapping[str, str]  # each one's kind, by its name in a case line
    forward: str  # the op of which this is the gradient, if any
    updated: tuple[str, ...]
    returns_list: bool
    list_with: tuple[str, ...]
    is_in_place: bool = False

    @functools.cached_property
    def title(self) -> str:
        """Its name in a framework."""
        return self.name + "_" * self.is_in_place

    @functools.cached_property
    def variants(self) -> tuple["Declaration", ...]:
        """Itself, and the call that updates its inputs in place, if it has one."""
        return (self, replace(self, is_in_place=True)) if self.updated else (self,)

    @functools.cached_property
    def random_state(self) -> frozenset[str]:
        """A generator's attributes change with every call and shape no tensor, and so reuse inference."""
        return frozenset(("seed", "offset") if "seed" in self.params else ())

    def gives_list(self, attributes: Mapping[str, Any]) -> bool:
        return self.returns_list or any(attributes.get(name) is not None for name in self.list_with)

    @functools.cached_property
    def attributes(self) -> dict[str, type]:
        """The type of each keyword argument. A `launch.*` hint goes without its prefix."""
        return {name.removeprefix(_HINT): _KINDS.get(kind, str) for name, kind in self.params.items()}

    def signature(self) -> inspect.Signature:
        """Inputs are optional from the first that some case lacks."""
        parameter, parameters, is_required = inspect.Parameter, [], True
        for name in self.inputs:
            is_required &= name in self.always
            default = parameter.empty if is_required else None
            parameters.append(parameter(name, parameter.POSITIONAL_OR_KEYWORD, default=default))
        parameters += [parameter(name, parameter.KEYWORD_ONLY, default=None) for name in self.attributes]
        return inspect.Signature(parameters)

    def line(self, attributes: Mapping[str, Any], inputs: Iterable[str] = ()) -> str:
        words = [self.name]
        if self.is_in_place:
            words += [f"{name}_out.alias={name}" for name in inputs if name in self.updated]
        for name, value in attributes.items():
            if value is None:
                continue
            if len(str(value).split()) != 1:
                raise Error(f"{self.name}: {name} must be one word or number, got {value!r}")
            words.append(f"{name if name in self.params else _HINT + name}={value!s}")
        return " ".join(words)


@functools.cache
def declarations() -> dict[str, Declaration]:
    return {
        op["name"]: Declaration(
            name=op["name"],
            summary=op["summary"],
            inputs=tuple(op["inputs"]),
            outputs=tuple(op["outputs"]),
            always=frozenset(op["always"]),
            params=dict(op["params"]),
            forward=op["forward"],
            updated=tuple(op["updated"]),
            returns_list=op["returns_list"],
            list_with=tuple(op["list_with"]),
        )
        for op in ask("karat_describe_ops")
    }


class Argument(NamedTuple):
    """An input without its elements. `dtype` is the framework's name, and no strides mean dense."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()


class Source(NamedTuple):
    """At any size, an output's extent is that of this input axis, over `divisor` and times `factor`."""

    input: str
    axis: int
    divisor: int
    factor: int


@dataclass(frozen=True)
class Output:
    name: str
    dtype: str
    shape: tuple[int, ...]
    sources: tuple[Source | None, ...]


@dataclass(frozen=True)
class Binding:
    """tools/frameworks/binding.h describes the fields."""

    case: str
    params: Mapping[str, str]
    inputs: tuple[str, ...]
    outputs: tuple[Output, ...]
    copied: frozenset[str]
    pinned: tuple[tuple[str, int], ...]


def _read_output(name: str, dtype: str, shape: list[int], sources: list[Any]) -> Output:
    return Output(name, HELD_AS[dtype], tuple(shape), tuple([each and Source(*each) for each in sources]))


def to_json(arguments: Iterable[Argument]) -> str:
    described = [(name, TAKEN_AS.get(dtype, dtype), *layout) for name, dtype, *layout in arguments]
    return json.dumps(described, default=int)


def bind(line: str, arguments: Iterable[Argument]) -> Binding:
    """Completes a case line from the inputs. Raises an Error that names the argument at fault."""
    op = declarations().get(line.partition(" ")[0])
    state = "".join(_RANDOM_STATE.findall(line)) if op and op.random_state else ""
    binding = _bind(_RANDOM_STATE.sub("", line) if state else line, tuple(arguments))
    return replace(binding, case=binding.case.replace(" values=", f"{state} values=")) if state else binding


@functools.lru_cache(maxsize=4096)
def _bind(line: str, arguments: tuple[Argument, ...]) -> Binding:
    bound = ask("karat_bind", line, to_json(arguments))
    return Binding(
        case=bound["case"],
        params=bound["params"],
        inputs=tuple(bound["inputs"]),
        outputs=tuple([_read_output(*each) for each in bound["outputs"]]),
        copied=frozenset(bound["copied"]),
        pinned=tuple([(name, axis) for name, axis in bound["pinned"]]),
    )
