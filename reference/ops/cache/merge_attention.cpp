// merge_attention, per query and head:   lse = ln sum of exp(lse_parts)
//                                        o = sum of exp(lse_parts - lse) * o_parts
#include <numbers>

#include "reference/model/gather.h"
#include "reference/model/log_sum_exp.h"
#include "reference/model/sums.h"
#include "reference/ops/cache/cache.h"

namespace karat {
namespace {

/// Some queries, as rows with a column for each part.
struct Parts {
  Estimates z, lse;
  Mask are_all_empty;

  Parts(const Case& c, const Tensors& inputs, const Precision& f32, int64_t first, int64_t end) {
    Doubles given = load(inputs.at("lse_parts"), Lines::columns(first, end, c["n"], c["t"] * c["h"]));
    if (c.is("empty", "any_inf")) given = given.isInf().select(-kInfinity, given);
    are_all_empty = (given == -kInfinity).rowwise().all();
    z = f32.exact(given) * (c.is("lse_base", "2") ? std::numbers::ln2 : 1);
    lse = log_sum_exp(z);
  }
};

}  // namespace

void merge_attention_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const Precision f32(model), precision(model, c.dtype("dtype"));
  Expectation &o = bounded(expected, "o"), &lse = bounded(expected, "lse");
  const int64_t parts = c["n"], d = c["d"];
  for_each_block(lse.size(), parts, [&](int64_t first, int64_t end) {
    const Parts some(c, inputs, f32, first, end);
    Estimates merged =
        zero_where(some.are_all_empty, some.lse * (c.is("lse_base", "2") ? std::numbers::log2e : 1));
    merged.value = some.are_all_empty.select(-kInfinity, merged.value);
    store(merged, Lines::rows(first, end, 1), lse);
  });
  const bool skips_empty_parts = c.is("empty_values", "garbage");
  for_each_block(o.size(), parts, [&](int64_t first, int64_t end) {
    const Parts some(c, inputs, f32, first / d, (end - 1) / d + 1);
    const Estimates weights =
        rows_of(rounded(in(precision, probabilities(some.z, some.lse))), quotients(first, end, d));
    Estimates values = precision.input(inputs, "o_parts", Lines::columns(first, end, parts, o.size()));
    if (skips_empty_parts) values = zero_where(weights.most() == 0, std::move(values));
    // The weights may be divided by their sum last, and until then each is up to 1.
    const Mask may_overflow = !(values.most().rowwise().sum() < precision.largest);
    store(unspecified_where(may_overflow, rounded(dot(weights, finite(values)))), Lines::rows(first, end, 1),
          o);
  });
}

}  // namespace karat
