// scale_layout: f32 block scales with the mn axis last and padded to four words, either as they are or with
// the exponent bytes of four k blocks in each word.
#include "reference/ops/common.h"

namespace karat {
namespace {

constexpr const char* kGrouped = "packed_ue8m0_k_grouped";
constexpr int64_t kBytesPerWord = 4;

bool is_grouped(const Case& c) { return c.is("format", kGrouped); }
bool is_packed(const Case& c) { return !c.is("format", "mn_major"); }

/// In the k-grouped format, each group takes whole rows of `scale` and of `out`.
struct RowCount {
  const char* key;
  int64_t blocks_per_row;

  [[nodiscard]] int64_t k_per_row(const Case& c) const { return blocks_per_row * c["block_k"]; }
  [[nodiscard]] int64_t fewest(const Case& c) const { return ceil_div(c["k"], k_per_row(c)); }
  /// Every group that is not empty can open a row with a single element.
  [[nodiscard]] int64_t most(const Case& c) const {
    const int64_t groups = std::min(c["g"], c["k"]);
    return groups + (c["k"] - groups) / k_per_row(c);
  }

  [[nodiscard]] Param declare() const {
    const RowCount rows = *this;
    return param::integer(key, 0)
        .by_default([rows](const Case& c) { return Value(is_grouped(c) ? rows.most(c) : 0); })
        .trying([rows](const Case& c) { return ValueList{rows.most(c), rows.most(c), rows.fewest(c)}; })
        .only_with("format", {kGrouped});
  }
};

constexpr RowCount kScaleRows = {.key = "scale_rows", .blocks_per_row = 1};
constexpr RowCount kOutRows = {.key = "out_rows", .blocks_per_row = kBytesPerWord};

void check_params(const Case& c) {
  if (!is_grouped(c)) return;
  c.require(c["k"] <= INT32_MAX, "group sizes are i32, so k must be at most {}, got {}", INT32_MAX, c["k"]);
  for (const RowCount& rows : {kScaleRows, kOutRows}) {
    c.require(c[rows.key] >= rows.fewest(c), "{} must be at least {} for k={}, got {}", rows.key,
              rows.fewest(c), c["k"], c[rows.key]);
  }
}

/// Cuts k at random places; at whole rows if the tensors lack room for just any cut.
void make_group_sizes(Tensor& sizes, const Making& making) {
  const Case& c = making.c;
  const bool has_room = c["scale_rows"] >= kScaleRows.most(c) && c["out_rows"] >= kOutRows.most(c);
  const int64_t step = has_room ? 1 : kOutRows.k_per_row(c);
  std::vector<int64_t> ends(sizes.size(), c["k"]);
  for (int64_t e = 1; e < sizes.size(); ++e) {
    const bool repeats = making.random.below(2 * e, 5) == 0;
    ends[e] = repeats ? ends[e - 1] : making.random.below(2 * e + 1, c["k"] / step + 1) * step;
  }
  std::sort(ends.begin(), ends.end());
  for (int64_t e = 0; e < sizes.size(); ++e) sizes.set_code(e, ends[e] - (e > 0 ? ends[e - 1] : 0));
}

void make_powers_of_two(Tensor& scale, const Making& making) {
  parallel_for(scale.size(), [&](int64_t i) {
    scale.set(i, power_of_two(static_cast<int>(making.random.below(i, 254)) - 126));
  });
}

TensorSpecs tensors(const Case& c) {
  const int64_t kb = ceil_div(c["k"], c["block_k"]);
  const int64_t mn4 = round_up(c["mn"], 4);
  TensorSpec scale = input("scale", DType::f32, {c["g"], ceil_div(c["mn"], c["block_mn"]), kb});
  if (!is_packed(c)) return {scale, output("out", DType::f32, {c["g"], kb, mn4})};
  scale.make = make_powers_of_two;
  if (!is_grouped(c)) return {scale, output("out", DType::i32, {c["g"], ceil_div(kb, kBytesPerWord), mn4})};
  scale.shape = {c["scale_rows"], c["mn"]};
  TensorSpec group_sizes = input("group_sizes", DType::i32, {c["g"]});
  group_sizes.make = make_group_sizes;
  return {scale, group_sizes, output("out", DType::i32, {c["out_rows"], mn4})};
}

/// The rows that the groups take.
int64_t used_rows(const Case& c, const Tensor& sizes, const RowCount& rows) {
  const int64_t k_per_row = rows.k_per_row(c);
  int64_t used = 0;
  for (int64_t e = 0; e < sizes.size(); ++e) used += ceil_div(static_cast<int64_t>(sizes[e]), k_per_row);
  return used;
}

void check_group_sizes(const Case& c, const Tensor& sizes) {
  int64_t total = 0;
  for (int64_t e = 0; e < sizes.size(); ++e) {
    c.require(sizes[e] >= 0, "group sizes must be at least 0, got group_sizes[{}] = {}", e, sizes[e]);
    total += static_cast<int64_t>(sizes[e]);
  }
  c.require(total == c["k"], "group_sizes must sum to k={}, got {}", c["k"], total);
  for (const RowCount& rows : {kScaleRows, kOutRows}) {
    const int64_t used = used_rows(c, sizes, rows);
    c.require(c[rows.key] >= used, "{} must be at least {} for these groups, got {}", rows.key, used,
              c[rows.key]);
  }
}

void check_inputs(const Case& c, const Tensors& inputs) {
  if (!is_packed(c)) return;
  const Tensor& scale = inputs.at("scale");
  int64_t used = scale.size();
  if (is_grouped(c)) {
    check_group_sizes(c, inputs.at("group_sizes"));
    used = used_rows(c, inputs.at("group_sizes"), kScaleRows) * c["mn"];
  }
  for (int64_t i = 0; i < used; ++i) {
    const double value = scale[i];
    if (value >= 0x1p-126 && value <= 0x1p127 && value == power_of_two(exponent_of(value))) continue;
    c.require(false, "packed scales must be positive normal powers of two, got scale{} = {}",
              format_shape(unravel(i, scale.shape())), value);
  }
}

void reference(const Case& c, const Tensors& inputs, const Model& /*model*/, Expected& expected) {
  const Tensor& scale = inputs.at("scale");
  Expectation& out = expected.at("out");
  out.make_copied();
  out.add_states(State::unspecified);
  const int64_t mn = c["mn"];
  const int64_t block_mn = c["block_mn"];
  const bool grouped = is_grouped(c);
  const bool packed = is_packed(c);
  const int64_t per_word = packed ? kBytesPerWord : 1;
  int64_t group_start = 0;
  int64_t out_row = 0;
  for (int64_t e = 0; e < c["g"]; ++e) {
    const int64_t kb =
        ceil_div(grouped ? static_cast<int64_t>(inputs.at("group_sizes")[e]) : c["k"], c["block_k"]);
    parallel_for(mn, kb, [&](int64_t i) {
      for (int64_t p = 0; p < kb; ++p) {
        const uint64_t bits = scale.code(group_start + (grouped ? p * mn + i : i / block_mn * kb + p));
        const int64_t word = (out_row + p / per_word) * out.cols() + i;
        out.bits.set_code(word, packed ? out.bits.code(word) | bits >> 23 << p % per_word * 8 : bits);
        out.state[word] = State::checked;
      }
    });
    group_start += kb * ceil_div(mn, block_mn);
    out_row += ceil_div(kb, per_word);
  }
}

}  // namespace

Op declare_scale_layout() {
  return {
      .name = "scale_layout",
      .summary = "Rearrange block scales into the order that a TMA-fed kernel reads",
      .params = {param::dim("g").at_least(1).by_default(1), param::dim("mn"), param::dim("k"),
                 param::choice("format", {"mn_major", "packed_ue8m0", kGrouped}),
                 param::integer("block_mn", 1)
                     .at_least(1)
                     .trying({1, 1, 3, 128})
                     .only_with("format", {"mn_major", "packed_ue8m0"}),
                 param::integer("block_k", 128).at_least(1).trying({128, 32, 1, 5}), kScaleRows.declare(),
                 kOutRows.declare()},
      .check_params = check_params,
      .tensors = tensors,
      .check_inputs = check_inputs,
      .reference = reference,
      .value_classes = {"normal", "special", "codes"},
      .golden_cases = {"mn=5 k=0", "g=2 mn=37 k=1200 values=normal:1",
                       "mn=130 k=300 block_mn=128 block_k=32 scale.strides=20,1,2 values=special:2",
                       "g=3 mn=33 k=1100 format=packed_ue8m0 values=normal:3",
                       "mn=20 k=520 format=packed_ue8m0 block_mn=8 block_k=32 out.offset=1 values=normal:4",
                       "g=4 mn=10 k=1410 format=packed_ue8m0_k_grouped group_sizes.data=640,0,1,769",
                       "g=5 mn=40 k=300 format=packed_ue8m0_k_grouped block_k=8 scale_rows=38 out_rows=10"},
      .verify_cases = {"g=2 mn=4097 k=7296 values=normal:1",
                       "mn=4097 k=7296 format=packed_ue8m0 values=normal:2",
                       "g=72 mn=512 k=27648 format=packed_ue8m0_k_grouped values=normal:3",
                       "g=3 mn=9 k=700 scale.strides=1073741832,6,1 out.strides=1073741840,12,1"},
      .bench_cases = {"g=32 mn=8192 k=7168"},
      .model_cases = {{"DeepSeek-V3 activation scales, 4096 tokens", "mn=4096 k=7168"},
                      {"DeepSeek-V3 weight scales of 8 experts",
                       "g=8 mn=4096 k=7168 format=packed_ue8m0 block_mn=128"},
                      {"DeepSeek-V3 gradient scales of 16 experts",
                       "g=16 mn=7168 k=32768 format=packed_ue8m0_k_grouped"}},
  };
}

}  // namespace karat
