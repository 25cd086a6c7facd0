"""PyTorch and JAX arrays. Each test is skipped without its framework."""

import numpy as np
import pytest
from package import add, karat, only_failure

FP8 = "rows=16 cols=16 dtype=e4m3 out_dtype=bf16 values=normal:1"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jnp():
    return pytest.importorskip("jax.numpy")


def test_torch_gets_strided_tensors_and_buffers_to_fill(torch):
    def softmax(x, scale, y):
        y.copy_(torch.softmax(x.float() * scale, -1))

    where = "dtype=f32,bf16,f16 strides=any align=1 empty=true"
    report = karat.fuzz("softmax_fwd", softmax, where=where, cases=40, arrays="torch")
    assert report.ok, report
    assert karat.fuzz("add", add, where="dtype=f64,i64 alias=true", cases=20, arrays="torch").ok


def test_torch_autograd_passes_as_a_backward_kernel(torch):
    def backward(dy, x, gamma):
        leaves = [each.float().requires_grad_() for each in (x, gamma, torch.zeros_like(gamma))]
        y = torch.nn.functional.layer_norm(leaves[0], x.shape[1:], *leaves[1:], eps=1e-6)
        return [gradient.to(x.dtype) for gradient in torch.autograd.grad(y, leaves, dy.float())]

    report = karat.fuzz("layernorm_bwd", backward, where="dtype=f32,bf16", cases=40, arrays="torch")
    assert report.ok, report


def test_a_torch_result_on_another_device_is_named(torch):
    report = karat.run("add n=4", lambda a: a.to("meta"), arrays="torch", device="cpu")
    assert "y must be on the device cpu, got meta" in only_failure(report, "crash").message


@pytest.mark.parametrize("arrays", ["numpy", "torch", "jax"])
def test_fp8_goes_in_and_bf16_comes_out(arrays):
    pytest.importorskip(arrays)

    def dequantize(x, scale_inv):
        assert "float8_e4m3fn" in str(x.dtype)
        if arrays == "torch":
            return (x.float() * scale_inv).bfloat16()
        return (x.astype(np.float32) * scale_inv).astype("bfloat16")

    report = karat.run(f"dequantize {FP8}", dequantize, arrays=arrays)
    assert report.ok, report


def test_torch_tensors_can_be_judged(torch):
    a = torch.randn(4, 6, dtype=torch.bfloat16, requires_grad=True)
    inputs = {"a": a, "b": a.T}
    exact = karat.reference("gemm layout=nn", **inputs)["d"]
    karat.assert_correct("gemm layout=nn", inputs, {"d": torch.from_numpy(exact).bfloat16()})


def test_jax_keeps_every_dtype(jnp):
    report = karat.fuzz("add", add, where="dtype=bf16,f64,i64 values=normal", cases=12, arrays="jax")
    assert report.ok, report
    a = jnp.arange(5, dtype=jnp.bfloat16)
    karat.assert_correct("add", {"a": a, "b": a}, {"y": a + a})


def test_a_jax_array_cannot_be_filled(jnp):
    assert (
        "cannot be filled" in only_failure(karat.run("add n=4", lambda y: y, arrays="jax"), "crash").message
    )
