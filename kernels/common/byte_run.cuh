// A run of bytes at any address, which lanes of a warp move between global memory and their registers.
//
// Memory sees aligned chunks of 16 bytes, and the up to 15 bytes at each end one by one, so nothing outside
// the run is touched. Registers see the run cut into packs from its first byte on, dealt to the lanes in
// turn. Shared memory lies between the two.
#pragma once

#include "common/pack.cuh"

namespace karat::kernels {

/// The pack at any offset in shared memory. Reads up to 8 bytes beyond it.
template <class Bits>
__device__ __forceinline__ Bits read_shifted(const char* aligned, unsigned offset) {
  constexpr int kWords = sizeof(Bits) / 4;
  uint32_t words[kWords + 1];
  if constexpr (kWords % 4 == 0) {  // single words that are 16 bytes apart would meet four to a bank
    Pack<1> pairs[kWords / 2 + 1];
#pragma unroll
    for (int i = 0; i <= kWords / 2; ++i)
      pairs[i] = reinterpret_cast<const Pack<1>*>(aligned + (offset & ~7U))[i];
#pragma unroll
    for (int w = 0; w <= kWords; ++w)
      words[w] = (offset & 4) != 0 ? pairs[(w + 1) / 2].words[(w + 1) % 2] : pairs[w / 2].words[w % 2];
  } else {
#pragma unroll
    for (int w = 0; w <= kWords; ++w)
      words[w] = reinterpret_cast<const uint32_t*>(aligned + (offset & ~3U))[w];
  }
  Bits bits;
#pragma unroll
  for (int w = 0; w < kWords; ++w) bits.words[w] = __funnelshift_r(words[w], words[w + 1], 8 * offset);
  return bits;
}

/// The neighbouring lanes that share a run.
struct RunLanes {
  static constexpr int kFewest = 8;

  int count;  ///< a power of two
  int own;
};

/// The whole warp has to make each call. `scratch` is the lanes' own scratch_bytes() of shared memory.
class ByteRun {
  using Chunk = Pack<2>;
  static constexpr int kChunk = sizeof(Chunk);
  static constexpr int kMostEnds = 2 * kChunk / RunLanes::kFewest;

 public:
  static constexpr int kMostLaneBytes = 64;

  static constexpr int scratch_bytes(int lanes) { return lanes * kMostLaneBytes + 2 * kChunk; }

  /// The loads of kCount packs to a lane, in flight.
  template <class Bits, int kCount>
  struct Loads {
    static_assert(kCount * sizeof(Bits) <= kMostLaneBytes);

    Chunk chunks[kCount * sizeof(Bits) / kChunk] = {};
    uint32_t ends[kMostEnds] = {};
  };

  __device__ ByteRun(char* start, int bytes, RunLanes lanes)
      : start_(start),
        bytes_(bytes),
        head_(static_cast<int>(-reinterpret_cast<uintptr_t>(start) % kChunk)),
        chunks_(std::max(bytes - head_, 0) / kChunk),
        lanes_(lanes) {}

  /// By a multiple of 16 bytes.
  __device__ void advance(int64_t bytes) { start_ += bytes; }

  template <class Bits, int kCount>
  __device__ __forceinline__ void start_load(Loads<Bits, kCount>& loads) const {
    int chunk = lanes_.own;
#pragma unroll
    for (Chunk& each : loads.chunks) {
      if (chunk < chunks_) each = reinterpret_cast<const Chunk*>(start_ + head_)[chunk];
      chunk += lanes_.count;
    }
    for_each_end([&](int i, int byte) {
      if (contains(byte)) loads.ends[i] = reinterpret_cast<const uint8_t*>(start_)[byte];
    });
  }

  /// Whether the chunks that were loaded are the run's packs of 16 bytes.
  [[nodiscard]] __device__ bool is_whole_chunks() const { return head_ == 0 && bytes_ % kChunk == 0; }

  /// What lies beyond the run reads as zero bits.
  template <class Bits, int kCount>
  __device__ __forceinline__ void finish_load(const Loads<Bits, kCount>& loads, Bits (&packs)[kCount],
                                              char* scratch) const {
    const int first = kChunk - head_;
    __syncwarp();  // the scratch may still be being read
    int chunk = lanes_.own;
#pragma unroll
    for (const Chunk& each : loads.chunks) {
      if (chunk != chunks_) reinterpret_cast<Chunk*>(scratch)[1 + chunk] = each;
      chunk += lanes_.count;
    }
    for_each_end([&](int i, int byte) { scratch[first + byte] = static_cast<char>(loads.ends[i]); });
    __syncwarp();
#pragma unroll
    for (int k = 0; k < kCount; ++k) packs[k] = read_shifted<Bits>(scratch + dealt(k) * sizeof(Bits), first);
  }

  template <class Bits, int kCount>
  __device__ __forceinline__ void store(const Bits (&packs)[kCount], char* scratch) const {
    static_assert(sizeof packs <= kMostLaneBytes);
    __syncwarp();  // the scratch may still be being read
#pragma unroll
    for (int k = 0; k < kCount; ++k) reinterpret_cast<Bits*>(scratch)[dealt(k)] = packs[k];
    __syncwarp();
    store<sizeof packs>(scratch);
  }

  /// From aligned shared memory, of which kLaneBytes for each lane and a further chunk may be read.
  template <int kLaneBytes>
  __device__ __forceinline__ void store(const char* source) const {
#pragma unroll
    for (int k = 0; k < kLaneBytes / kChunk; ++k) {
      const auto bits = read_shifted<Chunk>(source + dealt(k) * sizeof(Chunk), head_);
      if (dealt(k) < chunks_) reinterpret_cast<Chunk*>(start_ + head_)[dealt(k)] = bits;
    }
    for_each_end([&](int /*i*/, int byte) {
      if (contains(byte)) start_[byte] = source[byte];
    });
  }

 private:
  [[nodiscard]] __device__ int dealt(int k) const { return k * lanes_.count + lanes_.own; }
  [[nodiscard]] __device__ bool contains(int byte) const {
    return static_cast<unsigned>(byte) < static_cast<unsigned>(bytes_);
  }

  /// Calls `body(i, byte)` for this lane's share of the 16 bytes before the first chunk and the 16 after the
  /// last.
  template <class Body>
  __device__ __forceinline__ void for_each_end(const Body& body) const {
#pragma unroll
    for (int i = 0; i < kMostEnds; ++i) {
      if (i > 0 && i * lanes_.count >= 2 * kChunk) break;
      body(i, head_ - kChunk + dealt(i) + (dealt(i) < kChunk ? 0 : chunks_ * kChunk));
    }
  }

  char* start_;
  int bytes_;
  int head_;  ///< the bytes up to the first aligned address
  int chunks_;
  RunLanes lanes_;
};

}  // namespace karat::kernels
