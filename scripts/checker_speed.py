"""Prints the table of docs/performance.md on the checker's own speed, beside PyTorch's on the same machine.

python scripts/checker_speed.py [FOLDER OF THE PROGRAMS]
"""

import random
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import torch

LARGEST_DIM, PRODUCT_SIDE = 256, 4096
# karat's time includes its start, and so it gets more cases. PyTorch's loop is timed once it is warm.
KARAT_CASES, TORCH_CASES, WARM_UP_CASES = 40_000, 5_000, 200

Dims = dict[str, int]


def check_softmax(rows: int, cols: int) -> None:
    x = torch.randn(rows, cols).bfloat16()
    torch.testing.assert_close(x.cuda().softmax(-1).cpu(), x.double().softmax(-1).bfloat16())


def check_gemm(m: int, n: int, k: int) -> None:
    a, b = torch.randn(m, k).bfloat16(), torch.randn(n, k).bfloat16()
    expected = (a.double() @ b.double().T).bfloat16()
    torch.testing.assert_close((a.cuda() @ b.cuda().T).cpu(), expected, rtol=1.6e-2, atol=1e-2)


# The op, the one kernel that is checked, the dims that vary, and a PyTorch user's check of one case.
LOOPS: list[tuple[str, str, list[str], Callable[..., None]]] = [
    ("softmax_fwd", "row", ["rows", "cols"], check_softmax),
    ("gemm", "hopper", ["m", "n", "k"], check_gemm),
]


def seconds_of(*command: str | Path) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=sys.stderr)
    return time.perf_counter() - start


def karat_rate(karat: Path, op: str, kernel: str, cases: list[Dims]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "cases.txt").open("w", encoding="utf-8") as file:
            for seed, dims in enumerate(cases):
                sizes = (f"{name}={size}" for name, size in dims.items())
                print(op, *sizes, f"dtype=bf16 values=normal:{seed}", file=file)
        selection = ["--suite=corpus", f"--corpus={folder}", f"--op={op}", f"--kernel={kernel}"]
        return len(cases) / seconds_of(karat, "verify", *selection)


def torch_rate(check: Callable[..., None], cases: list[Dims]) -> float:
    for dims in cases[:WARM_UP_CASES]:  # loads the libraries
        check(**dims)
    start = time.perf_counter()
    for dims in cases:
        check(**dims)
    return len(cases) / (time.perf_counter() - start)


def print_row(work: str, ours: float, theirs: float) -> None:
    print(f"| {work} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |", flush=True)


def print_product_rates(programs: Path) -> None:
    ours = float(subprocess.check_output([programs / "karat-product-speed"]))
    a, b = torch.randn(2, PRODUCT_SIDE, PRODUCT_SIDE, dtype=torch.float64)
    theirs = min(timeit.repeat(lambda: a @ b.T, number=1, repeat=3))
    gigaflops = 2 * PRODUCT_SIDE**3 / 1e9
    print_row("The references' fp64 product at 4096³, GFLOP/s", gigaflops / ours, gigaflops / theirs)


def print_case_rates(programs: Path) -> None:
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False  # or PyTorch fails its check
    draw = random.Random(0)
    for op, kernel, dims, check in LOOPS:
        cases = [{name: draw.randint(1, LARGEST_DIM) for name in dims} for _ in range(KARAT_CASES)]
        ours = karat_rate(programs / "karat", op, kernel, cases)
        print_row(f"`{op}` in bf16, cases per second", ours, torch_rate(check, cases[:TORCH_CASES]))


def main(folder: str = "build/bin") -> None:
    programs = Path(folder).resolve()
    print(f"| `karat verify`, seconds | {seconds_of(programs / 'karat', 'verify'):.1f} | | |", flush=True)
    print_product_rates(programs)
    if torch.cuda.is_available():
        print_case_rates(programs)
    else:
        print("Cases per second are left out, since PyTorch sees no GPU.", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
