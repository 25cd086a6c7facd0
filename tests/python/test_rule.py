"""The rule for PyTorch references: verdicts both ways, and styles that pin the private APIs in use."""

import copy
import functools
import math
import sys

import numpy as np
import pytest
from conftest import ROOT
from package import karat

torch = pytest.importorskip("torch")
sys.path.insert(0, str(ROOT / "tests/python/sweeps"))
import problems  # noqa: E402
import variants  # noqa: E402
from calls import rule_for, run, with_gradients  # noqa: E402

F = torch.nn.functional
BF16, NARROW = torch.bfloat16, ("narrow_intermediates",)


@pytest.fixture(autouse=True)
def seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


def needs(kernel, reference, *inputs):
    return rule_for(reference, *inputs).needs(run(kernel, *inputs))


@pytest.mark.parametrize(("values", "dtype"), [("constant", torch.float32), ("normal", BF16)])
@pytest.mark.parametrize("name", problems.PROBLEMS)
def test_honest_kernels_pass(name, values, dtype):
    problem = problems.PROBLEMS[name]
    inputs = problem.inputs(values, dtype, "cpu")
    for _, what, passes, judgement in variants.judge_honest(
        rule_for(problem.reference, *inputs), problem, inputs
    ):
        assert passes, (what, judgement.wrong, judgement.worst, judgement.scale)
        assert values == "constant" or judgement.weak < 0.1, what


@pytest.mark.parametrize(
    ("name", "fault"), [(name, fault) for name, each in problems.PROBLEMS.items() for fault in each.faults]
)
def test_faults_fail_under_every_allowance(name, fault):
    problem = problems.PROBLEMS[name]
    values = {"epsilon / 10": "small", "one-pass variance": "offset"}.get(fault, "normal")
    inputs = problem.inputs(values, torch.float32, "cpu")
    rule = rule_for(problem.reference, *inputs)
    assert not rule.judge(run(problem.faults[fault], *inputs), rule.relevant).ok


def test_one_element_and_a_small_scale_error_fail():
    x, w = torch.randn(16, 64), torch.randn(64)
    rule, y = rule_for(problems.rms_norm, x, w), problems.rms_norm(x, w)
    assert not rule.judge({"y0": y * 1.0001}).ok
    y[3, 5] *= 1.0001
    assert rule.judge({"y0": y}).wrong == 1


def test_a_scale_error_inside_every_limit_is_found():
    x, w = torch.rand(64, 64).to(BF16), torch.rand(64).to(BF16)
    judgement = rule_for(problems.rms_norm, x, w).judge(
        {"y0": (problems.rms_norm(x.float(), w.float()) * 1.01).to(BF16)}, NARROW
    )
    assert not judgement.ok and judgement.scale["y0"] == pytest.approx(0.01, rel=0.05)


def test_each_kernel_is_told_the_allowance_that_it_needs():
    a, b = torch.randn(2, 32, 256)
    low, high = a.to(BF16), b.to(BF16)
    swiglu, cut = lambda a, b: F.silu(a) * b, functools.partial(problems.cut, bits=10)
    assert needs(problems.in_f32(swiglu), swiglu, low, high) == ()
    assert needs(swiglu, swiglu, low, high) == NARROW
    assert needs(lambda a, b: cut(a) @ cut(b), torch.mm, a, b.T) == ("tf32",)
    assert needs(lambda x: 2 * (2 * x).sigmoid() - 1, torch.tanh, a) == ("fast_math",)
    assert needs(problems.split_product, torch.mm, low, high.T) == ("narrow_partial_sums",)
    assert needs(lambda a, b: swiglu(a.to(BF16), b).float(), swiglu, a, b) is None


def test_a_cast_that_the_reference_spells_out_may_be_made_or_skipped():
    x, w = torch.randn(16, 64).to(BF16), torch.randn(64).to(BF16)
    assert needs(problems.rms_norm, problems.rms_norm, x, w) == ()
    assert needs(problems.in_f32(problems.rms_norm), problems.rms_norm, x, w) == ()
    assert needs(problems.rms_norm, problems.in_f32(problems.rms_norm), x, w) == NARROW


def test_the_last_cast_widens_no_limit():
    x = torch.randn(256).to(BF16)
    rule = rule_for(lambda x: x.float().exp().to(x.dtype), x)
    assert rule.dtypes == {"y0": "bfloat16"}
    assert (rule.limits(runs=4)["y0"] < 1e-5 * rule.values["y0"]).all()
    assert not rule.judge({"y0": problems.cut(x.float().exp(), 7).to(BF16)}).ok


def test_angles_in_bf16_fail_in_bf16_too():
    x, positions = problems.PROBLEMS["rope"].inputs("normal", BF16, "cpu")
    assert needs(lambda x, at: problems.rope(x, at, BF16), problems.rope, x, positions) is None


def test_f16_overflows_only_where_the_reference_does():
    x, w = torch.tensor([[1.0, 2], [300, 400]]).half(), torch.ones(2).half()

    def squares_in_f16(x, w):
        return x * (x * x).mean(1, True).rsqrt() * w

    judgement = rule_for(squares_in_f16, x, w).judge(run(squares_in_f16, x, w), NARROW)
    assert judgement.ok and judgement.weak_elements["y0"].tolist() == [[False, False], [True, True]]
    assert needs(squares_in_f16, problems.rms_norm, x, w) is None
    assert needs(torch.square, torch.square, x) == ()


@pytest.mark.parametrize("values", ["outliers", "constant"])
def test_a_backward_pass_may_recompute_scores_from_scaled_keys(values):
    q, k, v, upstream = torch.randn(4, 1, 128, 32).half()
    q[0, 5, 3] = k[0, 2, 3] = 24
    if values == "constant":
        q[:], k[:] = 4, 2.9

    def value_gradient(q, k, v, upstream):
        return torch.autograd.grad(F.scaled_dot_product_attention(q, k, v.requires_grad_()), v, upstream)

    def reference(q, *rest):
        return value_gradient(q.requires_grad_(), *rest)

    def kernel(q, k, v, upstream):
        logsumexp = (q.float() @ k.float().mT / 32**0.5).logsumexp(-1, keepdim=True)
        return (q.float() @ (k / 32**0.5).float().mT - logsumexp).exp().half().mT @ upstream

    inputs = q, k, v, upstream
    assert rule_for(reference, *inputs).judge(run(kernel, *inputs), NARROW).ok


def test_recomputed_weights_do_not_cancel_what_the_keys_share():
    """With exact weights, a channel that is the same in all keys adds nothing to the queries' gradient."""
    q, k, v, upstream = torch.zeros(4, 2, 32).half()
    q[:, :2] = 30
    k[:, :3] = torch.tensor([[20, 0, 8], [17, 3, 8]])
    v[:, 0], upstream[:, 0] = torch.tensor([1, -1]), 1

    def reference(q, k, v, upstream):
        return torch.autograd.grad(F.scaled_dot_product_attention(q.requires_grad_(), k, v), q, upstream)

    def kernel(q, k, v, upstream):
        scaled_keys, scores = (k * 32**-0.5).float(), q.float() @ k.float().T * 32**-0.5
        slopes = upstream.float() @ v.float().T
        total = (scores.softmax(-1) * slopes).sum(-1, keepdim=True)
        weights = (q.float() @ scaled_keys.T - scores.logsumexp(-1, keepdim=True)).exp()
        return (weights * (slopes - total) @ k.float() * 32**-0.5).half()

    inputs = q, k, v, upstream
    assert rule_for(reference, *inputs).judge(run(kernel, *inputs), NARROW).ok


def test_terms_may_overflow_before_they_cancel():
    x, w = torch.full((2,), 3e38), torch.tensor([[0.5, -1.25], [1e-3, -2e-3]])
    judgement = rule_for(torch.mv, w, x).judge({"y0": torch.tensor([-math.inf, -3e35])})
    assert judgement.ok and judgement.unjudged == 0.5


def test_nan_to_num_gives_the_ends_of_the_declared_dtype():
    x = torch.tensor([math.inf, -math.inf, math.nan]).half()
    assert rule_for(torch.nan_to_num, x).values["y0"].tolist() == [65504, -65504, 0]


def test_a_truncated_result_is_no_rounding():
    a, b = torch.randn(2, 1024).to(BF16)
    assert needs(lambda a, b: problems.cut(a.float() * b, 7).to(BF16), torch.mul, a, b) is None


def test_steps_in_numpy_get_an_estimate():
    x = torch.randn(256)
    rule = rule_for(lambda x: torch.from_numpy(np.tanh(x.numpy())), x)
    assert rule.opaque == ["NumPy"] and rule.judge({"y0": x.tanh()}).ok
    assert not rule.judge({"y0": x.tanh() * 1.001}).ok


def test_what_cannot_be_judged_is_counted():
    x = torch.tensor([[1, 2, 3], [math.nan, 1, 2], [1e9, 1e9, 1e9], [-math.inf, 0, 0]])
    judgement = rule_for(lambda x: x.softmax(1), x).judge({"y0": x.softmax(1)})
    assert judgement.ok and judgement.weak == 0.5 and judgement.unjudged >= 0.25


def test_a_mask_of_floats_stays_exact():
    x, mask = torch.randn(8, 16), (torch.rand(8, 16) < 0.7).float()

    def masked(x, mask):
        return (x + (1 - mask) * -1e30).softmax(1)

    judgement = rule_for(masked, x, mask).judge(run(masked, x, mask))
    assert judgement.ok and judgement.weak == 0


def test_ties_fall_either_way_unless_the_sort_is_stable():
    x = torch.zeros(4, 8)
    assert rule_for(lambda x: x.topk(2)[1], x).judge({"y0": torch.tensor([[5, 2]] * 4)}).ok
    stable = rule_for(lambda x: x.softmax(1).argsort(dim=1, stable=True)[:, :2], x)
    assert stable.judge({"y0": torch.tensor([[0, 1]] * 4)}).ok
    assert not stable.judge({"y0": torch.tensor([[0, 0]] * 4)}).ok


def test_f64_is_held_to_f64():
    x = torch.randn(8, 64, dtype=torch.float64)
    assert needs(problems.online_softmax, lambda x: x.softmax(1), x) == ()
    assert needs(lambda x: x.float().softmax(1).double(), lambda x: x.softmax(1), x) is None


def in_place(x):
    y = torch.empty_like(x)
    for row in range(len(x)):
        y[row] = x[row] * x[row].max().item()
    torch.exp(y.t_(), out=y)
    x += y.t()
    return x, torch.mul(x, 2, out=torch.empty(0))


def with_lists(x):
    rows = [x[row, : count + 1].sum() for row, count in enumerate((x > 0).sum(1).tolist())]
    return torch.stack(rows) + torch.tensor(x[:, 0].tolist())


def with_complex_numbers(x):
    turns = torch.polar(torch.ones(4), torch.arange(4) * 0.3)
    return torch.view_as_real(torch.view_as_complex(x.reshape(-1, 4, 2)) * turns.conj())


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return gradient * 3 * context.saved_tensors[0] ** 2


STYLES = {
    "in place": in_place,
    "lists": with_lists,
    "complex": with_complex_numbers,
    "bits": lambda x: ((x.abs().view(torch.int32) >> 23) << 23).view(torch.float32) * x,
    "inference mode": torch.inference_mode()(lambda x: x[1:].t().softmax(1).mul_(2)),
    "autocast": torch.autocast("cpu")(lambda x: (x @ x.T).float()),
    "custom gradient": with_gradients(Cube.apply),
    "vmap and grad": torch.func.vmap(torch.func.grad(lambda row: row.logsumexp(0))),
    "index_add": lambda x: torch.zeros(2, 8).index_add_(0, torch.arange(len(x)) % 2, x),
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x) ** 2),
    "a seed of its own": lambda x: x * torch.rand(8, generator=torch.Generator().manual_seed(1)),
    "copies and prints": lambda x: copy.deepcopy(x).exp() * bool(f"{x} {x.sum():.1f}"),
}


@pytest.mark.parametrize("style", STYLES)
def test_a_reference_may_be_written_in_any_style(style):
    x = torch.randn(6, 8)
    rule, results = rule_for(STYLES[style], x), run(STYLES[style], x)
    assert rule.judge(results).ok and not rule.opaque
    assert not rule.judge({name: y * 1.1 for name, y in results.items()}).ok


def test_a_compiled_reference_runs_eagerly():
    graphs = []
    compiled = torch.compile(F.silu, backend=lambda graph, _: graphs.append(graph) or graph)
    assert needs(F.silu, compiled, torch.randn(8)) == () and not graphs


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.BatchNorm1d(6),
        lambda: torch.nn.GroupNorm(2, 6),
        lambda: torch.nn.ConvTranspose1d(6, 4, 3, stride=2, groups=2),
        lambda: torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(),
        lambda: torch.nn.GRU(8, 4),
    ],
)
def test_a_module_is_judged_and_left_as_it_was(make, dtype):
    module, x = make().to(dtype), torch.randn(2, 6, 8).to(dtype)
    state, both = copy.deepcopy(module.state_dict()), with_gradients(module)
    rule = rule_for(both, x)
    rule.limits(runs=4)
    assert all(torch.equal(each, state[name]) for name, each in module.state_dict().items())
    assert rule.judge(run(both, x), ["narrow_intermediates", "narrow_partial_sums"]).ok and not rule.opaque


def test_a_table_that_the_reference_caches_stays_usable():
    table = functools.cache(lambda: torch.arange(8.0).cos())
    x = torch.randn(8)
    rule = rule_for(lambda x: x * table(), x)
    assert rule.judge({"y0": x * table()}).ok and type(x * table()) is torch.Tensor


def test_an_op_without_a_model_is_named():
    a = torch.randn(6, 6) + 4 * torch.eye(6)
    rule = rule_for(torch.linalg.inv, a)
    assert rule.opaque == ["linalg_inv_ex"] and rule.judge({"y0": a.inverse()}).ok
    assert not rule.judge({"y0": a.inverse() * 1.01}).ok


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (F.dropout, "draws random numbers in (bernoulli_|native_dropout)"),
        (lambda x: x + torch.randn_like(x), "draws random numbers in randn_like"),
        (lambda x: x * np.random.default_rng().random(), "two results for y0"),
        (lambda x: "done", "must return arrays or numbers, but y0 is 'done'"),
        (lambda x: x.data_ptr(), "must be plain PyTorch"),
    ],
)
def test_a_bad_reference_is_told_why(reference, words):
    with pytest.raises(karat.Error, match=words):
        rule_for(reference, torch.ones(64))


def test_a_reference_that_raises_leaves_pytorch_as_it_was():
    with pytest.raises(IndexError):
        rule_for(lambda x: x[9], torch.ones(2))
    assert torch.backends.cudnn.enabled and torch.backends.mha.get_fastpath_enabled()
    assert type(torch.ones(2) + 1) is torch.Tensor


def test_every_op_in_the_tables_exists():
    from karat._rule import torch_fused, torch_mode, torch_ops

    names = {*torch_mode._MODELS, *torch_fused.FUSED, *torch_ops.FILLS, *torch_ops.VIEWS, *torch_ops.VARIANTS}
    assert not [name for name in names if not hasattr(torch.ops.aten, name)]
