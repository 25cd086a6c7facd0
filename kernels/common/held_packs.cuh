// Rows of whole, aligned packs, of which each thread holds four in registers.
//
// A team takes a row or a segment of one, and a block leaves once its teams have done theirs. Dtypes are
// chosen at run time, so one instance of a kernel serves them all.
#pragma once

#include "common/convert.cuh"
#include "common/divisor.cuh"
#include "common/team.cuh"

namespace karat::kernels {

inline constexpr int kHeldPacks = 4;

/// Whether an absent or rank-2 tensor, or a vector, can be held.
inline bool has_whole_packs(const TensorView& view) {
  const int last = view.rank - 1;
  return !view.present() || (view.shape[last] % kPackSize == 0 && view.strides[last] == 1 &&
                             (last == 0 || view.strides[0] % kPackSize == 0) &&
                             reinterpret_cast<uintptr_t>(view.data) % 16 == 0);
}

/// A thread's packs, which lie a team's width apart.
class HeldPacks {
 public:
  static constexpr int kCount = kHeldPacks;

  /// The packs of an f32, f16 or bf16 matrix, with zeros where there are none. 16-bit ones are in flight from
  /// when it is made until they are used. That of an absent matrix must not be used.
  class Operand {
   public:
    /// With a `spread` of 2, the packs `shift` elements after twice their own column.
    __device__ __forceinline__ Operand(const HeldPacks& packs, const Matrix& matrix, int64_t row,
                                       int spread = 1, int shift = 0)
        : first_(matrix.row(row).start +
                 (packs.col_ * spread + shift) * (matrix.dtype == DType::f32 ? 4 : 2)),
          left_(packs.left_),
          spread_(spread),
          dtype_(matrix.dtype) {
      if (dtype_ == DType::f32) return;  // as an absent matrix is too
#pragma unroll
      for (int k = 0; k < kCount; ++k) bits_[k] = pack<2>(k);
    }

    __device__ __forceinline__ Floats operator[](int k) const {
      return dtype_ == DType::f32 ? widen(pack<4>(k), DType::f32) : widen(bits_[k], dtype_);
    }

   private:
    template <int kBytes>
    [[nodiscard]] __device__ __forceinline__ Pack<kBytes> pack(int k) const {
      return offset(k) < left_ ? reinterpret_cast<const Pack<kBytes>*>(first_)[k * blockDim.x * spread_]
                               : Pack<kBytes>{};
    }

    const char* first_;
    int left_, spread_;
    DType dtype_;
    Pack<2> bits_[kCount] = {};  // without a value, they would keep their registers for the whole kernel
  };

  __device__ HeldPacks(int64_t row, int64_t col, int left) : row_(row), col_(col), left_(left) {}

  [[nodiscard]] __device__ int64_t row() const { return row_; }
  [[nodiscard]] __device__ int64_t col(int k) const { return col_ + offset(k); }
  /// Bit i says whether element i of pack k lies in the matrix.
  [[nodiscard]] __device__ unsigned inside(int k) const { return offset(k) < left_ ? 0xFF : 0; }

  template <int kBytes>
  __device__ __forceinline__ void store(const Matrix& matrix, int k, const Pack<kBytes>& pack) const {
    if (inside(k) != 0)
      reinterpret_cast<Pack<kBytes>*>(matrix.row(row_).start + col_ * kBytes)[k * blockDim.x] = pack;
  }

 private:
  __device__ static int offset(int k) { return static_cast<int>(k * blockDim.x * kPackSize); }

  int64_t row_, col_;
  int left_;  ///< of the row, from `col_` on; 0 past the last row
};

/// A kernel argument.
class HeldTiling {
 public:
  /// Teams that cover a row, as far as `fewest_threads` and `most_threads` let them.
  HeldTiling(int64_t rows, int64_t cols, int64_t fewest_threads = 1, int64_t most_threads = kLargestTeam)
      : rows_(rows),
        cols_(cols),
        block_(team_block(std::clamp(ceil_div(cols, kHeldPacks * kPackSize), fewest_threads, most_threads))),
        segments_(std::max<int64_t>(ceil_div(cols, segment_width(block_.x)), 1)),
        teams_(cols > 0 ? rows * segments_.value() : 0) {}

  /// The shared memory is for team_reduce.
  [[nodiscard]] Grid grid(const Launch& launch) const {
    return {blocks_for(ceil_div(teams_, block_.y), launch), block_, kTeamScratchBytes};
  }

  /// All threads of a block make the same number of calls.
  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
    const int64_t width = segment_width(blockDim.x);
#pragma unroll 1
    for (int64_t first = int64_t{blockIdx.x} * blockDim.y; first < teams_;
         first += int64_t{gridDim.x} * blockDim.y) {
      const auto [row, segment] = segments_.into(first + threadIdx.y);
      const int64_t col = segment * width + int64_t{threadIdx.x} * kPackSize;
      body(HeldPacks(row, col, row < rows_ ? static_cast<int>(std::min(cols_ - col, width)) : 0));
    }
  }

 private:
  __host__ __device__ static int64_t segment_width(unsigned threads) {
    return int64_t{threads} * kHeldPacks * kPackSize;
  }

  int64_t rows_, cols_;
  dim3 block_;
  Divisor segments_;
  int64_t teams_;
};

}  // namespace karat::kernels
