// Rows of whole, aligned packs, of which each thread holds four in registers.
//
// A team takes a row or a segment of one.
#pragma once

#include "common/convert.cuh"
#include "common/team.cuh"

namespace karat::kernels {

inline constexpr int kHeldPacks = 4;
/// In place of a dtype that every matrix has: each has its own, f32, f16 or bf16.
inline constexpr DType kMixedDTypes = DType::f64;

/// The shared memory that is left to a kernel's reductions.
inline constexpr unsigned kReductionBytes = 512;

/// A kernel argument.
class HeldTiling {
 public:
  static const char* declines(const TensorView& view) {
    return std::max(view.shape[0], view.shape[view.rank - 1]) < 1 << 30 ? nullptr : "a side is 2^30 or more";
  }

  /// Teams that cover a row, as far as `fewest_threads` and `most_threads` let them.
  HeldTiling(const TensorView& view, int64_t fewest_threads, int64_t most_threads = kLargestTeam)
      : rows_(static_cast<unsigned>(view.shape[0])),
        cols_(static_cast<int>(view.shape[1])),
        block_(
            team_block(std::clamp<int64_t>(ceil_div(cols_, kThreadElements), fewest_threads, most_threads))),
        batches_(ceil_div(rows_, block_.y)) {}

  /// Teams of up to a warp, for work that needs no whole row. A narrower one has to save a tenth of the
  /// threads.
  static HeldTiling in_segments(const TensorView& view, int64_t fewest_threads) {
    const auto threads_with = [&](int64_t team) {
      return ceil_div(view.shape[1], team * kThreadElements) * team;
    };
    int64_t best = kWarpSize;
    for (int64_t team = best / 2; team >= std::max<int64_t>(fewest_threads, 8); team /= 2) {
      if (10 * threads_with(team) < 9 * threads_with(best)) best = team;
    }
    return {view, fewest_threads, best};
  }

  /// The share of the threads' packs that lies in the rows.
  [[nodiscard]] double fill() const {
    const int64_t width = int64_t{block_.x} * kThreadElements;
    return cols_ > 0 ? cols_ / static_cast<double>(ceil_div<int64_t>(cols_, width) * width) : 1;
  }

  /// Of a block's rows.
  [[nodiscard]] __host__ __device__ unsigned batches() const { return batches_; }

  /// blockIdx.x is the segment, and blocks walk down the rows.
  template <class Packs>
  [[nodiscard]] Grid grid(const Launch& launch) const {
    constexpr unsigned kMostBlocksDown = 65535;
    const unsigned segments = rows_ > 0 ? ceil_div<unsigned>(cols_, block_.x * kThreadElements) : 0;
    return {{segments, blocks_for(std::min(batches_, kMostBlocksDown), launch)},
            block_,
            kReductionBytes + size_t{block_.x} * block_.y / kWarpSize * Packs::kWarpScratchBytes};
  }

  template <class Packs>
  [[nodiscard]] __device__ __forceinline__ Packs packs(unsigned batch, unsigned segment) const {
    const auto width = static_cast<int>(blockDim.x * kThreadElements);
    const int start = static_cast<int>(segment) * width;
    const unsigned row = batch * blockDim.y + threadIdx.y;
    return {row, start, row < rows_ ? std::min(cols_ - start, width) : 0};
  }

  /// In that grid. All threads of a block make the same number of calls.
  template <class Packs, class Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
#pragma unroll 1
    for (unsigned batch = blockIdx.y; batch < batches_; batch += gridDim.y) {
      if (batch >= gridDim.y) __syncthreads();  // the last call may still be reading shared memory
      body(packs<Packs>(batch, blockIdx.x));
    }
  }

 private:
  static constexpr int kThreadElements = kHeldPacks * kPackSize;

  unsigned rows_;
  int cols_;
  dim3 block_;
  unsigned batches_;
};

/// A thread's packs, which lie a team's width apart.
template <DType kDType = kMixedDTypes>
class HeldPacks {
 public:
  static constexpr int kCount = kHeldPacks;
  static constexpr bool kAreWhole = true;
  static constexpr int kFewestThreads = 1;
  static constexpr size_t kWarpScratchBytes = 0;

  /// For an absent or rank-2 tensor, or a vector.
  static const char* declines(const TensorView& view) {
    if (!view.present()) return nullptr;
    const int last = view.rank - 1;
    const bool has_whole_packs = view.shape[last] % kPackSize == 0 && view.strides[last] == 1 &&
                                 (last == 0 || view.strides[0] % kPackSize == 0) &&
                                 reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
    return has_whole_packs ? HeldTiling::declines(view) : "the rows are not whole, aligned packs of 8";
  }

  __device__ static DType dtype_of(const Matrix& matrix) {
    return kDType == kMixedDTypes ? matrix.dtype : kDType;
  }

  /// The packs of a matrix, with zeros where there are none. 16-bit ones are in flight from when it is made
  /// until they are used. With mixed dtypes the matrix may be absent, if they are never used.
  class Operand {
   public:
    /// With a `spread` of 2, the packs `shift` elements after twice their own column.
    __device__ __forceinline__ Operand(const HeldPacks& packs, const Matrix& matrix, unsigned row,
                                       int spread = 1, int shift = 0)
        : dtype_(dtype_of(matrix)),
          first_(matrix.row(row).start +
                 uint64_t{packs.col_ * spread + shift} * (dtype_ == DType::f32 ? 4 : 2)),
          left_(packs.left_),
          spread_(spread) {
      if (dtype_ == DType::f32) return;  // as an absent matrix is too
#pragma unroll
      for (int k = 0; k < kCount; ++k) bits_[k] = pack<2>(k);
    }

    /// What to read the packs from.
    [[nodiscard]] __device__ const Operand& arrived() const { return *this; }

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

  /// In a team that holds `length` elements of the row from column `start` on.
  __device__ HeldPacks(unsigned row, int start, int length)
      : row_(row),
        col_(start + threadIdx.x * kPackSize),
        left_(length - static_cast<int>(threadIdx.x * kPackSize)) {}

  [[nodiscard]] __device__ unsigned row() const { return row_; }
  [[nodiscard]] __device__ unsigned col(int k) const { return col_ + offset(k); }
  /// Bit i says whether element i of pack k lies in the matrix.
  [[nodiscard]] __device__ unsigned inside(int k) const { return offset(k) < left_ ? 0xFF : 0; }

  /// Bits holds a pack of the matrix. Those outside it read as zero.
  template <class Bits>
  __device__ __forceinline__ void load(const Matrix& matrix, Bits (&packs)[kCount]) const {
#pragma unroll
    for (int k = 0; k < kCount; ++k) packs[k] = inside(k) != 0 ? first_of<Bits>(matrix)[index(k)] : Bits{};
  }

  /// Stores `pack_at(k)` as pack k.
  template <class PackAt>
  __device__ __forceinline__ void store(const Matrix& matrix, const PackAt& pack_at) const {
    using Bits = decltype(pack_at(0));
    Bits* first = settled(first_of<Bits>(matrix));
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const Bits pack = pack_at(k);
      if (inside(k) != 0) first[index(k)] = pack;
    }
  }

 private:
  __device__ static unsigned index(int k) { return k * blockDim.x; }
  __device__ static int offset(int k) { return static_cast<int>(index(k) * kPackSize); }

  template <class Bits>
  [[nodiscard]] __device__ __forceinline__ Bits* first_of(const Matrix& matrix) const {
    return reinterpret_cast<Bits*>(matrix.row(row_).start) + col_ / kPackSize;
  }

  /// Keeps the compiler from working out the address anew for each pack.
  template <class Bits>
  __device__ __forceinline__ static Bits* settled(Bits* address) {
#ifdef __CUDA_ARCH__
    asm("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
#endif
    return address;
  }

  unsigned row_, col_;
  int left_;  ///< of the row, from `col_` on; at most 0 past the last row
};

/// In f32, f16 or bf16.
template <class Packs>
__device__ __forceinline__ void store_floats(const Packs& packs, const Matrix& matrix,
                                             const Floats (&values)[Packs::kCount]) {
  const DType dtype = Packs::dtype_of(matrix);
  if (dtype == DType::f32)
    return packs.store(matrix, [&](int k) { return narrow<4>(values[k], DType::f32); });
  packs.store(matrix, [&](int k) { return narrow<2>(values[k], dtype); });
}

}  // namespace karat::kernels
