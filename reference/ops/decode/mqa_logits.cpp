// mqa_logits and paged_mqa_logits: indexer.h's score for a window of keys per query.
//
// mqa_logits:        row i sees keys k_start[i] <= j < min(k_end[i], n)
// paged_mqa_logits:  row b * next_n + u sees the first tokens of sequence b, up to and including itself.
//                    A page holds its slots' e4m3 values, and after all of them their f32 scales.
#include "reference/check/noise.h"
#include "reference/ops/common.h"
#include "reference/ops/decode/indexer.h"
#include "reference/ops/decode/paging.h"

namespace karat {
namespace {

/// The value class in which the queries are the last m keys, and each sees those up to itself.
constexpr const char* kCausalValues = "causal";

/// Of weights and of scales, whose product has to stay in the range of f32.
constexpr Magnitudes kFactorMagnitudes = {.tiny_exponent = -58, .huge_exponent = 45};

void make_scales(Tensor& scales, const Making& making) {
  fill_from_class(scales, making, kFactorMagnitudes);
  parallel_for(scales.size(), [&](int64_t i) { scales.set(i, std::abs(scales[i])); });
}

TensorSpec weights(const Case& c, int64_t rows) {
  TensorSpec spec = input("weights", DType::f32, {rows, c["heads"]});
  spec.magnitudes = kFactorMagnitudes;
  return spec;
}

/// The class of k_end decides both ends. Random windows may be empty, reversed, or reach past n.
Span draw_window(const Case& c, int64_t row) {
  const Values& values = c.values_of("k_end");
  const Random random = Random(values.seed).fork("windows");
  const int64_t n = c["n"];
  const int64_t longest = c["max_seqlen_k"] > 0 ? c["max_seqlen_k"] : n;
  if (values.name == kFullValues) return {0, n};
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

void make_starts(Tensor& starts, const Making& making) {
  for (int64_t i = 0; i < starts.size(); ++i)
    starts.set(i, static_cast<double>(draw_window(making.c, i).begin));
}

void make_ends(Tensor& ends, const Making& making) {
  const Case& c = making.c;
  for (int64_t i = 0; i < ends.size(); ++i) {
    const int64_t end = draw_window(c, i).end;
    const int64_t last = static_cast<int64_t>(making.earlier.at("k_start")[i]) + c["max_seqlen_k"];
    ends.set(i, static_cast<double>(c["max_seqlen_k"] > 0 && std::min(end, c["n"]) > last ? last : end));
  }
}

TensorSpecs dense_tensors(const Case& c) {
  const int64_t m = c["m"];
  const auto made = [](TensorSpec spec, void (*make)(Tensor&, const Making&)) {
    spec.make = make;
    return spec;
  };
  return {input("q", DType::e4m3, {m, c["heads"], c["head_dim"]}),
          input("kv", DType::e4m3, {c["n"], c["head_dim"]}),
          made(input("kv_scale", DType::f32, {c["n"]}), make_scales),
          weights(c, m),
          made(input("k_start", DType::i32, {m}), make_starts),
          made(input("k_end", DType::i32, {m}), make_ends),
          output("logits", DType::f32, {m, c["max_seqlen_k"] > 0 ? c["max_seqlen_k"] : c["n"]})};
}

std::function<Span(int64_t)> dense_windows(const Case& c, const Tensors& inputs) {
  return [&starts = inputs.at("k_start"), &ends = inputs.at("k_end"), n = c["n"]](int64_t i) {
    return Span{static_cast<int64_t>(starts[i]), std::min(static_cast<int64_t>(ends[i]), n)};
  };
}

void check_dense(const Case& c, const Tensors& inputs) {
  for (const char* name : {"kv_scale", "k_start", "k_end"}) {
    const Tensor& tensor = inputs.at(name);
    for (int64_t i = 0; i < tensor.size(); ++i)
      c.require(!(tensor[i] < 0), "{0} must be at least 0, got {0}[{1}] = {2}", name, i, tensor[i]);
  }
  const auto window_of = dense_windows(c, inputs);
  for (int64_t i = 0; i < c["m"] && c["max_seqlen_k"] > 0; ++i) {
    const Span window = window_of(i);
    c.require(window.size() <= c["max_seqlen_k"],
              "no window may be longer than max_seqlen_k={}, got {} to {} in row {}", c["max_seqlen_k"],
              window.begin, window.end, i);
  }
}

void dense_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const Vectors keys = Vectors::in(inputs.at("kv"), 0, c["head_dim"], c["head_dim"]);
  const Tensor& scales = inputs.at("kv_scale");
  expect_logits(
      {.q = inputs.at("q"),
       .weights = inputs.at("weights"),
       .read_key = [&](int64_t, int64_t j, double* values) { return keys.read(j, values) * scales[j]; },
       .keys_of = dense_windows(c, inputs),
       .rows_per_sequence = c["m"],
       .moves_left = c["max_seqlen_k"] > 0,
       .cleans = c.flag("clean_logits"),
       .wants_noise_model = noise_policy(c) != NoisePolicy::off},
      model, expected.at("logits"));
}

/// Where a slot's bytes lie in kv_cache. A place is page * page_size + slot.
struct CacheLayout {
  int64_t page_size, head_dim;

  explicit CacheLayout(const Case& c) : page_size(c["page_size"]), head_dim(c["head_dim"]) {}
  [[nodiscard]] int64_t page_start(int64_t place) const {
    return place / page_size * page_size * (head_dim + 4);
  }
  [[nodiscard]] int64_t values_at(int64_t place) const {
    return page_start(place) + place % page_size * head_dim;
  }
  [[nodiscard]] int64_t scale_at(int64_t place) const {
    return page_start(place) + page_size * head_dim + place % page_size * 4;
  }
  [[nodiscard]] double scale(const Tensor& cache, int64_t place) const {
    float value = 0;
    std::memcpy(&value, cache.data() + scale_at(place), sizeof value);
    return value;
  }
};

/// Unused slots are all ones, which is NaN both in e4m3 and in f32.
void make_cache(Tensor& cache, const Making& making) {
  const Case& c = making.c;
  const CacheLayout layout(c);
  const Paging paging(c, making.earlier, c["max_len"]);
  const int64_t places = c["pages"] * layout.page_size;
  Tensor values(DType::e4m3, {places, layout.head_dim});
  Tensor scales(DType::f32, {places});
  fill_from_class(values, making);
  make_scales(scales, {c, making.values, making.random.fork("scales"), making.earlier});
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

TensorSpecs paged_tensors(const Case& c) {
  const int64_t batch = c["batch"];
  const int64_t next_n = c["next_n"];
  TensorSpec cache = input("kv_cache", DType::u8, {c["pages"], c["page_size"] * (c["head_dim"] + 4)});
  cache.dense_only = true;
  cache.make = make_cache;
  return {input("q", DType::e4m3, {batch, next_n, c["heads"], c["head_dim"]}),
          paged_lengths(c.flag("per_token_lengths") ? Shape{batch, next_n} : Shape{batch}, c["max_len"]),
          block_tables(c),
          cache,
          weights(c, batch * next_n),
          output("logits", DType::f32, {batch * next_n, c["max_len"]})};
}

void check_paged(const Case& c, const Tensors& inputs) {
  const Paging paging(c, inputs, c["max_len"]);
  const CacheLayout layout(c);
  const Tensor& cache = inputs.at("kv_cache");
  for (int64_t place = 0, places = c["pages"] * layout.page_size; place < places; ++place) {
    const double scale = paging.is_used(place) ? layout.scale(cache, place) : 0;
    c.require(
        !(scale < 0),
        "a scale must be at least 0, got {} for slot {} of page {}; a page of kv_cache holds all its values, "
        "then all its scales",
        scale, place % layout.page_size, place / layout.page_size);
  }
}

void paged_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const Paging paging(c, inputs, c["max_len"]);
  const CacheLayout layout(c);
  const Tensor& cache = inputs.at("kv_cache");
  const Tensor& lengths = inputs.at("lengths");
  const int64_t next_n = c["next_n"];
  std::array<double, 256> value_of_code{};
  for (size_t code = 0; code < value_of_code.size(); ++code) value_of_code[code] = decode(DType::e4m3, code);
  const auto read_key = [&](int64_t row, int64_t t, double* values) {
    const int64_t place = paging.place(row / next_n, t);
    const uint8_t* codes = cache.data() + layout.values_at(place);
    for (int64_t p = 0; p < layout.head_dim; ++p) values[p] = value_of_code[codes[p]];
    return layout.scale(cache, place);
  };
  const auto keys_of = [&, per_token = c.flag("per_token_lengths")](int64_t row) {
    return Span{0, per_token ? static_cast<int64_t>(lengths[row])
                             : paging.length(row / next_n) - next_n + row % next_n + 1};
  };
  // The noise policy does not look at tensors of bytes.
  const bool has_random_keys =
      contains({"normal", "outliers", std::string(kGivenValues)}, c.values_of("kv_cache").name);
  expect_logits({.q = inputs.at("q"),
                 .weights = inputs.at("weights"),
                 .read_key = read_key,
                 .keys_of = keys_of,
                 .rows_per_sequence = next_n,
                 .moves_left = false,
                 .cleans = c.flag("clean_logits"),
                 .wants_noise_model = has_random_keys && noise_policy(c) != NoisePolicy::off},
                model, expected.at("logits"));
}

Param heads_param() {
  return param::dim("heads").trying({1, 2, 3, 8, 16, 24, 32, 32, 33, 64, 64, 72, 128, 130});
}
/// Of a dim that is multiplied by another to make an extent, which then cannot overflow.
constexpr int64_t kLargestFactor = int64_t{1} << 24;

Param head_dim_param() {
  return param::dim("head_dim")
      .at_most(kLargestFactor)
      .trying({1, 7, 16, 16, 32, 32, 48, 64, 100, 128, 128, 136});
}

ValueList widths_around_the_cache(const Case& c) {
  const int64_t room = std::min(c["max_pages"], c["pages"]) * c["page_size"];
  return {room, room, room + 37, std::max<int64_t>(room - 1, 0), room / 2};
}

Names classes_with(const Names& own) {
  Names classes = common_value_classes();
  classes.insert(classes.end(), own.begin(), own.end());
  return classes;
}

}  // namespace

Op declare_mqa_logits() {
  return {
      .name = "mqa_logits",
      .summary = "Indexer scores: rectified FP8 dot products with shared keys, summed over heads",
      .params = {param::dim("m"), param::dim("n"), heads_param(), head_dim_param(),
                 param::flag("clean_logits", true),
                 param::integer("max_seqlen_k", 0).trying([](const Case& c) {
                   return ValueList{0, 0, 0, 0, c["n"] / 4 + 1, c["n"] / 2 + 1, c["n"] + 3};
                 })},
      .tensors = dense_tensors,
      .check_inputs = check_dense,
      .reference = dense_reference,
      .flops =
          [](const Case& c) {
            const int64_t keys = c["max_seqlen_k"] > 0 ? std::min(c["max_seqlen_k"], c["n"]) : c["n"];
            return 2 * static_cast<double>(c["m"]) * static_cast<double>(keys) *
                   static_cast<double>(c["heads"]) * static_cast<double>(c["head_dim"]);
          },
      .value_classes = classes_with({kFullValues, kCausalValues}),
      .golden_cases =
          {"m=2 n=0 heads=2 head_dim=4 max_seqlen_k=3",
           "m=5 n=9 heads=3 head_dim=7 k_start.data=0,2,6,4,9 k_end.data=9,5,3,100,12 values=normal:1",
           "m=3 n=70 heads=32 head_dim=32 k_end.values=causal values=integers:2",
           "m=6 n=40 heads=4 head_dim=16 max_seqlen_k=11 values=outliers:3",
           "m=4 n=21 heads=2 head_dim=5 clean_logits=false kv.strides=1,21 logits.strides=24,1 q.offset=1 "
           "values=tiny:4",
           "m=2 n=5 heads=5 head_dim=136 clean_logits=false max_seqlen_k=4 values=huge:5",
           "m=7 n=30 heads=2 head_dim=3 values=special:6"},
      // Rows enough for the noise test; exact dot products over many tiles of keys.
      .verify_cases = {"m=64 n=96 heads=64 head_dim=128 k_end.values=causal",
                       "m=9 n=2100 heads=32 head_dim=64 values=integers:1"},
      .bench_cases =
          {"m=4096 n=8192 heads=64 head_dim=128 k_end.values=full vs scaled_gemm m=8192 n=8192 k=4096 "
           "a_block_m=0 a_block_k=0 b_block_n=0 b_block_k=0"},
      .model_cases =
          {{"DeepSeek-V3.2 indexer, 2048 new tokens of 4096",
            "m=2048 n=4096 heads=64 head_dim=128 k_end.values=causal"},
           {"DeepSeek-V3.2 indexer, windows moved left",
            "m=1024 n=8192 heads=64 head_dim=128 clean_logits=false max_seqlen_k=2048 k_end.values=causal"}},
  };
}

Op declare_paged_mqa_logits() {
  return {
      .name = "paged_mqa_logits",
      .summary = "Indexer scores of each sequence's newest tokens over a paged FP8 cache",
      .params = {param::dim("batch").by_default(1),
                 param::dim("next_n").at_most(kLargestFactor).by_default(1).trying({1, 1, 1, 2, 2, 3, 5}),
                 heads_param(), head_dim_param(), param::dim("pages"),
                 param::dim("page_size").at_least(1).trying({1, 3, 8, 16, 64, 64, 64, 64, 100, 128, 192}),
                 param::dim("max_pages"),
                 param::dim("max_len")
                     .by_default([](const Case& c) -> Value {
                       return static_cast<int64_t>(std::min<double>(
                           static_cast<double>(c["max_pages"]) * static_cast<double>(c["page_size"]),
                           kLargestDim));
                     })
                     .trying(widths_around_the_cache),
                 param::flag("clean_logits", false), param::flag("per_token_lengths", false)},
      .tensors = paged_tensors,
      .check_inputs = check_paged,
      .reference = paged_reference,
      .value_classes = classes_with({kFullValues, kIdleValues}),
      .golden_cases =
          {"batch=2 heads=2 head_dim=4 pages=0 page_size=4 max_pages=1 clean_logits=true",
           "batch=4 next_n=2 heads=3 head_dim=7 pages=6 page_size=3 max_pages=4 clean_logits=true "
           "lengths.data=10,0,1,6 values=normal:1",
           "batch=2 heads=32 head_dim=32 pages=3 page_size=64 max_pages=2 max_len=100 lengths.data=99,64 "
           "values=integers:2",
           "batch=2 next_n=3 heads=4 head_dim=16 pages=4 page_size=8 max_pages=3 per_token_lengths=true "
           "clean_logits=true lengths.data=20,3,17,0,9,8 values=outliers:3",
           "batch=2 heads=2 head_dim=5 pages=3 page_size=7 max_pages=2 max_len=15 lengths.data=14,11 "
           "block_tables.data=2,0,2,1 kv_cache.offset=1 logits.strides=1,2 values=tiny:4",
           "batch=3 heads=2 head_dim=3 pages=9 page_size=4 max_pages=3 values=special:5"},
      .verify_cases = {"batch=32 next_n=2 heads=64 head_dim=128 pages=32 page_size=64 max_pages=2",
                       "batch=3 heads=32 head_dim=64 pages=80 page_size=64 max_pages=40 clean_logits=true "
                       "values=integers:1"},
      .bench_cases =
          {"batch=64 heads=64 head_dim=128 pages=32768 page_size=64 max_pages=512 lengths.values=full"},
      .model_cases = {{"DeepSeek-V3.2 indexer, 32 sequences of up to 16384 tokens",
                       "batch=32 heads=64 head_dim=128 pages=4096 page_size=64 max_pages=256 max_len=20000"},
                      {"DeepSeek-V3.2 indexer with a draft token",
                       "batch=16 next_n=2 heads=64 head_dim=128 pages=2048 page_size=64 max_pages=256 "
                       "per_token_lengths=true clean_logits=true"}},
  };
}

}  // namespace karat
