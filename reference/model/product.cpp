// d = alpha * a * b^T + beta * c + bias, a tile at a time.
#include "reference/model/product.h"

#include "reference/model/product_rows.h"

namespace karat {
namespace {

/// The rows of an operand whose results the expectation describes, and where each lies in its arrays.
struct Selection {
  Indices of_operand;
  Indices of_entries;

  void add(int64_t operand_row, int64_t output_line, const Indices& sample) {
    const auto found = std::lower_bound(sample.begin(), sample.end(), output_line);
    if (!sample.empty() && (found == sample.end() || *found != output_line)) return;
    of_operand.push_back(operand_row);
    of_entries.push_back(sample.empty() ? output_line : found - sample.begin());
  }
  [[nodiscard]] int64_t size() const { return std::ssize(of_operand); }
};

int64_t entries_per_row(const Expectation& d) {
  return d.is_sampled() ? std::ssize(d.sampled_cols) : d.cols();
}

/// What the error arithmetic cannot know of a product's elements: which are exact, and where the order in
/// which a kernel applies scales or rounds to the output dtype decides whether something overflows.
class ProductEnds {
 public:
  ProductEnds(const Product& product, const Model& model, DType result, bool has_addend, bool may_be_exact)
      : model_(model),
        terms_(product.all_terms()),
        may_be_exact_(may_be_exact),
        is_scaled_(product.b.scales.tensor != nullptr),
        has_integers_(is_integer(product.a.codes.tensor->dtype())),
        largest_weight_(is_scaled_ && product.a.scales.tensor == nullptr
                            ? model.tolerances[product.a.codes.tensor->dtype()].largest
                            : kInfinity),
        rules_(rules_of(product, model, result)),
        total_exact_limit_(model.sum_of_products(DType::f32, result, terms_).exact_limit),
        operand_may_vanish_(rules_.operand_underflow > 0 &&
                            format_of(product.a.codes.tensor->dtype()).min_exponent <= -126),
        // Unfused code rounds the product to the output dtype before it adds the addend.
        narrow_(has_addend ? model.narrow_unit(result) : 0),
        narrow_underflow_(has_addend ? model.narrow_underflow(result) : 0),
        largest_partial_sum_(narrow_ > 0 || model.allows(Allowance::narrow_partial_sums)
                                 ? model.tolerances[result].largest
                                 : kInfinity) {}

  [[nodiscard]] const ProductRules& rules() const { return rules_; }

  /// Element i of `d` is `product` plus `addend`, and its terms' sizes add up to `size`.
  void correct(Estimates& d, int64_t i, double product, double addend, double size, const RowRange& a,
               const RowRange& b) const {
    // An infinity that meets a factor which became zero gives NaN. No FP8 code is below 2^-16.
    const bool factor_may_vanish = operand_may_vanish_ || a.smallest_scale * b.smallest_scale < 0x1p-110;
    // As in BLAS, operands under a factor of 0 need not be read.
    const bool may_skip_nan = std::isnan(product) && (a.largest_scale == 0 || b.largest_scale == 0);
    if (may_skip_nan || model_.may_overflow(size) || size > largest_partial_sum_ ||
        (factor_may_vanish && std::isinf(product)) ||
        (is_scaled_ && model_.may_overflow(scaled_intermediate(a, b, terms_))) ||
        b.largest_code * b.largest_scale > largest_weight_ ||
        (has_integers_ && a.largest_code * b.largest_code * static_cast<double>(terms_) >= 0x1p31))
      return d.leave_unspecified(i);
    if (d.bound(i) == 0) return;
    if (may_be_exact_ && a.is_integer && b.is_integer && addend == std::trunc(addend) &&
        size <= exact_limit(a, b) && std::abs(product) * narrow_ <= 1)
      return d.make_exact(i);
    const double error = (is_scaled_ ? scaled_underflow(a, b, terms_, model_) : 0) +
                         narrow_ * (std::abs(product) + d.bound(i)) + narrow_underflow_;
    d.bound(i) += error;
    d.drift(i) += error;
  }

 private:
  /// Only a run of unscaled terms has to fit the FP8 accumulator, unless the whole sum stays there.
  [[nodiscard]] double exact_limit(const RowRange& a, const RowRange& b) const {
    constexpr double kRun = 128;
    const double limit = rules_.error(0).exact_limit;
    const bool runs_are_exact = is_scaled_ && !model_.allows(Allowance::fp8_fast_accum) &&
                                kRun * a.largest_code * b.largest_code <= limit;
    return runs_are_exact ? total_exact_limit_ : limit;
  }

  const Model& model_;
  int64_t terms_;
  bool may_be_exact_, is_scaled_, has_integers_;
  double largest_weight_;  ///< that a kernel can dequantize
  ProductRules rules_;
  double total_exact_limit_;
  bool operand_may_vanish_;
  double narrow_, narrow_underflow_, largest_partial_sum_;
};

/// Up to `side` rows and columns of one product, from these on.
struct Tile {
  const Product* product;
  const Selection *rows, *cols;
  int64_t first_row, first_col, side;
};

/// Each step may be narrowed, and the three terms may come in any order.
Estimates with_epilogue(const Estimates& sums, const Products& products, const Product& product,
                        const std::vector<Doubles>& addends, const Precision& steps) {
  const Model& model = steps.model;
  const Estimates stored = rounded(in(steps, sums));
  // As in BLAS, the operands need not be read if alpha is 0.
  const Estimates scaled = (products.alpha == 0 ? finite(stored) : stored) * products.alpha;
  // A sum of floats may start from an addend, which then takes part in all its roundings.
  const int64_t terms = product.all_terms();
  const SumError error = model.sum_of_products(DType::bf16, steps.dtype, terms);
  const double share = is_integer(product.a.codes.tensor->dtype()) ? model.unit() : error.drift + error.sigma;
  std::vector<Estimates> others;
  for (const Doubles& addend : addends) {
    const bool is_c = others.empty() && products.addend != nullptr;
    const Estimates term = is_c ? steps.exact(addend) * products.beta : rounded(steps.exact(addend));
    others.push_back(with_drift(term, term.value.isFinite().select(share * term.value.abs(), 0)));
  }
  if (others.size() < 2) return others.empty() ? scaled : scaled + others[0];
  return either(either(scaled + others[0] + others[1], scaled + others[1] + others[0]),
                scaled + (others[0] + others[1]));
}

void expect_tile(const Tile& tile, const Products& products, const Model& model, Expectation& output) {
  const Product& product = *tile.product;
  const int64_t m = std::min(tile.side, tile.rows->size() - tile.first_row);
  const int64_t n = std::min(tile.side, tile.cols->size() - tile.first_col);
  const int64_t width = entries_per_row(output);
  const auto for_each_entry = [&](const auto& visit) {
    for (int64_t i = 0; i < m; ++i) {
      const int64_t start = tile.rows->of_entries[tile.first_row + i] * width;
      for (int64_t j = 0; j < n; ++j) visit(i, j, start + tile.cols->of_entries[tile.first_col + j]);
    }
  };
  const auto rows = std::span(tile.rows->of_operand).subspan(tile.first_row, m);
  const auto cols = std::span(tile.cols->of_operand).subspan(tile.first_col, n);
  std::vector<Doubles> addends;
  if (const Tensor* addend = products.addend) {
    Doubles& c = addends.emplace_back(m, n);
    for_each_entry([&](int64_t i, int64_t j, int64_t at) { c(i, j) = (*addend)[output.position(at)]; });
  }
  if (const Tensor* bias = products.bias) {
    Doubles& row = addends.emplace_back(1, n);
    for (int64_t j = 0; j < n; ++j) row(j) = (*bias)[product.first_group * bias->shape().back() + cols[j]];
  }

  const Precision f32(model), steps(model, output.dtype);
  const bool is_one_sum = products.alpha == 1 && products.beta == 1 && products.bias == nullptr &&
                          !is_integer(product.a.codes.tensor->dtype());
  // A kernel may apply alpha to each partial sum, which then rounds.
  int exponent = 0;
  const bool may_be_exact = std::abs(std::frexp(products.alpha, &exponent)) <= 0.5;
  Estimates d = estimate_sums(product, rows, cols, f32, output.dtype,
                              is_one_sum && !addends.empty() ? addends.data() : nullptr, may_be_exact);
  if (!is_one_sum) d = with_epilogue(d, products, product, addends, steps);
  for_each_entry([&](int64_t i, int64_t j, int64_t at) { store(d, i * n + j, output, at); });
}

/// Rows that no product fills are unspecified, and columns that none has are untouched.
void fill_background(const Selection& cols, Expectation& d) {
  const int64_t width = entries_per_row(d);
  std::vector<State> by_column(width, State::untouched);
  for (const int64_t j : cols.of_entries) by_column[j] = State::unspecified;
  parallel_for(d.size() / width, width, [&](int64_t row) {
    std::copy(by_column.begin(), by_column.end(), &d.state[row * width]);
    for (Array<double>* array : {&d.value, &d.bound, &d.drift, &d.sigma})
      std::fill_n(&(*array)[row * width], width, 0);
  });
}

}  // namespace

Estimates estimate_sums(const Product& product, std::span<const int64_t> rows, std::span<const int64_t> cols,
                        const Precision& f32, DType result, const Doubles* addends, bool may_be_exact) {
  const int64_t m = std::ssize(rows), n = std::ssize(cols);
  const ProductEnds ends(product, f32.model, result, addends != nullptr, may_be_exact);
  OperandReader a(product, product.a, rows, f32.model), b(product, product.b, cols, f32.model);
  ProductSum sums(f32, ends.rules(), m, n);
  for (int64_t first = 0; first < product.all_terms(); first += OperandReader::kTerms)
    sums.add(a.read(first), b.read(first));
  const Doubles ab = sums.values();
  if (addends != nullptr) sums.add(*addends);
  Estimates d = sums.result();
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t j = 0, at = i * n; j < n; ++j, ++at)
      ends.correct(d, at, ab(at), addends != nullptr ? (*addends)(at) : 0, sums.sizes()(at), a.ranges()[i],
                   b.ranges()[j]);
  }
  return d;
}

void expect_products(Products products, const Model& model, Expectation& d) {
  std::erase_if(products.parts, [](const Product& part) { return part.rows.empty(); });
  choose_sample(products, model, d);
  d.make_bounded();
  if (d.size() == 0) return;
  d.add_states();
  d.add_noise_model();
  Selection cols;
  for (int64_t j = 0; j < std::ssize(products.columns); ++j) cols.add(j, products.columns[j], d.sampled_cols);
  std::vector<Selection> rows(products.parts.size());
  std::vector<Tile> tiles;
  int64_t filled = 0;
  double cost = 0;
  for (size_t index = 0; index < rows.size(); ++index) {
    const Product& part = products.parts[index];
    for (const int64_t i : part.rows) rows[index].add(i, part.d_row(i), d.sampled_rows);
    const int64_t entries = rows[index].size() * cols.size();
    filled += entries;
    cost += static_cast<double>(entries) * static_cast<double>(part.all_terms() + 8);
    // Each tile reads its operands anew, which larger ones do less often.
    const int64_t side = entries >= 1 << 21 && part.all_terms() > OperandReader::kTerms ? 512 : 256;
    for (int64_t i = 0; i < rows[index].size(); i += side) {
      for (int64_t j = 0; j < cols.size(); j += side)
        tiles.push_back({&part, &rows[index], &cols, i, j, side});
    }
  }
  if (filled < d.size()) fill_background(cols, d);
  parallel_for(std::ssize(tiles), static_cast<int64_t>(cost / static_cast<double>(tiles.size() + 1)),
               [&](int64_t i) { expect_tile(tiles[i], products, model, d); });
}

Magnitudes product_magnitudes(DType result, int64_t terms) {
  const Format& format = format_of(result);
  const int terms_bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(terms)));
  // sum |terms| has to stay inside f32, while a narrower result may overflow now and then.
  const int top = std::min(122 - terms_bits, exponent_of(format.largest) - terms_bits / 2);
  return {.tiny_exponent = (format.min_exponent - terms_bits / 2) / 2, .huge_exponent = top / 2};
}

}  // namespace karat
