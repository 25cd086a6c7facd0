// The params, tensors, inputs and cases of topk, filter_probs and sample.
#include "reference/ops/op_classes.h"
#include "reference/ops/select/select.h"

namespace karat {
namespace {

constexpr double kMostIndices = INT32_MAX;

void make_starts(Tensor& starts, const InputContext& context) {
  const int64_t n = context.c["n"];
  for (int64_t row = 0; row < starts.size(); ++row)
    set_index(starts, row,
              context.random.below(2 * row, 4) == 0 ? 0 : context.random.below(2 * row + 1, n / 2 + 1));
}

void make_lengths(Tensor& lengths, const InputContext& context) {
  for (int64_t row = 0; row < lengths.size(); ++row) {
    const int64_t room = Window(context.earlier, row, context.c["n"]).length;
    set_index(lengths, row,
              context.random.below(2 * row, 4) == 0 ? room : context.random.below(2 * row + 1, room + 1));
  }
}

/// +infinity lies outside each window.
void make_candidates(Tensor& x, const InputContext& context) {
  fill_from_class(x, context);
  const int64_t n = context.c["n"];
  const bool is_close = context.values.name == kCloseValues;
  parallel_for(n > 0 ? context.c["rows"] : 0, n, [&](int64_t row) {
    const Window window(context.earlier, row, n);
    for (int64_t j = 0, i = row * n; j < n; ++j, ++i) {
      if (is_close) x.set(i, (row % 2 == 0 ? 1 : -1) * (1 + context.random.uniform(i) / 128));
      if (j < window.start || j >= window.start + window.length) x.set(i, kInfinity);
    }
  });
}

void make_table(Tensor& table, const InputContext& context) {
  const int64_t columns = table.shape()[1];
  for (int64_t row = 0; row < table.shape()[0] && columns > 0; ++row) {
    const Shuffle pages(2 * columns + 3, context.random.fork(row));
    for (int64_t j = 0; j < columns; ++j) set_index(table, row * columns + j, pages(j));
  }
}

TensorSpecs topk_tensors(const Case& c) {
  const DimExpr rows = c.dim("rows");
  TensorSpecs specs = {optional(made_by(make_starts, input("starts", DType::i32, {rows}))),
                       optional(made_by(make_lengths, input("lengths", DType::i32, {rows}))),
                       made_by(make_candidates, input("x", c.dtype("dtype"), {rows, c.dim("n")}))};
  if (c.flag("paged"))
    specs.push_back(
        made_by(make_table, input("table", DType::i32, {rows, ceil_div(c.dim("n"), c.dim("page_size"))})));
  specs.push_back(output("indices", DType::i32, {rows, c.dim("k")}));
  if (c.flag("with_values")) specs.push_back(output("values", c.dtype("dtype"), {rows, c.dim("k")}));
  return specs;
}

void check_windows(const Case& c, const Tensors& inputs) {
  const int64_t n = c["n"], page_size = c["page_size"];
  if (inputs.contains("starts"))
    require_indices(c, inputs, "starts", fmt::format("be from 0 to n={}", n),
                    [&](int64_t at) { return at >= 0 && at <= n; });
  const Tensor* table = c.flag("paged") ? &inputs.at("table") : nullptr;
  for (int64_t row = 0, rows = inputs.size() > 1 ? c["rows"] : 0; row < rows; ++row) {
    const Window window(inputs, row, n);
    c.require(window.length >= 0 && window.length <= n - window.start,
              "a window must end within its row, so lengths must be from 0 to {} here, got lengths[{}] = {}",
              n - window.start, row, window.length);
    if (table == nullptr) continue;
    Indices pages = indices_at(*table, row * table->shape()[1], ceil_div(window.length, page_size));
    std::ranges::sort(pages);
    for (size_t j = 0; j < pages.size(); ++j) {
      c.require(pages[j] >= 0 && pages[j] < INT32_MAX / page_size && (j == 0 || pages[j] != pages[j - 1]),
                "the pages of a window must all differ and be from 0 to {}, got {} in row {} of table",
                INT32_MAX / page_size - 1, pages[j], row);
    }
  }
}

/// In the class `repeated`, row 0 stands for every row.
int64_t source_row(const InputContext& context, int64_t row) {
  return context.values.name == kRepeatedRows ? 0 : row;
}

void make_logits(Tensor& logits, const InputContext& context) {
  fill_from_class(logits, context, {.huge_exponent = 10});
  const int64_t v = logits.shape()[1];
  for (int64_t i = v; i < logits.size() && context.values.name == kRepeatedRows; ++i)
    logits.set_code(i, logits.code(i - v));
}

/// The fourth powers of a value class, over their sum. What is not finite counts as 0.
void make_probs(Tensor& probs, const InputContext& context) {
  make_logits(probs, context);
  const int64_t v = probs.shape()[1];
  const auto power = [&](int64_t i) {
    return std::isfinite(probs[i]) ? probs[i] * probs[i] * (probs[i] * probs[i]) : 0;
  };
  parallel_for(probs.shape()[0], v, [&](int64_t row) {
    double total = 0;
    for (int64_t i = row * v; i < (row + 1) * v; ++i) total += power(i);
    for (int64_t i = row * v; i < (row + 1) * v; ++i)
      probs.set(i, total > 0 ? power(i) / total : 1 / static_cast<double>(v));
  });
}

/// An optional input with one of `values` in each row.
TensorSpec per_row(const Case& c, const char* name, DType dtype, std::vector<double> values) {
  TensorSpec spec = optional(input(name, dtype, {c.dim("b")}));
  spec.make = [values = std::move(values)](Tensor& tensor, const InputContext& context) {
    for (int64_t row = 0; row < tensor.size(); ++row)
      tensor.set(row, values[context.random.below(source_row(context, row), std::ssize(values))]);
  };
  return spec;
}

TensorSpecs distribution_tensors(const Case& c) {
  using enum DType;
  const DimExprs axes = {c.dim("b"), c.dim("v")};
  const auto v = static_cast<double>(c["v"]);
  TensorSpecs specs = {made_by(make_probs, input("probs", f32, axes))};
  if (c.is("input", "logits")) {
    specs = {made_by(make_logits, input("logits", c.dtype("dtype"), axes)),
             per_row(c, "temperature", f32, {1, 0.7, 0.25, 1.5})};
  }
  specs.push_back(per_row(c, "top_k", i32, {0, -1, 1, 2, 5, 20, 50, 50, std::floor(v / 2), v - 1, v}));
  specs.push_back(per_row(c, "top_p", f32, {1, 0.95, 0.9, 0.9, 0.8, 0.5, 0.1, 0}));
  specs.push_back(per_row(c, "min_p", f32, {0, 0, 0.001, 0.05, 0.25, 1}));
  return specs;
}

void check_distributions(const Case& c, const Tensors& inputs) {
  const auto require_all = [&](const char* name, const char* rule, double lowest, double highest) {
    if (!inputs.contains(name)) return;
    const Tensor& tensor = inputs.at(name);
    for (int64_t i = 0; i < tensor.size(); ++i) {
      if (tensor[i] >= lowest && tensor[i] <= highest) continue;
      c.reject(fmt::format("{0} must be {1}, got {0}{2} = {3}", name, rule,
                           format_shape(unravel(i, tensor.shape())), tensor[i]));
    }
  };
  for (const char* name : {"probs", "top_p", "min_p"}) require_all(name, "from 0 to 1", 0, 1);
  require_all("temperature", "from 2^-20 to 2^20", 0x1p-20, 0x1p20);
  if (!inputs.contains("probs")) return;
  const Tensor& probs = inputs.at("probs");
  for (int64_t row = 0, v = c["v"]; row < probs.shape()[0]; ++row) {
    double total = 0;
    for (int64_t i = row * v; i < (row + 1) * v; ++i) total += probs[i];
    c.require(std::abs(total - 1) <= 0.01, "each row of probs must sum to 1 within 0.01, got {} in row {}",
              total, row);
  }
}

/// What filter_probs and sample share.
Op with_filters(Op op) {
  const std::vector<Param> shared = {param::dim("b"), param::dim("v").at_least(1).at_most(kMostIndices),
                                     param::choice("input", {"probs", "logits"}),
                                     param::dtype("dtype", kFloatDTypes).only_with("input", {"logits"}),
                                     param::choice("order", {"k_first", "joint"})};
  op.params.insert(op.params.begin(), shared.begin(), shared.end());
  op.check_inputs = check_distributions;
  op.value_classes = common_classes_and({kRepeatedRows});
  const std::string k_and_p = " top_k.present=true top_p.present=true";
  op.golden_cases = {"b=0 v=3",
                     "b=4 v=9 values=normal:1",
                     "b=12 v=70 values=normal:2" + k_and_p,
                     "b=12 v=33 order=joint min_p.present=true probs.offset=1 values=outliers:3" + k_and_p,
                     "b=10 v=21 top_k.present=true values=integers:4",
                     "b=9 v=40 input=logits dtype=bf16 temperature.present=true values=normal:5" + k_and_p,
                     "b=9 v=17 input=logits min_p.present=true logits.strides=1,9 values=special:6"};
  op.verify_cases.push_back("b=3 v=151936 input=logits dtype=bf16 values=outliers:1" + k_and_p);
  op.bench_cases = {"b=64 v=128256" + k_and_p + " vs torch", "b=1 v=128256" + k_and_p + " vs torch",
                    "b=16 v=151936 input=logits dtype=bf16 temperature.present=true" + k_and_p + " vs torch"};
  op.model_cases = {
      {"Llama 3, 64 sequences", "b=64 v=128256" + k_and_p},
      {"Qwen3, from logits", "b=16 v=151936 input=logits dtype=bf16 temperature.present=true" + k_and_p}};
  op.signature = {"probs", "top_k", "top_p", "min_p", "logits", "temperature"};
  return op;
}

}  // namespace

Op declare_topk() {
  const std::string windows = " starts.present=true lengths.present=true";
  return {
      .name = "topk",
      .summary =
          "The indices of each row's k largest elements, optionally in a window and through a page table",
      .params = {param::dim("rows"), param::dim("n").at_most(kMostIndices),
                 param::dim("k")
                     .by_default(1)
                     .at_most(kMostIndices)
                     .trying({0, 1, 1, 2, 3, 5, 8, 8, 20, 32, 50, 64, 257, 2048}),
                 param::dtype("dtype", kFloatDTypes), param::choice("tie", {"any", "lowest", "highest"}),
                 param::flag("sorted", false), param::flag("with_values", false), param::flag("paged", false),
                 param::integer("page_size", 1)
                     .at_least(1)
                     .at_most(1 << 20)
                     .trying({1, 3, 16, 64})
                     .only_with("paged", {"true"})},
      .tensors = topk_tensors,
      .check_inputs = check_windows,
      .reference = topk_reference,
      .check_outputs = check_topk,
      .value_classes = common_classes_and({kCloseValues}),
      .golden_cases = {"rows=0 n=4", "rows=5 n=33 values=normal:1",
                       "rows=4 n=300 k=20 sorted=true with_values=true x.offset=1 values=close:2",
                       "rows=6 n=40 k=7 dtype=bf16 tie=highest with_values=true values=integers:3",
                       "rows=9 n=21 k=8 dtype=f16 tie=lowest values=special:4" + windows,
                       "rows=5 n=50 k=12 paged=true page_size=3 lengths.present=true values=normal:5",
                       "rows=1 n=4 k=6 sorted=true tie=lowest x.data=-0,-inf,0,1"},
      .verify_cases = {"rows=3 n=70001 k=2048 sorted=true values=close:1",
                       "rows=2 n=9000 k=2048 tie=highest values=constant:1"},
      .bench_cases = {"rows=128 n=131072 k=2048 vs torch", "rows=1 n=131072 k=2048 vs torch",
                      "rows=1 n=128256 k=50 dtype=bf16 sorted=true with_values=true vs torch",
                      "rows=4096 n=256 k=8 vs torch"},
      .model_cases = {{"DeepSeek-V3.2 indexer",
                       "rows=64 n=65536 k=2048 lengths.present=true paged=true page_size=64"},
                      {"Llama 3, the 50 likeliest tokens",
                       "rows=64 n=128256 k=50 dtype=bf16 sorted=true with_values=true"},
                      {"Greedy decoding", "rows=64 n=151936 tie=lowest"}},
      .signature = {"x", "starts", "lengths", "table"},
  };
}

Op declare_filter_probs() {
  return with_filters({.name = "filter_probs",
                       .summary = "Top-k, top-p and min-p filtering of probabilities or logits",
                       .tensors =
                           [](const Case& c) {
                             TensorSpecs specs = distribution_tensors(c);
                             specs.push_back(output("out", specs[0].dtype, specs[0].axes, {specs[0].name}));
                             return specs;
                           },
                       .reference = filter_probs_reference,
                       .check_outputs = check_filtered});
}

Op declare_sample() {
  return with_filters(
      {.name = "sample",
       .summary = "Draw a token from each row, after top-k, top-p and min-p",
       .params = {param::integer("seed", 0).trying({0, 0, 1, 12345}),
                  param::integer("offset", 0).trying({0, 0, 4})},
       .tensors =
           [](const Case& c) {
             TensorSpecs specs = distribution_tensors(c);
             specs.push_back(output("ids", DType::i32, {c.dim("b")}));
             return specs;
           },
       .reference = sample_reference,
       .check_outputs = check_draws,
       .verify_cases = {"b=8192 v=12 top_p.present=true top_p.values=repeated:4 values=repeated:1"}});
}

}  // namespace karat
