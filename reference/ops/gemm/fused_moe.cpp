// fused_moe:   out[i] = sum over choices c of weights[i,c] * w2[E] @ gated(w1[E] @ x[i]),   E = ids[i,c] -
// expert_offset
//
// A kernel may round to `dtype` after each product and after the gate. With `requantize` it rounds the gated
// result to e4m3 as well. Its codes follow its own errors, so that counts as noise on the value before it.
#include "reference/ops/gemm/fused_moe.h"

#include "reference/model/product_rows.h"
#include "reference/model/sampling.h"
#include "reference/ops/gemm/epilogue.h"
#include "reference/ops/indices.h"

namespace karat {
namespace {

constexpr int64_t kTile = 256;

/// A part of each of the four arrays.
template <class Part>
Estimates part_of(const Estimates& x, const Part& part) {
  return {x.precision, part(x.value), part(x.bound), part(x.drift), part(x.variance)};
}

void set_block(Estimates& whole, int64_t row, int64_t col, const Estimates& x) {
  for (Doubles Estimates::* array :
       {&Estimates::value, &Estimates::bound, &Estimates::drift, &Estimates::variance})
    (whole.*array).block(row, col, x.rows(), x.cols()) = x.*array;
}

class Layer {
 public:
  Layer(const Case& c, const Tensors& inputs, const Model& model)
      : c_(c),
        inputs_(inputs),
        model_(model),
        dtype_(c.dtype("dtype")),
        f32_(model),
        steps_(model, dtype_),
        activation_(c, steps_),
        n_(c["n"]),
        f_(c["f"]),
        k_(c["k"]) {}

  /// Fills the rows of `out` from `first_row` on with the results of these tokens.
  void expect(std::span<const int64_t> tokens, int64_t first_row, Expectation& out) const {
    const int64_t count = std::ssize(tokens);
    std::map<int64_t, Indices> routes_to;
    for (int64_t route = 0; route < count * k_; ++route) {
      if (const int64_t expert = expert_of(tokens[route / k_], route % k_); expert >= 0)
        routes_to[expert].push_back(route);
    }
    std::vector<std::pair<int64_t, std::span<const int64_t>>> tasks;
    const auto most_rows = static_cast<size_t>(std::clamp<int64_t>((1 << 19) / (f_ + 1), 1, kTile));
    for (const auto& [expert, routes] : routes_to) {
      for (size_t first = 0; first < routes.size(); first += most_rows)
        tasks.emplace_back(expert,
                           std::span(routes).subspan(first, std::min(most_rows, routes.size() - first)));
    }
    Estimates terms = steps_.exact(Doubles::Zero(count * k_, n_));
    parallel_for(std::ssize(tasks), 64 * n_ * (f_ + 1), [&](int64_t task) {
      const auto& [expert, routes] = tasks[task];
      Indices rows;
      Doubles weights(std::ssize(routes), 1), twins(std::ssize(routes), 1);
      for (const int64_t route : routes) {
        const int64_t token = tokens[route / k_], i = std::ssize(rows);
        rows.push_back(token);
        weights(i) = inputs_.at("weights")[token * k_ + route % k_];
        twins(i) = static_cast<double>(std::ranges::ssize(std::ranges::equal_range(
            routes_to.at(expert), route / k_, {}, [&](int64_t other) { return other / k_; })));
      }
      Estimates weighted = weigh(down(expert, gated(expert, rows)), weights);
      weighted.variance.colwise() *= twins.col(0);  // a token's routes to one expert err alike
      for (int64_t i = 0; i < std::ssize(routes); ++i)
        set_block(terms, routes[i], 0,
                  part_of(weighted, [&](const Doubles& x) -> Doubles { return x.row(i); }));
    });
    for_each_block(count, n_ * k_, [&](int64_t first, int64_t end) {
      store(combined(terms, first, end), Lines::rows(first_row + first, first_row + end, n_), out);
    });
  }

 private:
  /// -1 for a route that adds nothing.
  [[nodiscard]] int64_t expert_of(int64_t token, int64_t choice) const {
    const int64_t expert = index_at(inputs_.at("ids"), token * k_ + choice) - c_["expert_offset"];
    return expert >= 0 && expert < c_["e"] ? expert : -1;
  }

  [[nodiscard]] Operand operand(const std::string& name, int64_t block_rows) const {
    const auto matrices = [](const Tensor& tensor) {
      const Shape& shape = tensor.shape();
      return Matrices{&tensor, 0, shape.size() == 3 ? shape[1] * shape[2] : 0, shape.back(), 1};
    };
    if (!inputs_.contains(name + "_scale")) return {.codes = matrices(inputs_.at(name))};
    const auto extent = [](int64_t block) { return block > 0 ? block : kLargestDim; };
    return {matrices(inputs_.at(name)), matrices(inputs_.at(name + "_scale")), extent(block_rows),
            extent(c_["w_block_k"])};
  }

  /// x after a kernel has stored it in `dtype`.
  [[nodiscard]] Estimates stored(const Estimates& x) const {
    const Tolerance& row = model_.tolerances[dtype_];
    const Mask is_open = !(x.most() < 0.99 * row.largest);
    const Doubles error =
        is_open.select(0, x.most() * row.unit + std::max(row.underflow, model_.underflow()));
    return with_noise(unspecified_where(is_open, in(steps_, x)), error);
  }

  [[nodiscard]] Estimates gated(int64_t expert, const Indices& rows) const {
    const Product up = {
        .a = operand("x", 1), .b = operand("w1", c_["w_block_n"]), .terms = n_, .first_group = expert};
    const GateColumns columns(c_, f_);
    Estimates h = steps_.exact(Doubles::Zero(std::ssize(rows), f_));
    for (int64_t first = 0; first < f_; first += kTile) {
      Indices activated_rows, linear_rows;
      for (int64_t j = first; j < std::min(first + kTile, f_); ++j) {
        activated_rows.push_back(columns.activated(j));
        linear_rows.push_back(columns.linear(j));
      }
      const auto sums = [&](const Indices& of) { return stored(estimate_sums(up, rows, of, f32_, dtype_)); };
      set_block(
          h, 0, first,
          stored(activated(c_, activation_, sums(activated_rows)) * activation_.linear(sums(linear_rows))));
    }
    return c_.flag("requantize") && f_ > 0 ? quantized(std::move(h)) : h;
  }

  /// A scale may be twice the block's amax / 448, if it is rounded up to a power of two.
  [[nodiscard]] Estimates quantized(Estimates h) const {
    constexpr double kAmaxFloor = 1e-4;
    const Tolerance& codes = model_.tolerances[DType::e4m3];
    const int64_t block = c_["w_block_k"] > 0 ? c_["w_block_k"] : f_;
    const Doubles sizes = h.bound.isFinite().select(h.most(), 0);
    Doubles error = sizes * codes.unit;
    for (int64_t first = 0; first < f_; first += block) {
      const int64_t width = std::min(block, f_ - first);
      const Eigen::ArrayXd amax = sizes.middleCols(first, width).rowwise().maxCoeff().max(kAmaxFloor);
      error.middleCols(first, width).colwise() += amax * (2 * codes.underflow / codes.largest);
    }
    return with_noise(std::move(h), error);
  }

  [[nodiscard]] Estimates down(int64_t expert, const Estimates& h) const {
    const Product product = {.b = operand("w2", c_["w_block_n"]), .terms = f_, .first_group = expert};
    const bool is_quantized = c_.flag("requantize");
    const DType operands = is_quantized ? DType::e4m3 : dtype_;
    ProductRules rules = rules_of(product, operands, model_, dtype_);
    rules.weight_unit = rules.coarsest_unit = model_.tolerances[operands].unit;
    const double largest_code = is_quantized ? format_of(operands).largest : 1;
    const double largest_weight = is_quantized ? kInfinity : model_.tolerances[dtype_].largest;
    const Eigen::ArrayXd totals = h.most().rowwise().sum();
    Estimates y = f32_.exact(Doubles::Zero(h.rows(), n_));
    for (int64_t col = 0; col < n_; col += kTile) {
      const Indices cols = index_range(col, std::min(col + kTile, n_));
      OperandReader w2(product, product.b, cols, model_);
      ProductSum sums(f32_, rules, h.rows(), std::ssize(cols));
      for (int64_t first = 0; first < f_; first += OperandReader::kTerms) {
        const int64_t count = std::min(OperandReader::kTerms, f_ - first);
        sums.add(part_of(h, [&](const Doubles& x) -> Doubles { return x.middleCols(first, count); }),
                 w2.read(first));
      }
      Estimates tile = sums.result();
      // Codes and scales may meet in any order.
      for (int64_t at = 0; at < tile.value.size(); ++at) {
        const RowRange& range = w2.ranges()[at % tile.cols()];
        const double factor =
            largest_code * std::max(range.largest_code, 1.0) * std::max(range.largest_scale, 1.0);
        if (model_.may_overflow(totals(at / tile.cols()) * factor) ||
            range.largest_code * range.largest_scale > largest_weight) {
          tile.leave_unspecified(at);
        } else if (has_scaled_weights(c_)) {
          const double lost = 2 * model_.underflow() * static_cast<double>(f_) * factor;
          tile.bound(at) += lost;
          tile.drift(at) += lost;
        }
      }
      set_block(y, 0, col, tile);
    }
    return y;
  }

  /// The one rounding may come before the weight or after it.
  [[nodiscard]] Estimates weigh(const Estimates& y, const Doubles& weights) const {
    const Estimates factor = rounded(steps_.exact(weights));
    return either(stored(y) * factor, stored(in(steps_, y) * factor));
  }

  /// Adds up the terms of some tokens, in any order. Atomic additions round every partial sum to `dtype`.
  [[nodiscard]] Estimates combined(const Estimates& terms, int64_t first, int64_t end) const {
    const bool is_narrow = model_.allows(Allowance::narrow_partial_sums) || steps_.dtype != DType::f32;
    const Tolerance& partial = model_.tolerances[is_narrow ? dtype_ : DType::f32];
    const auto add_up = [&](const auto& x) {
      Doubles sums(end - first, n_);
      for (int64_t i = first; i < end; ++i) sums.row(i - first) = x.middleRows(i * k_, k_).colwise().sum();
      return sums;
    };
    const auto additions = static_cast<double>(k_);
    const Doubles sizes = add_up(terms.most());
    const Doubles rounding = partial.unit * sizes + model_.underflow();
    Estimates total = part_of(terms, add_up);
    total.bound += additions * rounding;
    total.variance += additions / 4 * rounding.square();
    // Equal terms are rounded alike.
    total.drift += (additions - 1) / 2 * partial.unit * total.value.abs();
    return unspecified_where(!(sizes < 0.99 * partial.largest), exact_where(sizes == 0, std::move(total)));
  }

  const Case& c_;
  const Tensors& inputs_;
  const Model& model_;
  DType dtype_;
  Precision f32_, steps_;
  Activation activation_;
  int64_t n_, f_, k_;
};

}  // namespace

void fused_moe_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const int64_t t = c["t"], n = c["n"];
  Indices tokens = index_range(0, n > 0 ? t : 0);
  if (const double cost = c.flops() / 2; cost > model.sampling_threshold) {
    constexpr int64_t kEdge = 4;
    tokens = sample_lines(t, sampling_run(cost, model.sampling_threshold), kEdge, sampling_stream(c, inputs));
    expected.at("out").sampled_rows = tokens;
    expected.at("out").sampled_cols = index_range(0, n);
  }
  Expectation& out = bounded_sum(expected, "out");
  const Layer layer(c, inputs, model);
  const int64_t batch = std::max<int64_t>((1 << 22) / std::max<int64_t>(n * c["k"], 1), 1);
  for (int64_t first = 0; first < std::ssize(tokens); first += batch)
    layer.expect(std::span(tokens).subspan(first, std::min(batch, std::ssize(tokens) - first)), first, out);
}

}  // namespace karat
