"""The rows of the table: each op with a bounded output, by dtype and by the allowances that matter."""

import dataclasses
import re
from collections.abc import Callable, Iterator

from karat.sharpness import attention, factorizations, products, rowwise, serving
from karat.sharpness.arithmetic import Arithmetic, Tensors

Kernel = Callable[[Tensors, Arithmetic], Tensors]

ALWAYS_F32 = ("lse", "mu", "rsigma", "scale", "loss", "weights", "state_out")
IN_INPUT_DTYPE = ("dbias", "dgamma", "dbeta")

FAST, STEPS, SPLIT, ACCUMULATOR = "fast_math", "narrow_intermediates", "narrow_partial_sums", "fp8_fast_accum"
UNSATURATED = "scale.data=16"
PER_TENSOR = "a_block_m=0 a_block_k=0 b_block_n=0 b_block_k=0"


@dataclasses.dataclass(frozen=True)
class Row:
    """One honest kernel on one case, and the outputs in which an error is planted."""

    op: str
    form: str
    case: str
    math: Arithmetic
    kernel: Kernel
    outputs: tuple[str, ...]

    @property
    def dtypes(self) -> str:
        return ">".join(dict.fromkeys([self.math.dtype, self.math.out_dtype]))

    def label(self, output: str) -> str:
        return " ".join(filter(None, [self.op, self.form, self.dtypes, self.math.allowance, output]))

    def dtype_of(self, output: str) -> str:
        if output in ALWAYS_F32:
            return "f32"
        return self.math.dtype if output in IN_INPUT_DTYPE else self.math.out_dtype


# "IN" or "IN>OUT", each with its allowances; "" is none.
Variants = dict[str, list[str]]


def rows_of(kernel: Kernel, case: str, outputs: str, variants: Variants, form: str = "") -> Iterator[Row]:
    """`case` has places for the dtype of the inputs, that of the result, and the scale of an FP8 result."""
    for dtypes, allowances in variants.items():
        dtype, out_dtype = dtypes.split(">")[0], dtypes.split(">")[-1]
        for allowance in allowances:
            math = Arithmetic(dtype, out_dtype, allowance)
            line = case.format(dtype, out_dtype, UNSATURATED if out_dtype in ("e4m3", "e5m2") else "")
            yield Row(case.split()[0], form, line, math, kernel, tuple(outputs.split()))


def floats(wide: list[str], narrow: list[str]) -> Variants:
    """f32 with the allowances `wide`, and the 16-bit dtypes with `narrow`; each also without any."""
    return {"f32": ["", *wide], "f16": ["", *narrow], "bf16": ["", *narrow]}


def product_rows() -> Iterator[Row]:
    plain = floats(["tf32"], [SPLIT]) | {"tf32>f32": [""], "bf16>f32": [""]}
    scaled = {"e4m3>bf16": ["", ACCUMULATOR, SPLIT], "e4m3>f32": ["", ACCUMULATOR]}
    scaled |= {"e5m2>bf16": ["", ACCUMULATOR], "e2m1>bf16": ["", ACCUMULATOR]}
    dtypes, codes = "dtype={0} out_dtype={1}", "a_dtype={0} b_dtype={0} out_dtype={1}"
    dense, batched = "m=128 n=128 k=4096", "g=2 m=64 n=128 k=4096"
    groups = f"{batched} grouping=m_masked group_sizes.data=64,64"
    for op, kernel, shape in [
        ("gemm", products.gemm, dense),
        ("grouped_gemm", products.grouped_gemm, groups),
        ("einsum", products.einsum, batched),
    ]:
        yield from rows_of(kernel, f"{op} {shape} {dtypes}", "d", plain)
        yield from rows_of(kernel, f"scaled_{op} {shape} {codes}", "d", scaled)
    addend = f"gemm {dense} {dtypes} accumulate=true"
    yield from rows_of(products.gemm, addend, "d", {"f16": [STEPS], "bf16": [STEPS]}, "accumulate")
    per_tensor = f"scaled_gemm {dense} {codes} {PER_TENSOR}"
    yield from rows_of(products.gemm, per_tensor, "d", {"e4m3>bf16": ["", ACCUMULATOR]}, "per tensor")
    projection = "hc_prenorm_gemm m=128 n=32 k=4096 num_splits=1"
    yield from rows_of(products.hc_prenorm_gemm, projection, "d sqr_sum", {"bf16>f32": ["", STEPS]})


def fused_product_rows() -> Iterator[Row]:
    dense, steps = "m=128 n=128 k=4096", {"f16": ["", STEPS], "bf16": ["", STEPS]}
    biased = (
        f"gemm {dense} dtype={{0}} out_dtype={{1}} alpha=0.015625 bias.present=true kind=gelu with_aux=true"
    )
    yield from rows_of(products.biased_gelu, biased, "d aux", {"f32": [""]} | steps, "gelu")
    gated = f"{dense} alpha=0.015625 kind=swiglu"
    yield from rows_of(products.swiglu, f"gemm {gated} dtype={{0}} out_dtype={{1}}", "d", steps, "swiglu")
    yield from rows_of(
        products.swiglu, f"scaled_gemm {gated} out_dtype={{1}}", "d", {"e4m3>bf16": [""]}, "swiglu"
    )
    codes = f"scaled_gemm {dense} a_dtype={{0}} b_dtype={{0}} out_dtype={{1}}"
    yield from rows_of(products.int8, f"{codes} a_zero.present=true", "d", {"i8>bf16": [""], "i8>f32": [""]})
    yield from rows_of(products.nvfp4, f"{codes} scale_dtype=e4m3", "d", {"e2m1>bf16": [""]}, "NVFP4")
    yield from rows_of(
        products.weight_only_gemm, f"weight_only_gemm {dense} dtype={{0}} out_dtype={{1}}", "d", steps
    )
    experts = "fused_moe t=64 k=2 e=2 n=1024 f=1024 dtype={1} ids.values=balanced"
    yield from rows_of(products.fused_moe, experts, "out", {"f32": [""], "f16": [""], "bf16": [""]})
    in_fp8 = f"{experts} w_dtype={{0}} x_dtype={{0}} w_block_n=0 w_block_k=0 requantize=true"
    yield from rows_of(products.fused_moe, in_fp8, "out", {"e4m3>bf16": [""]}, "requantize")


def attention_rows() -> Iterator[Row]:
    unscaled = floats(["tf32"], [STEPS, SPLIT])
    unscaled["bf16"].append(FAST)
    forward = "attention_fwd sq=128 skv=4096 d=64 dtype={0} out_dtype={1}"
    in_fp8 = {"e4m3>bf16": ["", ACCUMULATOR, STEPS], "e4m3": [""], "e5m2>bf16": [""]}
    yield from rows_of(attention.attention_fwd, forward, "o lse", unscaled | in_fp8)

    backward = "attention_bwd d=64 dtype={0} grad_dtype={1}"
    in_fp8 = {"e4m3>e5m2": ["", ACCUMULATOR], "e4m3>bf16": [""], "e5m2": [""]}
    long_keys, long_queries = f"{backward} sq=128 skv=4096", f"{backward} sq=4096 skv=128"
    yield from rows_of(attention.attention_bwd, long_keys, "dq", unscaled | in_fp8)
    yield from rows_of(attention.attention_bwd, long_queries, "dk dv", unscaled | in_fp8)
    biased = f"{backward} sq=32 skv=4096 bias_type=post_scale values=normal:1"
    yield from rows_of(attention.attention_bwd, biased, "dbias", floats(["tf32"], [STEPS]))
    modified = f"soft_cap={attention.SOFT_CAP} slopes.present=true slopes.data=0.002 sinks.present=true"
    form, few = "cap, ALiBi, sink", {"f32": [""], "bf16": ["", FAST]}
    yield from rows_of(attention.attention_fwd, f"{forward} {modified}", "o lse", few, form)
    yield from rows_of(attention.attention_bwd, f"{long_keys} {modified}", "dq", few, form)
    yield from rows_of(attention.attention_bwd, f"{long_queries} {modified}", "dk dv", few, form)

    paged = "paged_attention batch=1 heads=64 kv_heads=1 head_dim=64 scale=0.125 dtype={0}"
    paged += " pages=256 page_size=16 max_pages=256 lengths.values=full"
    yield from rows_of(attention.paged_attention, paged, "out", unscaled)
    for codes in ("i8", "e4m3", "e5m2"):
        quantized = f"{paged} k_dtype={codes} v_dtype={codes}"
        yield from rows_of(attention.paged_attention, quantized, "out", {"bf16": [""]}, f"{codes} pages")
    full = "pages=256 page_size=16 max_pages=256 lengths.values=full dtype={0} with_lse=true"
    prefill = f"paged_attention varlen=true tq=128 heads=1 kv_heads=1 head_dim=64 scale=0.125 {full}"
    yield from rows_of(attention.paged_prefill, prefill, "out lse", {"f16": [""], "bf16": [""]}, "prefill")
    latent = f"mla_attention h=64 packing=joined scale=0.0625 {full}"
    yield from rows_of(attention.mla_attention, latent, "out lse", floats([], [STEPS]))

    indexer, variants = "heads=32 head_dim=128", {"e4m3>f32": ["", STEPS]}
    dense = f"mqa_logits m=32 n=512 {indexer} k_end.values=full"
    yield from rows_of(attention.mqa_logits, dense, "logits", variants)
    paged = f"paged_mqa_logits batch=32 next_n=1 {indexer} pages=128 page_size=64 max_pages=4"
    yield from rows_of(attention.paged_mqa_logits, f"{paged} lengths.values=full", "logits", variants)


def rowwise_rows() -> Iterator[Row]:
    wide, tall = "rows=32 cols=4096 dtype={0}", "rows=4096 cols=64 dtype={0}"
    functions = floats([FAST], [FAST, STEPS])
    with_fp8 = functions | {"bf16>e4m3": ["", STEPS], "bf16>e5m2": [""]}
    yield from rows_of(rowwise.softmax_fwd, f"softmax_fwd {wide}", "y", functions)
    yield from rows_of(rowwise.softmax_bwd, f"softmax_bwd {wide}", "dx", floats([], [STEPS]))
    for norm, statistics, sums in [
        ("layernorm", "mu rsigma", "dgamma dbeta"),
        ("rmsnorm", "rsigma", "dgamma"),
    ]:
        yield from rows_of(rowwise.norm_fwd, f"{norm}_fwd {wide} out_dtype={{1}} {{2}}", "y", with_fp8)
        yield from rows_of(rowwise.norm_fwd, f"{norm}_fwd {wide}", statistics, floats([FAST], [STEPS]))
        yield from rows_of(rowwise.norm_bwd, f"{norm}_bwd {wide}", "dx", floats([], [STEPS]))
        yield from rows_of(
            rowwise.norm_bwd,
            f"{norm}_bwd rows=4096 cols=256 dtype={{0}} weight_dtype={{0}}",
            sums,
            floats([], [STEPS, SPLIT]),
        )
    for kind, forward, backward in [
        ("gelu", rowwise.gelu_fwd, rowwise.gelu_bwd),
        ("swiglu", rowwise.swiglu_fwd, rowwise.swiglu_bwd),
    ]:
        words = f"{wide} kind={kind} out_dtype={{1}} {{2}}"
        yield from rows_of(forward, f"activation_fwd {words}", "y", with_fp8, kind)
        yield from rows_of(backward, f"activation_bwd {words}", "dx", with_fp8, kind)
    fused = f"cast_transpose {tall} fusion=dact_dbias out_dtype={{1}} {{2}}"
    variants = {"f32>e4m3": ["", FAST], "f16>e5m2": ["", STEPS], "bf16>e4m3": ["", STEPS], "bf16": [""]}
    yield from rows_of(rowwise.cast_transpose, fused, "y dbias", variants)
    blocks = "block_quantize m=32 n=4096 dtype={0} out_dtype={1}"
    yield from rows_of(rowwise.block_quantize, blocks, "q scale", {"bf16>e4m3": [FAST]})
    nvfp4 = "block_dequantize m=32 n=4096 dtype={0} out_dtype={1} block_n=16 scale_dtype=e4m3"
    variants = {"e2m1>f32": [""], "e2m1>bf16": ["", STEPS]}
    yield from rows_of(rowwise.nvfp4_dequantize, f"{nvfp4} global_scale.present=true", "x", variants, "NVFP4")
    steps = " ".join(f"{name}.present=true" for name in ("residual", "gate", "mod_scale", "mod_shift"))
    yield from rows_of(
        rowwise.fused_norm_fwd,
        f"rmsnorm_fwd {wide} {steps}",
        "y",
        {"f32": [""], "bf16": ["", STEPS]},
        "fused",
    )
    clamped = f"activation_fwd {wide} kind=swiglu_clamped"
    yield from rows_of(
        rowwise.clamped_swiglu_fwd, clamped, "y", {"f32": [""], "bf16": ["", STEPS]}, "clamped"
    )
    for kernel, words in [
        (rowwise.norm_fwd, "rmsnorm_fwd"),
        (rowwise.swiglu_fwd, "activation_fwd kind=swiglu"),
    ]:
        quantized = f"{words} {wide} quantize=true"
        yield from rows_of(
            rowwise.in_blocks(kernel), quantized, "q scale", {"bf16>e4m3": ["", STEPS]}, "quantized"
        )
    positions = "sinusoidal_positions len=4096 dim=64 out_dtype={1}"
    yield from rows_of(rowwise.sinusoidal_positions, positions, "y", floats([FAST], []))


def serving_rows() -> Iterator[Row]:
    rotated = "rope t=64 hq=32 d=128 dtype={0}"
    yield from rows_of(serving.rope, rotated, "q_out", floats([], [STEPS]), "table")
    computed = f"{rotated} source=computed positions.data={','.join(str(64 * i) for i in range(64))}"
    yield from rows_of(serving.rope, computed, "q_out", floats([FAST], []), "computed")
    merged = "merge_attention n=4 t=64 h=32 d=128 dtype={0}"
    yield from rows_of(serving.merge_attention, merged, "o", floats([FAST], [STEPS]))
    logits = "n=32 v=4096 dtype={0}"
    yield from rows_of(
        serving.cross_entropy_fwd, f"cross_entropy_fwd {logits}", "loss lse", floats([FAST], [])
    )
    yield from rows_of(
        serving.cross_entropy_bwd, f"cross_entropy_bwd {logits}", "dx", floats([FAST], [STEPS])
    )
    routed = "moe_route t=64 e=256 k=16 renormalize=true dtype={0}"
    yield from rows_of(serving.moe_route, routed, "weights", floats([FAST], []))
    yield from rows_of(
        serving.moe_combine, "moe_combine t=32 k=8 n=4096 dtype={0}", "out", floats([], [STEPS])
    )
    yield from rows_of(serving.filter_probs, "filter_probs b=32 v=4096", "out", {"f32": [""]})
    convolved = "causal_conv1d t=256 c=512 activation=silu dtype={0}"
    yield from rows_of(serving.causal_conv1d, convolved, "y", floats([FAST], [STEPS]))
    recurrence = "linear_recurrence t=4096 dk=64 dv=64 scale=1 dtype={0}"
    yield from rows_of(serving.linear_recurrence, recurrence, "o state_out", floats(["tf32"], [STEPS]))


def factorization_rows() -> Iterator[Row]:
    variants = {dtype: [""] for dtype in ("f32", "f64", "c64", "c128")}
    for form, shape in [("tall", "m=4096 n=32"), ("square", "m=256 n=256")]:
        words = f"{shape} layout=row dtype={{0}}"
        yield from rows_of(factorizations.getrf, f"getrf {words}", "lu", variants, form)
        yield from rows_of(factorizations.geqrf, f"geqrf {words}", "qr tau", variants, form)


def select_rows(pattern: str = "") -> list[Row]:
    """The rows, with those of their outputs in whose label the regular expression is found."""
    rows = [
        *product_rows(),
        *fused_product_rows(),
        *attention_rows(),
        *rowwise_rows(),
        *serving_rows(),
        *factorization_rows(),
    ]
    narrowed = (
        dataclasses.replace(row, outputs=tuple(x for x in row.outputs if re.search(pattern, row.label(x))))
        for row in rows
    )
    return [row for row in narrowed if row.outputs]
