"""A kernel is given only those of an op's later options that it names."""

import numpy as np
import pytest
from package import karat

PLAIN = "dtype=f32 out_dtype=f32 values=normal rows<=4 cols<=40"


def swiglu(x, **ignored):
    """As it would be written before there were layouts or a clamp."""
    a, gate = np.split(x, 2, axis=1)
    return a / (1 + np.exp(-a)) * gate


def fuzz(where, **options):
    def kernel(x, kind, **ignored):
        return swiglu(x)

    others = "gelu,silu,qgelu,relu,srelu,gelu_erf,geglu,qgeglu,reglu,sreglu,geglu_erf"
    where = f"{PLAIN} kind!={others} {where}"
    if options.get("strict"):
        return karat.fuzz("activation_fwd", kernel, where=where, cases=40, **options)
    return karat.fuzz(
        "activation_fwd", karat.kernel("activation_fwd", where=where, vary_all=True)(kernel), cases=40
    )


@pytest.mark.parametrize("strict", [False, True])
def test_a_kernel_that_was_written_before_them_still_passes(strict):
    report = fuzz("", strict=strict)
    assert report.ok and report.passed == 40, report
    assert strict or "never varied: kind=swiglu_clamped, quantize," in str(report)


@pytest.mark.parametrize(
    ("where", "option"),
    [
        ("options=gate_layout", "gate_layout="),
        ("gate_layout!=act_last", "gate_layout=interleaved"),
        ("options=swiglu_clamped", "kind=swiglu_clamped"),
        ("kind=swiglu,swiglu_clamped", "kind=swiglu_clamped"),
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_one_that_names_an_option_gets_that_one(where, option, strict):
    report = fuzz(where, strict=strict)
    assert report.failures and all(option in failure.case for failure in report.failures), report


def test_an_argument_names_an_option():
    def with_layout(x, gate_layout):
        return swiglu(np.hstack([x[:, ::2], x[:, 1::2]]) if gate_layout == "interleaved" else x)

    case = "activation_fwd rows=2 cols=8 kind=swiglu gate_layout=interleaved"
    assert karat.run(case, with_layout).passed == 1
    assert karat.run(case, swiglu).passed == 0


def test_a_strict_run_takes_the_case_that_it_is_given():
    report = karat.run("activation_fwd rows=2 cols=8 kind=swiglu_clamped limit=1.5", swiglu, strict=True)
    assert [failure.kind for failure in report.failures] == ["wrong_value"]


def test_an_unknown_option_is_an_error():
    with pytest.raises(karat.Error, match=r"activation_fwd has no option 'gate_layuot'.*gate_layout"):
        fuzz("options=gate_layuot")
