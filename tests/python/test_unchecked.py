"""Exit status 0 means that what was asked for was checked."""

import xml.etree.ElementTree as ET
from pathlib import Path

import numpy as np
import pytest
from conftest import read_report, write_kernels
from package import karat, only_failure

KERNELS = """
def add(a, b):
    return a + b

def declines(a):
    raise karat.Unsupported("not today")

karat.kernel("add", name="good")(add)
karat.kernel("add", name="shy")(declines)
karat.kernel("add", name="narrow", where="n>=100")(add)
"""
SMALL = "--cases", 5, "--where", "n<50"
FILES = "--json", "report.json", "--junit", "junit.xml", "--html", "page.html"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--op", "add,gemm"], "--op gemm: the backend has no kernel"),
        (["--op", "add,soft*"], "--op 'soft*': the backend has no kernel"),
        (["--kernel", "good,shy"], "add / shy: it supports none of the cases"),
        (["--kernel", "good", "--kernel", "nar*"], "add / narrow: it supports none"),
    ],
)
def test_what_is_named_has_to_run(program, options, words):
    assert words in program("fuzz", *write_kernels(KERNELS), *SMALL, *options, *FILES, status=2)
    assert words in ET.parse("junit.xml").find(".//failure").get("message")
    assert "INCOMPLETE" in Path("page.html").read_text()
    assert words in program("report", "report.json", status=2)


def test_other_kernels_are_listed_as_skipped(program):
    source = KERNELS + "karat.kernel('transpose', name='idle', where='rows>9')(lambda x: x.T)"
    text = program("fuzz", *write_kernels(source), *SMALL, "--where", "rows<9", *FILES)
    assert "add / narrow, add / shy, transpose / idle" in text
    skipped = {test.get("name") for test in ET.parse("junit.xml").findall(".//testcase[skipped]")}
    assert skipped == {"shy", "narrow", "idle"}


def test_under_strict_every_kernel_has_to_run(program):
    source = "karat.kernel('add')(lambda a, b: a + b)\nkarat.kernel('transpose', name='idle')(lambda x: x.T)"
    Path("corpus/deeper/still").mkdir(parents=True)
    Path("corpus/deeper/still/cases.txt").write_text("add n=3\n")
    Path("corpus/deeper/loop").symlink_to("..")
    command = "verify", *write_kernels(source), "--suite", "corpus", "--corpus", "corpus"
    assert "1 passed" in program(*command)
    assert "transpose / idle: no case" in program(*command, "--strict", status=2)


@pytest.mark.parametrize("outputs", ["y", "yz"])
def test_an_output_that_is_never_compared_is_no_pass(program, outputs):
    source = f"""
def nan(x):
    return {{name: x * (np.nan if name == "y" else 1) for name in "{outputs}"}}

own = karat.op("own", inputs={{"x": "n"}}, outputs=dict.fromkeys("{outputs}", "n"), reference=nan)
karat.kernel(own)(nan)
"""
    kernels = write_kernels(source)
    assert "no element of y could be compared" in program("fuzz", *kernels, "--cases", 12, status=2)
    program("run", *kernels[:2], "own n=3", status=2 if outputs == "y" else 0)


def test_a_python_report_is_not_ok_with_nothing_compared():
    nan = karat.op("all_nan", inputs={"x": "n"}, outputs={"y": "n"}, reference=lambda x: x * np.nan)
    assert not karat.fuzz(nan, lambda x: x, cases=3).ok


def test_a_result_under_an_unknown_name_is_an_error():
    def results(x, gamma, epsilon):
        rsigma = 1 / np.sqrt((x * x).mean(1) + epsilon)
        return {"y": x * rsigma[:, None] * gamma, "rsigma": rsigma}

    def check(rename):
        return karat.run(
            "rmsnorm_fwd rows=2 cols=8", lambda x, gamma, epsilon: rename(**results(x, gamma, epsilon))
        )

    misnamed = check(lambda y, rsigma: {"out": 0 * y, "rsigma": rsigma})
    assert "'out', which is no output" in only_failure(misnamed, "crash").message
    assert check(lambda y, rsigma: {"y": y, "rsigma": rsigma, "debug": y}).ok
    assert check(lambda y, rsigma: {"y": y, "amax": abs(y).max()}).ok  # an output of the FP8 cases


@pytest.mark.parametrize(
    ("choice", "chosen"),
    [
        ("add<float, 128>", {"add<float, 128>"}),
        ("tile[64]", {"tile[64]"}),
        ("tile6,add<float, 128>,tile[64]", {"add<float, 128>", "tile[64]", "tile6"}),
        ("tile[0-9]", {"tile6"}),
    ],
)
def test_an_exact_kernel_name_always_matches(program, choice, chosen):
    source = """
for name in ("add<float, 128>", "tile[64]", "tile6"):
    karat.kernel("add", name=name)(lambda a, b: a - b)
"""
    command = (
        "fuzz",
        *write_kernels(source),
        "--cases",
        2,
        "--where",
        "n=1 values=normal",
        "--json",
        "report.json",
    )
    Path("known.txt").write_text(f"add n=1; kernel {choice}")
    program(*command, "--kernel", choice, "--known-failures", "known.txt")
    assert set(read_report()["ops"]["add"]["kernels"]) == chosen


@pytest.mark.parametrize("duration", ["1h30m", "1h 30min", "1:30:00", "1.5h", "5.4e3", "90 minutes"])
def test_counts_and_durations_as_people_type_them(program, faulty, duration):
    options = "--kernel", "subtracts_last", "--where", "n=33", "--json", "report.json"
    text = program(
        "fuzz", *faulty, *options, "--cases", "1e1", "--time", duration, "--timeout", duration, status=1
    )
    assert read_report()["cases_done"] == 10 and "--timeout 5400 " in text


@pytest.mark.parametrize(
    "option",
    [
        "--time=1h30",
        "--time=30m1h",
        "--time=1h-30m",
        "--time=1:30",
        "--cases=1.5",
        "--cases=1e99",
        "--device=cuda:x",
    ],
)
def test_an_unclear_amount_is_refused(program, option):
    assert f"got '{option.split('=')[1]}'" in program("fuzz", option, status=2)
