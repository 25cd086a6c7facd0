"""Keeps autotuners and compilers from starving a run, or from escaping it."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from karat._errors import Error, Unsupported

_MOST_RECOMPILES = 4096
# Above the ordinary fuzz cases, each of which would compile dozens of configurations.
_FEWEST_TUNED_ELEMENTS = 2**20
# What makes Triton's own autotuner pass over a configuration.
_UNFIT = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")


def tuned_if_large(elements: int) -> contextlib.AbstractContextManager[None]:
    """Otherwise autotuners run their first configuration that fits, unless a sweep is choosing for them."""
    module = sys.modules.get("triton.runtime.autotuner")
    is_swept = module is not None and module.Autotuner.run.__module__ == __name__
    return sweeping(0 if is_swept or elements >= _FEWEST_TUNED_ELEMENTS else 1, lambda _: None)


@contextlib.contextmanager
def sweeping(number: int, report: Callable[[str], None]) -> Iterator[None]:
    """Above 0, Triton's autotuners time nothing and run configuration `number`, counted round from 1.

    Before each launch, `report` gets the lines of protocol.h's Request::configurations.
    """
    module = sys.modules.get("triton.runtime.autotuner")
    if number == 0 or module is None:
        yield
        return
    timed_run = module.Autotuner.run
    lines: dict[str, str] = {}

    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        configs, name = tuner.configs, tuner.base_fn.__name__
        if len(configs) < 2:
            return timed_run(tuner, *args, **kwargs)
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        fitting = list(tuner.prune_configs(kwargs))
        first = (number - 1) % len(fitting)
        for left, config in zip(range(len(fitting), 0, -1), fitting[first:] + fitting[:first], strict=True):
            place = configs.index(config) if config in configs else fitting.index(config)
            settings = ", ".join(f"{key}={value}" for key, value in config.all_kwargs().items())
            lines[name] = f"{name}\t{place + 1}\t{len(configs)}\t{settings}"
            report("\n".join(lines.values()))
            tuner.configs = [config]
            try:
                return timed_run(tuner, *args, **kwargs)
            except Exception as error:
                if left == 1 or type(error).__name__ not in _UNFIT:
                    raise
            finally:
                tuner.configs = configs

    module.Autotuner.run = run
    try:
        yield
    finally:
        module.Autotuner.run = timed_run


class EagerGuard:
    """torch.compile runs a function eagerly past its recompile limit, after an error that is suppressed,
    and where it can capture none of it.

    Under this guard the limit is far, and each of the three raises.
    """

    def __init__(self) -> None:
        self._has_started = False
        self._has_compiled = False

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        dynamo = sys.modules.get("torch._dynamo")
        if dynamo is None:
            yield
            return
        if not self._has_started and (_Counts.of(dynamo).given_up or dynamo.utils.counters["graph_break"]):
            dynamo.reset()  # it may have given up on the function, and would not say so again
        self._has_started = True
        torch = sys.modules["torch"]
        # Or a function that runs eagerly would have each of its ops compiled alone, inside the mode.
        for mode in torch.overrides._get_current_function_mode_stack():
            dynamo.eval_frame.skip_code(type(mode).__torch_function__.__code__)
        before, started = _Counts.of(dynamo), time.time()
        with (
            dynamo.config.patch(
                recompile_limit=_MOST_RECOMPILES,
                accumulated_recompile_limit=_MOST_RECOMPILES,
                fail_on_recompile_limit_hit=True,
                suppress_errors=False,
                disable=False,
            ),
            torch.compiler.set_stance("default"),
        ):
            try:
                yield
            except dynamo.exc.FailOnRecompileLimitHit:
                dynamo.reset()
                raise Unsupported("torch.compile reached its recompile limit") from None
        after = _Counts.of(dynamo)
        # The function may have suppressed errors itself. A graph break is no error.
        for each in dynamo.utils.get_compilation_metrics() if after.given_up > before.given_up else ():
            if each.fail_type and "Unsupported" not in each.fail_type and each.start_time_us >= started * 1e6:
                dynamo.reset()
                raise Error(f"torch.compile ran {each.co_name} eagerly, after this error: {each.fail_reason}")
        self._has_compiled |= after.graphs > before.graphs
        if after.frames > before.frames and not self._has_compiled:
            dynamo.reset()
            raise Unsupported(
                "torch.compile captured no graph, and ran the function eagerly; fullgraph=True shows why"
            )


class _Counts(NamedTuple):
    """Of all that Dynamo has traced in this process."""

    frames: int
    given_up: int
    graphs: int

    @staticmethod
    def of(dynamo: Any) -> "_Counts":
        frames, stats = (dynamo.utils.counters[kind] for kind in ("frames", "stats"))
        return _Counts(frames["total"], frames["total"] - frames["ok"], stats["unique_graphs"])
