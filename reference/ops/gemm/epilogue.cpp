#include "reference/ops/gemm/epilogue.h"

namespace karat {
namespace {

bool has_activation(const Case& c) { return !c.is("kind", "none"); }
bool is_gradient(const Case& c) { return c.is("epilogue", "dact"); }

Estimates sums_at(const Precision& precision, const Expectation& stored, const Lines& lines) {
  Estimates x = precision.exact(Doubles::Zero(lines.count(), lines.length));
  lines.for_each([&](int64_t i, int64_t at) {
    if (stored.state[at] != State::checked) return x.leave_unspecified(i);
    x.value(i) = stored.value[at];
    x.bound(i) = stored.bound[at];
    x.drift(i) = stored.drift[at];
    x.variance(i) = stored.sigma[at] * stored.sigma[at];
  });
  return rounded(std::move(x));
}

/// Gives `d` the sample that follows from that of `pre`.
void follow_sample(const Case& c, const Model& model, const Expectation& pre, Expectation& d) {
  d.sampled_rows = pre.sampled_rows;
  d.sampled_cols = is_gated(c) ? Indices{} : pre.sampled_cols;
  const int64_t n = c["n"];
  const bool is_interleaved = c.is("gate_layout", "interleaved");
  for (const int64_t j : is_gated(c) ? pre.sampled_cols : Indices{}) {
    if (is_gradient(c)) {
      d.sampled_cols.insert(d.sampled_cols.end(),
                            {GateColumns(c, n).activated(j), GateColumns(c, n).linear(j)});
    } else if (is_interleaved ? j % 2 == 0 : j < n / 2) {
      d.sampled_cols.push_back(is_interleaved ? j / 2 : j);
    }
  }
  std::ranges::sort(d.sampled_cols);
  const double most = pre.magnitude_limit;
  const double offset = is_clamped(c) ? std::abs(c.real("offset")) : 0;
  const double largest = 1.1 * most * (is_squared(c) ? most : 1) * (is_gated(c) ? most + offset : 1);
  if (!is_gradient(c) && most < 1e12 && largest < Precision(model, d.dtype).largest)
    d.magnitude_limit = largest;
}

/// A sample of `pre` keeps both columns of a gate, so its arrays have the layout of the whole.
void expect_activated(const Case& c, const Tensors& inputs, const Model& model, const Expectation& pre,
                      Expected& expected) {
  if (pre.is_sampled()) follow_sample(c, model, pre, expected.at("d"));
  Expectation& d = bounded_sum(expected, "d");
  if (d.size() == 0) return;
  const Precision precision(model, d.dtype);
  const Activation f(c, precision);
  const int64_t width = pre.is_sampled() ? std::ssize(pre.sampled_cols) : pre.cols();
  const int64_t items = is_gated(c) && !is_gradient(c) ? width / 2 : width;
  const GateColumns columns(c, items);
  for_each_patch(pre.size() / width, items, [&](const Lines& lines) {
    const Lines a_lines = columns.activated(lines), g_lines = columns.linear(lines);
    if (!is_gradient(c)) {
      const Estimates y = activated(c, f, sums_at(precision, pre, a_lines));
      return store(is_gated(c) ? y * f.linear(sums_at(precision, pre, g_lines)) : y, lines, d);
    }
    const auto saved = [&](const Lines& at) {
      const Tensor& aux = inputs.at("aux");
      Doubles values(at.count(), at.length);
      at.for_each([&](int64_t i, int64_t entry) { values(i) = aux[d.position(entry)]; });
      return precision.exact(std::move(values));
    };
    const Estimates dy = sums_at(precision, pre, lines), a = saved(a_lines);
    if (!is_gated(c)) return store(f.gradient(dy, a), lines, d);
    const Estimates g = saved(g_lines);
    store(f.gradient(dy, a, &g), a_lines, d);
    store(f.linear_gradient(dy, a, g), g_lines, d);
  });
}

}  // namespace

Estimates activated(const Case& c, const Activation& f, const Estimates& x) {
  const bool is_relu = c.is("kind", "relu") || c.is("kind", "reglu"), is_square = is_squared(c);
  const double rate = is_clamped(c) ? c.real("slope") : c.text("kind").starts_with('q') ? 1.702 : 1;
  const double limit = is_clamped(c) ? c.real("limit") : kInfinity;
  // At least the largest |f'| within the bound of x. No smooth kind is steeper than 1.13, or than silu in its
  // tail.
  const Doubles slope =
      (x.value - x.bound).binaryExpr(x.value + x.bound, [&](double low, double high) -> double {
        if (is_square) return 2 * std::max(high, 0.0);
        if (is_relu || low > limit) return is_relu && high > 0 ? 1 : 0;
        const double t = std::max(rate * high, -1000.0);
        return t < -1.3 ? -t / (1 + std::exp(-t)) : std::min(0.5 + 0.8 * std::max(t, 0.0), 1.13);
      });
  const Estimates own = f.value(x.precision->exact(x.value));
  Estimates y = function_of(x, own.value, slope, Doubles::Zero(x.rows(), x.cols()));
  y.bound += own.bound;
  y.drift += own.drift;
  y.variance += own.variance;
  const Mask is_open = !y.bound.isFinite();
  return unspecified_where(is_open, std::move(y));
}

Params epilogue_params() {
  const Names kinds = activation_kinds();
  Names words = {"none"};
  words.insert(words.end(), kinds.begin(), kinds.end());
  const auto is_gapped = [](const Case& c) {
    return c.params.contains("head_left") && c["head_left"] + c["head_right"] > 0;
  };
  const auto tried_kinds = [=](const Case& c) {
    ValueList tried(is_gapped(c) ? 1 : 20, "none");
    for (const std::string& kind : is_gapped(c) ? Names{} : c["n"] % 2 == 0 ? kinds : kPlainKinds)
      tried.emplace_back(kind);
    if (tried.size() > 20 + kPlainKinds.size())
      tried.insert(tried.end(), {"swiglu", kClampedKind, kClampedKind});
    return tried;
  };
  const auto outputs = [](const Case& c) { return is_gradient(c) ? ValueList{0} : ValueList{0, 1}; };
  return Params{
             param::real("alpha", 1).trying({1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.5, -1.7, 0.0123, 0.0}),
             param::real("beta", 1)
                 .by_default([](const Case& c) { return Value(c.flag("accumulate") ? 1.0 : 0.0); })
                 .trying({1.0, 1.0, 1.0, 0.0, -0.75, 2.3})
                 .only_with("accumulate", {"true"}),
             param::dtype("bias_dtype", kFloatDTypes).by_default_as("out_dtype"),
             param::choice("kind", words).trying(tried_kinds),
             param::choice("epilogue", {"act", "dact"})
                 .trying({"act", "act", "dact"})
                 .only_with("kind", kinds),
             param::flag("with_aux", false).one_of(outputs).only_with("kind", kinds),
             relu_nan_param().only_with("kind", {"relu", "srelu", "reglu", "sreglu"})} +
         gate_params();
}

void check_epilogue(const Case& c) {
  c.require(!is_gated(c) || is_gradient(c) || c["n"] % 2 == 0, "kind={} needs an even n, got {}",
            c.text("kind"), c["n"]);
}

void add_epilogue_tensors(const Case& c, TensorSpecs& specs) {
  const TensorSpec pre = specs.back();
  TensorSpec d = pre;
  specs.pop_back();
  if (c.flag("accumulate") && c.real("beta") == 0) {
    specs.back().make = [](Tensor& unread, const InputContext&) {
      parallel_for(unread.size(), [&](int64_t i) { unread.set(i, kNaN); });
    };
  }
  const DimExpr n = c.dim("n");
  specs.push_back(
      input("bias", c.dtype("bias_dtype"), c.params.contains("g") ? DimExprs{c.dim("g"), n} : DimExprs{n}));
  specs.back().optional = true;
  specs.back().magnitudes.huge_exponent = std::min(exponent_of(format_of(d.dtype).largest) - 2, 122);
  if (is_gated(c)) {
    DimExprs axes = d.axes;
    axes.back() = is_gradient(c) ? 2 * n : n / 2;
    d.set_axes(std::move(axes));
    d.may_alias.clear();
  }
  if (is_gradient(c)) {
    specs.push_back(input("aux", d.dtype, d.axes));
    specs.back().magnitudes.huge_exponent = 4;
  }
  specs.push_back(d);
  if (c.flag("with_aux")) specs.push_back(output("aux", pre.dtype, pre.axes));
}

void expect_epilogue(const Case& c, const Tensors& inputs, Products products, const Model& model,
                     Expected& expected) {
  products.alpha = c.real("alpha");
  if (c.real("beta") == 0) {
    products.addend = nullptr;
  } else {
    products.beta = c.real("beta");
  }
  if (inputs.contains("bias")) products.bias = &inputs.at("bias");
  Expectation& d = expected.at("d");
  if (!has_activation(c)) return expect_products(std::move(products), model, d);

  const int64_t n = c["n"];
  if (is_gated(c) && !is_gradient(c)) {
    products.partner = [n, is_interleaved = c.is("gate_layout", "interleaved")](int64_t j) {
      return is_interleaved ? j ^ 1 : (j + n / 2) % n;
    };
  }
  Expectation pre = {.dtype = d.dtype, .shape = d.shape};
  pre.shape.back() = n;
  expect_products(std::move(products), model, pre);
  expect_activated(c, inputs, model, pre, expected);
  if (c.flag("with_aux")) expected.at("aux") = std::move(pre);
}

}  // namespace karat
