"""From a call's arguments to a case, and the questions that karat.plan answers. No framework is needed."""

import re
from pathlib import Path

import numpy as np
import pytest
from package import karat, needs_golden_kernels

from karat._binding import Argument, bind, declarations

pytestmark = needs_golden_kernels


def bound(line, **shapes):
    """A shape stands for an f32 tensor; a tuple may start with a dtype and end with strides."""
    described = {
        name: each if isinstance(each, tuple) else ("float32", each) for name, each in shapes.items()
    }
    return bind(
        line, [Argument(name, dtype, *map(tuple, axes)) for name, (dtype, *axes) in described.items()]
    )


def shapes_of(binding):
    return {output.name: list(output.shape) for output in binding.outputs}


@pytest.mark.parametrize(
    ("line", "inputs", "outputs"),
    [
        ("rmsnorm_fwd", {"x": [2, 3, 8], "gamma": [8]}, {"y": [2, 3, 8], "rsigma": [2, 3]}),
        ("rmsnorm_fwd", {"x": [8], "gamma": [8]}, {"y": [8], "rsigma": []}),
        ("rmsnorm_fwd", {"x": [2, 0, 8], "gamma": [8]}, {"y": [2, 0, 8], "rsigma": [2, 0]}),
        ("activation_fwd kind=swiglu", {"x": [2, 3, 8]}, {"y": [2, 3, 4]}),
        ("activation_fwd kind=swiglu", {"x": [3, 2, 8]}, {"y": [3, 2, 4]}),
        ("activation_fwd kind=swiglu cols=8", {"x": [5, 1, 2, 8]}, {"y": [5, 1, 8]}),
        ("activation_fwd kind=swiglu cols=8", {"x": [2, 8]}, {"y": [8]}),
        ("activation_bwd kind=swiglu", {"dy": [3, 8], "x": [3, 2, 8]}, {"dx": [3, 2, 8]}),
        (
            "paged_mqa_logits",
            {
                "q": ("float8_e4m3fn", [2, 1, 4, 32]),
                "kv_cache": ("uint8", [5, 64, 1, 36]),
                "weights": [2, 4],
                "lengths": ("int32", [2]),
                "block_tables": ("int32", [2, 3]),
            },
            {"logits": [2, 192]},
        ),
        ("softmax_fwd", {"x": [5, 7]}, {"y": [5, 7]}),
        ("gemm", {"a": [2, 3, 8], "b": [5, 8]}, {"d": [2, 3, 5]}),
        ("gemm layout=tn", {"a": [2, 3, 8], "b": [2, 3, 5]}, {"d": [8, 5]}),
        ("attention_fwd", {"q": [5, 4, 8], "kv": [7, 2, 2, 8]}, {"o": [5, 4, 8], "lse": [4, 5]}),
        ("quantize", {"x": [4, 8], "scale": []}, {"y": [4, 8], "amax": [1], "scale_inv": [1]}),
        ("block_quantize out_dtype=e2m1", {"x": [3, 7]}, {"q": [3, 4], "scale": [3, 1]}),
        ("block_dequantize", {"q": ("uint8", [3, 4]), "scale": [3, 1]}, {"x": [3, 8]}),
        ("block_dequantize n=7", {"q": ("uint8", [3, 4]), "scale": [3, 1]}, {"x": [3, 7]}),
    ],
)
def test_outputs_follow_the_inputs(line, inputs, outputs):
    assert shapes_of(bound(line, **inputs)) == outputs


def test_an_input_sets_the_attribute_that_brings_it():
    params = bound("gemm", a=("bfloat16", [2, 4]), b=("bfloat16", [3, 4]), c=[2, 3]).params
    assert (params["accumulate"], params["dtype"], params["out_dtype"]) == ("true", "bf16", "f32")
    assert bound("softmax_fwd", x=[2, 3, 4, 5], mask_tensor=("bool", [2, 1, 4, 5])).params["mask_b"] == "2"


def test_a_new_seed_reuses_the_inference():
    first, second = (bound(f"attention_fwd seed={seed} dropout=0.5", qkv=[4, 3, 2, 8]) for seed in (1, 2))
    assert first.outputs is second.outputs and " seed=2 " in karat.plan(second.case).case


def test_packed_sequences_need_only_their_longest_length():
    totals = ("int32", [4])
    binding = bound("attention_fwd sq=6", qkv=[9, 3, 2, 8], cu_seqlens_q=totals, cu_seqlens_kv=totals)
    assert (binding.params["format"], binding.params["b"]) == ("thd", "3") and not binding.pinned


@pytest.mark.parametrize(
    ("shape", "strides", "in_the_case"),
    [
        ([4, 8], [16, 1], "x.strides=16,1"),
        ([4, 8], [1, 4], "x.strides=1,4"),
        ([2, 2, 8], [32, 16, 1], "x.strides=16,1"),
        ([1, 8], [0, 1], ""),
        ([2, 2, 8], [8, 16, 1], None),
        ([4, 8], [0, 1], None),
        ([4, 8], [4, 1], None),
    ],
)
def test_only_strides_that_no_case_has_need_a_copy(shape, strides, in_the_case):
    binding = bound("activation_fwd", x=("float32", shape, strides))
    assert bool(binding.copied) == (in_the_case is None)
    assert " ".join(word for word in binding.case.split() if "strides" in word) == (in_the_case or "")


def test_a_size_stays_symbolic_only_where_outputs_are_multiples_of_it():
    assert bound("activation_fwd kind=swiglu", x=[2, 3, 8]).outputs[0].sources == (
        ("x", 0, 1, 1), ("x", 1, 1, 1), ("x", 2, 2, 1),
    )  # fmt: skip
    assert bound("block_quantize", x=[4, 256]).pinned == (("x", 1),)
    assert set(bound("getrf", a=[2, 3000, 5000]).pinned) == {("a", 1), ("a", 2)}  # pivots has min(m, n)


@pytest.mark.parametrize(
    ("line", "inputs", "words"),
    [
        ("rmsnorm_fwd", {"x": [4, 8], "gamma": [7]}, r"gamma must have the shape \[8\], got \[7\]"),
        ("rmsnorm_fwd", {"x": [4, 8], "gamma": [2, 4]}, r"gamma must have the shape \[8\], got \[2,4\]"),
        ("rmsnorm_fwd", {"x": ("float64", [4, 8]), "gamma": [8]}, "x must be f32 or f16 or bf16, got f64"),
        ("rmsnorm_fwd", {"x": [4, 8]}, "the input gamma is missing"),
        (
            "rmsnorm_fwd",
            {"x": [4, 8], "gamma": [8], "scale": [1]},
            "scale is an input only with out_dtype=e4m3",
        ),
        ("add", {"a": [2, 3], "b": [3, 2]}, "a and b must have one shape"),
        ("add", {"a": [6], "b": ("uint16", [6])}, "b must be f32, got uint16"),
        ("dequantize", {"x": ("float8_e4m3", [2, 2]), "scale_inv": [1]}, "x must be e4m3 or e5m2"),
        ("gemm", {"a": [2, 4], "b": [4, 3]}, "b must have the shape.*would fit with layout=nn"),
        ("gemm", {"a": [2, 3, 4], "b": [2, 5, 4]}, "b must have the shape"),
        ("gemm accumulate=false", {"a": [2, 4], "b": [3, 4], "c": [2, 3]}, "c is no input"),
        ("cast_transpose", {"dy": [2, 4]}, "dy is an input only with fusion="),
        ("activation_fwd kind=swish_glu", {"x": [2, 4]}, "kind cannot be"),
    ],
)
def test_a_bad_argument_is_named(line, inputs, words):
    with pytest.raises(karat.Error, match=words):
        bound(line, **inputs)


def test_a_call_of_the_first_release_keeps_its_meaning():
    """People pass inputs by position. Later inputs come after them, and later outputs only when asked for."""
    for line in Path(__file__).with_name("signatures.txt").read_text().splitlines():
        name, inputs, attributes, result = re.fullmatch(r"(\w+)\((.*)\*, (.*)\) -> (\w+)", line).groups()
        op, inputs = declarations()[name], inputs.split(", ")[:-1]
        assert op.inputs[: len(inputs)] == tuple(each.removesuffix("?") for each in inputs), name
        required = {each.name for each in op.signature().parameters.values() if each.default is each.empty}
        assert required <= set(inputs) and set(re.findall(r"\w+", attributes)) <= set(op.attributes), name
        assert op.returns_list == (result == "list"), name
        assert bool(op.list_with) == (result == "one" and len(op.outputs) > 1), name


def test_no_op_has_two_arguments_of_one_name():
    for op in declarations().values():
        assert len({*op.inputs, *op.attributes, "device"}) == len(op.inputs) + len(op.params) + 1, op.name


def test_plan_names_the_kernel_and_why_others_decline():
    short, long = (karat.plan(f"softmax_fwd rows=2 cols={cols}", device="cpu") for cols in (64, 1 << 22))
    assert (short.kernel, list(short.declined)) == (
        "row",
        ["split", "cluster"],
    ) and "online" in short.also_accept
    assert long.kernel == "online" and "shared memory" in long.declined["row"]

    x, vector = np.empty((64, 8), np.float16), np.empty(8, np.float16)
    backward = karat.plan("rmsnorm_bwd", dy=x, x=x, rsigma=np.empty(64, "f"), gamma=vector, device="cpu")
    assert backward.case.startswith("rmsnorm_bwd rows=64 cols=8 dtype=f16") and backward.workspace_bytes > 0
    with pytest.raises(karat.Error, match="the dim n is missing"):
        karat.plan("add")
    with pytest.raises(karat.Error, match="a GPU's number or cpu"):
        karat.plan("add n=1", device="tpu")


def test_versions_agree_with_the_program(program):
    found, printed = karat.versions(device="cpu"), program("env", "--backend", "emulator")
    assert f"karat     {found['karat']}\n" in printed and f"CUDA toolkit {found['cuda_toolkit']}" in printed
    assert found["numpy"] == np.__version__
