"""Passes arguments by name to a user's function."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from karat._errors import Error


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))


def comma_list(names: str | Iterable[str]) -> str:
    return names if isinstance(names, str) else ",".join(names)


class ByName:
    """A function and the names that it declares."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        except (TypeError, ValueError):
            raise Error(
                f"arguments are passed by name, but {function!r} shows no parameters; wrap it in a function"
            ) from None
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.function = function
        self.declared = [each.name for each in named]
        self.required = [each.name for each in named if each.default is each.empty]
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._positional = {each.name: each.default for each in named if each.kind is each.POSITIONAL_ONLY}

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.declared

    def __call__(self, offered: Mapping[str, Any]) -> Any:
        """A required parameter that is not on offer, such as an absent optional input, gets None."""
        values = dict.fromkeys(self.required) | {name: offered[name] for name in offered if self.takes(name)}
        positional = [values.pop(name, default) for name, default in self._positional.items()]
        return self.function(*positional, **values)


def by_output_name(result: Any, outputs: list[str]) -> dict[str, Any]:
    """Reads what a function returned: the first output, several in order, or a dict by name."""
    if isinstance(result, tuple | list):
        result = dict(zip(outputs, result, strict=False))
    if not isinstance(result, Mapping):
        result = {outputs[0]: result}
    return {name: value for name, value in result.items() if value is not None}
