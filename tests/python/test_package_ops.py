"""karat.op, on the ops of examples/python_ops."""

import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import ROOT
from package import karat, only_failure

EXAMPLE = ROOT / "examples/python_ops/kernels.py"


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


@pytest.mark.parametrize("name", ["rope", "cross_entropy", "add_rmsnorm"])
def test_a_correct_kernel_passes(example, name):
    report = karat.fuzz(getattr(example, name), getattr(example, f"my_{name}"), cases=60)
    assert report.passed == 60 and "estimated" in str(report), report
    finite = karat.fuzz(
        getattr(example, name), getattr(example, f"my_{name}"), cases=50, where="values!=special"
    )
    assert finite.ok and finite.json["summary"]["weak"] < 7


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_subtly_wrong_kernel_fails(example, dtype):
    def reuses_the_first_halfs_sines(x, cos, sin, y, d):
        example.my_rope(x, cos, np.tile(sin[..., : d // 2], 2), y, d)

    def skips_the_last_class(logits, labels, n, v):
        logits = logits.astype(np.float32)
        logits[labels != v - 1, -1] = -np.inf if v > 100 else logits[labels != v - 1, -1]
        return example.my_cross_entropy(logits, labels, n)

    def has_another_epsilon(x, residual, gamma, eps):
        example.my_add_rmsnorm(x, residual, gamma, 2 * eps)

    for op, function in [
        (example.rope, reuses_the_first_halfs_sines),
        (example.cross_entropy, skips_the_last_class),
        (example.add_rmsnorm, has_another_epsilon),
    ]:
        only_failure(karat.fuzz(op, function, where=f"dtype={dtype}", fail_fast=True), "wrong_value")


def test_an_error_of_a_ten_thousandth_shows_in_f32(example):
    def scaled(x, cos, sin):
        return example.rope_in_float64(x, cos, sin) * np.float32(1.0001)

    only_failure(karat.fuzz(example.rope, scaled, fail_fast=True), "wrong_value")


def test_unfused_bf16_is_told_its_allowance(example):
    unfused = example.rope_in_float64
    report = karat.fuzz(example.rope, unfused, where="dtype=bf16", fail_fast=True)
    assert "narrow_intermediates" in only_failure(report, "wrong_value").message
    assert karat.fuzz(example.rope, unfused, where="dtype=bf16", cases=40, allow="narrow_intermediates").ok


def test_terms_that_cancel_inside_a_kernel_are_no_false_alarm():
    gelu = karat.op(
        "my_gelu", inputs={"x": "n"}, outputs={"y": "n"}, reference=lambda x: x / (1 + np.exp(-2 * x))
    )
    report = karat.fuzz(gelu, lambda x: 0.5 * x * (1 + np.tanh(x)), cases=60)
    assert report.ok, report


def test_integer_outputs_and_computed_axes():
    def best_half(x, d):
        return np.abs(x[:, : d // 2]).argmax(1)

    shapes = {"inputs": {"x": "n,2*d"}, "outputs": {"index": karat.Tensor("n", dtype="i64")}}
    op = karat.op("best_half", **shapes, reference=best_half, where="d>=4 values=normal")
    assert karat.fuzz(op, best_half, cases=20).ok
    only_failure(karat.fuzz(op, lambda x, d: best_half(x, d - 2), fail_fast=True), "wrong_value")


def test_arrays_can_be_judged_against_an_own_op(example):
    logits, labels = np.zeros((2, 4), np.float32), np.array([0, 3])
    np.testing.assert_allclose(
        karat.reference(example.cross_entropy, logits=logits, labels=labels)["loss"], np.log(4)
    )
    with pytest.raises(AssertionError, match="estimated"):
        karat.assert_correct("cross_entropy", {"logits": logits, "labels": labels}, {"loss": np.ones(2, "f")})
    with pytest.raises(karat.Error, match="labels must be from 0 to 3, got 4"):
        karat.reference("cross_entropy", logits=logits, labels=labels + 1)


def test_own_ops_have_goldens(example, program, monkeypatch):
    monkeypatch.setenv("KARAT_PYTHON", sys.executable)
    selection = ["--op", "rope", "--dir", "goldens"]
    program("golden", "regen", "--own-ops", EXAMPLE, *selection)
    program("golden", "check", "--own-ops", EXAMPLE, *selection)
    assert "estimated" in program(
        "verify", "--backend", EXAMPLE, *selection, "--suite", "goldens", "--jobs", 1
    )
    assert karat.verify(example.rope, example.my_rope, goldens="goldens").passed > 100
    # An untrusted file does not get to say what is right.
    assert "no op matches" in program(
        "fuzz", "--backend", EXAMPLE, "--op", "add_rmsnorm", "--strict", status=2
    )


def test_an_own_op_displaces_a_newer_op_of_the_catalogue(example, program):
    assert karat.verify(example.rope, example.my_rope, where="dtype=f32 values=normal").ok
    assert "--dir" in program("golden", "regen", "--own-ops", EXAMPLE, "--op", "rope", status=2)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"name": "gemm"}, "already an op named 'gemm'"),
        ({"inputs": {"x": "n^2"}}, "an axis of x"),
        ({"inputs": {"x": "x"}}, "names two things"),
        ({"where": "m>1"}, "no dim or attribute 'm'"),
        ({"dtypes": ["f33"]}, "got 'f33'"),
        ({"attributes": {"mode": [1, "a"]}}, "all of one kind"),
        ({"reference": lambda z: z}, "takes 'z'"),
        ({"reference": lambda x: x[:0]}, "y must have the shape"),
        ({"reference": lambda x: x.astype("f")}, "must compute in float64"),
        ({"reference": lambda x: x.missing}, "the reference failed on 'copy n=.*AttributeError"),
    ],
)
def test_a_bad_declaration_names_its_fault(changes, words):
    declaration = {"name": "copy", "inputs": {"x": "n"}, "outputs": {"y": "n"}, "reference": lambda x: x}
    with pytest.raises(karat.Error, match=words):
        karat.fuzz(karat.op(**declaration | changes), lambda x: x, cases=2)


def cross_entropy(logits, labels, count=None):
    shifted = logits - logits.max(1, keepdims=True)
    losses = np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(labels)), labels.clip(0)]
    return (losses * (labels >= 0)).sum() / logits.dtype.type(count or max((labels >= 0).sum(), 1))


def test_a_function_makes_an_input():
    labels = karat.Tensor(
        "n", below="v", make=lambda values, rng: np.where(rng.random(len(values)) < 0.3, -100, values)
    )
    op = karat.op(
        "mean_loss", inputs={"logits": "n,v", "labels": labels}, outputs={"loss": ""}, reference=cross_entropy
    )
    assert karat.fuzz(op, cross_entropy, cases=20).ok
    over_all = karat.fuzz(op, lambda logits, labels, n: cross_entropy(logits, labels, n), fail_fast=True)
    assert karat.run(
        only_failure(over_all, "wrong_value").case, lambda logits, labels, n: cross_entropy(logits, labels, n)
    ).failed


def test_masks_optional_inputs_and_differences_of_dims():
    def smooth(x, taps, mask, bias):
        assert mask.dtype == bool
        terms = [(x * mask)[i : len(x) - len(taps) + 1 + i] * tap for i, tap in enumerate(taps)]
        return sum(terms) if bias is None else sum(terms) + bias

    inputs = {
        "x": "t",
        "taps": "k",
        "mask": karat.Tensor("t", dtype="bool"),
        "bias": karat.Tensor("", optional=True),
    }
    op = karat.op("smooth", inputs=inputs, outputs={"y": "t-k+1"}, where="k<=8", reference=smooth)
    assert karat.fuzz(op, smooth, cases=20).ok
    forgetful = karat.fuzz(op, lambda x, taps, mask, bias: smooth(x, taps, mask, None), fail_fast=True)
    assert "bias.present=true" in only_failure(forgetful, "wrong_value").case


@pytest.mark.parametrize("shape", ["ceil_div(n, block)", lambda n, block: -(-n // block)])
def test_a_shape_may_be_an_expression_or_a_function(shape):
    def peaks(x, block):
        return np.maximum.reduceat(x, np.arange(0, len(x), block))

    op = karat.op(
        "peaks", inputs={"x": "n"}, outputs={"y": shape}, attributes={"block": [16, 128]}, reference=peaks
    )
    assert karat.fuzz(op, peaks, cases=20).ok


def test_a_function_judges_a_result_that_is_not_unique():
    def is_largest(x, index):
        return np.take_along_axis(x, index[:, None], 1)[:, 0] == x.max(1)

    outputs = {"index": karat.Tensor("r", dtype="i64", judge=is_largest)}
    op = karat.op(
        "any_best", inputs={"x": "r,c"}, outputs=outputs, reference=lambda: None, where="values!=special"
    )
    assert karat.fuzz(op, lambda x, c: c - 1 - x[:, ::-1].argmax(1), cases=20).ok
    first_block = karat.fuzz(op, lambda x: x[:, :64].argmax(1), fail_fast=True)
    assert "the judge of index" in only_failure(first_block, "wrong_value").message


def test_a_cache_keeps_every_element_that_is_not_named():
    def append(x, slots, cache):
        cache[slots] = 3 * x

    def nudged(x, slots, cache):
        cache.view(np.int32)[np.isfinite(cache) & (cache != 0)] ^= 1
        append(x, slots, cache)

    slots = karat.Tensor("n", dtype="i64", make=lambda rng, n, size: rng.permutation(size)[:n])
    inputs = {"x": "n", "slots": slots, "cache": "size"}
    op = karat.op(
        "append", inputs=inputs, outputs={"cache": "size"}, where="n<=size", dtypes=["f32"], reference=append
    )
    assert karat.fuzz(op, append, cases=20).ok
    assert "cache_out" in only_failure(karat.run("append n=1 size=2", nudged), "wrong_value").message


def test_special_values_are_tried():
    op = karat.op(
        "scrub", inputs={"x": "n"}, outputs={"y": "n"}, reference=lambda x: np.where(np.isnan(x), 0, x)
    )
    assert "values=special" in only_failure(karat.fuzz(op, lambda x: x, fail_fast=True), "wrong_value").case


def test_released_case_lines_keep_their_bits(example):
    inputs = karat.reference("cross_entropy n=3 v=50 values=outliers:7")
    assert inputs["labels"].tolist() == [27, 18, 49]
    assert inputs["logits"][0, :2].tolist() == [0.27157458662986755, -1.2176904678344727]
