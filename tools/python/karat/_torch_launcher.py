"""Launches a golden kernel on PyTorch's tensors. Every eager call pays for this file's Python."""

import functools
import json
import operator
import struct
from array import array
from collections.abc import Callable, Mapping, Sequence
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from karat._binding import HELD_AS, Argument, Binding, Declaration, bind, to_json
from karat._dtypes import dtype_name
from karat._errors import Error
from karat._gradients import FURTHER_OUTPUTS, rule_of
from karat._library import backend, last_error, library

# Each tensor's shape and strides in turn.
Layouts = tuple[int, ...]
# The values of Declaration.random_state, which are no part of a form.
State = dict[str, int] | None
Picker = Callable[[tuple[Any, ...]], tuple[Any, ...]]

# Twice as fast as torch.empty.
_empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu
_empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cuda
_Guard = torch._C._dynamo.guards.TensorGuards
_matches, _address, _is_deterministic = _Guard.check, Tensor.data_ptr, torch._C._get_deterministic_algorithms
_current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_resize, _launch = library().karat_resize, library().karat_launch
_DTYPES = {name: getattr(torch, held) for name, held in HELD_AS.items() if hasattr(torch, held)}

# A workspace up to this size, such as a counter, is offered to the next new size unasked.
_SMALL_WORKSPACE = 4096
# Of each form's sizes that were worked out from another. That is quick, and fresh memory for more is not.
_MOST_RESIZED = 256
_MOST_REMEMBERED = 4096
forms: dict[tuple[Any, ...], list["Form"]] = {}
_remembered = 0


def _count_one_more() -> None:
    """Of forms and the sizes that they have found from scratch."""
    global _remembered
    _remembered += 1
    if _remembered > _MOST_REMEMBERED:
        forms.clear()
        _remembered = 0


def remember(key: tuple[Any, ...], form: "Form") -> "Form":
    _count_one_more()
    forms.setdefault(key, []).append(form)
    return form


def device_of(
    op: Declaration, devices: Mapping[str, torch.device], named: torch.device | None
) -> torch.device:
    first, device = next(iter(devices.items()), ("device", torch.device(named or "cpu")))
    for name, other in devices.items():
        if other != device:
            raise Error(f"{op.name}: {name} must be on the device of {first}, {device}, got {other}")
    return device


def _filled(device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _picker(places: Sequence[int]) -> Picker:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _guard_for(tensor: Tensor) -> Any:
    """Accepts tensors that differ only in their sizes and strides, faster than Python could tell."""
    free = [[None] * tensor.ndim]
    return _Guard(tensor, dynamic_dims_sizes=free, dynamic_dims_strides=free)


class Call:
    """What autograd needs to know of a call. `output_names` is known once it has been launched."""

    output_names: list[str]

    def __init__(self, op: Declaration, inputs: Mapping[str, Tensor], attributes: Mapping[str, Any]) -> None:
        self.op, self.input_names, self.attributes = op, list(inputs), dict(attributes)
        self.requires_grad = any(each.requires_grad for each in inputs.values())
        self._gives_list = op.gives_list(attributes) and not op.is_in_place

    def launch(self, tensors: Sequence[Tensor], layouts: Layouts, state: State) -> list[Tensor]:
        raise NotImplementedError

    def binding(self, layouts: Layouts, state: State) -> Binding:
        raise NotImplementedError

    def result(self, outputs: list[Tensor]) -> Any:
        if self._gives_list:
            return outputs
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    @functools.cached_property
    def saved(self) -> dict[str, int] | None:
        """The tensors that the gradient needs, with their places among the inputs and then the outputs."""
        names, rule = self.input_names + self.output_names, rule_of(self.op)
        return rule and {name: names.index(name) for name in rule[1] if name in names}

    @functools.cached_property
    def pick_saved(self) -> Picker:
        return _picker(list((self.saved or {}).values()))

    @functools.cached_property
    def pick_constants(self) -> Picker:
        """From the outputs, those that are not differentiable."""
        names = enumerate(self.output_names)
        return _picker([at for at, name in names if at > 0 and name not in FURTHER_OUTPUTS])


class _Resized:
    """Owns the calls that karat_resize makes, for as long as a form or a launch holds one of them."""

    def __init__(self) -> None:
        self.handle, self.room = library().karat_new_sizes(), _MOST_RESIZED

    def __del__(self, release: Any = library().karat_release_sizes) -> None:  # noqa: B008 (globals go at exit)
        release(self.handle)


class Form(Call):
    """What calls of every size share: the attributes, the device, and the inputs' dtypes and ranks."""

    _handle = None
    _usual_workspace = 0

    def __init__(self, op: Declaration, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        given = dict(zip(op.inputs, args, strict=False)) | dict(kwargs)
        tensors = {name: each for name, each in given.items() if isinstance(each, Tensor)}
        attributes = {name: given[name] for name in given if name in op.attributes.keys() - op.random_state}
        super().__init__(op, tensors, attributes)
        device = device_of(op, {name: each.device for name, each in tensors.items()}, given.get("device"))
        if device.type not in ("cuda", "cpu"):
            raise Error(f"{op.name}: {next(iter(tensors), 'device')} must be on cuda or cpu, got {device}")
        self._device, self._gpu, self._is_on_gpu = device, device.index, device.type == "cuda"
        if self._is_on_gpu:
            torch.cuda.init()  # an op may have no input that has done it
        self.guards = [_guard_for(each) for each in tensors.values()]
        self._arguments = [Argument(name, dtype_name(each), each.shape) for name, each in tensors.items()]
        self._updated = [at for at, name in enumerate(tensors) if op.is_in_place and name in op.updated]
        self._handle = library().karat_new_form(
            backend(self._is_on_gpu), op.line(attributes, tensors).encode(), to_json(self._arguments).encode()
        )
        if self._handle is None:
            raise last_error()
        # By layouts: the prepared call, each output's shape, strides and dtype, the inputs to copy first, the
        # size of the workspace, and the call's owner.
        self._sizes: dict[Layouts, list[Any]] = {}
        self._from_scratch: dict[Layouts, list[Any]] = {}
        self._resized = _Resized()
        # Where karat_resize leaves each output's shape and strides, after the layouts, and its dtype.
        self._pattern: tuple[Layouts, list[tuple[slice, slice, torch.dtype]]] | None = None

    def __del__(self, release: Any = library().karat_release_form) -> None:  # noqa: B008 (globals go at exit)
        release(self._handle)

    def binding(self, layouts: Layouts, state: State) -> Binding:
        arguments = []
        for name, dtype, shape, _ in self._arguments:
            arguments.append(Argument(name, dtype, layouts[: len(shape)]))
            layouts = layouts[2 * len(shape) :]
        return bind(self.op.line(self.attributes | (state or {}), self.input_names), arguments)

    def _prepare(self, layouts: Layouts) -> list[Any]:
        """Finds the case from scratch."""
        _count_one_more()
        text = library().karat_prepare(self._handle, struct.pack(f"{len(layouts)}q", *layouts))
        if text is None:
            raise last_error()
        call, copied, is_pattern, outputs = json.loads(text.decode())
        for name in copied:
            if self.input_names.index(name) in self._updated:
                raise Error(
                    f"{self.op.title}: {name} cannot be updated in place with the strides that it has"
                )
        self.output_names = [output[0] for output in outputs]
        self._pack = struct.Struct(f"{5 + len(self.input_names) + len(outputs)}P").pack
        if is_pattern:
            places, end = [], len(layouts)
            for _, dtype, shape, _ in outputs:
                start, middle, end = end, end + len(shape), end + 2 * len(shape)
                places.append((slice(start, middle), slice(middle, end), _DTYPES[dtype]))
            self._pattern = (0,) * (end - len(layouts)), places
        allocations = [(tuple(shape), tuple(strides), _DTYPES[dtype]) for _, dtype, shape, strides in outputs]
        return [call, allocations, [self.input_names.index(name) for name in copied], 0, None]

    def _add_size(self, layouts: Layouts) -> list[Any]:
        if self._pattern is not None:
            if self._resized.room <= 0:
                self._sizes, self._resized = self._from_scratch.copy(), _Resized()
            (room, places), owner = self._pattern, self._resized
            buffer = array("q", layouts + room)
            if call := _resize(self._handle, owner.handle, buffer.buffer_info()[0]):
                owner.room -= 1
                numbers = tuple(buffer)
                outputs = [(numbers[shape], numbers[strides], dtype) for shape, strides, dtype in places]
                return self._sizes.setdefault(layouts, [call, outputs, (), self._usual_workspace, owner])
        sized = self._sizes[layouts] = self._from_scratch[layouts] = self._prepare(layouts)
        return sized

    def check_contents(self, tensors: Sequence[Tensor], layouts: Layouts) -> None:
        """Raises an Error for an index out of range and the like. It copies the inputs to the host."""
        call, allocations, copied, _, _owner = self._sizes.get(layouts) or self._add_size(layouts)
        given = [each.contiguous() if at in copied else each for at, each in enumerate(tensors)]
        on_host = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu") for x in given]
        for target, source in zip(on_host, given, strict=True):
            target.copy_(source.detach())
        addresses = array("Q", [*map(_address, on_host), *[0] * len(allocations)])
        if library().karat_check_contents(self._handle, call, addresses.tobytes()) < 0:
            raise last_error()

    def launch(self, tensors: Sequence[Tensor], layouts: Layouts, state: State) -> list[Tensor]:
        stream, empty = 0, _empty_strided_cpu
        if self._is_on_gpu:
            current = _current_gpu()
            if self._gpu != current and self._gpu is not None:
                with torch.cuda.device(self._device):
                    return self.launch(tensors, layouts, state)
            stream, empty = _current_stream(current), _empty_strided_cuda
        if _is_deterministic():  # which fills what no kernel writes
            empty = functools.partial(_filled, self._device)
        call, allocations, copied, size, _ = sized = self._sizes.get(layouts) or self._add_size(layouts)
        if copied:
            tensors = [each.contiguous() if at in copied else each for at, each in enumerate(tensors)]
        if self._updated:
            torch.autograd.graph.increment_version([tensors[at] for at in self._updated])
        words = " ".join([f"{name}={value}" for name, value in state.items()]).encode() if state else b""
        outputs = list(starmap(empty, allocations))
        # The first call learns the workspace's size. It can grow, since alignment may change the kernel.
        while True:
            workspace = empty((size,), (1,), torch.uint8) if size else None
            start = 0 if workspace is None else _address(workspace)
            addresses = map(_address, [*tensors, *outputs])
            size = _launch(self._pack(self._handle, call, stream, start, size, *addresses), words)
            if size == 0:
                return outputs
            if size < 0:
                raise last_error()
            sized[3] = size
            if size <= _SMALL_WORKSPACE:
                self._usual_workspace = size


def describe(
    op: Declaration, args: Sequence[Any], kwargs: Mapping[str, Any], is_dispatched: bool
) -> tuple[tuple[Any, ...], Form | None, list[Tensor], Layouts, State]:
    """Splits a call into the key of its form, that form if it is known, and the arguments of Form.launch."""
    key: list[Any] = [op, is_dispatched]
    tensors, state = [], None
    layouts: Layouts = ()
    if kwargs:
        if not op.random_state.isdisjoint(kwargs):
            state = {
                name: operator.index(kwargs[name]) for name in op.random_state if kwargs.get(name) is not None
            }
            kwargs = {name: None if name in op.random_state else each for name, each in kwargs.items()}
        key.append(tuple(kwargs))
        args = (*args, *kwargs.values())
    for each in args:
        if isinstance(each, Tensor):
            key.append(each.dtype)
            layouts = (*layouts, *each.shape, *each.stride())
            tensors.append(each)
        else:
            key.append(each)
    whole = tuple(key)
    for form in forms.get(whole, ()):
        if all(map(_matches, form.guards, tensors)):
            return whole, form, tensors, layouts, state
    return whole, None, tensors, layouts, state


def find_form(
    op: Declaration, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Form, list[Tensor], Layouts, State]:
    key, form, tensors, layouts, state = describe(op, args, kwargs, True)
    return form or remember(key, Form(op, args, kwargs)), tensors, layouts, state
