"""Gradients of the golden ops, for either framework.

An op is differentiable if another names it as its `forward`. That one takes the forward's inputs and outputs
under their own names, and one more tensor: the gradient of the first output. Its output dX is the gradient
of X. The norms also take the gradient of `residual_out`.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from karat._binding import HELD_AS, Binding, Declaration, declarations
from karat._errors import Error

Tensors = Mapping[str, Any]

# The outputs after the first that are differentiable.
FURTHER_OUTPUTS = ("residual_out",)


@dataclass(frozen=True)
class Backward:
    """A forward call, with the framework's `run(op, tensors, attributes)` and `cast(tensor, dtype)`."""

    op: Declaration
    binding: Binding
    attributes: Mapping[str, Any]
    run: Callable[[str, Tensors, Mapping[str, Any]], Tensors]
    cast: Callable[[Any, str], Any]
    is_deterministic: bool = False
    further: Tensors = field(default_factory=dict)  # the gradients of FURTHER_OUTPUTS, where they have any

    def in_input_dtype(self, tensor: Any) -> Any:
        return self.cast(tensor, HELD_AS[self.binding.params["dtype"]])


Rule = Callable[[Backward, Tensors, Any], Tensors]

# softmax_bwd takes no mask tensor, and so cannot tell which lines were filled with a constant.
_WITHOUT_GRADIENT = {"softmax_fwd": {"mask": "tensor", "empty_row": "uniform"}}

# The gradients that are not named after their input.
_INPUT_OF = {("cross_entropy_bwd", "dx"): "logits"}

_ACTIVATION = ("kind", "relu_nan", "gate_layout", "limit", "slope", "offset")

# By layout, the operands and the layout of the product that gives da, and then db. d is the given gradient.
_GEMM_PRODUCTS = {
    "nt": ("d b nn", "d a tn"),
    "nn": ("d b nt", "a d tn"),
    "tn": ("b d nt", "a d nn"),
    "tt": ("b d tt", "d a tt"),
}


@functools.cache
def _partner(op: Declaration) -> Declaration | None:
    return next((each for each in declarations().values() if each.forward == op.name), None)


def _through_partner(backward: Backward, saved: Tensors, gradient: Any) -> Tensors:
    op, params, partner = backward.op, backward.binding.params, _partner(backward.op)
    assert partner is not None
    if params.get("quantize") == "true":
        raise Error(f"{op.name}: a quantised result has no gradient")
    if params.get("out_dtype", params["dtype"]) in ("e4m3", "e5m2") or params["dtype"] in ("e4m3", "e5m2"):
        raise Error(
            f"{op.name}: the FP8 form has no gradient; call {partner.name} with scales of your choice"
        )
    if (refused := _WITHOUT_GRADIENT.get(op.name)) and refused.items() <= params.items():
        raise Error(f"{op.name}: there is no gradient with {' '.join(map('='.join, refused.items()))}")

    # Dtypes and sizes follow from the tensors again, which keeps a compiler's sizes symbolic.
    attributes = {name: value for name, value in backward.attributes.items() if name in partner.attributes}
    attributes |= {
        name: params[name] for name, kind in partner.params.items() if kind == "choice" and name in params
    }
    attributes = {name: value for name, value in attributes.items() if partner.params.get(name) != "dtype"}
    if backward.is_deterministic and "deterministic" in partner.params:
        attributes["deterministic"] = True
    name = next(
        each for each in partner.inputs if each in partner.always and each not in op.inputs + op.outputs
    )
    try:
        results = backward.run(partner.name, {**saved, name: gradient}, attributes)
    except Error:  # some take the gradient only in the input's dtype
        narrowed = backward.in_input_dtype(gradient)
        results = backward.run(partner.name, {**saved, name: narrowed}, attributes)
    return {
        _INPUT_OF.get((partner.name, name), name.removeprefix("d")): result
        for name, result in results.items()
    }


def _of_norm(backward: Backward, saved: Tensors, gradient: Any) -> Tensors:
    for name in ("gate", "mod_scale", "mod_shift"):
        if name in backward.binding.inputs:
            raise Error(f"{backward.op.name}: there is no gradient with {name}")
    tensors = dict(saved)
    if "residual_out" not in tensors:
        return _through_partner(backward, tensors, gradient)
    passed_on = backward.further.get("residual_out")
    if gradient is None:
        return {"x": passed_on, "residual": passed_on}
    tensors["x"] = tensors.pop("residual_out")
    if passed_on is not None:
        tensors["dresidual_out"] = passed_on
    gradients = _through_partner(backward, tensors, gradient)
    return {**gradients, "residual": gradients["x"]}


def _before_activation(backward: Backward, saved: Tensors, gradient: Any) -> Any:
    """The gradient of a product's `pre`, which is computed again unless it was kept as `aux`."""
    params, attributes = backward.binding.params, backward.attributes
    if params["epilogue"] == "dact":
        raise Error("gemm: there is no gradient with epilogue=dact")
    if params["accumulate"] == "true" and "aux" not in saved:
        raise Error("gemm: the gradient of an activation with c needs with_aux=True")
    of_kind = {name: value for name, value in attributes.items() if name in _ACTIVATION}
    others = {name: value for name, value in attributes.items() if name not in (*_ACTIVATION, "with_aux")}
    pre = saved["aux"] if "aux" in saved else backward.run("gemm", saved, others)["d"]
    return backward.run("activation_bwd", {"dy": gradient, "x": pre}, of_kind)["dx"]


def _of_gemm(backward: Backward, saved: Tensors, gradient: Any) -> Tensors:
    params = backward.binding.params
    if params["kind"] != "none":
        gradient = _before_activation(backward, saved, gradient)
    operands = {**saved, "d": backward.in_input_dtype(gradient)}
    gradients = {}
    if params["accumulate"] == "true":
        gradients["c"] = gradient if params["beta"] == "1" else gradient * float(params["beta"])
    if "bias" in saved:
        sums = (
            backward.cast(gradient, "float32").sum(tuple(range(gradient.ndim - 1)))
            if gradient.ndim > 1
            else gradient
        )
        gradients["bias"] = backward.cast(sums, HELD_AS[params["bias_dtype"]]).reshape(saved["bias"].shape)
    for name, product in zip("ab", _GEMM_PRODUCTS[params["layout"]], strict=True):
        a, b, layout = product.split()
        attributes = {"layout": layout, "dtype": params["dtype"], "alpha": float(params["alpha"])}
        gradients[name] = backward.run("gemm", {"a": operands[a], "b": operands[b]}, attributes)["d"]
    return gradients


def _of_add(backward: Backward, saved: Tensors, gradient: Any) -> Tensors:
    return {"a": gradient, "b": gradient}


@functools.cache
def rule_of(op: Declaration) -> tuple[Rule, tuple[str, ...]] | None:
    """How to get the inputs' gradients from that of the first output, and the tensors to save for it."""
    if partner := _partner(op):
        saved = tuple(name for name in op.inputs + op.outputs if name in partner.inputs)
        return (_of_norm, (*saved, "residual_out")) if "residual" in op.inputs else (_through_partner, saved)
    rules: dict[str, tuple[Rule, tuple[str, ...]]] = {
        "gemm": (_of_gemm, ("a", "b", "bias", "aux")),
        "add": (_of_add, ()),
    }
    return rules.get(op.name)


def no_gradient(op: Declaration) -> Error:
    having = [name for name, each in declarations().items() if rule_of(each)]
    return Error(f"{op.name} has no gradient; these ops do: {', '.join(having)}")
