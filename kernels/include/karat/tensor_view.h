// The types that every typed kernel call uses.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>

namespace karat::kernels {

/// tf32 data is f32 data.
enum class DType : uint8_t { f64, f32, f16, bf16, e4m3, e5m2, e2m1, e8m0, c64, c128, i8, u8, i32, i64 };

/// Bytes of one element; 1 for e2m1, whose bytes hold two.
constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::c128:
      return 16;
    case DType::f64:
    case DType::c64:
    case DType::i64:
      return 8;
    case DType::f32:
    case DType::i32:
      return 4;
    case DType::f16:
    case DType::bf16:
      return 2;
    default:
      return 1;
  }
}

/// A bad argument, or a failed CUDA call.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A tensor in device memory. A default-constructed view stands for an optional tensor that is absent.
struct TensorView {
  static constexpr int kMaxRank = 12;

  void* data = nullptr;
  DType dtype = DType::f32;
  int rank = -1;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};  ///< in elements

  /// Row-major without gaps.
  static TensorView dense(const void* data, DType dtype, std::initializer_list<int64_t> shape);

  [[nodiscard]] bool present() const { return rank >= 0; }
  [[nodiscard]] int64_t size() const;
  [[nodiscard]] bool is_dense() const;
};

/// Where and how a call runs.
struct Launch {
  void* stream = nullptr;     ///< a cudaStream_t
  void* workspace = nullptr;  ///< 256-byte aligned device memory
  size_t workspace_bytes = 0;
  int sm_cap = 0;      ///< size the grid for at most this many multiprocessors; 0 for all
  int expected_m = 0;  ///< a guess at the rows of each group of a grouped product, to pick tiles; 0 for none
};

}  // namespace karat::kernels
