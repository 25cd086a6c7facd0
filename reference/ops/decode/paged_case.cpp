#include "reference/ops/decode/paged_case.h"

#include <ranges>
#include <utility>

#include "reference/ops/attention/modifiers.h"
#include "reference/ops/decode/decode.h"
#include "reference/ops/indices.h"

namespace karat {
namespace {

/// `order` names the axes before the vectors' own: heads, pages, slots, tokens, and 2 for K and V, of which
/// this is `part`. `pitch` is the last axis, if there is one.
VectorMap map_of(const Case& c, std::string tensor, std::string_view order, const DimExpr& heads,
                 const std::optional<DimExpr>& pitch, int64_t part = 0) {
  VectorMap map = {.tensor = std::move(tensor), .width = pitch ? pitch->value() : 1};
  map.axes.reserve(order.size() + 1);
  if (pitch) map.axes.push_back(*pitch);
  auto step = static_cast<uint64_t>(map.width);  // it may wrap in a case that is about to be refused
  const auto add_axis = [&](const DimExpr& extent) {
    map.axes.push_back(extent);
    return static_cast<int64_t>(std::exchange(step, step * extent.value()));
  };
  for (const char axis : order | std::views::reverse) {
    if (axis == 'h') map.head_step = add_axis(heads);
    if (axis == 'p') map.page_step = add_axis(c.dim("pages"));
    if (axis == 's') map.slot_step = add_axis(c.dim("page_size"));
    if (axis == 't') map.page_step = add_axis(c.dim(c.flag("varlen") ? "tq" : "batch"));
    if (axis == '2') map.start = add_axis(2) * part;
  }
  std::ranges::reverse(map.axes);
  if (order.find('s') != std::string_view::npos) map.page_size = c["page_size"];
  return map;
}

/// The latent and the positional part of MLA's vectors.
std::vector<VectorMap> latent_maps(const Case& c, std::string_view order, const char* latent,
                                   const char* positional, const char* joined) {
  if (c.is("packing", "separate"))
    return {map_of(c, latent, order, c.dim("h"), c.dim("dc")),
            map_of(c, positional, order, c.dim("h"), c.dim("dr"))};
  std::vector parts(2, map_of(c, joined, order, c.dim("h"), c.dim("dc") + c.dim("dr")));
  parts[0].width = parts[1].start = c["dc"];
  parts[1].width = c["dr"];
  return parts;
}

std::string cache_order(const Case& c) {
  return c.is("kv_layout", "hpsd") ? "hps" : c.is("kv_layout", "nhd") ? "psh" : "phs";
}

VectorMap pages_map(const Case& c, const std::string& side) {
  std::string order = cache_order(c);
  if (c.is("packing", "separate"))
    return map_of(c, side + "_pages", order, c.dim("kv_heads"), c.dim(side == "k" ? "head_dim" : "dvo"));
  order.insert(order.find('p') + 1, "2");
  return map_of(c, "kv_pages", order, c.dim("kv_heads"), c.dim("head_dim"), side == "k" ? 0 : 1);
}

std::optional<VectorMap> scales_map(const Case& c, const std::string& side) {
  if (!has_scales(c, side)) return std::nullopt;
  if (c.is("kv_scale", "tensor"))
    return VectorMap{.tensor = side + "_scale", .axes = kOneElement, .width = 1};
  return map_of(c, side + "_scale", c.is("kv_scale", "head") ? "h" : cache_order(c), c.dim("kv_heads"), {});
}

Band paged_band(const Case& c, int64_t queries, int64_t keys) {
  return Band::of(queries, keys, keys - queries, c["window_left"], c.flag("causal") ? 0 : -1, c["chunk"]);
}

/// Of queries and keys, if all sequences are alike and as long as `tokens` together.
double count_pairs(const Case& c, double tokens) {
  if (c.is("table", "sparse"))
    return static_cast<double>(c["tq"]) * static_cast<double>(c["topk"]) *
           static_cast<double>(c["index_block"]);
  if (!c.flag("varlen") || c["batch"] == 0) return tokens;
  const auto batch = static_cast<double>(c["batch"]);
  return batch * paged_band(c, ceil_div(c["tq"], c["batch"]), static_cast<int64_t>(tokens / batch)).pairs();
}

/// For one query token and key.
double flops_per_pair(const Case& c, int64_t padding) {
  const int64_t terms = is_latent(c) ? 2 * c["dc"] + c["dr"] : c["head_dim"] + c["dvo"];
  return 2 * static_cast<double>(c[is_latent(c) ? "h" : "heads"]) * static_cast<double>(terms + padding);
}

const Names kWithTable = {"dense", "csr"};

}  // namespace

PagedLayout::PagedLayout(const Case& c) : tokens(c.dim(c.flag("varlen") ? "tq" : "batch")) {
  if (is_latent(c)) {
    heads = c.dim("h");
    out_width = c.dim("dc");
    q = latent_maps(c, "th", "q_nope", "q_pe", "q");
    k = latent_maps(c, "ps", "ckv", "kpe", "kv");
    v = k.front();
    return;
  }
  heads = c.dim("heads");
  out_width = c.dim(c.is("packing", "separate") ? "dvo" : "head_dim");
  kv_heads = c["kv_heads"];
  q = {map_of(c, "q", "th", heads, c.dim("head_dim"))};
  k = {pages_map(c, "k")};
  v = pages_map(c, "v");
  k_scale = scales_map(c, "k");
  v_scale = scales_map(c, "v");
}

std::vector<Param> table_and_batch_params() {
  return {param::choice("table", {"dense", "csr", "sparse"})
              .trying({"dense", "dense", "dense", "csr", "csr", "sparse"}),
          param::flag("varlen", false)
              .by_default([](const Case& c) { return Value(int64_t{c.is("table", "sparse") ? 1 : 0}); })
              .only_with("table", kWithTable),
          param::dim("batch").by_default(1),
          param::dim("tq")
              .at_most(INT32_MAX)
              .following([](const Case& c) { return c.dim("batch"); })
              .only_with("varlen", {"true"})};
}

std::vector<Param> cache_size_params() {
  const auto divisors_of_page = [](const Case& c) {
    ValueList divisors = {1, 1, c["page_size"]};
    if (c["page_size"] % 4 == 0) divisors.emplace_back(4);
    return divisors;
  };
  return {
      param::dim("pages"),
      param::dim("page_size").at_least(1).trying({1, 2, 3, 7, 8, 16, 16, 24, 32, 64, 100}),
      param::dim("max_pages")
          .following([](const Case& c) { return 2 * c.dim("pages"); })
          .only_with("table", kWithTable),
      param::dim("topk")
          .by_default(64)
          .only_with("table", {"sparse"})
          .trying({0, 1, 2, 5, 16, 31, 33, 64, 64, 100, 128, 600}),
      param::integer("index_block", 1).at_least(1).only_with("table", {"sparse"}).trying(divisors_of_page)};
}

std::vector<Param> paged_option_params() {
  return {param::flag("causal", true).only_with("table", kWithTable).trying({1, 1, 1, 0}),
          param::integer("window_left", -1)
              .at_least(-1)
              .only_with("table", kWithTable)
              .trying(mostly(-1, 20, {0, 1, 7, 31, 64, 100, 128, 500})),
          chunk_param().only_with("table", kWithTable),
          slopes_b_param("batch").only_with("table", kWithTable),
          param::flag("with_lse", false),
          param::choice("lse_base", {"e", "2"}).only_with("with_lse", {"true"})};
}

void check_paged_params(const Case& c) {
  c.require(c["page_size"] % c["index_block"] == 0, "index_block must divide page_size={}, got {}",
            c["page_size"], c["index_block"]);
  c.require(c["topk"] <= INT32_MAX / c["index_block"], "topk * index_block must be below 2^31, got {} * {}",
            c["topk"], c["index_block"]);
}

TensorSpecs paged_outputs(const Case& c, const PagedLayout& layout) {
  TensorSpecs specs = {output("out", c.dtype("dtype"), {layout.tokens, layout.heads, layout.out_width})};
  if (c.flag("with_lse")) specs.push_back(output("lse", DType::f32, {layout.tokens, layout.heads}));
  return specs;
}

void check_paged_inputs(const Case& c, const Tensors& inputs) {
  const PagedCase tables(c, inputs);
  check_slopes_and_sinks(c, inputs);
}

decltype(Op::measures) paged_measures() {
  const auto history = [](const Case& c, const Tensors& inputs) {
    const PagedCase problem(c, inputs);
    Indices tokens;
    for (int64_t b = 0; b < problem.paging.sequences(); ++b) tokens.push_back(problem.band(b).first_query);
    return tokens;
  };
  const auto unused_slots = [](const Case& c, const Tensors& inputs) {
    const PagedCase problem(c, inputs);
    return Indices{problem.layout.tokens.value() - problem.used_rows()};
  };
  return {{"history", history}, {"unused_slots", unused_slots}};
}

double paged_flops(const Case& c) {
  if (!c.flag("varlen")) return 0;
  const double tokens = static_cast<double>(c["batch"]) * static_cast<double>(longest_length(c, true));
  return count_pairs(c, tokens) * flops_per_pair(c, 0);
}

double paged_work(const Case& c) { return count_pairs(c, most_tokens(c)) * flops_per_pair(c, 64); }

PagedCase::PagedCase(const Case& of, const Tensors& given)
    : c(of),
      inputs(given),
      layout(c),
      paging(c, inputs),
      group(layout.heads.value() / layout.kv_heads),
      totals_(inputs.contains("cu_seqlens_q") ? &inputs.at("cu_seqlens_q") : nullptr) {
  if (totals_ != nullptr) require_running_totals(c, inputs, "cu_seqlens_q", c["tq"]);
}

Span PagedCase::queries(int64_t b) const {
  return totals_ != nullptr ? Span{index_at(*totals_, b), index_at(*totals_, b + 1)} : Span{b, b + 1};
}

int64_t PagedCase::used_rows() const {
  return paging.sequences() > 0 ? queries(paging.sequences() - 1).end : 0;
}

Band PagedCase::band(int64_t b) const { return paged_band(c, queries(b).size(), paging.length(b)); }

bool PagedCase::has_free_lse() const { return c.flag("causal") && leaves_lse_free(inputs); }

Vectors PagedCase::vectors(const std::vector<VectorMap>& parts, const std::optional<VectorMap>& scales,
                           Locate locate) const {
  Vectors result = {.dtype = inputs.at(parts.front().tensor).dtype()};
  std::vector<std::pair<const Tensor*, VectorMap>> sources;
  for (const VectorMap& part : parts) {
    result.width += part.width;
    sources.emplace_back(&inputs.at(part.tensor), part);
  }
  const Tensor* factors = scales ? &inputs.at(scales->tensor) : nullptr;
  result.read = [sources, scales, factors, locate = std::move(locate)](int64_t index, double* values) {
    const auto [head, place] = locate(index);
    for (const auto& [tensor, part] : sources) {
      const int64_t first = part.at(head, place);
      for (int64_t p = first; p < first + part.width; ++p) *values++ = (*tensor)[p];
    }
    return scales ? (*factors)[scales->at(head, place)] : 1;
  };
  return result;
}

Attention PagedCase::heads(int64_t b, int64_t kv_head) const {
  const Band own = band(b);
  const auto head_of = [=, this](int64_t query) { return kv_head * group + query % group; };
  const Locate query = [=, this, first = queries(b).begin](int64_t i) {
    return std::pair(head_of(i), first + i / group);
  };
  const Locate key = [=, this](int64_t t) { return std::pair(kv_head, paging.place(b, t)); };
  Attention attention = {.q = vectors(layout.q, {}, query),
                         .k = vectors(layout.k, layout.k_scale, key),
                         .v = vectors({layout.v}, layout.v_scale, key),
                         .keys_of = [=, this](int64_t i) { return own.keys_of(i / group); },
                         .scale = c.real("scale"),
                         .soft_cap = c.real("soft_cap")};
  if (inputs.contains("slopes")) {
    attention.alibi = [=, this, freedom = has_free_lse() ? own.keys : 0](int64_t i) {
      return Alibi{slope_of(inputs, b, head_of(i)), own.first_query + i / group, freedom};
    };
  }
  if (inputs.contains("sinks"))
    attention.sink = [=, sinks = &inputs.at("sinks")](int64_t i) { return (*sinks)[head_of(i)]; };
  return attention;
}

}  // namespace karat
