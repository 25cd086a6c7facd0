#include "reference/ops/attention/attention_results.h"

#include <numeric>

namespace karat {
namespace {

/// Infinite if a value is not finite.
double largest_norm(const Vectors& vectors, int64_t count) {
  std::vector<double> values(vectors.width);
  double largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double factor = vectors.read(i, values.data());
    const double squares = std::transform_reduce(values.begin(), values.end(), values.begin(), 0.0);
    largest = std::isnan(squares) ? kInfinity : std::max(largest, squares * factor * factor);
  }
  return std::sqrt(largest);
}

bool has_invalid_bias(const AttentionCase& problem, const Model& model, int64_t n, int64_t a) {
  if (!problem.inputs.contains("bias")) return false;
  const Tensor& bias = problem.inputs.at("bias");
  const Band band = problem.band(n);
  for (int64_t i = 0; i < band.queries; ++i) {
    const int64_t first = problem.bias_row(n, a, i) * bias.shape().back();
    for (int64_t j = first; j < first + band.keys; ++j) {
      const double term = problem.bias_scale * bias[j];
      if (bias[j] == kInfinity || (!(term < 0) && model.may_overflow(2 * term))) return true;
    }
  }
  return false;
}

bool has_invalid_lse(const AttentionCase& problem, int64_t n, int64_t a) {
  const Tensor& lse = problem.inputs.at("lse");
  const Tokens queries = problem.queries(n);
  for (int64_t i = 0; i < queries.length; ++i) {
    if (!(lse[problem.lse.row(n, queries.first_slot + i, a)] < kInfinity)) return true;
  }
  return false;
}

Norms measure(const AttentionCase& problem, const Model& model, int64_t n, int64_t kv_head) {
  const auto norm = [&](const std::string& name, const RowMap& map, int64_t head) {
    return largest_norm(problem.vectors(name, map, n, head), problem.tokens(map, n).length);
  };
  Norms norms = {.k = norm(problem.k.tensor, problem.k, kv_head),
                 .v = norm(problem.v.tensor, problem.v, kv_head)};
  const int64_t heads = problem.queries(n).length > 0 ? problem.group : 0;
  for (int64_t a = kv_head * problem.group; a < kv_head * problem.group + heads; ++a) {
    norms.q = std::max(norms.q, norm(problem.q.tensor, problem.q, a));
    norms.is_spoiled = norms.is_spoiled || has_invalid_bias(problem, model, n, a);
    if (!problem.inputs.contains("dout")) continue;
    norms.o = std::max(norms.o, norm("o", problem.o, a));
    norms.dout = std::max(norms.dout, norm("dout", problem.o, a));
    norms.is_spoiled = norms.is_spoiled || has_invalid_lse(problem, n, a);
  }
  // A kernel forms these products for hidden pairs too, and 0 times infinity is NaN.
  const double products = 2 * std::max(std::abs(problem.scale), 1.0) *
                          (norms.q * norms.k + norms.dout * (problem.kept_factor * norms.v + norms.o));
  norms.is_spoiled = norms.is_spoiled || model.may_overflow(products);
  return norms;
}

}  // namespace

Indices Block::below(int64_t length) const {
  return {positions.begin(), std::lower_bound(positions.begin(), positions.end(), length)};
}

Plan::Plan(const AttentionCase& problem, const Model& model, double effort)
    : problem_(problem), norms_(problem.b * problem.hk) {
  const int64_t count = std::ssize(norms_);
  const int64_t elements = count_elements(problem.q.shape) + count_elements(problem.k.shape);
  parallel_for(count, elements / std::max<int64_t>(count, 1),
               [&](int64_t i) { norms_[i] = measure(problem, model, i / problem.hk, i % problem.hk); });
  for (const Norms& each : norms_) {
    largest_.is_spoiled = largest_.is_spoiled || each.is_spoiled;
    if (each.is_spoiled) continue;
    for (const auto member : {&Norms::q, &Norms::k, &Norms::v, &Norms::o, &Norms::dout})
      largest_.*member = std::max(largest_.*member, each.*member);
  }
  for (int64_t n = 0; n < problem.b; ++n) cost_ += problem.band(n).pairs();
  cost_ *= effort * static_cast<double>(problem.h * (problem.q.width() + problem.v.width()));
  // The scan that goes with a sample could not judge results that may be NaN.
  if (cost_ > model.sampling_threshold && !largest_.is_spoiled)
    run_ = static_cast<int64_t>(std::min(std::ceil(cost_ / model.sampling_threshold), 0x1p40));
}

/// Both ends of the sequence, the start and end of its padding, and one position from every run.
Indices Plan::positions(int64_t label, int64_t length, int64_t capacity) const {
  constexpr int64_t kEdge = 3;
  const Random random(label);
  Indices chosen;
  for (int64_t i = 0; i < capacity; ++i) {
    const bool is_edge = i < kEdge || (i >= length - kEdge && i <= length) || i + 1 == capacity;
    if (run_ == 1 || is_edge || i % run_ == random.below(i / run_, run_)) chosen.push_back(i);
  }
  return chosen;
}

std::vector<Block> Plan::blocks(const RowMap& map, bool by_bias) const {
  const Case& c = problem_.c;
  const int64_t sequences = by_bias && c["bias_b"] == 1 ? problem_.b : 1;
  const int64_t heads = by_bias && c["bias_h"] == 1 ? map.heads : 1;
  std::vector<Block> all;
  for (int64_t n = 0; n < problem_.b; n += sequences) {
    const Tokens tokens = by_bias ? Tokens{0, c["sq"], c["sq"]} : problem_.tokens(map, n);
    const Band band = problem_.band(n);
    for (int64_t head = 0; head < map.heads && tokens.capacity > 0; head += heads) {
      int64_t end = 0;
      for (const int64_t i : positions(n * map.heads + head, tokens.length, tokens.capacity)) {
        // Under a window, sampled positions that lie far apart would share no keys.
        if (i >= end || std::ssize(all.back().positions) == kBlockRows) {
          all.push_back({.sequences = {n, n + sequences}, .heads = {head, head + heads}});
          end = i + std::max(band.most - band.least, 4 * kBlockRows);
        }
        all.back().positions.push_back(i);
      }
    }
  }
  return all;
}

Indices Plan::sampled_rows(const RowMap& map, const std::vector<Block>& blocks) const {
  Indices rows;
  if (!is_sampled()) return rows;
  for (const Block& block : blocks) {
    for (int64_t n = block.sequences.begin; n < block.sequences.end; ++n) {
      const Tokens tokens = problem_.tokens(map, n);
      for (const int64_t i : block.below(tokens.capacity)) {
        for (int64_t head = block.heads.begin; head < block.heads.end; ++head)
          rows.push_back(map.row(n, tokens.first_slot + i, head));
      }
    }
  }
  return rows;
}

void Plan::for_each(const std::vector<Block>& blocks, const std::function<void(const Block&)>& body) const {
  const double share = cost_ / static_cast<double>(run_) / static_cast<double>(blocks.size() + 1);
  parallel_for(std::ssize(blocks), static_cast<int64_t>(std::min(share / 16, 0x1p40)),
               [&](int64_t i) { body(blocks[i]); });
}

void Amax::add(Estimate x) {
  high_ = x.is_unspecified() ? kInfinity : std::max(high_, std::abs(x.value) + x.bound);
  if (x.is_unspecified()) return;
  low_ = std::max(low_, std::abs(x.value) - x.bound);
  value_ = std::max(value_, std::abs(x.value));
}

void Amax::add(const Amax& other) {
  low_ = std::max(low_, other.low_);
  value_ = std::max(value_, other.value_);
  high_ = std::max(high_, other.high_);
}

void Amax::store(Expectation& amax, std::optional<double> limit) const {
  amax.make_bounded();
  amax.add_states();
  const double high = std::max(high_, limit.value_or(0));
  const double value = limit ? (low_ + high) / 2 : value_;
  const Estimate estimate = {value, std::max(high - value, value - low_)};
  (std::isinf(high) ? Estimate::unspecified() : estimate).store(amax, 0);
}

Results::Results(Expected& expected, std::string name, Indices sampled_rows, bool wants_noise_model)
    : expected_(expected), name_(std::move(name)), output_(expected.at(name_)) {
  if (!sampled_rows.empty()) {
    std::sort(sampled_rows.begin(), sampled_rows.end());
    output_.sampled_rows = std::move(sampled_rows);
    output_.sampled_cols.resize(output_.cols());
    std::iota(output_.sampled_cols.begin(), output_.sampled_cols.end(), 0);
  }
  output_.make_bounded();
  output_.add_states();
  if (wants_noise_model) output_.add_noise_model();
  parallel_for(output_.size(), [&](int64_t i) { Noisy{}.store(output_, i); });
}

int64_t Results::start_of(int64_t row) const {
  const Indices& rows = output_.sampled_rows;
  return (rows.empty() ? row : std::lower_bound(rows.begin(), rows.end(), row) - rows.begin()) *
         output_.cols();
}

void Results::store(int64_t row, const std::function<Noisy(int64_t)>& element) const {
  const int64_t start = start_of(row);
  for (int64_t col = 0; col < output_.shape.back(); ++col) element(col).store(output_, start + col);
}

void Results::leave_unspecified(int64_t row) const {
  store(row, [](int64_t) { return Noisy{Estimate::unspecified()}; });
}

void Results::finish(const AttentionCase& problem, const Model& model, double limit) const {
  const double scale = problem.factor(name_ + "_scale");
  if (output_.is_sampled()) output_.magnitude_limit = limit * scale;
  if (!is_fp8(output_.dtype)) return;
  output_.overflow = Overflow::saturate;
  Amax amax;
  for (int64_t i = 0; i < output_.size(); ++i) {
    if (output_.state[i] != State::checked) {
      amax.add(Estimate::unspecified());
      continue;
    }
    // A kernel holds the result in f32, and an unfused one in 16 bits, before it takes the maximum and
    // scales.
    const double held = (2 * model.unit() + model.narrow_unit(DType::bf16)) * std::abs(output_.value[i]);
    amax.add({output_.value[i], output_.bound[i] + held});
    output_.value[i] *= scale;
    output_.bound[i] = (output_.bound[i] + held) * scale;
    if (output_.sigma.empty()) continue;
    output_.drift[i] = (output_.drift[i] + held) * scale;
    output_.sigma[i] *= scale;
  }
  amax.store(expected_.at(name_ + "_amax"), output_.is_sampled() ? std::optional(limit) : std::nullopt);
}

}  // namespace karat
