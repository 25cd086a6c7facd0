"""Catches every ATen op of a reference: keeps its views, casts and writes in order, and finds its model."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

from karat._rule import torch_ops as ops
from karat._rule.formats import F32, coarsest
from karat._rule.noise import FUNCTIONS
from karat._rule.runner import Runner
from karat._rule.torch_dispatch import UncompiledMode
from karat._rule.torch_fused import FUSED
from karat._rule.torch_steps import Call, Steps
from karat._rule.torch_tensor import FORMAT_OF, Declared, Origin, each_tensor, is_float, wide_dtype

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

_MODELS: dict[str, Callable[[Steps, Call], Any]] = {
    **dict.fromkeys(ops.MOVES, Steps.move),
    "nan_to_num": Steps.finite,
    **dict.fromkeys(ops.DECISIONS, Steps.decide),
    **dict.fromkeys(ops.RANKINGS, Steps.rank),
    **dict.fromkeys([*ops.ADDITIONS, *FUNCTIONS, "mul", "pow"], Steps.pointwise),
    **dict.fromkeys(ops.LONG_PRODUCTS, Steps.long_product),
    **dict.fromkeys(ops.SUMMATIONS, Steps.summation),
    **dict.fromkeys(ops.RAMPS, Steps.ramp),
    **dict.fromkeys(ops.STABLE, functools.partial(Steps.stable, is_wide=True)),
}
# Views that change what the bits mean. Their results here are copies.
_COPYING_VIEWS = {"_conj": aten.conj_physical.default, "_neg_view": aten.neg.default}


@functools.cache
def _is_composite(op: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE))


@functools.cache
def _is_view(op: Any) -> bool:
    return bool(op.is_view or _name(op) in ops.VIEWS or torch.Tag.inplace_view in op.tags)


@functools.cache
def _name(op: Any) -> str:
    name: str = op.overloadpacket.__name__
    return name if op.namespace == "aten" else f"{op.namespace}::{name}"


@functools.cache
def _outs(op: Any) -> list[str]:
    return [each.name for each in op._schema.arguments if each.is_out]


def _is_integer(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and not is_float(x)


class Mode(UncompiledMode):
    """One run. What it learns about the reference goes to `runner`."""

    def __init__(self, steps: Steps, runner: Runner, device: Any) -> None:
        super().__init__()
        self.steps = steps
        self._runner = runner
        self._device = device
        self._captured: dict[tuple[int, Any], tuple[Any, Any, Origin]] = {}
        self._own_integers: set[int] = set()
        self._captured_integers: list[tuple[Any, Any]] = []
        self._decomposing: list[Any] = []
        # Whether a backward pass may compute the operand of the current fused op again.
        self.may_recompute = False
        # The peaks of each softmax that may be recomputed, by its shape, until its backward takes them.
        self.peaks: dict[Any, list[Any]] = {}

    def declared(self, x: Any) -> Any:
        """A tensor that the reference captures, such as a weight, stands for a copy that lasts one run."""
        if isinstance(x, Declared) or not is_float(x):
            return x
        if x.is_conj() or x.is_neg() or x._is_zerotensor():
            x = x.clone()
        storage = x.untyped_storage()
        key = storage.data_ptr(), x.dtype
        if key not in self._captured or not storage.nbytes():
            whole = torch.empty(0, dtype=x.dtype, device=x.device).set_(storage)
            origin = Origin(FORMAT_OF[x.dtype], is_settled=FORMAT_OF[x.dtype].is_narrow)
            self._captured[key] = storage, whole.to(self._device, wide_dtype(x.dtype), copy=True), origin
        _, wide, origin = self._captured[key]
        return Declared(wide.as_strided(x.shape, x.stride(), x.storage_offset()), x.dtype, origin)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(op)
        if op.namespace == "prims":  # PyTorch's decompositions call these, and each wraps an ATen op
            with self:
                return op.impl_aten(*args, **kwargs)
        if _is_composite(op):
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if _is_view(op):
            return self._view(op, name, args, kwargs)

        call = self._call(op, name, args, kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            self._runner.random_ops.add(name)
            results = self.steps.stable(call, is_wide=False)
            return args[0] if name.endswith("_") else results
        if op._schema.is_mutable and op.namespace == "aten":
            return self._write(call, args, kwargs)
        return each_tensor(self._note_made, self._compute(call))

    def _note_made(self, y: Any) -> Any:
        if not isinstance(y, Declared) and y.layout == torch.strided:
            self._own_integers.add(y.untyped_storage().data_ptr())
        return y

    def note_unseen_steps(self, library: str) -> None:
        self._runner.opaque.add(library)
        self._runner.needs_estimate = True

    def restore(self) -> None:
        """Undoes what the run wrote to integer tensors that it captures, such as a count of batches."""
        for storage, before in self._captured_integers:
            storage.copy_(before)

    def _call(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Call:
        floats: list[Declared] = []
        devices = set()

        def operand(x: Any) -> Any:
            x = self.declared(x)
            if isinstance(x, Declared):
                floats.append(x)
            else:
                devices.add(x.device)
            return x

        args, kwargs = each_tensor(operand, args), kwargs and each_tensor(operand, kwargs)
        # A reference that was written for the CPU makes its indices there.
        is_mixed = devices - {self._device} and (floats or len(devices) > 1)
        if name.endswith("_") and _is_integer(args[0]):
            home = args[0].device
            args = each_tensor(lambda x: x if isinstance(x, Declared) else x.to(home), args)
        elif is_mixed:
            args, kwargs = each_tensor(self._on_device, (args, kwargs))
        return Call(op, name, args, kwargs, floats)

    def _on_device(self, x: Any) -> Any:
        return x if isinstance(x, Declared) else x.to(self._device)

    def _compute(self, call: Call) -> Any:
        if call.name == "_to_copy":
            return self._cast(call.args[0], call.kwargs)
        if call.name in ops.FILLS:
            return self._fill(call)
        if not call.floats and (call.name not in ops.RANKINGS):
            results = call.op(*call.args, **call.kwargs)
            first = results[0] if isinstance(results, tuple | list) and results else results
            if not is_float(first):
                return results
            call.dtype = first.dtype
            if "device" in call.kwargs:
                call.kwargs |= {"dtype": first.dtype, "device": self._device}
            call.args = each_tensor(self._on_device, call.args)
        if call.op._overloadname == "dtype" and call.name in ops.SUMMATIONS:
            *call.args, call.dtype = call.args
            call.op = call.op.overloadpacket.default
        if call.name in ops.VARIANTS:
            call.name = ops.VARIANTS[call.name](call.args, call.kwargs)
        if model := _MODELS.get(call.name):
            return model(self.steps, call)
        if call.name in FUSED:
            return self._fused(call)
        if call.op in decomposition_table and call.op not in self._decomposing:
            results = self._decompose(call.op, decomposition_table[call.op], call.args, call.kwargs)
            if results is not NotImplemented:
                return results
        return self._opaque(call)

    def _decompose(self, op: Any, steps: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._decomposing.append(op)
        try:
            with self:
                return steps(*args, **kwargs)
        finally:
            self._decomposing.pop()

    def _fused(self, call: Call) -> Any:
        def in_f32(x: Any) -> Any:
            is_narrow = isinstance(x, Declared) and FORMAT_OF[x.dtype].is_narrow
            return self._cast(x, {"dtype": torch.float32}) if is_narrow else x

        first = call.args[0]
        self.may_recompute = (
            isinstance(first, Declared) and first.requires_grad and not first.origin.is_settled
        )
        results = self._decompose(call.op, FUSED[call.name], each_tensor(in_f32, call.args), call.kwargs)
        dtype = _result_dtype(call)
        keeps_statistics = call.name.startswith("native_")

        def declare(y: Any) -> Any:
            if not FORMAT_OF[dtype].is_narrow or (keeps_statistics and y is not results[0]):
                return y
            if FORMAT_OF[dtype].is_fp8:
                return self._cast(y, {"dtype": dtype})
            return Declared(y.wide, dtype, Origin(y.origin.source))

        return each_tensor(declare, results)

    def _opaque(self, call: Call) -> Any:
        self._runner.opaque.add(_name(call.op))
        # Its thresholds may depend on the dtype, as a pseudo-inverse's do, so some runs are PyTorch's own.
        is_native = self.steps.noise and self.steps.noise.rounds and FORMAT_OF[call.dtype] == F32
        if call.op.namespace == "aten" and not is_native:
            with contextlib.suppress(RuntimeError):  # it has no fp64 form, or will say again what is wrong
                return self.steps.stable(call, is_wide=True)
        return self.steps.stable(call, is_wide=False)

    def _fill(self, call: Call) -> Any:
        like = call.args[0] if isinstance(call.args[0], torch.Tensor) else None
        args = call.args if like is None else (getattr(like, "wide", like), *call.args[1:])
        dtype = call.kwargs.get("dtype") or getattr(like, "dtype", None)
        dtype = dtype or call.op(*args, **call.kwargs | {"device": "meta"}).dtype
        if dtype not in FORMAT_OF:
            y = call.op(*args, **call.kwargs)
            return y.zero_() if call.name in ops.UNWRITTEN else y
        kwargs = call.kwargs | {"dtype": wide_dtype(dtype), "device": self._device}
        y = (aten.zeros.default if call.name == "_efficientzerotensor" else call.op)(*args, **kwargs)
        is_blank = call.name in ops.UNWRITTEN or "zero" in call.name
        return Declared(
            y.fill_(math.nan) if call.name in ops.UNWRITTEN else y, dtype, Origin(is_settled=is_blank)
        )

    def _cast(self, x: Any, kwargs: dict[str, Any]) -> Any:
        """A cast to 16 bits may be made or skipped. One to FP8 or to integers is part of the function."""
        dtype, noise = kwargs.get("dtype") or x.dtype, self.steps.noise
        origin = x.origin if isinstance(x, Declared) else Origin()
        if is_float(x) and (dtype not in FORMAT_OF or FORMAT_OF[dtype].is_fp8):
            self._runner.has_decisions = True
        if dtype not in FORMAT_OF:
            values = self.steps.read(x, origin.source)
            if noise and is_float(x) and dtype in (torch.int8, torch.uint8):
                junk = 255 * noise.lean  # C++ does not say what NaN and infinity become
                values = values.nan_to_num(junk, junk, junk)
            return aten._to_copy(values, **kwargs)

        to, held_in = FORMAT_OF[dtype], FORMAT_OF.get(x.dtype)
        kwargs = kwargs | {"dtype": wide_dtype(dtype), "device": self._device, "non_blocking": False}
        if to == held_in:
            return Declared(aten._to_copy(x.wide, **kwargs), dtype, Origin(**vars(origin)))
        if to.is_fp8:
            values = aten._to_copy(self.steps.read(x, origin.source), **kwargs)
            return Declared(values.float().to(dtype).double(), dtype, Origin(to, is_settled=True))
        values = aten._to_copy(self.steps.read(x), **kwargs)
        if held_in and (held_in.is_fp8 or (held_in.is_narrow and not to.is_narrow)):
            return Declared(values, dtype, Origin(coarsest([origin.source, held_in]), is_settled=True))
        if to <= self._runner.working:
            return Declared(values, dtype, Origin(origin.source, is_settled=origin.is_settled))
        # Inside a decomposition it only marks where PyTorch's own kernel stores its result.
        cast = None if self._decomposing and to != F32 else to
        return Declared(values, dtype, Origin(origin.source, cast))

    def _view(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        x, rest = args[0], args[1:]
        if name == "lift_fresh":  # torch.tensor(...)
            if not is_float(x):
                return self._note_made(x)
            return Declared(x.to(self._device, wide_dtype(x.dtype), copy=True), x.dtype, Origin())
        if name in _COPYING_VIEWS:
            return self._compute(self._call(_COPYING_VIEWS[name], "neg", args, kwargs))
        if op is aten.view.dtype and rest[0] != x.dtype and (is_float(x) or rest[0] in FORMAT_OF):
            return self._reinterpret(self.declared(x), rest[0])
        if not isinstance(x, Declared):
            return op(*args, **kwargs)
        if op is aten.view.dtype:
            op, rest = aten.alias.default, ()
        rest = each_tensor(lambda each: getattr(self.declared(each), "wide", each), rest)
        if torch.Tag.inplace_view in op.tags:
            x.hold(op(aten.alias(x.wide), *rest, **kwargs))
            return x
        dtype = {"view_as_real": x.dtype.to_real, "view_as_complex": x.dtype.to_complex}.get(name)
        views = op(x.wide, *rest, **kwargs)
        # A view shares its base's version counter, which inference tensors lack.
        differs = x.is_inference() != torch.is_inference_mode_enabled()
        with torch.inference_mode(x.is_inference()) if differs else contextlib.nullcontext():
            return each_tensor(lambda y: Declared(y, dtype() if dtype else x.dtype, x.origin), views)

    def _reinterpret(self, x: Any, dtype: Any) -> Any:
        """The bits of a float are those of its declared dtype."""
        self._runner.has_decisions = True
        bits = self.steps.read(x).to(x.dtype).view(dtype)
        if dtype not in FORMAT_OF:
            return bits
        source = FORMAT_OF[dtype]
        return Declared(bits.to(self._device, wide_dtype(dtype)), dtype, Origin(source, is_settled=True))

    def _write(self, call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
        """An op that works in place or has `out=`. `args` and `kwargs` are as the reference gave them."""
        if outs := _outs(call.op):
            given = {key: each for key, each in kwargs.items() if key not in outs}
            with self:
                results = call.op.overloadpacket(*args, **given)
                results = results if len(outs) > 1 else [results]
                targets = [
                    kwargs[key].resize_(y.shape).copy_(y)
                    if kwargs[key].shape != y.shape
                    else kwargs[key].copy_(y)
                    for key, y in zip(outs, results, strict=True)
                ]
            return tuple(targets) if len(outs) > 1 else targets[0]
        if (
            _is_integer(args[0])
            and (storage := args[0].untyped_storage()).data_ptr() not in self._own_integers
        ):
            self._own_integers.add(storage.data_ptr())
            self._captured_integers.append((storage, storage.clone()))
        if not call.floats:
            return call.op(*call.args, **call.kwargs)
        if not call.name.endswith("_"):
            return self._compute(call)

        name, target = call.name[:-1], call.args[0]
        model = ops.VARIANTS[name](call.args, call.kwargs) if name in ops.VARIANTS else name
        if model in ops.MOVES and isinstance(target, torch.Tensor):
            self._store(call)
        elif hasattr(aten, name):
            with self:
                results = getattr(aten, name)(*args, **kwargs)
                for each, y in (
                    zip(target, results, strict=True) if isinstance(target, list) else [(target, results)]
                ):
                    each.copy_(y)
        else:
            self._opaque(call)
        return args[0] if call.op._schema.returns else None

    def _store(self, call: Call) -> None:
        """Moves values into the first argument, which casts them to its dtype."""
        target = call.args[0]

        def operand(x: Any) -> Any:
            if is_float(x) or call.name == "copy_":
                x = x if x.dtype == target.dtype else self._cast(x, {"dtype": target.dtype})
            if not isinstance(x, Declared):
                return x
            target.origin.absorb(x.origin)
            return x.wide

        rest, kwargs = each_tensor(operand, (call.args[1:], call.kwargs))
        call.op(getattr(target, "wide", target), *rest, **kwargs)


def _result_dtype(call: Call) -> Any:
    """Of a fused op, some of which are told it."""
    if call.name == "_scaled_mm":
        return (call.args[6] if call.args[6:] else None) or call.args[0].dtype
    if call.name in ("_softmax", "_log_softmax") and call.args[2]:
        return torch.float32
    if call.name.startswith("native_"):
        return call.args[0].dtype
    return next((each for each in call.args if isinstance(each, torch.dtype)), call.dtype)
