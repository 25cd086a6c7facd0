// A run of bytes at any address, which one warp moves between global memory and its registers.
//
// Memory sees aligned chunks of 16 bytes, and the up to 15 bytes at each end a lane to each, so nothing outside
// the run is touched. Registers see the run cut into packs from its first byte on, dealt to the lanes in turn.
// Shared memory lies between the two.
#pragma once

#include "common/pack.cuh"

namespace karat::kernels {

/// The pack at any address in shared memory. Reads up to 8 bytes beyond it.
template <class Bits>
__device__ __forceinline__ Bits read_shifted(const char* aligned, unsigned offset) {
  constexpr int kWords = sizeof(Bits) / 4;
  uint32_t words[kWords + 1];
  if constexpr (kWords == 4) {  // single words that are 16 bytes apart would meet four to a bank
    const auto* pairs = reinterpret_cast<const Pack<1>*>(aligned + (offset & ~7U));
    const Pack<1> read[] = {pairs[0], pairs[1], pairs[2]};
#pragma unroll
    for (int w = 0; w <= kWords; ++w)
      words[w] = (offset & 4) != 0 ? read[(w + 1) / 2].words[(w + 1) % 2] : read[w / 2].words[w % 2];
  } else {
#pragma unroll
    for (int w = 0; w <= kWords; ++w) words[w] = reinterpret_cast<const uint32_t*>(aligned + (offset & ~3U))[w];
  }
  Bits bits;
#pragma unroll
  for (int w = 0; w < kWords; ++w) bits.words[w] = __funnelshift_r(words[w], words[w + 1], 8 * offset);
  return bits;
}

/// The whole warp has to make each call. `scratch` is the warp's own kScratchBytes of shared memory.
class ByteRun {
  using Chunk = Pack<2>;
  static constexpr int kChunk = sizeof(Chunk);

 public:
  static constexpr int kLongest = 2048;
  static constexpr int kScratchBytes = kLongest + 2 * kChunk;

  /// The loads of kCount packs to a lane, in flight.
  template <class Bits, int kCount>
  struct Loads {
    static_assert(kCount * sizeof(Bits) * kWarpSize <= kLongest);

    Chunk chunks[kCount * sizeof(Bits) / kChunk] = {};
    uint32_t end = 0;
  };

  __device__ ByteRun(char* start, int bytes)
      : start_(start),
        bytes_(bytes),
        head_(static_cast<int>(-reinterpret_cast<uintptr_t>(start) % kChunk)),
        chunks_(std::max(bytes - head_, 0) / kChunk) {}

  template <class Bits, int kCount>
  __device__ __forceinline__ void start_load(Loads<Bits, kCount>& loads) const {
    int chunk = lane();
#pragma unroll
    for (Chunk& each : loads.chunks) {
      if (chunk < chunks_) each = reinterpret_cast<const Chunk*>(start_ + head_)[chunk];
      chunk += kWarpSize;
    }
    if (has_end()) loads.end = reinterpret_cast<const uint8_t*>(start_)[end()];
  }

  /// What lies beyond the run reads as zero bits.
  template <class Bits, int kCount>
  __device__ __forceinline__ void finish_load(const Loads<Bits, kCount>& loads, Bits (&packs)[kCount],
                                              char* scratch) const {
    if constexpr (std::is_same_v<Bits, Chunk>) {
      if (head_ == 0 && bytes_ % kChunk == 0) {
#pragma unroll
        for (int k = 0; k < kCount; ++k) packs[k] = loads.chunks[k];
        return;
      }
    }
    const int first = kChunk - head_;
    __syncwarp();  // the scratch may still be being read
    int chunk = lane();
#pragma unroll
    for (const Chunk& each : loads.chunks) {
      if (chunk != chunks_) reinterpret_cast<Chunk*>(scratch)[1 + chunk] = each;
      chunk += kWarpSize;
    }
    scratch[first + end()] = static_cast<char>(loads.end);
    __syncwarp();
#pragma unroll
    for (int k = 0; k < kCount; ++k)
      packs[k] = read_shifted<Bits>(scratch + (k * kWarpSize + lane()) * sizeof(Bits), first);
  }

  template <class Bits, int kCount>
  __device__ __forceinline__ void store(const Bits (&packs)[kCount], char* scratch) const {
    static_assert(sizeof packs * kWarpSize <= kLongest);
    __syncwarp();  // the scratch may still be being read
#pragma unroll
    for (int k = 0; k < kCount; ++k) reinterpret_cast<Bits*>(scratch)[k * kWarpSize + lane()] = packs[k];
    __syncwarp();
    store<sizeof packs * kWarpSize>(scratch);
  }

  /// From aligned shared memory, of which kMostBytes and a further chunk may be read.
  template <int kMostBytes>
  __device__ __forceinline__ void store(const char* source) const {
#pragma unroll
    for (int first = 0; first < kMostBytes / kChunk; first += kWarpSize) {
      const int chunk = first + lane();
      const auto bits = read_shifted<Chunk>(source + ptrdiff_t{chunk} * kChunk, head_);
      if (chunk < chunks_) reinterpret_cast<Chunk*>(start_ + head_)[chunk] = bits;
    }
    if (has_end()) start_[end()] = source[end()];
  }

 private:
  __device__ static int lane() { return static_cast<int>((threadIdx.y * blockDim.x + threadIdx.x) % kWarpSize); }

  /// This lane's byte, of the 16 before the first chunk and the 16 after the last.
  [[nodiscard]] __device__ int end() const {
    return head_ - kChunk + lane() + (lane() < kChunk ? 0 : chunks_ * kChunk);
  }
  [[nodiscard]] __device__ bool has_end() const {
    return static_cast<unsigned>(end()) < static_cast<unsigned>(bytes_);
  }

  char* start_;
  int bytes_;
  int head_;  ///< the bytes up to the first aligned address
  int chunks_;
};

}  // namespace karat::kernels
