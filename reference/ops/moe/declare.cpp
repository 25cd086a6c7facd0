// The params, tensors, inputs and cases of moe_route, moe_permute and moe_combine.
#include "reference/ops/moe/moe.h"
#include "reference/ops/op_classes.h"
#include "reference/ops/work.h"

namespace karat {
namespace {

/// Every token goes to one expert.
constexpr const char* kOneExpert = "one_expert";
constexpr int64_t kMostGroups = 256;

/// Those of `values` that are at most `most`.
ValueList up_to(int64_t most, std::initializer_list<int64_t> values) {
  ValueList kept;
  for (const int64_t value : values)
    kept.emplace_back(std::clamp<int64_t>(value, 1, std::max<int64_t>(most, 1)));
  return kept;
}

int64_t group_size(const Case& c) { return c["e"] / c["groups"]; }

/// vLLM's.
Value usual_group_top(const Case& c) {
  return int64_t{c.options_of("bias").present && c["groups"] > 1 && group_size(c) > 1 ? 2 : 1};
}

std::vector<Param> route_params() {
  const auto count = [](const char* name) {
    return param::integer(name, 1).at_least(1).at_most(kMostGroups);
  };
  return {param::dim("t"),
          param::dim("e").at_least(1).at_most(INT32_MAX),
          param::dtype("dtype", kFloatDTypes),
          param::choice("scoring", {"softmax", "sigmoid", "sqrt_softplus"}),
          count("groups").trying([](const Case& c) {
            ValueList divisors;
            for (const int64_t each : {1, 1, 2, 3, 4, 5, 8, 8, 16, 40}) {
              if (c["e"] % each == 0) divisors.emplace_back(each);
            }
            return divisors;
          }),
          count("groups_kept").by_default_as("groups").trying([](const Case& c) {
            return up_to(c["groups"], {1, 2, c["groups"] / 2, c["groups"] - 1});
          }),
          count("group_top").by_default(usual_group_top).trying([](const Case& c) {
            return up_to(c["groups"] > 1 ? group_size(c) : 1, {1, 2, 2, 4});
          }),
          param::dim("k").by_default(1).at_least(1).at_most(INT32_MAX).trying([](const Case& c) {
            return up_to(c["groups_kept"] * group_size(c), {1, 1, 2, 4, 6, 8, 8, 37, 100});
          }),
          param::flag("sorted", false),
          param::flag("renormalize", false),
          param::real("epsilon", 0)
              .at_least(0)
              .trying({0.0, rn_f32(1e-20), 0.125})
              .only_with("renormalize", {"true"}),
          param::real("factor", 1).trying({1.0, 1.0, 2.5, rn_f32(2.827)})};
}

void check_route_params(const Case& c) {
  c.require(c["e"] % c["groups"] == 0, "groups must divide e={}, got {}", c["e"], c["groups"]);
  c.require(c["groups_kept"] <= c["groups"], "groups_kept must be at most groups={}, got {}", c["groups"],
            c["groups_kept"]);
  c.require(c["group_top"] <= group_size(c), "group_top must be at most the {} experts of a group, got {}",
            group_size(c), c["group_top"]);
  c.require(c["k"] <= c["groups_kept"] * group_size(c),
            "k must be at most the {} experts of the kept groups, got {}", c["groups_kept"] * group_size(c),
            c["k"]);
}

/// About as large as the scores differ, and for some seeds so low that every biased score is negative.
void make_bias(Tensor& bias, const InputContext& context) {
  const double spread = context.c.is("scoring", "softmax") ? 1 / static_cast<double>(bias.size()) : 0.125;
  const double level = context.random.fork("level").below(0, 3) == 0 ? -4 : 0;
  const bool has_ties = context.values.name == "integers" || context.values.has_few_values();
  for (int64_t j = 0; j < bias.size(); ++j)
    bias.set(j, level + spread * (has_ties ? static_cast<double>(context.random.below(j, 2))
                                           : context.random.normal(j)));
}

TensorSpecs route_tensors(const Case& c) {
  TensorSpecs specs = {input("logits", c.dtype("dtype"), {c.dim("t"), c.dim("e")}),
                       made_by(make_bias, input("bias", DType::f32, {c.dim("e")})),
                       output("ids", DType::i32, {c.dim("t"), c.dim("k")}),
                       output("weights", DType::f32, {c.dim("t"), c.dim("k")})};
  specs[0].magnitudes = {.huge_exponent = 5};  // which saturates a sigmoid
  specs[1].optional = true;
  return specs;
}

/// Outside the class `balanced`, some experts are empty and some routes are -1.
void make_ids(Tensor& ids, const InputContext& context) {
  const int64_t experts = context.c["e"];
  const Random& random = context.random;
  const Shuffle shuffle(experts, random.fork("order"));
  const int64_t busy =
      context.values.name == kOneExpert ? 1 : experts - random.fork("busy").below(0, experts / 2 + 1);
  const bool has_gaps = random.fork("gaps").below(0, 3) == 2;
  for (int64_t route = 0; route < ids.size(); ++route) {
    const bool is_gap =
        is_idle(context.values, random, route) || (has_gaps && random.below(2 * route, 8) == 0);
    set_index(ids, route,
              context.values.name == kBalanced ? shuffle(route)
              : is_gap                         ? -1
                                               : shuffle(random.below(2 * route + 1, busy)));
  }
}

DimExpr permuted_rows(const Case& c) { return c.dim("t") * c.dim("k") + c.dim("e") * (c.dim("align") - 1); }

TensorSpecs permute_tensors(const Case& c) {
  using enum DType;
  const DimExprs routes = {c.dim("t"), c.dim("k")};
  TensorSpecs specs = {made_by(make_ids, input("ids", i32, routes))};
  if (c.flag("has_x")) specs.push_back(input("x", c.dtype("dtype"), {c.dim("t"), c.dim("n")}));
  specs.push_back(output("order", i32, {permuted_rows(c)}));
  specs.push_back(output("offsets", i32, {c.dim("e") + 1}));
  specs.push_back(output("block_expert", i32, {ceil_div(permuted_rows(c), c.dim("align"))}));
  specs.push_back(output("row_of", i32, routes));
  if (c.flag("has_x")) specs.push_back(output("y", c.dtype("dtype"), {permuted_rows(c), c.dim("n")}));
  return specs;
}

/// -1, or below the dim `end`.
void require_none_or_below(const Case& c, const Tensors& inputs, const std::string& name, const char* end) {
  const int64_t count = c[end];
  require_indices(c, inputs, name, fmt::format("be -1, or at least 0 and below {}={}", end, count),
                  [&](int64_t index) { return index >= -1 && index < count; });
}

void make_row_of(Tensor& row_of, const InputContext& context) {
  const int64_t rows = std::min<int64_t>(context.c["rows"], INT32_MAX);
  const Shuffle shuffle(rows, context.random.fork("order"));
  const bool has_gaps = context.random.fork("gaps").below(0, 3) == 2;
  for (int64_t route = 0; route < row_of.size(); ++route)
    set_index(row_of, route,
              rows == 0 || (has_gaps && context.random.below(route, 4) == 0) ? -1 : shuffle(route));
}

/// The rows that no route names are NaN, as padding may be.
void make_expert_results(Tensor& y, const InputContext& context) {
  fill_from_class(y, context, {.tiny_exponent = -60, .huge_exponent = 60});
  const Tensor& row_of = context.earlier.at("row_of");
  std::vector<bool> is_named(y.shape()[0]);
  for (int64_t route = 0; route < row_of.size(); ++route) {
    if (const int64_t row = index_at(row_of, route); row >= 0 && row < std::ssize(is_named))
      is_named[row] = true;
  }
  parallel_for(y.size(), [&](int64_t i) {
    if (!is_named[i / y.shape()[1]]) y.set(i, kNaN);
  });
}

TensorSpecs combine_tensors(const Case& c) {
  const DimExprs routes = {c.dim("t"), c.dim("k")};
  TensorSpecs specs = {
      made_by(make_row_of, input("row_of", DType::i32, routes)), input("weights", DType::f32, routes),
      made_by(make_expert_results, input("y", c.dtype("dtype"), {c.dim("rows"), c.dim("n")})),
      output("out", c.dtype("dtype"), {c.dim("t"), c.dim("n")})};
  specs[1].magnitudes = {-4, -2};
  return specs;
}

}  // namespace

Op declare_moe_route() {
  const std::string deepseek =
      "e=256 k=8 scoring=sigmoid bias.present=true groups=8 groups_kept=4 renormalize=true factor=2.5";
  return {
      .name = "moe_route",
      .summary = "Choose each token's experts and their weights",
      .params = route_params(),
      .check_params = check_route_params,
      .tensors = route_tensors,
      .reference = moe_route_reference,
      .check_outputs = check_routing,
      .golden_cases = {"t=0 e=4", "t=9 e=8 k=2 renormalize=true values=normal:1",
                       "t=5 e=70 k=6 dtype=bf16 sorted=true logits.offset=1 values=outliers:2",
                       "t=12 e=32 k=4 scoring=sigmoid bias.present=true groups=8 groups_kept=3 "
                       "renormalize=true factor=2.5 values=normal:3",
                       "t=7 e=15 k=3 dtype=f16 scoring=sqrt_softplus groups=5 groups_kept=2 renormalize=true "
                       "epsilon=0.125 values=normal:4",
                       "t=6 e=12 k=5 scoring=sigmoid values=integers:5"},
      .verify_cases = {"t=3 e=8 k=4 scoring=sigmoid logits.values=special_runs:3",
                       "t=4 e=5000 k=8 groups=8 groups_kept=2"},
      .bench_cases = {"t=4096 " + deepseek + " vs torch",
                      "t=4096 e=128 k=8 dtype=bf16 renormalize=true vs torch",
                      "t=16 e=8 k=2 dtype=bf16 renormalize=true vs torch"},
      .model_cases = {{"DeepSeek-V3", "t=4096 " + deepseek},
                      {"Qwen3 235B", "t=4096 e=128 k=8 dtype=bf16 renormalize=true"},
                      {"Mixtral", "t=8192 e=8 k=2 dtype=bf16 renormalize=true"}},
  };
}

Op declare_moe_permute() {
  using enum DType;
  return {
      .name = "moe_permute",
      .summary = "Group the routes, and optionally the tokens' rows, by expert",
      .params = {param::dim("t"), param::dim("k").by_default(1), param::dim("e").at_least(1),
                 param::integer("align", 1).at_least(1).at_most(1 << 16).trying({1, 1, 3, 4, 16, 64}),
                 param::flag("stable", false), param::flag("has_x", false),
                 param::dim("n").by_default(128).only_with("has_x", {"true"}),
                 param::dtype("dtype", {f32, f16, bf16, e4m3, e5m2}).only_with("has_x", {"true"})},
      .check_params =
          [](const Case& c) {
            c.require(permuted_rows(c).value() < INT32_MAX,
                      "t * k + e * (align - 1) must be below 2^31 - 1, got {}", permuted_rows(c).value());
          },
      .tensors = permute_tensors,
      .check_inputs = [](const Case& c,
                         const Tensors& inputs) { require_none_or_below(c, inputs, "ids", "e"); },
      .reference = moe_permute_reference,
      .check_outputs = check_permutation,
      .value_classes = {"normal", "special", "codes", kBalanced, kOneExpert, kIdleValues},
      .golden_cases = {"t=0 e=2", "t=20 k=2 e=5 align=4 values=normal:1",
                       "t=150 k=3 e=7 stable=true ids.strides=1,150 values=normal:2",
                       "t=11 k=2 e=3 align=3 has_x=true n=19 dtype=bf16 x.offset=1 values=codes:3",
                       "t=9 k=2 e=4 stable=true has_x=true n=16 dtype=e4m3 values=one_expert:4",
                       "t=2 k=2 e=3 align=2 stable=true ids.data=2,-1,0,2"},
      .verify_cases = {"t=3 e=2 has_x=true n=40 dtype=bf16 y.strides=1073741832,1 values=balanced:0"},
      .bench_cases =
          {"t=1024 k=8 e=256 has_x=true n=7168 dtype=bf16 values=balanced vs copy",
           "t=2048 k=2 e=8 align=16 stable=true has_x=true n=4096 dtype=bf16 values=balanced vs copy",
           "t=64 k=8 e=256 has_x=true n=7168 dtype=e4m3 values=balanced vs copy",
           "t=4096 k=8 e=256 align=64 vs copy"},
      .model_cases = {{"DeepSeek-V3, indices only", "t=4096 k=8 e=256 align=64"},
                      {"Mixtral", "t=2048 k=2 e=8 align=16 stable=true has_x=true n=4096 dtype=bf16"}},
      .signature = {"ids", "x"},
  };
}

Op declare_moe_combine() {
  return {
      .name = "moe_combine",
      .summary = "Add up each token's weighted results from its experts",
      .params = {param::dim("t"), param::dim("k").by_default(1),
                 param::dim("rows").following([](const Case& c) { return c.dim("t") * c.dim("k"); }),
                 param::dim("n"), param::dtype("dtype", kFloatDTypes),
                 param::real("factor", 1).trying({1.0, 1.0, 2.5, rn_f32(2.827)})},
      .tensors = combine_tensors,
      .check_inputs = [](const Case& c,
                         const Tensors& inputs) { require_none_or_below(c, inputs, "row_of", "rows"); },
      .reference = moe_combine_reference,
      // Many routes may name few rows.
      .work = [](const Case& c) { return work_of_terms(c, {"t", "k", "n"}); },
      .golden_cases = {"t=0 n=4", "t=7 k=2 n=33 values=normal:1",
                       "t=5 k=8 rows=64 n=16 dtype=bf16 factor=2.5 values=outliers:2",
                       "t=6 k=3 n=9 dtype=f16 y.offset=1 out.strides=1,6 values=normal:3",
                       "t=2 k=2 rows=3 n=5 row_of.data=-1,-1,2,-1 weights.data=nan,1,0.5,inf",
                       "t=9 k=19 n=3 values=normal:4"},
      .verify_cases = {"t=3 n=40 dtype=bf16 y.strides=1073741832,1"},
      .bench_cases = {"t=1024 k=8 n=7168 dtype=bf16 vs copy", "t=1024 k=2 n=4096 dtype=bf16 vs copy",
                      "t=16 k=8 n=7168 dtype=bf16 vs copy"},
      .model_cases = {{"DeepSeek-V3", "t=256 k=8 n=7168 dtype=bf16 factor=2.5"},
                      {"Mixtral", "t=1024 k=2 n=4096 dtype=bf16"}},
      .signature = {"y", "row_of", "weights"},
  };
}

}  // namespace karat
