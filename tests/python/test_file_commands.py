"""karat reference and karat compare."""

import json
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import scipy.special
from golden_files import read_datasets

BF16 = ml_dtypes.bfloat16
RANDOM = np.random.default_rng(1)
A = RANDOM.normal(size=(64, 96)).astype(np.float32)
B = RANDOM.normal(size=(48, 96)).astype(np.float32)


def compare(program, case, inputs, outputs, *options, status=0):
    np.savez("in.npz", **inputs)
    np.savez("out.npz", **outputs)
    return program("compare", case, "--inputs", "in.npz", "--outputs", "out.npz", *options, status=status)


def load(name):
    if name.endswith(".h5"):
        with h5py.File(name) as file:
            return read_datasets(file)
    return dict(np.load(name)) if name.endswith(".npz") else safetensors.numpy.load_file(name)


@pytest.mark.parametrize("name", ["r.h5", "r.npz", "r.safetensors"])
def test_reference_writes_generated_inputs_and_unrounded_results(program, name):
    case = "gemm m=3 n=5 k=7 dtype=bf16 layout=nn values=normal:2"
    program("reference", case, "--out", name)
    tensors = load(name)
    assert tensors["d"].dtype == np.float64
    np.testing.assert_allclose(tensors["d"], np.float64(tensors["a"]) @ np.float64(tensors["b"]), atol=1e-14)
    assert "PASS" in program("compare", case, "--inputs", name, "--outputs", name)
    assert "PASS" in program("compare", case, "--outputs", name)


def test_reference_keeps_the_users_files(program):
    np.savez("in.npz", a=A, b=B)
    before = Path("in.npz").read_bytes()
    assert "overwrite" in program("reference", "gemm", "--inputs", "in.npz", "--out", "./in.npz", status=2)
    assert "must end in" in program("reference", "gemm", "--inputs", "in.npz", "--out", "r.csv", status=2)
    assert Path("in.npz").read_bytes() == before


def test_right_and_wrong_results(program):
    d = A @ B.T
    assert "compared 3072 of 3072 elements (100%)" in compare(program, "gemm", {"a": A, "b": B}, {"d": d})
    d[7, 9] += 0.01
    output = compare(program, "gemm", {"a": A, "b": B}, {"d": d}, status=1)
    assert "FAIL" in output and "1 of 3072 elements wrong; d[7,9]" in output
    output = compare(program, "gemm", {"a": A, "b": B}, {"d": d}, "--tolerance", "f32:atol=0.1")
    assert "tolerances overridden: f32:atol=0.1" in output


def test_compare_writes_reports(program):
    reports = ["--json", "r.json", "--junit", "r.xml", "--html", "r.html"]
    compare(program, "add", {"a": A, "b": A}, {"y": A + A}, *reports)
    assert json.loads(Path("r.json").read_text())["summary"]["passed"] == 1
    compare(program, "add", {"a": A, "b": A}, {"y": A}, *reports, status=1)
    (failure,) = json.loads(Path("r.json").read_text())["failures"]
    assert (failure["case"], failure["kind"]) == ("add n=6144 values=given", "wrong_value")
    assert all("6144 elements wrong" in Path(name).read_text() for name in ("r.xml", "r.html"))


def test_a_failure_names_the_allowance_that_would_pass(program):
    a, b = ((x.view(np.uint32) + 0x1000 & 0xFFFFE000).view(np.float32) for x in (A, B))
    assert "--allow tf32" in compare(program, "gemm", {"a": A, "b": B}, {"d": a @ b.T}, status=1)
    compare(program, "gemm", {"a": A, "b": B}, {"d": a @ b.T}, "--allow", "tf32")


def test_a_failure_names_an_omitted_attribute_that_would_pass(program):
    a, b = A[:, :48], B[:, :48]
    assert "passes with layout=nn" in compare(program, "gemm", {"a": a, "b": b}, {"d": a @ b}, status=1)
    assert "passes with" not in compare(program, "gemm layout=nt", {"a": a, "b": b}, {"d": a @ b}, status=1)


def test_widened_results(program):
    a, b = A.astype(BF16), B.astype(BF16)
    wide = {"a": np.float32(a), "b": np.float32(b)}
    d = wide["a"] @ wide["b"].T
    rounded = {"d": np.float32(d.astype(BF16))}
    assert "out_dtype" not in compare(program, "gemm dtype=bf16", wide, rounded)
    assert "out_dtype=f32" in compare(program, "gemm dtype=bf16", wide, {"d": d})
    assert "holds only bf16 values" in compare(program, "gemm", {"a": a, "b": b}, rounded, status=1)
    assert "d must hold bf16" in compare(program, "gemm out_dtype=bf16", wide, {"d": d}, status=2)


def test_slight_noise_only_warns(program):
    a, b = (RANDOM.normal(size=(64, 4096)).astype(np.float32) for _ in range(2))
    d = a @ b.T * np.float32(1 + 1e-4)
    assert "warning: d is within its limits but noisier" in compare(
        program, "gemm", {"a": a, "b": b}, {"d": d}
    )


def test_each_nan_is_traced(program):
    x = np.float32([[1, np.nan, 1000, 2, np.nan]])
    y = x.astype(ml_dtypes.float8_e4m3fn)
    y[0, 3] = np.nan
    output = compare(program, "quantize saturate=false scale.data=1", {"x": x}, {"y": y}, status=1)
    assert "2 from a NaN or infinity in an input (first y[0,1])" in output
    assert "1 from overflow (first y[0,2])" in output
    assert "1 from the kernel (first y[0,3])" in output
    assert "not supplied: amax, scale_inv" in output


def test_the_share_compared(program):
    x = A[:4].copy()
    x[0, 0] = np.nan
    output = compare(program, "softmax_fwd", {"x": x}, {"probabilities": scipy.special.softmax(x, axis=-1)})
    assert "288 of 384 elements (75%)" in output and "96 from a NaN or infinity in an input" in output
    x[:, 0] = np.nan
    assert "nothing could be compared" in compare(program, "softmax_fwd", {"x": x}, {"y": x}, status=2)
    assert "no output (y)" in compare(program, "softmax_fwd", {"x": x}, {"p": x, "q": x}, status=2)
