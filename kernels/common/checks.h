// Argument checks whose errors name the op, the rule and the value.
#pragma once

#include <string>
#include <vector>

#include "karat/tensor_view.h"

namespace karat::kernels {

using DTypes = std::vector<DType>;

inline const DTypes kFloats = {DType::f32, DType::f16, DType::bf16};
inline const DTypes kFp8s = {DType::e4m3, DType::e5m2};
inline const DTypes kFloatsAndFp8s = {DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2};

/// In an expected shape: any extent.
inline constexpr int64_t kAny = -1;

inline std::vector<int64_t> shape_of(const TensorView& view) {
  return {view.shape.begin(), view.shape.begin() + (view.present() ? view.rank : 0)};
}

class Checks {
 public:
  explicit Checks(const char* op) : op_(op) {}

  void tensor(const char* name, const TensorView& view, const DTypes& dtypes,
              const std::vector<int64_t>& shape) const;
  /// The dtype and shape of `other`.
  void like(const char* name, const TensorView& view, const TensorView& other) const {
    tensor(name, view, {other.dtype}, shape_of(other));
  }
  /// Fails with "op: RULE, got VALUE".
  void that(bool holds, const char* rule, double value) const;

 private:
  const char* op_;
};

}  // namespace karat::kernels
