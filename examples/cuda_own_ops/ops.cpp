// Four ops that are not in the catalogue. Each reference gives every element a value, and a bound on how far
// a correct f32 kernel may be from it before the output is rounded.
#include <karat/own_op.h>

#include <cmath>

namespace {

using namespace karat;

Expectation& start_output(Expected& expected, const char* name) {
  Expectation& output = expected.at(name);
  output.make_bounded();
  output.add_states();
  return output;
}

/// `peak` is the largest intermediate. Where it may overflow, or is NaN, any result is accepted.
void expect(Expectation& output, int64_t i, double value, double bound, double peak, const Model& model) {
  output.value[i] = value;
  output.bound[i] = bound;
  if (model.may_overflow(peak)) output.state[i] = State::unspecified;
}

// rope: elements p and p + pairs of each head, (a, b), become (a cos - b sin, a sin + b cos).

TensorSpecs rope_tensors(const Case& c) {
  const Shape shape = {c["tokens"], c["heads"], 2 * c["pairs"]};
  TensorSpecs specs = {input("x", c.dtype("dtype"), shape)};
  for (const char* table : {"cos", "sin"}) {
    specs.push_back(input(table, DType::f32, {c["tokens"], c["pairs"]}));
    specs.back().make = [](Tensor& tensor, const Making& making) {
      for (int64_t i = 0; i < tensor.size(); ++i) tensor.set(i, 2 * making.random.uniform(i) - 1);
    };
  }
  specs.push_back(output("y", c.dtype("dtype"), shape, {"x"}));
  return specs;
}

void rope_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const Tensor& x = inputs.at("x");
  const Tensor& cos = inputs.at("cos");
  const Tensor& sin = inputs.at("sin");
  Expectation& y = start_output(expected, "y");
  const auto expect_sum = [&](int64_t i, double first, double second) {
    const double size = std::abs(first) + std::abs(second);
    expect(y, i, first + second, 3 * (model.unit() * size + model.underflow()), size,
           model);  // three roundings
  };
  const int64_t heads = c["heads"];
  const int64_t pairs = c["pairs"];
  for (int64_t head = 0; head < c["tokens"] * heads; ++head) {
    for (int64_t p = 0; p < pairs; ++p) {
      const int64_t a = 2 * pairs * head + p;
      const int64_t angle = head / heads * pairs + p;
      expect_sum(a, x[a] * cos[angle], -x[a + pairs] * sin[angle]);
      expect_sum(a + pairs, x[a] * sin[angle], x[a + pairs] * cos[angle]);
    }
  }
}

// cross_entropy, per row: loss = log(sum of exp(logits)) - logits[target], or 0 where the target is negative.

TensorSpecs cross_entropy_tensors(const Case& c) {
  TensorSpec logits = input("logits", c.dtype("dtype"), {c["rows"], c["classes"]});
  logits.magnitudes.huge_exponent = 16;
  TensorSpec target = input("target", DType::i32, {c["rows"]});
  target.make = [](Tensor& tensor, const Making& making) {
    for (int64_t i = 0; i < tensor.size(); ++i) {
      const bool is_ignored = making.random.below(2 * i, 8) == 0;
      tensor.set(
          i, is_ignored ? -100 : static_cast<double>(making.random.below(2 * i + 1, making.c["classes"])));
    }
  };
  return {logits, target, output("loss", DType::f32, {c["rows"]})};
}

void check_targets(const Case& c, const Tensors& inputs) {
  const Tensor& target = inputs.at("target");
  for (int64_t i = 0; i < target.size(); ++i) {
    c.require(target[i] < static_cast<double>(c["classes"]), "a target must be below classes={}, got {}",
              c["classes"], target[i]);
  }
}

void cross_entropy_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const Tensor& logits = inputs.at("logits");
  const Tensor& target = inputs.at("target");
  Expectation& loss = start_output(expected, "loss");
  const int64_t classes = c["classes"];
  for (int64_t row = 0; row < target.size(); ++row) {
    if (target[row] < 0) {
      expect(loss, row, 0, 0, 0, model);
      continue;
    }
    const int64_t start = row * classes;
    double largest = -kInfinity;
    for (int64_t i = 0; i < classes; ++i) largest = std::max(largest, logits[start + i]);
    double sum = 0;
    for (int64_t i = 0; i < classes; ++i) sum += std::exp(logits[start + i] - largest);
    const double chosen = logits[start + static_cast<int64_t>(target[row])];
    // The logarithm makes the sum's relative error an absolute one. Then come its own error and two
    // additions.
    const double size = std::abs(largest) + std::abs(chosen) + std::log(sum);
    const double sum_error = model.sum(classes) + model.function() + model.unit() * std::log(classes);
    const double bound = sum_error + model.function() * std::log(sum) + 2 * model.unit() * size;
    expect(loss, row, largest - chosen + std::log(sum), bound, size, model);
  }
}

// add_rmsnorm, per row: sum = x + residual, rounded to the dtype;  y = sum / sqrt(mean(sum^2) + epsilon) *
// gain.

TensorSpecs add_rmsnorm_tensors(const Case& c) {
  const DType dtype = c.dtype("dtype");
  const Shape shape = {c["rows"], c["cols"]};
  TensorSpecs specs = {input("x", dtype, shape), input("residual", dtype, shape),
                       input("gain", dtype, {c["cols"]}), output("sum", dtype, shape, {"residual"}),
                       output("y", dtype, shape, {"x"})};
  specs[0].magnitudes.huge_exponent = specs[1].magnitudes.huge_exponent = 40;  // squares have to fit in f32
  return specs;
}

void add_rmsnorm_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const Tensor& x = inputs.at("x");
  const Tensor& residual = inputs.at("residual");
  const Tensor& gain = inputs.at("gain");
  Tensor& sum = expected.at("sum").make_exact();
  for (int64_t i = 0; i < sum.size(); ++i) sum.set(i, x[i] + residual[i]);

  Expectation& y = start_output(expected, "y");
  const int64_t cols = c["cols"];
  // The root halves the error of the sum of squares. The mean, the epsilon and two products round once each.
  const double relative = model.sum(cols) / 2 + model.function() + 4 * model.unit();
  for (int64_t start = 0; start < sum.size(); start += cols) {
    double squares = 0;
    for (int64_t i = 0; i < cols; ++i) squares += sum[start + i] * sum[start + i];
    const double scale = 1 / std::sqrt(squares / static_cast<double>(cols) + c.real("epsilon"));
    for (int64_t i = 0; i < cols; ++i) {
      const double value = sum[start + i] * scale * gain[i];
      const double underflow = (1 + scale + std::abs(gain[i])) * model.underflow();
      expect(y, start + i, value, relative * std::abs(value) + underflow, squares + std::abs(value), model);
    }
  }
}

// greedy_step, per row: token = the index of a largest logit, any one;  history[slot] = token, in place.

TensorSpecs greedy_step_tensors(const Case& c) {
  TensorSpec slots = input("slots", DType::i32, {c["rows"]});
  slots.make = [](Tensor& tensor, const Making& making) {
    const Shuffle shuffle(making.c["rows"] + making.c["spare"], making.random);
    for (int64_t i = 0; i < tensor.size(); ++i) set_index(tensor, i, shuffle(i));
  };
  const TensorSpec history = input("history", DType::i32, {c.dim("rows") + c.dim("spare")});
  return {input("logits", c.dtype("dtype"), {c["rows"], c["classes"]}), slots, history,
          output("token", DType::i32, {c["rows"]}), updated(history)};
}

void check_slots(const Case& c, const Tensors& inputs) {
  const Objection wrong =
      check_distinct(indices_at(inputs.at("slots"), 0, c["rows"]), inputs.at("history").size());
  c.require(!wrong, "slots must all differ and lie in history, but {}", wrong.value_or(""));
}

/// What follows from the kernel's choice is only marked as written. The rest of the history keeps its bits.
void greedy_step_reference(const Case& c, const Tensors& inputs, const Model& /*model*/, Expected& expected) {
  Expectation &token = expected.at("token"), &history = expected.at("history_out");
  token.make_exact();
  token.add_states(State::written);
  begin_update("history", inputs, expected);
  history.add_states();
  for (int64_t row = 0; row < c["rows"]; ++row)
    history.state[index_at(inputs.at("slots"), row)] = State::written;
}

Objection check_tokens(const Case& c, const Tensors& inputs, const Tensors& outputs, const Model& /*model*/) {
  const Tensor& logits = inputs.at("logits");
  for (int64_t row = 0; row < c["rows"]; ++row) {
    std::vector<Interval> scores;  // a NaN is neither above nor below any other
    for (int64_t i = row * c["classes"]; i < (row + 1) * c["classes"]; ++i)
      scores.push_back({logits[i], logits[i]});
    const Indices token = indices_at(outputs.at("token"), row, 1);
    if (Objection wrong = check_largest(scores, token, Ranking::unordered)) return wrong;
    if (index_at(outputs.at("history_out"), index_at(inputs.at("slots"), row)) != token[0])
      return "the history does not have the token of row " + std::to_string(row);
  }
  return std::nullopt;
}

}  // namespace

void karat_declare_ops(std::vector<Op>& ops) {
  const Param dtype = param::dtype("dtype", kFloatDTypes);
  ops.push_back({.name = "rope",
                 .summary = "Rotary position embedding",
                 .params = {param::dim("tokens"), param::dim("heads"), param::dim("pairs"), dtype},
                 .tensors = rope_tensors,
                 .reference = rope_reference,
                 .golden_cases = {"tokens=5 heads=3 pairs=32 dtype=bf16"}});
  ops.push_back({.name = "cross_entropy",
                 .summary = "Softmax cross-entropy of each row",
                 .params = {param::dim("rows"), param::dim("classes").at_least(1), dtype},
                 .tensors = cross_entropy_tensors,
                 .check_inputs = check_targets,
                 .reference = cross_entropy_reference,
                 .golden_cases = {"rows=9 classes=1000 dtype=bf16"}});
  ops.push_back({.name = "add_rmsnorm",
                 .summary = "Residual addition and rmsnorm",
                 .params = {param::dim("rows"), param::dim("cols").at_least(1), dtype,
                            param::real("epsilon", 1e-6).at_least(1e-20).trying({1e-5, 1e-6})},
                 .tensors = add_rmsnorm_tensors,
                 .reference = add_rmsnorm_reference,
                 .golden_cases = {"rows=4 cols=520 dtype=bf16 sum.alias=residual y.alias=x"}});
  ops.push_back(
      {.name = "greedy_step",
       .summary = "Choose each row's likeliest token, and note it in a history",
       .params = {param::dim("rows"), param::dim("classes").at_least(1), param::dim("spare"), dtype},
       .tensors = greedy_step_tensors,
       .check_inputs = check_slots,
       .reference = greedy_step_reference,
       .check_outputs = check_tokens});
}
