// attention_fwd: o and lse of attention_head.h, for each sequence and query head.
#include "reference/ops/attention/attention.h"
#include "reference/ops/attention/attention_core.h"
#include "reference/ops/attention/attention_plan.h"
#include "reference/ops/attention/attention_results.h"

namespace karat {
namespace {

/// Padding has no lse. Where a sample skips a query, its lse still has to be the log of its keys' number,
/// give or take a score.
Expectation& start_lse(const AttentionCase& problem, const Plan& plan, Expected& expected) {
  Expectation& lse = bounded(expected, "lse");
  lse.add_states(State::unspecified);
  std::fill(lse.value.begin(), lse.value.end(), kNaN);
  std::fill(lse.bound.begin(), lse.bound.end(), 0);
  const auto is_given = [&](const char* name) { return problem.inputs.contains(name); };
  if (!plan.is_sampled() ||
      std::ranges::any_of(std::array{"bias", "segment_ids_q", "slopes", "sinks"}, is_given))
    return lse;
  parallel_for(problem.b * problem.h, problem.c["sq"], [&](int64_t index) {
    const int64_t n = index / problem.h;
    const int64_t a = index % problem.h;
    const Norms& norms = plan.norms(n, a / problem.group);
    const Band band = problem.band(n);
    for (int64_t i = 0; i < band.queries; ++i) {
      const auto keys = static_cast<double>(band.keys_of(i).size());
      if (keys == 0 && problem.c.is("empty_row", "unspecified")) continue;
      const int64_t at = problem.lse.row(n, problem.queries(n).first_slot + i, a);
      lse.value[at] = std::log(keys) / problem.lse_unit;
      lse.bound[at] = (1 + 2 * std::abs(problem.scale) * norms.q * norms.k) / problem.lse_unit;
      lse.state[at] = State::bracketed;
    }
  });
  return lse;
}

}  // namespace

void attention_fwd_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const AttentionCase problem(c, inputs);
  const Precision precision(model, step_dtype(c.dtype("dtype"))), f32(model);
  const Plan plan(problem, model, 2);
  const std::vector<Block> blocks = plan.blocks(problem.o);
  Results o(model, expected, "o", plan.sampled_rows(problem.o, blocks), problem.factor("o_scale"));
  Expectation& lse = start_lse(problem, plan, expected);
  Amax p_amax;

  plan.for_each(blocks, [&](const Block& block) {
    const int64_t n = block.sequences.begin;
    const int64_t a = block.heads.begin;
    const Attention head = problem.head(n, a);
    const Norms& norms = plan.norms(n, a / problem.group);
    const Indices queries = block.below(problem.queries(n).length);
    const Lines lse_lines = {rows_of(problem, problem.lse, n, a, queries), 1};
    if (!queries.empty()) {
      const Attended attended =
          attend(precision, head, queries, problem.probability_narrowing(), c.dtype("out_dtype"));
      Mask is_open =
          attended.sees_no_key && Mask::Constant(attended.lse.rows(), 1, c.is("empty_row", "unspecified"));
      if (norms.has_non_finite) is_open = is_open || !load_values(head.q, queries).isFinite().rowwise().all();
      o.store(unspecified_where(is_open, attended.o), rows_of(problem, problem.o, n, a, queries));
      store(unspecified_where(is_open, in(f32, attended.lse) * (1 / problem.lse_unit)), lse_lines, lse);
      if (problem.has_free_lse()) admit_any_value(lse_lines, lse);
      p_amax.add(unspecified_where(is_open, attended.peak));
    }
    // Kernels multiply hidden pairs by 0, or add -infinity to their scores, and neither removes a NaN.
    const Indices rows = rows_of(problem, problem.o, n, a, block.positions);
    if (norms.has_non_finite_scores) {
      o.admit_non_finite(rows);
      admit_non_finite(lse_lines, lse);
      p_amax.leave_unspecified();
    } else if (norms.has_non_finite_v) {
      o.admit_non_finite(rows, non_finite_columns(head.v, problem.keys(n).length));
    }
  });

  // The rounded weights of a row may add up to more than 1.
  o.finish(3 * problem.kept_factor * plan.largest().v);
  if (expected.contains("p_amax"))
    p_amax.store(expected.at("p_amax"), plan.is_sampled() ? std::optional(1.01) : std::nullopt);
}

}  // namespace karat
