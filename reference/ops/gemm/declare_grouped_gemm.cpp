// The params, tensors and cases of grouped_gemm and scaled_grouped_gemm.
#include <numeric>
#include <span>

#include "reference/ops/gemm/epilogue.h"
#include "reference/ops/gemm/gemm.h"
#include "reference/ops/op_classes.h"

namespace karat {
namespace {

Params params(Form form) {
  const auto layouts = [](const Case& c) { return ValueList{"nt", groups_along_k(c) ? "tn" : "nn"}; };
  const auto default_layout = [](const Case& c) {
    return Value(groups_along_k(c) ? "tn" : c.is("grouping", "ragged") ? "nn" : "nt");
  };
  const auto default_block_n = [](const Case& c) { return Value(groups_along_k(c) ? 1 : 128); };
  const auto out_dtype = [](const Case& c) {
    return groups_along_k(c) ? Value("f32") : default_out_dtype(c);
  };
  const auto guesses = [](const Case& c) { return ValueList{0, 0, 1, 16, 50, 128, c["m"] / c["g"], 4096}; };
  const Params all =
      Params{param::dim("g").at_least(1).by_default(1).trying(
                 {1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 5, 8, 17, 33, 130}),
             param::dim("m"),
             param::dim("n"),
             param::dim("k"),
             param::choice("grouping", {"m_contiguous", "m_psum", "m_masked", "k_contiguous", "ragged"}),
             param::choice("layout", {"nt", "nn", "tn"}).one_of(layouts).by_default(default_layout),
             param::integer("align", 128)
                 .at_least(1)
                 .trying({128, 128, 128, 128, 256, 64, 16, 3, 1})
                 .only_with("grouping", {"m_contiguous", "m_psum"}),
             param::flag("accumulate", false).only_with("grouping", {"k_contiguous"})} +
      operand_params(form, DType::bf16, default_block_n) +
      Params{param::dtype("out_dtype", kFloatDTypes).by_default(out_dtype),
             param::integer("launch.expected_m", 0).trying(guesses)};
  const Params counts = {kBlockCounts[0].declare(), kBlockCounts[1].declare()};
  return (form == Form::plain ? all : all + counts) + epilogue_params();
}

void check_params(const Case& c) {
  check_epilogue(c);
  for (const char* dim : {"g", "m", groups_along_k(c) ? "k" : "m", has_flat_operands(c) ? "n" : "m"})
    c.require(c[dim] <= INT32_MAX, "groups are counted in i32, so {} must be at most {}, got {}", dim,
              INT32_MAX, c[dim]);
  for (const BlockCount& count : kBlockCounts) {
    if (!groups_along_k(c) || !c.params.contains(count.key)) continue;
    c.require(c[count.key] >= count.fewest(c), "{} must be at least {} for k={} and {}={}, got {}", count.key,
              count.fewest(c), c["k"], count.block_key, c[count.block_key], c[count.key]);
  }
}

TensorSpec group_index(const Case& c) {
  const bool has_ids = c.is("grouping", "m_contiguous");
  TensorSpec index = input(group_index_name(c), DType::i32, {c.dim(has_ids ? "m" : "g")});
  index.make = has_ids ? make_group_ids : c.is("grouping", "m_psum") ? make_group_ends : make_group_sizes;
  return index;
}

TensorSpecs tensors(const Case& c) {
  const Contraction product = grouped_gemm_axes(c);
  TensorSpecs specs = product.tensors();
  const std::span<TensorSpec> operands(specs.data(), 2);
  const std::span<TensorSpec> scales(specs.data() + 2, product.is_scaled() ? 2 : 0);
  if (!groups_along_k(c)) {
    poison_spare_rows(operands[0], 1);
    if (!scales.empty()) poison_spare_rows(scales[0], c["a_block_m"]);
  }
  for (size_t s = 0; s < scales.size() && groups_along_k(c); ++s) {
    DimExprs axes = scales[s].axes;
    axes[has_flat_operands(c) ? 1 : 0] = c.dim(kBlockCounts[s].key);
    scales[s].set_axes(std::move(axes));
    poison_spare_blocks(scales[s], kBlockCounts[s], has_flat_operands(c));
  }
  for (size_t s = 0; s < operands.size() && has_flat_operands(c); ++s) {
    operands[s].set_axes({operands[s].axes[0] * operands[s].axes[1]});
    operands[s].dense_only = true;
  }
  specs.insert(specs.begin(), group_index(c));
  add_epilogue_tensors(c, specs);
  return specs;
}

/// Every row counts, unless the case line lists the sizes.
double flops(const Case& c) {
  const double one_group = contraction_flops(c) / static_cast<double>(c["g"]);
  const auto& sizes = c.options_of("group_sizes").data;
  if (sizes && !groups_along_k(c) && c["m"] > 0)
    return one_group / static_cast<double>(c["m"]) * std::accumulate(sizes->begin(), sizes->end(), 0.0);
  return c.is("grouping", "m_masked") ? contraction_flops(c) : one_group;
}

Op declare(std::string name, std::string summary, Form form) {
  Op op = {.name = std::move(name),
           .summary = std::move(summary),
           .params = params(form),
           .check_params = check_params,
           .tensors = tensors,
           .check_inputs = check_groups,
           .reference = grouped_gemm_reference,
           .flops = flops};
  op.value_classes = common_classes_and({kBalanced, kIdleValues});
  op.verify_cases = {
      "g=3 m=640 n=64 k=1024 group_ids.values=balanced values=normal:1",
      "g=1100 m=1300 n=8 k=16 grouping=ragged values=integers:2",
      "g=4 m=136 n=264 k=768 grouping=k_contiguous group_sizes.data=256,128,128,256 values=integers:3",
      "g=4 m=16 n=16 k=128 grouping=k_contiguous group_sizes.data=0,0,128,0 values=normal:4"};
  op.model_cases = {
      {"DeepSeek-V3 expert gate and up projections, 4096 tokens", "g=8 m=4096 n=4096 k=7168"},
      {"DeepSeek-V3 expert down projections while decoding",
       "g=8 m=256 n=7168 k=2048 grouping=m_masked group_sizes.data=50,37,0,64,61,130,1,45 "
       "launch.expected_m=50"},
      {"DeepSeek-V3 expert weight gradients, 4096 tokens",
       "g=4 m=7168 n=2048 k=4096 grouping=k_contiguous accumulate=true d.alias=c"},
      {"Mixtral 8x7B expert down projections, 2048 tokens", "g=4 m=2048 n=4096 k=14336 grouping=ragged"}};
  return op;
}

}  // namespace

Contraction grouped_gemm_axes(const Case& c) {
  if (groups_along_k(c))
    return {c, has_flat_operands(c) ? "mk" : "km", has_flat_operands(c) ? "nk" : "kn", "gmn"};
  const bool is_masked = c.is("grouping", "m_masked");
  return {c, is_masked ? "gmk" : "mk", c.is("layout", "nt") ? "gnk" : "gkn", is_masked ? "gmn" : "mn"};
}

Op declare_grouped_gemm() {
  Op op = declare("grouped_gemm", "Products of groups of rows with their own weights, or of groups of terms",
                  Form::plain);
  op.golden_cases = {
      "g=3 m=16 n=8 k=40 align=4 group_ids.data=2,2,2,2,0,0,-1,-1,-1,-1,-1,-1,2,2,2,-1 values=normal:1",
      "g=2 m=140 n=2 k=8 dtype=f16 group_ids.values=balanced values=integers:2",
      "g=4 m=19 n=8 k=24 grouping=m_psum align=4 layout=nn group_ends.data=7,8,12,18 values=outliers:3",
      "g=3 m=6 n=8 k=16 grouping=m_masked dtype=tf32 group_sizes.data=6,0,5 values=special:4",
      "g=4 m=17 n=5 k=21 grouping=ragged dtype=f32 group_sizes.data=0,9,1,5 a.offset=1 values=positive:5",
      "g=3 m=8 n=8 k=70 grouping=k_contiguous accumulate=true d.alias=c group_sizes.data=33,0,37 "
      "values=normal:6",
      "g=3 m=5 n=6 k=40 grouping=k_contiguous layout=nt group_sizes.data=9,31,0 values=integers:7",
      "g=3 m=7 n=16 k=24 grouping=ragged layout=nt group_sizes.data=2,0,4 bias.present=true "
      "kind=swiglu_clamped "
      "gate_layout=interleaved with_aux=true values=normal:8"};
  // In the grouping that torch._grouped_mm takes.
  op.bench_cases = {"g=8 m=32768 n=4096 k=7168 grouping=ragged layout=nt group_sizes.values=balanced",
                    "g=8 m=32768 n=7168 k=2048 grouping=ragged layout=nt group_sizes.values=balanced"};
  return op;
}

Op declare_scaled_grouped_gemm() {
  Op op = declare("scaled_grouped_gemm", "Grouped products of FP8 or FP4 matrices with block scales",
                  Form::scaled);
  op.golden_cases = {
      "g=3 m=12 n=8 k=144 align=4 group_ids.data=2,2,2,2,0,0,-1,-1,1,1,1,-1 values=normal:1",
      "g=4 m=19 n=7 k=70 grouping=m_psum align=4 layout=nn b_dtype=e2m1 b_block_n=1 b_block_k=32 "
      "scale_dtype=e8m0 group_ends.data=7,8,12,18 values=integers:2",
      "g=3 m=6 n=8 k=160 grouping=m_masked a_block_m=4 group_sizes.data=6,0,5 values=outliers:3",
      "g=4 m=17 n=5 k=21 grouping=ragged a_dtype=e5m2 a_block_m=3 b_block_n=0 b_block_k=0 out_dtype=f16 "
      "group_sizes.data=0,9,1,5 values=special:4",
      "g=3 m=6 n=8 k=270 grouping=k_contiguous accumulate=true group_sizes.data=130,0,140 values=normal:5",
      "g=3 m=5 n=6 k=40 grouping=k_contiguous layout=nt a_dtype=e2m1 a_block_k=8 b_block_k=0 "
      "group_sizes.data=9,0,31 values=integers:6",
      "g=2 m=4 n=6 k=20 grouping=m_masked group_sizes.data=4,3 alpha=0.25 bias.present=true kind=geglu "
      "values=normal:7"};
  op.bench_cases = {
      "g=8 m=32768 n=4096 k=7168 group_ids.values=balanced vs scaled_gemm m=32768 n=4096 k=7168",
      "g=8 m=32768 n=7168 k=2048 group_ids.values=balanced vs scaled_gemm m=32768 n=7168 k=2048",
      "g=8 m=32768 n=4096 k=2048 grouping=m_psum group_ends.values=balanced vs scaled_gemm m=32768 n=4096 "
      "k=2048",
      "g=6 m=4096 n=4096 k=4096 grouping=m_masked group_sizes.data=790,1301,1024,905,1187,937 "
      "launch.expected_m=1024 vs scaled_gemm m=6144 n=4096 k=4096",
      "g=8 m=32768 n=4096 k=2048 grouping=ragged layout=nt group_sizes.values=balanced "
      "vs scaled_gemm m=32768 n=4096 k=2048",
      "g=4 m=7168 n=2048 k=32768 grouping=k_contiguous layout=nt group_sizes.values=balanced "
      "vs scaled_gemm m=28672 n=2048 k=8192 b_block_n=1 out_dtype=f32"};
  return op;
}

}  // namespace karat
