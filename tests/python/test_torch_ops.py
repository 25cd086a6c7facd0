"""torch.ops.karat, on the GPU if PyTorch sees one and else on the emulator."""

import json
import runpy
from pathlib import Path

import pytest
from conftest import ROOT
from differentiable import CALLS, assert_gradients, first, make_inputs, on_a_grid
from package import karat, needs_golden_kernels

from karat._binding import declarations

pytestmark = needs_golden_kernels
torch = pytest.importorskip("torch")
_overload_for, forms = karat.torch._overload_for, karat._torch_launcher.forms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


@pytest.fixture(scope="module")
def ops():
    assert karat.torch.ops is torch.ops.karat
    return torch.ops.karat


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def leaves(inputs):
    return {name: torch.tensor(each, device=DEVICE, requires_grad=True) for name, each in inputs.items()}


def test_every_op_passes_with_any_strides(program, monkeypatch):
    monkeypatch.setenv("KARAT_ARRAYS", "torch")
    backend = Path(__file__).with_name("framework_kernels.py")
    program("fuzz", "--backend", backend, "--cases", 5, "--jobs", 1, "--json", "report.json")
    report = json.loads(Path("report.json").read_text())
    assert {op for op, counts in report["ops"].items() if counts["passed"] > 0} == set(declarations())


@pytest.mark.parametrize(("op", "attributes", "shapes"), CALLS)
def test_gradients_are_those_of_the_reference(ops, op, attributes, shapes):
    inputs = make_inputs(shapes)
    tensors = leaves(inputs)
    output = first(getattr(ops, op)(**tensors, **attributes))
    weights = on_a_grid(output.shape, 50)
    output.backward(torch.tensor(weights, device=DEVICE))
    gradients = {name: each.grad.cpu().numpy() for name, each in tensors.items()}
    assert_gradients(op, attributes, inputs, weights, gradients)


@pytest.mark.parametrize(("op", "attributes", "shapes"), {call[0]: call for call in CALLS}.values())
def test_opcheck_accepts_the_differentiable_ops(ops, op, attributes, shapes):
    torch.library.opcheck(getattr(ops, op).default, (), leaves(make_inputs(shapes)) | attributes)


def generated_arguments(op):
    calls = []

    @karat.kernel(op, arrays="torch", vary_all=True)
    def record(**given):
        calls.append({name: each.clone() if torch.is_tensor(each) else each for name, each in given.items()})
        raise karat.Unsupported("only its arguments are wanted")

    karat.fuzz(op, record, cases=1, where="values=normal")
    return calls[0]


def test_opcheck_accepts_every_op(ops, zeroed_outputs):
    for op in declarations():
        arguments = karat.torch._within_schema(declarations()[op], generated_arguments(op))
        checks = ["test_faketensor", "test_aot_dispatch_dynamic"]
        if not any("float8" in str(getattr(each, "dtype", "")) for each in arguments.values()):
            checks.append("test_schema")  # which cannot compare FP8 inputs
        for variant in declarations()[op].variants:
            overload = _overload_for(variant, arguments)
            torch.library.opcheck(overload, (), arguments, test_utils=checks)


def test_a_new_size_gets_the_case_that_it_would_get_first(ops):
    def calls(n):
        x, gamma, tokens = randn(n, 3, 4 * n), randn(4 * n), randn(2, n, 4, 2 * n, dtype=torch.bfloat16)
        yield lambda: ops.rmsnorm_fwd(x, gamma)
        yield lambda: ops.rmsnorm_fwd(x[..., ::2], gamma[::2])
        yield lambda: ops.rmsnorm_fwd(x[:, :2], gamma)  # whose leading axes do not merge
        yield lambda: ops.activation_fwd(x, kind="swiglu")
        yield lambda: ops.block_quantize(x[0], block_n=8)
        yield lambda: [ops.gemm(x, x[0])]
        yield lambda: [ops.softmax_fwd(x[0, 0])]
        yield lambda: ops.attention_fwd(tokens, tokens[:, :, :2], tokens[:, :, 2:])  # its scale follows n

    def bits(call):
        return [(each.shape, each.stride(), each.flatten().view(torch.uint8).tolist()) for each in call()]

    for n in (2, 1, 5):
        forms.clear()
        for call in calls(3):
            call(), call()
        again = [(call, bits(call)) for call in calls(n)]
        forms.clear()
        assert all(bits(call) == results for call, results in again)


def test_a_new_size_is_not_worked_out_from_scratch(ops, monkeypatch):
    def calls(n):
        x, qkv = randn(n, 2, 8), randn(1, n, 3, 2, 8, dtype=torch.bfloat16)
        ops.rmsnorm_fwd(x, x[0, 0]), ops.gemm(x, x[0]), ops.attention_fwd(*qkv.unbind(2), mask="causal")

    forms.clear()
    calls(2), calls(2)
    monkeypatch.setattr("karat._torch_launcher.Form._prepare", None)
    calls(3)


def test_a_forgotten_size_is_worked_out_again(ops, monkeypatch):
    monkeypatch.setattr("karat._torch_launcher._MOST_RESIZED", 2)
    forms.clear()
    for n in [*range(1, 8)] * 2:
        x = randn(n)
        assert torch.equal(ops.add(x, x), 2 * x)
    assert all(len(form._sizes) <= 3 for alike in forms.values() for form in alike)


def test_a_new_size_is_checked_like_the_first(ops):
    x, q = randn(2, 3, 8), randn(1, 4, 4, 8)
    for _ in range(3):
        ops.rmsnorm_fwd(x, randn(8)), ops.add(x, x), ops.attention_fwd(q, q[:, :, :2], q[:, :, :2])
    with pytest.raises(karat.Error, match=r"gamma must have the shape \[8\], got \[9\]"):
        ops.rmsnorm_fwd(x, randn(9))
    with pytest.raises(karat.Error, match="a and b must have one shape"):
        ops.add(x, randn(3, 2, 8))
    with pytest.raises(karat.Error, match="hk"):
        ops.attention_fwd(q, q[:, :, :3], q[:, :, :3])
    for n in (4, 4, 2):
        ops.attention_fwd(q[:, :n], q, q, bias=randn(1, 4, n, 4), bias_type="pre_scale")
    with pytest.raises(karat.Error, match="bias"):
        ops.attention_fwd(q, q, q, bias=randn(1, 2, 4, 4), bias_type="pre_scale")


def test_a_repeated_call_is_still_seen_by_modes_transforms_and_the_profiler(ops):
    x, seen = randn(4), []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    for _ in range(3):
        assert torch.equal(ops.add(x, x), 2 * x) and not ops.add(x, torch._neg_view(x)).any()
    with Watching():
        ops.add(x, x)
    with karat.torch.checking() as watch:
        ops.add(x, x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ops.add(x, x)
    assert seen == [ops.add] and len(watch.checked) == 1
    assert "karat::add" in {event.name for event in profile.events()}
    assert torch.equal(torch.func.grad(lambda x: ops.add(x, x).sum())(x), torch.full_like(x, 2))
    with pytest.raises(RuntimeError, match="Expected a value of type"):
        ops.add(x, x, n=[4])


def test_a_repeated_call_is_told_from_others_of_its_dtypes(ops):
    x = randn(4, 4)
    weight, wanted = torch.nn.Parameter(x), ops.gemm(x, x)
    for _ in range(3):
        assert torch.equal(ops.gemm(x, x), wanted) and torch.equal(ops.gemm(x[None], x), wanted[None])
        assert ops.gemm(x, weight).requires_grad and ops.gemm(x.to("meta"), x.to("meta")).is_meta
        assert ops.gemm(x, 1 * weight).requires_grad and not ops.gemm(x, x).requires_grad
        assert torch.equal(torch.vmap(ops.gemm, (0, None))(x[None], x), wanted[None])
        with torch.autocast(DEVICE, torch.bfloat16):
            assert ops.gemm(x, x).dtype == torch.bfloat16
        with torch.no_grad():
            assert not ops.gemm(1 * x, weight.expand(4, 4)).requires_grad
        with torch.inference_mode():
            assert ops.gemm(x, weight).is_inference()


def test_an_in_place_call_updates_its_own_cache(ops):
    k, slots = randn(2, 1, 4), torch.tensor([5, 0], device=DEVICE)

    def append(caches):
        assert ops.kv_append_(k, 2 * k, caches[0], caches[1], slots) is None
        return caches.sum()

    for function in (append, append, torch.compile(append, backend="aot_eager", fullgraph=True)):
        caches = randn(2, 1, 3, 2, 4)
        wanted, version = torch.stack(ops.kv_append(k, 2 * k, *caches, slots)), caches._version
        assert function(caches) == wanted.sum() and torch.equal(caches, wanted) and caches._version > version
    with karat.torch.checking() as watch:
        append(randn(2, 1, 3, 2, 4))
    assert "k_cache_out.alias=k_cache" in watch.checked[0].case
    with pytest.raises(karat.Error, match="k_cache cannot be updated in place"):
        append(randn(2, 1, 1, 2, 4).expand(2, 1, 3, 2, 4))
    with pytest.raises(karat.Error, match="kv_append_ has no gradient"):
        append(caches.requires_grad_())


def test_a_wider_output_and_an_expanded_gradient_are_differentiable(ops):
    x = randn(3, 8, dtype=torch.bfloat16).requires_grad_()
    ops.activation_fwd(x, kind="relu", out_dtype="f32")[0].sum().backward()
    assert torch.equal(x.grad, (x > 0).to(x.dtype))


@pytest.mark.parametrize("used", [(0,), (2,), (0, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norm_passes_gradients_to_both_addends(ops, used, dtype):
    def composed(x, gamma, residual):
        total = x + residual
        return torch.rms_norm(total, gamma.shape, gamma.float(), 1e-6).to(dtype), None, total

    def gradients(function):
        outputs = function(inputs[0], inputs[1], residual=inputs[2])
        return torch.autograd.grad(
            sum((outputs[i] * weights).sum() for i in used), inputs, materialize_grads=True
        )

    weights = randn(3, 8)
    inputs = [
        each.requires_grad_() for each in (randn(3, 8, dtype=dtype), randn(8, dtype=dtype), randn(3, 8))
    ]
    torch.testing.assert_close(gradients(ops.rmsnorm_fwd), gradients(composed))


def test_norms_say_which_steps_have_no_gradient(ops):
    x, gamma = randn(3, 8).requires_grad_(), randn(8)
    with pytest.raises(karat.Error, match="no gradient with gate"):
        ops.rmsnorm_fwd(x, gamma, gate=x)[0].sum().backward()
    with pytest.raises(karat.Error, match="a quantised result has no gradient"):
        ops.rmsnorm_fwd(x, gamma, quantize=True)[0].float().sum().backward()


def test_torch_func_differentiates_in_reverse_mode_only(ops):
    def loss(x, gamma):
        return ops.gemm(ops.rmsnorm_fwd(x, gamma)[0], x).square().sum()

    x, gamma = randn(3, 8).requires_grad_(), randn(8).requires_grad_()
    wanted = torch.autograd.grad(loss(x, gamma), (x, gamma))
    torch.testing.assert_close(torch.func.grad(loss, (0, 1))(x, gamma), wanted, rtol=0, atol=0)
    value, pull_back = torch.func.vjp(loss, x, gamma)
    torch.testing.assert_close(pull_back(torch.ones_like(value)), wanted, rtol=0, atol=0)
    for primal in (x, x.detach()):
        with pytest.raises(karat.Error, match="rmsnorm_fwd has no forward-mode derivative"):
            torch.func.jvp(lambda x: loss(x, gamma), (primal,), (x.detach(),))
    with pytest.raises(karat.Error, match="rmsnorm_bwd has no gradient"):
        torch.func.grad(lambda x: torch.func.grad(loss)(x, gamma).sum())(x)


def test_autocast_narrows_products_and_widens_sums(ops):
    x, weight = randn(1, 4, 2, 8).requires_grad_(), randn(8, 8).requires_grad_()

    def block(x, weight):
        q = ops.gemm(x, weight)
        return q, ops.add(ops.attention_fwd(q, x, x)[0], x)

    for function in (block, torch.compile(block, backend="aot_eager", fullgraph=True)):
        with torch.autocast(DEVICE, torch.bfloat16):
            q, y = function(x, weight)
            assert ops.gemm(x, weight, dtype="f32").dtype == torch.float32
        assert torch.equal(q, ops.gemm(x.bfloat16(), weight.bfloat16())) and y.dtype == torch.float32
        assert [each.dtype for each in torch.autograd.grad(y.sum(), (x, weight))] == [torch.float32] * 2


def test_each_dropout_seed_reaches_the_kernel_of_a_remembered_shape(ops):
    q = randn(1, 9, 2, 16)
    with karat.torch.checking() as watch:
        results = [ops.attention_fwd(q, q, q, dropout=0.5, seed=seed, offset=3)[0] for seed in (1, 2)]
    assert len(watch.checked) == 2 and not torch.equal(*results)
    assert torch.equal(ops.attention_fwd(q, q, q, dropout=0.5, seed=1, offset=3)[0], results[0])
    with pytest.raises(karat.Error, match="offset"):
        ops.attention_fwd(q, q, q, dropout=0.5, offset=2**40)


def test_a_gated_input_may_have_its_halves_on_an_axis(ops):
    x = randn(3, 5, 2, 4).requires_grad_()
    (y,), (flat,) = (
        ops.activation_fwd(x, kind="swiglu", cols=4),
        ops.activation_fwd(x.flatten(2), kind="swiglu"),
    )
    assert y.shape == (3, 5, 4) and torch.equal(y, flat)
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, flat)))


def test_one_compiled_graph_serves_every_size(ops):
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def mlp(x, gamma, weight):
        return ops.activation_fwd(ops.gemm(ops.rmsnorm_fwd(x, gamma)[0], weight), kind="swiglu")[0] + 1

    compiled = torch.compile(mlp, backend=count, fullgraph=True, dynamic=True)
    for batch, length, width, hidden in [(2, 3, 8, 12), (5, 4, 16, 20)]:
        inputs = [
            randn(*shape).requires_grad_() for shape in [(batch, length, width), (width,), (hidden, width)]
        ]
        results = [function(*inputs) for function in (compiled, mlp)]
        gradients = [torch.autograd.grad(result.sum(), inputs) for result in results]
        torch.testing.assert_close((results[0], gradients[0]), (results[1], gradients[1]), rtol=0, atol=0)
    assert len(graphs) == 1


def test_a_size_that_is_rounded_to_blocks_is_compiled_anew(ops):
    compiled = torch.compile(lambda x: ops.block_quantize(x)[1].shape[1], backend="eager", dynamic=True)
    assert [compiled(randn(2, n)) for n in (100, 300)] == [1, 3]


@needs_gpu
def test_a_cuda_graph_replays_with_new_data(ops):
    dy, x, rsigma, gamma = randn(512, 256), randn(512, 256), randn(512).abs(), randn(256)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = ops.rmsnorm_bwd(dy, x, rsigma, gamma)
    dy.normal_()
    graph.replay()
    torch.testing.assert_close(captured, ops.rmsnorm_bwd(dy, x, rsigma, gamma), rtol=0, atol=0)


def test_bad_calls_name_their_cause(ops):
    x = randn(4, 8).requires_grad_()
    with pytest.raises(karat.Error, match=r"gamma must have the shape \[8\], got \[7\]"):
        ops.rmsnorm_fwd(x, randn(7))
    with pytest.raises(karat.Error, match="b must be f32, got f16"):
        ops.gemm(x, x.half())
    with pytest.raises(karat.Error, match="b must be on the device of a"):
        ops.add(x, x.to("meta" if DEVICE == "cpu" else "cpu"))
    with pytest.raises(karat.Error, match="kind must be one word"):
        ops.activation_fwd(x, kind="relu rows=4")
    with pytest.raises(karat.Error, match="transpose has no gradient"):
        ops.transpose(x).sum().backward()
    with pytest.raises(karat.Error, match="FP8 form has no gradient"):
        ops.activation_fwd(x, randn(1).abs(), out_dtype="e4m3")[0].float().sum().backward()
    with pytest.raises(karat.Error, match="no gradient with mask=tensor empty_row=uniform"):
        ops.softmax_fwd(x, x.detach()[None, None] > 0, empty_row="uniform").sum().backward()


def test_checking_judges_each_call_on_its_own_tensors(ops):
    x, gamma = randn(2, 3, 16).requires_grad_(), randn(16)
    with karat.torch.checking() as watch:
        ops.rmsnorm_fwd(x[..., ::2], gamma[::2])[0].sum().backward()
    assert [each.case.split()[0] for each in watch.checked] == ["rmsnorm_fwd", "rmsnorm_bwd"]

    class Spoiling(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result * 1.001 if function.namespace == "karat" else result

    with pytest.raises(AssertionError, match="wrong_value"), Spoiling(), karat.torch.checking():
        ops.add(gamma, gamma)


def test_the_transformer_block_learns_as_pytorchs_does(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["train.py"])
    assert runpy.run_path(str(ROOT / "examples/transformer_block/train.py"))["main"]() == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    losses = [float(words[3]) for words in lines if words[0] == "step"]
    assert losses[-1] < 0.75 * losses[0]
    checked = {words[2] for words in lines if words[0] == "PASS"}
    pairs = {f"{op}_{way}" for op in ("rmsnorm", "attention", "activation") for way in ("fwd", "bwd")}
    assert checked == {"gemm", *pairs}
