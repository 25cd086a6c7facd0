"""Importing this module defines `torch.ops.karat.<op>` for every op. docs/frameworks.md describes them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad, profiler
from torch.utils._python_dispatch import TorchDispatchMode

from karat._binding import Argument, Binding, Declaration, bind, declarations
from karat._dtypes import dtype_name
from karat._errors import Error
from karat._gradients import Backward, Tensors, no_gradient, rule_of
from karat._plan import Plan, plan
from karat._tensors import assert_correct
from karat._torch_launcher import Call, Form, Layouts, State, describe, device_of, find_form, remember

__all__ = ["checking", "ops"]

Inputs = Sequence[Tensor | None]

# The inputs that autocast narrows, as it does for PyTorch's own products and attention.
_NARROWED = dict.fromkeys(("gemm", "grouped_gemm", "einsum"), ("a", "b")) | {
    "attention_fwd": ("q", "k", "v", "qkv", "kv", "bias"),
    "paged_attention": ("q", "k_pages", "v_pages", "kv_pages"),
    "mla_attention": ("q_nope", "q_pe", "ckv", "kpe", "q", "kv"),
}
_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)
_AUTOCAST = {*_NARROWED, "add"}
# In a thread's dispatch keys, any of these stands for a mode, a transform or a tracer.
_UNUSUAL_KEYS = ~DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView).raw_repr()

# A schema has at most 64 arguments. So attention_bwd has its modifiers in an overload of their own, which
# lacks the dims that its tensors always show.
_MODIFIED = "modified"
_LEFT_OUT = {
    ("attention_bwd", ""): {"sinks", "slopes", "soft_cap", "chunk", "slopes_b"},
    ("attention_bwd", _MODIFIED): {"b", "h", "hk", "d", "dvo", "tq", "tkv"},
}
# Every eager call asks these.
_count_dispatch_modes, _has_torch_function = torch._C._len_torch_dispatch_stack, torch._C._has_torch_function
_any_requires_grad, _is_deterministic = torch._C._any_requires_grad, torch._C._get_deterministic_algorithms

ops = torch.ops.karat
_definitions = torch.library.Library("karat", "DEF")


def _schema(op: Declaration, overload: str) -> str:
    """An overload is named after the attribute that it requires, with which the result is a list."""
    arguments: list[str] = []
    left_out = _LEFT_OUT.get((op.name, overload), ())
    for name, each in op.signature().parameters.items():
        if name in op.inputs and name not in left_out:
            kind = f"Tensor(a{len(arguments)}!)" if op.is_in_place and name in op.updated else "Tensor"
            arguments.append(f"{kind} {name}" if each.default is each.empty else f"{kind}? {name}=None")
    arguments.append("*")
    for name, python_type in op.attributes.items():
        if name == overload:
            arguments.append(f"{python_type.__name__} {name}")
        elif name not in left_out and (overload or name not in op.list_with):
            arguments.append(f"{python_type.__name__}? {name}=None")
    if not op.inputs:
        arguments.append("Device? device=None")
    result = "Tensor[]" if overload or op.returns_list else "Tensor"
    if op.is_in_place:
        result = f"({', '.join(['Tensor'] * (len(op.outputs) - len(op.updated)))})"
    return f"({', '.join(arguments)}) -> {result}"


def _overload_for(op: Declaration, arguments: Mapping[str, Any]) -> Any:
    given = {name for name, value in arguments.items() if value is not None}
    usual = _MODIFIED if given & _LEFT_OUT.get((op.name, ""), set()) else "default"
    return getattr(getattr(ops, op.title), next((name for name in op.list_with if name in given), usual))


def _within_schema(op: Declaration, keywords: dict[str, Any]) -> dict[str, Any]:
    """Without those that the call's overload lacks, which say nothing that the others do not."""
    if (op.name, "") not in _LEFT_OUT:
        return keywords
    is_modified = any(keywords.get(name) is not None for name in _LEFT_OUT[op.name, ""])
    left_out = _LEFT_OUT[op.name, _MODIFIED * is_modified]
    return {name: value for name, value in keywords.items() if name not in left_out}


def _by_name(op: Declaration, inputs: Inputs) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in zip(op.inputs, inputs, strict=False) if tensor is not None}


def _outputs_by_name(binding: Binding, result: Tensor | list[Tensor]) -> dict[str, Tensor]:
    results = [result] if isinstance(result, Tensor) else result
    return {output.name: each for output, each in zip(binding.outputs, results, strict=True)}


def _present_size(size: Any) -> int:
    """Reads a symbolic size without making the compiled graph depend on its value."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else None
    return int(size if hint is None else hint)


def _bind_shapes(op: Declaration, tensors: Mapping[str, Tensor], attributes: Mapping[str, Any]) -> Binding:
    arguments = [
        Argument(name, dtype_name(each), tuple(map(_present_size, each.shape)))
        for name, each in tensors.items()
    ]
    words = {name: value for name, value in attributes.items() if name != "device"}
    return bind(op.line(words, tensors), arguments)


def _run(op: Declaration, /, *inputs: Tensor | None, **attributes: Any) -> Any:
    form, tensors, layouts, state = find_form(op, inputs, attributes)
    return form.result(form.launch(tensors, layouts, state))


def _infer(op: Declaration, /, *inputs: Tensor | None, **attributes: Any) -> Any:
    """The outputs without their elements. Symbolic sizes stay so wherever the op's shapes allow."""
    tensors = _by_name(op, inputs)
    device = device_of(op, {name: each.device for name, each in tensors.items()}, attributes.get("device"))
    binding = _bind_shapes(op, tensors, attributes)
    for name, axis in binding.pinned:
        int(tensors[name].shape[axis])  # makes the graph depend on it
    outputs = []
    for output in binding.outputs:
        if op.is_in_place and output.name.removesuffix("_out") in op.updated:
            continue
        shape = [
            extent
            if source is None
            else tensors[source.input].shape[source.axis] // source.divisor * source.factor
            for extent, source in zip(output.shape, output.sources, strict=True)
        ]
        outputs.append(torch.empty(shape, dtype=getattr(torch, output.dtype), device=device))
    return Call(op, tensors, attributes).result(outputs)


def _call(name: str, tensors: Tensors, attributes: Mapping[str, Any]) -> Tensors:
    binding = _bind_shapes(declarations()[name], tensors, attributes)
    return _outputs_by_name(binding, getattr(ops, name)(**tensors, **attributes))


def _cast(tensor: Tensor, dtype: str) -> Tensor:
    return tensor.to(getattr(torch, dtype))


def _below_autograd(op: Declaration, tensors: Tensors, attributes: Mapping[str, Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return _overload_for(op, {**tensors, **attributes})(**tensors, **attributes)


@functools.cache
def _is_plain(keys: int) -> bool:
    """Whether only the kernel lies below autograd: no mode, subclass, transform or lazy negation."""
    below = DispatchKeySet.from_raw_repr(keys) & torch._C._after_autograd_keyset
    below = below.remove(DispatchKey.ADInplaceOrView).remove(DispatchKey.BackendSelect)
    return below.highestPriorityTypeId() in (DispatchKey.CPU, DispatchKey.CUDA)


class _Redispatched(Call):
    """A call that has more than the kernel below autograd."""

    def launch(self, tensors: Sequence[Tensor], layouts: Layouts, state: State) -> list[Tensor]:
        given = dict(zip(self.input_names, tensors, strict=True))
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):  # for the levels beneath this one
            result = _below_autograd(self.op, given, self.attributes)
        self._binding = _bind_shapes(self.op, given, self.attributes)
        self.output_names = [output.name for output in self._binding.outputs]
        return [result] if isinstance(result, Tensor) else result

    def binding(self, layouts: Layouts, state: State) -> Binding:
        return self._binding


class _Differentiable(torch.autograd.function._SingleLevelFunction):  # type: ignore[misc]
    """torch.library.register_autograd would cost several times as much for a list of outputs.

    It is applied where the dispatcher has already picked one level of torch.func's transforms, if any.
    """

    @staticmethod
    def forward(ctx: Any, arguments: tuple[Call, Layouts, State], *inputs: Tensor) -> tuple[Tensor, ...]:
        call, layouts, state = arguments
        outputs = tuple(call.launch(inputs, layouts, state))
        ctx.call = arguments, _is_deterministic()
        if call.saved is not None:
            # What save_for_backward, mark_non_differentiable and set_materialize_grads do.
            ctx.to_save = call.pick_saved(inputs + outputs)
            ctx.non_differentiable = call.pick_constants(outputs)
            ctx.materialize_grads = False
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        (call, layouts, state), is_deterministic = ctx.call
        rule, _ = rule_of(call.op) or (None, ())
        if rule is None:
            raise no_gradient(call.op)
        attributes = call.attributes | (state or {})
        further = {
            name: each for name, each in zip(call.output_names[1:], others, strict=True) if each is not None
        }
        backward = Backward(
            call.op, call.binding(layouts, state), attributes, _call, _cast, is_deterministic, further
        )
        saved = dict(zip(call.saved, ctx.saved_tensors, strict=True))
        gradients = {} if gradient is None and not further else rule(backward, saved, gradient)
        needed = zip(call.input_names, ctx.needs_input_grad[1:], strict=True)
        return None, *(gradients.get(name) if is_needed else None for name, is_needed in needed)


def _launch(call: Call, tensors: Sequence[Tensor], layouts: Layouts, state: State) -> Any:
    """Launches a call, and records it for autograd if that is wanted."""
    if not (call.requires_grad and torch.is_grad_enabled()):
        return call.result(call.launch(tensors, layouts, state))
    if call.op.is_in_place:
        raise Error(f"{call.op.title} has no gradient; call it under torch.no_grad(), or detach its inputs")
    return call.result([*_Differentiable.apply((call, layouts, state), *tensors)])


def _has_tangent(tensor: Tensor | None) -> bool:
    return tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None


def _record(op: Declaration, keys: DispatchKeySet, /, *inputs: Tensor | None, **attributes: Any) -> Any:
    """The autograd kernel. A plain call is launched at once and not dispatched a second time."""
    if forward_ad._current_level >= 0 and any(map(_has_tangent, inputs)):
        raise Error(f"{op.name} has no forward-mode derivative; use torch.func.grad, vjp or backward")
    if _is_plain(keys.raw_repr()):
        return _launch(*find_form(op, inputs, attributes))
    tensors = _by_name(op, inputs)
    if not (torch.is_grad_enabled() and _any_requires_grad(*inputs)):
        return _below_autograd(op, tensors, attributes)
    with enable_single_level_autograd_function():
        return _launch(_Redispatched(op, tensors, attributes), list(tensors.values()), (), None)


def _has_only(keys: DispatchKeySet, usual: DispatchKeySet) -> bool:
    return not keys.raw_repr() & ~usual.raw_repr()


def _is_ordinary(tensor: Tensor) -> bool:
    with torch.inference_mode(False):
        usual = torch._C._dispatch_keys(torch.empty(0, device=tensor.device))
    return (tensor.is_cuda or tensor.is_cpu) and _has_only(torch._C._dispatch_keys(tensor), usual)


def _may_skip_dispatcher(op: Declaration, tensors: Sequence[Tensor]) -> bool:
    """A form's guards also see the thread's dispatch keys, so this holds for all calls that they accept."""
    return (
        not torch._C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_KEYS
        and not (op.name in _AUTOCAST and torch._C._is_any_autocast_enabled())
        and all(map(_is_ordinary, tensors))
    )


class _Packet(torch._ops.OpOverloadPacket):  # type: ignore[misc]
    """Takes a repeated eager call straight to the kernel: the dispatcher would take longer than the launch.

    A form of call is known here once the dispatcher has accepted it, on ordinary tensors.
    """

    _declaration: Declaration

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        op = self._declaration
        if (
            _count_dispatch_modes()
            or _has_torch_function((*args, *kwargs.values()) if kwargs else args)
            or forward_ad._current_level >= 0
            or profiler._is_profiler_enabled
        ):
            return self._op(*args, **_within_schema(op, kwargs))
        try:
            key, form, tensors, layouts, state = describe(op, args, kwargs, False)
        except (TypeError, RuntimeError):  # the dispatcher says what is wrong
            return self._op(*args, **_within_schema(op, kwargs))
        if form is not None:
            return _launch(form, tensors, layouts, state)
        result = self._op(*args, **_within_schema(op, kwargs))
        if tensors and _may_skip_dispatcher(op, tensors):
            remember(key, Form(op, args, kwargs))
        return result


def _autocast(op: Declaration, device: str, /, *inputs: Tensor | None, **attributes: Any) -> Any:
    """Products narrow their operands, and add widens one to the other, unless the call names `dtype`."""
    tensors = _by_name(op, inputs)
    names = [name for name in _NARROWED.get(op.name, op.inputs) if name in tensors]
    if attributes.get("dtype") is None and names and tensors[names[0]].dtype in _CASTABLE:
        names = [name for name in names if tensors[name].dtype in _CASTABLE]
        widest = functools.reduce(torch.promote_types, [tensors[name].dtype for name in names])
        dtype = torch.get_autocast_dtype(device) if op.name in _NARROWED else widest
        tensors |= {name: tensors[name].to(dtype) for name in names}
    with torch.autocast(device, enabled=False):
        return _overload_for(op, {**tensors, **attributes})(**tensors, **attributes)


def _define(op: Declaration) -> None:
    for overload in ("", *op.list_with, *[_MODIFIED] * ((op.name, _MODIFIED) in _LEFT_OUT)):
        name = f"{op.title}.{overload}".removesuffix(".")
        tags = torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout
        _definitions.define(name + _schema(op, overload), tags=tags)
        _definitions.impl(name, functools.partial(_run, op), "CompositeExplicitAutograd")
        torch.library.register_fake(f"karat::{name}", functools.partial(_infer, op), lib=_definitions)
        _definitions.impl(name, functools.partial(_record, op), "Autograd", with_keyset=True)
        for device in ("cpu", "cuda") if op.name in _AUTOCAST else ():
            _definitions.impl(name, functools.partial(_autocast, op, device), f"Autocast{device.upper()}")
    packet = getattr(ops, op.title)
    packet._declaration, packet.__class__ = op, _Packet


class checking(TorchDispatchMode):  # type: ignore[misc]
    """While active, judges every karat op against the reference, on the tensors that it really gets.

    A wrong result raises an AssertionError. `checked` lists the plans of the calls that passed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.checked: list[Plan] = []

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Inputs = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function.namespace != "karat":
            return function(*args, **(kwargs or {}))
        op = function.overloadpacket._declaration
        form, tensors, layouts, _ = find_form(op, args, kwargs or {})
        form.check_contents(tensors, layouts)  # before a kernel follows a stray index
        inputs = _by_name(op, args)
        updated = {name: inputs[name] for name in op.updated if op.is_in_place and name in inputs}
        before = inputs | {name: each.clone() for name, each in updated.items()}
        result = function(*args, **(kwargs or {}))
        binding = _bind_shapes(op, inputs, kwargs or {})
        returned = iter([result] if isinstance(result, Tensor) else result or ())
        outputs = {f"{name}_out": each for name, each in updated.items()}
        outputs |= {each.name: next(returned) for each in binding.outputs if each.name not in outputs}
        device = next(iter(outputs.values())).device
        chosen = plan(binding.case, device=device.index if device.type == "cuda" else "cpu", **inputs)
        assert_correct(binding.case, before, outputs, allow=chosen.allow)
        self.checked.append(chosen)
        return result


for _op in declarations().values():
    for _variant in _op.variants:
        _define(_variant)
