"""Answers the karat program's questions about own ops; tools/runner/python_server.cpp asks.

A message is its length in 8 bytes and then JSON. The bytes of the tensors that it lists follow.
"""

import collections
import contextlib
import json
import math
import socket
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from karat._dtypes import LONG_NAMES, Array, numpy_dtype
from karat._errors import Unsupported, describe
from karat._own_op import Arrays, Case, OwnOp, Turns
from karat._rule import Rule

Message = dict[str, Any]

# Enough for most passes. The program asks for more when a result is outside.
_FIRST_RUNS = 4
# Two cases in flight, and one that is being shrunk.
_CASES_KEPT = 3


def send(connection: socket.socket, message: Message, arrays: Iterable[Array] = ()) -> None:
    text = json.dumps(message).encode()
    connection.sendall(len(text).to_bytes(8, "little") + text)
    for array in arrays:
        connection.sendall(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _read_tensors(stream: BinaryIO, entries: list[Message]) -> Arrays:
    arrays = {}
    for entry in entries:
        dtype = numpy_dtype(LONG_NAMES.get(entry["dtype"], "float32"))  # which holds tf32
        data = stream.read(dtype.itemsize * math.prod(entry["shape"]))
        arrays[entry["name"]] = np.frombuffer(data, dtype).reshape(entry["shape"])
    return arrays


class _Problem:
    """One case's rule, and for each set of allowances the limits of the most runs so far."""

    def __init__(self, op: OwnOp, case: Case, inputs: Arrays, shapes: dict[str, tuple[int, ...]]) -> None:
        self._identity = op.name, case.params, list(inputs)
        self._inputs = inputs
        self._shapes = shapes
        self.rule: Rule = op.rule(case, inputs, shapes)
        self._limits: dict[frozenset[str], Arrays] = {}

    def is_of(self, op: OwnOp, case: Case, inputs: Arrays) -> bool:
        return self._identity == (op.name, case.params, list(inputs)) and all(
            array.tobytes() == self._inputs[name].tobytes() for name, array in inputs.items()
        )

    def expectations(self, allow: frozenset[str], outputs: Arrays) -> list[Array]:
        """Each output's values, limits and unjudged elements; with a kernel's `outputs`, after more runs."""
        if allow not in self._limits:
            self._limits[allow] = self.rule.limits(allow, _FIRST_RUNS)
        if outputs:
            self._limits[allow] = self._limits[allow] | self.rule.judge(outputs, allow).limits
        arrays: list[Array] = []
        for name in self._shapes:
            value, limit = self.rule.values[name].reshape(-1), self._limits[allow][name].reshape(-1)
            if value.dtype.kind == "c":
                value, limit = value.view(np.float64), limit.repeat(2)
            is_open = np.isnan(limit)
            if is_open.any():
                value, limit = np.where(is_open, 0, value), np.where(is_open, 0, limit)
            arrays += [np.asarray(value, np.float64), np.asarray(limit, np.float64), is_open.astype(np.uint8)]
        return arrays

    def scale_errors(self, allow: frozenset[str], outputs: Arrays) -> str:
        return "\n".join(
            f"each element of {name} is within its limit, but as a whole it is {abs(slope):.2%} too "
            f"{'large' if slope > 0 else 'small'}, which rounding does not explain"
            for name, slope in self.rule.scale_errors(outputs, allow).items()
        )


class _Server:
    def __init__(self, ops: Iterable[OwnOp]) -> None:
        self._ops = {op.name: op for op in ops}
        self._problems: collections.deque[_Problem] = collections.deque(maxlen=_CASES_KEPT)

    def declarations(self) -> Message:
        return {"ops": [op.declaration() for op in self._ops.values()]}

    def answer(self, request: Message, inputs: Arrays, outputs: Arrays) -> tuple[Message, list[Array]]:
        op, question = self._ops[request["op"]], request["question"]
        if question == "dims":
            return {"dims": op.propose(request["seed"], request["attempt"])}, []
        if question == "tensors":
            return {"tensors": op.tensors(request["params"])}, []
        case = Case(request["params"], request["values"], request["seed"])
        if question == "input":
            ((name, drawn),) = outputs.items()
            return {}, [op.make(case, name, drawn, inputs, request["key"])]
        if question == "domain":
            op.admit(case, inputs)
            return {}, []

        allow = frozenset(request["allow"])
        shapes = {name: tuple(shape) for name, shape in request["expected"]}
        compared = {name: array for name, array in outputs.items() if name in shapes}
        if question == "limits":
            return {}, self._problem(op, case, inputs, shapes).expectations(allow, compared) if shapes else []
        wrong = op.judge(case, inputs, outputs)
        if not wrong and compared and request["tests_scale"]:
            wrong = op.find_stray_change(case, inputs, compared)
            wrong = wrong or self._problem(op, case, inputs, shapes).scale_errors(allow, compared)
        return {"wrong": wrong}, []

    def _problem(self, op: OwnOp, case: Case, inputs: Arrays, shapes: dict[str, tuple[int, ...]]) -> _Problem:
        for problem in reversed(self._problems):
            if problem.is_of(op, case, inputs):
                return problem
        self._problems.append(_Problem(op, case, inputs, shapes))
        return self._problems[-1]


def serve_references(connection: socket.socket, ops: Iterable[OwnOp], turns: Turns) -> None:
    """Returns when the program has gone."""
    server = _Server(ops)
    with connection.makefile("rb") as stream, contextlib.suppress(ConnectionError), np.errstate(all="ignore"):
        try:
            send(connection, server.declarations())
        except Exception as error:
            return send(connection, {"error": describe(error)})
        while length := stream.read(8):
            request = json.loads(stream.read(int.from_bytes(length, "little")))
            inputs, outputs = (_read_tensors(stream, request[key]) for key in ("inputs", "outputs"))
            try:
                with turns.taking():
                    reply, arrays = server.answer(request, inputs, outputs)
            except Unsupported as reason:
                reply, arrays = {"refusal": str(reason) or "the op does not take this case"}, []
            except Exception as error:
                reply, arrays = {"error": describe(error)}, []
            send(connection, reply, arrays)
