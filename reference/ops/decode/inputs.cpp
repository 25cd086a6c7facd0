// The inputs of the indexer ops that a value class alone does not make.
#include "reference/ops/decode/decode.h"
#include "reference/ops/op_classes.h"

namespace karat {
namespace {

/// Of weights and of scales, whose product has to stay in the range of f32.
constexpr Magnitudes kFactorMagnitudes = {.tiny_exponent = -58, .huge_exponent = 45};

/// The class of k_end decides both ends. Random windows may be empty, reversed, or reach past n.
Span draw_window(const Case& c, int64_t row) {
  const Values& values = c.values_of("k_end");
  const Random random = Random(values.seed).fork("windows");
  const int64_t n = c["n"];
  const int64_t longest = c["max_seqlen_k"] > 0 ? c["max_seqlen_k"] : n;
  if (values.name == kFullValues) return {0, n};
  if (is_idle(values, random, row)) return {row % (n + 1), row % (n + 1)};
  if (values.name == kCausalValues) {
    const int64_t end = std::max<int64_t>(row + n - c["m"] + 1, 0);
    return {std::max<int64_t>(end - longest, 0), end};
  }
  const int64_t a = random.below(3 * row, n + 1);
  const int64_t b = random.below(3 * row + 1, n + 1);
  const auto [low, high] = std::minmax(a, b);
  const std::array<Span, 10> kinds = {{{0, n},
                                       {0, n},
                                       {0, high},
                                       {0, high},
                                       {low / 4, high},
                                       {low, high},
                                       {low, n + 1 + a},
                                       {low / 2, INT32_MAX},
                                       {a, b},
                                       {n + b % 2, n + a}}};
  return kinds[random.below(3 * row + 2, kinds.size())];
}

}  // namespace

void make_indexer_scales(Tensor& scales, const InputContext& context) {
  fill_from_class(scales, context, kFactorMagnitudes);
  parallel_for(scales.size(), [&](int64_t i) { scales.set(i, std::abs(scales[i])); });
}

TensorSpec indexer_weights(const Case& c, const DimExpr& rows) {
  TensorSpec spec = input("weights", DType::f32, {rows, c.dim("heads")});
  spec.magnitudes = kFactorMagnitudes;
  return spec;
}

void make_window_starts(Tensor& starts, const InputContext& context) {
  for (int64_t i = 0; i < starts.size(); ++i)
    starts.set(i, static_cast<double>(draw_window(context.c, i).begin));
}

void make_window_ends(Tensor& ends, const InputContext& context) {
  const Case& c = context.c;
  for (int64_t i = 0; i < ends.size(); ++i) {
    const int64_t end = draw_window(c, i).end;
    const int64_t last = static_cast<int64_t>(context.earlier.at("k_start")[i]) + c["max_seqlen_k"];
    ends.set(i, static_cast<double>(c["max_seqlen_k"] > 0 && std::min(end, c["n"]) > last ? last : end));
  }
}

/// Unused slots are all ones, which is NaN both in e4m3 and in f32.
void make_indexer_cache(Tensor& cache, const InputContext& context) {
  const Case& c = context.c;
  const IndexerCacheLayout layout(c);
  const Paging paging(c, context.earlier, c["max_len"]);
  const int64_t places = c["pages"] * layout.page_size;
  Tensor values(DType::e4m3, {places, layout.head_dim});
  Tensor scales(DType::f32, {places});
  fill_from_class(values, context);
  make_indexer_scales(scales, {c, context.values, context.random.fork("scales"), context.earlier});
  parallel_for(places, layout.head_dim, [&](int64_t place) {
    const auto put = [&](int64_t offset, const Tensor& source, int64_t bytes) {
      if (paging.is_used(place)) {
        std::copy_n(source.data() + place * bytes, bytes, cache.data() + offset);
      } else {
        std::fill_n(cache.data() + offset, bytes, 0xFF);
      }
    };
    put(layout.values_at(place), values, layout.head_dim);
    put(layout.scale_at(place), scales, 4);
  });
}

}  // namespace karat
