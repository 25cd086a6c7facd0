"""Epilogues, i8, 4-bit weights and fused_moe: their typical faults, invalid contents and calls."""

import functools

import ml_dtypes
import numpy as np
import pytest
from package import karat, needs_golden_kernels, only_failure

F32 = np.float32


def silu(x):
    return x / (1 + np.exp(-x))


def one_scale_for_a_tile_that_spans_several_groups(a, code, scale, group, k, d, faulty):
    codes = (code[:, None] >> 4 * np.arange(8)[:, None] & 15).reshape(-1, code.shape[1])[:k]
    terms = np.arange(k) // 128 * 128 if faulty else np.arange(k)
    d[...] = a.astype(F32) @ ((codes - 8).astype(F32) * scale[terms // (group or k)])


def bias_joins_before_alpha(a, b, bias, alpha, faulty):
    shift = 0 if bias is None else bias.astype(F32)
    return F32(alpha) * (a @ b.T + shift) if faulty else F32(alpha) * (a @ b.T) + shift


def activation_sees_rounded_sums(a, b, faulty):
    sums = a @ b.T
    return silu(sums.astype(ml_dtypes.bfloat16).astype(F32) if faulty else sums)


def zero_points_are_taken_off_in_f16(a, b, a_scale, b_scale, a_zero, d, faulty):
    shift = 0 if a_zero is None else np.outer(a_zero, b.sum(1, dtype=int))
    sums = a.astype(int) @ b.astype(int).T - (np.float16(shift / 1024) * F32(1024) if faulty else shift)
    d[...] = sums.astype(F32) * a_scale * b_scale.T


def expert_of_minus_one_is_the_last(x, w1, w2, ids, weights, faulty):
    out = np.zeros_like(x)
    for expert in range(len(w1)):
        rows, choices = np.nonzero((ids % len(w1) if faulty else ids) == expert)
        a, g = np.split(x[rows] @ w1[expert].T, 2, 1)
        np.add.at(out, rows, weights[rows, choices, None] * ((silu(a) * g) @ w2[expert].T))
    return out


FAULTS = [
    ("weight_only_gemm", one_scale_for_a_tile_that_spans_several_groups, ""),
    ("gemm", bias_joins_before_alpha, "dtype=f32"),
    ("gemm", activation_sees_rounded_sums, "dtype=f32 kind=silu epilogue=act with_aux=false"),
    ("scaled_gemm", zero_points_are_taken_off_in_f16, "a_dtype=i8 b_dtype=i8"),
    ("fused_moe", expert_of_minus_one_is_the_last, "dtype=f32 w_dtype=f32"),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("op", "kernel", "where"), FAULTS, ids=[each[1].__name__ for each in FAULTS])
def test_default_fuzzing_finds_the_typical_fault_and_passes_the_repair(op, kernel, where):
    options = {"where": where, "cases": 60, "fail_fast": True}
    only_failure(karat.fuzz(op, functools.partial(kernel, faulty=True), **options), "wrong_value")
    repaired = karat.fuzz(op, functools.partial(kernel, faulty=False), **options)
    assert repaired.ok and repaired.passed >= 50, repaired


@pytest.mark.parametrize("is_asked", [False, True])
@pytest.mark.parametrize("requantizes", [False, True])
def test_requantize_permits_its_rounding_and_does_not_demand_it(is_asked, requantizes):
    def kernel(x, w1, w2, w1_scale, w2_scale, weights, out):
        a, g = np.split(x.astype(F32) @ w1[0].astype(F32).T * w1_scale[0], 2, 1)
        h = silu(a) * g
        if requantizes:
            scale = np.abs(h).max(1, keepdims=True) / 448
            h = (h / scale).astype(ml_dtypes.float8_e4m3fn).astype(F32) * scale
        out[...] = h @ w2[0].astype(F32).T * w2_scale[0] * weights

    layer = "fused_moe t=32 n=256 f=256 w_dtype=e4m3 w_block_n=0 w_block_k=0 ids.values=balanced"
    assert karat.run(f"{layer} requantize={is_asked}", kernel).ok == (is_asked or not requantizes)


WEIGHTS = "weight_only_gemm m=1 n=2 k=3 group=2"
INVALID = {
    f"{WEIGHTS} zero.present=true zero.data=0,15,16,3": "zero must be from 0 to 15, got zero[1,0] = 16",
    f"{WEIGHTS} group_index.present=true group_index.data=1,2,0": "from 0 to 1, got group_index[1] = 2",
    "scaled_gemm m=1 n=1 k=1 a_dtype=i8 a_zero.present=true a_zero.data=32768": "got a_zero[0] = 32768",
    "gemm m=1 n=3 k=1 kind=swiglu": "kind=swiglu needs an even n, got 3",
    "gemm m=1 n=1 k=1 beta=2": "beta=2 applies only with accumulate=true",
}


@pytest.mark.parametrize("case", INVALID)
def test_invalid_cases_are_named(case):
    with pytest.raises(karat.Error) as error:
        karat.reference(case)
    assert INVALID[case] in str(error.value)


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    with module.device("cuda" if module.cuda.is_available() else "cpu"):
        yield module


@needs_golden_kernels
@pytest.mark.parametrize("kind", ["none", "silu", "swiglu"])
def test_an_epilogue_and_its_gradients_are_pytorchs(torch, kind):
    a, b, c, bias = inputs = [
        torch.randn(shape, requires_grad=True) for shape in [(2, 3, 5), (4, 5), (2, 3, 4), 4]
    ]
    theirs = 0.5 * a @ b.T + bias
    if kind == "none":
        ours, theirs = karat.torch.ops.gemm(a, b, c, bias=bias, alpha=0.5, beta=-2.0), theirs - 2 * c
    else:
        ours = karat.torch.ops.gemm(a, b, bias=bias, alpha=0.5, kind=kind)
        inputs.pop(2)
        activated = torch.nn.functional.silu(theirs)
        theirs = activated if kind == "silu" else activated[..., :2] * theirs[..., 2:]
    torch.testing.assert_close(*((d, *torch.autograd.grad(d.square().sum(), inputs)) for d in (ours, theirs)))


@needs_golden_kernels
def test_aux_comes_out_and_goes_back_in(torch):
    a, b = torch.randn(3, 5), torch.randn(4, 5)
    d, aux = karat.torch.ops.gemm(a, b, kind="relu", with_aux=True)
    torch.testing.assert_close((d, aux), ((a @ b.T).relu(), a @ b.T))
    torch.testing.assert_close(karat.torch.ops.gemm(a, b, aux=aux, kind="relu"), d)


@needs_golden_kernels
def test_gptqs_tensors_are_taken_as_they_are(torch):
    x, scales = torch.ones(1, 8, dtype=torch.float16), torch.full((1, 8), 0.5, dtype=torch.float16)
    qweight = torch.full((1, 8), 0x76543210, dtype=torch.int32)
    qzeros = torch.tensor([[0x76543210]], dtype=torch.int32)
    d = karat.torch.ops.weight_only_gemm(x, qweight, scales, qzeros, zero_offset=1)
    assert d.tolist() == [[(28 - 8 * (zero + 1)) / 2 for zero in range(8)]]


def test_scales_in_raw_bytes_are_e8m0_unless_the_line_says_e4m3(program):
    ones, scale = np.full((1, 16), 0x38, np.uint8), np.full((1, 1), 0x40, np.uint8)
    np.savez("inputs.npz", a=ones, b=ones, a_scale=scale, b_scale=scale)
    for words, value in [("", 2.0**-122), ("scale_dtype=e4m3", 64)]:
        np.savez("outputs.npz", d=np.full((1, 1), value, F32))
        case = f"scaled_gemm a_dtype=e4m3 b_dtype=e4m3 {words}"
        program("compare", case, "--inputs", "inputs.npz", "--outputs", "outputs.npz", status=0)
