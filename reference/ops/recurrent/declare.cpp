// The params, tensors, inputs and cases of causal_conv1d and linear_recurrence.
#include "reference/ops/in_place.h"
#include "reference/ops/op_classes.h"
#include "reference/ops/recurrent/recurrent.h"
#include "reference/ops/work.h"

namespace karat {
namespace {

/// `t`, then those of the op, with the ones that both ops have.
std::vector<Param> sequence_params(const std::vector<Param>& own) {
  std::vector<Param> params = {
      param::dim("t").at_most(INT32_MAX), param::dim("b").at_least(1).by_default(1),
      param::dim("num_slots").at_least(1).following([](const Case& c) { return c.dim("b"); })};
  params.insert(params.end(), own.begin(), own.end());
  return params;
}

/// In the class `balanced` the lengths are equal, so that t = b is a step of decoding.
void make_cu_seqlens(Tensor& totals, const InputContext& context) {
  const int64_t tokens = context.c["t"], sequences = totals.size() - 1;
  if (context.values.name != kBalanced) return fill_running_totals(totals, tokens, context.random);
  for (int64_t b = 0; b <= sequences; ++b) set_index(totals, b, tokens * b / sequences);
}

/// The sequences for which no slot is left are padding, and in some cases a few more.
void make_state_slots(Tensor& slots, const InputContext& context) {
  const int64_t room = std::min<int64_t>(context.c["num_slots"], INT32_MAX);
  const Shuffle shuffle(std::max(slots.size(), room), context.random.fork("order"));
  const bool has_padding =
      context.values.name != kBalanced && context.random.fork("padding").below(0, 4) == 3;
  for (int64_t b = 0; b < slots.size(); ++b) {
    const bool is_padding = shuffle(b) >= room || (has_padding && b > 0 && context.random.below(b, 4) == 0);
    set_index(slots, b, is_padding ? -1 : shuffle(b));
  }
}

void make_has_state(Tensor& flags, const InputContext& context) {
  for (int64_t b = 0; b < flags.size(); ++b) flags.set_code(b, context.random.below(b, 3) > 0 ? 1 : 0);
}

TensorSpecs sequence_tensors(const Case& c) {
  return {made_by(make_cu_seqlens, input("cu_seqlens", DType::i32, {c.dim("b") + 1})),
          made_by(make_state_slots, input("slots", DType::i32, {c.dim("b")})),
          optional(made_by(make_has_state, input("has_state", DType::u8, {c.dim("b")})))};
}

void check_sequences(const Case& c, const Tensors& inputs) {
  require_running_totals(c, inputs, "cu_seqlens", c["t"]);
  const int64_t room = c["num_slots"];
  std::vector<bool> is_taken(room);
  require_indices(c, inputs, "slots", fmt::format("be below num_slots={}, and name no slot twice", room),
                  [&](int64_t slot) {
                    if (slot < 0) return true;
                    if (slot >= room || is_taken[slot]) return false;
                    is_taken[slot] = true;
                    return true;
                  });
}

TensorSpec within(Magnitudes magnitudes, TensorSpec spec) {
  spec.magnitudes = magnitudes;
  return spec;
}

TensorSpecs convolution_tensors(const Case& c) {
  const DType dtype = c.dtype("dtype");
  const DimExpr channels = c.dim("c");
  const Magnitudes large = {-100, 100};
  const TensorSpec state =
      within(large, input("state", dtype, {c.dim("num_slots"), channels, c.dim("w") - 1}));
  TensorSpecs specs = {within(large, input("x", dtype, {c.dim("t"), channels})),
                       within({-2, -2}, input("weight", dtype, {channels, c.dim("w")})),
                       optional(within(large, input("bias", dtype, {channels}))), state};
  for (const TensorSpec& spec : sequence_tensors(c)) specs.push_back(spec);
  specs.push_back(output("y", dtype, {c.dim("t"), channels}));
  specs.push_back(updated(state));
  return specs;
}

/// Of unit length unless the op sees to that, or the delta rule would not be stable.
void make_vectors(Tensor& x, const InputContext& context) {
  fill_from_class(x, context, {-6, 6});
  const int64_t dk = x.shape()[2];
  const bool is_one_hot = context.values.name == kOneHot;
  if (!is_one_hot && context.c.flag("l2norm")) return;
  parallel_for(x.size() / dk, dk, [&](int64_t row) {
    double squares = 0;
    for (int64_t i = row * dk; i < (row + 1) * dk; ++i) squares += std::isfinite(x[i]) ? x[i] * x[i] : 0;
    const int64_t hot = row * dk + context.random.fork(kOneHot).below(row, dk);
    for (int64_t i = row * dk; i < (row + 1) * dk; ++i)
      x.set(i, is_one_hot ? (i == hot ? 1 : 0) : squares > 0 ? x[i] / std::sqrt(squares) : x[i]);
  });
}

void make_values(Tensor& x, const InputContext& context) {
  if (context.values.name == kOneHot) return fill_values(x, {"integers"}, context.random);
  fill_from_class(x, context,
                  {.tiny_exponent = -100, .huge_exponent = context.c.is("dtype", "f16") ? 8 : 50});
}

/// Mostly near 1, or the old state would never matter.
void make_decays(Tensor& g, const InputContext& context) {
  if (context.c.is("gates", "raw")) return fill_values(g, {}, context.random);
  if (context.values.name == kOneHot) return;
  const Random sizes = context.random.fork("sizes");
  parallel_for(g.size(), [&](int64_t i) {
    const int exponent = sizes.below(2 * i, 64) == 0 ? 6 : -2 - static_cast<int>(sizes.below(2 * i + 1, 8));
    g.set(i, -context.random.uniform(i) * power_of_two(exponent));
  });
}

void make_beta(Tensor& beta, const InputContext& context) {
  if (context.c.is("gates", "raw")) return fill_values(beta, {}, context.random);
  const double largest = context.random.fork("largest").below(0, 4) == 3 ? 1.9 : 1;
  parallel_for(beta.size(), [&](int64_t i) {
    const double uniform = context.random.uniform(i);
    beta.set(i, context.values.name == kOneHot ? (uniform < 0.25 ? 0 : 1) : uniform * largest);
  });
}

void make_per_head(Tensor& x, const InputContext& context) {
  for (int64_t i = 0; i < x.size(); ++i) x.set(i, context.random.normal(i) - 1.5);
}

TensorSpecs recurrence_tensors(const Case& c) {
  using enum DType;
  const DType dtype = c.dtype("dtype");
  const DimExpr t = c.dim("t"), hv = c.dim("hv"), dk = c.dim("dk"), dv = c.dim("dv"),
                slots = c.dim("num_slots");
  const DimExprs state_axes =
      c.is("state_layout", "k_last") ? DimExprs{slots, hv, dv, dk} : DimExprs{slots, hv, dk, dv};
  const TensorSpec state = made_by(make_values, input("state", c.dtype("state_dtype"), state_axes));
  TensorSpecs specs = {
      made_by(make_vectors, input("q", dtype, {t, c.dim("hk"), dk})),
      made_by(make_vectors, input("k", dtype, {t, c.dim("hk"), dk})),
      made_by(make_values, input("v", dtype, {t, hv, dv})),
      made_by(make_decays, input("g", f32, c.is("decay", "channel") ? DimExprs{t, hv, dk} : DimExprs{t, hv})),
      made_by(make_beta, input("beta", c.dtype("beta_dtype"), {t, hv})),
      state};
  for (const TensorSpec& spec : sequence_tensors(c)) specs.push_back(spec);
  specs.push_back(optional(made_by(make_per_head, input("skip", f32, {hv}))));
  if (c.is("gates", "raw")) {
    for (const char* name : {"a_log", "dt_bias"})
      specs.push_back(made_by(make_per_head, input(name, f32, {hv})));
  }
  specs.push_back(output("o", dtype, {t, hv, dv}));
  specs.push_back(updated(state));
  return specs;
}

void check_recurrence_inputs(const Case& c, const Tensors& inputs) {
  check_sequences(c, inputs);
  const Tensor& g = inputs.at("g");
  for (int64_t i = c.is("gates", "raw") ? g.size() : 0; i < g.size(); ++i) {
    if (g[i] > 0)
      c.reject(fmt::format("g is the log of a decay and must be at most 0, got g{} = {}",
                           format_shape(unravel(i, g.shape())), g[i]));
  }
}

std::vector<Param> recurrence_params() {
  using enum DType;
  return sequence_params(
      {param::dim("hv").at_least(1).by_default(1).trying({1, 1, 2, 3, 4, 6}),
       param::dim("hk").at_least(1).by_default_as("hv").trying(
           [](const Case& c) { return ValueList{1, c["hv"], c["hv"] % 2 == 0 ? c["hv"] / 2 : c["hv"]}; }),
       param::dim("dk").at_least(1), param::dim("dv"), param::dtype("dtype", kFloatDTypes),
       param::dtype("beta_dtype", kFloatDTypes).by_default_as("dtype").one_of([](const Case& c) {
         return ValueList{c.text("dtype"), "f32"};
       }),
       param::dtype("state_dtype", {f32, bf16}), param::choice("rule", {"delta", "plain"}),
       param::choice("decay", {"head", "channel"}),
       param::real("scale", 1)
           .by_default(
               [](const Case& c) { return Value(rn_f32(1 / std::sqrt(static_cast<double>(c["dk"])))); })
           .trying([](const Case& c) { return ValueList{c.op->param("scale").fallback(c), 1.0}; }),
       param::choice("state_layout", {"k_first", "k_last"}), param::flag("l2norm", false),
       param::choice("gates", {"given", "raw"})});
}

constexpr const char* kInPlace = " state_out.alias=state";

}  // namespace

Op declare_causal_conv1d() {
  const std::string mamba = std::string("c=5376 dtype=bf16 activation=silu bias.present=true") + kInPlace;
  return {
      .name = "causal_conv1d",
      .summary = "Short causal convolution of each channel, continued from a cached state",
      .params = sequence_params(
          {param::dim("c"), param::integer("w", 4).at_least(1).at_most(4096).trying({4, 4, 4, 1, 2, 3, 5, 9}),
           param::dtype("dtype", kFloatDTypes), param::choice("activation", {"none", "silu"})}),
      .tensors = convolution_tensors,
      .check_inputs = check_sequences,
      .reference = causal_conv1d_reference,
      // The usual four taps count as one element.
      .work = [](const Case& c) { return work_of_terms(c, {"t", "c", "w"}) / 4; },
      .value_classes = common_classes_and({kBalanced}),
      .golden_cases =
          {"t=0 c=3", "t=19 c=9 values=normal:1",
           "t=12 b=5 num_slots=7 c=8 dtype=bf16 activation=silu bias.present=true has_state.present=true "
           "cu_seqlens.data=0,1,1,3,10,12 slots.data=6,0,2,3,-1 state_out.alias=state values=normal:2",
           "t=4 b=4 c=17 w=3 dtype=f16 x.strides=1,4 values=balanced:3",
           "t=15 b=2 c=5 w=9 bias.present=true weight.offset=1 values=special:4",
           "t=6 c=4 w=1 values=outliers:5"},
      .verify_cases =
          {"t=3 b=3 c=40 dtype=bf16 state.strides=1073741832,3,1 state_out.alias=state values=balanced:0"},
      .bench_cases = {"t=8192 b=4 values=balanced " + mamba + " vs copy", "t=2048 b=4 " + mamba + " vs copy",
                      "t=256 b=256 values=balanced " + mamba + " vs copy"},
      .model_cases = {{"Mamba-2 2.7B prefill", "t=2048 b=4 " + mamba},
                      {"Mamba-2 2.7B decode", "t=64 b=64 num_slots=128 values=balanced:0 " + mamba}},
      .signature = {"x", "weight", "state", "cu_seqlens", "slots", "bias", "has_state"},
  };
}

Op declare_linear_recurrence() {
  const std::string qwen = std::string("hv=32 hk=16 dk=128 dv=128 dtype=bf16 l2norm=true") + kInPlace;
  const std::string mamba =
      std::string("hv=80 hk=1 dk=128 dv=64 dtype=bf16 rule=plain scale=1 skip.present=true") + kInPlace;
  return {
      .name = "linear_recurrence",
      .summary = "Gated linear attention with a cached state: Gated DeltaNet, KDA and Mamba-2",
      .params = recurrence_params(),
      .check_params =
          [](const Case& c) {
            c.require(c["hv"] % c["hk"] == 0, "hk must divide hv={}, got {}", c["hv"], c["hk"]);
          },
      .tensors = recurrence_tensors,
      .check_inputs = check_recurrence_inputs,
      .reference = linear_recurrence_reference,
      .flops =
          [](const Case& c) {
            return 7 * static_cast<double>(c["t"]) * static_cast<double>(c["hv"]) *
                   static_cast<double>(c["dk"]) * static_cast<double>(c["dv"]);
          },
      // The reference takes each token by itself.
      .work =
          [](const Case& c) {
            return 4 * c.flops() + 4096 * static_cast<double>(c["t"]) * static_cast<double>(c["hv"]);
          },
      .value_classes = common_classes_and({kBalanced, kOneHot}),
      .golden_cases =
          {"t=0 dk=2 dv=3", "t=40 dk=16 dv=5 values=normal:1",
           "t=9 b=4 num_slots=5 hv=4 hk=2 dk=5 dv=3 dtype=bf16 l2norm=true gates=raw has_state.present=true "
           "cu_seqlens.data=0,1,1,8,9 slots.data=4,0,2,-1 state_out.alias=state values=normal:2",
           "t=3 b=3 hv=2 dk=9 dv=4 decay=channel state_layout=k_last state_dtype=bf16 values=balanced:3",
           "t=11 b=2 hv=3 hk=1 dk=4 dv=6 dtype=f16 beta_dtype=f32 rule=plain scale=1 skip.present=true "
           "v.offset=1 values=outliers:4",
           "t=30 dk=4 dv=3 dtype=bf16 values=one_hot:5",
           "t=37 b=2 dk=16 dv=8 dtype=bf16 l2norm=true cu_seqlens.data=0,34,37 values=normal:6"},
      .verify_cases = {"t=1024 dk=64 dv=16 values=normal:1",
                       "t=5 dk=700 dv=3 state_dtype=bf16 decay=channel"},
      .bench_cases = {"t=64 b=64 gates=raw state_layout=k_last values=balanced " + qwen + " vs copy",
                      "t=64 b=64 state_dtype=bf16 decay=channel values=balanced " + qwen + " vs copy",
                      "t=32 b=32 state_layout=k_last values=balanced " + mamba + " vs copy",
                      "t=2048 b=4 values=balanced " + qwen + " vs fla", "t=4096 " + qwen + " vs fla",
                      "t=2048 b=2 values=balanced " + mamba + " vs fla"},
      .model_cases = {{"Qwen3-Next decode",
                       "t=16 b=16 gates=raw state_layout=k_last values=balanced:0 " + qwen},
                      {"Qwen3-Next prefill", "t=256 b=2 " + qwen},
                      {"Kimi Linear", "t=256 b=2 hv=32 dk=128 dv=128 dtype=bf16 decay=channel l2norm=true"},
                      {"Mamba-2 2.7B",
                       "t=256 b=2 hv=80 hk=1 dk=128 dv=64 dtype=bf16 rule=plain scale=1 skip.present=true"}},
      .signature = {"q", "k", "v", "g", "beta", "state", "cu_seqlens", "slots", "has_state", "skip", "a_log",
                    "dt_bias"},
  };
}

}  // namespace karat
