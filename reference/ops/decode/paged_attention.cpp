// paged_attention: one query token per sequence attends to the first lengths[b] tokens of a paged cache.
//
//   z[t] = cap(scale * q[b,h,:] . K[t])        out[b,h,:] = sum_t exp(z[t]) * V[t] / sum_t exp(z[t])
//
// K[t] and V[t] belong to KV head h / (heads / kv_heads); 8-bit ones are multiplied by their token's scale.
// Length 0 gives zeros. A kernel may round the exponentials to `dtype`.
#include "reference/check/noise.h"
#include "reference/ops/attention/attention_core.h"
#include "reference/ops/common.h"
#include "reference/ops/decode/paging.h"
#include "reference/ops/gemm/product.h"

namespace karat {
namespace {

/// The value class in which each token of V has one nonzero element. A column of the result then has few
/// terms, so one lost token stands out of the bound in a long sequence too.
constexpr const char* kSparseValues = "sparse";

/// Larger q and K would leave the scores too uncertain to check.
constexpr Magnitudes kScoreMagnitudes = {.tiny_exponent = -20, .huge_exponent = 2};
constexpr Magnitudes kValueMagnitudes = {.huge_exponent = 100};

/// `side` is "k" or "v".
bool is_quantized(const Case& c, const std::string& side) {
  return c.text(side + "_dtype") != c.text("dtype");
}

/// Sets what no sequence uses to NaN, or in i8 to its lowest value.
void spoil_unused(Tensor& tensor, const Making& making, int64_t width) {
  if (tensor.size() == 0) return;
  const Paging paging(making.c, making.earlier);
  const int64_t places = making.c["pages"] * making.c["page_size"];
  const uint64_t code = encode(tensor.dtype(), is_integer(tensor.dtype()) ? -kInfinity : kNaN);
  parallel_for(tensor.size() / width, width, [&](int64_t row) {
    if (paging.is_used(row % places)) return;
    for (int64_t i = row * width; i < (row + 1) * width; ++i) tensor.set_code(i, code);
  });
}

/// One NaN or extreme value spoils every head of its sequence, so `special` keeps those to one page.
void fill_pages(Tensor& tensor, const Making& making, const Magnitudes& magnitudes) {
  fill_from_class(tensor, making, magnitudes);
  if (making.values.name != "special" || tensor.size() == 0) return;
  const int64_t pages = tensor.shape()[0] * tensor.shape()[1];
  const int64_t wild_page = making.random.fork("wild").below(0, pages);
  const double limit = 64 * power_of_two(magnitudes.huge_exponent.value_or(0));
  parallel_for(tensor.size(), [&](int64_t i) {
    if (i / (tensor.size() / pages) != wild_page && !(std::abs(tensor[i]) <= limit)) tensor.set(i, 1);
  });
}

void make_keys(Tensor& keys, const Making& making) {
  fill_pages(keys, making, kScoreMagnitudes);
  spoil_unused(keys, making, making.c["head_dim"]);
}

void make_values(Tensor& values, const Making& making) {
  const int64_t width = making.c["head_dim"];
  fill_pages(values, making, kValueMagnitudes);
  if (making.values.name == kSparseValues) {
    parallel_for(values.size(), [&](int64_t i) {
      if (i % width != i / width % width) values.set_code(i, 0);
    });
  }
  spoil_unused(values, making, width);
}

/// Neighbouring tokens differ by up to 12 times. They bring i8 codes, which lie around 32, back to about 1.
TensorSpec token_scales(const Case& c, const std::string& side) {
  TensorSpec spec = input(side + "_scale", DType::f32, {c["kv_heads"], c["pages"], c["page_size"]});
  spec.make = [largest = c.is(side + "_dtype", "i8") ? -5 : 0](Tensor& scales, const Making& making) {
    if (making.values.name == "special") {
      fill_pages(scales, making, {});
    } else {
      parallel_for(scales.size(), [&](int64_t i) {
        const int exponent = largest - static_cast<int>(making.random.below(2 * i, 3));
        scales.set(i, (0.5 + making.random.uniform(2 * i + 1)) * power_of_two(exponent));
      });
    }
    spoil_unused(scales, making, 1);
  };
  return spec;
}

TensorSpecs tensors(const Case& c) {
  const Shape rows = {c["batch"], c["heads"], c["head_dim"]};
  TensorSpecs specs = {input("q", c.dtype("dtype"), rows), paged_lengths({c["batch"]}), block_tables(c)};
  specs[0].magnitudes = kScoreMagnitudes;
  for (const std::string side : {"k", "v"}) {
    specs.push_back(input(side + "_pages", c.dtype(side + "_dtype"),
                          {c["kv_heads"], c["pages"], c["page_size"], c["head_dim"]}));
    specs.back().make = side == "k" ? make_keys : make_values;
    if (is_quantized(c, side)) specs.push_back(token_scales(c, side));
  }
  specs.push_back(output("out", c.dtype("dtype"), rows));
  return specs;
}

/// K or V of one KV head and sequence.
struct Cache {
  const Tensor& pages;
  const Tensor* scales;

  Cache(const Case& c, const Tensors& inputs, const std::string& side)
      : pages(inputs.at(side + "_pages")),
        scales(is_quantized(c, side) ? &inputs.at(side + "_scale") : nullptr) {}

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

void reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  Expectation& out = expected.at("out");
  out.make_bounded();
  if (out.size() == 0) return;
  out.add_states();
  const SumRules rules = {.weights = {.dtype = out.dtype},
                          .result = out.dtype,
                          .wants_noise_model = noise_policy(c) != NoisePolicy::off};
  if (rules.wants_noise_model) out.add_noise_model();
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
    Attended attended = attend(attention, rows, rules, model);
    for (int64_t i = 0; i < std::ssize(attended.o); ++i) {
      attended.o[i].bound += static_cast<double>(length) * lost_per_token;
      attended.o[i].store(out, first_row * width + i);
    }
  });
}

ValueList small_divisors_of_heads(const Case& c) {
  ValueList divisors;
  for (const int64_t each : {1, 2, 3, 4, 8}) {
    if (c["heads"] % each == 0) divisors.emplace_back(each);
  }
  return divisors;
}

Param page_dtype(const std::string& name) {
  using enum DType;
  return param::dtype(name, {f32, f16, bf16, i8, e4m3, e5m2})
      .by_default_as("dtype")
      .one_of([](const Case& c) { return ValueList{c.text("dtype"), "i8", "e4m3", "e5m2"}; })
      .trying([name](const Case& c) {
        // V mostly has K's width, as in real caches.
        const Value& usual = c.value(name == "v_dtype" ? "k_dtype" : "dtype");
        return ValueList{usual, usual, usual, usual, c.text("dtype"), "i8", "e4m3", "e5m2"};
      });
}

constexpr const char* kLlama = "heads=32 kv_heads=8 head_dim=128 page_size=16 dtype=bf16 scale=0.088388346 ";

}  // namespace

Op declare_paged_attention() {
  using enum DType;
  Names classes = common_value_classes();
  classes.insert(classes.end(), {kFullValues, kIdleValues, kSparseValues});
  const std::string llama = kLlama;
  return {
      .name = "paged_attention",
      .summary = "Grouped-query attention of one token per sequence over a paged KV cache",
      .params = {param::dim("batch").by_default(1),
                 param::dim("heads").trying({1, 2, 3, 4, 6, 8, 9, 12, 16, 20, 32}),
                 param::dim("kv_heads").at_least(1).trying(small_divisors_of_heads),
                 param::dim("head_dim")
                     .trying(
                         {1, 3, 8, 16, 20, 32, 40, 64, 64, 65, 80, 96, 127, 128, 128, 128, 192, 256, 264}),
                 param::dim("pages"),
                 param::dim("page_size").at_least(1).trying({1, 2, 3, 7, 8, 16, 16, 24, 32, 64, 100}),
                 param::dim("max_pages"), param::dtype("dtype", {f16, f32, bf16}), page_dtype("k_dtype"),
                 page_dtype("v_dtype"),
                 param::real("scale", 1).trying({1.0, 0.25, 0.125, 0.125, rn_f32(0.088388346), -0.5, 0.0}),
                 param::real("soft_cap", 0).at_least(0).trying({0.0, 0.0, 0.0, 1.5, 30.0}),
                 param::integer("k_splits", 16).at_least(1).trying({16, 16, 1, 2, 3, 200})},
      .check_params =
          [](const Case& c) {
            c.require(c["heads"] % c["kv_heads"] == 0, "kv_heads must divide heads={}, got {}", c["heads"],
                      c["kv_heads"]);
          },
      .tensors = tensors,
      .check_inputs = [](const Case& c, const Tensors& inputs) { const Paging checked(c, inputs); },
      .reference = reference,
      .value_classes = classes,
      .golden_cases =
          {"batch=0 heads=2 kv_heads=1 head_dim=4 pages=1 page_size=2 max_pages=1",
           "batch=4 heads=4 kv_heads=2 head_dim=8 pages=9 page_size=4 max_pages=5 lengths.data=3,0,17,8 "
           "values=normal:1",
           "batch=2 heads=2 kv_heads=1 head_dim=8 pages=19 page_size=16 max_pages=20 dtype=bf16 scale=0.25 "
           "k_splits=3 "
           "lengths.data=290,65 values=sparse:2",
           "batch=3 heads=3 kv_heads=3 head_dim=5 pages=4 page_size=3 max_pages=3 dtype=f32 scale=-0.5 "
           "soft_cap=1.5 "
           "q.offset=1 out.strides=1,3,9 values=outliers:3",
           "batch=2 heads=9 kv_heads=1 head_dim=16 pages=5 page_size=8 max_pages=4 k_dtype=i8 v_dtype=e4m3 "
           "scale=0.25 "
           "soft_cap=30 lengths.data=31,9 values=normal:4",
           "batch=2 heads=2 kv_heads=2 head_dim=6 pages=3 page_size=7 max_pages=2 dtype=bf16 v_dtype=e5m2 "
           "lengths.data=14,11 block_tables.data=2,0,2,1 values=huge:5",
           "heads=1 kv_heads=1 head_dim=128 pages=3 page_size=8 max_pages=3 dtype=bf16 scale=0.125 "
           "lengths.data=19 "
           "values=integers:6"},
      // Rows enough for the noise test; one lost token among thousands; pages past element 2^31.
      .verify_cases =
          {"batch=8 heads=32 kv_heads=2 head_dim=64 pages=64 page_size=16 max_pages=8 dtype=bf16 scale=0.125 "
           "lengths.values=full",
           "batch=2 heads=2 kv_heads=1 head_dim=128 pages=600 page_size=16 max_pages=600 scale=0.015625 "
           "lengths.data=4097,5000 values=sparse:1",
           "batch=2 heads=4 kv_heads=1 head_dim=64 pages=4 page_size=16 max_pages=2 lengths.values=full "
           "k_pages.strides=64,1073741840,64,1 v_pages.strides=64,1073741856,64,1"},
      .bench_cases = {llama + "batch=32 pages=16384 max_pages=512 lengths.values=full",
                      llama + "pages=8192 max_pages=8192 lengths.values=full"},
      .model_cases =
          {{"Llama 3 8B, 16 sequences of up to 8192 tokens", llama + "batch=16 pages=4096 max_pages=512"},
           {"Llama 3 70B with an FP8 cache",
            "batch=8 heads=64 kv_heads=8 head_dim=128 pages=2048 page_size=16 max_pages=512 dtype=bf16 "
            "k_dtype=e4m3 v_dtype=e4m3 scale=0.088388346"},
           {"Gemma 2 9B, with its soft cap",
            "batch=8 heads=16 kv_heads=8 head_dim=256 pages=512 page_size=32 max_pages=128 dtype=bf16 "
            "scale=0.0625 soft_cap=50 values=outliers:0"},
           {"Falcon 7B, one KV head, with an i8 cache",
            "batch=32 heads=71 kv_heads=1 head_dim=64 pages=2048 page_size=16 max_pages=128 k_dtype=i8 "
            "v_dtype=i8 scale=0.125"}},
  };
}

}  // namespace karat
