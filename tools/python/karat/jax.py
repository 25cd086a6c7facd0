"""Every op as an XLA custom call, `karat.jax.<op>`. docs/frameworks.md describes them."""

import ctypes
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from karat._binding import Argument, Binding, Declaration, bind, declarations
from karat._errors import Error
from karat._gradients import FURTHER_OUTPUTS, Backward, Tensors, no_gradient, rule_of
from karat._library import backend, backend_file, library
from karat._plan import plan

_WORKSPACE_ALIGNMENT = 256

Attributes = tuple[tuple[str, Any], ...]

_name_of = functools.cache(str)  # NumPy takes microseconds to name a dtype


@functools.cache
def _devices() -> dict[str, int | str]:
    """For each platform that JAX has here, the device to plan for."""
    try:
        gpu: dict[str, int | str] = {"cuda": jax.local_devices(backend="cuda")[0].local_hardware_id}
    except RuntimeError:
        return {"cpu": "cpu"}
    return gpu | {"cpu": "cpu"} if backend_file(on_gpu=False).exists() else gpu


def registrations(platform: str | None = None) -> dict[str, Any]:
    """The FFI targets, as capsules by name, for "cuda" or "cpu"; by default for the GPU if JAX has one."""
    platform = platform or next(iter(_devices()))
    if platform not in ("cuda", "cpu"):
        raise Error(f"platform must be cuda or cpu, got {platform!r}")
    handler = ctypes.CFUNCTYPE(None)(library().karat_xla_handler(backend(platform == "cuda")))
    capsule = jax.ffi.pycapsule(handler)  # type: ignore[no-untyped-call]
    return {f"karat_{name}": capsule for name in declarations()}


@functools.cache
def _register(platform: str) -> None:
    for name, capsule in registrations(platform).items():
        jax.ffi.register_ffi_target(name, capsule, platform="CUDA" if platform == "cuda" else platform)


def _custom_call(op: Declaration, binding: Binding, platform: str, *inputs: jax.Array) -> list[jax.Array]:
    needed = plan(binding.case, device=_devices()[platform]).workspace_bytes
    results = [(each.shape, each.dtype) for each in binding.outputs]
    results.append(((needed and needed + _WORKSPACE_ALIGNMENT,), "uint8"))
    _register(platform)
    types = [jax.ShapeDtypeStruct(shape, getattr(jax.numpy, dtype)) for shape, dtype in results]  # type: ignore[no-untyped-call]
    outputs = [each.name for each in binding.outputs]
    aliases = {
        index: outputs.index(f"{name}_out")
        for index, name in enumerate(binding.inputs)
        if op.is_in_place and name in op.updated
    }
    call = jax.ffi.ffi_call(f"karat_{op.name}", types, vmap_method="sequential", input_output_aliases=aliases)
    return list(call(*inputs, case=binding.case)[:-1])


@functools.lru_cache(maxsize=4096)
def _compiled(op: Declaration, arguments: tuple[Argument, ...], attributes: Attributes) -> Callable[..., Any]:
    """From the inputs to the outputs, both by name."""
    binding = bind(op.line(dict(attributes), [each.name for each in arguments]), arguments)
    names = [output.name for output in binding.outputs]
    rule, to_save = rule_of(op) or (None, ())

    def run(inputs: Tensors) -> list[jax.Array]:
        # The kernel, and so the workspace, depends on where the computation ends up.
        branches = {each: functools.partial(_custom_call, op, binding, each) for each in _devices()}
        results: list[jax.Array] = jax.lax.platform_dependent(
            *(inputs[name] for name in binding.inputs), **branches
        )
        return results

    def forward(inputs: Tensors) -> tuple[list[jax.Array], Tensors]:
        results = run(inputs)
        tensors = {**inputs, **dict(zip(names, results, strict=True))}
        return results, {name: tensors[name] for name in to_save if name in tensors}

    def backward(saved: Tensors, given: list[jax.Array]) -> tuple[Tensors]:
        if rule is None:
            raise no_gradient(op)
        further = {name: each for name, each in zip(names, given, strict=True) if name in FURTHER_OUTPUTS}
        gradients = rule(
            Backward(op, binding, dict(attributes), _call, jax.numpy.astype, further=further), saved, given[0]
        )
        return (
            {
                name: gradients[name].astype(dtype) if name in gradients else None
                for name, dtype, *_ in arguments
            },
        )

    differentiable = jax.custom_vjp(run)
    differentiable.defvjp(forward, backward)
    donated = [name for name in binding.inputs if op.is_in_place and name in op.updated]
    jitted = jax.jit(lambda updated, others: differentiable(updated | others), donate_argnums=0)

    def call(inputs: dict[str, jax.Array]) -> Tensors:
        return dict(zip(names, jitted({name: inputs.pop(name) for name in donated}, inputs), strict=True))

    return call


def _as_array(op: Declaration, name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    if not isinstance(value, np.ndarray | np.generic | int | float):
        raise Error(f"{op.name}: {name} must be an array, got {type(value).__name__}")
    return jax.numpy.asarray(value)


def _as_attribute(op: Declaration, name: str, value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise Error(f"{op.name}: {name} must be known while tracing; make it a static argument of jit")
    return np.dtype(value).name if isinstance(value, type | np.dtype) else str(value)


def _call(name: str, tensors: Tensors, attributes: Mapping[str, Any]) -> Tensors:
    return _run(declarations()[name], tensors, attributes)


def _run(op: Declaration, tensors: Tensors, attributes: Mapping[str, Any]) -> Tensors:
    inputs = {key: _as_array(op, key, tensors[key]) for key in op.inputs if tensors.get(key) is not None}
    arguments = tuple(Argument(key, _name_of(each.dtype), each.shape) for key, each in inputs.items())
    words = tuple(
        (key, _as_attribute(op, key, value)) for key, value in attributes.items() if value is not None
    )
    outputs: Tensors = _compiled(op, arguments, words)(inputs)
    return outputs


def _function_for(op: Declaration) -> Callable[..., Any]:
    signature, attribute_names = op.signature(), op.attributes.keys()

    def function(*args: Any, **kwargs: Any) -> Any:
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{op.name}: {error}; it takes {', '.join(signature.parameters)}") from None
        attributes = {name: value for name, value in given.items() if name in attribute_names}
        outputs = list(_run(op, given, attributes).values())
        return outputs if op.gives_list(attributes) else outputs[0]

    function.__name__ = function.__qualname__ = op.title
    function.__doc__ = f"{op.summary}. Returns those of {', '.join(op.outputs)} that the case has."
    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


_functions = {each.title: _function_for(each) for op in declarations().values() for each in op.variants}


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in _functions:
        raise AttributeError(f"karat.jax has no op {name!r}; it has {', '.join(_functions)}")
    return _functions[name]


def __dir__() -> list[str]:
    return ["registrations", *_functions]
