// How the queries, caches and scales of paged_attention and mla_attention are generated.
//
// Each kind of vector is made by itself, a cache's as [kv_heads, pages, page_size, width], and then put where
// the layout has it. So layouts and packings change no value.
#include "reference/ops/attention/modifiers.h"
#include "reference/ops/decode/decode.h"
#include "reference/ops/decode/paged_case.h"
#include "reference/ops/op_classes.h"

namespace karat {
namespace {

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
  const double scale = std::abs(context.c.real("scale"));
  if (context.values.name != kFarScores || has_scales(context.c, "k") || scale < 0x1p-7 || scale > 0x1p8)
    return;
  const int64_t width = vectors.shape().back();
  for (int64_t i = 0; i < vectors.size(); i += width) vectors.set(i, first(i / width));
}

/// The class `sparse`.
void thin_values(Tensor& values, const InputContext& context) {
  if (context.values.name != kSparseValues) return;
  const int64_t width = values.shape().back();
  parallel_for(values.size(), [&](int64_t i) {
    if (i % width != i / width % width) values.set_code(i, 0);
  });
}

void make_keys(Tensor& keys, const InputContext& context) {
  const Case& c = context.c;
  fill_pages(keys, context, kScoreMagnitudes);
  const Random signs = context.random.fork(kFarScores);
  offset_scores(keys, context,
                [&, places = c["pages"] * c["page_size"], scale = c.real("scale")](int64_t row) {
                  return (signs.below(row / places, 3) == 0 ? 256 : -256) / scale;
                });
  poison_unused(keys, context, keys.shape().back());
}

/// MLA's values are keys too.
void make_values(Tensor& values, const InputContext& context, bool are_keys) {
  fill_pages(values, context, are_keys ? kScoreMagnitudes : kValueMagnitudes);
  thin_values(values, context);
  poison_unused(values, context, values.shape().back());
}

/// Neighbours differ by up to 12 times. They bring i8 codes, which lie around 32, back to about 1.
void make_scales(Tensor& scales, const InputContext& context, DType codes) {
  const bool is_per_token = context.c.is("kv_scale", "token");
  if (context.values.is_special() && is_per_token) {
    fill_pages(scales, context, {});
  } else {
    const int64_t step = context.values.has_few_values() ? 0 : 2;
    parallel_for(scales.size(), [&](int64_t i) {
      const int exponent =
          (codes == DType::i8 ? -5 : 0) - static_cast<int>(context.random.below(step * i, 3));
      scales.set(i, (0.5 + context.random.uniform(step * i + 1)) * power_of_two(exponent));
    });
  }
  if (is_per_token) poison_unused(scales, context, 1);
}

/// Makes `tensor`, or the part of it that `map` has, from a dense tensor of `shape` that `make` fills.
/// `locate(row)` gives the head and place of a row of that.
template <class Locate, class Make>
void make_through(Tensor& tensor, const VectorMap& map, const Shape& shape, const Locate& locate,
                  const Make& make) {
  Tensor dense(tensor.dtype(), shape);
  make(dense);
  if (dense.size() == 0) return;
  const int64_t bytes = element_bytes(tensor.dtype());
  parallel_for(dense.size() / map.width, map.width, [&](int64_t row) {
    const auto [head, place] = locate(row);
    std::copy_n(dense.data() + row * map.width * bytes, map.width * bytes,
                tensor.data() + map.at(head, place) * bytes);
  });
}

template <class Make>
void make_in_cache(Tensor& tensor, const Case& c, const VectorMap& map, const Make& make) {
  const Shape shape = {PagedLayout(c).kv_heads, c["pages"], c["page_size"], map.width};
  if (tensor.shape() == shape && map.slot_step == map.width && map.page_step == shape[2] * map.width)
    return make(tensor);
  const auto locate = [places = shape[1] * shape[2]](int64_t row) {
    return std::pair(row / places, row % places);
  };
  make_through(tensor, map, shape, locate, make);
}

/// With the stream that the part has when it is a tensor of its own.
InputContext as_input(const InputContext& context, const char* name) {
  return {context.c, context.values, Random(context.values.seed).fork(name), context.earlier};
}

void make_cache(Tensor& cache, const InputContext& context, const std::string& name) {
  const PagedLayout layout(context.c);
  const bool is_mla = is_latent(context.c);
  if (layout.k.back().tensor == name) {
    make_in_cache(cache, context.c, layout.k.back(),
                  [&](Tensor& keys) { make_keys(keys, as_input(context, is_mla ? "kpe" : "k_pages")); });
  }
  if (layout.v.tensor == name) {
    make_in_cache(cache, context.c, layout.v, [&](Tensor& values) {
      make_values(values, as_input(context, is_mla ? "ckv" : "v_pages"), is_mla);
    });
  }
}

void make_queries(Tensor& q, const InputContext& context, const std::string& name) {
  const PagedLayout layout(context.c);
  const int64_t heads = layout.heads.value();
  for (const VectorMap& part : layout.q) {
    if (part.tensor != name) continue;
    const bool is_last = &part == &layout.q.back();
    const char* own_name = layout.q.size() == 1 ? "q" : is_last ? "q_pe" : "q_nope";
    const auto locate = [heads](int64_t row) { return std::pair(row % heads, row / heads); };
    make_through(q, part, {layout.tokens.value(), heads, part.width}, locate, [&](Tensor& dense) {
      fill_from_class(dense, as_input(context, own_name), kScoreMagnitudes);
      if (is_last) offset_scores(dense, context, [](int64_t) { return 256; });
    });
  }
}

/// That of the last query of some sequence, without its sink.
std::function<double(int64_t)> usual_lse(const InputContext& context) {
  return [problem = std::make_shared<PagedCase>(context.c, context.earlier)](int64_t head) {
    const int64_t sequences = problem->paging.sequences();
    for (int64_t tried = 0; tried < std::min<int64_t>(sequences, 8); ++tried) {
      const int64_t b = (head + tried) % sequences;
      const int64_t last = problem->queries(b).size() - 1;
      if (last < 0) continue;
      RunningSoftmax softmax(1, 0);
      softmax.add(problem->heads(b, head / problem->group), {last * problem->group + head % problem->group});
      if (std::isfinite(softmax.lse(0))) return softmax.lse(0);
    }
    return 0.0;
  };
}

}  // namespace

TensorSpecs query_inputs(const Case& c, const PagedLayout& layout) {
  TensorSpecs specs;
  for (const VectorMap& part : layout.q) {
    if (!specs.empty() && specs.back().name == part.tensor) continue;
    specs.emplace_back(input(part.tensor, c.dtype("dtype"), part.axes)).make =
        [name = part.tensor](Tensor& q, const InputContext& context) { make_queries(q, context, name); };
  }
  return specs;
}

TensorSpec cache_input(const VectorMap& map, DType dtype) {
  TensorSpec spec = input(map.tensor, dtype, map.axes);
  spec.make = [name = map.tensor](Tensor& cache, const InputContext& context) {
    make_cache(cache, context, name);
  };
  return spec;
}

TensorSpec scale_input(const VectorMap& map, DType codes) {
  TensorSpec spec = input(map.tensor, DType::f32, map.axes);
  spec.make = [map, codes](Tensor& scales, const InputContext& context) {
    const auto make = [&](Tensor& dense) { make_scales(dense, context, codes); };
    context.c.is("kv_scale", "token") ? make_in_cache(scales, context.c, map, make) : make(scales);
  };
  return spec;
}

TensorSpecs modifier_inputs(const Case& c, const PagedLayout& layout) {
  const DimExpr& heads = layout.heads;
  if (c.is("table", "sparse")) return {sinks_input(heads, usual_lse)};
  return {slopes_input(c, heads), sinks_input(heads, usual_lse)};
}

}  // namespace karat
