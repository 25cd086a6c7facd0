// The params, tensors, inputs and cases of rope.
#include "reference/ops/rope/rope.h"

namespace karat {
namespace {

constexpr int64_t kMostPositions = int64_t{1} << 31;

std::string spell_sections(std::string_view text) {
  const Shape sections = parse_sections(text);
  return sections.empty() ? "none" : join(sections, "x");
}

ValueList tried_sections(const Case& c) {
  const int64_t pairs = c["rotary_dim"] / 2;
  const auto with = [&](int64_t s1, int64_t s2) { return fmt::format("{}x{}x{}", pairs - s1 - s2, s1, s2); };
  return {"none", "none", "none", "none", with(pairs * 3 / 8, pairs * 3 / 8), with(pairs / 3, pairs / 5)};
}

std::vector<Param> params() {
  using enum DType;
  const Names computed = {"computed", "llama3"};
  return {
      param::dim("t"),
      param::dim("hq").by_default(1),
      param::flag("has_k", false),
      param::dim("hk").by_default(1).only_with("has_k", {"true"}),
      param::dim("d"),
      param::integer("rotary_dim", 0)
          .by_default([](const Case& c) { return Value(c["d"] / 2 * 2); })
          .trying([](const Case& c) {
            const int64_t d = c["d"];
            return ValueList{d / 2 * 2, d / 2 * 2, d / 2 * 2, d / 4 * 2, d / 32 * 16, d / 6 * 2};
          }),
      param::dtype("dtype", kFloatDTypes),
      index_dtype_param(),
      param::choice("style", {"half", "interleaved"}),
      param::choice("source", {"table", "angles", "computed", "llama3"}),
      param::dim("max_pos").at_least(1).by_default(2048).only_with("source", {"table", "angles"}),
      param::dtype("table_dtype", kFloatDTypes)
          .one_of([](const Case& c) { return ValueList{"f32", c.text("dtype")}; })
          .only_with("source", {"table"}),
      param::real("theta", 10000).at_least(1).trying({1e4, 5e5, 1e6, 100.0}).only_with("source", computed),
      param::real("factor", 1)
          .by_default([](const Case& c) { return Value(c.is("source", "llama3") ? 8.0 : 1.0); })
          .at_least(1)
          .trying({1.0, 8.0, 2.5, 32.0})
          .only_with("source", computed),
      param::real("low", 1).at_least(0).trying({1.0, 1.0, 0.5}).only_with("source", {"llama3"}),
      param::real("high", 4).at_least(0).trying({4.0, 4.0, 32.0}).only_with("source", {"llama3"}),
      param::real("context", 8192).at_least(1).trying({8192.0, 100.0}).only_with("source", {"llama3"}),
      param::flag("inverse", false),
      param::text("sections", "none").spelled_by(spell_sections).trying(tried_sections),
      param::flag("sections_interleaved", false).one_of([](const Case& c) {
        return c.is("sections", "none") ? ValueList{0} : ValueList{0, 1};
      }),
      param::flag("qk_norm", false),
      param::real("epsilon", rn_f32(1e-6))
          .at_least(0x1p-100)
          .trying({rn_f32(1e-6), rn_f32(1e-5), 0.25})
          .only_with("qk_norm", {"true"})};
}

void check_params(const Case& c) {
  const int64_t rotary_dim = c["rotary_dim"];
  c.require(rotary_dim % 2 == 0 && rotary_dim <= c["d"], "rotary_dim must be even and at most d={}, got {}",
            c["d"], rotary_dim);
  c.require(c.real("high") > c.real("low"), "high must be above low={}, got {}", c.real("low"),
            c.real("high"));
  const Shape sections = parse_sections(c.text("sections"));
  c.require(sections.empty() || sections[0] + sections[1] + sections[2] == rotary_dim / 2,
            "sections must sum to rotary_dim / 2 = {}, got {}", rotary_dim / 2, c.text("sections"));
}

/// In no order, with the last one among them. A computed angle is most exact, and its limit sharpest, at
/// small positions, so these spread over several sizes.
void make_positions(Tensor& positions, const InputContext& context) {
  const Random sizes = context.random.fork("sizes");
  for (int64_t i = 0; i < positions.size(); ++i) {
    const int64_t end =
        reads_a_table(context.c) ? context.c["max_pos"] : int64_t{1} << (4 + 4 * sizes.below(2 * i, 5));
    set_index(positions, i, sizes.below(2 * i + 1, 16) == 0 ? end - 1 : context.random.below(i, end));
  }
}

/// Points of the unit circle, from a formula that needs no libm.
void make_cos_sin(Tensor& table, const InputContext& context) {
  const int64_t pairs = context.c["rotary_dim"] / 2;
  parallel_for(table.size() / 2, [&](int64_t i) {
    const double tangent = context.random.normal(i) * 1.5;
    const int64_t at = i / pairs * 2 * pairs + i % pairs;
    table.set(at, (1 - tangent * tangent) / (1 + tangent * tangent));
    table.set(at + pairs, 2 * tangent / (1 + tangent * tangent));
  });
}

void make_angles(Tensor& angles, const InputContext& context) {
  const Random sizes = context.random.fork("sizes");
  parallel_for(angles.size(), [&](int64_t i) {
    angles.set(i, context.random.uniform(i) * power_of_two(static_cast<int>(sizes.below(i, 25)) - 4));
  });
}

TensorSpecs tensors(const Case& c) {
  const DType dtype = c.dtype("dtype");
  const Names sides = c.flag("has_k") ? Names{"q", "k"} : Names{"q"};
  const auto heads = [&](const std::string& side) {
    return DimExprs{c.dim("t"), c.dim("h" + side), c.dim("d")};
  };
  TensorSpecs specs;
  for (const std::string& side : sides) {
    specs.push_back(input(side, dtype, heads(side)));
    specs.back().magnitudes = c.flag("qk_norm") ? Magnitudes{-40, 40} : Magnitudes{.huge_exponent = 120};
  }
  const DimExprs positions = c.is("sections", "none") ? DimExprs{c.dim("t")} : DimExprs{3, c.dim("t")};
  specs.push_back(made_by(make_positions, input("positions", c.dtype("index_dtype"), positions)));
  if (c.is("source", "table")) {
    specs.push_back(made_by(
        make_cos_sin, input("cos_sin", c.dtype("table_dtype"), {c.dim("max_pos"), c.dim("rotary_dim")})));
  } else if (c.is("source", "angles")) {
    specs.push_back(
        made_by(make_angles, input("angles", DType::f32, {c.dim("max_pos"), c.dim("rotary_dim") / 2})));
  }
  for (const std::string& side : c.flag("qk_norm") ? sides : Names{}) {
    specs.push_back(input(side + "_gamma", dtype, {c.dim("d")}));
    specs.back().magnitudes = {-10, 10};
  }
  for (const std::string& side : sides) specs.push_back(output(side + "_out", dtype, heads(side), {side}));
  return specs;
}

void check_positions(const Case& c, const Tensors& inputs) {
  const int64_t end = reads_a_table(c) ? c["max_pos"] : kMostPositions;
  require_indices(c, inputs, "positions", fmt::format("be from 0 to {}", end - 1),
                  [&](int64_t position) { return position >= 0 && position < end; });
}

}  // namespace

Shape parse_sections(std::string_view text) {
  if (lowercase(text) == "none") return {};
  Shape sections;
  for (const std::string& word : split(text, "x,")) sections.push_back(parse_integer(word).value_or(-1));
  if (sections.size() != 3 || std::ranges::min(sections) < 0 || std::ranges::max(sections) > kLargestDim)
    fail("sections must be none, or three lengths as in 16x24x24, got '{}'", text);
  return sections;
}

Op declare_rope() {
  const std::string llama = "t=8192 hq=32 has_k=true hk=8 d=128 dtype=bf16 ";
  return {
      .name = "rope",
      .summary = "Rotary position embedding of queries and keys",
      .params = params(),
      .check_params = check_params,
      .tensors = tensors,
      .check_inputs = check_positions,
      .reference = rope_reference,
      .check_outputs = check_copied_channels,
      .golden_cases =
          {"t=0 d=4 max_pos=2", "t=5 hq=3 has_k=true hk=2 d=32 max_pos=7 values=normal:1",
           "t=4 hq=2 d=21 rotary_dim=10 dtype=bf16 table_dtype=bf16 style=interleaved max_pos=9 "
           "q_out.alias=q "
           "values=special:2",
           "t=6 hq=2 d=12 source=angles max_pos=5 inverse=true index_dtype=i32 q.offset=1 values=outliers:3",
           "t=9 has_k=true d=24 dtype=f16 source=computed theta=500000 factor=2.5 values=normal:4",
           "t=7 d=64 source=llama3 theta=500000 style=interleaved values=normal:5",
           "t=5 hq=2 d=16 max_pos=11 sections=2x3x3 values=normal:6",
           "t=5 d=20 source=computed sections=5x3x2 sections_interleaved=true values=normal:7",
           "t=3 hq=2 has_k=true d=18 rotary_dim=8 dtype=bf16 max_pos=4 qk_norm=true values=normal:8"},
      // Slices of one packed tensor of q, k and v, rotated in place.
      .verify_cases =
          {"t=300 hq=8 has_k=true hk=2 d=128 dtype=bf16 q.strides=1536,128,1 k.strides=1536,128,1 "
           "q_out.alias=q k_out.alias=k",
           "t=3 hq=2 d=16 source=llama3 q.strides=1073741840,16,1"},
      .bench_cases = {llama + "max_pos=8192 vs copy", llama + "source=llama3 theta=500000 vs copy",
                      llama + "max_pos=8192 qk_norm=true vs copy",
                      "t=4096 hq=32 has_k=true hk=32 d=80 rotary_dim=20 dtype=f16 vs copy",
                      "t=1024 hq=16 has_k=true hk=16 d=256 rotary_dim=64 dtype=f16 style=interleaved vs copy",
                      "t=64 hq=32 has_k=true hk=8 d=128 dtype=bf16 max_pos=64 vs copy"},
      .model_cases =
          {{"Llama 3.1 8B", "t=2048 hq=32 has_k=true hk=8 d=128 dtype=bf16 source=llama3 theta=500000"},
           {"Qwen3 8B", "t=1024 hq=32 has_k=true hk=8 d=128 dtype=bf16 max_pos=40960 qk_norm=true"},
           {"Qwen2-VL 7B", "t=1024 hq=28 has_k=true hk=4 d=128 dtype=bf16 sections=16x24x24"},
           {"GPT-J", "t=1024 hq=16 has_k=true hk=16 d=256 rotary_dim=64 dtype=f16 style=interleaved"}},
      .signature = {"q", "positions", "cos_sin", "k", "angles", "q_gamma", "k_gamma"},
  };
}

}  // namespace karat
