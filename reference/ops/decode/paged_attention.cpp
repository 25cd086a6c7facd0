// paged_attention: one query token per sequence attends to the first lengths[b] tokens of a paged cache.
//
//   z[t] = cap(scale * q[b,h,:] . K[t])        out[b,h,:] = sum_t exp(z[t]) * V[t] / sum_t exp(z[t])
//
// K[t] and V[t] belong to KV head h / (heads / kv_heads); 8-bit ones are multiplied by their token's scale.
// Length 0 gives zeros. A kernel may round the exponentials to `dtype`.
#include "reference/ops/attention/attention_core.h"
#include "reference/ops/decode/decode.h"

namespace karat {
namespace {

/// K or V of one KV head and sequence.
struct Cache {
  const Tensor& pages;
  const Tensor* scales;

  Cache(const Case& c, const Tensors& inputs, const std::string& side)
      : pages(inputs.at(side + "_pages")),
        scales(has_token_scales(c, side) ? &inputs.at(side + "_scale") : nullptr) {}

  /// A kernel multiplies 8-bit codes by numbers up to `largest_factor` before it applies their scale. A token
  /// for which that, or the scale itself, may overflow reads as NaN, which leaves the results unspecified.
  [[nodiscard]] Vectors of(const Paging& paging, int64_t b, int64_t kv_head, double largest_factor,
                           const Model& model) const {
    const int64_t width = pages.shape()[3];
    const int64_t first = kv_head * pages.shape()[1] * pages.shape()[2];
    const auto read = [=, this, &paging, &model](int64_t t, double* values) {
      const int64_t row = first + paging.place(b, t);
      for (int64_t p = 0; p < width; ++p) values[p] = pages[row * width + p];
      if (scales == nullptr) return 1.0;
      double size = 0;
      for (int64_t p = 0; p < width; ++p) size += std::abs(values[p]);
      const double scale = (*scales)[row];
      return model.may_overflow(size * largest_factor) || model.may_overflow(std::abs(scale)) ? kNaN : scale;
    };
    return {.dtype = pages.dtype(), .width = width, .read = read};
  }
};

}  // namespace

void paged_attention_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  Expectation& out = bounded_sum(expected, "out");
  if (out.size() == 0) return;
  const Precision precision(model, out.dtype);
  const Tensor& q = inputs.at("q");
  const Paging paging(c, inputs);
  const Cache keys(c, inputs, "k");
  const Cache values(c, inputs, "v");
  const int64_t kv_heads = c["kv_heads"];
  const int64_t group = c["heads"] / kv_heads;
  const int64_t width = c["head_dim"];
  // An exponential times V's scale may be held in tf32, and lose its underflow step against the largest code.
  const double lost_per_token = values.scales == nullptr
                                    ? 0
                                    : std::max(model.underflow(), model.tolerances[DType::tf32].underflow) *
                                          (format_of(values.pages.dtype()).largest + 1);
  const double scale = c.real("scale");
  const double soft_cap = c.real("soft_cap");
  const int64_t blocks = ceil_div(group, kBlockRows);
  const int64_t cost = 16 * width * std::max<int64_t>(c["pages"] * c["page_size"] / c["batch"], 1);
  parallel_for(c["batch"] * kv_heads * blocks, cost, [&](int64_t job) {
    const int64_t b = job / blocks / kv_heads;
    const int64_t kv_head = job / blocks % kv_heads;
    const int64_t length = paging.length(b);
    const int64_t first_row = job / blocks * group + job % blocks * kBlockRows;
    const Indices rows = index_range(first_row, std::min(first_row + kBlockRows, (job / blocks + 1) * group));
    double largest_q = 0;
    for (int64_t i = first_row * width; i < (rows.back() + 1) * width; ++i)
      largest_q = std::max(largest_q, std::isfinite(q[i]) ? std::abs(q[i]) : 0);
    const Attention attention = {.q = Vectors::in(q, 0, width, width),
                                 .k = keys.of(paging, b, kv_head, largest_q, model),
                                 .v = values.of(paging, b, kv_head, 1, model),
                                 .keys_of = [&](int64_t) { return Span{0, length}; },
                                 .scale = scale,
                                 .soft_cap = soft_cap};
    const Estimates o = attend(precision, attention, rows, {.dtype = out.dtype}, out.dtype).o;
    const Doubles lost = Doubles::Constant(o.rows(), width, static_cast<double>(length) * lost_per_token);
    store(with_drift(o, lost), Lines::rows(first_row, rows.back() + 1, width), out);
  });
}

}  // namespace karat
