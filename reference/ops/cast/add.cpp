// add: y[i] = rn(a[i] + b[i]), bit-exact; integers wrap.
#include "reference/ops/common.h"

namespace karat {
namespace {

TensorSpecs tensors(const Case& c) {
  const DType dtype = c.dtype("dtype");
  return {input("a", dtype, {c["n"]}), input("b", dtype, {c["n"]}), output("y", dtype, {c["n"]}, {"a", "b"})};
}

void reference(const Case& /*c*/, const Tensors& inputs, const Model& model, Expected& expected) {
  const Tensor& a = inputs.at("a");
  const Tensor& b = inputs.at("b");
  Tensor& y = expected.at("y").make_exact();
  if (is_integer(y.dtype()))
    return parallel_for(y.size(), [&](int64_t i) { y.set_code(i, a.code(i) + b.code(i)); });
  // f64 has more than twice the bits of the narrower dtypes, so rounding its sum again gives the right bits.
  parallel_for(y.size(), [&](int64_t i) { y.set(i, a[i] + b[i]); });
  if (y.dtype() == DType::f64) return;
  excuse_flushed(expected.at("y"), model, [&](int64_t i) {
    return is_f32_subnormal(a[i]) || is_f32_subnormal(b[i]) || is_f32_subnormal(y[i]);
  });
}

}  // namespace

Op declare_add() {
  using enum DType;
  return {
      .name = "add",
      .summary = "Element-wise sum of two tensors of one shape",
      .params = {param::dim("n"), param::dtype("dtype", {f32, f64, f16, bf16, i32, i64})},
      .tensors = tensors,
      .reference = reference,
      .value_classes = all_value_classes(),
      .golden_cases = {"n=0", "n=1 values=normal:1", "n=257 values=special:2",
                       "n=131 dtype=f64 values=huge:3", "n=515 dtype=f16 values=huge:4",
                       "n=300 dtype=f16 values=tiny:5", "n=263 dtype=bf16 y.alias=a values=outliers:6",
                       "n=100 dtype=bf16 a.offset=1 b.strides=3 y.offset=5 values=special:7",
                       "n=67 dtype=i32 values=huge:8", "n=33 dtype=i64 y.alias=b values=huge:9"},
      .verify_cases = {"n=65536 dtype=f16 a.values=codes:0 values=outliers:1",
                       "n=65536 dtype=bf16 a.values=codes:0 b.values=codes:77"},
      .bench_cases = {"n=67108864 dtype=bf16"},
      .model_cases = {{"Llama 3 8B residual, 4096 tokens", "n=16777216 dtype=bf16 y.alias=a"},
                      {"DeepSeek-V3 residual, 2048 tokens", "n=14680064 dtype=bf16"},
                      {"GPT-2 residual, 1024 tokens", "n=786432"}},
  };
}

}  // namespace karat
