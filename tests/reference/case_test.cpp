#include <rapidcheck.h>

#include "reference/core/placement.h"
#include "reference/core/probe.h"
#include "tests/reference/support.h"

namespace karat {
namespace {

std::string canonical(std::string_view line) { return parse_case(line).line(); }

void expect_errors(const std::vector<std::pair<const char*, const char*>>& table) {
  for (const auto& row : table)
    EXPECT_THAT(error_of([&] { parse_case(row.first); }), HasSubstr(row.second)) << row.first;
}

TEST(CaseLine, PutsDimsFirstAndLeavesOutDefaults) {
  EXPECT_EQ(canonical("gemm values=normal:7 dtype=bf16 out_dtype=bf16 layout=nt k=257 n=64 m=130 a.offset=0"),
            "gemm m=130 n=64 k=257 dtype=bf16 values=normal:7");
  EXPECT_EQ(canonical("add n=1"), "add n=1 values=normal:0");
}

TEST(CaseLine, KeepsEveryKindOfWord) {
  for (const char* line :
       {"gemm m=2 n=3 k=4 accumulate=true launch.sm_cap=8 a.strides=264,1 a.offset=8 b.values=positive:3 "
        "d.alias=c values=tiny:18446744073709551615",
        "quantize rows=1 cols=4 saturate=false amax_in.present=true x.data=-0,inf,nan,1e-09 values=normal:0",
        "softmax_fwd rows=1 cols=1 scale=0.08838835 axis=-2 values=given"}) {
    EXPECT_EQ(canonical(line), line);
  }
}

TEST(CaseLine, DefaultsMayFollowOtherAttributes) {
  EXPECT_EQ(parse_case("gemm m=1 n=1 k=1 dtype=f16").dtype("out_dtype"), DType::f16);
  EXPECT_EQ(parse_case("gemm m=1 n=1 k=1 dtype=tf32").dtype("out_dtype"), DType::f32);
}

TEST(CaseLine, ReadsWhatPeopleTypeAndPaste) {
  EXPECT_EQ(
      canonical("\xEF\xBB\xBF GEMM\tm=+2\xC2\xA0n=3 k=4 dtype=torch.bfloat16 out_dtype=FP16 layout=NN\r\n"
                "accumulate=True a.strides=(8,1) b.strides=[3,1] values=Normal\n"),
      "gemm m=2 n=3 k=4 dtype=bf16 out_dtype=f16 layout=nn accumulate=true a.strides=8,1 b.strides=3,1 "
      "values=normal:0");
}

TEST(CaseLine, APartialCaseLeavesDimsOpen) {
  Case c = parse_partial_case("add dtype=f16");
  EXPECT_FALSE(c.params.contains("n"));
  c.params["n"] = 3;
  EXPECT_EQ(complete(c), parse_case("add n=3 dtype=f16"));
}

TEST(CaseLine, UnknownNamesGetTheNearest) {
  expect_errors(
      {{"gem m=1", "unknown op 'gem'; did you mean 'gemm'?"},
       {"add n=1 dtpye=f16", "add: unknown dim or attribute 'dtpye'; did you mean 'dtype'?"},
       {"add n=1 value=tiny", "did you mean 'values'?"},
       {"add n=1 values=norml", "add: unknown value class 'norml'; did you mean 'normal'?"},
       {"add n=1 a.stride=2", "add: unknown tensor option 'stride' in a.stride; did you mean 'strides'?"},
       {"quantize rows=1 cols=1 scales.data=1", "this case has no tensor 'scales'; did you mean 'scale'?"},
       {"add n=1 dtype=complex128", "add: dtype cannot be 'complex128'; choices: f32, f64,"},
       {"softmax_fwd rows=1 cols=1 mask=casual", "mask cannot be 'casual'; did you mean 'causal'?"}});
}

TEST(CaseLine, BadWordsAreRefusedWithTheRuleAndTheValue) {
  expect_errors({{" ", "a case starts with the name of an op"},
                 {"add", "add: the dim n is missing; add n=N"},
                 {"add n = 1", "add: expected key=value without spaces, got 'n'"},
                 {"add n=1 n=2", "add: n is given twice"},
                 {"add n=-1", "add: n must be at least 0, got -1"},
                 {"add n=68719476737", "n must be at most 68719476736, got 68719476737"},
                 {"add n=4,096", "n must be a whole number of at most 63 bits, got '4,096'"},
                 {"add n=99999999999999999999", "n must be a whole number"},
                 {"add n=1 values=normal:-1", "a seed must be a whole number from 0 to 2^64-1, got '-1'"},
                 {"add n=1 a.strides=x", "a.strides must be a list of numbers such as 264,1, got 'x'"},
                 {"add n=1 a.offset=-8", "a.offset must be at least 0, got -8"},
                 {"gemm m=1 n=1 k=1 accumulate=2", "accumulate must be true or false, got '2'"},
                 {"softmax_fwd rows=1 cols=1 scale=1e39", "scale must be a finite f32 number, got '1e39'"},
                 {"softmax_fwd rows=1 cols=1 axis=4", "axis must be at most 3, got 4"}});
}

TEST(CaseLine, WordsThatDoNotFitTogetherAreRefused) {
  expect_errors(
      {{"softmax_fwd rows=1 cols=1 mask_fill=minus_10000",
        "mask_fill=minus_10000 applies only with mask=tensor"},
       {"softmax_fwd b=3 rows=1 cols=1 mask=tensor mask_b=2", "mask_b must be 1 or 3 here, got 2"},
       {"gemm m=68719476736 n=68719476736 k=0", "d would have the shape [68719476736,68719476736]"},
       {"add n=2 a.data=1", "a.data must have 2 numbers for the shape [2], got 1"},
       {"add n=1 dtype=i32 a.data=0.5", "a.data must hold i32 values, got 0.5"},
       {"add n=1 y.values=tiny", "y is an output and takes no values or data"},
       {"quantize rows=1 cols=1 amax_in.data=1", "amax_in is absent without amax_in.present=true"},
       {"quantize rows=1 cols=1 amax.alias=amax_in", "amax.alias=amax_in needs that input to be present"},
       {"gemm m=1 n=1 k=1 d.alias=a", "d may share a buffer with no input here, got d.alias=a"},
       {"add n=1 y.alias=a y.offset=1", "y takes its strides and offset from its alias a"}});
}

/// A valid line with some words of a stored case swapped for awkward ones.
std::string draw_line() {
  const Op& op = all_ops()[*rc::gen::inRange<size_t>(0, all_ops().size())];
  const Case base = parse_case(op, *rc::gen::elementOf(op.golden_cases));
  Names keys = op.param_names();
  for (const TensorSpec& spec : op.tensors(base)) {
    for (const char* field : {".strides", ".offset", ".values", ".data", ".alias", ".present"})
      keys.push_back(spec.name + field);
  }
  const Names awkward = {
      "",  "0",    "1",      "-1",  "3",     "0.1",   "nan",         "true",
      "a", "half", "tiny:1", "1,1", "640,1", "1,640", "68719476736", "9223372036854775807"};
  const std::string key = *rc::gen::elementOf(keys);
  Names words = split_words(base.line());
  std::erase_if(words, [&](const std::string& word) { return word.starts_with(key + "="); });
  return join(words, " ") + " " + key + "=" + *rc::gen::elementOf(awkward);
}

TEST(CaseLine, AnyLineIsRefusedOrRoundTrips) {
  EXPECT_TRUE(rc::check([] {
    for (int attempt = 0; attempt < 20; ++attempt) {
      const std::string line = draw_line();
      const std::string error = error_of([&] { parse_case(line); });
      if (error != "(no error)") {
        RC_ASSERT(error.starts_with(split_words(line)[0] + ": "));
        continue;
      }
      RC_ASSERT(canonical(canonical(line)) == canonical(line));
      RC_ASSERT(parse_case(canonical(line)).params == parse_case(line).params);
      RC_ASSERT(memory_needed(parse_case(line)) >= 0);
    }
  }));
}

Placement first_placement(std::string_view line) {
  const Case c = parse_case(line);
  return placement_of(c, c.tensors().front());
}

TEST(Placement, SpansFromTheFirstElementToTheLast) {
  EXPECT_EQ(first_placement("gemm m=3 n=1 k=5").span(), 15);
  EXPECT_EQ(first_placement("gemm m=3 n=1 k=5 a.strides=8,1 a.offset=7").span(), 21);
  EXPECT_EQ(first_placement("gemm m=3 n=1 k=5 a.strides=1,4").span(), 19);
  EXPECT_EQ(first_placement("gemm m=0 n=1 k=5 a.strides=8,1").span(), 0);
}

TEST(Placement, AnAliasLiesWhereItsInputDoes) {
  const Case c = parse_case("add n=4 y.alias=b b.strides=3 b.offset=5");
  const Placement y = placement_of(c, c.tensors().back());
  EXPECT_THAT(y.strides, ElementsAre(3));
  EXPECT_EQ(y.offset, 5);
}

TEST(Placement, E2m1KeepsWholeBytes) {
  Case c = parse_case("add n=1");
  const TensorSpec packed = input("a", DType::e2m1, {3, 5});
  EXPECT_THAT(dense_strides(packed), ElementsAre(6, 1));
  EXPECT_EQ(placement_of(c, packed).span(), 9);
  const auto error = [&](const TensorOptions& options) {
    c.options["a"] = options;
    return error_of([&] { validate_placement(c, packed); });
  };
  EXPECT_EQ(error({.strides = {8, 1}, .offset = 2}), "(no error)");
  EXPECT_THAT(error({.strides = {7, 1}}),
              HasSubstr("its last stride is 1 and the others are even, got a.strides=7,1"));
  EXPECT_THAT(error({.offset = 3}), HasSubstr("its offset is even, got a.offset=3"));
}

TEST(Placement, BadStridesAreRefused) {
  expect_errors(
      {{"gemm m=3 n=1 k=5 a.strides=5", "a has the shape [3,5] and needs 2 strides, got a.strides=5"},
       {"gemm m=3 n=1 k=5 a.strides=0,1", "strides must be from 1 to 68719476736, got a.strides=0,1"},
       {"gemm m=1 n=1 k=5 a.strides=9223372036854775807,1", "strides must be from 1 to"},
       {"gemm m=3 n=1 k=5 a.strides=4,1", "a.strides=4,1 makes elements of the shape [3,5] overlap"},
       {"add n=3 a.strides=8589934592", "a.strides=8589934592 reaches over 64 GiB; the limit is 32 GiB"}});
}

TEST(Memory, AFarStrideCostsOnlyTheRowsThatItReaches) {
  const char* line = "gemm m=3 n=1 k=5 a.strides=2147483648,1";
  EXPECT_EQ(first_placement(line).far_axis(), 0U);
  EXPECT_EQ(first_placement(line).kept_span(), 15);
  EXPECT_EQ(memory_needed(parse_case(line)), memory_needed(parse_case("gemm m=3 n=1 k=5")));
}

TEST(Memory, ACaseOverTheLimitIsRefusedWithBothFigures) {
  const auto error = [](const char* line) {
    return error_of([&] { check_memory(parse_case(line), kDefaultMemoryLimit); });
  };
  EXPECT_EQ(error("add n=100000000"), "(no error)");
  EXPECT_THAT(error("add n=1073741824"), HasSubstr("needs about 120 GiB of memory; the limit is 16 GiB"));
  EXPECT_THAT(error("add n=1 a.offset=68719476736"), HasSubstr("the limit is 16 GiB"));
}

TEST(CaseLine, SizesAreReadAsPeopleWriteThem) {
  EXPECT_EQ(parse_case("gemm M=2 n=4k K=4_096"), parse_case("gemm m=2 n=4096 k=4096"));
  EXPECT_THAT(error_of([] { parse_case("add n=1 N=2"); }), HasSubstr("n is given twice"));
  for (const std::string size : {"k", "4__096", "_4", "4_", "4_k", "1.5k", "4kk", "9007199254740992k"})
    EXPECT_THAT(error_of([&] { parse_case("add n=" + size); }), HasSubstr("must be a whole number")) << size;
}

TEST(CaseLine, DataOfI64IsExact) {
  const std::string line =
      "add n=3 dtype=i64 a.data=9007199254740993,9223372036854775807,-9223372036854775807 values=normal:0";
  const Case c = parse_case(line);
  EXPECT_EQ(c.line(), line);
  const Tensor a = make_inputs(c).at("a");
  EXPECT_THAT((std::array{a.code(0), a.code(1), a.code(2)}),
              ElementsAre(9007199254740993, INT64_MAX, static_cast<uint64_t>(-INT64_MAX)));
  EXPECT_THAT(error_of([] { parse_case("add n=1 dtype=i64 a.data=9223372036854775808"); }),
              HasSubstr("must hold i64"));
}

TEST(Probe, FindsTheDimBehindEachAxis) {
  const auto sources = find_axis_sources(parse_case("gemm m=1 n=1 k=1 layout=tn"));
  EXPECT_EQ(sources.at("a")[0].key, "k");
  EXPECT_EQ(sources.at("a")[1].key, "m");
  EXPECT_EQ(sources.at("d")[1].key, "n");
  EXPECT_EQ(find_axis_sources(parse_case("quantize rows=1 cols=1")).at("amax_in")[0].key, "");
}

TEST(Text, ShellQuotingKeepsTextText) {
  EXPECT_EQ(shell_quote("./libmine.so"), "./libmine.so");
  EXPECT_EQ(shell_quote(""), "''");
  EXPECT_EQ(shell_quote("it's $(x)"), "'it'\\''s $(x)'");
}

}  // namespace
}  // namespace karat
