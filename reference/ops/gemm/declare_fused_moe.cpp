// The params, tensors, inputs and cases of fused_moe.
#include "reference/ops/activation/activation.h"
#include "reference/ops/gemm/fused_moe.h"
#include "reference/ops/gemm/gemm.h"
#include "reference/ops/indices.h"
#include "reference/ops/op_classes.h"

namespace karat {
namespace {

/// Every route goes to one expert.
constexpr const char* kOneExpert = "one_expert";

Params params() {
  using enum DType;
  const Names codes = {"e4m3", "e5m2", "e2m1"};
  Names kinds = {"swiglu"};
  std::ranges::copy_if(activation_kinds(), std::back_inserter(kinds), [](const std::string& kind) {
    return kind != "swiglu" && !contains(kPlainKinds, kind);
  });
  const auto weight_dtypes = [](const Case& c) {
    return ValueList{c.value("dtype"), "e4m3", "e5m2", "e2m1"};
  };
  const auto tried_weight_dtypes = [](const Case& c) {
    const Value& own = c.value("dtype");
    return ValueList{own, own, own, own, "e4m3", "e4m3", "e5m2", "e2m1"};
  };
  const auto token_dtypes = [](const Case& c) {
    return has_scaled_weights(c) ? ValueList{c.value("dtype"), "e4m3"} : ValueList{c.value("dtype")};
  };
  ValueList tried_kinds = {"swiglu", "swiglu", "swiglu", kClampedKind};
  tried_kinds.insert(tried_kinds.end(), kinds.begin(), kinds.end());
  return Params{
             param::dim("t"),
             param::dim("k").by_default(1).trying({1, 1, 2, 2, 2, 3, 4, 8}),
             param::dim("e").at_least(1).at_most(INT32_MAX).by_default(1).trying(
                 {1, 2, 2, 3, 4, 4, 5, 8, 8, 17, 40}),
             param::dim("n"),
             param::dim("f"),
             param::integer("expert_offset", 0).at_most(1 << 30).trying({0, 0, 0, 1, 4, 32}),
             param::dtype("dtype", {bf16, f16, f32}),
             param::dtype("w_dtype", {bf16, f16, f32, e4m3, e5m2, e2m1})
                 .by_default_as("dtype")
                 .one_of(weight_dtypes)
                 .trying(tried_weight_dtypes),
             param::dtype("x_dtype", {bf16, f16, f32, e4m3}).by_default_as("dtype").one_of(token_dtypes),
             param::dtype("scale_dtype", {f32, e8m0}).only_with("w_dtype", codes),
             param::integer("w_block_n", 128).trying({128, 128, 128, 1, 1, 0, 7}).only_with("w_dtype", codes),
             param::integer("w_block_k", 128)
                 .trying({128, 128, 128, 32, 0, 0, 5})
                 .only_with("w_dtype", codes),
             param::flag("requantize", false).only_with("w_dtype", codes),
             param::choice("kind", kinds).trying(tried_kinds)} +
         gate_params();
}

/// A token's experts differ if there are enough. Outside the class `balanced`, some experts are empty, and
/// some routes are -1 or name an expert that is elsewhere.
void make_ids(Tensor& ids, const InputContext& context) {
  const Case& c = context.c;
  const Random& random = context.random;
  const int64_t experts = c["e"], k = c["k"], offset = c["expert_offset"];
  const Shuffle order(experts, random.fork("order"));
  const int64_t busy =
      context.values.name == kOneExpert
          ? 1
          : std::max(experts - random.fork("busy").below(0, experts / 2 + 1), std::min(k, experts));
  const bool has_gaps = offset > 0 || random.fork("gaps").below(0, 3) == 2;
  for (int64_t route = 0; route < ids.size(); ++route) {
    const bool is_gap = is_idle(context.values, random, route) || (has_gaps && random.below(route, 5) == 0);
    const std::array<int64_t, 4> elsewhere = {
        -1, offset > 0 ? offset - 1 : -1, offset > 0 ? 0 : -1,
        offset > 0 ? std::min<int64_t>(offset + experts, INT32_MAX) : -1};
    set_index(ids, route,
              context.values.name == kBalanced ? offset + order(route)
              : is_gap ? elsewhere[random.fork("elsewhere").below(route, 4)]
                       : offset + order(Shuffle(busy, random.fork(route / k))(route % k)));
  }
}

/// Brings sums of so many terms to a spread of about 4, so that a gate sees both its bend and its clamp.
int weight_exponent(const InputContext& context, int64_t terms) {
  return context.values.name == "integers"
             ? 0
             : 2 - static_cast<int>(std::bit_width(static_cast<uint64_t>(terms))) / 2;
}

/// Only x is tiny, huge or offset.
InputContext ordinary(InputContext context) {
  if (contains(Names{"tiny", "huge", "offset"}, context.values.name)) context.values.name = "normal";
  return context;
}

/// A special value spoils every result of its token or expert, so only one of `among` keeps any.
void spare_most(Tensor& tensor, const InputContext& context, int64_t among, bool are_scales = false) {
  if (!context.values.is_special() || tensor.size() == 0) return;
  const int64_t each = tensor.size() / tensor.shape()[0];
  const Random spoiled = context.random.fork("spoiled"), values = context.random.fork("spared");
  parallel_for(tensor.size(), [&](int64_t i) {
    if (spoiled.below(i / each, among) > 0) tensor.set(i, are_scales ? 1 : values.normal(i));
  });
}

constexpr int64_t kTokensPerSpoiled = 6;

int64_t experts_per_spoiled(const Case& c) { return 4 * std::clamp<int64_t>(c["k"], 1, 8); }

/// The result has two or three factors of x.
Magnitudes token_magnitudes(const Case& c) {
  return c.is("dtype", "f16") ? Magnitudes{-7, 2} : Magnitudes{-60, 30};
}

void make_tokens(Tensor& x, const InputContext& context) {
  fill_from_class(x, context, context.c.is("x_dtype", "e4m3") ? Magnitudes{} : token_magnitudes(context.c));
  spare_most(x, context, kTokensPerSpoiled);
}

void scale_by(Tensor& tensor, int exponent) {
  parallel_for(tensor.size(),
               [&](int64_t i) { tensor.set(i, std::ldexp(tensor[i], exponent), Overflow::standard); });
}

void make_w1(Tensor& w1, const InputContext& context) {
  fill_from_class(w1, ordinary(context));
  spare_most(w1, context, experts_per_spoiled(context.c));
  if (!has_scaled_weights(context.c)) scale_by(w1, weight_exponent(context, context.c["n"]));
}

/// In the class `sparse` each row has one nonzero, so that `out` shows single elements of the gated result.
void make_w2(Tensor& w2, const InputContext& context) {
  const int64_t f = context.c["f"];
  fill_from_class(w2, ordinary(context));
  spare_most(w2, context, experts_per_spoiled(context.c));
  if (context.values.name == kSparseValues) {
    const Random places = context.random.fork("places");
    parallel_for(w2.size(), [&](int64_t i) {
      if (i % f != places.below(i / f, f)) w2.set(i, 0);
    });
  } else if (!has_scaled_weights(context.c)) {
    scale_by(w2, weight_exponent(context, f) - 4);
  }
}

/// `terms` names the dim that the scales' weights are summed over.
auto weight_scales(const char* terms, int shift) {
  return [=](Tensor& scales, const InputContext& context) {
    make_operand_scales(scales, ordinary(context), DType::e4m3, {});
    spare_most(scales, context, experts_per_spoiled(context.c), true);
    if (!context.values.is_special()) scale_by(scales, weight_exponent(context, context.c[terms]) + shift);
  };
}

void make_routing_weights(Tensor& weights, const InputContext& context) {
  fill_from_class(weights, ordinary(context));
  spare_most(weights, context, kTokensPerSpoiled);
}

TensorSpecs tensors(const Case& c) {
  const DimExpr t = c.dim("t"), e = c.dim("e"), n = c.dim("n"), f = c.dim("f");
  const DType w_dtype = c.dtype("w_dtype"), x_dtype = c.dtype("x_dtype"),
              scale_dtype = c.dtype("scale_dtype");
  TensorSpecs specs = {made_by(make_tokens, input("x", x_dtype, {t, n})),
                       made_by(make_w1, input("w1", w_dtype, {e, 2 * f, n})),
                       made_by(make_w2, input("w2", w_dtype, {e, n, f})),
                       made_by(make_ids, input("ids", DType::i32, {t, c.dim("k")})),
                       made_by(make_routing_weights, input("weights", DType::f32, {t, c.dim("k")}))};
  const auto blocks = [&](const DimExpr& extent, const char* block) {
    return c[block] > 0 ? ceil_div(extent, c[block]) : DimExpr(1);
  };
  if (has_scaled_weights(c)) {
    specs.push_back(input("w1_scale", scale_dtype, {e, blocks(2 * f, "w_block_n"), blocks(n, "w_block_k")}));
    specs.back().make = weight_scales("n", -1);
    specs.push_back(input("w2_scale", scale_dtype, {e, blocks(n, "w_block_n"), blocks(f, "w_block_k")}));
    specs.back().make = weight_scales("f", -5);
  }
  if (x_dtype == DType::e4m3) {
    specs.push_back(input("x_scale", scale_dtype, {t, blocks(n, "w_block_k")}));
    specs.back().make = [](Tensor& scales, const InputContext& context) {
      make_operand_scales(scales, context, DType::e4m3, token_magnitudes(context.c));
      spare_most(scales, context, kTokensPerSpoiled, true);
    };
  }
  specs.push_back(output("out", c.dtype("dtype"), {t, n}));
  return specs;
}

double product_of(const Case& c, std::initializer_list<const char*> dims) {
  double product = 1;
  for (const char* dim : dims) product *= static_cast<double>(c[dim]);
  return product;
}

/// The reference costs more than a kernel does, until it takes only a sample of the tokens.
double work(const Case& c) {
  constexpr int64_t kMostTokens = 1 << 18;
  const double per_route = 16 * product_of(c, {"n", "f"}) + 512 * static_cast<double>(c["n"] + c["f"]);
  return std::max(static_cast<double>(std::min(c["t"], kMostTokens) * c["k"]) * per_route, c.flops());
}

/// Beside one grouped product of the same work and the same bytes of weights.
std::string benchmark(int64_t t, int64_t k, int64_t e, int64_t n, int64_t f, bool is_fp8 = false) {
  return fmt::format(
      "t={} k={} e={} n={} f={} {} ids.values=balanced vs {}grouped_gemm g={} m={} n={} k={} grouping=ragged "
      "layout=nt "
      "group_sizes.values=balanced",
      t, k, e, n, f, is_fp8 ? "w_dtype=e4m3 x_dtype=e4m3 requantize=true" : "", is_fp8 ? "scaled_" : "", e,
      t * k, 3 * f, n);
}

}  // namespace

Op declare_fused_moe() {
  return {
      .name = "fused_moe",
      .summary = "A layer of gated experts, from the tokens and their routes to the weighted sum",
      .params = params(),
      .check_params =
          [](const Case& c) {
            c.require(c["t"] * c["k"] < INT32_MAX, "t * k must be below 2^31 - 1, got {}", c["t"] * c["k"]);
            c.require(c["expert_offset"] + c["e"] <= INT32_MAX,
                      "expert_offset + e must be below 2^31, got {}", c["expert_offset"] + c["e"]);
          },
      .tensors = tensors,
      .reference = fused_moe_reference,
      .flops = [](const Case& c) { return 6 * product_of(c, {"t", "k", "n", "f"}); },
      .work = work,
      .value_classes = common_classes_and({kBalanced, kOneExpert, kIdleValues, kSparseValues}),
      .golden_cases =
          {"t=2 n=3 f=0", "t=7 k=2 e=3 n=16 f=8 values=normal:1",
           "t=9 k=1 e=4 n=24 f=3 kind=reglu values=normal:5",
           "t=4 k=3 e=2 n=9 f=5 dtype=f32 expert_offset=4 gate_layout=act_last kind=geglu x.offset=1 "
           "ids.data=4,5,-1,3,6,0,5,5,4,7,4,5 values=normal:2",
           "t=5 k=2 e=2 n=8 f=16 dtype=f16 kind=swiglu_clamped gate_layout=interleaved w_dtype=e2m1 "
           "scale_dtype=e8m0 w_block_n=1 w_block_k=32 values=sparse:3",
           "t=4 k=2 e=2 n=40 f=24 w_dtype=e4m3 x_dtype=e4m3 w_block_n=16 w_block_k=32 requantize=true "
           "values=outliers:4"},
      .bench_cases = {benchmark(2048, 2, 8, 4096, 1792), benchmark(2048, 8, 32, 2048, 768),
                      benchmark(16, 8, 64, 2048, 768), benchmark(512, 4, 4, 7168, 2048, true)},
      .model_cases = {{"Qwen3 30B-A3B, 16 of 128 experts, 256 tokens",
                       "t=256 k=8 e=16 n=2048 f=768 expert_offset=32"},
                      {"Mixtral 8x7B, an eighth of each expert, 512 tokens", "t=512 k=2 e=8 n=4096 f=1792"},
                      {"DeepSeek-V3, 4 experts, decoding 16",
                       "t=16 k=4 e=4 n=7168 f=2048 w_dtype=e4m3 x_dtype=e4m3 requantize=true"},
                      {"GPT-OSS 20B, 4 experts in MXFP4, 64 tokens",
                       "t=64 k=4 e=4 n=2880 f=2880 kind=swiglu_clamped gate_layout=interleaved w_dtype=e2m1 "
                       "scale_dtype=e8m0 w_block_n=1 w_block_k=32"}},
      .signature = {"x", "w1", "w2", "ids", "weights"},
  };
}

}  // namespace karat
