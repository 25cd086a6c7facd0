"""Reads golden files with h5py alone, as docs/formats.md describes them."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np

GOLDEN_DIR = Path(__file__).resolve().parents[2] / "golden/data"

DTYPES = {
    "f64": np.float64,
    "f32": np.float32,
    "tf32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "c64": np.complex64,
    "c128": np.complex128,
    "i8": np.int8,
    "u8": np.uint8,
    "i32": np.int32,
    "i64": np.int64,
}

CHECKED, UNSPECIFIED, UNTOUCHED, WRITTEN = range(4)


@dataclass
class Expectation:
    dtype: str
    kind: str
    arrays: dict[str, np.ndarray]  # bits, or value and bound; perhaps state, drift and sigma


@dataclass
class Golden:
    line: str
    inputs: dict[str, np.ndarray]
    expected: dict[str, Expectation]


def read_dataset(dataset):
    array = np.asarray(dataset[()])
    assert zlib.crc32(array.tobytes()) == dataset.attrs["crc32"], dataset.name
    return array.view(DTYPES[dataset.attrs["dtype"].decode()])


def read_datasets(group):
    return {name: read_dataset(dataset) for name, dataset in group.items()}


def read_case(case):
    expected = {
        name: Expectation(group.attrs["dtype"].decode(), group.attrs["kind"].decode(), read_datasets(group))
        for name, group in case["expected"].items()
    }
    return Golden(case.attrs["line"].decode(), read_datasets(case["inputs"]), expected)


def read_goldens(path):
    with h5py.File(path) as file:
        assert file.attrs["format_version"] == 1 and file.attrs["case_count"] == len(file)
        return [read_case(case) for case in file.values()]
