"""Python functions as a backend, served by the same worker code as a library's kernels."""

import contextlib
import ctypes
import os
import platform
import re
import sys
from collections.abc import Callable, Generator, Sequence
from types import ModuleType
from typing import Any

from karat import _abi
from karat._arrays import Buffer, Framework, load_framework
from karat._binding import declarations
from karat._compilers import EagerGuard, sweeping
from karat._errors import Error, NoGpuError, Unsupported, describe
from karat._kernel import Kernel, Paused, TakesBuffers
from karat._own_op import Turns
from karat._peers import PEERS, version_of
from karat._signature import ByName, by_output_name, comma_list
from karat._triton import emulated_gpu, emulated_tensors, interpreter_note

_JAX_NOTE = "JAX has streams of its own, so stream order is not checked and its timings include dispatch"


def _value_of(param: _abi.Param, kind: str) -> int | float | bool | str:
    values = {"d": param.integer, "i": param.integer, "r": param.real, "f": param.integer != 0}
    return values.get(kind, param.text.decode())  # type: ignore[no-any-return]


def _all_outputs(op: str) -> Sequence[str]:
    """Also those that only some cases have. An own op has none of that kind."""
    return declarations()[op].outputs if op in declarations() else ()


def _status_of(message: _abi.Message, step: Callable[[], None]) -> int:
    """No exception may cross into C."""
    try:
        step()
    except Unsupported as reason:
        message.say(str(reason))
        return _abi.UNSUPPORTED
    except BaseException as error:
        message.say(describe(error))
        return _abi.ERROR
    return _abi.OK


class Worker:
    """`device` is a GPU's number, "cpu", or "" for a GPU if every kernel's framework sees one."""

    def __init__(self, kernels: Sequence[Kernel], device: str) -> None:
        self._kernels = kernels
        self._functions = [ByName(kernel.function) for kernel in kernels]
        self._arguments = [kernel.arguments().encode() for kernel in kernels]
        self._frameworks = {kernel.arrays: load_framework(kernel.arrays) for kernel in kernels}
        self._note = ""
        self._gpu = self._choose_gpu(device.lower())
        if self._gpu is not None and "jax" in self._frameworks:
            self._note = _JAX_NOTE
        if self._gpu is None and not self._note:
            self._note = interpreter_note()
        for framework in self._frameworks.values():
            framework.gpu = self._gpu

        self._eager_guard = EagerGuard()
        self.turns = Turns()

        # Once set, cases that were still queued are declined.
        self.is_abandoned = False

        # The call in progress.
        self._roles = ""
        self._configuration = 0
        self._configurations_text: Any = None
        self._index = 0
        self._allow = b""
        self._params: dict[str, Any] = {}
        self._inputs: dict[str, Buffer] = {}
        self._outputs: dict[str, Buffer] = {}
        self._result: Any = None
        self._paused: Paused | None = None

    def _choose_gpu(self, device: str) -> int | None:
        if device in ("cpu", "cpu:0"):
            return None
        named = re.fullmatch(r"(?:cuda|gpu)?|(?:cuda:|gpu:)?(\d+)", device)
        if not named:
            raise Error(f"device must be a GPU's number, cuda:N or cpu, got {device!r}")
        blind = [name for name, framework in self._frameworks.items() if not framework.sees_gpu()]
        # A framework sees no GPU behind a broken driver either. Opening it then reports the driver's error.
        if not blind or ("numpy" not in blind and _abi.is_driver_broken()):
            return int(named[1] or 0)
        if "numpy" in blind and device:
            raise Error(f'arrays="numpy" runs on the CPU, got device {device}')
        if device:
            raise NoGpuError(f"{blind[0]} sees none")
        if "numpy" not in blind and _abi.cuda_driver() is not None:
            self._note = f"this machine has a GPU, but {blind[0]} sees none, so the kernels ran on the CPU"
        return None

    def serve(self, socket: int, memory_file: int) -> None:
        """Returns when the karat program closes the socket."""
        run = _abi.RunFunction(lambda _, call, message: _status_of(message[0], lambda: self._try(call[0])))
        table = (_abi.Kernel * len(self._kernels))()
        for index, kernel in enumerate(self._kernels):
            table[index] = _abi.Kernel(
                op=kernel.op_name.encode(),
                name=kernel.name.encode(),
                where=kernel.domain().encode(),
                run=run,
                plan=_abi.PlanFunction(self._on_plan),
                overwrites=",".join([kernel.overwrites, *kernel.in_place]).encode(),
                repeatable=kernel.repeatable,
                context=index,
            )
        backend = _abi.Backend(
            abi_version=_abi.ABI_VERSION,
            device=_abi.DEVICE_CPU if self._gpu is None else _abi.DEVICE_CUDA,
            kernels=table,
            num_kernels=len(table),
            note=self._note.encode(),
            versions=self._versions().encode(),
        )
        hooks = _abi.Hooks(
            arguments=(ctypes.c_char_p * len(table))(*self._arguments),
            announce=_abi.AnnounceFunction(self._announce),
            collect=_abi.CollectFunction(
                lambda omitted, message: _status_of(message[0], lambda: self._collect(omitted[0]))
            ),
        )
        connection = _abi.Connection(socket, memory_file, self._gpu or 0, self._source_files())
        with emulated_gpu() if self._gpu is None else contextlib.nullcontext():
            _abi.library().karat_serve(*map(ctypes.byref, (backend, hooks, connection)))

    def _source_files(self) -> bytes:
        """The kernels' own files, and every loaded module that is neither installed nor karat's."""
        installed = (os.path.dirname(os.__file__) + "/", os.path.dirname(__file__) + "/_")
        own = {getattr(kernel.function, "__module__", None) for kernel in self._kernels}
        files = []
        for name, module in list(sys.modules.items()):
            # Through vars, since some modules make up any attribute that is asked for.
            file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
            if isinstance(file, str) and (
                name in own or not (file.startswith(installed) or "-packages/" in file)
            ):
                files.append(os.fsencode(file))
        return b"\n".join(files)

    def _versions(self) -> str:
        names = dict.fromkeys([*self._frameworks, "triton", *(peer.module for peer in PEERS.values())])
        versions = [f"{name} {version_of(name)}" for name in names if name in sys.modules]
        return ", ".join([f"Python {platform.python_version()}", *versions])

    def _announce(self, roles: bytes, configurations: int, size: int) -> None:
        self._roles = roles.decode()
        self._configurations_text = (ctypes.c_char * size).from_address(configurations)

    def _report_configurations(self, lines: str) -> None:
        self._configurations_text.value = lines.encode()[: len(self._configurations_text) - 1]

    def _on_plan(self, kernel: int, call: Any, plan: Any, message: Any) -> int:
        self._index = _abi.Kernel.from_address(kernel).context
        return _status_of(message[0], lambda: self._plan(call[0], plan[0]))

    def _plan(self, call: _abi.Call, plan: _abi.Plan) -> None:
        if self.is_abandoned:
            raise Unsupported("the run has ended")
        params = zip(call.params[: call.num_params], self._roles, strict=False)
        self._params = {
            each.name.decode(): _value_of(each, kind) for each, kind in params if b"." not in each.name
        }
        self._configuration = next(
            each.integer for each in call.params[: call.num_params] if each.name == b"launch.config"
        )
        self._inputs, self._outputs, self._paused = {}, {}, None
        own_op = self._kernels[self._index].own_op
        for tensor, role in zip(
            call.tensors[: call.num_tensors], self._roles[call.num_params :], strict=True
        ):
            buffer = Buffer(tensor)
            if own_op and buffer.name in own_op.masks:
                buffer.dtype = "bool"
            (self._outputs if role == "o" else self._inputs)[buffer.name] = buffer
        allow = self._kernels[self._index].allow
        self._allow = comma_list(ByName(allow)(self._params) or "" if callable(allow) else allow).encode()
        plan.allow = self._allow

    def _try(self, call: _abi.Call) -> None:
        try:
            self._run(call)
        except Exception:
            self._frameworks[self._kernels[self._index].arrays].recover()
            raise

    def _run(self, call: _abi.Call) -> None:
        self._result = None
        function, framework = (
            self._functions[self._index],
            self._frameworks[self._kernels[self._index].arrays],
        )
        with (
            self.turns.taking(),
            framework.calling(call.stream, [*self._inputs.values(), *self._outputs.values()]),
            emulated_tensors() if self._gpu is None else contextlib.nullcontext(),
            sweeping(self._configuration, self._report_configurations),
            self._eager_guard.calling(),
        ):
            if isinstance(function.function, TakesBuffers):
                inputs, outputs = (
                    {name: framework.input(each) for name, each in buffers.items()}
                    for buffers in (self._inputs, self._outputs)
                )
                self._result = function.function(params=self._params, inputs=inputs, outputs=outputs)
                return
            # Results are collected after each call but a benchmark's, which so repeats only the launch.
            if self._paused is None:
                self._result = function(self._arguments_of(function, framework))
                self._paused = Paused(self._result) if isinstance(self._result, Generator) else None
            if self._paused is not None:
                self._result = self._paused.launch()
            framework.finish(self._result)

    def _arguments_of(self, function: ByName, framework: Framework) -> dict[str, Any]:
        inputs = {name: framework.input(each) for name, each in self._inputs.items() if function.takes(name)}
        outputs = {
            name: framework.output(each) for name, each in self._outputs.items() if name in function.declared
        }
        return self._params | inputs | outputs

    def _collect(self, omitted: _abi.Message) -> None:
        kernel = self._kernels[self._index]
        result, self._result = self._result, None
        paused, self._paused = self._paused, None
        if paused is not None:
            result = paused.resume(result)
        filled = [name for name in self._outputs if name in self._functions[self._index].declared]
        if filled and not hasattr(result, "shape") and not isinstance(result, dict | tuple | list):
            result = None  # such as what a launch returns
        framework = self._frameworks[kernel.arrays]
        results = by_output_name(result, list(self._outputs))
        for name, updated in kernel.in_place.items():
            if updated not in results and updated not in filled:
                results[updated] = (
                    results.pop(name) if name in results else framework.input(self._inputs[name])
                )
        missing = [name for name in self._outputs if name not in results and name not in filled]
        unknown = [str(name) for name in results if name not in self._outputs]
        if len(missing) == len(self._outputs):
            raise Error(
                f"{kernel.name} must return or fill an output ({', '.join(self._outputs)}), "
                f"got {', '.join(unknown) or None}"
            )
        if missing and (strays := [name for name in unknown if name not in _all_outputs(kernel.op_name)]):
            raise Error(
                f"{kernel.name} returned {', '.join(map(repr, strays))}, which is no output of "
                f"{kernel.op_name}, and left out {', '.join(missing)}"
            )
        for name, buffer in self._outputs.items():
            if name in results:
                framework.store(buffer, results[name])
        omitted.say(",".join(missing))
