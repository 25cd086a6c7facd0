#include <omp.h>

#include <set>

#include "tests/reference/support.h"

namespace karat {
namespace {

using enum DType;

Tensor filled(const std::string& name, DType dtype, const Shape& shape, uint64_t seed = 1) {
  Tensor tensor(dtype, shape);
  fill_values(tensor, {.name = name, .seed = seed}, Random(seed));
  return tensor;
}

/// FNV-1a over the bytes of tensors.
struct Checksum {
  uint64_t value = 0xCBF29CE484222325;

  void add(const Tensor& tensor) {
    for (int64_t i = 0; i < tensor.size_bytes(); ++i) value = (value ^ tensor.data()[i]) * 0x100000001B3;
  }
};

// Saved case lines name their inputs by class and seed. If one of these fails, undo the change and give the
// new behaviour a new name.
TEST(Values, ReleasedClassesNeverChange) {
  const std::map<std::string, uint64_t> released = {
      {"normal", 0x0C7E2DDAEF626BB5},       {"positive", 0xBFD788BB4ADF7B31},
      {"integers", 0xF693B2DA4B744CD8},     {"outliers", 0x613B39BE95547272},
      {"offset", 0x3573E466942F9A84},       {"tiny", 0x5EDCAFC6CEC941C2},
      {"huge", 0x2946281FEA776A9C},         {"special", 0x036D24A9595251B8},
      {"structured", 0x484454EAD67DE3DA},   {"codes", 0x530C77D7A81466B9},
      {"special_runs", 0x0B7C46C55B69B0B5}, {"constant", 0x7ACE6AC6627779F7},
      {"two_valued", 0x9D235EF3DC4A9243}};
  for (const std::string& name : all_value_classes()) {
    Checksum checksum;
    for (const Format& format : kFormats) {
      for (uint64_t seed = 0; seed < 40; ++seed) checksum.add(filled(name, format.dtype, {3, 131}, seed));
    }
    EXPECT_EQ(checksum.value, released.contains(name) ? released.at(name) : 0) << name;
  }
}

TEST(Values, ReleasedCaseLinesKeepTheirInputs) {
  const std::map<std::string, uint64_t> released = {
      {"add n=33 dtype=f16", 0xFBB0386118F5316A},
      {"quantize rows=3 cols=9 amax_in.present=true", 0x92A91093966B9AC4},
      {"dequantize rows=3 cols=9 out_dtype=f16", 0xCF0FE42074AC7615},
      {"softmax_fwd rows=9 cols=9 mask=tensor", 0x1F19A59330F5692D},
      {"gemm m=3 n=5 k=9 dtype=bf16 accumulate=true", 0xA64A3D227C1D1A8D}};
  for (const auto& [line, wanted] : released) {
    Checksum checksum;
    Case c = parse_case(line);
    for (const std::string& name : common_value_classes()) {
      for (uint64_t seed = 0; seed < 20; ++seed) {
        c.values = {.name = name, .seed = seed};
        for (const auto& [input_name, tensor] : make_inputs(c)) checksum.add(tensor);
      }
    }
    EXPECT_EQ(checksum.value, wanted) << line;
  }
}

TEST(Values, DoNotDependOnTheThreadCount) {
  const int threads = omp_get_max_threads();
  for (const std::string& name : all_value_classes()) {
    omp_set_num_threads(1);
    const Tensor serial = filled(name, f32, {301, 1009});
    omp_set_num_threads(3);
    EXPECT_TRUE(filled(name, f32, {301, 1009}) == serial) << name;
  }
  omp_set_num_threads(threads);
}

TEST(Values, NormalHasMeanZeroAndVarianceOne) {
  constexpr int64_t kCount = 200000;
  double sum = 0;
  double squares = 0;
  for (const double x : values_in(filled("normal", f64, {kCount}))) {
    sum += x;
    squares += x * x;
  }
  EXPECT_NEAR(sum / kCount, 0, 0.01);
  EXPECT_NEAR(squares / kCount, 1, 0.015);
}

TEST(Values, IntegersRunFromMinusTwoToTwo) {
  const std::vector<double> values = values_in(filled("integers", bf16, {200}));
  EXPECT_EQ(std::set(values.begin(), values.end()), (std::set<double>{-2, -1, 0, 1, 2}));
}

TEST(Values, CodesHoldsEvery16BitPattern) {
  const Tensor tensor = filled("codes", f16, {65536}, 77);
  for (int64_t i = 0; i < tensor.size(); ++i) ASSERT_EQ(tensor.code(i), static_cast<uint16_t>(i + 77));
}

TEST(Values, ConstantAndTwoValuedHaveOneAndTwoValues) {
  for (uint64_t seed = 0; seed < 12; ++seed) {
    for (const auto& [name, count] : {std::pair{"constant", 1U}, std::pair{"two_valued", 2U}}) {
      const std::vector<double> values = values_in(filled(name, f32, {9, 40}, seed));
      EXPECT_EQ(std::set(values.begin(), values.end()).size(), count) << name << ":" << seed;
    }
  }
}

TEST(Values, SpecialRunsHideWholeRowsAndTheirFirstAndLastTiles) {
  constexpr int64_t kCols = 300;
  std::set<std::string> seen;
  for (uint64_t seed = 0; seed < 12; ++seed) {
    const std::vector<double> values = values_in(filled("special_runs", f32, {40, kCols}, seed));
    for (auto row = values.begin(); row != values.end(); row += kCols) {
      const auto hidden = std::count(row, row + kCols, -kInfinity);
      if (hidden == kCols) seen.insert("whole row");
      if (hidden == kCols - 1) seen.insert("all but one");
      if (hidden < kCols && std::count(row, row + 128, -kInfinity) == 128) seen.insert("first tile");
      if (hidden < kCols && std::count(row + 256, row + kCols, -kInfinity) == 44) seen.insert("last tile");
      if (std::all_of(row, row + kCols, [](double x) { return std::isnan(x); })) seen.insert("row of NaN");
      if (std::all_of(row, row + kCols, [](double x) { return std::abs(x) < 6; })) seen.insert("plain row");
    }
  }
  EXPECT_EQ(seen.size(), 6U) << ::testing::PrintToString(seen);
}

TEST(Values, AnOpHasTheClassesOfItsSiblings) {
  const std::vector<std::pair<Names, const char*>> families = {
      {{"far_scores"}, "attention_*,paged_attention,mla_attention,softmax_fwd"},
      {{"sparse"}, "attention_*,paged_attention,mla_attention"},
      {{"full", "idle"}, "attention_*,paged_*,mqa_logits,flip_sequences"},
      {{"balanced", "idle"}, "*grouped_gemm,scale_layout"},
      {{"codes"}, "add,*quantize,*transpose,activation_*,*tile,flip_sequences,shift_right,scale_layout"},
      {{"constant", "two_valued", "special_runs"},
       "add,*quantize,*transpose,*_fwd,*_bwd,*gemm,*einsum,*logits,paged_*,ge*rf"}};
  for (const auto& [classes, ops] : families) {
    for (const Op* op : select_ops(split(ops, ",")))
      EXPECT_THAT(op->value_classes, ::testing::IsSupersetOf(classes)) << op->name;
  }
}

TEST(Values, OnlySpecialAndCodesAreEverNonFinite) {
  for (const std::string& name : all_value_classes()) {
    bool all_finite = true;
    for (const Format& format : kFormats) {
      for (uint64_t seed = 0; seed < 8; ++seed) {
        for (const double x : values_in(filled(name, format.dtype, {2, 128}, seed)))
          all_finite = all_finite && std::isfinite(x);
      }
    }
    EXPECT_EQ(all_finite, !Values{name}.is_special() && name != "codes") << name;
  }
}

TEST(Inputs, EachTensorHasItsOwnStream) {
  const Tensors plain = make_inputs(parse_case("add n=16 values=normal:1"));
  const Tensors changed = make_inputs(parse_case("add n=16 b.values=normal:2 a.strides=3 values=normal:1"));
  EXPECT_FALSE(plain.at("a") == plain.at("b"));
  EXPECT_TRUE(plain.at("a") == changed.at("a"));
  EXPECT_FALSE(plain.at("b") == changed.at("b"));
}

TEST(Inputs, BadContentsAreRefused) {
  const auto error = [](const char* line) { return error_of([&] { make_inputs(parse_case(line)); }); };
  EXPECT_EQ(error("add n=1 values=given"),
            "add: values=given means that a comes from a file; pass it with --inputs");
  EXPECT_EQ(error("quantize rows=1 cols=1 scale.data=0"),
            "quantize: scale must be finite and above 0, got 0");
  EXPECT_EQ(error("quantize rows=1 cols=1 amax_in.present=true amax_in.data=-1"),
            "quantize: amax_in must be at least 0, got -1");
}

TEST(Inputs, AUsersTensorsMustFitTheCase) {
  const Case c = parse_case("gemm m=1 n=1 k=1 dtype=tf32");
  const auto error = [&](const Tensors& inputs) { return error_of([&] { validate_inputs(c, inputs); }); };
  const Tensor fine(tf32, {1, 1});
  Tensor too_precise = fine;
  too_precise.set_code(0, 0x3F800001);
  EXPECT_EQ(error({{"a", fine}, {"b", fine}}), "(no error)");
  EXPECT_EQ(error({{"a", fine}}), "gemm: the input b is missing");
  EXPECT_EQ(error({{"a", fine}, {"b", Tensor(f16, {2})}}), "gemm: b must be tf32 [1,1], got f16 [2]");
  EXPECT_EQ(error({{"a", fine}, {"b", fine}, {"c", fine}}), "gemm: this case has 2 inputs, got 3");
  EXPECT_THAT(error({{"a", too_precise}, {"b", fine}}),
              HasSubstr("13 low zero bits, got a[0,0] = 1.0000001"));
}

}  // namespace
}  // namespace karat
