// Rows of whole, aligned packs, of which each thread holds four in registers.
//
// A team takes a row or a segment of one. blockIdx.x is the segment, and blocks walk down the rows.
#pragma once

#include "common/convert.cuh"
#include "common/team.cuh"

namespace karat::kernels {

inline constexpr int kHeldPacks = 4;
/// In place of a dtype that every matrix has: each has its own, f32, f16 or bf16.
inline constexpr DType kMixedDTypes = DType::f64;

/// Whether an absent or rank-2 tensor, or a vector, can be held.
inline bool has_whole_packs(const TensorView& view) {
  const int last = view.rank - 1;
  return !view.present() || (view.shape[last] % kPackSize == 0 && view.strides[last] == 1 &&
                             (last == 0 || view.strides[0] % kPackSize == 0) &&
                             reinterpret_cast<uintptr_t>(view.data) % 16 == 0);
}

/// A thread's packs, which lie a team's width apart.
template <DType kDType = kMixedDTypes>
class HeldPacks {
 public:
  static constexpr int kCount = kHeldPacks;

  __device__ static DType dtype_of(const Matrix& matrix) {
    return kDType == kMixedDTypes ? matrix.dtype : kDType;
  }

  /// The packs of a matrix, with zeros where there are none. 16-bit ones are in flight from when it is made
  /// until they are used. With mixed dtypes the matrix may be absent, if they are never used.
  class Operand {
   public:
    /// With a `spread` of 2, the packs `shift` elements after twice their own column.
    __device__ __forceinline__ Operand(const HeldPacks& packs, const Matrix& matrix, int64_t row,
                                       int spread = 1, int shift = 0)
        : dtype_(dtype_of(matrix)),
          first_(matrix.row(row).start + (packs.col_ * spread + shift) * (dtype_ == DType::f32 ? 4 : 2)),
          left_(packs.left_),
          spread_(spread) {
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
      const unsigned index = k * blockDim.x * spread_;
      return offset(k) < left_ ? reinterpret_cast<const Pack<kBytes>*>(first_)[index] : Pack<kBytes>{};
    }

    DType dtype_;
    const char* first_;
    int left_, spread_;
    Pack<2> bits_[kCount] = {};  // without a value, they would keep their registers for the whole kernel
  };

  __device__ HeldPacks(int64_t row, int64_t col, int left) : row_(row), col_(col), left_(left) {}

  [[nodiscard]] __device__ int64_t row() const { return row_; }
  [[nodiscard]] __device__ int64_t col(int k) const { return col_ + offset(k); }
  /// Bit i says whether element i of pack k lies in the matrix.
  [[nodiscard]] __device__ unsigned inside(int k) const { return offset(k) < left_ ? 0xFF : 0; }

  /// Starts moving the packs to L2, for a later Operand.
  __device__ __forceinline__ void prefetch(const Matrix& matrix) const {
    [[maybe_unused]] const int bytes = dtype_of(matrix) == DType::f32 ? 4 : 2;
#ifdef __CUDA_ARCH__
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (inside(k) != 0)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(matrix.row(row_).start + col(k) * bytes));
    }
#endif
  }

  template <int kBytes>
  __device__ __forceinline__ void store(const Matrix& matrix, int k, const Pack<kBytes>& pack) const {
    auto* first = reinterpret_cast<Pack<kBytes>*>(matrix.row(row_).start + col_ * kBytes);
    const unsigned index = k * blockDim.x;
    if (inside(k) != 0) first[index] = pack;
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
        block_(team_block(
            std::clamp(ceil_div(cols, int64_t{kHeldPacks} * kPackSize), fewest_threads, most_threads))),
        batches_(ceil_div(rows, block_.y)) {}

  [[nodiscard]] Grid grid(const Launch& launch, size_t shared_bytes) const {
    constexpr unsigned kMostBlocksDown = 65535;
    const int64_t segments = rows_ > 0 ? ceil_div(cols_, int64_t{block_.x} * kHeldPacks * kPackSize) : 0;
    return {{static_cast<unsigned>(segments), blocks_for(std::min(batches_, kMostBlocksDown), launch)},
            block_,
            shared_bytes};
  }

  /// All threads of a block make the same number of calls. Without kHasSegments a team has to cover a row.
  template <DType kDType, bool kHasSegments, class Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
    const unsigned width = blockDim.x * kHeldPacks * kPackSize;
    const int64_t start = kHasSegments ? int64_t{blockIdx.x} * width : 0;
    const unsigned own = threadIdx.x * kPackSize;
    const int left = static_cast<int>(std::min<int64_t>(cols_ - start, width)) - static_cast<int>(own);
#pragma unroll 1
    for (unsigned batch = blockIdx.y; batch < batches_; batch += gridDim.y) {
      if (batch >= gridDim.y) __syncthreads();  // the last call may still be reading shared memory
      const int64_t row = int64_t{batch} * blockDim.y + threadIdx.y;
      body(HeldPacks<kDType>(row, start + own, row < rows_ ? left : 0));
    }
  }

 private:
  int64_t rows_, cols_;
  dim3 block_;
  unsigned batches_;  ///< of a block's rows; no memory holds 2^32 of them
};

}  // namespace karat::kernels
