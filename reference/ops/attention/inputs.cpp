// Attention's inputs, and how valid ones are generated.
#include <atomic>
#include <numeric>

#include "reference/ops/attention/attention.h"
#include "reference/ops/attention/attention_plan.h"
#include "reference/ops/attention/modifiers.h"
#include "reference/ops/cast/cast.h"
#include "reference/ops/op_classes.h"

namespace karat {
namespace {

/// A backward's `o` and `lse` take a whole forward pass to make. Where that has more than 2^32 multiply-adds,
/// and earlier keys stay visible, each head's queries repeat with this period. Queries then carry on from the
/// sums of their predecessors, and the cost grows with the length instead of its square.
constexpr int64_t kQueryPeriod = 61;

bool is_backward(const Case& c) { return c.params.contains("grad_dtype"); }

bool repeats_queries(const Case& c) {
  return is_backward(c) && visible_pairs(c) * static_cast<double>(c["d"] + c["dvo"]) > 0x1p32 &&
         c["window_left"] < 0 && c.is("bias_type", "none") && !c.flag("segments") && c.real("dropout") == 0 &&
         c["chunk"] == 0 && !c.options_of("slopes").present;
}

bool poisons_padding(const InputContext& context) { return context.values.seed % 2 == 1; }

/// The stream of one side's lengths and offsets. The two sides share one in self-attention.
Random side_stream(const InputContext& context, const std::string& side) {
  const Case& c = context.c;
  const Random random(context.values.seed);
  const bool is_self =
      c["sq"] == c["skv"] && (random.below(0, 3) > 0 || (c.is("packing", "qkv") && c.is("format", "thd")));
  return random.fork(is_self ? "q" : side);
}

int64_t draw_length(const InputContext& context, const std::string& side, int64_t n, int64_t sequences,
                    int64_t longest) {
  const Random random = side_stream(context, side);
  if (context.values.name == kFullValues) return longest;
  // For half the seeds the queries stay, and have no keys.
  const bool may_idle = side == "kv" || context.c.is("packing", "qkv") || context.values.seed / 4 % 2 == 1;
  if (may_idle && is_idle(context.values, random, n)) return 0;
  const int64_t kind = random.below(2 * n, 10);
  const int64_t any = 1 + random.below(2 * n + 1, longest);
  if (kind < 3) return longest;
  if (kind == 3 && sequences > 1) return 0;
  return std::min(kind == 4 ? any / 64 * 64 + std::max<int64_t>(any % 2, any < 64 ? 1 : 0) : any, longest);
}

void add_lengths(TensorSpecs& specs, const Case& c, const std::string& side) {
  if (!c.is("format", "thd")) {
    if (!c.text("mask").starts_with("padding")) return;
    specs.emplace_back(input("seqlens_" + side, DType::i32, {c.dim("b")})).make =
        [side](Tensor& lengths, const InputContext& context) {
          for (int64_t n = 0; n < lengths.size(); ++n)
            lengths.set_code(n, draw_length(context, side, n, lengths.size(), context.c["s" + side]));
        };
    return;
  }
  specs.emplace_back(input("cu_seqlens_" + side, DType::i32, {c.dim("b") + 1})).make =
      [side](Tensor& totals, const InputContext& context) {
        const int64_t b = totals.size() - 1;
        for (int64_t n = 0, total = 0; n < b; ++n) {
          const int64_t left = context.c["t" + side] - total;
          const int64_t longest = std::min({context.c["s" + side], left, ceil_div(3 * left, 2 * (b - n))});
          total += draw_length(context, side, n, b, longest);
          totals.set_code(n + 1, total);
        }
      };
  TensorSpec& offsets = specs.emplace_back(input("offsets_" + side, DType::i32, {c.dim("b") + 1}));
  offsets.optional = true;
  offsets.make = [side](Tensor& starts, const InputContext& context) {
    const Case& own = context.c;
    const Tensor& totals = context.earlier.at("cu_seqlens_" + side);
    const bool has_both = own.options_of("offsets_q").present && own.options_of("offsets_kv").present;
    const int64_t spare = own["t" + side] - static_cast<int64_t>(totals[totals.size() - 1]);
    const int64_t widest = has_both || !own.is("packing", "qkv") ? std::max<int64_t>(spare, 0) : 0;
    const Random random = side_stream(context, side).fork("gaps");
    for (int64_t n = 0, gaps = 0; n < starts.size(); ++n) {
      if (random.below(2 * n, 3) > 0)
        gaps += std::min(widest - gaps, 1 + random.below(2 * n + 1, 2 * widest / starts.size() + 1));
      starts.set(n, totals[n] + static_cast<double>(gaps));
    }
  };
}

/// Calls `body(n, head, i, first scalar)` for each valid vector of a part, in the order of i within a head.
template <class Body>
void for_each_vector(const AttentionCase& problem, const RowMap& map, const Body& body) {
  const int64_t elements = count_elements(map.shape);
  if (elements == 0) return;
  const int64_t count = problem.b * map.heads;
  parallel_for(count, elements / std::max<int64_t>(count, 1), [&](int64_t index) {
    const int64_t n = index / map.heads;
    const Tokens tokens = problem.tokens(map, n);
    for (int64_t i = 0; i < tokens.length; ++i)
      body(n, index % map.heads, i, map.row(n, tokens.first_slot + i, index % map.heads) * map.width());
  });
}

/// A NaN or an extreme spoils its whole sequence and key/value head. So they stay in at most one of several,
/// and the others show whether they spread.
void confine_specials(Tensor& tensor, const AttentionCase& problem, const RowMap& map) {
  const int64_t count = problem.b * problem.hk;
  const int64_t chosen = count > 1 ? Random(problem.c.values.seed).below(1, count) : -1;
  for_each_vector(problem, map, [&](int64_t n, int64_t head, int64_t, int64_t first) {
    if (n * problem.hk + head / (map.heads / problem.hk) == chosen) return;
    for (int64_t p = first; p < first + map.width(); ++p) {
      if (!(std::abs(tensor[p]) < format_of(tensor.dtype()).largest)) tensor.set(p, 0);
    }
  });
}

/// The class `far_scores`, through the first elements of q and k.
void offset_scores(Tensor& tensor, const AttentionCase& problem, const RowMap& map, Part part) {
  const double scale = std::abs(problem.c.real("scale"));
  if (part == Part::v || part == Part::o || is_fp8(tensor.dtype()) || scale < 0x1p-7 || scale > 0x1p8) return;
  const Random signs = Random(problem.c.values.seed).fork(kFarScores);
  for_each_vector(problem, map, [&](int64_t n, int64_t head, int64_t, int64_t first) {
    const double sign = signs.fork(n).below(head, 3) == 0 ? 1 : -1;
    tensor.set(first, part == Part::q ? 256 : sign * 256 / scale);
  });
}

/// The class `sparse`.
void thin_values(Tensor& tensor, const AttentionCase& problem, const RowMap& map) {
  for_each_vector(problem, map, [&](int64_t, int64_t, int64_t token, int64_t first) {
    for (int64_t p = 0; p < map.width(); ++p) {
      if (p != token % map.width()) tensor.set_code(first + p, 0);
    }
  });
}

void poison_padding(Tensor& tensor, const AttentionCase& problem, const std::vector<RowMap>& maps) {
  if (!problem.inputs.contains("seqlens_q") && !problem.inputs.contains("cu_seqlens_q")) return;
  const int64_t width = maps.front().width();
  std::vector<uint8_t> is_valid(tensor.size() / width);
  for (const RowMap& map : maps)
    for_each_vector(problem, map,
                    [&](int64_t, int64_t, int64_t, int64_t first) { is_valid[first / width] = 1; });
  parallel_for(std::ssize(is_valid), width, [&](int64_t row) {
    for (int64_t p = 0; p < width && is_valid[row] == 0; ++p) tensor.set(row * width + p, kNaN);
  });
}

/// Calls `body(this query's bytes, those of the one a period earlier, their number)`.
template <class Bytes, class Body>
void for_each_repeat(Bytes* data, DType dtype, const AttentionCase& problem, const Body& body) {
  const int64_t size = element_bytes(dtype);
  const int64_t back = kQueryPeriod * problem.q.slot_step * problem.q.width();
  for_each_vector(problem, problem.q, [&](int64_t, int64_t, int64_t i, int64_t first) {
    if (i >= kQueryPeriod) body(data + first * size, data + (first - back) * size, problem.q.width() * size);
  });
}

/// Scores have to stay resolvable in f32. Values may be large until their sums, or in a backward their
/// products, leave the narrowest dtype on the way.
Magnitudes magnitudes_of(const Case& c, Part part) {
  if (part == Part::q || part == Part::k)
    return {.tiny_exponent = is_backward(c) ? std::optional(-30) : std::nullopt, .huge_exponent = 4};
  const bool has_f16 = c.is("dtype", "f16") || c.is("out_dtype", "f16");
  if (!is_backward(c)) return {.huge_exponent = has_f16 ? 14 : 100};
  return {.tiny_exponent = -30, .huge_exponent = has_f16 || c.is("grad_dtype", "f16") ? 4 : 40};
}

/// A [1] f32 input that `draw` makes from the inputs before it.
TensorSpec scale_input(std::string name, std::function<double(const AttentionCase&, const Random&)> draw) {
  TensorSpec spec = input(std::move(name), DType::f32, kOneElement);
  spec.make = [draw = std::move(draw)](Tensor& scale, const InputContext& context) {
    scale.set(0,
              std::clamp(draw(AttentionCase(context.c, context.earlier), context.random), 0x1p-120, 0x1p120));
  };
  return spec;
}

/// The largest finite real value in the input `name`.
double largest_real(const AttentionCase& problem, const std::string& name) {
  return problem.inputs.at(name).largest_finite() * problem.factor(name + "_scale_inv");
}

/// The most that scale * dS can be.
double ds_limit(const AttentionCase& problem) {
  const Norms norms = Plan(problem, {}, 0).largest();
  return std::abs(problem.scale) * (1.01 * norms.dout * (problem.kept_factor * norms.v + norms.o));
}

/// Brings the real values near 1, whatever the class.
double draw_scale_inv(const Tensor& stored, const Random& random) {
  double total = 0;
  double count = 0;
  for (int64_t i = 0; i < stored.size(); i += 1 + stored.size() / 4099) {
    if (!(std::abs(stored[i]) < format_of(stored.dtype()).largest)) continue;
    total += std::abs(stored[i]);
    ++count;
  }
  const double power = total > 0 ? power_of_two(-1 - exponent_of(total / count)) : 1;
  return power * (random.below(0, 3) == 0 ? 1 : 0.6 + 0.7 * random.uniform(1));
}

void add_vectors(TensorSpecs& specs, const Case& c, const std::string& name, DType dtype,
                 const std::vector<Part>& parts) {
  TensorSpec& spec = specs.emplace_back(input(name, dtype, RowMap::of(c, parts.front()).axes));
  spec.make = [parts](Tensor& tensor, const InputContext& context) {
    const AttentionCase problem(context.c, context.earlier);
    fill_from_class(tensor, context, magnitudes_of(context.c, parts.front()));
    std::vector<RowMap> maps;
    for (const Part part : parts) {
      maps.push_back(RowMap::of(context.c, part));
      if (context.values.is_special()) confine_specials(tensor, problem, maps.back());
      if (context.values.name == kFarScores) offset_scores(tensor, problem, maps.back(), part);
      if (context.values.name == kSparseValues && part == Part::v) thin_values(tensor, problem, maps.back());
    }
    if (parts.front() == Part::q && repeats_queries(context.c)) {
      for_each_repeat(
          tensor.data(), tensor.dtype(), problem,
          [](uint8_t* query, const uint8_t* earlier, int64_t bytes) { std::memcpy(query, earlier, bytes); });
    }
    if (poisons_padding(context)) poison_padding(tensor, problem, maps);
  };
  if (!is_fp8(dtype)) return;
  specs.push_back(
      scale_input(name + "_scale_inv", [name](const AttentionCase& problem, const Random& random) {
        return draw_scale_inv(problem.inputs.at(name), random);
      }));
}

/// The value class, with some pairs and some whole rows hidden by -infinity in one case of three.
void make_bias(Tensor& bias, const InputContext& context) {
  const AttentionCase problem(context.c, context.earlier);
  fill_from_class(bias, context, {.huge_exponent = 6});
  const Shape& shape = bias.shape();
  const Random hiding = context.random.fork("hiding");
  const bool hides = problem.bias_scale > 0 && hiding.below(0, 3) == 0;
  const bool poisons = poisons_padding(context) && shape[0] == problem.b;
  if (bias.size() == 0) return;
  parallel_for(bias.size() / shape[3], shape[3], [&](int64_t row) {
    const int64_t n = row / (shape[1] * shape[2]);
    const bool is_padding = poisons && row % shape[2] >= problem.queries(n).length;
    const int64_t keys = poisons ? problem.keys(n).length : shape[3];
    const Random own = hiding.fork(row);
    const int64_t hidden_eighths = !hides ? 0 : own.below(shape[3], 16) == 0 ? 8 : 2;
    for (int64_t j = 0, at = row * shape[3]; j < shape[3]; ++j, ++at) {
      if (!(std::abs(bias[at]) < format_of(bias.dtype()).largest)) bias.set(at, 0);
      if (own.below(j, 8) < hidden_eighths) bias.set(at, -kInfinity);
      if (is_padding || j >= keys) bias.set(at, kNaN);
    }
  });
}

/// Runs that cover the same share of both sides, or ids scattered at random. No id is special.
void make_segment_ids(Tensor& ids, const InputContext& context) {
  const Random shared = Random(context.values.seed).fork("segments");
  const int64_t length = ids.shape().back();
  const int64_t kinds = 2 + shared.below(0, 4);
  const bool is_scattered = shared.below(1, 3) == 0;
  parallel_for(ids.size(), [&](int64_t i) {
    const Random cuts = shared.fork(i / length);
    int64_t id = is_scattered ? context.random.below(i, kinds) : 0;
    for (int64_t cut = 1; cut < kinds && !is_scattered; ++cut)
      id += i % length > cuts.below(cut, length) ? 1 : 0;
    ids.set(i, static_cast<double>(id - 1));
  });
}

void make_keep_mask(Tensor& mask, const InputContext& context) {
  const double dropout = context.c.real("dropout");
  parallel_for(mask.size(),
               [&](int64_t i) { mask.set_code(i, context.random.uniform(i) >= dropout ? 1 : 0); });
}

/// Leaves room for a weight of 1, which a kernel that has not yet normalised rounds too.
double draw_p_scale(const AttentionCase& problem, const Random& random) {
  const int top = exponent_of(format_of(problem.c.dtype("dtype")).largest / problem.kept_factor);
  return power_of_two(top - static_cast<int>(random.below(0, 2))) *
         (random.below(1, 2) == 0 ? 1 : 0.5 + random.uniform(2) / 2);
}

/// That of the middle query of some sequence, without its sink.
std::function<double(int64_t)> usual_lse(const InputContext& context) {
  return [problem = AttentionCase(context.c, context.earlier)](int64_t a) {
    for (int64_t tried = 0; tried < std::min<int64_t>(problem.b, 8); ++tried) {
      const int64_t n = (a + tried) % problem.b;
      if (problem.queries(n).length == 0) continue;
      RunningSoftmax softmax(1, 0);
      softmax.add(problem.head(n, a), {problem.queries(n).length / 2});
      if (std::isfinite(softmax.lse(0))) return softmax.lse(0);
    }
    return 0.0;
  };
}

/// The forward's `o` or `lse`.
void make_saved(Tensor& saved, const InputContext& context, bool is_lse) {
  const AttentionCase problem(context.c, context.earlier);
  RowMap map = is_lse ? problem.lse : problem.o;
  if (is_lse) map.shape.push_back(1);
  const double scale = 1 / (is_lse ? problem.lse_unit : problem.factor("o_scale_inv"));
  const auto advance = [&](RunningSoftmax& softmax, const Attention& head, int64_t n, int64_t a,
                           const Indices& queries) {
    softmax.add(head, queries);
    for (int64_t row = 0; row < std::ssize(queries); ++row) {
      const int64_t first = map.row(n, problem.queries(n).first_slot + queries[row], a) * map.width();
      for (int64_t col = 0; col < map.width(); ++col) {
        saved.set(first + col, scale * (is_lse ? softmax.lse(row) : softmax.o(row, col)),
                  is_fp8(saved.dtype()) ? Overflow::saturate : Overflow::standard);
      }
    }
  };
  const int64_t width = is_lse ? 0 : map.width();

  std::atomic<bool> is_periodic = repeats_queries(context.c);
  if (is_periodic) {
    const Tensor& q = context.earlier.at(problem.q.tensor);
    for_each_repeat(q.data(), q.dtype(), problem,
                    [&](const uint8_t* query, const uint8_t* earlier, int64_t bytes) {
                      if (std::memcmp(query, earlier, bytes) != 0) is_periodic = false;
                    });
  }
  if (is_periodic) {
    parallel_for(problem.b * problem.h, INT32_MAX, [&](int64_t index) {
      const int64_t n = index / problem.h;
      const Band band = problem.band(n);
      Attention head = problem.head(n, index % problem.h);
      head.keys_of = [&](int64_t i) {
        return Span{i < kQueryPeriod ? 0 : band.keys_of(i - kQueryPeriod).end, band.keys_of(i).end};
      };
      RunningSoftmax softmax(kQueryPeriod, width);
      for (int64_t first = 0; first < band.queries; first += kQueryPeriod) {
        Indices queries(std::min(kQueryPeriod, band.queries - first));
        std::iota(queries.begin(), queries.end(), first);
        advance(softmax, head, n, index % problem.h, queries);
      }
    });
  } else {
    const Plan plan(problem, {}, 1);
    plan.for_each(plan.blocks(problem.q), [&](const Block& block) {
      const int64_t n = block.sequences.begin;
      RunningSoftmax softmax(kBlockRows, width);
      advance(softmax, problem.head(n, block.heads.begin), n, block.heads.begin,
              block.below(problem.queries(n).length));
    });
  }
  if (poisons_padding(context)) poison_padding(saved, problem, {map});
}

}  // namespace

TensorSpecs attention_inputs(const Case& c) {
  using enum Part;
  const DType dtype = c.dtype("dtype");
  TensorSpecs specs;
  add_lengths(specs, c, "q");
  add_lengths(specs, c, "kv");
  if (c.is("packing", "qkv")) {
    add_vectors(specs, c, "qkv", dtype, {q, k, v});
  } else if (c.is("packing", "kv")) {
    add_vectors(specs, c, "q", dtype, {q});
    add_vectors(specs, c, "kv", dtype, {k, v});
  } else {
    add_vectors(specs, c, "q", dtype, {q});
    add_vectors(specs, c, "k", dtype, {k});
    add_vectors(specs, c, "v", dtype, {v});
  }
  if (!c.is("bias_type", "none")) {
    const DimExprs shape = {c.dim("bias_b"), c.dim("bias_h"), c.dim("sq"), c.dim("skv")};
    specs.emplace_back(input("bias", is_fp8(dtype) ? DType::f32 : dtype, shape)).make = make_bias;
  }
  if (c.flag("segments")) {
    specs.emplace_back(input("segment_ids_q", DType::i32, {c.dim("b"), c.dim("sq")})).make = make_segment_ids;
    specs.emplace_back(input("segment_ids_kv", DType::i32, {c.dim("b"), c.dim("skv")})).make =
        make_segment_ids;
  }
  if (c.is("keep_source", "tensor"))
    specs.emplace_back(input("keep_mask", DType::u8, {c.dim("b"), c.dim("h"), c.dim("sq"), c.dim("skv")}))
        .make = make_keep_mask;
  if (is_fp8(dtype)) specs.push_back(scale_input("p_scale", draw_p_scale));
  specs.push_back(slopes_input(c, c.dim("h")));
  specs.push_back(sinks_input(c.dim("h"), usual_lse));
  return specs;
}

decltype(Op::measures) attention_measures() {
  const auto lengths = [](const Case& c, const Tensors& inputs) {
    const AttentionCase problem(c, inputs);
    std::vector<int64_t> both;
    for (int64_t n = 0; n < problem.b; ++n)
      both.insert(both.end(), {problem.queries(n).length, problem.keys(n).length});
    return both;
  };
  const auto unused_slots = [](const Case& c, const Tensors& inputs) {
    const AttentionCase problem(c, inputs);
    const bool is_thd = c.is("format", "thd");
    int64_t slots = is_thd ? c["tq"] + c["tkv"] : problem.b * c["sq"];
    for (int64_t n = 0; n < problem.b; ++n)
      slots -= problem.queries(n).length + (is_thd ? problem.keys(n).length : 0);
    return std::vector{slots};
  };
  return {{"lengths", lengths}, {"unused_slots", unused_slots}};
}

TensorSpecs saved_attention_inputs(const Case& c) {
  TensorSpecs specs;
  if (is_fp8(c.dtype("out_dtype"))) {
    specs.push_back(scale_input("o_scale_inv", [](const AttentionCase& problem, const Random& random) {
      const double largest = largest_real(problem, problem.v.tensor) * problem.kept_factor;
      return (1 + random.uniform(0)) * largest / format_of(problem.c.dtype("out_dtype")).largest;
    }));
  }
  specs.emplace_back(input("o", c.dtype("out_dtype"), RowMap::of(c, Part::o).axes)).make =
      [](Tensor& o, const InputContext& context) { make_saved(o, context, false); };
  specs.emplace_back(input("lse", DType::f32, RowMap::of_lse(c).axes)).make =
      [](Tensor& lse, const InputContext& context) { make_saved(lse, context, true); };
  add_vectors(specs, c, "dout", c.dtype("grad_dtype"), {Part::o});
  return specs;
}

TensorSpec o_scale_input() {
  return scale_input("o_scale", [](const AttentionCase& problem, const Random& random) {
    return draw_fp8_scale(random, problem.c.dtype("out_dtype"), largest_real(problem, problem.v.tensor));
  });
}

TensorSpec gradient_scale_input(const std::string& name) {
  return scale_input(name + "_scale", [name](const AttentionCase& problem, const Random& random) {
    const double through_ds = ds_limit(problem) * largest_real(problem, problem.k.tensor) / 16;
    const double through_p = 2 * largest_real(problem, "dout");
    return draw_fp8_scale(random, problem.c.dtype("grad_dtype"),
                          name.ends_with('v') ? through_p : through_ds);
  });
}

TensorSpec ds_scale_input() {
  return scale_input("ds_scale", [](const AttentionCase& problem, const Random& random) {
    const double limit = ds_limit(problem);
    return limit > 0 ? (0.5 + random.uniform(0) / 2) * format_of(ds_dtype(problem.c)).largest / limit : 1;
  });
}

}  // namespace karat
