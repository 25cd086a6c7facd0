"""Plainly wrong results at a model's depth fail by every way in, and the right ones pass."""

import dataclasses
import functools
from collections.abc import Callable

import ml_dtypes
import numpy as np
import pytest
import scipy.linalg
from package import karat

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn

ATTENTION = "attention_fwd sq=64 skv=4096 d=128"
BF16_ATTENTION = f"{ATTENTION} dtype=bf16"
FP8_ATTENTION = f"{ATTENTION} dtype=e4m3 out_dtype=bf16"
SCALED_GEMM = "scaled_gemm m=64 n=128 k=4096"
F32_GEMM = "gemm m=256 n=64 k=4096 dtype=f32"


@dataclasses.dataclass
class Problem:
    case: str
    inputs: dict
    right: dict


@functools.cache
def generated(case, output, input_dtype, output_dtype=BF16):
    data = karat.reference(case)
    names = data.keys() - {output, "lse", "p_amax"}
    inputs = {name: data[name].astype(np.float32 if "scale" in name else input_dtype) for name in names}
    return Problem(case, inputs, {output: data[output].astype(output_dtype)})


def with_a_nan_in_v():
    """It reaches the first column of the first head, and nothing else."""
    clean = generated(f"{BF16_ATTENTION} h=2", "o", BF16)
    v, o = clean.inputs["v"].copy(), clean.right["o"].copy()
    v[0, -1, 0, 0] = o[:, :, 0, 0] = np.nan
    return Problem(clean.case, clean.inputs | {"v": v}, {"o": o})


def lu_without_info():
    a = np.random.default_rng(1).standard_normal((64, 64), np.float32)
    lu, pivots = scipy.linalg.lu_factor(a)
    right = {"lu": np.ascontiguousarray(lu)[None], "pivots": pivots[None].astype(np.int32) + 1}
    return Problem("getrf m=64 n=64 layout=row", {"a": a[None]}, right)


def times(factor):
    return lambda right, inputs: right.astype(np.float32) * factor


def sevens_beside_the_nan(o, inputs):
    wrong = o.copy()
    wrong[:, :, 0, 1:] = 7
    return wrong


def product_with(fraction_bits):
    def product(d, inputs):
        dropped = 23 - fraction_bits
        a, b = ((inputs[name].view(np.int32) + (1 << dropped - 1)) >> dropped << dropped for name in "ab")
        return a.view(np.float32) @ b.view(np.float32).T

    return product


@dataclasses.dataclass
class Fault:
    problem: Callable
    spoil: Callable
    allow: str = ""

    def outputs(self, is_wrong):
        """The fault is in the first output."""
        problem = self.problem()
        name, right = next(iter(problem.right.items()))
        return problem.right | (
            {name: self.spoil(right, problem.inputs).astype(right.dtype)} if is_wrong else {}
        )


bf16_attention = functools.partial(generated, BF16_ATTENTION, "o", BF16)
fp8_attention = functools.partial(generated, FP8_ATTENTION, "o", E4M3)
scaled_gemm = functools.partial(generated, SCALED_GEMM, "d", E4M3)
bf16_gemm = functools.partial(generated, "gemm m=64 n=64 k=4096 dtype=bf16", "d", BF16)
f32_gemm = functools.partial(generated, F32_GEMM, "d", np.float32, np.float32)

FAULTS = {
    "attention 3% too large": Fault(bf16_attention, times(1.03)),
    "unfused attention all zeros": Fault(bf16_attention, times(0), "narrow_intermediates"),
    "sevens beside a NaN": Fault(with_a_nan_in_v, sevens_beside_the_nan),
    "FP8 attention all zeros": Fault(fp8_attention, times(0)),
    "FP8 attention negated": Fault(fp8_attention, times(-1)),
    "FP8 attention with its rows reversed": Fault(fp8_attention, lambda o, inputs: o[:, ::-1]),
    "FP8 product 5% too large": Fault(scaled_gemm, times(1.05)),
    "fast FP8 product negated": Fault(scaled_gemm, times(-1), "fp8_fast_accum"),
    "split product negated": Fault(bf16_gemm, times(-1), "narrow_partial_sums"),
    "f32 product in tf32": Fault(f32_gemm, product_with(10)),
    "f32 product in bf16": Fault(f32_gemm, product_with(7)),
    "LU of sevens without info": Fault(lu_without_info, lambda lu, inputs: np.full_like(lu, 7)),
}

every_fault = pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)


@every_fault
def test_assert_correct(fault):
    problem = fault.problem()
    karat.assert_correct(problem.case, problem.inputs, fault.outputs(False), allow=fault.allow)
    with pytest.raises(AssertionError, match=r"wrong_value|imprecise"):
        karat.assert_correct(problem.case, problem.inputs, fault.outputs(True), allow=fault.allow)


def save(file, tensors):
    np.savez(file, **{name: x if x.itemsize >= 4 else x.astype(np.float32) for name, x in tensors.items()})
    return file


@every_fault
def test_compare(fault, program):
    problem = fault.problem()
    options = ["--inputs", save("inputs.npz", problem.inputs), "--allow", fault.allow, "--no-diagnosis"]
    program("compare", problem.case, *options, "--outputs", save("right.npz", fault.outputs(False)))
    said = program(
        "compare", problem.case, *options, "--outputs", save("wrong.npz", fault.outputs(True)), status=1
    )
    assert "wrong_value" in said or "imprecise" in said


KERNELS = """
import numpy as np
import karat
from karat._dtypes import numpy_dtype

def replaying(file):
    def kernel(**_):
        return {{name: np.load(file)[name].astype(numpy_dtype(dtype)) for name, dtype in {dtypes}.items()}}
    return kernel

for name in ("right", "wrong"):
    karat.kernel({op!r}, name=name, allow={allow!r}, vary_all=True)(replaying(name + ".npz"))
"""


@every_fault
def test_run(fault, program):
    problem = fault.problem()
    save("right.npz", fault.outputs(False))
    save("wrong.npz", fault.outputs(True))
    dtypes = {name: x.dtype.name for name, x in problem.right.items()}
    with open("kernels.py", "w") as file:
        file.write(KERNELS.format(op=problem.case.split()[0], allow=fault.allow, dtypes=dtypes))
    inputs = save("inputs.npz", problem.inputs)
    said = program("run", problem.case, "--inputs", inputs, "--backend", "kernels.py", status=1)
    failures = [line.split() for line in said.splitlines() if line.startswith("FAIL")]
    assert [words[3] for words in failures] == ["wrong"] and failures[0][4] in ("wrong_value", "imprecise"), (
        said
    )
