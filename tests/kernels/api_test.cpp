// The typed kernel API, on the emulator.
#include <gmock/gmock.h>

#include "karat/kernels.h"

namespace karat::kernels {
namespace {

using ::testing::ElementsAre;
using ::testing::StrEq;
using ::testing::ThrowsMessage;

TEST(TypedApi, RunsAProduct) {
  const std::vector<float> a = {1, 2, 3, 4, 5, 6};
  const std::vector<float> b = {1, 0, -1, 2, 2, 2};
  std::vector<float> d(4);
  run(GemmArgs{.a = TensorView::dense(a.data(), DType::f32, {2, 3}),
               .b = TensorView::dense(b.data(), DType::f32, {2, 3}),
               .d = TensorView::dense(d.data(), DType::f32, {2, 2})});
  EXPECT_THAT(d, ElementsAre(-2, 12, -2, 30));
}

TEST(TypedApi, ChoosesTheOnlineSoftmaxForALongLine) {
  const std::vector<float> data(4);
  const auto kernel_for = [&](int64_t cols) {
    const TensorView view = TensorView::dense(data.data(), DType::f32, {1, 1, 1, cols});
    return choose(SoftmaxFwdArgs{.x = view, .y = view}).name;
  };
  EXPECT_STREQ(kernel_for(4096), "row");
  EXPECT_STREQ(kernel_for(1000000), "split");
  EXPECT_STREQ(kernel_for(3000000), "online");
}

TEST(TypedApi, ErrorsNameTheOpTheRuleAndTheValue) {
  const std::vector<float> data(64);
  const auto matrix = [&](DType dtype, int64_t rows, int64_t cols) {
    return TensorView::dense(data.data(), dtype, {rows, cols});
  };
  const GemmArgs gemm = {
      .a = matrix(DType::f16, 2, 3), .b = matrix(DType::f16, 2, 4), .d = matrix(DType::f32, 2, 2)};
  EXPECT_THAT([&] { run(gemm); }, ThrowsMessage<Error>(StrEq("gemm: b must be f16 [2,3], got f16 [2,4]")));
  const QuantizeArgs quantize = {.x = matrix(DType::f32, 2, 3), .y = matrix(DType::e4m3, 2, 3)};
  EXPECT_THAT([&] { run(quantize); },
              ThrowsMessage<Error>(StrEq("quantize: scale must be f32 [1], got nothing")));
}

}  // namespace
}  // namespace karat::kernels
