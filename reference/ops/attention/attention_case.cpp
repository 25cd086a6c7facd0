#include "reference/ops/attention/attention_case.h"

#include <numbers>
#include <utility>

#include "reference/ops/attention/modifiers.h"

namespace karat {
namespace {

int64_t integer_at(const Tensor& tensor, int64_t i) { return static_cast<int64_t>(tensor[i]); }

bool is_causal(const Case& c) { return c.text("mask").find("causal") != std::string::npos; }

}  // namespace

double visible_pairs(const Case& c) {
  return static_cast<double>(c["b"] * c["h"]) * band_of(c, c["sq"], c["skv"]).pairs();
}

std::array<uint32_t, 4> philox4x32_10(std::array<uint32_t, 4> counter, uint64_t key) {
  const auto high = [](uint64_t x) { return static_cast<uint32_t>(x >> 32); };
  const auto low = [](uint64_t x) { return static_cast<uint32_t>(x); };
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * counter[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * counter[2];
    counter = {high(second) ^ counter[1] ^ (low(key) + round * 0x9E3779B9), low(second),
               high(first) ^ counter[3] ^ (high(key) + round * 0xBB67AE85), low(first)};
  }
  return counter;
}

RowMap RowMap::of(const Case& c, Part part) {
  const auto index = static_cast<int64_t>(part);
  RowMap map = {.tensor = std::string(1, "qkvo"[index]), .is_per_query = part == Part::q || part == Part::o};
  const bool is_packed = part != Part::o && c.text("packing").find(map.tensor) != std::string::npos &&
                         !c.is("packing", "separate");
  if (is_packed) map.tensor = c.text("packing");
  const bool is_like_q = map.is_per_query || map.tensor == "qkv";
  const DimExpr heads = c.dim(is_like_q ? "h" : "hk");
  map.heads = heads.value();
  const int64_t parts = std::ssize(map.tensor);

  // Innermost first. The axis of the parts comes before that of the heads.
  const std::string& format = c.text("format");
  map.axes = {c.dim((part == Part::v && !is_packed) || part == Part::o ? "dvo" : "d")};
  uint64_t step = 1;  // it may wrap in a case that is about to be refused
  const auto add_axis = [&](const DimExpr& extent) {
    map.axes.insert(map.axes.begin(), extent);
    return static_cast<int64_t>(std::exchange(step, step * extent.value()));
  };
  for (auto axis = format.rbegin() + 1; axis != format.rend(); ++axis) {
    if (*axis == 'b') map.sequence_step = add_axis(c.dim("b"));
    if (*axis == 's') map.slot_step = add_axis(c.dim(is_like_q ? "sq" : "skv"));
    if (*axis == 't') map.slot_step = add_axis(c.dim(is_like_q ? "tq" : "tkv"));
    if (*axis == 'h') map.head_step = add_axis(heads);
    if (*axis == 'h' && is_packed) map.start = add_axis(parts) * (index + parts - 3);
  }
  map.shape = shape_of(map.axes);
  return map;
}

RowMap RowMap::of_lse(const Case& c) {
  const int64_t h = c["h"];
  if (c.is("format", "thd"))
    return {.tensor = "lse",
            .shape = {c["tq"], h},
            .axes = {c.dim("tq"), c.dim("h")},
            .heads = h,
            .slot_step = h,
            .head_step = 1};
  return {.tensor = "lse",
          .shape = {c["b"], h, c["sq"]},
          .axes = {c.dim("b"), c.dim("h"), c.dim("sq")},
          .heads = h,
          .sequence_step = h * c["sq"],
          .slot_step = 1,
          .head_step = c["sq"]};
}

Band band_of(const Case& c, int64_t queries, int64_t keys) {
  const bool is_aligned = c.text(is_causal(c) ? "mask" : "window_align").ends_with("bottom_right");
  return Band::of(queries, keys, is_aligned ? keys - queries : 0, c["window_left"],
                  is_causal(c) ? 0 : c["window_right"], c["chunk"]);
}

AttentionCase::AttentionCase(const Case& of, const Tensors& given)
    : c(of),
      inputs(given),
      q(RowMap::of(c, Part::q)),
      k(RowMap::of(c, Part::k)),
      v(RowMap::of(c, Part::v)),
      o(RowMap::of(c, Part::o)),
      lse(RowMap::of_lse(c)),
      b(c["sq"] + c["skv"] > 0 ? c["b"] : 0),
      h(c["h"]),
      hk(c["hk"]),
      group(h / hk),
      scale(c.real("scale")),
      bias_scale(c.is("bias_type", "pre_scale") ? scale : 1),
      kept_factor(1 / (1 - c.real("dropout"))),
      lse_unit(c.is("lse_base", "2") ? std::numbers::ln2 : 1),
      queries_(side("q")),
      keys_(side("kv")) {
  for (int64_t n = 0; n < b && c.is("packing", "qkv") && c.is("format", "thd"); ++n) {
    c.require(queries(n).first_slot == keys(n).first_slot && queries(n).length == keys(n).length,
              "packing=qkv needs the same lengths and offsets on both sides, got {} queries from slot {} and "
              "{} keys from slot {} in sequence {}",
              queries(n).length, queries(n).first_slot, keys(n).length, keys(n).first_slot, n);
  }
}

AttentionCase::Side AttentionCase::side(const std::string& name) const {
  const bool is_thd = c.is("format", "thd");
  const std::string lengths = (is_thd ? "cu_seqlens_" : "seqlens_") + name;
  const std::string offsets = inputs.contains("offsets_" + name) ? "offsets_" + name : lengths;
  Side result = {.longest = c["s" + name]};
  if (!inputs.contains(lengths)) return result;
  result.lengths = &inputs.at(lengths);
  result.offsets = is_thd ? &inputs.at(offsets) : nullptr;
  for (int64_t n = 0; n < c["b"]; ++n) {
    const Tokens own = result.tokens(n);
    c.require(own.length >= 0 && own.length <= result.longest,
              "{} must give lengths from 0 to s{} = {}, got {} for sequence {}", lengths, name,
              result.longest, own.length, n);
    c.require(own.length <= own.capacity, "{} must leave room for the {} tokens of sequence {}, got {} slots",
              offsets, own.length, n, own.capacity);
  }
  if (!is_thd) return result;
  c.require((*result.lengths)[0] == 0, "{} must start at 0, got {}", lengths, (*result.lengths)[0]);
  const Span used = {integer_at(*result.offsets, 0), integer_at(*result.offsets, c["b"])};
  c.require(used.begin >= 0 && used.end <= c["t" + name], "{} must lie from 0 to t{} = {}, got {} to {}",
            offsets, name, c["t" + name], used.begin, used.end);
  return result;
}

Tokens AttentionCase::Side::tokens(int64_t n) const {
  if (offsets == nullptr) return {0, lengths != nullptr ? integer_at(*lengths, n) : longest, longest};
  const int64_t first_slot = integer_at(*offsets, n);
  return {first_slot, integer_at(*lengths, n + 1) - integer_at(*lengths, n),
          std::min(integer_at(*offsets, n + 1) - first_slot, longest)};
}

double AttentionCase::factor(const std::string& name) const {
  return inputs.contains(name) ? inputs.at(name)[0] : 1;
}

Vectors AttentionCase::vectors(const std::string& name, const RowMap& map, int64_t n, int64_t head) const {
  return Vectors::in(inputs.at(name), map.row(n, tokens(map, n).first_slot, head) * map.width(),
                     map.slot_step * map.width(), map.width(), factor(name + "_scale_inv"));
}

Attention AttentionCase::head(int64_t n, int64_t a) const {
  Attention head = {.q = vectors(q.tensor, q, n, a),
                    .k = vectors(k.tensor, k, n, a / group),
                    .v = vectors(v.tensor, v, n, a / group),
                    .keys_of = [own = band(n)](int64_t i) { return own.keys_of(i); },
                    .scale = scale,
                    .soft_cap = c.real("soft_cap"),
                    .bias = bias_of(n, a),
                    .dropout = dropout_of(n, a)};
  if (inputs.contains("slopes")) {
    const int64_t freedom = has_free_lse() ? std::max(queries(n).length, keys(n).length) : 0;
    head.alibi = [freedom, slope = slope_of(inputs, n, a), shift = band(n).first_query](int64_t i) {
      return Alibi{slope, i + shift, freedom};
    };
  }
  if (inputs.contains("sinks")) head.sink = [sink = inputs.at("sinks")[a]](int64_t) { return sink; };
  return head;
}

bool AttentionCase::has_free_lse() const {
  return is_causal(c) && leaves_lse_free(inputs) && !c.params.contains("grad_dtype");
}

int64_t AttentionCase::bias_row(int64_t n, int64_t a, int64_t i) const {
  return (n % c["bias_b"] * c["bias_h"] + a % c["bias_h"]) * queries_.longest + i;
}

Narrowing AttentionCase::probability_narrowing() const {
  // A kernel may leave the factor 1 / (1 - dropout) to the end.
  return {c.dtype("dtype"), factor("p_scale") / kept_factor, factor("p_scale")};
}

Attention::PerPair AttentionCase::bias_of(int64_t n, int64_t a) const {
  const auto find = [&](const char* name) { return inputs.contains(name) ? &inputs.at(name) : nullptr; };
  const Tensor* bias = find("bias");
  const Tensor* query_ids = find("segment_ids_q");
  const Tensor* key_ids = find("segment_ids_kv");
  if (bias == nullptr && query_ids == nullptr) return {};
  return [=, this, first_row = bias_row(n, a, 0)](int64_t i, const Indices& wanted, double* terms) {
    for (const int64_t j : wanted) {
      const bool is_hidden = query_ids != nullptr && query_ids->code(n * queries_.longest + i) !=
                                                         key_ids->code(n * keys_.longest + j);
      const double term = bias != nullptr ? bias_scale * (*bias)[(first_row + i) * keys_.longest + j] : 0;
      *terms++ = is_hidden ? -kInfinity : term;
    }
  };
}

Attention::PerPair AttentionCase::dropout_of(int64_t n, int64_t a) const {
  if (c.real("dropout") == 0) return {};
  if (c.is("keep_source", "tensor")) {
    return [=, this, mask = &inputs.at("keep_mask")](int64_t i, const Indices& wanted, double* factors) {
      const int64_t first = ((n * h + a) * queries_.longest + i) * keys_.longest;
      for (const int64_t j : wanted) *factors++ = mask->code(first + j) != 0 ? kept_factor : 0;
    };
  }
  const auto threshold = static_cast<uint32_t>(c.real("dropout") * 0x1p32);
  const auto word = [](int64_t x) { return static_cast<uint32_t>(x); };
  return
      [=, this, seed = c["seed"], offset = c["offset"]](int64_t i, const Indices& wanted, double* factors) {
        std::array<uint32_t, 4> words = {};
        int64_t drawn = -1;
        for (const int64_t j : wanted) {
          if (std::exchange(drawn, j / 4) != j / 4)
            words = philox4x32_10({word(j / 4), word(i), word(n * h + a), word(offset)}, seed);
          *factors++ = words[j % 4] >= threshold ? kept_factor : 0;
        }
      };
}

}  // namespace karat
