"""Tensor files as NumPy, h5py, safetensors and ml_dtypes write them."""

import pickle
import zipfile
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from golden_files import DTYPES

BF16 = ml_dtypes.bfloat16
RANDOM = np.random.default_rng(0)
A = RANDOM.normal(size=(6, 40)).astype(BF16)
B = RANDOM.normal(size=(5, 40)).astype(BF16)
A32, B32 = np.float32(A), np.float32(B)
PRODUCT = np.float64(A) @ np.float64(B).T


def save_h5(path, tensors, **options):
    with h5py.File(path, "w") as file:
        for name, tensor in tensors.items():
            file.create_dataset(name, data=tensor, **options)


def save_zip64(path, tensors):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 10)
        np.savez(path, **tensors)


SAVERS = {
    "plain.npz": lambda path, tensors: np.savez(path, **tensors),
    "deflated.npz": lambda path, tensors: np.savez_compressed(path, **tensors),
    "zip64.npz": save_zip64,
    "plain.h5": save_h5,
    "gzip.h5": lambda path, tensors: save_h5(path, tensors, compression="gzip", shuffle=True),
    "lzf.h5": lambda path, tensors: save_h5(path, tensors, compression="lzf"),
    "groups.h5": lambda path, tensors: save_h5(path, {f"layer/0/{k}": v for k, v in tensors.items()}),
    "x.safetensors": lambda path, tensors: safetensors.numpy.save_file(tensors, path, {"format": "np"}),
}


def reference(program, case, *sources):
    """Returns what `karat reference` prints and what it writes."""
    arguments = [word for source in sources for word in ("--inputs", source)]
    output = program("reference", case, *arguments, "--out", "out.npz")
    return output, dict(np.load("out.npz"))


def refusal(program, case, *sources, **tensors):
    if tensors:
        np.savez("in.npz", **tensors)
    arguments = [word for source in sources or ["in.npz"] for word in ("--inputs", source)]
    return program("reference", case, *arguments, "--out", "out.npz", status=2)


def assert_product(results):
    np.testing.assert_allclose(results["d"], PRODUCT, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize(
    "store",
    [lambda x: x, lambda x: x.view(np.uint16), lambda x: x.view(np.int16), np.float32, np.float64],
    ids=["bf16", "uint16", "int16", "f32", "f64"],
)
def test_every_container_and_storage_of_bf16(program, name, store):
    SAVERS[name](name, {"a": store(A), "b": store(B), "extra": np.arange(3, dtype=np.uint32)})
    output, results = reference(program, "gemm dtype=torch.bfloat16", name)
    assert "gemm m=6 n=5 k=40 dtype=bf16 values=given" in output
    assert_product(results)


@pytest.mark.parametrize("name", ["plain.npz", "plain.h5"])
@pytest.mark.parametrize(
    "store",
    [
        lambda x: x.astype(">f4"),
        lambda x: x.astype(">f2"),
        np.asfortranarray,
        lambda x: np.asfortranarray(x.reshape(-1, 1, 40).astype(">f8")),
    ],
    ids=["big-endian", "big-endian f16", "fortran", "all at once"],
)
def test_byte_and_axis_orders(program, name, store):
    SAVERS[name](name, {"a": store(A32), "b": store(B32)})
    assert_product(reference(program, "gemm", name)[1])


def test_fortran_order_with_three_axes_to_fold(program):
    np.savez("in.npz", a=np.asfortranarray(A32.reshape(2, 3, 40)), b=B32, notes=np.array([{}, "text"]))
    output, results = reference(program, "gemm", "in.npz")
    assert "a [2,3,40] is read as [6,40]" in output
    assert_product(results)


def test_lzf_with_long_repeats(program):
    x = np.tile(np.float32([1, 2, 3]), 5000)
    save_h5("in.h5", {"a": x, "b": x}, compression="lzf")
    np.testing.assert_array_equal(reference(program, "add", "in.h5")[1]["y"], 2 * x)


def test_tensors_under_other_names_and_odd_paths(program):
    Path("lr=0.1:x").mkdir()
    np.save("lr=0.1:x/my a.npy", A32)
    np.save("b.npy", B32)
    safetensors.numpy.save_file({"w:0": B32, "b": A32}, "dump.bin")
    assert_product(reference(program, "gemm", "a=lr=0.1:x/my a.npy", "b=dump.bin:w:0")[1])
    assert_product(reference(program, "gemm", "a=dump.bin:b", "b.npy")[1])


@pytest.mark.parametrize("name", ["plain.npz", "x.safetensors"])
@pytest.mark.parametrize("dtype", ["e4m3", "e5m2"])
def test_fp8_is_recognised(program, name, dtype):
    x = np.arange(256, dtype=np.uint8).view(DTYPES[dtype]).reshape(16, 16)
    SAVERS[name](name, {"x": x, "scale_inv": np.array(0.5, np.float32)})
    np.testing.assert_array_equal(reference(program, "dequantize", name)[1]["y"], np.float32(x) / 2)


def test_scalars_optional_inputs_and_data_in_the_case(program):
    np.savez("in.npz", x=A32, scale=0.1, amax_in=np.float32(99))
    output, results = reference(program, "quantize", "in.npz")
    assert "amax_in.present=true" in output and "rounded to f32" in output
    assert results["amax"] == 99 and results["scale_inv"] == 1 / np.float32(0.1)
    np.save("activations.npy", A32)
    assert reference(program, "quantize scale.data=4", "activations.npy")[1]["scale_inv"] == 0.25


def test_a_bool_mask_with_missing_leading_axes(program):
    hidden = ~np.tri(4, 4, dtype=bool)
    save_h5("in.h5", {"x": np.zeros((2, 3, 4, 4), np.float16), "mask_tensor": hidden})
    output, results = reference(program, "softmax_fwd mask=tensor", "in.h5")
    assert "b=2 h=3 rows=4 cols=4 dtype=f16" in output
    np.testing.assert_allclose(results["y"][1, 2], ~hidden / np.arange(1, 5)[:, None])
    assert "only with mask=tensor" in reference(program, "softmax_fwd", "in.h5")[0]


def test_a_mask_of_0_and_255_is_named(program):
    mask = np.uint8([[0, 0], [0, 255]])
    output = refusal(program, "softmax_fwd mask=tensor", x=A32[:2, :2], mask_tensor=mask)
    assert "mask_tensor must hold 0 or 1, got mask_tensor[0,0,1,1] = 255" in output


@pytest.mark.parametrize("n", [40, 39])
def test_the_shape_says_whether_fp4_is_packed(program, n):
    np.savez("in.npz", x=A[:, :n].astype(np.float32))
    for width in (20, n):
        np.savez("zeros.npz", q=np.zeros((6, width), np.uint8))
        arguments = ["block_quantize out_dtype=e2m1", "--inputs", "in.npz", "--outputs", "zeros.npz"]
        output = program("compare", *arguments, status=1)
        assert "wrong_value" in output and ("two to a byte" in output) == (width == 20)


def test_a_narrow_statistic_is_widened_alone(program):
    tensors = {"dy": A, "x": A[::-1].copy(), "rsigma": np.ones(6, BF16), "gamma": B[0]}
    safetensors.numpy.save_file(tensors, "in.safetensors")
    output, results = reference(program, "rmsnorm_bwd", "in.safetensors")
    assert "rows=6 cols=40 dtype=bf16 values" in output
    safetensors.numpy.save_file(
        {name: each.astype(BF16) for name, each in results.items()}, "out.safetensors"
    )
    program("compare", "rmsnorm_bwd", "--inputs", "in.safetensors", "--outputs", "out.safetensors")


def test_f16_scales_leave_paged_attention_in_f16(program):
    case = "paged_attention batch=2 heads=2 kv_heads=1 head_dim=16 pages=4 page_size=4 max_pages=2"
    _, made = reference(program, f"{case} k_dtype=i8 v_dtype=i8 lengths.data=8,5")
    inputs = {name: each for name, each in made.items() if name != "out"}
    np.savez("in.npz", **inputs | {name: np.float16(made[name]) for name in ("k_scale", "v_scale")})
    np.savez("result.npz", out=np.float16(reference(program, "paged_attention", "in.npz")[1]["out"]))
    assert "dtype=f32" not in program(
        "compare", "paged_attention", "--inputs", "in.npz", "--outputs", "result.npz"
    )


def test_hc_prenorm_gemm_takes_any_f32_weights(program):
    b = RANDOM.normal(size=(5, 40)).astype(np.float32)
    safetensors.numpy.save_file({"a": A, "b": b}, "in.safetensors")
    cut = (b.view(np.uint32) & 0xFFFFE000).view(np.float32)
    for weights, status in [(b, 0), (cut, 0), (np.float32(b.astype(BF16)), 1)]:
        np.savez("out.npz", d=A32 @ weights.T)
        program(
            "compare", "hc_prenorm_gemm", "--inputs", "in.safetensors", "--outputs", "out.npz", status=status
        )


def test_empty_flat_and_wide_integer_tensors(program):
    np.savez("in.npz", a=np.zeros((0, 3), np.float32), b=np.zeros((2, 3), np.float32))
    assert reference(program, "gemm", "in.npz")[1]["d"].shape == (0, 2)
    np.savez("in.npz", a=A32.ravel(), b=B32.ravel())
    assert_product(reference(program, "gemm m=6 n=5 k=40", "in.npz")[1])
    np.savez("in.npz", a=[2**62 + 1], b=[2])
    assert reference(program, "add", "in.npz")[1]["y"].tolist() == [2**62 + 3]


@pytest.mark.parametrize(
    ("case", "tensors", "message"),
    [
        ("gemm", {"a": A.view(np.uint16), "b": B.view(np.uint16)}, "add dtype=f16 or dtype=bf16"),
        ("dequantize", {"x": np.uint8([[1, 2]]), "scale_inv": 1.0}, "add dtype=e4m3 or dtype=e5m2"),
        ("gemm dtype=bf16", {"a": A32 * 1.001, "b": B32}, "a must hold bf16 values, got a[0,0]"),
        ("gemm", {"a": PRODUCT / 3, "b": PRODUCT}, "a must hold f32 values"),
        ("gemm", {"a": A32, "b": B32.T}, "k=40 comes from a [6,40]. The shapes would fit with layout=nn"),
        ("gemm m=40 k=6", {"a": A32, "b": B32}, "a must have the shape [40,6], got [6,40]"),
        ("gemm", {"a": A32, "weight": B32}, "the input b is missing; the files hold a, weight"),
        ("add", {"a": A32, "b": A32.T}, "a and b must have one shape"),
        ("add", {"a": A32, "b": np.full(A.shape, "text")}, "b must be f32, got NumPy's '<U4'"),
        ("add", {"a": A32, "b": np.complex64(A32)}, "b must be f32, got c64"),
        ("softmax_fwd axis=1", {"x": A32}, "axis=1 is ambiguous"),
        ("quantize", {"x": A32, "scale": -1.0}, "scale must be finite and above 0"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(program, case, tensors, message):
    assert message in refusal(program, case, **tensors)


def test_bad_sources_are_named(program):
    np.savez("in.npz", a=A32, b=B32)
    np.save("a.npy", A32)
    assert "it needs accumulate=true" in refusal(program, "gemm", "in.npz", "c=a.npy")
    assert "a could be any of in.npz:a, a.npy" in refusal(program, "gemm", "in.npz", "a.npy")
    assert "has no tensor 'q'; it holds a, b" in refusal(program, "gemm", "a=in.npz:q")
    assert "cannot read gone.npz: No such file" in refusal(program, "gemm", "gone.npz")
    assert "not a regular file" in refusal(program, "gemm", ".")


def test_pickles_get_the_line_that_converts_them(program):
    Path("old.pt").write_bytes(pickle.dumps({"a": 1}, protocol=2))
    with zipfile.ZipFile("new.pt", "w") as archive:
        archive.writestr("new/data.pkl", pickle.dumps({"a": 1}))
    for name in ("old", "new"):
        message = refusal(program, "gemm", f"{name}.pt")
        assert f'torch.load("{name}.pt"' in message and f'"{name}.safetensors"' in message


@pytest.mark.parametrize("name", [*SAVERS, "a.npy"])
def test_truncated_files_are_refused(program, name):
    SAVERS.get(name, lambda path, tensors: np.save(path, A32))(name, {"a": A32, "b": B32})
    whole = Path(name).read_bytes()
    for size in (0, 3, 9, 60, len(whole) // 2, len(whole) - 1):
        Path(name).write_bytes(whole[:size])
        assert f"cannot read {name}" in refusal(program, "gemm", name)


@pytest.mark.parametrize("name", ["plain.npz", "deflated.npz", "zip64.npz"])
def test_a_damaged_archive_is_never_misread(program, name):
    SAVERS[name](name, {"a": A32, "b": B32})
    whole = Path(name).read_bytes()
    for at in [*range(0, len(whole), 61), *range(len(whole) - 200, len(whole), 5)]:
        Path(name).write_bytes(whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :])
        program("reference", "gemm", "--inputs", name, "--out", "out.npz", status=None)
        if Path("out.npz").exists():
            assert_product(np.load("out.npz"))
            Path("out.npz").unlink()


def test_damage_that_crashes_the_hdf5_library_is_an_error(program):
    with h5py.File("in.h5", "w", libver="earliest") as file:
        file["a"], file["b"] = A32, B32
        file["a"].attrs["dtype"] = "float32"
    whole = bytearray(Path("in.h5").read_bytes())
    whole[whole.index(b"float32") - 6] = 0xFF  # the string's size in the global heap
    Path("in.h5").write_bytes(whole)
    assert "cannot read in.h5" in refusal(program, "gemm", "in.h5")


def test_a_huge_tensor_is_refused_unread_and_ignored_unused(program):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", shape=(2**20, 2**20), dtype="f4", chunks=True)
        file["a"], file["b"] = A32, B32
    assert "--memory-limit" in refusal(program, "softmax_fwd", "in.h5")
    assert_product(reference(program, "gemm", "in.h5")[1])
