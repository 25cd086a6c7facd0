"""A part of the table in docs/sharpness.md, and that the table leaves nothing out."""

import subprocess
import sys

import h5py
import pytest
from conftest import ROOT
from package import karat  # noqa: F401

from karat.sharpness import measure, select_rows

PART = [
    "^gemm (f32|f32 tf32|bf16|bf16 narrow_partial_sums) d",
    "^scaled_gemm e4m3>(f32|bf16 fp8_fast_accum) d",
    "^(gemm swiglu|weight_only_gemm|fused_moe) bf16 (d|out)",
    "^attention_fwd (f16|bf16 narrow_intermediates|e4m3>bf16) (o|lse)",
    "^attention_bwd (bf16|e4m3>e5m2) d[qkv]",
    "^paged_attention i8",
    "^(attention_fwd cap, ALiBi, sink|paged_attention prefill) bf16 (o|out)$",
    "^mqa_logits e4m3>f32 logits",
    "^softmax_(fwd|bwd) (f32|bf16 narrow_intermediates) (y|dx)",
    "^layernorm_(fwd|bwd) (f32|bf16 narrow_intermediates) (y|mu|rsigma|dx|dgamma|dbeta)",
    "^rmsnorm_fwd (fused bf16 y|quantized bf16>e4m3 (q|scale))",
    "^activation_bwd swiglu bf16 narrow_intermediates",
    "^(rope table|merge_attention|cross_entropy_bwd|moe_route) bf16 (q_out|o|dx|weights)",
    "^linear_recurrence (f32|bf16 narrow_intermediates) state_out",
    r"^ge(trf|qrf) \w+ f32",
]


@pytest.mark.parametrize("pattern", PART)
def test_honest_kernels_pass_and_a_tile_at_the_target_fails(pattern):
    measurements = [found for row in select_rows(pattern) for found in measure(row, is_quick=True)]
    assert measurements
    assert [found.false_alarm for found in measurements if found.false_alarm] == []
    assert [found.row.label(found.output) for found in measurements if not found.meets_target] == []


def test_every_op_with_a_bounded_output_has_rows():
    def is_bounded(file):
        with h5py.File(file) as cases:
            outputs = [output for case in cases.values() for output in case["expected"].values()]
            return any(output.attrs["kind"] == b"bounded" for output in outputs)

    bounded = {file.stem for file in (ROOT / "golden/data").glob("*.h5") if is_bounded(file)}
    assert "gemm" in bounded and bounded <= {row.op for row in select_rows()}


def sharpness(*arguments):
    command = [sys.executable, "-m", "karat.sharpness", *arguments]
    return subprocess.run(command, cwd=ROOT / "tools/python", capture_output=True, text=True)


def test_the_command_prints_karat_beside_the_other_rules():
    done = sharpness("^softmax_fwd bf16 y")
    honest, target, ours, twice_plain, assert_close = map(float, done.stdout.splitlines()[2].split("|")[5:10])
    assert done.returncode == 0 and "1 of 1 rows" in done.stdout
    # Rounding to bf16 costs 2^-9 / sqrt(3) of a value's binade.
    assert 0.1 < honest < 0.2 and target == pytest.approx(10 * honest, rel=0.1)
    assert ours < assert_close < twice_plain


@pytest.mark.parametrize(("pattern", "message"), [("(", "not a regular expression"), ("fft", "no row")])
def test_a_bad_pattern_is_refused(pattern, message):
    done = sharpness(pattern)
    assert done.returncode == 2 and message in done.stderr
