"""`karat check SOLUTION --task TASK`."""

import argparse
import importlib.util
import os
import re
import signal
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from karat._errors import Error
from karat.tasks._job import Job
from karat.tasks._pairs import Tasks, solutions_in
from karat.tasks._result import NO_GPU, NOT_CHECKED, Result, Summary, merge
from karat.tasks._runner import Runner

# The karat program's options that are handed on, and whether each takes a value.
_HANDED_ON = {
    **dict.fromkeys(
        ["cases", "time", "seed", "where", "allow", "tolerance", "limits", "shapes", "stream"], True
    ),
    **dict.fromkeys(
        ["timeout", "memory-limit", "known-failures", "sanitize", "kernel", "max-failures"], True
    ),
    **dict.fromkeys(["strict", "fail-fast"], False),
}
_REPORTS = {"out": "", "html": ".html", "junit": ".xml"}


def _count(text: str) -> int:
    if not re.fullmatch(r"\d+(\.\d+)?(e\d{1,2})?", text) or float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a count of 1 or more, such as 4 or 1e6, got {text!r}")
    return int(float(text))


def _shard(text: str) -> tuple[int, int]:
    parts = re.fullmatch(r"(\d+)/(\d+)", text)
    if not parts or int(parts[1]) >= int(parts[2]):
        raise argparse.ArgumentTypeError(f"must be I/N with I from 0 to N-1, got {text!r}")
    return int(parts[1]), int(parts[2])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "karat check",
        description="Checks solutions to tasks of KernelBench, GPU MODE, FlashInfer-Bench and SOL-ExecBench.",
        epilog=f"As for any other check: {', '.join(f'--{flag}' for flag in _HANDED_ON)}.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("solutions", nargs="*", type=Path, metavar="SOLUTION", help="a solution's file, or a folder of them")
    add("--task", type=Path, help="a problem's .py, a task.yml, a definition's .json, or a folder of tasks")
    add("--task-root", default="", metavar="DIR", help="lets the task name any file under DIR")
    add("--workloads", default="", metavar="FILE", help="a definition's workloads, if they lie elsewhere")
    add("--dtype", default="", choices=["f32", "bf16", "f16"], help="of a KernelBench problem (default f32)")
    add("--max-elements", type=_count, default=0, metavar="N", help="shrinks workloads to N elements in all")
    add("--device", default="", help="a GPU's number, or cpu")
    add("--case", default="", metavar="LINE", help="replays one case")
    add("--jobs", type=_count, default=1, metavar="N", help="solutions to check at once")
    add("--shard", type=_shard, default=(0, 1), metavar="I/N", help="takes solutions I, I + N, and so on")
    add("--build-dir", type=Path, metavar="DIR", help="holds each solution's build folder")
    add(
        "--build-timeout",
        type=_count,
        default=900,
        metavar="S",
        help="for importing a solution (default 900)",
    )
    add("--json", type=Path, metavar="FILE", help="writes the results, after each solution")
    for flag in _REPORTS:
        add(f"--{flag}", type=Path, metavar="PATH", help="as for any check; for several solutions, a folder")
    add("--task-reports", nargs="+", type=Path, metavar="FILE", help="merges the --json files of shards")
    for flag, takes_value in _HANDED_ON.items():
        add(f"--{flag}", action="append" if takes_value else "store_true", dest=flag, help=argparse.SUPPRESS)
    return parser


def _handed_on(options: argparse.Namespace) -> list[str]:
    words = []
    for flag, takes_value in _HANDED_ON.items():
        if given := getattr(options, flag):
            words += [f"--{flag}={value}" for value in given] if takes_value else [f"--{flag}"]
    return words


def _report_options(options: argparse.Namespace, solution: Path, is_alone: bool) -> list[str]:
    words = []
    for flag, suffix in _REPORTS.items():
        if path := getattr(options, flag):
            if not is_alone:
                path.mkdir(parents=True, exist_ok=True)
                path /= "-".join(part for part in solution.parts if part not in ("/", ".."))[-200:] + suffix
            words.append(f"--{flag}={path}")
    return words


def _find_solutions(paths: Sequence[Path]) -> list[Path]:
    found: list[Path] = []
    for path in paths:
        if not path.exists():
            raise Error(f"{path}: no such file")
        if path.is_dir() and not (inside := solutions_in(path)):
            raise Error(
                f"{path} holds no solution: no file has ModelNew, custom_kernel, run or an entry point"
            )
        found += inside if path.is_dir() else [path]
    return list(dict.fromkeys(found))


def _refuse_to_replace(file: Path | None) -> None:
    """--json replaces an earlier report, and nothing else."""
    if file and file.exists() and file.stat().st_size:
        try:
            Summary.load(file)
        except Error:
            raise Error(f"--json {file} would replace a file that is no report on solutions") from None


def _check(options: argparse.Namespace) -> int:
    solutions, tasks = _find_solutions(options.solutions), Tasks(options.task)
    is_alone = len(options.solutions) == 1 and not options.solutions[0].is_dir()
    shard, shard_count = options.shard
    summary = Summary([], len(solutions), [shard], shard_count)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    runner = Runner(options.build_dir or cache / "karat/tasks", _handed_on(options), options.case)
    settings = ("device", "dtype", "max_elements", "workloads", "task_root", "build_timeout")

    def check(solution: Path) -> Result:
        try:
            job = Job(
                str(solution), str(tasks.of(solution)), **{key: getattr(options, key) for key in settings}
            )
        except Error as error:
            return Result(str(solution), "", reason=str(error))
        return runner.check(job, _report_options(options, solution, is_alone))

    def save() -> None:
        if options.json:
            summary.save(options.json)

    save()
    pool = ThreadPoolExecutor(options.jobs)
    try:
        for done in as_completed([pool.submit(check, each) for each in solutions[shard::shard_count]]):
            summary.results.append(result := done.result())
            save()
            if result.text and (is_alone or result.verdict != "passed"):
                print(result.text)
            print(result.headline(), flush=True)
        summary.complete = True
    except KeyboardInterrupt:
        print("karat: interrupted", file=sys.stderr)
    finally:
        runner.stop()
        pool.shutdown(cancel_futures=True)
        save()
    if not is_alone:
        print(f"\n{summary.table()}")
    lacks_gpu = summary.results and all(result.lacks_gpu for result in summary.results)
    return NO_GPU if lacks_gpu else summary.status()


def _merge(options: argparse.Namespace) -> int:
    summary = merge(options.task_reports)
    print(summary.table())
    if missing := sorted(set(range(summary.shard_count)) - set(summary.shards)):
        print(f"missing shards: {', '.join(f'{shard}/{summary.shard_count}' for shard in missing)}")
    elif not summary.complete:
        print("a shard is unfinished")
    if options.json:
        summary.save(options.json)
    return summary.status()


def _require_packages() -> None:
    for module, package in (("torch", "torch"), ("yaml", "pyyaml")):
        if importlib.util.find_spec(module) is None:
            raise Error(
                f"tasks need {module}, which {sys.executable} lacks; pip install {package}, or set "
                "KARAT_PYTHON to a Python that has it"
            )


def main(arguments: Sequence[str]) -> int:
    """Takes the arguments after `karat check`, and returns the exit status."""
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    if not options.task_reports and not (options.solutions and options.task):
        parser.error("give a solution and its task, as in: karat check solution.py --task problem.py")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _refuse_to_replace(options.json)
        if not options.task_reports:
            _require_packages()
        return _merge(options) if options.task_reports else _check(options)
    except (Error, OSError) as error:
        print(f"karat: {error}", file=sys.stderr)
        return NOT_CHECKED
