"""What the products do with their sums."""

from typing import Any

from torch import Tensor

from karat.torch_backend import activation

Case = dict[str, Any]


def is_plain(case: Case) -> bool:
    """Whether d is the sum, plus c if there is one."""
    return (case["alpha"], case["beta"], case["kind"]) == (
        1,
        case["accumulate"],
        "none",
    ) and "bias" not in case


def activated(x: Tensor, case: Case) -> Tensor:
    if case["kind"] == "swiglu_clamped":
        return activation.clamped_swiglu(*activation.gate_parts(x, case["gate_layout"]), **clamp_of(case))
    ordered = activation.activated_first(x, case["gate_layout"])
    return activation.activate(ordered, case["kind"], case.get("relu_nan", "zero"))


def gradient(dy: Tensor, x: Tensor, case: Case) -> Tensor:
    layout = case["gate_layout"]
    if case["kind"] == "swiglu_clamped":
        dx = activation.clamped_gradient(dy, *activation.gate_parts(x, layout), **clamp_of(case))
    else:
        dx = activation.gradient(dy, activation.activated_first(x, layout), case["kind"], case["relu_nan"])
    return activation.in_gate_layout(dx, layout)


def clamp_of(case: Case) -> dict[str, float]:
    return {name: case[name] for name in ("limit", "slope", "offset")}


def finish(sums: Tensor, bias: Tensor | None, d: Tensor, case: Case) -> None:
    """`sums` is f32, and `bias` broadcasts over it."""
    pre = case["alpha"] * sums
    if case["beta"] != 0:
        pre += case["beta"] * case["c"].float()
    if bias is not None:
        pre += bias.float()
    if case["with_aux"]:
        case["aux"].copy_(pre)
    rows = pre.flatten(0, -2)
    if case["epilogue"] == "dact":
        rows = gradient(rows, case["aux"].float().flatten(0, -2), case)
    elif case["kind"] != "none":
        rows = activated(rows, case)
    d.copy_(rows.reshape(d.shape))
