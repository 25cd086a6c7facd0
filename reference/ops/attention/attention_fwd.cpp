// attention_fwd: o and lse of attention_core.h, for each sequence and query head.
#include <mutex>

#include "reference/ops/attention/attention.h"
#include "reference/ops/attention/attention_results.h"

namespace karat {
namespace {

/// Where a sample skips a query, its lse still has to be the log of its keys' number, give or take a score.
void bracket_lse(const AttentionCase& problem, const Plan& plan, Expectation& lse) {
  if (problem.inputs.contains("bias") || problem.c.flag("segments")) return;
  parallel_for(problem.b * problem.h, problem.c["sq"], [&](int64_t index) {
    const int64_t n = index / problem.h;
    const int64_t a = index % problem.h;
    const Norms& norms = plan.norms(n, a / problem.group);
    const double reach = 1 + 2 * std::abs(problem.scale) * norms.q * norms.k;
    const Band band = problem.band(n);
    for (int64_t i = 0; i < band.queries; ++i) {
      const auto keys = static_cast<double>(band.keys_of(i).size());
      if (keys == 0 && problem.c.is("empty_row", "unspecified")) continue;
      Estimate{std::log(keys) / problem.lse_unit, reach / problem.lse_unit}.store(
          lse, problem.lse.row(n, problem.queries(n).first_slot + i, a));
    }
  });
}

}  // namespace

void attention_fwd_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const AttentionCase problem(c, inputs);
  const Plan plan(problem, model, 2);
  const std::vector<Block> blocks = plan.blocks(problem.o);
  const SumRules rules = {.weights = problem.probability_narrowing(),
                          .result = c.dtype("out_dtype"),
                          .wants_noise_model = problem.wants_noise_model()};
  const Results o(expected, "o", plan.sampled_rows(problem.o, blocks), rules.wants_noise_model);
  Expectation& lse = expected.at("lse");
  lse.make_bounded();
  lse.add_states();
  parallel_for(lse.size(), [&](int64_t i) { Estimate::unspecified().store(lse, i); });
  if (plan.is_sampled()) bracket_lse(problem, plan, lse);
  const bool excuses_empty_rows = c.is("empty_row", "unspecified");
  Amax p_amax;
  std::mutex mutex;

  plan.for_each(blocks, [&](const Block& block) {
    const int64_t n = block.sequences.begin;
    const int64_t a = block.heads.begin;
    const Tokens tokens = problem.queries(n);
    const bool is_spoiled = plan.norms(n, a / problem.group).is_spoiled;
    const Indices queries = is_spoiled ? block.positions : block.below(tokens.length);
    const Attended attended = is_spoiled ? Attended{} : attend(problem.head(n, a), queries, rules, model);
    Amax peak;
    for (int64_t row = 0; row < std::ssize(queries); ++row) {
      const int64_t slot = tokens.first_slot + queries[row];
      if (is_spoiled || (excuses_empty_rows && attended.lse[row].value == -kInfinity)) {
        o.leave_unspecified(problem.o.row(n, slot, a));
        peak.add(Estimate::unspecified());
        continue;
      }
      o.store(problem.o.row(n, slot, a),
              [&](int64_t col) { return attended.o[row * problem.o.width() + col]; });
      Noisy{attended.lse[row]}.times(1 / problem.lse_unit).store(lse, problem.lse.row(n, slot, a));
      peak.add(attended.peak[row]);
    }
    const std::scoped_lock lock(mutex);
    p_amax.add(peak);
  });

  o.finish(problem, model, 1.5 * problem.kept_factor * plan.largest().v);
  if (expected.contains("p_amax"))
    p_amax.store(expected.at("p_amax"), plan.is_sampled() ? std::optional(1.01) : std::nullopt);
}

}  // namespace karat
