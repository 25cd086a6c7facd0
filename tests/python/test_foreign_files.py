"""Files that are easy to misread: HDF5's links, MATLAB's order, raw dumps, sharded and pickled models."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from test_tensor_files import A32, B32, PRODUCT, A, B, assert_product, reference, refusal, save_h5


def test_a_dataset_of_a_newer_hdf5_is_read_or_has_its_remedy(program):
    with h5py.File("in.h5", "w", libver="latest") as file:
        file["a"], file["b"] = A32, B32
        file.create_dataset("x", data=A32, compression="gzip")
    assert_product(reference(program, "gemm", "in.h5")[1])
    text = program("reference", "transpose", "--inputs", "in.h5", "--out", "out.npz", status=None)
    assert 'without libver="latest"' in text or np.array_equal(np.load("out.npz")["y"], A32.T)


@pytest.mark.parametrize(("name", "target"), [("x", "/layer/x"), ("linked", "/layer")])
def test_an_external_link_is_followed_or_refused(program, name, target):
    Path("dump").mkdir()
    save_h5("dump/source.h5", {"layer/x": A32})
    save_h5("dump/in.h5", {"other": B32})
    with h5py.File("dump/in.h5", "a") as file:
        file[name] = h5py.ExternalLink("source.h5", target)
    np.testing.assert_array_equal(reference(program, "transpose", "dump/in.h5")[1]["y"], A32.T)
    Path("dump/source.h5").unlink()
    assert ("leads nowhere" if name == "x" else "x is missing") in refusal(program, "transpose", "dump/in.h5")


def test_a_virtual_dataset_needs_its_sources(program):
    Path("dump").mkdir()
    layout = h5py.VirtualLayout(A32.shape, np.float32)
    for i, rows in enumerate([slice(0, 3), slice(3, 6)]):
        save_h5(f"dump/{i}.h5", {"part": A32[rows]})
        layout[rows] = h5py.VirtualSource(f"{i}.h5", "part", (3, 40))
    with h5py.File("dump/in.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    np.testing.assert_array_equal(reference(program, "transpose", "dump/in.h5")[1]["y"], A32.T)
    save_h5("dump/1.h5", {"renamed": A32[3:]})
    assert "source 1.h5:part" in refusal(program, "transpose", "dump/in.h5")
    Path("dump/0.h5").unlink()
    assert "source 0.h5:part" in refusal(program, "transpose", "dump/in.h5")


@pytest.mark.parametrize("case", ["transpose", "transpose dtype=e4m3"])
def test_types_that_look_like_others_are_refused_by_name(program, case):
    codes = np.uint8([[0, 1, 2]])
    save_h5("in.h5", {"x": codes}, dtype=h5py.enum_dtype({"no": 0, "yes": 1, "maybe": 2}, basetype="u1"))
    assert "got an enum" in refusal(program, case, "in.h5")
    for stored in (codes, codes.view("V1")):
        save_h5("in.h5", {"x": stored})
        with h5py.File("in.h5", "a") as file:
            file["x"].attrs["dtype"] = "float8_e4m3fnuz"
        assert "got float8_e4m3fnuz" in refusal(program, case, "in.h5")


def test_matlab_arrays_keep_their_order(program):
    with h5py.File("in.mat", "w", userblock_size=512) as file:
        for name, array in {"a": A32.reshape(2, 3, 40), "b": B32}.items():
            file[name] = array.T
            file[name].attrs["MATLAB_class"] = np.bytes_("single")
    with open("in.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    assert_product(reference(program, "gemm", "in.mat")[1])
    Path("old.mat").write_bytes(b"MATLAB 5.0 MAT-file".ljust(200))
    assert "-v7.3" in refusal(program, "gemm", "old.mat")


@pytest.mark.parametrize(("block", "chunks"), [(16384, (1, 1, 5)), (1 << 20, (2, 7, 2)), (0, (1, 1, 1))])
def test_user_blocks_and_many_chunks(program, block, chunks):
    x = np.arange(3 * 1500 * 5, dtype=np.float32).reshape(3, 1500, 5)
    with h5py.File("in.h5", "w", userblock_size=block) as file:
        file.create_dataset("x", data=x, chunks=chunks)
    np.testing.assert_array_equal(reference(program, "transpose", "in.h5")[1]["y"], x.reshape(-1, 5).T)


def test_raw_dumps_take_their_dims_and_dtypes_from_the_case(program):
    A.tofile("a.bin")
    B.tofile("weights.raw")
    PRODUCT.astype(ml_dtypes.bfloat16).tofile("d.bin")
    case, sources = "gemm m=6 n=5 k=40 dtype=bf16", ("a.bin", "b=weights.raw")
    assert_product(reference(program, case, *sources)[1])
    assert "a as f32 [6,40] takes 960 bytes, but a.bin holds 480" in refusal(program, case[:17], *sources)
    assert "dim m" in refusal(program, "gemm dtype=bf16", *sources)
    safetensors.numpy.save_file({"a": A, "b": B}, "in.safetensors")
    assert "PASS" in program("compare", "gemm", "--inputs", "in.safetensors", "--outputs", "d.bin")
    np.zeros(30, np.uint16).tofile("d.bin")
    program("compare", "gemm", "--inputs", "in.safetensors", "--outputs", "d.bin", status=1)


@pytest.mark.parametrize("start", [b"PK", b"\x80\x04", b"\x1f\x8b", b"{", bytes(8) + b"{"])
def test_raw_elements_may_start_like_another_format(program, start):
    Path("x.bin").write_bytes(start.ljust(16, b"\0"))
    y = reference(program, "transpose rows=1 cols=4", "x.bin")[1]["y"]
    np.testing.assert_array_equal(y.ravel(), np.fromfile("x.bin", np.float32))


def test_raw_fp4_is_packed_if_its_size_says_so(program):
    case = "block_dequantize m=2 n=32 dtype=e2m1"
    program("reference", case, "--out", "whole.h5")
    expected = h5py.File("whole.h5")
    codes = expected["q"][()]
    for stored in (codes, codes[:, ::2] | codes[:, 1::2] << 4):
        stored.tofile("q.bin")
        np.testing.assert_array_equal(
            reference(program, case, "q.bin", "scale=whole.h5")[1]["x"], expected["x"]
        )


def test_a_sharded_model_needs_only_the_shards_in_use(program):
    Path("model").mkdir()
    safetensors.numpy.save_file({"h.0.weight": A}, "model/1.safetensors")
    safetensors.numpy.save_file({"b": B}, "model/2.safetensors")
    shards = {"h.0.weight": "1.safetensors", "b": "2.safetensors", "x": "3.safetensors"}
    index = "model/model.safetensors.index.json"
    Path(index).write_text(json.dumps({"metadata": {}, "weight_map": shards}, indent=2))
    assert_product(reference(program, "gemm", f"a={index}:h.0.weight", index)[1])
    assert "it is in 3.safetensors" in refusal(program, "transpose", index)
    Path(index).write_text('{"weight_map": ' + "[" * 100_000 + "]" * 100_000 + "}")
    assert "not a safetensors index" in refusal(program, "transpose", index)


def test_the_recipe_for_a_pickle_keeps_every_nested_tensor(program):
    torch = pytest.importorskip("torch")
    a, b = torch.tensor(A32), torch.tensor(B32.T).T
    torch.save(({"layer": {"a": a}, "step": 3}, [b, None]), "it's.pt")
    Path("it's.safetensors").write_text("the user's")
    script = shlex.split(refusal(program, "gemm", "it's.pt").splitlines()[-1])[2]
    subprocess.run([sys.executable, "-c", script], check=True)
    assert_product(reference(program, "gemm", "it's.2.safetensors", "b=it's.2.safetensors:1/0")[1])
    assert Path("it's.safetensors").read_text() == "the user's"


def test_an_output_under_another_name_is_not_passed_over(program):
    rsigma = 1 / np.sqrt((A32 * A32).mean(1) + np.float32(1e-6))
    np.savez("dump.npz", hidden=A32, gamma=np.ones(40, "f"), out=0 * A32, rsigma=rsigma)
    command = "compare", "rmsnorm_fwd", "--inputs", "dump.npz", "--inputs", "x=dump.npz:hidden", "--outputs"
    assert "--outputs y=dump.npz:out" in program(*command, "dump.npz", status=2)
    program(*command, "dump.npz", "--outputs", "y=dump.npz:out", status=1)
    assert "not supplied: y" in program(*command, "rsigma=dump.npz")
