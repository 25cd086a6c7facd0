"""Turns a mapping into kernels."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import karat

Mapping = Callable[..., None]

EVERY_PLACEMENT = "strides=any align=1 empty=true alias=true"
EVERY_OPTION = "options=all"

# Far above the largest fuzz case, so that fuzzing never compiles.
FEWEST_COMPILED_ELEMENTS = 2**25

PASSED_OUTPUTS: dict[str, tuple[str, ...]] = dict.fromkeys(
    ("layernorm_fwd", "rmsnorm_fwd"), ("q", "scale", "residual_out")
) | {"activation_fwd": ("q", "scale")}


def signature_with_passed_outputs(mapping: Mapping) -> inspect.Signature:
    """A kernel is handed only the outputs that it names, and mappings pass these on unnamed."""
    parameters = dict(inspect.signature(mapping).parameters)
    for name in ("amax", "scale_inv", *PASSED_OUTPUTS.get(mapping.__name__, ())):
        parameters.setdefault(name, inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None))
    return inspect.Signature(sorted(parameters.values(), key=lambda parameter: parameter.kind))


def declare(
    mapping: Mapping, name: str, run: Mapping, where: str = "", allow: str | Callable[..., str] = ""
) -> None:
    def kernel(**arguments: Any) -> None:
        # The CPU's bf16 instructions, which oneDNN uses, flush subnormals. PyTorch's other CPU code does not.
        torch.backends.mkldnn.enabled = arguments.get("dtype") != "bf16"
        run(**arguments)

    kernel.__signature__ = signature_with_passed_outputs(mapping)  # type: ignore[attr-defined]
    where = f"{EVERY_PLACEMENT} {where}"
    karat.kernel(mapping.__name__, name=name, where=where, allow=allow, arrays="torch", vary_all=True)(kernel)


def eager(mapping: Mapping) -> Mapping:
    """The kernel `eager`, which has no allowances."""
    declare(mapping, "eager", mapping)
    return mapping


def eager_with(allow: str = "", where: str = "") -> Callable[[Mapping], Mapping]:
    def decorate(mapping: Mapping) -> Mapping:
        declare(mapping, "eager", mapping, where, allow)
        return mapping

    return decorate


def native(where: str = "", allow: str = "") -> Callable[[Mapping], Mapping]:
    """The kernel `native`, which runs PyTorch's 16-bit kernels, so that every step is rounded.

    The mapping passes its inputs through its parameter `widen`, which by default converts them to f32.
    """

    def decorate(mapping: Mapping) -> Mapping:
        run = functools.partial(mapping, widen=lambda tensor: tensor)
        declare(mapping, "native", run, f"dtype=f16,bf16 {where}", f"narrow_intermediates,{allow}")
        return mapping

    return decorate


def compiled(where: str = "") -> Callable[[Mapping], Mapping]:
    """The kernel `compiled`, for large cases. Apply it first, as benchmarks take the first kernel."""

    def decorate(mapping: Mapping) -> Mapping:
        @functools.cache
        def fused() -> Mapping:
            torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
            function: Mapping = torch.compile(mapping, dynamic=False, fullgraph=True)
            return function

        def run(**arguments: Any) -> None:
            sizes = [value.numel() for value in arguments.values() if isinstance(value, Tensor)]
            if max(sizes) < FEWEST_COMPILED_ELEMENTS:
                raise karat.Unsupported(
                    f"only tensors of {FEWEST_COMPILED_ELEMENTS} elements are worth compiling for"
                )
            fused()(**arguments)

        # Triton's division and exp are approximate.
        declare(mapping, "compiled", run, where, "fast_math")
        return mapping

    return decorate
