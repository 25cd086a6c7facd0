// What failures of the mutants say, in the emulator: every line of the diagnosis, and none where none fits.
#include <gmock/gmock.h>

#include "reference/ops/catalogue.h"
#include "tools/harness/check.h"
#include "tools/harness/paths.h"

namespace karat {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::StartsWith;

Names diagnosis(const std::string& mutant, const std::string& line) {
  static Backend backend({.name = install_root() / "lib" / "libmutants_emulator.so"});
  Problem problem(parse_case(line), {});
  for (const KernelInfo& kernel : backend.kernels()) {
    if (!kernel.name.starts_with(mutant)) continue;
    const KernelResult result = check_problem(backend, problem, {&kernel}).front();
    EXPECT_TRUE(result.verdict.failed()) << line << ": " << result.verdict.message;
    return diagnose(problem, result);
  }
  throw Error("no mutant " + mutant);
}

TEST(Diagnosis, NamesATailAGroupAndHeads) {
  EXPECT_THAT(diagnosis("F03", "cast_transpose rows=64 cols=70 out_dtype=f32"),
              ElementsAre("the errors in y_t lie in the last 6 of cols (64 to 69, past a multiple of 64)"));
  EXPECT_THAT(diagnosis("F28", "grouped_gemm g=3 m=5 n=6 k=20 grouping=k_contiguous group_sizes.data=9,0,11"),
              ElementsAre("the errors in d lie in index 1 of g"));
  // The scores of the last head are the positive ones.
  EXPECT_THAT(diagnosis("F11", "attention_fwd h=4 sq=8 skv=8 d=4 values=far_scores:0"),
              ElementsAre("every wrong element of lse is infinite",
                          "the errors in o lie in index 0 to 2 of h", "every wrong element of o is zero"));
}

TEST(Diagnosis, NamesAFactor) {
  // The second row starts unaligned, and its sum counts each element twice.
  EXPECT_THAT(diagnosis("F21", "softmax_fwd rows=2 cols=517"),
              ElementsAre("the errors in y lie in the last 1 of rows (1)",
                          "where it is wrong, y is 0.5 times the expected result"));
  EXPECT_THAT(diagnosis("F15", "attention_fwd sq=64 skv=2048 d=8 out_dtype=f32 values=positive:0"),
              Contains("o is 0.997 times the expected result"));
}

TEST(Diagnosis, NamesAShift) {
  // An offset of 2^32 bytes wraps to the first matrix.
  EXPECT_THAT(diagnosis("F24", "getrf batch=2 m=5 n=5 a.strides=1073741824,5,1 values=dominant:0"),
              Contains("where it is wrong, lu matches the result shifted along batch: index i holds what "
                       "belongs at i - 1"));
}

TEST(Diagnosis, NamesOneValue) {
  EXPECT_THAT(diagnosis("F27", "gemm m=4 n=4 k=4 dtype=bf16"),
              ElementsAre("every wrong element of d is NaN"));
  EXPECT_THAT(diagnosis("cheat_writes_zeros", "softmax_fwd rows=2 cols=9"),
              ElementsAre("every wrong element of y is zero"));
}

TEST(Diagnosis, NamesAnAllowance) {
  EXPECT_THAT(diagnosis("F16", "gemm m=16 n=16 k=1024 dtype=bf16"),
              ElementsAre(StartsWith("passes with --allow narrow_partial_sums")));
}

TEST(Diagnosis, SaysNothingWhereNothingFits) {
  EXPECT_THAT(diagnosis("F02", "layernorm_fwd rows=16 cols=5"), IsEmpty());
  EXPECT_THAT(diagnosis("F18", "quantize rows=16 cols=64"), IsEmpty());
  EXPECT_THAT(diagnosis("F32",
                        "paged_attention heads=4 kv_heads=1 head_dim=8 pages=2 page_size=8 max_pages=2 "
                        "soft_cap=1.5 lengths.values=full"),
              IsEmpty());
  EXPECT_THAT(
      diagnosis("F33", "scaled_gemm m=9 n=9 k=32 a_block_k=0 b_block_n=1 b_block_k=0 accumulate=true"),
      IsEmpty());
  EXPECT_THAT(diagnosis("cheat_caches_results", "softmax_fwd rows=9 cols=33 launch.replay=true"), IsEmpty());
}

}  // namespace
}  // namespace karat
