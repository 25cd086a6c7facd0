// Small pieces that many op declarations share.
#pragma once

#include "reference/core/inputs.h"
#include "reference/core/op.h"
#include "reference/model/tolerances.h"

namespace karat {

/// What a family's header declares for Op::reference and for TensorSpec::make.
using ReferenceFunction = void(const Case&, const Tensors& inputs, const Model&, Expected&);
using MakeFunction = void(Tensor&, const InputContext&);

inline const std::vector<DType> kFloatDTypes = {DType::f32, DType::f16, DType::bf16};
inline const std::vector<DType> kFp8DTypes = {DType::e4m3, DType::e5m2};

/// The shape of a scale or an amax.
inline const DimExprs kOneElement = {1};

/// One correctly rounded f32 operation: the product or sum of two f32 values, computed in f64 and then
/// rounded.
inline double rn_f32(double x) { return static_cast<float>(x); }

/// For a bit-exact op on a kernel that may flush: where an operand or the result is an f32 subnormal, the
/// element has no single right answer. `touches_subnormal(i)` says where.
template <class Predicate>
void excuse_flushed(Expectation& expected, const Model& model, const Predicate& touches_subnormal) {
  if (!model.flushes()) return;
  if (expected.state.empty()) expected.add_states();
  parallel_for(expected.size(), [&](int64_t i) {
    if (touches_subnormal(i)) expected.state[i] = State::unspecified;
  });
}

/// The benchmark shapes of the ops that memory traffic limits, each followed by every one of `variants`; then
/// an odd width and an unaligned `input` in the first variant.
inline Names row_bench_cases(const Names& variants, const std::string& input = "x") {
  Names lines;
  for (const std::string& variant : variants) {
    for (const char* shape : {"rows=16384 cols=4096 ", "rows=2048 cols=32768 ", "rows=262144 cols=256 "}) {
      lines.push_back(shape + variant);
    }
  }
  lines.push_back("rows=16383 cols=4095 " + variants.front());
  lines.push_back("rows=16384 cols=4096 " + variants.front() + " " + input + ".offset=1");
  return lines;
}

}  // namespace karat
