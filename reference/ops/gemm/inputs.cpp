// The inputs of the matrix products that a value class alone does not make.
#include <numeric>

#include "reference/ops/gemm/gemm.h"
#include "reference/ops/op_classes.h"

namespace karat {
namespace {

bool is_balanced(const InputContext& context) { return context.values.name == kBalanced; }

/// Where g groups that share `total` end, at multiples of `step` if not at the total. Some groups are empty.
Indices cut(int64_t total, int64_t step, const InputContext& context) {
  const int64_t g = context.c["g"];
  const int64_t steps = ceil_div(total, step);
  Indices ends(g, total);
  for (int64_t e = 1; e < g; ++e) {
    const int64_t place = is_balanced(context) ? steps * e / g : context.random.below(2 * e + 1, steps + 1);
    ends[e] = is_empty_group(context, e, 6) ? ends[e - 1] : std::min(place * step, total);
  }
  std::sort(ends.begin(), ends.end());
  return ends;
}

/// How many of `count` places are in use: often all or all but one, and seldom none.
int64_t used_of(int64_t count, const InputContext& context, int64_t draw) {
  const Random random = context.random.fork("used");
  const int64_t kind = random.below(2 * draw, 8);
  if (is_idle(context.values, context.random, draw)) return 0;
  if (is_balanced(context) || count == 0 || kind < 3) return count;
  return kind == 3 ? std::max<int64_t>(count - 1, 1) : 1 + random.below(2 * draw + 1, count);
}

/// A step that leaves the scales of k_contiguous room, wherever the groups are cut.
int64_t k_step(const InputContext& context) {
  const Case& c = context.c;
  const Indices usual = {1, 1, 16, 128};
  int64_t step = is_balanced(context) ? 128 : usual[context.random.fork("step").below(0, std::ssize(usual))];
  if (step > c["k"]) step = 1;
  for (const BlockCount& count : kBlockCounts) {
    if (c.params.contains(count.key) && c[count.key] < count.most(c))
      step = std::lcm(std::min(step, c["k"]), std::min(count.block(c), c["k"]));
  }
  return step;
}

/// Makes an input as `spec` would, and then puts NaN into each element i that `is_used(context)(i)` denies.
void poison_unused(TensorSpec& spec,
                   const std::function<std::function<bool(int64_t)>(const InputContext&)>& is_used) {
  if (spec.dtype == DType::e2m1) return;
  spec.make = [make = spec.make, magnitudes = spec.magnitudes, is_used](Tensor& tensor,
                                                                        const InputContext& context) {
    check_groups(context.c, context.earlier);
    make ? make(tensor, context) : fill_from_class(tensor, context, magnitudes);
    if (tensor.size() == 0) return;
    const auto used = is_used(context);
    parallel_for(tensor.size(), [&](int64_t i) {
      if (!used(i)) tensor.set(i, kNaN);
    });
  };
}

}  // namespace

void make_operand_scales(Tensor& scales, const InputContext& context, DType code_dtype,
                         const Magnitudes& scaled) {
  const Format& codes = format_of(code_dtype);
  const std::string& name = context.values.name;
  const bool is_whole = name == "integers";
  const bool is_special = context.values.is_special();
  int middle = name == "tiny"   ? scaled.tiny_exponent.value_or(0) - codes.min_exponent
               : name == "huge" ? scaled.huge_exponent.value_or(0) - exponent_of(codes.largest)
                                : 0;
  if (const Format& own = format_of(scales.dtype()); own.dtype == DType::e4m3 || own.dtype == DType::f16)
    middle = std::clamp(middle, own.min_exponent, exponent_of(own.largest) - 2);
  const Random exponents = context.random.fork("exponents");
  const Random kinds = context.random.fork("kinds");
  // e8m0 has neither zero nor a sign, but its ends are the codes that a shift into an f32 gets wrong.
  const std::array specials = scales.dtype() == DType::e8m0 ? std::array{kNaN, 0x1p-127, 0x1p-127, 0x1p-126}
                                                            : std::array{kNaN, 0.0, -1.5, -0.25};
  const bool are_equal = context.values.has_few_values();
  parallel_for(scales.size(), [&](int64_t i) {
    const int64_t draw = are_equal ? 0 : i;
    const auto exponent =
        static_cast<int>(is_whole ? exponents.below(draw, 3) : middle + exponents.below(draw, 4) - 2);
    const double fraction = is_whole || scales.dtype() == DType::e8m0 ? 0 : context.random.uniform(draw);
    const int64_t kind = kinds.below(i, 40);
    scales.set(i, is_special && kind < std::ssize(specials) ? specials[kind]
                                                            : power_of_two(exponent) * (1 + fraction));
  });
}

/// Groups in order, padded as a sorting kernel leaves them; or any group, or none, in each run of `align`
/// rows.
void make_group_ids(Tensor& ids, const InputContext& context) {
  const int64_t align = context.c["align"];
  const int64_t g = context.c["g"];
  const Random choices = context.random.fork("choices");
  const bool is_sorted = is_balanced(context) || choices.below(0, 2) == 0;
  const Indices ends = cut(ids.size(), align, context);
  for (int64_t start = 0; start < ids.size(); start += align) {
    const int64_t count = std::min(align, ids.size() - start);
    const int64_t e = is_sorted ? std::upper_bound(ends.begin(), ends.end(), start) - ends.begin()
                                : choices.below(2 * start + 1, g);
    int64_t used = is_sorted && start + count < ends[e] ? count : used_of(count, context, start);
    if (!is_sorted && ids.size() > align && choices.below(2 * start + 2, 6) == 0) used = 0;
    for (int64_t i = 0; i < count; ++i) ids.set(start + i, static_cast<double>(i < used ? e : -1));
  }
}

void make_group_ends(Tensor& index, const InputContext& context) {
  const int64_t m = context.c["m"];
  const int64_t align = context.c["align"];
  const Indices ends = cut(used_of(m, context, index.size()), align, context);
  int64_t start = 0;
  for (int64_t e = 0; e < index.size(); ++e) {
    // The next group starts on a multiple of `align`, which must not lie past m even if that group is empty.
    const int64_t limit = e + 1 == index.size() ? ends[e] : std::min(ends[e], m / align * align);
    const int64_t last_run = std::max(start, round_up(limit, align) - align);
    const int64_t end = limit > start ? last_run + used_of(limit - last_run, context, e) : start;
    index.set_code(e, end);
    start = round_up(end, align);
  }
}

void make_group_sizes(Tensor& sizes, const InputContext& context) {
  const Case& c = context.c;
  if (c.is("grouping", "m_masked")) {
    for (int64_t e = 0; e < sizes.size(); ++e) {
      const bool is_empty = !is_balanced(context) && sizes.size() > 1 && context.random.below(e, 6) == 0;
      sizes.set_code(e, is_empty ? 0 : used_of(c["m"], context, e));
    }
    return;
  }
  const Indices ends = groups_along_k(c) ? cut(c["k"], k_step(context), context)
                                         : cut(used_of(c["m"], context, 0), 1, context);
  for (int64_t e = 0; e < sizes.size(); ++e) sizes.set_code(e, ends[e] - (e > 0 ? ends[e - 1] : 0));
}

void poison_spare_rows(TensorSpec& spec, int64_t block) {
  const int64_t rows = spec.shape[spec.shape.size() - 2];
  poison_unused(spec, [rows, cols = spec.shape.back(), block](const InputContext& context) {
    const std::vector<Indices> groups = group_rows(context.c, context.earlier);
    const int64_t group_step = context.c.is("grouping", "m_masked") ? rows : 0;
    std::vector<bool> is_used(rows + (std::ssize(groups) - 1) * group_step);
    for (int64_t e = 0; e < std::ssize(groups); ++e) {
      for (const int64_t i : groups[e]) is_used[e * group_step + (block > 0 ? i / block : 0)] = true;
    }
    return [is_used, cols](int64_t i) { return is_used[i / cols]; };
  });
}

void poison_spare_blocks(TensorSpec& spec, const BlockCount& count, bool has_k_last) {
  poison_unused(spec, [count, has_k_last, cols = spec.shape.back()](const InputContext& context) {
    const int64_t used = count.starts(context.c, context.earlier.at("group_sizes")).back();
    return [=](int64_t i) { return (has_k_last ? i % cols : i / cols) < used; };
  });
}

}  // namespace karat
