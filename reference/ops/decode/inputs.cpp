// The inputs of the decoding ops that a value class alone does not make.
#include <numeric>

#include "reference/ops/decode/decode.h"
#include "reference/ops/op_classes.h"

namespace karat {
namespace {

/// Sequences take up to twice their share of the pages, so the work follows the size of the cache.
void make_lengths(Tensor& lengths, const InputContext& context, int64_t limit) {
  if (lengths.size() == 0) return;
  const Case& c = context.c;
  const int64_t page_size = c["page_size"];
  const bool is_full = context.values.name == kFullValues;
  const int64_t share = ceil_div(c["pages"] * (is_full ? 1 : 2), c["batch"]);
  const int64_t longest = std::min(limit, room_in(std::min({c["max_pages"], c["pages"], share}), page_size));
  for (int64_t i = 0; i < lengths.size(); ++i) {
    if (is_idle(context.values, context.random, i)) continue;
    const int64_t any = 1 + context.random.below(3 * i, std::max<int64_t>(longest, 1));
    const int64_t nudge = context.random.below(3 * i + 1, 3);
    const std::array<int64_t, 12> kinds = {nudge,
                                           longest,
                                           longest,
                                           round_up(any, page_size) + nudge - 1,
                                           round_up(any, 64) + nudge - 1,
                                           any,
                                           any,
                                           any,
                                           any,
                                           any,
                                           any,
                                           any};
    const int64_t length = is_full ? longest : kinds[context.random.below(3 * i + 2, kinds.size())];
    lengths.set(i, static_cast<double>(std::min(length, longest)));
  }
}

void make_tables(Tensor& tables, const InputContext& context) {
  const Case& c = context.c;
  const int64_t pages = c["pages"];
  const int64_t max_pages = c["max_pages"];
  std::vector<int64_t> order(std::min<int64_t>(pages, INT32_MAX));
  std::iota(order.begin(), order.end(), 0);
  const Random shuffle = context.random.fork("shuffle");
  for (int64_t i = 1; i < std::ssize(order); ++i) std::swap(order[i], order[shuffle.below(i, i + 1)]);
  const std::vector<int64_t> lengths = longest_per_sequence(c, context.earlier.at("lengths"));
  size_t taken = 0;
  for (int64_t b = 0; b < std::ssize(lengths); ++b) {
    const int64_t used = pages > 0 ? ceil_div(lengths[b], c["page_size"]) : 0;
    for (int64_t column = 0, i = b * max_pages; column < max_pages; ++column, ++i) {
      const std::array<int64_t, 6> unused = {-1, -1, 0, pages, INT32_MAX, INT32_MIN};
      const int64_t page =
          column < used ? order[taken++ % order.size()] : unused[context.random.below(i, unused.size())];
      tables.set(i, static_cast<double>(page));
    }
  }
}

/// Larger q and K would leave the scores too uncertain to check.
constexpr Magnitudes kScoreMagnitudes = {.tiny_exponent = -20, .huge_exponent = 2};
constexpr Magnitudes kValueMagnitudes = {.huge_exponent = 100};

/// Sets what no sequence uses to NaN, or in i8 to its lowest value.
void poison_unused(Tensor& tensor, const InputContext& context, int64_t width) {
  if (tensor.size() == 0) return;
  const Paging paging(context.c, context.earlier);
  const int64_t places = context.c["pages"] * context.c["page_size"];
  const uint64_t code = encode(tensor.dtype(), is_integer(tensor.dtype()) ? -kInfinity : kNaN);
  parallel_for(tensor.size() / width, width, [&](int64_t row) {
    if (paging.is_used(row % places)) return;
    for (int64_t i = row * width; i < (row + 1) * width; ++i) tensor.set_code(i, code);
  });
}

/// One NaN or extreme value spoils every head of its sequence, so `special` keeps those to one page.
void fill_pages(Tensor& tensor, const InputContext& context, const Magnitudes& magnitudes) {
  fill_from_class(tensor, context, magnitudes);
  if (!context.values.is_special() || tensor.size() == 0) return;
  const int64_t pages = tensor.shape()[0] * tensor.shape()[1];
  const int64_t wild_page = context.random.fork("wild").below(0, pages);
  const double limit = 64 * power_of_two(magnitudes.huge_exponent.value_or(0));
  parallel_for(tensor.size(), [&](int64_t i) {
    if (i / (tensor.size() / pages) != wild_page && !(std::abs(tensor[i]) <= limit)) tensor.set(i, 1);
  });
}

/// The class `far_scores`, through the first element of each vector. `first(row)` is that of a row.
void offset_scores(Tensor& vectors, const InputContext& context,
                   const std::function<double(int64_t)>& first) {
  const Case& c = context.c;
  const double scale = std::abs(c.real("scale"));
  if (context.values.name != kFarScores || has_token_scales(c, "k") || scale < 0x1p-7 || scale > 0x1p8)
    return;
  for (int64_t i = 0; i < vectors.size(); i += c["head_dim"]) vectors.set(i, first(i / c["head_dim"]));
}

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

TensorSpec paged_lengths(DimExprs shape, int64_t limit) {
  TensorSpec spec = input("lengths", DType::i32, std::move(shape));
  spec.make = [limit](Tensor& lengths, const InputContext& context) {
    make_lengths(lengths, context, limit);
  };
  return spec;
}

TensorSpec block_tables(const Case& c) {
  TensorSpec spec = input("block_tables", DType::i32, {c.dim("batch"), c.dim("max_pages")});
  spec.make = make_tables;
  return spec;
}

TensorSpec paged_queries(const Case& c) {
  TensorSpec q = input("q", c.dtype("dtype"), {c.dim("batch"), c.dim("heads"), c.dim("head_dim")});
  q.make = [](Tensor& queries, const InputContext& context) {
    fill_from_class(queries, context, kScoreMagnitudes);
    offset_scores(queries, context, [](int64_t) { return 256; });
  };
  return q;
}

void make_key_pages(Tensor& keys, const InputContext& context) {
  const Case& c = context.c;
  fill_pages(keys, context, kScoreMagnitudes);
  const Random signs = context.random.fork(kFarScores);
  offset_scores(keys, context,
                [&, places = c["pages"] * c["page_size"], scale = c.real("scale")](int64_t row) {
                  return (signs.below(row / places, 3) == 0 ? 256 : -256) / scale;
                });
  poison_unused(keys, context, context.c["head_dim"]);
}

void make_value_pages(Tensor& values, const InputContext& context) {
  const int64_t width = context.c["head_dim"];
  fill_pages(values, context, kValueMagnitudes);
  if (context.values.name == kSparseValues) {
    parallel_for(values.size(), [&](int64_t i) {
      if (i % width != i / width % width) values.set_code(i, 0);
    });
  }
  poison_unused(values, context, width);
}

/// Neighbouring tokens differ by up to 12 times. They bring i8 codes, which lie around 32, back to about 1.
TensorSpec token_scales(const Case& c, const std::string& side) {
  TensorSpec spec =
      input(side + "_scale", DType::f32, {c.dim("kv_heads"), c.dim("pages"), c.dim("page_size")});
  spec.make = [largest = c.is(side + "_dtype", "i8") ? -5 : 0](Tensor& scales, const InputContext& context) {
    if (context.values.is_special()) {
      fill_pages(scales, context, {});
    } else {
      const int64_t step = context.values.has_few_values() ? 0 : 2;
      parallel_for(scales.size(), [&](int64_t i) {
        const int exponent = largest - static_cast<int>(context.random.below(step * i, 3));
        scales.set(i, (0.5 + context.random.uniform(step * i + 1)) * power_of_two(exponent));
      });
    }
    poison_unused(scales, context, 1);
  };
  return spec;
}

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
