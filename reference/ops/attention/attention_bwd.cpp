// attention_bwd, per sequence and query head, with o and lse as given:
//
//   P = exp(S - lse)       D[i] = dout[i].o[i]       dS[i,j] = P[i,j] * (M[i,j] * dout[i].v[j] - D[i])
//   dq = scale * dS k      dk = scale * dS^T q       dv = (P * M)^T dout       dbias = bias_scale * dS
//   dsinks = -sum_i exp(sink - lse[i]) * D[i]
//
// Under a soft cap, the dS of dq and dk also has the factor 1 - tanh^2. Blocks of queries give dq and dbias,
// and blocks of keys give dk and dv, so that either can be sampled.
#include "reference/ops/attention/attention.h"
#include "reference/ops/attention/attention_core.h"
#include "reference/ops/attention/attention_plan.h"
#include "reference/ops/attention/attention_results.h"

namespace karat {
namespace {

/// FP8 factors, M and the rounding of M itself, for each of the three steps of dS.
constexpr double kFoldedFactors = 22;

/// Some queries of one head.
struct Queries {
  Indices indices;
  Panel q, dout;
  Estimates lse, delta;

  Queries(const AttentionCase& problem, const Precision& precision, int64_t n, int64_t a, Indices wanted)
      : indices(std::move(wanted)),
        q(load_panel(problem.vectors(problem.q.tensor, problem.q, n, a), indices)),
        dout(load_panel(problem.vectors("dout", problem.o, n, a), indices)) {
    const Precision f32(precision.model);
    const auto saved = [&](const char* name, const RowMap& map, int64_t width, double factor) {
      Lines lines = {rows_of(problem, map, n, a, indices), width};
      for (int64_t& start : lines.starts) start *= width;
      return in(precision, finite(f32.input(problem.inputs, name, lines)) * factor);
    };
    lse = rounded_in_f32(saved("lse", problem.lse, 1, problem.lse_unit), 8);
    const Estimates o = saved("o", problem.o, problem.o.width(), problem.factor("o_scale_inv"));
    const SumError error =
        ProductRules::of(precision.model, dout.dtype, problem.inputs.at("o").dtype(), DType::f32, {o.cols()})
            .error(0);
    delta = rounded_in_f32(rounded(dot(finite(precision.exact(dout.values)), o, error), 2), kFoldedFactors);
  }
};

struct Keys {
  Indices indices;
  Panel k, v;

  Keys(const Attention& head, Indices wanted)
      : indices(std::move(wanted)), k(load_panel(head.k, indices)), v(load_panel(head.v, indices)) {}
};

/// Both are exactly 0 for a hidden pair.
struct Tile {
  Estimates weights;  ///< P * M
  Estimates ds;
  Mask hidden;
  Estimates cap_slopes;  ///< empty without a cap

  Tile(const Attention& head, const Queries& queries, const Keys& keys) {
    const Precision& precision = *queries.lse.precision;
    const Pairs pairs(head, queries.indices, keys.indices);
    const Estimates p = probabilities(head, pairs, queries.q, keys.k, queries.lse, &cap_slopes);
    Estimates dp = rounded_in_f32(dots(precision, queries.dout, keys.v), kFoldedFactors);
    if (head.dropout) {
      const Estimates m = precision.exact(dropout_factors(head, queries.indices, keys.indices));
      weights = p * m;
      dp = dp * m;
    } else {
      weights = p;
    }
    ds = zero_where(pairs.hidden, p * (dp - queries.delta));
    hidden = pairs.hidden;
  }

  /// Takes dS from the scores back to the scaled dot products.
  void pass_through_cap() {
    if (cap_slopes.precision != nullptr) ds = zero_where(hidden, ds * cap_slopes);
  }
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

/// Kernels add up gradients with atomics, which flush subnormals.
Model flushing(Model model) {
  model.allowances = model.allowances.with(Allowance::flush_subnormals);
  return model;
}

class Backward {
 public:
  Backward(const Case& c, const Tensors& inputs, const Model& model, Expected& expected)
      : problem_(c, inputs),
        model_(flushing(model)),
        precision_(model_, step_dtype(c.dtype("dtype"))),
        plan_(problem_, model, 6),
        expected_(expected),
        grad_dtype_(c.dtype("grad_dtype")),
        headroom_(std::max(std::abs(problem_.scale), 1.0)) {}

  void run() {
    const std::vector<Block> query_blocks = plan_.blocks(problem_.q, problem_.inputs.contains("bias"));
    const std::vector<Block> key_blocks = plan_.blocks(problem_.k);
    open_results(query_blocks, key_blocks);
    plan_.for_each(query_blocks, [&](const Block& block) {
      for (int64_t n = block.sequences.begin; n < block.sequences.end; ++n) {
        for (int64_t a = block.heads.begin; a < block.heads.end; ++a) {
          query_gradients(block, n, a);
          admit_non_finite(block, problem_.q, n, a);
        }
      }
    });
    plan_.for_each(key_blocks, [&](const Block& block) {
      key_gradients(block, block.sequences.begin, block.heads.begin);
      for (const RowMap* map : {&problem_.k, &problem_.v})
        admit_non_finite(block, *map, block.sequences.begin, block.heads.begin);
    });
    if (expected_.contains("dsinks")) sink_gradients();
    finish();
  }

 private:
  [[nodiscard]] Results& gradient(const RowMap& map) { return results_.at("d" + map.tensor); }

  [[nodiscard]] Indices bias_rows(int64_t n, int64_t a, Indices queries) const {
    for (int64_t& query : queries) query = problem_.bias_row(n, a, query);
    return queries;
  }

  void open_results(const std::vector<Block>& query_blocks, const std::vector<Block>& key_blocks) {
    std::map<std::string, Indices> samples;
    const auto add = [&](const std::string& name, const Indices& rows) {
      samples[name].insert(samples[name].end(), rows.begin(), rows.end());
    };
    for (const RowMap* map : {&problem_.q, &problem_.k, &problem_.v})
      add("d" + map->tensor, plan_.sampled_rows(*map, map->is_per_query ? query_blocks : key_blocks));
    if (problem_.inputs.contains("bias")) {
      add("dbias", {});
      for (const Block& block : query_blocks) {
        if (plan_.is_sampled())
          add("dbias", bias_rows(block.sequences.begin, block.heads.begin, block.positions));
      }
    }
    for (const auto& [name, rows] : samples)
      results_.try_emplace(name, model_, expected_, name, rows, problem_.factor(name + "_scale"));
    if (results_.contains("dbias")) dbias_ = &results_.at("dbias");
  }

  /// Adds one head's terms to dbias, whose sums have this relative error.
  void add_to_dbias(const Estimates& ds, const Lines& lines, double summing) const {
    Expectation& dbias = dbias_->expectation();
    const Doubles sizes = std::abs(problem_.bias_scale) * ds.most();
    const Doubles errors =
        std::abs(problem_.bias_scale) * ds.limit() + summing * sizes + sizes.min(2 * model_.underflow());
    lines.for_each([&](int64_t i, int64_t at) {
      if (model_.may_overflow(sizes(i))) dbias.state[at] = State::unspecified;
      const bool is_open = dbias.state[at] == State::unspecified;
      dbias.value[at] = is_open ? kNaN : dbias.value[at] + problem_.bias_scale * ds.value(i);
      dbias.bound[at] = is_open ? 0 : dbias.bound[at] + errors(i);
    });
  }

  void query_gradients(const Block& block, int64_t n, int64_t a) {
    const Indices indices = block.below(problem_.queries(n).length);
    if (indices.empty()) return;
    const Attention head = problem_.head(n, a);
    const Queries queries(problem_, precision_, n, a, indices);
    Indices terms;
    for (const int64_t i : indices) terms.push_back(head.keys_of(i).size());
    const DType dbias_dtype = dbias_ != nullptr ? dbias_->expectation().dtype : DType::f32;
    const double summing =
        model_.sum_of_products(DType::f32, dbias_dtype, block.sequences.size() * block.heads.size()).bound;
    const bool wants_amax = expected_.contains("ds_amax");

    WeightedSums dq(precision_, terms, head.k, ds_narrowing(problem_), grad_dtype_);
    Mask is_open = Mask::Constant(std::ssize(indices), 1, problem_.c.is("empty_row", "unspecified"));
    for_each_tile(cover(indices, head.keys_of), [&](const Indices& some) {
      const Keys keys(head, some);
      Tile tile(head, queries, keys);
      is_open = is_open && tile.hidden.rowwise().all();
      if (dbias_ != nullptr) {
        Lines lines = dbias_->lines(bias_rows(n, a, indices)).shifted(some.front());
        lines.length = std::ssize(some);
        add_to_dbias(with_rounded_lse(tile.ds, queries.lse), lines, summing);
      }
      tile.pass_through_cap();
      dq.add(tile.ds, keys.k);
      if (wants_amax) ds_amax_.add(with_rounded_lse(std::move(tile.ds), queries.lse) * problem_.scale);
    });
    gradient(problem_.q)
        .store(unspecified_where(is_open, with_rounded_lse(scaled(dq, indices), queries.lse)),
               rows_of(problem_, problem_.q, n, a, indices));
  }

  void key_gradients(const Block& block, int64_t n, int64_t kv_head) {
    const Indices indices = block.below(problem_.keys(n).length);
    const Band band = problem_.band(n);
    const Span all_queries = cover(indices, [&](int64_t j) { return band.queries_of(j); });
    if (all_queries.size() == 0) return;
    Indices terms;
    for (const int64_t j : indices) terms.push_back(problem_.group * band.queries_of(j).size());

    const int64_t first_head = kv_head * problem_.group;
    const Keys keys(problem_.head(n, first_head), indices);
    WeightedSums dk(precision_, terms, problem_.head(n, first_head).q, ds_narrowing(problem_), grad_dtype_);
    WeightedSums dv(precision_, terms, problem_.vectors("dout", problem_.o, n, first_head),
                    problem_.probability_narrowing(), grad_dtype_);
    for (int64_t a = first_head; a < first_head + problem_.group; ++a) {
      const Attention head = problem_.head(n, a);
      for_each_tile(all_queries, [&](const Indices& some) {
        const Queries queries(problem_, precision_, n, a, some);
        Tile tile(head, queries, keys);
        tile.pass_through_cap();
        dk.add(transposed(with_rounded_lse(std::move(tile.ds), queries.lse)), queries.q);
        dv.add(transposed(with_rounded_lse(std::move(tile.weights), queries.lse)), queries.dout);
      });
    }
    gradient(problem_.k).store(scaled(dk, indices), rows_of(problem_, problem_.k, n, kv_head, indices));
    gradient(problem_.v)
        .store(dv.result(Eigen::ArrayXd::Ones(std::ssize(indices))),
               rows_of(problem_, problem_.v, n, kv_head, indices));
  }

  /// It takes every query, in a sampled case too. One that sees no key has o = 0, and adds nothing.
  void sink_gradients() {
    Expectation& dsinks = bounded(expected_, "dsinks");
    const Precision f32(model_);
    parallel_for(problem_.h, problem_.b * problem_.c["sq"] * problem_.o.width(), [&](int64_t a) {
      int64_t count = 0;
      for (int64_t n = 0; n < problem_.b; ++n) count += problem_.queries(n).length;
      Estimates terms = f32.exact(Doubles::Zero(1, std::max<int64_t>(count, 1)));
      int64_t filled = 0;
      for (int64_t n = 0; n < problem_.b; ++n) {
        for_each_tile({0, problem_.queries(n).length}, [&](const Indices& some) {
          const Estimates part = sink_terms(Queries(problem_, precision_, n, a, some), a);
          for (const auto member :
               {&Estimates::value, &Estimates::bound, &Estimates::drift, &Estimates::variance})
            (terms.*member).middleCols(filled, part.rows()) = (part.*member).transpose();
          filled += part.rows();
        });
      }
      store(finite(sum(terms) * -1), Lines::run(a, a + 1), dsinks);
    });
  }

  [[nodiscard]] Estimates sink_terms(const Queries& queries, int64_t a) const {
    const double sink = problem_.inputs.at("sinks")[a];
    const int64_t rows = queries.lse.rows();
    // Without a sink, a kernel may still multiply 0 by a D that is not finite.
    if (sink == -kInfinity) return queries.delta * precision_.exact(Doubles::Zero(rows, 1));
    const Estimates logit = rounded(rounded_in_f32(precision_.exact(Doubles::Constant(rows, 1, sink)), 2));
    Estimates p = exp_minus(logit, queries.lse);
    const Doubles flushed = p.most().min(0x1p-126);
    return with_rounded_lse(with_drift(std::move(p), flushed) * queries.delta, queries.lse);
  }

  [[nodiscard]] Estimates scaled(const WeightedSums& sums, const Indices& rows) const {
    return sums.result(Eigen::ArrayXd::Constant(std::ssize(rows), headroom_)) * problem_.scale;
  }

  /// Kernels multiply hidden pairs by 0, through which a NaN reaches any gradient of its head.
  void admit_non_finite(const Block& block, const RowMap& map, int64_t n, int64_t head) {
    if (!plan_.norms(n, map.is_per_query ? head / problem_.group : head).has_non_finite) return;
    gradient(map).admit_non_finite(
        rows_of(problem_, map, n, head, block.below(problem_.tokens(map, n).capacity)));
    if (map.is_per_query && dbias_ != nullptr) dbias_->admit_non_finite(bias_rows(n, head, block.positions));
    ds_amax_.leave_unspecified();
  }

  void finish() {
    const Norms& norms = plan_.largest();
    const double ds = largest_ds(problem_, norms) * headroom_;
    const auto terms = static_cast<double>(problem_.c["sq"]) * static_cast<double>(problem_.b * problem_.h);
    const double limit =
        2 * terms * std::max({ds, ds * norms.q, ds * norms.k, problem_.kept_factor * norms.dout});
    const DType narrow = ds_dtype(problem_.c);
    const bool may_overflow = !is_fp8(narrow) && ds > model_.tolerances[narrow].largest;
    for (auto& [name, results] : results_) results.finish(may_overflow ? kInfinity : limit);
    if (expected_.contains("ds_amax"))
      ds_amax_.store(expected_.at("ds_amax"), plan_.is_sampled() ? std::optional(ds) : std::nullopt);
  }

  const AttentionCase problem_;
  const Model model_;
  const Precision precision_;
  const Plan plan_;
  Expected& expected_;
  const DType grad_dtype_;
  const double headroom_;
  std::map<std::string, Results> results_;
  Results* dbias_ = nullptr;
  Amax ds_amax_;
};

}  // namespace

void attention_bwd_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  Backward(c, inputs, model, expected).run();
}

}  // namespace karat
