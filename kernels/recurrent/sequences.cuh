// The packed sequences of a call, as a kernel reads them.
#pragma once

#include "common/strided.cuh"
#include "karat/recurrent.h"

namespace karat::kernels {

struct Sequence {
  int start, end;
  int slot;  ///< negative for padding
  bool has_state;
};

class SequenceTable {
 public:
  explicit SequenceTable(const Sequences& given)
      : starts_(given.cu_seqlens), slots_(given.slots), has_state_(given.has_state) {}

  [[nodiscard]] __host__ __device__ int64_t count() const { return slots_.length; }

  [[nodiscard]] __device__ Sequence at(int64_t b) const {
    return {starts_.at<int>(b), starts_.at<int>(b + 1), slots_.at<int>(b),
            has_state_.data == nullptr || has_state_.at<uint8_t>(b) != 0};
  }

  /// The tokens after the last sequence are padding.
  [[nodiscard]] __device__ Sequence holding(int64_t token) const {
    int64_t low = 0, high = count() + 1;
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (starts_.at<int>(middle) <= token ? low : high) = middle;
    }
    return low < count() ? at(low) : Sequence{0, INT32_MAX, -1, false};
  }

 private:
  Strided<1> starts_, slots_, has_state_;
};

}  // namespace karat::kernels
