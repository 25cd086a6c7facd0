// kv_append:   cache[page, slot, a, :] = x[token, a, :], or rn(x / scale), saturating, in an FP8 cache
#include "reference/ops/cache/cache.h"
#include "reference/ops/in_place.h"
#include "reference/ops/moved_data.h"

namespace karat {
namespace {

/// The steps between the rows of a dense cache, in rows.
struct RowSteps {
  int64_t page_size, page, slot, head, to_values;

  RowSteps(const Case& c, int64_t sides) : page_size(c["page_size"]) {
    const int64_t heads = c["hk"];
    const bool has_heads_first = c.is("kv_layout", "hpsd"), has_heads_last = c.is("kv_layout", "nhd");
    const int64_t side = has_heads_first ? page_size : page_size * heads;
    page = sides * side;
    slot = has_heads_last ? heads : 1;
    head = has_heads_first ? c["pages"] * page : has_heads_last ? 1 : page_size;
    to_values = (sides - 1) * side;
  }

  int64_t operator()(int64_t place, int64_t a) const {
    return place / page_size * page + place % page_size * slot + a * head;
  }
};

/// A kernel that flushes, or multiplies by a reciprocal, may give another code for a few elements.
void store_quotient(double x, double scale, const Model& model, Expectation& cache, int64_t at) {
  const double quotient = rn_f32(x / scale);
  cache.bits.set(at, quotient, Overflow::saturate);
  if (!model.flushes()) return;
  const double error = model.allows(Allowance::fast_math) ? model.function() : 0;
  const auto code = [&](double factor) { return encode(cache.dtype, quotient * factor, Overflow::saturate); };
  if (code(1 - error) != code(1 + error) || is_f32_subnormal(x) || is_f32_subnormal(scale))
    cache.state[at] = State::unspecified;
}

}  // namespace

std::function<int64_t(int64_t, int64_t)> scale_index(const Case& c) {
  if (c.is("kv_scale", "token")) return RowSteps(c, 1);
  return
      [per_head = c.is("kv_scale", "head")](int64_t /*place*/, int64_t head) { return per_head ? head : 0; };
}

void kv_append_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const Indices places = places_of_tokens(c, inputs);
  const RowSteps steps(c, c.is("packing", "kv") ? 2 : 1);
  const auto scale_at = scale_index(c);
  const int64_t heads = c["hk"];
  for (const std::string side : {"k", "v"}) {
    Expectation& cache = expected.at(cache_of(c, side) + "_out");
    const Tensor* scale = is_fp8(cache.dtype) ? &inputs.at(side + "_scale") : nullptr;
    if (side == "k" || c.is("packing", "none")) {
      begin_update(cache_of(c, side), inputs, expected);
      if (scale != nullptr) cache.kind = Expectation::Kind::exact;  // a NaN may become any NaN
      if (scale != nullptr && model.flushes()) cache.add_states();
    }
    const Tensor& x = inputs.at(side);
    const int64_t width = x.shape().back(), first_row = side == "v" ? steps.to_values : 0;
    const int64_t pitch = cache.shape.back(), first_column = side == "v" ? pitch - width : 0;
    parallel_for(width > 0 ? x.size() / width : 0, width, [&](int64_t row) {
      const int64_t place = places[row / heads], a = row % heads;
      if (place < 0) return;
      const int64_t at = (first_row + steps(place, a)) * pitch + first_column;
      if (scale == nullptr) return copy_elements(cache.bits, at, x, row * width, width);
      const double divisor = (*scale)[scale_at(place, a)];
      for (int64_t j = 0; j < width; ++j) store_quotient(x[row * width + j], divisor, model, cache, at + j);
    });
  }
}

}  // namespace karat
