"""karat.fuzz, karat.run, karat.reference and karat.assert_correct on NumPy arrays."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from conftest import ROOT
from package import add, karat, only_failure, softmax


def test_a_correct_function_passes_and_the_report_says_what_stayed_fixed():
    report = karat.fuzz("softmax_fwd", softmax, where="dtype=f32,bf16", cases=60, seed=1)
    assert report.ok and report.passed == 60, report
    assert "mask" in report.never_varied and not {"scale", "dtype"} & set(report.never_varied)


def test_a_fault_is_shrunk_and_can_be_replayed():
    def drops_the_tail(a, b, y, n):
        y[...] = a + b
        y[64:] = a[64:]

    report = karat.fuzz("add", drops_the_tail, cases=30)
    failure = only_failure(report, "wrong_value")
    assert int(failure.case.split()[1].removeprefix("n=")) < 70
    assert f"karat.run({failure.case!r}, drops_the_tail)" in str(report)
    assert not karat.run(failure.case, drops_the_tail).ok and karat.run(failure.case, add).ok


def test_arguments_arrive_by_name_with_their_types_and_strides():
    seen = {}

    def spy(scale, /, x, *, cols, mask, mask_tensor, block=7, **others):
        seen.update(scale=scale, cols=cols, mask=mask, mask_tensor=mask_tensor, block=block, **others)
        seen["x"] = (x.dtype, x.strides[2:])
        return softmax(x, scale)

    case = "softmax_fwd rows=2 cols=3 dtype=bf16 x.strides=16,16,8,2"
    assert karat.run(case, spy, where="strides=any align=1").ok
    assert seen["x"] == (ml_dtypes.bfloat16, (16, 4)) and "y" not in seen
    assert [repr(seen[name]) for name in ("scale", "cols", "mask", "mask_tensor", "block", "dtype")] == [
        "1.0", "3", "'none'", "None", "7", "'bf16'",
    ]  # fmt: skip


def test_where_frees_an_attribute_that_the_function_does_not_take():
    only_failure(karat.fuzz("softmax_fwd", softmax, where="mask=causal", cases=8), "wrong_value")


def test_outputs_that_are_not_returned_are_listed_unless_strict():
    def only_y(x, gamma, epsilon):
        return x / np.sqrt((x * x).mean(1, keepdims=True) + epsilon) * gamma

    report = karat.fuzz("rmsnorm_fwd", only_y, where="values=normal", cases=10)
    assert report.ok and report.never_returned == ["rsigma"], report
    only_failure(karat.run("rmsnorm_fwd rows=2 cols=8", only_y, strict=True), "unwritten")


def test_declined_cases_are_no_passes():
    def declines(a):
        raise karat.Unsupported("not today")

    report = karat.fuzz("add", declines, cases=5)
    assert (report.ok, report.passed, report.unsupported) == (False, 0, 5)
    only_failure(karat.run("add n=4", declines, strict=True), "declined")


def test_guards_apply_to_functions():
    def in_place(a, b):
        a += b
        return a

    def overruns(a, b, y):
        y[...] = a + b
        np.lib.stride_tricks.as_strided(y, (y.size + 1,))[-1] = 0

    only_failure(karat.run("add n=5", in_place), "input_modified")
    assert karat.run("add n=5", in_place, overwrites="a").ok
    only_failure(karat.run("add n=5", overruns), "out_of_bounds")
    only_failure(karat.run("add n=5", lambda y: None), "unwritten")


def test_rounding_twice_is_told_its_allowance():
    def narrows_before_the_gain(x, gamma, epsilon):
        wide = x.astype(np.float32)
        return (wide / np.sqrt((wide * wide).mean(1, keepdims=True) + epsilon)).astype(x.dtype) * gamma

    case = "rmsnorm_fwd rows=8 cols=64 dtype=bf16"
    assert (
        "narrow_intermediates"
        in only_failure(karat.run(case, narrows_before_the_gain), "wrong_value").message
    )
    assert karat.run(case, narrows_before_the_gain, allow="narrow_intermediates").ok

    karat.kernel("rmsnorm_fwd", allow=lambda dtype: ["narrow_intermediates"] * (dtype == "bf16"))(
        narrows_before_the_gain
    )
    assert karat.run(case, narrows_before_the_gain).ok
    assert not karat.run(case, narrows_before_the_gain, strict=True).passed


def test_a_backward_that_recomputes_is_given_the_forwards_error():
    def recomputes(dy, x, gamma):
        # The forward op permits a long row's mean to be this far off.
        centered = x - x.mean(1, keepdims=True) + np.float32(2e-5)
        scale = 1 / np.sqrt((centered**2).mean(1, keepdims=True) + np.float32(1e-6))
        return {"dgamma": (dy * centered * scale).sum(0)}

    case = "layernorm_bwd rows=2 cols=4000 values=positive:1"
    assert karat.run(case, recomputes).ok
    only_failure(karat.run(case, lambda dy, x, gamma, mu, rsigma: recomputes(dy, x, gamma)), "wrong_value")
    only_failure(karat.run(case, lambda dy, x, gamma: recomputes(1.01 * dy, x, gamma)), "wrong_value")


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda a: 1 / 0, "ZeroDivisionError: division by zero (test_package.py, line"),
        (lambda a: sys.exit(3), "SystemExit: 3"),
        (lambda a: a[:2], "y must have the shape (5,), got (2,)"),
        (lambda a: a.astype(np.float64), "y must have the dtype float32, got float64"),
        (lambda a: "done", "y must be an array, got str"),
        (lambda a: None, "must return or fill an output (y), got None"),
        (lambda a: {"out": a}, "must return or fill an output (y), got out"),
    ],
)
def test_a_bad_result_names_its_cause(function, words):
    assert words in only_failure(karat.run("add n=5", function), "crash").message


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: karat.fuzz("ad", add), "did you mean 'add'"),
        (lambda: karat.fuzz("add", lambda a, bb: a), "takes 'bb'"),
        (lambda: karat.fuzz("add", add, where="m=1"), "no dim or attribute 'm'"),
        (lambda: karat.fuzz("add", add, arrays="cupy"), "numpy, torch or jax"),
        (lambda: karat.fuzz("add", add, allow="luck"), "luck"),
        (lambda: karat.fuzz("add", add, device=0), "runs on the CPU"),
        (lambda: karat.reference("add", a=np.ones(3, "f"), b=np.ones(4, "f")), "the array b"),
    ],
)
def test_bad_usage_is_an_error(call, words):
    with pytest.raises(karat.Error, match=words):
        call()


def test_a_hang_ends_the_run_with_a_report():
    def spins(a):
        while True:
            pass

    report = karat.fuzz("add", spins, timeout=0.3)
    only_failure(report, "hang")
    assert "ended early" in str(report) and karat.run("add n=3", add).ok


def test_a_crash_names_its_case_as_it_takes_the_process_down():
    script = "import ctypes, karat; karat.run('add n=77', lambda a: ctypes.string_at(8))"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tools/python")}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=60
    )
    assert done.returncode < 0 and "crash" in done.stderr and "add n=77" in done.stderr, done.stderr


def test_runs_leave_no_files_open():
    before = len(os.listdir("/proc/self/fd"))
    assert karat.verify("add", add, where="dtype=f32").ok
    assert len(os.listdir("/proc/self/fd")) == before


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_reference_and_assert_correct_take_dims_and_dtypes_from_arrays(dtype):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(5, 7)).astype(dtype), random.normal(size=(3, 7)).astype(dtype).T
    exact = a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_allclose(karat.reference("gemm layout=nn", a=a, b=b)["d"], exact, rtol=1e-12)
    karat.assert_correct("gemm layout=nn", inputs={"a": a, "b": b}, outputs={"d": exact.astype(dtype)})
    exact[4, 1] += 1
    with pytest.raises(AssertionError, match=r"d\[4,1\]"):
        karat.assert_correct("gemm layout=nn", inputs={"a": a, "b": b}, outputs={"d": exact.astype(dtype)})


def test_a_backward_may_underflow_before_it_applies_rsigma():
    def as_pytorch_on_a_gpu(dy, x, rsigma, gamma):
        t, scale = dy * gamma, rsigma[:, None]
        return scale * (t - x * scale * (t * x * scale).mean(1, keepdims=True))

    report = karat.run("rmsnorm_bwd rows=894 cols=1 values=special:21972", as_pytorch_on_a_gpu)
    assert report.ok, report


@pytest.mark.parametrize("check", [karat.fuzz, karat.verify])
def test_a_known_failure_keeps_the_report_ok_until_it_passes(check, tmp_path):
    def wrong_when_long(a, b, n):
        return a + b if n < 65 else a - b

    known = tmp_path / "known failures.txt"
    known.write_text("add n=65; where n>=65\n")
    options = {"where": "n<=4096 values!=special", "known_failures": known}
    report = check("add", wrong_when_long, **options)
    assert report.ok and report.known > 0 and report.failed == 0, report
    mended = check("add", add, **options)
    assert not mended.ok and mended.failed == 0 and "known failures.txt" in str(mended), mended
    with pytest.raises(karat.Error, match="absent"):
        check("add", add, known_failures=tmp_path / "absent.txt")
