// Contiguous rows of any width and alignment, of which each thread holds four packs in registers.
#pragma once

#include "common/byte_run.cuh"
#include "common/held_packs.cuh"

namespace karat::kernels {

/// A thread's packs, with the members of HeldPacks and mixed dtypes. Each warp of a team, or a smaller team,
/// holds a run of the row, which it moves as a ByteRun. So the whole warp has to load and store.
template <int kSmallestTeam = RunLanes::kFewest>
class RealignedPacks {
 public:
  static constexpr int kCount = kHeldPacks;
  static constexpr bool kAreWhole = false;
  static constexpr int kFewestThreads = kSmallestTeam;
  static constexpr size_t kWarpScratchBytes =
      size_t{kWarpSize} / kSmallestTeam * ByteRun::scratch_bytes(kSmallestTeam);

  static const char* declines(const TensorView& view) {
    if (!view.present()) return nullptr;
    if (view.shape[view.rank - 1] < int64_t{kSmallestTeam} * kCount)
      return "short rows would leave lanes idle";
    return view.strides[view.rank - 1] == 1 ? HeldTiling::declines(view) : "the rows are not contiguous";
  }

  __device__ static DType dtype_of(const Matrix& matrix) { return matrix.dtype; }

  class Operand {
   public:
    __device__ __forceinline__ Operand(const RealignedPacks& packs, const Matrix& matrix, unsigned row)
        : packs_(packs), matrix_(matrix), row_(row) {
      if (matrix.dtype != DType::f32) run().start_load(loads_);
    }

    [[nodiscard]] __device__ __forceinline__ Operand arrived() const {
      Operand result = *this;
      const bool is_in_order = kSmallestTeam == kWarpSize && run().is_whole_chunks();
      if (matrix_.dtype != DType::f32 && !is_in_order)
        run().finish_load(loads_, result.loads_.chunks, scratch());
      return result;
    }

    __device__ __forceinline__ Floats operator[](int k) const {
      if (matrix_.dtype != DType::f32) return widen(loads_.chunks[k], matrix_.dtype);
      const float* source = reinterpret_cast<const float*>(matrix_.row(row_).start) + packs_.col(k);
      Floats values;
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) values[i] = offset(k) + i < packs_.length_ ? source[i] : 0;
      return values;
    }

   private:
    [[nodiscard]] __device__ ByteRun run() const { return packs_.template run<Pack<2>>(matrix_, row_); }

    const RealignedPacks& packs_;
    const Matrix& matrix_;
    unsigned row_;
    ByteRun::Loads<Pack<2>, kCount> loads_;
  };

  __device__ RealignedPacks(unsigned row, int start, int length)
      : row_(row),
        start_(start + warp_start()),
        length_(std::clamp(length - warp_start(), 0, +kWarpElements)) {}

  [[nodiscard]] __device__ unsigned row() const { return row_; }
  [[nodiscard]] __device__ unsigned col(int k) const { return start_ + offset(k); }
  [[nodiscard]] __device__ unsigned inside(int k) const {
    return (1U << std::clamp(length_ - offset(k), 0, +kPackSize)) - 1;
  }

  template <class Bits>
  __device__ __forceinline__ void load(const Matrix& matrix, Bits (&packs)[kCount]) const {
    ByteRun::Loads<Bits, kCount> loads;
    const ByteRun source = run<Bits>(matrix, row_);
    source.start_load(loads);
    source.finish_load(loads, packs, scratch());
  }

  template <class PackAt>
  __device__ __forceinline__ void store(const Matrix& matrix, const PackAt& pack_at) const {
    using Bits = decltype(pack_at(0));
    constexpr int kAtOnce = std::min<int>(+kCount, ByteRun::kMostLaneBytes / sizeof(Bits));
#pragma unroll
    for (int first = 0; first < kCount; first += kAtOnce) {
      Bits packs[kAtOnce];
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) packs[k] = pack_at(first + k);
      run<Bits>(matrix, row_, first, kAtOnce).store(packs, scratch());
    }
  }

 private:
  static constexpr int kWarpElements = kWarpSize * kCount * kPackSize;

  __device__ static RunLanes lanes() {
    const int count =
        kSmallestTeam == kWarpSize ? kWarpSize : std::min(static_cast<int>(blockDim.x), +kWarpSize);
    return {count, static_cast<int>(threadIdx.x % kWarpSize)};
  }
  __device__ static int warp_start() { return static_cast<int>(threadIdx.x / kWarpSize) * kWarpElements; }
  __device__ static int offset(int k) { return (k * lanes().count + lanes().own) * kPackSize; }
  __device__ static char* scratch() {
    const unsigned run = threadIdx.y * ceil_div<unsigned>(blockDim.x, kWarpSize) + threadIdx.x / kWarpSize;
    return shared_memory<char>() + (kReductionBytes + run * ByteRun::scratch_bytes(lanes().count));
  }

  /// What `count` packs of each lane cover, from pack `first` on.
  template <class Bits>
  [[nodiscard]] __device__ __forceinline__ ByteRun run(const Matrix& matrix, unsigned row, int first = 0,
                                                       int count = kCount) const {
    const int step = lanes().count * kPackSize;
    const unsigned length = count == kCount ? length_ : std::clamp(length_ - first * step, 0, count * step);
    return {matrix.row(row).start + uint64_t{(start_ + first * step) / kPackSize} * sizeof(Bits),
            static_cast<int>(ceil_div<unsigned>(length * sizeof(Bits), kPackSize)), lanes()};
  }

  unsigned row_, start_;
  int length_;  ///< of the run; 0 past the last row
};

}  // namespace karat::kernels
