"""Prints the table of docs/frameworks.md: the host time of a call on tensors too small to matter.

python scripts/call_overhead.py torch|jax|shapes
"""

import functools
import itertools
import sys
import timeit
from collections.abc import Callable
from typing import Any

import karat

ROWS, COLS, CHAIN = 4, 64, 20


def microseconds(call: Callable[[], Any], finish: Callable[[Any], Any], count: int = 20) -> float:
    """Per call, in the best of 20 batches. A batch is too short to fill the device's queue."""
    seconds = []
    for _ in range(20):
        finish(call())
        seconds.append(timeit.timeit(call, number=count))
    return min(seconds) / count * 1e6


def torch_rows() -> dict[str, list[float]]:
    import torch

    from karat.torch import ops

    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, gamma = torch.ones(ROWS, COLS, device=device), torch.ones(COLS, device=device)
    leaf, tall, heights = x.clone().requires_grad_(), x.repeat(1000, 1), itertools.count(ROWS + 1)
    rows: dict[str, list[float]] = {}

    def add(title: str, call: Callable[[], Any]) -> None:
        rows.setdefault(title, []).append(microseconds(call, lambda _: getattr(torch, device).synchronize()))

    def measure(norm: Callable[[Any], Any]) -> None:
        add("Eager", lambda: norm(x))
        add("Eager, recording for autograd", lambda: norm(leaf))
        add("Eager, a shape not seen before", lambda: norm(tall[: next(heights)]))

    measure(lambda x: ops.rmsnorm_fwd(x, gamma))
    measure(lambda x: torch.nn.functional.rms_norm(x, (COLS,), gamma))

    tokens, seeds = tall.bfloat16().view(1, -1, 1, COLS), itertools.count()
    for attend in (
        lambda q: ops.attention_fwd(q, q, q, dropout=0.1, seed=next(seeds)),
        lambda q: torch.nn.functional.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3, dropout_p=0.1),
    ):
        add("Attention, with a new dropout seed", functools.partial(attend, tokens[:, :ROWS]))
    return rows


def shape_rows() -> dict[str, list[float]]:
    """What a PyTorch call does once per shape, before it launches anything. It needs no GPU."""
    import torch

    from karat._binding import declarations
    from karat.torch import _Launcher

    sizes, cpu = itertools.count(ROWS), torch.device("cpu")

    def prepare(op: str, shapes: Callable[[int], list[tuple[int, ...]]]) -> None:
        layouts = tuple((shape, (), torch.bfloat16, cpu) for shape in shapes(next(sizes)))
        _Launcher(declarations()[op], layouts, ())

    calls: dict[str, Callable[[int], list[tuple[int, ...]]]] = {
        "rmsnorm_fwd": lambda n: [(n, COLS), (COLS,)],
        "gemm": lambda n: [(n, COLS), (COLS, COLS)],
        "attention_fwd": lambda n: [(2, n, 4, COLS)] * 3,
    }
    return {op: [microseconds(functools.partial(prepare, op, shapes), id)] for op, shapes in calls.items()}


def jax_rows() -> dict[str, list[float]]:
    import jax

    x, gamma = jax.numpy.ones((ROWS, COLS)), jax.numpy.ones(COLS)
    rows: dict[str, list[float]] = {}

    def add(title: str, function: Callable[..., Any], calls: int = 1) -> None:
        rows.setdefault(title, []).append(
            microseconds(lambda: function(x, gamma), jax.block_until_ready, 20 // calls + 1) / calls
        )

    def measure(norm: Callable[[Any, Any], Any]) -> None:
        def chain(x: Any, gamma: Any) -> Any:
            for _ in range(CHAIN):
                x = jax.lax.optimization_barrier(norm(x, gamma))  # type: ignore[no-untyped-call]
            return x

        add("Without `jit`", norm)
        add("Alone under `jit`", jax.jit(norm))
        add(f"One of {CHAIN} under `jit`", jax.jit(chain), CHAIN)

    measure(lambda x, gamma: karat.jax.rmsnorm_fwd(x, gamma)[0])
    measure(lambda x, gamma: x * jax.lax.rsqrt((x * x).mean(1, keepdims=True) + 1e-6) * gamma)
    return rows


def main(framework: str) -> None:
    for title, times in {"torch": torch_rows, "jax": jax_rows, "shapes": shape_rows}[framework]().items():
        print(f"| {title} | {' | '.join(f'{each:.1f}' for each in times)} |")
    print(karat.versions())


if __name__ == "__main__":
    main(*sys.argv[1:])
