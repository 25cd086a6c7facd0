"""karat golden regen, check, diff and add."""

import resource
import shutil
import subprocess
import time
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
from golden_files import GOLDEN_DIR, read_goldens
from package import needs_golden_kernels

FILE = Path("goldens/gemm.h5")
ADDED = "gemm m=2 n=3 k=5 values=normal:99"


@pytest.fixture
def golden(program):
    FILE.parent.mkdir()
    shutil.copy(GOLDEN_DIR / FILE.name, FILE)
    return lambda *words, **options: program(
        "golden", *words, "--dir", FILE.parent, "--op", "gemm", **options
    )


def lines():
    return [each.line for each in read_goldens(FILE)]


def edit(dataset, change, fix_checksum=True, case="gemm m=17 n=19 k=131 values=normal:2"):
    with h5py.File(FILE, "r+") as file:
        target = file[f"{[each.attrs['line'].decode() for each in file.values()].index(case):04}/{dataset}"]
        target[...] = change(target[()])
        if fix_checksum:
            target.attrs["crc32"] = zlib.crc32(target[()].tobytes())


def test_the_repository_goldens_are_current(program):
    program("golden", "check", "--dir", GOLDEN_DIR)


def test_a_missing_file_is_created_the_same_each_time(golden):
    images = []
    for _ in range(2):
        FILE.unlink()
        assert "missing" in golden("check", status=1)
        assert "created" in golden("regen")
        images.append(FILE.read_bytes())
    assert images[0] == images[1]


def test_last_bits_count_as_unchanged(golden):
    edit("expected/d/value", lambda value: value * (1 + 2.0**-50))
    before = FILE.read_bytes()
    golden("check")
    assert "unchanged" in golden("regen")
    assert FILE.read_bytes() == before


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ("expected/d/value", ": d differs in 323 of 323"),
        ("inputs/a", "the input a differs"),
    ],
)
def test_a_stale_file_fails_until_regenerated(golden, dataset, message):
    edit(dataset, lambda array: array * 1.01)
    before = FILE.read_bytes()
    assert message in golden("check", status=1)
    assert message in golden("diff", status=1)
    assert message in golden("diff", GOLDEN_DIR, FILE.parent, status=1)
    assert FILE.read_bytes() == before
    assert "updated" in golden("regen")
    golden("check")
    golden("diff", GOLDEN_DIR / FILE.name, FILE)


def test_other_limits_are_not_stale_and_regen_updates_them(golden):
    golden("regen")
    edit("expected/d/bound", lambda bound: bound * 100)
    assert "only its limits differ" in golden("check")
    assert "the bound of d differs" in golden("diff", status=1)
    assert "updated" in golden("regen")
    assert "limits" not in golden("check")
    golden("diff")


OFF_BY = """
import karat

@karat.kernel("gemm", vary_all=True)
def gemm(a, b, **_):
    return a @ b.T + {}
"""


def test_a_golden_gives_its_values_and_todays_rule_their_limits(golden, program):
    def verify(error, status):
        Path("kernel.py").write_text(OFF_BY.format(error))
        options = "--suite", "goldens", "--dir", FILE.parent, "--where", "m=17 n=19 k=131"
        return program("verify", "--backend", "kernel.py", *options, status=status)

    edit("expected/d/bound", np.zeros_like)
    verify(0, status=0)
    edit("expected/d/bound", np.ones_like)
    assert "wrong_value" in verify(0.5, status=1)
    edit("expected/d/value", lambda value: value + 0.5)
    assert "wrong_value" in verify(0, status=1)


@needs_golden_kernels
def test_released_goldens_verify_and_are_not_stale(program):
    shutil.copytree(Path(__file__).parent / "released/goldens", "goldens")
    options = "--dir", "goldens", "--op", ",".join(file.stem for file in Path("goldens").iterdir())
    program("verify", "--suite", "goldens", "--backend", "emulator", *options)
    program("golden", "check", *options)
    program("golden", "regen", *options)
    program("golden", "diff", *options)


def test_added_cases_outlive_regeneration(golden, program):
    np.savez("in.npz", a=np.float32([[1, 2]]), b=np.float32([[3, 4]]))
    np.savez("other.npz", a=np.float32([[1, 2]]), b=np.float32([[3, 5]]))
    assert "added to" in golden("add", ADDED)
    assert "already in" in golden("add", ADDED)
    for name in ("in.npz", "other.npz"):
        assert "added to" in golden("add", "gemm", "--inputs", name)
    golden("check")
    assert f"+ {ADDED}" in golden("diff", GOLDEN_DIR, FILE, status=1)
    edit("expected/d/value", lambda value: value + 1)
    golden("regen")
    assert lines()[-3] == ADDED
    assert [each.expected["d"].arrays["value"].item() for each in read_goldens(FILE)[-2:]] == [11, 13]


def test_an_added_case_keeps_inputs_that_its_line_no_longer_generates(golden):
    golden("add", ADDED)
    edit("inputs/a", np.ones_like, case=ADDED)
    golden("check", status=1)
    golden("regen")
    golden("check")
    assert "a.values=given" in lines()[-1] and (read_goldens(FILE)[-1].inputs["a"] == 1).all()


def test_a_file_of_one_case_is_a_source_and_can_be_added(golden, program):
    golden("add", "gemm m=4 n=4 k=4 dtype=bf16 layout=tn")
    with h5py.File(FILE) as source, h5py.File("one.h5", "w") as one:
        one.attrs.update({**source.attrs, "case_count": 1})
        source.copy(max(source), one, "0000")
    assert "layout=tn" in program("reference", "gemm", "--inputs", "one.h5", "--out", "r.h5")
    assert "could be any of" in program("reference", "gemm", "--inputs", FILE, "--out", "r.h5", status=2)
    FILE.unlink()
    assert "added to" in golden("add", "one.h5")
    golden("check")


def test_damage_to_a_declared_case_loses_nothing(golden):
    golden("add", ADDED)
    edit("inputs/a", np.zeros_like, fix_checksum=False)
    assert "checksum" in golden("check", status=1)
    assert "damaged" in golden("add", "gemm m=1 n=1 k=1", status=2)
    assert "repaired" in golden("regen")
    assert lines()[-1] == ADDED and list(FILE.parent.iterdir()) == [FILE]


def test_a_file_that_may_hide_added_cases_is_kept(golden):
    golden("add", ADDED)
    truncated = FILE.read_bytes()[:-100]
    FILE.write_bytes(truncated)
    assert "truncated" in golden("check", status=1)
    assert "added cases may be lost" in golden("regen")
    assert Path("goldens/gemm.h5.damaged").read_bytes() == truncated
    golden("check")


def test_a_newer_format_is_refused_and_left_alone(golden, program):
    with h5py.File(FILE, "r+") as file:
        file.attrs["format_version"] = 2
    before = FILE.read_bytes()
    for words in (["check"], ["regen"], ["diff"], ["add", ADDED]):
        assert "newer format version 2" in golden(*words, status=2)
    assert "newer format" in program("reference", "gemm", "--inputs", FILE, "--out", "r.h5", status=2)
    assert FILE.read_bytes() == before


def test_running_out_of_space_leaves_the_old_file(golden):
    edit("expected/d/value", lambda value: value + 1)
    before = FILE.read_bytes()
    output = golden(
        "regen", status=2, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))
    )
    assert "cannot write goldens/gemm.h5" in output
    assert FILE.read_bytes() == before and list(FILE.parent.iterdir()) == [FILE]


def test_a_killed_regeneration_leaves_a_whole_file(golden, program):
    edit("expected/d/value", lambda value: value + 1)
    stale = FILE.read_bytes()
    start = time.monotonic()
    golden("regen")
    duration, fresh = time.monotonic() - start, FILE.read_bytes()
    for share in np.linspace(0.3, 1.1, 25):
        FILE.write_bytes(stale)
        process = subprocess.Popen([program.path, "golden", "regen", "--dir", FILE.parent, "--op", "gemm"])
        time.sleep(share * duration)
        process.kill()
        process.wait()
        assert FILE.read_bytes() in (stale, fresh)
    golden("regen")
    golden("check")


def test_simultaneous_additions_all_arrive(golden, program):
    cases = [f"gemm m=2 n=2 k=2 values=normal:{seed}" for seed in range(4)]
    processes = [
        subprocess.Popen([program.path, "golden", "add", case, "--dir", FILE.parent]) for case in cases
    ]
    assert [process.wait() for process in processes] == [0] * 4
    assert sorted(lines()[-4:]) == cases
