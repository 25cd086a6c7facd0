import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch import Tensor

import karat
from karat.torch_backend.block_scale import decode_e2m1, unswizzled
from karat.torch_backend.epilogue import finish, is_plain
from karat.torch_backend.mapping import EVERY_OPTION, Mapping, declare, eager, eager_with

# The axes of a, b and d, by the letters of the dims.
EXPRESSIONS = {
    "bmk_bnk_mn": ("gmk", "gnk", "mn"),
    "bhr_hdr_bhd": ("mgk", "gnk", "mgn"),
    "bhd_hdr_bhr": ("mgk", "gkn", "mgn"),
    "bhd_bhr_hdr": ("kgm", "kgn", "gmn"),
}

Case = dict[str, Any]


def set_precision(dtype: str) -> None:
    """Partial sums stay in f32, and only tf32 operands go through TF32."""
    settings = torch.backends.cuda.matmul
    settings.fp32_precision = "tf32" if dtype == "tf32" else "ieee"
    settings.allow_bf16_reduced_precision_reduction = False
    settings.allow_fp16_reduced_precision_reduction = False


def multiply(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """d = c + a @ b, for matrices or batches of them."""
    if d.is_cuda and max(*a.stride(), *b.stride(), *d.stride()) >= 2**31:
        raise karat.Unsupported("PyTorch gives cuBLAS 32-bit pitches")
    mm, addmm = (torch.mm, torch.addmm) if d.dim() == 2 else (torch.bmm, torch.baddbmm)
    if d.dtype != a.dtype:
        is_native = a.is_cuda and a.dtype != torch.float32 and a.numel() > 0 and b.numel() > 0
        product = mm(a, b, out_dtype=torch.float32) if is_native else mm(a.float(), b.float())
        d.copy_(product if c is None else product + c)
    elif c is None:
        mm(a, b, out=d)
    else:
        addmm(c, a, b, out=d)


def second_rounding(dtype: str, out_dtype: str, accumulate: bool) -> str:
    """Some of cuBLAS's kernels round the product to 16 bits, and then add it to what is in d."""
    is_narrow = accumulate and dtype == out_dtype and dtype in ("f16", "bf16")
    return "narrow_intermediates" if is_narrow and torch.cuda.is_available() else ""


def eager_product(mapping: Mapping) -> Mapping:
    declare(mapping, "eager", mapping, EVERY_OPTION, second_rounding)
    return mapping


def codes_of(name: str, case: Case, last_extent: int) -> Tensor:
    codes: Tensor = case[name]
    if case[f"{name}_dtype"] != "e2m1":
        return codes.float()
    rows = codes.view(torch.uint8).unsqueeze(0).flatten(0, -2)
    return decode_e2m1(rows, last_extent).reshape(*codes.shape[:-1], last_extent)


def apply_scales(codes: Tensor, scales: Tensor, name: str, axes: str, case: Case) -> Tensor:
    scales = scales.float()
    if case.get("scale_layout") == "swizzled":
        scales = unswizzled(scales).T if axes[0] == "k" else unswizzled(scales)
    for axis, letter in enumerate(axes):
        block = case.get(f"{name}_block_{letter}", 1) or max(codes.shape[axis], 1)
        scales = scales.index_select(axis, torch.arange(codes.shape[axis], device=codes.device) // block)
    return codes * scales


def operand(name: str, axes: str, wanted: str, case: Case) -> Tensor:
    """a or b, stored with `axes`, as floats with the axes `wanted`."""
    set_precision(case.get("dtype", "f32"))
    values: Tensor = case[name]
    if "dtype" not in case:
        values = apply_scales(codes_of(name, case, case[axes[-1]]), case[f"{name}_scale"], name, axes, case)
    return values.permute([axes.index(letter) for letter in wanted])


def dense_axes(case: Case) -> tuple[str, str]:
    return "km" if case["layout"][0] == "t" else "mk", "nk" if case["layout"][1] == "t" else "kn"


def dense_operands(case: Case) -> tuple[Tensor, Tensor]:
    a_axes, b_axes = dense_axes(case)
    if case.get("a_dtype") != "i8":
        return operand("a", a_axes, "mk", case), operand("b", b_axes, "kn", case)
    # Only f64 keeps the sums exact.
    a, b = case["a"].double(), case["b"].double()
    if "a_zero" in case:
        a = a - case["a_zero"].unsqueeze(a_axes.index("k"))
    a = apply_scales(a, case["a_scale"], "a", a_axes, case)
    b = apply_scales(b, case["b_scale"], "b", b_axes, case)
    return a if a_axes == "mk" else a.T, b if b_axes == "kn" else b.T


def sums_of(case: Case) -> Tensor:
    a, b = dense_operands(case)
    sums = a.new_empty(case["m"], case["n"], dtype=torch.promote_types(a.dtype, torch.float32))
    multiply(a, b, sums)
    return sums.float()


def multiply_dense(d: Tensor, case: Case) -> None:
    if is_plain(case) and case.get("a_dtype") != "i8":
        multiply(*dense_operands(case), d, case.get("c"))
    else:
        finish(sums_of(case), case.get("bias"), d, case)


@eager_product
def gemm(d: Tensor, aux: Tensor | None = None, **case: Any) -> None:
    multiply_dense(d, case | {"aux": aux})


@karat.kernel(
    "scaled_gemm",
    where="a_dtype=i8 b_dtype=i8 layout=nt a_block_m=1 a_block_k=0 b_block_n=1 b_block_k=0 accumulate=false "
    "head_left=0 head_right=0 m>16 n%8=0 k%8=0 k<=65536 a_scale.align=4 b_scale.align=4",
    arrays="torch",
    vary_all=True,
)
def int_mm(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, d: Tensor
) -> Generator[Callable[[], Tensor], Tensor, None]:
    """A benchmark times the product alone."""
    sums = yield lambda: torch._int_mm(a, b.T)
    d.copy_(sums * a_scale * b_scale.T)


@eager_with(where=EVERY_OPTION)
def scaled_gemm(
    d: Tensor, head_left: int, head_mid: int, head_right: int, aux: Tensor | None = None, **case: Any
) -> None:
    if head_mid == 0:
        return multiply_dense(d, case | {"aux": aux})
    count = case["n"] // (head_left + head_right)
    heads = (case["alpha"] * sums_of(case)).unflatten(1, (count, head_left + head_right))
    gapped = d.unflatten(1, (count, head_left + head_mid + head_right))
    gapped[..., :head_left] = heads[..., :head_left]
    gapped[..., head_left + head_mid :] = heads[..., head_left:]
    return None


def contract(d: Tensor, case: Case) -> None:
    a_axes, b_axes, d_axes = EXPRESSIONS[case["expr"]]
    c = case.get("c")
    if d_axes == "mn":
        a, b = operand("a", a_axes, "mgk", case).flatten(1), operand("b", b_axes, "gkn", case).flatten(0, 1)
        multiply(a, b, d, c)
        return
    order = [d_axes.index(letter) for letter in "gmn"]
    a, b = operand("a", a_axes, "gmk", case), operand("b", b_axes, "gkn", case)
    multiply(a, b, d.permute(order), None if c is None else c.permute(order))


@eager_product
def einsum(d: Tensor, **case: Any) -> None:
    contract(d, case)


@eager
def scaled_einsum(d: Tensor, **case: Any) -> None:
    contract(d, case)


def ends_of_groups(case: Case) -> Tensor:
    """For m_psum and ragged. A group takes the padding before it, whose results are unspecified."""
    ends: Tensor = case["group_ends"] if case["grouping"] == "m_psum" else case["group_sizes"].cumsum(0)
    return ends.int().contiguous()


def groups_along_k(name: str, row_axis: str, case: Case) -> Iterator[Tensor]:
    """Each group of a or b as [terms, rows]."""
    rows, is_flat = case[row_axis], case["layout"] == "nt"
    values = case[name] if "dtype" in case else codes_of(name, case, rows * case["k"] if is_flat else rows)
    start = first_block = 0
    for size in case["group_sizes"].tolist():
        end = start + size
        group = values[rows * start : rows * end].view(rows, size).T if is_flat else values[start:end]
        if "dtype" not in case:
            scales = case[f"{name}_scale"].T if is_flat else case[f"{name}_scale"]
            group = apply_scales(group, scales[first_block:], name, f"k{row_axis}", case)
            first_block += -(-size // (case[f"{name}_block_k"] or max(size, 1)))
        start = end
        yield group


def multiply_groups(d: Tensor, case: Case) -> None:
    if case["grouping"] == "k_contiguous":
        set_precision(case.get("dtype", "f32"))
        pairs = zip(groups_along_k("a", "m", case), groups_along_k("b", "n", case), strict=True)
        for e, (a, b) in enumerate(pairs):
            multiply(a.T, b, d[e], case["c"][e] if case["accumulate"] else None)
        return
    b = operand("b", "gnk" if case["layout"] == "nt" else "gkn", "gkn", case)
    if case["grouping"] == "m_masked":
        multiply(operand("a", "gmk", "gmk", case), b, d)
        return
    a = operand("a", "mk", "mk", case)
    if case["grouping"] != "m_contiguous":
        for e, (start, end) in enumerate(itertools.pairwise([0, *ends_of_groups(case).tolist()])):
            multiply(a[start:end], b[e], d[start:end])
        return
    for e in range(len(b)):
        rows = (case["group_ids"] == e).nonzero()[:, 0]
        results = d.new_empty(len(rows), d.shape[1])
        multiply(a[rows], b[e], results)
        d[rows] = results


@karat.kernel(
    "grouped_gemm",
    name="grouped_mm",
    where="grouping=m_psum,ragged dtype=bf16 out_dtype=bf16 n%8=0 k%8=0 g<1024",
    arrays="torch",
    vary_all=True,
)
def grouped_mm(a: Tensor, b: Tensor, layout: str, **case: Any) -> Tensor:
    torch.backends.mkldnn.enabled = False
    set_precision("bf16")
    return torch._grouped_mm(a, b.mT if layout == "nt" else b, ends_of_groups(case))


def bias_of_rows(case: Case) -> Tensor | None:
    bias: Tensor | None = case.get("bias")
    if bias is None or case["grouping"] in ("m_masked", "k_contiguous"):
        return None if bias is None else bias[:, None]
    if case["grouping"] == "m_contiguous":
        return bias[case["group_ids"].long()]
    rows = torch.arange(case["m"], device=bias.device, dtype=torch.int32)
    return bias[torch.searchsorted(ends_of_groups(case), rows, right=True).clamp(max=len(bias) - 1)]


def finish_groups(d: Tensor, case: Case) -> None:
    if is_plain(case):
        multiply_groups(d, case)
        return
    sums = d.new_zeros(*d.shape[:-1], case["n"], dtype=torch.float32)
    multiply_groups(sums, case | {"accumulate": False})
    finish(sums, bias_of_rows(case), d, case)


@eager_product
def grouped_gemm(d: Tensor, aux: Tensor | None = None, **case: Any) -> None:
    finish_groups(d, case | {"aux": aux})


@eager_with(where=EVERY_OPTION)
def scaled_grouped_gemm(d: Tensor, aux: Tensor | None = None, **case: Any) -> None:
    finish_groups(d, case | {"aux": aux})


@eager
def hc_prenorm_gemm(a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, k: int, **_: object) -> None:
    set_precision("tf32")
    start = 0
    for split, runs in enumerate(torch.arange(-(-k // 64)).tensor_split(len(d))):
        terms = slice(start, start := start + 64 * len(runs))
        widened = a[:, terms].float()
        multiply(widened, b[:, terms].T, d[split])
        sqr_sum[split] = widened.square().sum(1)
