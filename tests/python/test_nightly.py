"""Long fuzz runs: known failures, groups, steering, shards, resuming, and the HTML report."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from html.parser import HTMLParser
from pathlib import Path

import pytest
from conftest import read_report as report

ROOT = Path(__file__).resolve().parents[2]
# The faulty `add` kernels misbehave for n > 32.
SMALL = "--where", "n<=1100"


@pytest.fixture
def fuzz(program, faulty):
    def run(kernels, *options, status, known=None):
        if known is not None:
            Path("known.txt").write_text(known)
            options += ("--known-failures", "known.txt")
        options += () if "--cases" in options else ("--cases", 30)
        return program(
            "fuzz", *faulty, "--kernel", kernels, *SMALL, "--json", "report.json", *options, status=status
        )

    return run


def test_a_reported_case_as_an_entry_keeps_the_run_green(fuzz):
    fuzz("subtracts_last,correct", status=1)
    before = report()
    entries = "".join(each["case"] + "  # why\r\n" for each in before["failures"] if not each["duplicate_of"])
    text = fuzz("subtracts_last,correct", "--junit", "junit.xml", known=entries, status=0)
    after = report()
    assert "FAIL" not in text and after["failures"] == [] and 'failures="0"' in Path("junit.xml").read_text()
    assert after["summary"]["known"] == before["summary"]["failed"] > 0
    assert after["summary"]["passed"] == before["summary"]["passed"]
    assert sum(each["covered"] for each in after["known_failures"].values()) == after["summary"]["known"]


@pytest.mark.parametrize(
    ("entry", "left"),
    [
        ("add n=33", set()),
        ("add n=33; kernel sub*", {"skips_last"}),
        ("add n=33; kind unwritten", {"subtracts_last"}),
        ("add n=33; device *H100*", {"skips_last", "subtracts_last"}),
        ("add n=500", {"skips_last", "subtracts_last"}),
        ("add n=500; where n>32", set()),
        ("add n=33; where n>32; unless n=1", set()),
        ("add n=33; where n>32; unless n>33", {"skips_last", "subtracts_last"}),
        ("add n=33; where n%2=1", {"skips_last", "subtracts_last"}),
    ],
)
def test_an_entry_covers_no_more_than_it_says(fuzz, entry, left):
    fuzz("subtracts_last,skips_last", known=entry, status=1 if left else 0)
    assert {each["kernel"] for each in report()["failures"]} == left


def test_a_far_entry_covers_any_tensor_that_spans_2_gib(program):
    Path("kernel.py").write_text(
        "import karat\nkarat.kernel('add', name='subtracts', where='strides=any')(lambda a, b: a - b)"
    )
    Path("known.txt").write_text("add n=2 a.strides=536870912; far")
    Path("corpus").mkdir()
    Path("corpus/cases.txt").write_text("add n=3 y.strides=268435456\nadd n=2 a.strides=268435456\n")
    options = "--corpus", "corpus", "--known-failures", "known.txt", "--json", "report.json"
    program("verify", "--suite", "corpus", "--backend", "kernel.py", *options, status=1)
    assert (report()["summary"]["known"], report()["summary"]["failed"]) == (1, 1)


def test_an_entry_does_not_cover_a_kernel_that_passes_its_case(fuzz):
    fuzz("scales_slightly,cuts_to_tf32", known="gemm m=1 n=1 k=1 values=integers:1", status=1)
    assert "cuts_to_tf32" in {each["kernel"] for each in report()["failures"]}


def test_an_entry_that_passes_fails_the_run(program, fuzz):
    files = "--junit", "junit.xml", "--html", "page.html"
    complaint = "known.txt:2: this known failure now passes"
    assert complaint in fuzz("correct", *files, known="# fixed\nadd n=33\n", status=1)
    assert complaint in Path("junit.xml").read_text() and complaint in Path("page.html").read_text()
    assert complaint in program("report", "report.json", status=1)
    fuzz("correct", known="add n=33; kernel skips_last\ngemm m=1 n=1 k=1", status=0)  # neither is selected
    assert "known failure passed" in fuzz(
        "correct", known="add n=33; kernel *; kind hang; may-pass", status=0
    )


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("add m=3", "add: unknown"),
        ("add n=3; kernal x", "did you mean 'kernel'"),
        ("add n=3; kind wrong", "did you mean 'wrong_value'"),
        ("add n=3; kernel", "takes a value"),
        ("add n=3; where k>1", "no dim or attribute 'k'"),
        ("add n=3; where n>5", "needs n>5"),
        ("add n=3; unless n<5", "must not fit"),
        ("add n=3; far", "a tensor that spans 2 GiB"),
        ("add n=3; may-pass", "needs the clauses kernel and kind"),
    ],
)
def test_a_bad_entry_is_refused(fuzz, entry, words):
    text = fuzz("correct", known="\n" + entry, status=2)
    assert "known.txt:2: " in text and words in text


def test_duplicates_make_one_group_with_one_saved_file(program, faulty, fuzz):
    text = fuzz("skips_last,clears_input", "--out", "run", status=1)
    found = report()
    groups = [each for each in found["failures"] if not each["duplicate_of"]]
    assert sorted(each["kind"] for each in groups) == ["input_modified", "unwritten"]
    assert text.count("FAIL ") == len(list(Path("run").glob("*.h5"))) == 2
    for group in groups:
        assert group["duplicates"] + 1 == found["ops"]["add"]["kernels"][group["kernel"]]["failed"] > 3
        assert group["kind"] in program(
            "run", *faulty, "--kernel", group["kernel"], group["saved_as"], status=1
        )


def test_steering_reaches_every_combination_that_has_a_case(program, faulty):
    command = "fuzz", "--backend", "emulator", "--op", "add", *SMALL, "--json", "report.json"
    assert "among those never reached: add " in program(*command, "--cases", 20)
    never = report()["ops"]["add"]["coverage"]["never_reached"]
    program(*command, "--cases", 1, "--where", next(each for each in never if "(" not in each))
    assert "never reached" not in program(*command, "--cases", 500)
    coverage = report()["ops"]["add"]["coverage"]
    assert coverage["reached"] == coverage["combinations"] > 200
    assert coverage["never_reached"] == [] and "n=1 (strided)" in coverage["no_case_found"]


def test_what_a_kernel_declines_is_never_reached(fuzz):
    fuzz("declines", status=2)
    coverage = report()["ops"]["add"]["coverage"]
    assert coverage["reached"] == 0 and "n=1" in coverage["never_reached"]
    assert "n=0" not in coverage["traits"]  # outside its domain


def outcome(found):
    """What must not depend on shards, threads or interruptions."""
    groups = [(each["kind"], each["duplicates"]) for each in found["failures"] if not each["duplicate_of"]]
    return found["ops"], found["cases_done"], groups


def test_shards_split_a_steered_run_and_merge_to_it(program, fuzz):
    def cases():
        return [each["shrunk_from"] or each["case"] for each in report()["failures"]]

    options = "--cases", 300, "--where", "n<=35"  # so that every failure is listed
    in_shards = []
    for i in range(3):
        fuzz("skips_last", *options, "--shard", f"{i}/3", "--out", "run", "--jobs", i + 1, status=1)
        in_shards += cases()
    fuzz("skips_last", *options, status=1)
    assert sorted(in_shards) == sorted(cases()) == sorted(set(cases()))
    assert program("report", "run", "--json", "merged.json", status=1).count("FAIL ") == 1
    assert outcome(report("merged.json")) == outcome(report())
    assert "given twice" in program("report", "run", "run/report-1-of-3.json", status=2)


def test_a_merge_without_every_shard_is_not_green(program, fuzz):
    for i in (0, 2):
        fuzz("correct", "--shard", f"{i}/3", "--out", "run", status=0)
    assert "missing shards: 1/3" in program("report", "run", "--html", "page.html", status=2)
    assert "INCOMPLETE" in Path("page.html").read_text()
    fuzz("correct", "--shard", "1/3", "--out", "run", status=0)
    assert "30 passed" in program("report", "run")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_resumes_with_nothing_lost(program, faulty, fuzz, stop):
    command = [
        program.path,
        "fuzz",
        *faulty,
        "--kernel",
        "skips_last",
        *SMALL,
        "--out",
        "run",
        "--time",
        "1h",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        while not Path("run/report.json").exists() and process.poll() is None:
            time.sleep(0.02)
        os.killpg(process.pid, stop)  # the workers get it too
    assert "unfinished shards: 0/1" in program("report", "run", status=1)
    done = report("run/report.json")["cases_done"]
    assert done > 0
    assert "FAIL" not in fuzz("skips_last", "--out", "run", "--resume", "--cases", done + 200, status=1)
    resumed = report()
    fuzz("skips_last", "--cases", done + 200, status=1)
    assert resumed["complete"] and outcome(resumed) == outcome(report())
    assert resumed["failures"][1:] == report()["failures"][1:]
    assert "--seed 0" in fuzz("skips_last", "--out", "run", "--resume", "--seed", 5, status=2)


def test_the_slurm_script_runs_the_shard_of_its_task(program, faulty):
    for task in "01":
        slurm = {"KARAT": program.path, "SLURM_ARRAY_TASK_ID": task, "SLURM_ARRAY_TASK_COUNT": "2"}
        command = [ROOT / "scripts/nightly.sbatch", "the run", *faulty, "--kernel", "correct", "--cases", "9"]
        subprocess.run(command, env=os.environ | slurm, check=True, stdout=subprocess.DEVNULL)
    assert "9 passed" in program("report", "the run")


@pytest.mark.skipif(shutil.which("ctest") is None, reason="needs ctest")
@pytest.mark.parametrize(
    ("visible", "used"), [({}, {"0", "1", "2"}), ({"CUDA_VISIBLE_DEVICES": "2,0"}, {"0", "1"})]
)
def test_ctest_spreads_over_the_visible_gpus(program, faulty, tmp_path, visible, used):
    Path("nvidia-smi").write_text("#!/bin/sh\nprintf '%s, Default\\n' 0 1 2\n")
    Path("nvidia-smi").chmod(0o755)
    # A backend on the CPU refuses a GPU's number, and so shows which it was given.
    lines = [f'include("{ROOT}/tests/gpus.cmake")']
    for i in range(12):
        lines.append(f'add_test(t{i} "{program.path}" env --backend emulator)')
        lines.append(f"set_tests_properties(t{i} PROPERTIES RESOURCE_GROUPS gpus:1)")
    Path("CTestTestfile.cmake").write_text("\n".join(lines))
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", **visible}
    text = subprocess.run(["ctest", "-j12", "-V"], env=environment, capture_output=True, text=True).stdout
    assert set(re.findall(r"--device (\d+)", text)) == used


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_a_heat_map_marks_the_wrong_cells(program, faulty):
    files = "--json", "report.json", "--html", "page.html"
    program("run", *faulty, "--kernel", "subtracts_last", "add n=1000", *files, status=1)
    (failure,) = report()["failures"]
    (heat,) = failure["heat_maps"]
    assert (heat["tensor"], heat["cell_cols"]) == ("y", 16)
    assert re.fullmatch("[0-3]{62}7", heat["cells"][0])
    page = Page("page.html")
    assert ("rect", {"class": "l7", "x": "62", "y": "0", "width": "1", "height": "1"}) in page.tags
    assert failure["replay"] in page.text
    program(*shlex.split(failure["replay"])[1:], "--kernel", "subtracts_last", status=1)


def test_every_text_of_a_report_stays_text_in_the_page(program, faulty, fuzz):
    def spoil(value, is_named=False):
        mark = "\"'><script src=x>&"
        if isinstance(value, dict):
            names = ("ops", "kernels", "dtypes", "known_failures")
            return {
                key + mark * is_named: each if key == "pairs" else spoil(each, key in names)
                for key, each in value.items()
            }
        if isinstance(value, list):
            return [spoil(each) for each in value]
        return value + mark if value and isinstance(value, str) else value

    fuzz("subtracts_last", "--out", "run", known="add n=1", status=1)
    program("bench", *faulty, "--kernel", "correct", "add n=9", "--json", "bench.json")
    for name in ("report.json", "bench.json"):
        Path(name).write_text(json.dumps(spoil(report(name))))
    program("report", "report.json", "bench.json", "--html", "page.html", status=1)
    page = Page("page.html")
    assert all(
        title in page.text for title in ("Failures", "Benchmarks", "By dtype", "Combinations", "more like it")
    )
    assert "<script src=x>&" in page.text
    assert not any(tag == "script" or {"src", "href"} & set(attributes) for tag, attributes in page.tags)
