"""Calls to differentiate in both frameworks, and gradients by finite differences of the fp64 reference."""

import numpy as np
from package import karat

from karat._binding import Argument, bind, declarations

# The op, its attributes, and the shapes of its inputs.
CALLS = [
    ("add", {}, {"a": (2, 3), "b": (2, 3)}),
    ("activation_fwd", {"kind": "gelu"}, {"x": (3, 5)}),
    ("activation_fwd", {"kind": "swiglu"}, {"x": (2, 3, 8)}),
    ("layernorm_fwd", {"epsilon": 0.25}, {"x": (2, 3, 8), "gamma": (8,), "beta": (8,)}),
    ("rmsnorm_fwd", {"zero_centered_gamma": True}, {"x": (4, 8), "gamma": (8,)}),
    ("softmax_fwd", {"scale": 0.5, "mask": "causal"}, {"x": (2, 4, 4)}),
    ("softmax_fwd", {"axis": -2}, {"x": (3, 5)}),
    ("attention_fwd", {"mask": "causal"}, {"qkv": (2, 3, 3, 2, 4)}),
    (
        "attention_fwd",
        {"bias_type": "post_scale", "dropout": 0.25, "seed": 3, "format": "bhsd"},
        {"q": (1, 2, 3, 4), "k": (1, 1, 5, 4), "v": (1, 1, 5, 2), "bias": (1, 1, 3, 5)},
    ),
    ("attention_fwd", {"soft_cap": 1.5, "chunk": 2}, {"qkv": (1, 3, 3, 2, 4), "sinks": (2,)}),
    ("gemm", {}, {"a": (2, 3, 4), "b": (5, 4), "c": (2, 3, 5)}),
    ("gemm", {"layout": "nn"}, {"a": (3, 4), "b": (4, 5)}),
    ("gemm", {"layout": "tn"}, {"a": (4, 3), "b": (4, 5)}),
    ("gemm", {"layout": "tt"}, {"a": (4, 3), "b": (5, 4)}),
]

STEP = 2.0**-10


def first(result):
    return result[0] if isinstance(result, list) else result


def on_a_grid(shape, seed):
    """Values to which a step can be added exactly in f32."""
    return (np.random.default_rng(seed).integers(-64, 64, shape) / 32).astype(np.float32)


def make_inputs(shapes):
    return {name: on_a_grid(shape, seed) for seed, (name, shape) in enumerate(shapes.items())}


def assert_gradients(op, attributes, inputs, weights, gradients):
    """Tries each gradient of the sum of `weights` times the first output, in one direction."""
    binding = bind(
        declarations()[op].line(attributes),
        [Argument(name, "float32", each.shape) for name, each in inputs.items()],
    )

    def loss(name, change):
        result = karat.reference(binding.case, **inputs | {name: inputs[name] + change})
        return result[binding.outputs[0].name].ravel() @ weights.ravel()

    for name, value in inputs.items():
        direction = on_a_grid(value.shape, 99)
        slope = (loss(name, STEP * direction) - loss(name, -STEP * direction)) / (2 * STEP)
        terms = gradients[name] * direction
        assert gradients[name].shape == value.shape
        assert abs(terms.sum() - slope) < 1e-4 * abs(terms).sum(), (name, terms.sum(), slope)
