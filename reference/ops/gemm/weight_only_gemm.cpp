// weight_only_gemm:   d[i,j] = sum over p of a[i,p] * (code[p,j] - zero[G,j]) * scale[G,j]
//
// G is p / group, or group_index[p]. A kernel may round each weight to the dtype of `a`.
#include "reference/model/sampling.h"
#include "reference/ops/gemm/gemm.h"
#include "reference/ops/indices.h"

namespace karat {
namespace {

constexpr int64_t kPerWord = 8;
constexpr int64_t kBlockTerms = 32, kBlockBytes = 18;  // of q4_0

bool has_blocks(const Case& c) { return c.is("packing", "q4_0"); }
DimExpr count_groups(const Case& c) { return c["group"] > 0 ? ceil_div(c.dim("k"), c["group"]) : 1; }

/// Reads the codes, zeros and scales of any packing.
class PackedWeights {
 public:
  PackedWeights(const Case& c, const Tensors& inputs)
      : code_(inputs.at("code")),
        zero_(inputs.contains("zero") ? &inputs.at("zero") : nullptr),
        scale_(has_blocks(c) ? nullptr : &inputs.at("scale")),
        is_along_n_(c.is("packing", "n8")),
        n_(c["n"]),
        zero_offset_(c["zero_offset"]) {}

  [[nodiscard]] int64_t code(int64_t p, int64_t j) const {
    if (scale_ == nullptr)
      return nibble(code_.code(block_start(p / kBlockTerms, j) + 2 + p % 16), p % kBlockTerms / 16);
    return is_along_n_ ? along_n(code_, p, j) : nibble(code_.code(p / kPerWord * n_ + j), p % kPerWord);
  }

  [[nodiscard]] int64_t zero(int64_t group, int64_t j) const {
    if (zero_ == nullptr) return 8;
    return zero_offset_ + (zero_->dtype() == DType::i32 ? along_n(*zero_, group, j)
                                                        : static_cast<int64_t>(zero_->code(group * n_ + j)));
  }

  [[nodiscard]] uint64_t scale_bits(int64_t group, int64_t j) const {
    if (scale_ != nullptr) return scale_->code(group * n_ + j);
    return code_.code(block_start(group, j)) | code_.code(block_start(group, j) + 1) << 8;
  }

 private:
  static int64_t nibble(uint64_t bits, int64_t place) { return static_cast<int64_t>(bits >> 4 * place & 15); }

  [[nodiscard]] int64_t block_start(int64_t block, int64_t j) const {
    return j * code_.shape()[1] + block * kBlockBytes;
  }

  [[nodiscard]] int64_t along_n(const Tensor& words, int64_t row, int64_t j) const {
    return nibble(words.code(row * words.shape()[1] + j / kPerWord),
                  is_along_n_ ? j % kPerWord / 2 + 4 * (j % 2) : j % kPerWord);
  }

  const Tensor& code_;
  const Tensor *zero_, *scale_;
  bool is_along_n_;
  int64_t n_, zero_offset_;
};

void reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  Expectation& d = expected.at("d");
  if (count_elements(d.shape) == 0) return d.make_bounded();
  const int64_t n = c["n"], k = c["k"];
  const PackedWeights weights(c, inputs);
  const Tensor* index = inputs.contains("group_index") ? &inputs.at("group_index") : nullptr;
  const int64_t group = c["group"] > 0 ? c["group"] : kLargestDim;
  // With a group_index, each term gets a row of scales of its own.
  const int64_t run = index != nullptr ? 1 : group;
  const int64_t runs = ceil_div(k, run);
  Tensor codes(DType::i8, {n, k}), scales(has_blocks(c) ? DType::f16 : c.dtype("dtype"), {n, runs});
  parallel_for(n, k, [&](int64_t j) {
    for (int64_t r = 0; r < runs; ++r) {
      const int64_t g = index != nullptr ? index_at(*index, r) : r;
      const int64_t zero = weights.zero(g, j);
      scales.set_code(j * runs + r, weights.scale_bits(g, j));
      for (int64_t p = r * run; p < std::min((r + 1) * run, k); ++p)
        codes.set_code(j * k + p, static_cast<uint64_t>(weights.code(p, j) - zero));
    }
  });
  const auto rows_of = [](const Tensor& matrix) {
    return Matrices{.tensor = &matrix, .row_step = matrix.shape()[1], .term_step = 1};
  };
  const Product product = {.a = {.codes = rows_of(inputs.at("a"))},
                           .b = {.codes = rows_of(codes), .scales = rows_of(scales), .block_terms = run},
                           .terms = k,
                           .rows = index_range(0, c["m"])};
  expect_products({.parts = {product}, .columns = index_range(0, n), .sampling = sampling_stream(c, inputs)},
                  model, d);
}

/// Where the tiny and huge classes lie. A weight has to stay inside the dtype of `a`.
Magnitudes magnitudes_of(const Case& c) {
  Magnitudes magnitudes = product_magnitudes(c.dtype("out_dtype"), c["k"]);
  if (c.is("dtype", "f16")) magnitudes.huge_exponent = std::min(magnitudes.huge_exponent.value_or(0), 11);
  return magnitudes;
}

/// Every nibble is drawn alike, so the packing does not matter. Trained weights are dense around the middle.
void fill_nibbles(Tensor& tensor, int count, const InputContext& context) {
  const std::string& name = context.values.name;
  const Random levels = context.random.fork("levels");
  const auto draw = [&](int64_t i) -> int64_t {
    if (name == "constant") return levels.below(0, 16);
    if (name == "two_valued") return levels.below(context.random.below(i, 2), 16);
    if (name == "positive") return 9 + context.random.below(i, 7);
    if (name != "outliers") return context.random.below(i, 16);
    return std::clamp<int64_t>(static_cast<int64_t>(8.5 + 2 * context.random.normal(i)), 0, 15);
  };
  parallel_for(tensor.size(), count, [&](int64_t i) {
    uint64_t bits = 0;
    for (int place = 0; place < count; ++place)
      bits |= static_cast<uint64_t>(draw(i * count + place)) << 4 * place;
    tensor.set_code(i, bits);
  });
}

void make_scales(Tensor& scales, const InputContext& context) {
  make_operand_scales(scales, context, DType::e2m1, magnitudes_of(context.c));
}

void make_words(Tensor& words, const InputContext& context) {
  fill_nibbles(words, words.dtype() == DType::i32 ? kPerWord : 1, context);
}

/// ggml's scales have either sign.
void make_blocks(Tensor& blocks, const InputContext& context) {
  fill_nibbles(blocks, 2, context);
  Tensor scales(DType::f16, {blocks.size() / kBlockBytes});
  make_scales(scales, {context.c, context.values, context.random.fork("scales"), context.earlier});
  const Random signs = context.random.fork("signs");
  const bool has_signs = context.values.name == "normal" || context.values.name == "outliers";
  parallel_for(scales.size(), [&](int64_t i) {
    blocks.set_code(i * kBlockBytes, scales.code(i));
    blocks.set_code(i * kBlockBytes + 1, scales.code(i) >> 8 ^ (has_signs ? signs.bits(i) & 0x80 : 0));
  });
}

/// Groups of equal size in a shuffled order, as GPTQ leaves them; or for some seeds any groups.
void make_group_index(Tensor& index, const InputContext& context) {
  const int64_t group = context.c["group"] > 0 ? context.c["group"] : kLargestDim;
  const Shuffle shuffle(index.size(), context.random.fork("order"));
  const bool is_uneven = context.random.fork("uneven").below(0, 4) == 0;
  for (int64_t p = 0; p < index.size(); ++p)
    set_index(index, p, (is_uneven ? context.random.below(p, index.size()) : shuffle(p)) / group);
}

Params params() {
  using enum DType;
  const Names in_words = {"k8", "n8"};
  return {param::dim("m"),
          param::dim("n"),
          param::dim("k"),
          param::dtype("dtype", {f16, bf16}),
          param::dtype("out_dtype", kFloatDTypes).by_default_as("dtype"),
          param::choice("packing", {"k8", "n8", "q4_0"}),
          param::integer("group", 128)
              .by_default([](const Case& c) { return Value(has_blocks(c) ? kBlockTerms : 128); })
              .trying({128, 128, 128, 32, 32, 64, 0, 256, 96, 16, 5})
              .only_with("packing", in_words),
          param::dtype("zero_dtype", {u8, i32})
              .by_default([](const Case& c) { return Value(c.is("packing", "n8") ? "i32" : "u8"); })
              .only_with("packing", in_words),
          param::integer("zero_offset", 0).at_most(1).trying({0, 0, 1}).only_with("packing", in_words)};
}

TensorSpecs tensors(const Case& c) {
  using enum DType;
  const DimExpr n = c.dim("n"), k = c.dim("k"), words_across = ceil_div(n, kPerWord);
  TensorSpecs specs = {input("a", c.dtype("dtype"), {c.dim("m"), k})};
  specs[0].magnitudes = magnitudes_of(c);
  if (has_blocks(c)) {
    specs.push_back(made_by(make_blocks, input("code", u8, {n, ceil_div(k, kBlockTerms) * kBlockBytes})));
  } else {
    const DType zero_dtype = c.dtype("zero_dtype");
    const DimExprs words =
        c.is("packing", "k8") ? DimExprs{ceil_div(k, kPerWord), n} : DimExprs{k, words_across};
    specs.insert(
        specs.end(),
        {made_by(make_words, input("code", i32, words)),
         made_by(make_scales, input("scale", c.dtype("dtype"), {count_groups(c), n})),
         optional(made_by(
             make_words, input("zero", zero_dtype, {count_groups(c), zero_dtype == i32 ? words_across : n}))),
         optional(made_by(make_group_index, input("group_index", i32, {k})))});
  }
  specs.push_back(output("d", c.dtype("out_dtype"), {c.dim("m"), n}));
  return specs;
}

void check_inputs(const Case& c, const Tensors& inputs) {
  if (inputs.contains("zero") && c.is("zero_dtype", "u8"))
    require_indices(c, inputs, "zero", "be from 0 to 15", [](int64_t zero) { return zero < 16; });
  if (!inputs.contains("group_index")) return;
  const int64_t groups = count_groups(c).value();
  require_indices(c, inputs, "group_index", fmt::format("be from 0 to {}", groups - 1),
                  [&](int64_t group) { return group >= 0 && group < groups; });
}

}  // namespace

Op declare_weight_only_gemm() {
  return {
      .name = "weight_only_gemm",
      .summary = "Product of a 16-bit matrix and 4-bit weights, packed as GPTQ, AWQ or ggml do",
      .params = params(),
      .tensors = tensors,
      .check_inputs = check_inputs,
      .reference = reference,
      .flops = contraction_flops,
      .golden_cases =
          {"m=2 n=3 k=0", "m=3 n=12 k=264 values=normal:1",
           "m=9 n=36 k=96 dtype=bf16 group=32 zero.present=true zero_dtype=i32 zero_offset=1 "
           "values=integers:2",
           "m=2 n=19 k=72 packing=n8 group=64 zero.present=true out_dtype=f32 values=outliers:3",
           "m=4 n=5 k=80 dtype=bf16 packing=q4_0 values=normal:4",
           "m=5 n=7 k=45 group=16 zero.present=true group_index.present=true a.offset=1 values=normal:5",
           "m=3 n=8 k=40 group=0 code.strides=1,5 values=special:6"},
      .verify_cases = {"m=2 n=8 k=8192 zero.present=true out_dtype=f32 values=integers:1"},
      .bench_cases = {"m=1 n=28672 k=4096 vs copy", "m=16 n=4096 k=14336 dtype=bf16 vs copy",
                      "m=1 n=4096 k=14336 dtype=bf16 packing=q4_0 vs copy",
                      "m=8 n=6144 k=4096 packing=n8 zero.present=true vs copy",
                      "m=2048 n=6144 k=4096 vs gemm m=2048 n=6144 k=4096 dtype=f16"},
      .model_cases = {{"Llama 3 8B QKV projection in GPTQ, decoding 16",
                       "m=16 n=6144 k=4096 zero.present=true zero_dtype=i32 zero_offset=1 values=outliers:0"},
                      {"Llama 3 8B output projection in GPTQ's activation order, 256 tokens",
                       "m=256 n=4096 k=4096 group_index.present=true"},
                      {"Qwen2.5 7B QKV projection in AWQ, 512 tokens",
                       "m=512 n=4608 k=3584 packing=n8 zero.present=true"},
                      {"Llama 3 8B MLP down projection in q4_0, one token",
                       "m=1 n=4096 k=14336 packing=q4_0"}},
      .signature = {"a", "code", "scale", "zero", "group_index"},
  };
}

}  // namespace karat
