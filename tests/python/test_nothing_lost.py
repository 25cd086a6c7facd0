"""A run keeps its results and its folder, whatever happens to it."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import read_report, write_kernels

SMALL = "--where", "n<=1100"


def wait_for(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def started(program, *arguments, **options):
    with subprocess.Popen([program.path, *map(str, arguments)], start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("changed", ["kernels.py", "helper.py"])
def test_a_run_resumes_only_on_the_same_kernels(program, changed):
    Path("helper.py").write_text("def add(a, b):\n    return a + b\n")
    kernels = write_kernels("import helper\nkarat.kernel('add')(lambda a, b: helper.add(a, b))")
    command = "fuzz", *kernels, "--out", "run", "--resume", "--cases"
    program(*command, 3)
    assert "5 passed" in program(*command, 5)
    Path(changed).write_text(Path(changed).read_text() + "\n# another kernel\n")
    assert "contents differ" in program(*command, 5, status=2)
    assert read_report("run/report.json")["cases_done"] == 5


def test_a_library_has_a_fingerprint_too(program, faulty):
    command = "fuzz", *faulty, "--kernel", "correct", "--out", "run", "--resume", "--cases", 3
    program(*command)
    with open(faulty[1], "ab") as library:
        library.write(b"rebuilt")
    assert "contents differ" in program(*command, status=2)


@pytest.mark.parametrize("other", [(), ("--shard", "0/3"), ("--shard", "1/2", "--seed", 1)])
def test_a_folder_of_several_runs_is_refused(program, faulty, other):
    command = "fuzz", *faulty, *SMALL, "--cases", 20, "--out", "run", "--kernel"
    for shard in ("0/2", "1/2"):
        program(*command, "correct", "--shard", shard)
    for _ in range(2):
        program("report", "run", "--json", "run/report.json")  # a merge is no run
    program(*command, "skips_last", *other, status=1)
    assert "mixes runs" in program("report", "run", status=2)


def test_a_shard_of_a_folder_has_one_run_at_a_time(program, faulty):
    command = "fuzz", *faulty, "--kernel", "skips_last", *SMALL, "--out", "run", "--jobs", 1
    with started(program, *command, "--shard", "0/2", "--time", "1h"):
        wait_for(Path("run/report-0-of-2.json").exists)
        assert "another run" in program(*command, "--shard", "0/2", "--resume", status=2)
        assert "another run" in program(*command, status=2)
        program(*command, "--shard", "1/2", "--cases", 20, status=1)
    program(*command, "--cases", 20, status=1)


@pytest.mark.parametrize(
    "command",
    [
        "report --html a.json b.json",
        "report --json a.json b.json",
        "report --junit ./b.json b.json",
        "compare add --inputs dump.npz --outputs dump.npz --json dump.npz",
        "compare add --inputs dump.npz --outputs dump.npz --json other.npz",
        "compare add --inputs dump.npz --outputs dump.npz --json r --html ./r",
        "fuzz --known-failures known.txt --junit known.txt",
    ],
)
def test_a_report_does_not_replace_other_files(program, tmp_path, command):
    for name in ("dump.npz", "other.npz"):
        np.savez(name, a=np.float32([1]), b=np.float32([1]), y=np.float32([2]))
    for name in ("a.json", "b.json", "a.json"):
        program("compare", "add", "--inputs", "dump.npz", "--outputs", "dump.npz", "--json", name)
    Path("known.txt").write_text("add n=1\n")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert "would overwrite" in program(*command.split(), status=2)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("stage", ["loading", "running"])
def test_the_two_signals_of_timeout_leave_a_report(program, stage):
    source = f"""
if "{stage}" == "loading":
    open("loading", "w").close()
    time.sleep(3600)

@karat.kernel("add")
def add(a, b):
    open("running", "w").close()
    time.sleep(0.05)
    return a + b
"""
    Path("kernels.py").write_text("import karat, time\n" + source)
    # --strict loads the file in the worker alone.
    command = "fuzz", "--backend", "kernels.py", "--strict", *SMALL, "--time", "1h", "--json", "report.json"
    with started(program, *command) as process:
        wait_for(Path(stage).exists)
        process.terminate()
        time.sleep(0.01)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait() == 2
    assert not read_report()["complete"] and read_report()["failures"] == []


def test_a_full_disk_loses_no_failure(program, faulty):
    command = "fuzz", *faulty, "--kernel", "skips_last", *SMALL, "--cases", 20, "--out", "run"
    program(*command, status=1)
    (saved,) = Path("run").glob("*.h5")
    saved.unlink()
    saved.symlink_to("/dev/full")
    Path("run/report.json").unlink()
    Path("run/report.json/in the way").mkdir(parents=True)
    text = program(*command, "--json", "/dev/full", "--html", "page.html", status=1)
    assert "FAIL  add / skips_last" in text and "not saved" in text and "No space left" in text
    assert "without a checkpoint" in text and "skips_last" in Path("page.html").read_text()
    assert "No space left" in program(
        "run", *faulty, "--kernel", "correct", "add n=1", "--json", "/dev/full", status=2
    )


def test_shrinking_that_was_interrupted_is_finished_on_resuming(program):
    source = """
import signal
calls = 0

@karat.kernel("add", where="n<=4096")
def wrong_when_long(a, b, n):
    global calls
    calls += n > 32 or calls > 0
    if calls == 4 and os.path.exists("interrupt"):
        os.kill(os.getppid(), signal.SIGINT)
    return a + b + (n > 32)
"""
    command = "fuzz", *write_kernels(source), "--where", "values=normal", "--cases", 30, "--out"
    program(*command, "whole", status=1)
    Path("interrupt").touch()
    assert "FAIL" in program(*command, "run", status=1)
    assert read_report("run/report.json")["failures"][0]["unfinished"]
    Path("interrupt").unlink()
    program(*command, "run", "--resume", status=1)
    whole, resumed = (read_report(f"{folder}/report.json") for folder in ("whole", "run"))
    for failure in whole["failures"] + resumed["failures"]:
        failure["saved_as"] = Path(failure["saved_as"]).name
    assert (resumed["failures"], resumed["ops"]) == (whole["failures"], whole["ops"])
    assert sorted(os.listdir("run")) == sorted(os.listdir("whole"))


def test_a_closed_pipe_costs_neither_the_report_nor_a_case(program):
    kernels = write_kernels(
        "@karat.kernel('add')\ndef chatty(a, b):\n    print('x' * 9999)\n    return a + b"
    )
    reader, writer = os.pipe()
    os.close(reader)
    with started(
        program, "fuzz", *kernels, "--cases", 5, "--json", "report.json", stdout=writer, stderr=writer
    ) as process:
        os.close(writer)
        assert process.wait() == 0
    assert read_report()["summary"]["passed"] == 5


@pytest.mark.parametrize("options", [(), ("--strict",)], ids=["references", "kernels"])
def test_a_loading_worker_dies_with_karat(program, options):
    kernels = write_kernels("open('loading', 'w').close()\ntime.sleep(3600)")
    with started(program, "fuzz", *kernels, *options, stderr=subprocess.PIPE) as process:
        wait_for(Path("loading").exists)
        process.kill()
        process.communicate(timeout=60)  # the pipe ends when the worker does


def test_an_abort_is_a_crash_though_a_child_lives_on(program):
    source = """
@karat.kernel("add")
def aborts(a):
    if os.fork() == 0:
        time.sleep(3600)
    os.abort()
"""
    with started(program, "run", *write_kernels(source)[:2], "add n=1", "--json", "report.json") as process:
        assert process.wait() == 1
    (failure,) = read_report()["failures"]
    assert failure["kind"] == "crash" and "signal 6" in failure["message"]


def test_a_time_out_on_a_large_case_has_its_remedy(program, faulty):
    command = "run", *faulty, "--kernel", "spins", "--timeout", 0.2
    assert "time-out on a large case" in program(*command, "add n=65537", status=1)
    assert "large case" not in program(*command, "add n=64", status=1)


def test_files_past_a_limit_are_refused(program):
    Path("deep.json").write_text('{"format_version": 1, "ops": ' + "[" * 100_000 + "]" * 100_000 + "}")
    assert "deeper than 32" in program("report", "deep.json", status=2)
    with open("huge", "wb") as file:
        file.truncate(6 << 30)
    assert "limit of 256 MiB" in program("report", "huge", status=2)
    for name in ("huge", "/dev/zero"):
        assert "limit of 64 MiB" in program("fuzz", "--known-failures", name, status=2)
