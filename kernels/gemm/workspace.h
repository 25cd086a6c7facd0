// Hands out the parts of a call's workspace.
#pragma once

#include "karat/tensor_view.h"

namespace karat::kernels {

class Workspace {
 public:
  /// Without memory it hands out addresses that are not null, and must not be used.
  explicit Workspace(void* start) : start_(start != nullptr ? reinterpret_cast<uintptr_t>(start) : 256) {}

  template <class T>
  T* take(int64_t count) {
    const uintptr_t address = start_ + used_;
    used_ += (count * sizeof(T) + 255) / 256 * 256;
    return reinterpret_cast<T*>(address);
  }

  /// Its rows start at multiples of 16 bytes.
  TensorView take_matrix(DType dtype, int64_t rows, int64_t cols) {
    const int64_t pitch = (cols * size_of(dtype) + 15) / 16 * 16;
    TensorView view = TensorView::dense(take<char>(rows * pitch), dtype, {rows, cols});
    view.strides[0] = pitch / size_of(dtype);
    return view;
  }

  /// `launch` with the part of its workspace that is left.
  [[nodiscard]] Launch rest_of(Launch launch) const {
    if (launch.workspace == nullptr || launch.workspace_bytes < used_) return launch;
    launch.workspace = static_cast<char*>(launch.workspace) + used_;
    launch.workspace_bytes -= used_;
    return launch;
  }

  [[nodiscard]] size_t used() const { return used_; }

 private:
  uintptr_t start_;
  size_t used_ = 0;
};

}  // namespace karat::kernels
