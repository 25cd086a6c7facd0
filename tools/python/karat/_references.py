"""Tells the karat program about own ops and computes their references; tools/runner/python_ops.cpp asks.

A message is its length in 8 bytes and then JSON. Tensors follow it as f64.
"""

import contextlib
import json
import math
import socket
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from karat._arrays import load_framework
from karat._dtypes import Array, to_numpy
from karat._errors import Error, describe
from karat._estimate import Arithmetic, Arrays, estimate
from karat._op import Op
from karat._signature import ByName, by_output_name


def send(connection: socket.socket, message: dict[str, Any], arrays: Iterable[Array] = ()) -> None:
    text = json.dumps(message).encode()
    connection.sendall(len(text).to_bytes(8, "little") + text)
    for array in arrays:
        connection.sendall(np.asarray(array, np.float64).tobytes())


def _read_tensor(stream: BinaryIO, entry: dict[str, Any]) -> Array:
    array = np.frombuffer(stream.read(8 * math.prod(entry["shape"]))).reshape(entry["shape"])
    return array.astype(np.int64) if entry["is_integer"] else array


class _Reference:
    """The user's function, from NumPy inputs to checked NumPy results."""

    def __init__(self, op: Op, request: dict[str, Any]) -> None:
        self._op = op
        self._function = ByName(op.reference)
        self._framework = load_framework(op.arrays)
        self._params = request["params"]
        outputs = dict(zip(op.outputs, request["outputs"], strict=True))
        self._shapes = {name: tuple(entry["shape"]) for name, entry in outputs.items()}
        self.integers = [name for name, entry in outputs.items() if entry["is_integer"]]

    def __call__(self, inputs: Arrays) -> Arrays:
        with self._framework.wide():
            # Copies, as a reference may work in place.
            arrays = {name: self._framework.from_numpy(np.array(array)) for name, array in inputs.items()}
            returned = by_output_name(self._function(self._params | arrays), list(self._shapes))
        returned = {name: arrays[name] for name in self._op.in_place} | returned
        return {name: self._checked(name, returned.get(name)) for name in self._shapes}

    def _checked(self, name: str, result: Any) -> Array:
        if result is None:
            raise Error(f"it must return every output ({', '.join(self._shapes)}), got no {name}")
        array = to_numpy(result)
        if array.shape != self._shapes[name]:
            raise Error(f"{name} must have the shape {self._shapes[name]}, got {array.shape}")
        if array.dtype.kind not in "biu" and array.dtype != np.float64:
            raise Error(f"it must compute in float64, but {name} is {array.dtype}")
        return array.astype(np.float64, copy=False)


def serve_references(connection: socket.socket, ops: Iterable[Op]) -> None:
    """Returns when the program has gone."""
    by_name = {op.name: op for op in ops}
    with connection.makefile("rb") as stream, contextlib.suppress(ConnectionError):
        send(connection, {"ops": [op.declaration() for op in by_name.values()]})
        while length := stream.read(8):
            request = json.loads(stream.read(int.from_bytes(length, "little")))
            inputs = {entry["name"]: _read_tensor(stream, entry) for entry in request["inputs"]}
            try:
                with np.errstate(all="ignore"):
                    reference = _Reference(by_name[request["op"]], request)
                    estimates = estimate(
                        reference, inputs, Arithmetic(**request["arithmetic"]), reference.integers
                    )
            except Exception as error:
                send(connection, {"error": describe(error)})
            else:
                send(connection, {}, [array for pair in estimates.values() for array in pair])
