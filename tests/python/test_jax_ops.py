"""karat.jax, on the GPU if JAX sees one and else on the emulator."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from differentiable import CALLS, assert_gradients, first, make_inputs, on_a_grid
from package import karat, needs_golden_kernels

from karat._binding import declarations

pytestmark = needs_golden_kernels


def test_every_op_passes(program, monkeypatch):
    monkeypatch.setenv("KARAT_ARRAYS", "jax")
    backend = Path(__file__).with_name("framework_kernels.py")
    program("fuzz", "--backend", backend, "--cases", 2, "--jobs", 1, "--json", "report.json")
    report = json.loads(Path("report.json").read_text())
    assert {op for op, counts in report["ops"].items() if counts["passed"] > 0} == set(declarations())


def test_an_in_place_call_takes_over_its_cache():
    k, slots = jnp.ones((2, 1, 4)), jnp.array([5, 0])

    def append(*caches):
        return karat.jax.kv_append_(k, 2 * k, *caches, slots)

    for function in (append, jax.jit(append, donate_argnums=(0, 1))):
        caches = [jnp.asarray(on_a_grid((1, 3, 2, 4), seed)) + 1 for seed in (0, 1)]
        wanted = jax.block_until_ready(karat.jax.kv_append(k, 2 * k, *caches, slots))
        addresses = [each.unsafe_buffer_pointer() for each in caches]
        results = function(*caches)
        np.testing.assert_array_equal(results, wanted)
        assert [each.unsafe_buffer_pointer() for each in results] == addresses and caches[0].is_deleted()


def test_a_norm_passes_gradients_to_both_addends():
    def composed(x, gamma, residual):
        total = x + residual
        return total * jax.lax.rsqrt(jnp.square(total).mean(1, keepdims=True) + 1e-6) * gamma, None, total

    def gradients(function):
        def loss(x, gamma, residual):
            y, _, total = function(x, gamma, residual=residual)
            return (y * total).sum()

        return jax.grad(loss, (0, 1, 2))(
            *[on_a_grid(shape, seed) for seed, shape in enumerate([(3, 8), (8,), (3, 8)])]
        )

    for ours, wanted in zip(gradients(karat.jax.rmsnorm_fwd), gradients(composed), strict=True):
        np.testing.assert_allclose(ours, wanted, rtol=1e-5, atol=1e-5)


def test_subnormals_survive_xlas_threads():
    tiny = np.full(3, 1e-40, np.float32)
    assert np.asarray(karat.jax.add(tiny, tiny)).tobytes() == (tiny + tiny).tobytes()


@pytest.mark.parametrize(("op", "attributes", "shapes"), CALLS)
def test_gradients_under_jit_are_those_of_the_reference(op, attributes, shapes):
    def function(tensors):
        return first(getattr(karat.jax, op)(**tensors, **attributes))

    inputs = make_inputs(shapes)
    weights = on_a_grid(jax.eval_shape(function, inputs).shape, 50)
    gradients = jax.jit(jax.grad(lambda tensors: (function(tensors) * weights).sum()))(inputs)
    assert_gradients(op, attributes, inputs, weights, jax.tree.map(np.asarray, gradients))


def test_vmap_a_mask_and_a_wider_output_are_differentiable():
    x, hidden = jnp.asarray(on_a_grid((2, 1, 1, 3, 4), 0)), np.eye(3, 4, dtype=bool)[None, None]
    ours, theirs = (
        jax.vmap(jax.grad(lambda x, softmax=softmax: softmax(x)[..., 1].sum()))(x)
        for softmax in (
            lambda x: karat.jax.softmax_fwd(x, hidden),
            lambda x: jax.nn.softmax(x, where=~hidden),
        )
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-6)

    narrow = x.astype(jnp.bfloat16)
    gradient = jax.grad(lambda x: karat.jax.activation_fwd(x, kind="relu", out_dtype=jnp.float32)[0].sum())(
        narrow
    )
    assert gradient.dtype == jnp.bfloat16 and (gradient == (narrow > 0)).all()


def test_integer_inputs_need_no_gradient():
    q, lengths = jnp.asarray(on_a_grid((2, 4, 1, 8), 0)), jnp.array([4, 2])

    def ours(k):
        return karat.jax.attention_fwd(q, k, q, seqlens_q=lengths, seqlens_kv=lengths, mask="padding")[0]

    def theirs(k):
        with jax.default_matmul_precision("highest"):
            return jax.nn.dot_product_attention(
                q, k, q, query_seq_lengths=lengths, key_value_seq_lengths=lengths
            )

    gradients = [
        jax.jit(jax.grad(lambda k, attend=attend: attend(k).sum()))(q / 2) for attend in (ours, theirs)
    ]
    np.testing.assert_allclose(*gradients, atol=1e-4)


def test_the_targets_can_be_called_without_the_wrappers():
    targets = karat.jax.registrations()
    assert set(targets) == {f"karat_{name}" for name in declarations()}
    platform = "CUDA" if jax.default_backend() == "gpu" else "cpu"
    jax.ffi.register_ffi_target("my_add", targets["karat_add"], platform=platform)
    a = jnp.arange(4.0)
    call = jax.ffi.ffi_call("my_add", [a, jax.ShapeDtypeStruct((0,), jnp.uint8)])
    assert call(a, a, case="add n=4")[0].tolist() == [0, 2, 4, 6]
    for case, words in [("add n=5", "a must have 5 elements"), ("add n=4 dtype=i32", "elements of i32")]:
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=words):
            jax.block_until_ready(call(a, a, case=case))


def test_bad_calls_name_their_cause():
    x = jnp.ones((4, 8))
    with pytest.raises(karat.Error, match=r"gamma must have the shape \[8\], got \[7\]"):
        jax.jit(karat.jax.rmsnorm_fwd)(x, jnp.ones(7))
    with pytest.raises(karat.Error, match="b must be f32, got f16"):
        karat.jax.gemm(x, x.astype(jnp.float16))
    with pytest.raises(karat.Error, match="b must be an array, got str"):
        karat.jax.add(x, "one")
    with pytest.raises(karat.Error, match="scale must be known while tracing"):
        jax.jit(lambda scale: karat.jax.softmax_fwd(x, scale=scale))(0.5)
    with pytest.raises(TypeError, match=r"rmsnorm_fwd: .*'eps'.* epsilon"):
        karat.jax.rmsnorm_fwd(x, x[0], eps=0.1)
    with pytest.raises(karat.Error, match="transpose has no gradient"):
        jax.grad(lambda x: karat.jax.transpose(x).sum())(x)
