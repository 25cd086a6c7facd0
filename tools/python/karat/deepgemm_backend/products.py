from typing import Any

import deep_gemm
from torch import Tensor

import karat
from karat.deepgemm_backend.declare import kernel

Case = dict[str, Any]

BLOCK = 128
MATRICES = "strides=padded alias=true"
BF16 = "dtype=bf16 n%8=0 k%8=0"
# Scales of 1 x 128 elements are copied into DeepGEMM's layout, so theirs is free.
FP8 = (
    "a_dtype=e4m3 b_dtype=e4m3 scale_dtype=f32 a_block_m=1 a_block_k=128 b_block_k=128 n%8=0 k%16=0 "
    "a_scale.strides=any a_scale.align=4 b_scale.align=4"
)
WEIGHT_BLOCKS = f"{FP8} b_block_n=128 b_scale.strides=dense out_dtype=bf16 accumulate=false"
WEIGHT_GRADIENT = f"{FP8} b_block_n=1 out_dtype=f32 accumulate=true"
BY_ROWS = "grouping=m_contiguous,m_psum attr.align=128 m%128=0 group_ids.align=4 group_ends.align=4"
SUMMED = "dtype=bf16 expr=bmk_bnk_mn m%64=0 n%64=0 k%64=0"
BY_MASK = "grouping=m_masked layout=nt group_sizes.align=4"
BY_TERMS = "grouping=k_contiguous m%8=0 k%128=0 out_dtype=f32 accumulate=true alias=true group_sizes.align=4"


def rows_fastest(scales: Tensor) -> Tensor:
    """[..., rows, blocks], with a pitch of whole 16 bytes. DeepGEMM would compile a transpose for each k."""
    *groups, rows, blocks = scales.shape
    if rows % 4 == 0 and scales.mT.is_contiguous() and scales.data_ptr() % 16 == 0:
        return scales
    laid_out = scales.new_zeros(*groups, blocks, -(-rows // 4) * 4).mT[..., :rows, :]
    return laid_out.copy_(scales)


def with_scales(name: str, case: Case) -> tuple[Tensor, Tensor]:
    scales = case[f"{name}_scale"]
    return case[name], scales if name == "b" and case["b_block_n"] == BLOCK else rows_fastest(scales)


def second_rounding(accumulate: bool, out_dtype: str) -> str:
    """The product is rounded to bf16 before TMA adds it to d."""
    return "narrow_intermediates" if accumulate and out_dtype == "bf16" else ""


@kernel("gemm", "bf16", f"{BF16} {MATRICES} out_dtype=bf16,f32 layout=nt,nn", second_rounding)
@kernel(
    "gemm", "bf16_a_transposed", f"{BF16} {MATRICES} out_dtype=bf16,f32 layout=tn,tt m%8=0", second_rounding
)
def gemm(a: Tensor, b: Tensor, d: Tensor, layout: str, c: Tensor | None = None, **_: object) -> None:
    getattr(deep_gemm, f"bf16_gemm_{layout}")(a, b, d, c)


@kernel("scaled_gemm", "1d2d", f"{WEIGHT_BLOCKS} {MATRICES} layout=nt head_mid=0")
@kernel("scaled_gemm", "1d1d", f"{WEIGHT_GRADIENT} {MATRICES} layout=nt")
def scaled_gemm(d: Tensor, **case: Any) -> None:
    recipe = 1, case["b_block_n"], BLOCK
    deep_gemm.fp8_gemm_nt(with_scales("a", case), with_scales("b", case), d, case.get("c"), recipe)


def rows_of_groups(case: Case) -> Case:
    is_psum = case["grouping"] == "m_psum"
    return {"grouped_layout": case["group_ends" if is_psum else "group_ids"], "use_psum_layout": is_psum}


def masks(case: Case) -> Case:
    return {"masked_m": case["group_sizes"], "expected_m": case["m"]}


def terms_of_groups(case: Case) -> list[int]:
    sizes: list[int] = case["group_sizes"].tolist()
    if any(size % BLOCK != 0 for size in sizes):
        raise karat.Unsupported(f"DeepGEMM takes groups of a multiple of {BLOCK} terms")
    return sizes


@kernel("grouped_gemm", "contiguous", f"{BF16} {BY_ROWS} out_dtype=bf16 k%64=0")
def contiguous(a: Tensor, b: Tensor, d: Tensor, layout: str, **case: Any) -> None:
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b if layout == "nt" else b.mT, d, **rows_of_groups(case))


@kernel("grouped_gemm", "masked", f"{BF16} {BY_MASK} out_dtype=bf16 k%64=0")
def masked(a: Tensor, b: Tensor, d: Tensor, **case: Any) -> None:
    deep_gemm.m_grouped_bf16_gemm_nt_masked(a, b, d, **masks(case))


@kernel("grouped_gemm", "k_grouped", f"{BF16} {BY_TERMS} layout=tn")
def k_grouped(a: Tensor, b: Tensor, c: Tensor, d: Tensor, **case: Any) -> None:
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(a, b, d, terms_of_groups(case), case["group_sizes"], c)


@kernel("scaled_grouped_gemm", "contiguous", f"{WEIGHT_BLOCKS} {BY_ROWS} layout=nt")
def scaled_contiguous(d: Tensor, **case: Any) -> None:
    a, b = with_scales("a", case), with_scales("b", case)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, **rows_of_groups(case))


@kernel("scaled_grouped_gemm", "masked", f"{WEIGHT_BLOCKS} {BY_MASK}")
def scaled_masked(d: Tensor, **case: Any) -> None:
    deep_gemm.m_grouped_fp8_gemm_nt_masked(with_scales("a", case), with_scales("b", case), d, **masks(case))


@kernel("scaled_grouped_gemm", "k_grouped", f"{WEIGHT_GRADIENT} {BY_TERMS} layout=nt")
def scaled_k_grouped(c: Tensor, d: Tensor, k: int, **case: Any) -> None:
    sizes = terms_of_groups(case)
    a, b = ((case[name], rows_fastest(case[f"{name}_scale"][:, : k // BLOCK])) for name in "ab")
    deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a, b, d, sizes, case["group_sizes"], c)


def subscripts(expr: str) -> str:
    return "{},{}->{}".format(*expr.split("_"))


@kernel("einsum", "by_head", f"{BF16} expr=bhr_hdr_bhd,bhd_hdr_bhr out_dtype=bf16 accumulate=false")
@kernel("einsum", "summed", f"{SUMMED} out_dtype=bf16 accumulate=false", "flush_subnormals")  # atomics flush
def einsum(a: Tensor, b: Tensor, d: Tensor, expr: str, **_: object) -> None:
    deep_gemm.einsum(subscripts(expr), a, b, d)


@kernel("scaled_einsum", "by_head", f"{WEIGHT_BLOCKS} expr=bhr_hdr_bhd")
def scaled_einsum(a: Tensor, a_scale: Tensor, d: Tensor, expr: str, **case: Any) -> None:
    by_head = rows_fastest(a_scale.transpose(0, 1)).transpose(0, 1)
    deep_gemm.fp8_einsum(subscripts(expr), (a, by_head), with_scales("b", case), d)


@kernel("hc_prenorm_gemm", "tf32", "n<=32 n%8=0 k%64=0 sqr_sum.align=4")
def hc_prenorm_gemm(a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int, **_: object) -> None:
    deep_gemm.tf32_hc_prenorm_gemm(a, b, d, sqr_sum, num_splits)
