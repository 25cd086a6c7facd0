// Radix selection by one block or several: how far down a row's values go before their weights add up to a
// target. Each pass reads the row and settles eight more bits of that value. Weights are integers, so their
// sums do not depend on order.
#pragma once

#include "common/scan.cuh"
#include "common/strided.cuh"

namespace karat::kernels {

inline constexpr int kDigits = 256;

struct Threshold {
  uint32_t key = 0;
  uint64_t above = 0, tied = 0;  ///< the weights of the larger keys, and of this one
};

struct SelectionMemory {
  uint32_t low[kDigits], high[kDigits];  ///< each digit's weight; only 32-bit atomics are fast here
  uint64_t joined[kDigits];              ///< the same over all blocks
  uint64_t scan[kWarpSize], published;
  Threshold found;
};

inline Grid block_per_row(int64_t rows, int64_t length, const Launch& launch) {
  return {blocks_for(rows, launch), team_block(std::max<int64_t>(length / 16, kWarpSize)).x,
          sizeof(SelectionMemory)};
}

/// The blocks that share a row, which lie along x. `read` gives a block's twin of a number in shared memory.
struct OneBlock {
  static constexpr bool kAreSeveral = false;
  static constexpr int kMostThreads = kLargestTeam;

  __device__ static unsigned rank() { return 0; }
  __device__ static unsigned count() { return 1; }
  __device__ static void synchronize() { __syncthreads(); }
  template <class T>
  __device__ static T read(const T& own, unsigned /*rank*/) {
    return own;
  }
};

/// Lane i gets the value of block i, or 0. All threads have to call it, each with its block's value.
template <class Blocks>
__device__ uint64_t exchange(uint64_t value, SelectionMemory& shared) {
  if (threadIdx.x == 0) shared.published = value;
  Blocks::synchronize();
  const unsigned lane = threadIdx.x % kWarpSize;
  const uint64_t other = lane < Blocks::count() ? Blocks::read(shared.published, lane) : 0;
  Blocks::synchronize();  // a block may now go on, or end
  return other;
}

template <class Blocks>
struct SharedRow {
  Line line;
  DType dtype;

  /// The low bits of a key that say nothing in this dtype, in whole digits.
  [[nodiscard]] __device__ int idle_bits() const {
    return dtype == DType::f32 ? 0 : dtype == DType::f16 ? 8 : 16;
  }
  [[nodiscard]] __device__ uint32_t key_of(float x) const { return ordered_key(x) & ~0U << idle_bits(); }

  /// Where this thread's first pack starts, and the distance to its next.
  [[nodiscard]] __device__ int64_t first() const {
    return (dtype == DType::f32 ? first_pack_start<4>(line) : first_pack_start<2>(line)) +
           (int64_t{Blocks::rank()} * blockDim.x + threadIdx.x) * kPackSize;
  }
  [[nodiscard]] __device__ static int64_t pitch() {
    return int64_t{Blocks::count()} * blockDim.x * kPackSize;
  }

  template <class Visit>
  __device__ __forceinline__ static void visit_pack(const Floats& values, int64_t col, unsigned inside,
                                                    const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      if ((inside >> i & 1) != 0) visit(values[i], col + i);
    }
  }

  /// Calls `visit(value, index)` for this thread's share of the row.
  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
    for (int64_t col = first(); col < line.length; col += pitch())
      visit_pack(load_floats(line, col, dtype), col, bits_within(col, 0, line.length), visit);
  }
};

using Row = SharedRow<OneBlock>;

/// For a row with a thread for each element, which compares it with every other.
template <class Weight>
__device__ Threshold find_by_comparing(const Row& row, uint64_t target, const Weight& weight_of,
                                       SelectionMemory& shared) {
  const auto element = [&](int64_t j) { return load_float(row.line.start, j * row.line.step, row.dtype); };
  if (threadIdx.x < row.line.length) {
    Threshold own = {row.key_of(element(threadIdx.x))};
    bool is_first = true;  // of those with its key
#pragma unroll 1
    for (unsigned j = 0; j < row.line.length; ++j) {
      const uint32_t key = row.key_of(element(j));
      if (key >= own.key) (key > own.key ? own.above : own.tied) += weight_of(element(j));
      is_first = is_first && (key != own.key || j >= threadIdx.x);
    }
    if (is_first && own.above < target && own.above + own.tied >= target) shared.found = own;
  }
  __syncthreads();
  const Threshold found = shared.found;
  __syncthreads();  // the next search overwrites it
  return found;
}

/// The largest key that reaches `target` together with the larger ones. `target` is from 1 to the row's
/// weight.
template <class Blocks, class Weight>
__device__ Threshold find_threshold(const SharedRow<Blocks>& row, uint64_t target, const Weight& weight_of,
                                    SelectionMemory& shared) {
  if constexpr (!Blocks::kAreSeveral) {
    if (row.line.length <= kWarpSize) return find_by_comparing(row, target, weight_of, shared);
  }
  Threshold found;
#pragma unroll 1
  for (int shift = 24; shift >= row.idle_bits(); shift -= 8) {
    for (unsigned digit = threadIdx.x; digit < kDigits; digit += blockDim.x)
      shared.low[digit] = shared.high[digit] = 0;
    __syncthreads();
    const uint32_t settled = 0xFFFFFF00 << shift;
    row.for_each([&](float x, int64_t) {
      const uint32_t key = ordered_key(x), digit = key >> shift & 0xFF;
      if ((key & settled) != found.key) return;
      const auto weight = weight_of(x);
      if (weight == 0) return;
      const uint32_t before = atomicAdd(&shared.low[digit], static_cast<uint32_t>(weight));
      if constexpr (sizeof weight > 4) {
        const auto high = static_cast<uint32_t>((weight + before) >> 32);
        if (high != 0) atomicAdd(&shared.high[digit], high);
      }
    });
    Blocks::synchronize();
    const auto weight_in = [&](unsigned block, unsigned digit) {
      return uint64_t{Blocks::read(shared.high[digit], block)} << 32 | Blocks::read(shared.low[digit], block);
    };
    if constexpr (Blocks::kAreSeveral) {
      for (unsigned digit = threadIdx.x; digit < kDigits; digit += blockDim.x) {
        uint64_t weight = 0;
#pragma unroll 4
        for (unsigned block = 0; block < Blocks::count(); ++block) weight += weight_in(block, digit);
        shared.joined[digit] = weight;
      }
      Blocks::synchronize();
    }
    if (threadIdx.x < kWarpSize) {
      constexpr unsigned kPerLane = kDigits / kWarpSize;
      const unsigned top = kDigits - 1 - threadIdx.x * kPerLane;
      const auto weight_at = [&](unsigned digit) {
        return Blocks::kAreSeveral ? shared.joined[digit] : weight_in(0, digit);
      };
      uint64_t own = 0;
      for (unsigned i = 0; i < kPerLane; ++i) own += weight_at(top - i);
      uint64_t above = found.above + warp_scan(own) - own;
      for (unsigned i = 0; i < kPerLane; above += weight_at(top - i++)) {
        if (above >= target || above + weight_at(top - i) < target) continue;
        shared.found = {found.key | (top - i) << shift, above, weight_at(top - i)};
      }
    }
    __syncthreads();
    found = shared.found;
  }
  __syncthreads();  // a short row's search overwrites it at once
  return found;
}

template <class Blocks>
__device__ KARAT_NOINLINE Threshold find_kth_largest(SharedRow<Blocks> row, int64_t k,
                                                     SelectionMemory& shared) {
  return find_threshold(row, k, [](float) { return 1U; }, shared);
}

}  // namespace karat::kernels
