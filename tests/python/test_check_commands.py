"""verify, fuzz, run, bench and report, on the emulator and on kernels with planted faults."""

import os
import pty
import shlex
import subprocess
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
from conftest import read_report as report


@pytest.fixture
def emulated(faulty):
    return "--backend", "emulator"


def test_a_failure_is_shrunk_saved_and_replays(program, faulty):
    options = "--kernel", "subtracts_last", "--out", "found", "--json", "report.json"
    text = program("fuzz", *faulty, *options, "--cases", 40, status=1)
    assert "FAIL  add / subtracts_last   wrong_value" in text
    assert "was not tried on strided tensors" in text
    found = report()
    assert found["summary"]["passed"] + found["summary"]["failed"] == 40
    failure = next(each for each in found["failures"] if each["shrunk_from"])
    assert failure["case"].startswith("add n=33 ")
    assert "y[32]" in program(*shlex.split(failure["replay"])[1:], "--kernel", "subtracts_last", status=1)
    program("run", *faulty, "--kernel", "subtracts_last", failure["saved_as"], status=1)
    program("run", *faulty, "--kernel", "correct", failure["saved_as"])
    program(
        "verify", *faulty, "--kernel", "subtracts_last", "--suite", "corpus", "--corpus", "found", status=1
    )


def test_the_run_goes_on_after_a_case_over_the_memory_limit(program, emulated):
    options = "--op", "add", "--cases", 200, "--memory-limit", "1MiB", "--json", "report.json"
    assert "add: cases over --memory-limit were left out" in program("fuzz", *emulated, *options)
    summary = report()["summary"]
    assert summary["unsupported"] > 0
    assert summary["passed"] + summary["unsupported"] == 200
    assert "the limit is 1 MiB" in program("fuzz", *emulated, *options, "--where", "n>1000000", status=2)


def test_the_run_goes_on_after_crashes(program, faulty):
    program("fuzz", *faulty, "--kernel", "traps", "--cases", 30, "--json", "report.json", status=1)
    summary = report()["summary"]
    assert summary["passed"] > 3 and summary["failed"] > 3 and summary["passed"] + summary["failed"] == 30


def test_fail_fast_stops_early(program, faulty):
    options = "--kernel", "skips_last", "--fail-fast", "--jobs", 1, "--json", "report.json"
    program("fuzz", *faulty, *options, status=1)
    assert report()["summary"]["failed"] == 1


def test_the_needed_allowance_is_named(program, faulty):
    command = "run", *faulty, "--kernel", "cuts_to_tf32", "gemm m=8 n=8 k=16"
    assert "passes with --allow tf32" in program(*command, status=1)
    assert "allowed tf32" in program(*command, "--allow", "tf32")
    assert "tolerances overridden" in program(*command, "--tolerance", "f32:atol=0.1")
    assert "+- 1e-09" in program(*command, "--tolerance", "f32:atol=1e-9", status=1)


def test_unsupported_is_not_a_pass(program, faulty):
    assert "nothing ran" in program("run", *faulty, "--kernel", "declines", "add n=5", status=2)
    assert "declined" in program("run", *faulty, "--kernel", "declines", "--strict", "add n=5", status=1)


def test_a_kernels_words_stay_text_in_every_report(program, faulty):
    files = "--json", "report.json", "--junit", "junit.xml", "--html", "page.html"
    program("run", *faulty, "--kernel", "declines", "--strict", "add n=5", *files, status=1)
    assert '<b>"shy"</b> &' in report()["failures"][0]["message"]
    assert '<b>"shy"</b> &' in ET.parse("junit.xml").find(".//failure").text
    assert "<b>" not in Path("page.html").read_text()


def test_progress_rewrites_a_line_only_on_a_terminal(program, faulty):
    command = ["fuzz", *faulty, "--kernel", "correct", "--time", "1s"]
    assert "\x1b" not in program(*command)
    screen, terminal = pty.openpty()
    subprocess.run([program.path, *command], stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    assert b"cases, 0 failed\x1b[K" in os.read(screen, 4096)


def test_bench_checks_before_it_times(program, faulty, emulated):
    program("bench", *emulated, "add n=1000", "--peer", "emulator", "--json", "report.json")
    (row,) = report()["rows"]
    assert (row["kernel"], row["peer"]) == ("portable", "emulator/portable")
    assert row["ratio"] == pytest.approx(row["peer_us"] / row["us"])
    program("bench", *faulty, "--kernel", "skips_last", "add n=1000", "--json", "report.json", status=1)
    assert report()["rows"] == []


def test_bench_draws_shapes_from_a_seed_and_sums_up_each_group(program, emulated):
    def draw(seed):
        where = ["--op", "rmsnorm_fwd", "--where", "rows<=4"]
        output = program("bench", *emulated, *where, "--random", 12, "--seed", seed, "--json", "report.json")
        return output, report()["rows"]

    output, rows = draw(1)
    worst = min(rows, key=lambda row: row["ratio"])
    assert f"{worst['ratio']:.2f}{len(rows):7}  {'RMS norm':30} {'copy':30} {worst['case']}" in output
    cases = [row["case"] for row in rows]
    assert [row["case"] for row in draw(1)[1]] == cases != [row["case"] for row in draw(2)[1]]
    assert "--random must be" in program("bench", *emulated, "--random", 0, status=2)
    assert "is a layer of" in program("bench", *emulated, "--random", 1, "--op", "add", status=2)
    assert "excludes" in program("bench", *emulated, "--suite", "models", "add n=1", status=2)


def test_bench_sweeps_models_and_takes_the_faster_peer(program, emulated):
    where = ["--op", "rmsnorm_fwd", "--where", "rows=1 cols>=4096"]
    program(
        "bench", *emulated, *where, "--suite", "models", "--peer", "emulator,copy", "--json", "report.json"
    )
    assert {(row["case"].split()[2], row["peer"]) for row in report()["rows"]} == {
        ("cols=4096", "copy"),
        ("cols=8192", "copy"),
    }


def test_bench_times_our_own_kernel_on_the_case_after_vs(program, emulated):
    words = ["einsum g=2 m=3 n=4", "k=5", "vs", "gemm", "m=6 n=4 k=5"]
    program("bench", *emulated, *words, "add n=9", "--json", "report.json")
    versus, alone = report()["rows"]
    assert (versus["peer"], versus["peer_case"]) == ("emulator/f32", "gemm m=6 n=4 k=5 values=normal:0")
    assert (alone["peer"], alone["peer_case"]) == ("copy", "")
    assert "a case starts with the name of an op" in program("bench", *emulated, "add n=9 vs", status=2)


def test_bench_takes_the_peer_that_a_line_names_unless_the_user_names_one(program, emulated):
    lines = [f"gemm m=6 n=4 k=5 vs {peer}" for peer in ("emulator", "copy", "absent.so")]
    program("bench", *emulated, *lines, "--json", "report.json")
    assert [row["peer"].split("/")[0] for row in report()["rows"]] == ["emulator", "copy", "copy"]
    program("bench", *emulated, lines[0], "--peer", "copy", "--json", "report.json")
    assert report()["rows"][0]["peer"] == "copy"


def test_the_emulator_stands_in_on_the_cpu_and_lists_its_kernels(program, emulated):
    assert "emulator on CPU" in program("verify", "--device", "cpu", "--op", "add", "--cases", 5)
    assert "online" in program("list", *emulated, "--op", "softmax_fwd")


def test_a_gpu_backend_without_a_gpu_exits_77(program, emulated):
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    assert "needs a GPU" in program("verify", "--backend", "cuda", env=hidden, status=77)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("verfy", "did you mean 'verify'"),
        ("run 'gemn m=1'", "did you mean 'gemm'"),
        ("run 'gemm m=1 n=1 k=1 layuot=nn'", "did you mean 'layout'"),
        ("run 'gemm m=-1 n=1 k=1'", "gemm: m must be at least 0, got -1"),
        ("run 'gemm m=1 n=1'", "the dim k is missing"),
        ("run 'gemm m=900000 n=900000 k=8'", "the limit is 16 GiB"),
        ("run 'add n=1000000' --memory-limit 1MiB", "the limit is 1 MiB"),
        ("run 'add n=1' --backend cudda", "did you mean 'cuda'"),
        ("run 'add n=1' --backend ./absent.so", "no such file"),
        ("run 'add n=1' --allow tf23", "did you mean 'tf32'"),
        ("fuzz --op 'sofmax_fwd'", "did you mean 'softmax_fwd'"),
        ("fuzz --op add --where 'k<5'", "add has no dim or attribute 'k'"),
        ("fuzz --shard 3/3", "from 0 to 2, got '3'"),
        ("fuzz --time soon", "got 'soon'"),
        ("fuzz --json absent/report.json", "cannot write absent/report.json"),
        ("report absent.json", "cannot be read"),
    ],
)
def test_bad_input_exits_2_with_the_cause(program, command, words):
    assert words in program(*shlex.split(command), status=2)


def test_bad_reports_and_corpus_lines_are_refused(program, emulated):
    Path("new.json").write_text('{"format_version": 2}')
    assert "newer" in program("report", "new.json", status=2)
    Path("cut.json").write_text('{"format_version": 1, "ops": {')
    assert "damaged" in program("report", "cut.json", status=2)
    Path("cases.txt").write_bytes(
        b"\xef\xbb\xbfadd n=3\r\n\r\n# a comment\r\n  add n=4 dtype=BF16  # another\r\n"
    )
    assert "2 passed" in program("verify", *emulated, "--suite", "corpus", "--corpus", ".")
    Path("cases.txt").write_text("add n=3\nadd m=3\n")
    assert "cases.txt:2: add: unknown" in program(
        "verify", *emulated, "--suite", "corpus", "--corpus", ".", status=2
    )


def test_a_memory_limit_refuses_a_fuzz_run_only_if_no_case_fits(program, emulated):
    run = ["fuzz", *emulated, "--op", "block_quantize", "--cases", 8, "--memory-limit", "1MiB"]
    assert " 0 failed" in program(*run)
    assert "--memory-limit raises it" in program(*run, "--where", "m>=1024 n>=1024", status=2)
