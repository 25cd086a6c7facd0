#include "reference/ops/attention/attention_plan.h"

#include <numeric>

#include "reference/model/sampling.h"

namespace karat {
namespace {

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
  const auto norm = [&](const std::string& name, const RowMap& map, int64_t head, bool& has_non_finite) {
    return largest_norm(problem.vectors(name, map, n, head), problem.tokens(map, n).length, has_non_finite);
  };
  Norms norms;
  norms.k = norm(problem.k.tensor, problem.k, kv_head, norms.has_non_finite_scores);
  norms.v = norm(problem.v.tensor, problem.v, kv_head, norms.has_non_finite_v);
  const int64_t heads = problem.queries(n).length > 0 ? problem.group : 0;
  for (int64_t a = kv_head * problem.group; a < kv_head * problem.group + heads; ++a) {
    norms.q = std::max(norms.q, norm(problem.q.tensor, problem.q, a, norms.has_non_finite));
    if (has_invalid_bias(problem, model, n, a)) norms.has_non_finite_scores = true;
    if (!problem.inputs.contains("dout")) continue;
    norms.o = std::max(norms.o, norm("o", problem.o, a, norms.has_non_finite));
    norms.dout = std::max(norms.dout, norm("dout", problem.o, a, norms.has_non_finite));
    if (has_invalid_lse(problem, n, a)) norms.has_non_finite = true;
  }
  // A kernel forms these products for hidden pairs too, and 0 times infinity is NaN.
  const double products = 2 * std::max(std::abs(problem.scale), 1.0) *
                          (norms.q * norms.k + norms.dout * (problem.kept_factor * norms.v + norms.o));
  if (model.may_overflow(products)) norms.has_non_finite_scores = true;
  if (norms.has_non_finite_scores || norms.has_non_finite_v) norms.has_non_finite = true;
  return norms;
}

}  // namespace

double largest_norm(const Vectors& vectors, int64_t count, bool& has_others) {
  std::vector<double> values(vectors.width);
  double largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double factor = vectors.read(i, values.data());
    const double squares =
        std::transform_reduce(values.begin(), values.end(), values.begin(), 0.0) * factor * factor;
    if (std::isfinite(squares)) largest = std::max(largest, squares);
    has_others = has_others || !std::isfinite(squares);
  }
  return std::sqrt(largest);
}

Indices Block::below(int64_t length) const {
  return {positions.begin(), std::lower_bound(positions.begin(), positions.end(), length)};
}

Plan::Plan(const AttentionCase& problem, const Model& model, double effort)
    : problem_(problem), random_(sampling_stream(problem.c, problem.inputs)), norms_(problem.b * problem.hk) {
  const int64_t count = std::ssize(norms_);
  const int64_t elements = count_elements(problem.q.shape) + count_elements(problem.k.shape);
  parallel_for(count, elements / std::max<int64_t>(count, 1),
               [&](int64_t i) { norms_[i] = measure(problem, model, i / problem.hk, i % problem.hk); });
  for (const Norms& each : norms_) {
    largest_.has_non_finite = largest_.has_non_finite || each.has_non_finite;
    if (each.has_non_finite) continue;
    for (const auto member : {&Norms::q, &Norms::k, &Norms::v, &Norms::o, &Norms::dout})
      largest_.*member = std::max(largest_.*member, each.*member);
  }
  for (int64_t n = 0; n < problem.b; ++n) cost_ += problem.band(n).pairs();
  cost_ *= effort * static_cast<double>(problem.h * (problem.q.width() + problem.v.width()));
  // The scan that goes with a sample could not judge results that may be NaN.
  if (!largest_.has_non_finite) run_ = sampling_run(cost_, model.sampling_threshold);
}

/// Both ends of the sequence, the start and end of its padding, and one position from every run.
Indices Plan::positions(int64_t label, int64_t length, int64_t capacity) const {
  constexpr int64_t kEdge = 3;
  Indices chosen = sample_lines(length, run_, kEdge, random_.fork(label));
  for (const int64_t i : sample_lines(capacity - length, run_, 1, random_.fork(label)))
    chosen.push_back(length + i);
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

}  // namespace karat
