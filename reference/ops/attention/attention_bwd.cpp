// attention_bwd, per sequence and query head, with o and lse as given:
//
//   P = exp(S - lse)          D[i] = dout[i].o[i]          dS[i,j] = P[i,j] * (M[i,j] * dout[i].v[j] - D[i])
//   dq = scale * dS k         dk = scale * dS^T q          dv = (P * M)^T dout          dbias = bias_scale *
//   dS
//
// dS cancels on a peaked row, so its bound follows the sizes of its terms. Blocks of queries give dq and
// dbias, and blocks of keys give dk and dv, so that either can be sampled.
#include <mutex>

#include "reference/ops/attention/attention.h"
#include "reference/ops/attention/attention_results.h"

namespace karat {
namespace {

struct Pair {
  int64_t query, key;  ///< rows of the two panels
  double log_p;
  Estimate weight;  ///< P * M
  Estimate ds;
};

/// The visible pairs of some queries and some keys of one head.
class PairTile {
 public:
  PairTile(const AttentionCase& problem, const Model& model, int64_t n, int64_t a)
      : problem_(problem),
        model_(model),
        head_(problem.head(n, a)),
        douts_(problem.vectors("dout", problem.o, n, a)),
        os_(problem.vectors("o", problem.o, n, a)),
        first_lse_(problem.lse.row(n, problem.queries(n).first_slot, a)),
        scores_(head_, &model),
        // FP8 factors, M and the rounding of M itself, and the operation proper.
        step_(8 * model.unit() + model.narrow_unit(step_dtype(head_.q.dtype))),
        underflow_(2 * model.underflow() + model.narrow_underflow(step_dtype(head_.q.dtype))) {
    // These are there for a kernel that computes o and lse again; see forward_error.h.
    if (problem.inputs.contains("lse_error")) lse_errors_ = &problem.inputs.at("lse_error");
    if (!problem.inputs.contains("o_error")) return;
    const int64_t width = problem.o.width();
    o_errors_ =
        Vectors::in(problem.inputs.at("o_error"), problem.o.row(n, problem.queries(n).first_slot, a) * width,
                    problem.o.slot_step * width, width, problem.factor("o_scale_inv"));
  }

  void load_queries(const Indices& queries) {
    q.load(head_.q, queries);
    dout.load(douts_, queries);
    o_.load(os_, queries);
    delta_.compute_paired(dout, o_, model_);
    if (!o_errors_.read) return;
    o_.load(o_errors_, queries);
    for (int64_t at = 0; at < std::ssize(o_.sizes); ++at)
      delta_.bound[at / o_.width] += dout.sizes[at] * o_.sizes[at];
  }

  void load_keys(const Indices& keys) {
    k.load(head_.k, keys);
    v_.load(head_.v, keys);
  }

  template <class Visit>
  void for_each_pair(const Visit& visit) {
    scores_.compute(q, k);
    dp_.compute(dout, v_, &model_);
    factors_.assign(k.count(), 1);
    const Tensor& saved_lse = problem_.inputs.at("lse");
    for (int64_t row = 0; row < q.count(); ++row) {
      const int64_t at = first_lse_ + q.indices[row] * problem_.lse.slot_step;
      const double lse = problem_.lse_unit * saved_lse[at];
      const double lse_error =
          lse_errors_ != nullptr ? std::expm1(problem_.lse_unit * (*lse_errors_)[at]) : 0;
      if (head_.dropout) head_.dropout(q.indices[row], k.indices, factors_.data());
      for (int64_t col = 0, pair = row * k.count(); col < k.count(); ++col, ++pair) {
        if (scores_[pair] == -kInfinity) continue;
        Estimate p = scores_.probability(pair, lse, std::abs(lse));
        if (lse_error != 0) p.bound += lse_error * (p.value + p.bound);
        const double m = factors_[col];
        const double difference = m * dp_.value[pair] - delta_.value[row];
        const double error = m * dp_.bound[pair] + delta_.bound[row] +
                             2 * step_ * (std::abs(m * dp_.value[pair]) + std::abs(delta_.value[row]));
        const double ds = p.value * difference;
        const double bound =
            p.bound * (std::abs(difference) + error) + p.value * error + step_ * std::abs(ds);
        visit(Pair{.query = row,
                   .key = col,
                   .log_p = scores_[pair] - lse,
                   .weight = {p.value * m, p.bound * m},
                   .ds = std::isfinite(bound) ? Estimate{ds, bound + underflow_} : Estimate::unspecified()});
      }
    }
  }

  Panel q, dout, k;

 private:
  const AttentionCase& problem_;
  const Model& model_;
  Attention head_;
  Vectors douts_, os_, o_errors_;
  const Tensor* lse_errors_ = nullptr;
  int64_t first_lse_;
  Scores scores_;
  double step_, underflow_;
  Panel o_, v_;
  Dots delta_, dp_;
  std::vector<double> factors_;
};

/// In 16 bits a kernel may round dS before or after `scale`; in FP8, ds_scale is meant for scale * dS.
Narrowing ds_narrowing(const AttentionCase& problem) {
  const double scale = std::abs(problem.scale) * problem.factor("ds_scale");
  const double other = is_fp8(ds_dtype(problem.c)) ? scale : 1;
  return {ds_dtype(problem.c), std::min(scale, other) / problem.kept_factor, std::max(scale, other)};
}

/// No dS is larger while P is at most 1.
double largest_ds(const AttentionCase& problem, const Norms& norms) {
  return 1.01 * norms.dout * (problem.kept_factor * norms.v + norms.o);
}

class Backward {
 public:
  Backward(const Case& c, const Tensors& inputs, const Model& model, Expected& expected)
      : problem_(c, inputs),
        model_(model),
        plan_(problem_, model, 6),
        expected_(expected),
        dv_rules_{problem_.probability_narrowing(), c.dtype("grad_dtype"), problem_.wants_noise_model()},
        ds_rules_{ds_narrowing(problem_), dv_rules_.result, dv_rules_.wants_noise_model},
        headroom_(std::max(std::abs(problem_.scale), 1.0)) {
    // Kernels add up gradients with atomics, which flush subnormals.
    model_.allowances = model.allowances.with(Allowance::flush_subnormals);
  }

  void run() {
    const std::vector<Block> query_blocks = plan_.blocks(problem_.q, problem_.inputs.contains("bias"));
    const std::vector<Block> key_blocks = plan_.blocks(problem_.k);
    open_results(query_blocks, key_blocks);
    plan_.for_each(query_blocks, [&](const Block& block) {
      for (int64_t n = block.sequences.begin; n < block.sequences.end; ++n) {
        for (int64_t a = block.heads.begin; a < block.heads.end; ++a) query_gradients(block, n, a);
      }
    });
    plan_.for_each(key_blocks, [&](const Block& block) { key_gradients(block); });
    finish();
  }

 private:
  [[nodiscard]] const Results& gradient(const RowMap& map) const { return results_.at("d" + map.tensor); }

  void open_results(const std::vector<Block>& query_blocks, const std::vector<Block>& key_blocks) {
    std::map<std::string, Indices> samples;
    for (const RowMap* map : {&problem_.q, &problem_.k, &problem_.v}) {
      const Indices more = plan_.sampled_rows(*map, map->is_per_query ? query_blocks : key_blocks);
      Indices& rows = samples["d" + map->tensor];
      rows.insert(rows.end(), more.begin(), more.end());
    }
    for (const auto& [name, rows] : samples)
      results_.try_emplace(name, expected_, name, rows, ds_rules_.wants_noise_model);
    if (!problem_.inputs.contains("bias")) return;
    Indices rows;
    for (size_t i = 0; i < query_blocks.size() && plan_.is_sampled(); ++i) {
      const Block& block = query_blocks[i];
      for (const int64_t query : block.positions)
        rows.push_back(problem_.bias_row(block.sequences.begin, block.heads.begin, query));
    }
    dbias_ = &results_.try_emplace("dbias", expected_, "dbias", rows, false).first->second;
  }

  /// Adds one term to an element of dbias, whose sum has this relative error.
  void add_to_dbias(int64_t at, Estimate ds, double summing) const {
    Expectation& dbias = dbias_->expectation();
    if (dbias.state[at] != State::checked) return;
    const double size = std::abs(problem_.bias_scale) * (std::abs(ds.value) + ds.bound);
    if (ds.is_unspecified() || model_.may_overflow(size)) return Estimate::unspecified().store(dbias, at);
    dbias.value[at] += problem_.bias_scale * ds.value;
    dbias.bound[at] += std::abs(problem_.bias_scale) * ds.bound + summing * size + 2 * model_.underflow();
  }

  void query_gradients(const Block& block, int64_t n, int64_t a) {
    const Tokens tokens = problem_.queries(n);
    const Results& dq = gradient(problem_.q);
    const auto row_of = [&](int64_t i) { return problem_.q.row(n, tokens.first_slot + i, a); };
    Amax amax;
    if (plan_.norms(n, a / problem_.group).is_spoiled) {
      for (const int64_t i : block.below(tokens.capacity)) dq.leave_unspecified(row_of(i));
      for (const int64_t i : dbias_ != nullptr ? block.positions : Indices{})
        dbias_->leave_unspecified(problem_.bias_row(n, a, i));
      return;
    }
    const Indices queries = block.below(tokens.length);
    const Band band = problem_.band(n);
    Indices terms;
    Indices dbias_starts;
    for (const int64_t i : queries) {
      terms.push_back(band.keys_of(i).size());
      if (dbias_ != nullptr) dbias_starts.push_back(dbias_->start_of(problem_.bias_row(n, a, i)));
    }
    const DType dbias_dtype = dbias_ != nullptr ? dbias_->expectation().dtype : DType::f32;
    const double summing =
        model_.sum_of_products(DType::f32, dbias_dtype, block.sequences.size() * block.heads.size()).bound;
    const bool wants_amax = expected_.contains("ds_amax");

    PairTile tile(problem_, model_, n, a);
    tile.load_queries(queries);
    WeightedSums sums(terms, problem_.vectors(problem_.k.tensor, problem_.k, n, a / problem_.group),
                      ds_rules_, model_);
    for_each_tile(cover(queries, [&](int64_t i) { return band.keys_of(i); }), [&](const Indices& keys) {
      tile.load_keys(keys);
      sums.start(tile.k.count());
      tile.for_each_pair([&](const Pair& pair) {
        sums.set(pair.query, pair.key, pair.ds);
        if (wants_amax) amax.add(Noisy{pair.ds}.times(problem_.scale));
        if (dbias_ != nullptr) add_to_dbias(dbias_starts[pair.query] + keys[pair.key], pair.ds, summing);
      });
      sums.add(tile.k);
    });

    for (int64_t row = 0; row < std::ssize(queries); ++row) {
      if (!sums.has_weights(row) && problem_.c.is("empty_row", "unspecified")) {
        dq.leave_unspecified(row_of(queries[row]));
      } else {
        dq.store(row_of(queries[row]),
                 [&](int64_t col) { return sums.result(row, col, headroom_).times(problem_.scale); });
      }
    }
    const std::scoped_lock lock(mutex_);
    ds_amax_.add(amax);
  }

  void key_gradients(const Block& block) {
    const int64_t n = block.sequences.begin;
    const int64_t kv_head = block.heads.begin;
    const Tokens tokens = problem_.keys(n);
    const auto row_of = [&](const RowMap& map, int64_t j) {
      return map.row(n, tokens.first_slot + j, kv_head);
    };
    if (plan_.norms(n, kv_head).is_spoiled) {
      for (const int64_t j : block.positions) {
        for (const RowMap* map : {&problem_.k, &problem_.v})
          gradient(*map).leave_unspecified(row_of(*map, j));
      }
      return;
    }
    const Indices keys = block.below(tokens.length);
    const Band band = problem_.band(n);
    const Span queries = cover(keys, [&](int64_t j) { return band.queries_of(j); });
    if (queries.size() == 0) return;
    Indices terms;
    for (const int64_t j : keys) terms.push_back(problem_.group * band.queries_of(j).size());

    const int64_t first_head = kv_head * problem_.group;
    WeightedSums dk(terms, problem_.vectors(problem_.q.tensor, problem_.q, n, first_head), ds_rules_, model_);
    WeightedSums dv(terms, problem_.vectors("dout", problem_.o, n, first_head), dv_rules_, model_);
    std::vector<Spread> spreads(keys.size());
    for (int64_t a = first_head; a < first_head + problem_.group; ++a) {
      PairTile tile(problem_, model_, n, a);
      tile.load_keys(keys);
      for_each_tile(queries, [&](const Indices& some) {
        tile.load_queries(some);
        dk.start(tile.q.count());
        dv.start(tile.q.count());
        tile.for_each_pair([&](const Pair& pair) {
          dk.set(pair.key, pair.query, pair.ds);
          // Every query that sees little but this key gives it a P of nearly 1.
          if (pair.weight.bound != 0) dv.set(pair.key, pair.query, pair.weight, pair.log_p > -0.1);
          if (pair.log_p > -32) spreads[pair.key].add(pair.log_p);
        });
        dk.add(tile.q);
        dv.add(tile.dout);
      });
    }

    for (int64_t row = 0; row < std::ssize(keys); ++row) {
      gradient(problem_.k).store(row_of(problem_.k, keys[row]), [&](int64_t col) {
        return dk.result(row, col, headroom_).times(problem_.scale);
      });
      gradient(problem_.v).store(row_of(problem_.v, keys[row]), [&](int64_t col) {
        Noisy result = dv.result(row, col, 1);
        if (!spreads[row].is_wide()) result.sigma = 0;
        return result;
      });
    }
  }

  void finish() {
    const Norms& norms = plan_.largest();
    const double ds = largest_ds(problem_, norms) * headroom_;
    const auto terms = static_cast<double>(problem_.c["sq"]) * static_cast<double>(problem_.b * problem_.h);
    const double limit =
        2 * terms * std::max({ds, ds * norms.q, ds * norms.k, problem_.kept_factor * norms.dout});
    const DType narrow = ds_rules_.weights.dtype;
    const bool may_overflow = !is_fp8(narrow) && ds > model_.tolerances[narrow].largest;
    for (const auto& entry : results_)
      entry.second.finish(problem_, model_, may_overflow ? kInfinity : limit);
    if (!expected_.contains("ds_amax")) return;
    if (norms.is_spoiled) ds_amax_.add(Estimate::unspecified());
    ds_amax_.store(expected_.at("ds_amax"), plan_.is_sampled() ? std::optional(ds) : std::nullopt);
  }

  const AttentionCase problem_;
  Model model_;
  const Plan plan_;
  Expected& expected_;
  const SumRules dv_rules_, ds_rules_;
  const double headroom_;
  std::map<std::string, Results> results_;
  const Results* dbias_ = nullptr;
  Amax ds_amax_;
  std::mutex mutex_;
};

}  // namespace

void attention_bwd_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  Backward(c, inputs, model, expected).run();
}

}  // namespace karat
