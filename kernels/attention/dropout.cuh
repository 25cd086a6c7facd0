// Which probabilities dropout keeps.
#pragma once

#include "attention/tensors.cuh"

namespace karat::kernels::attention {

/// A seed as the key of each round. In a kernel's argument these take no registers.
struct PhiloxKey {
  uint32_t of_round[10][2];

  static PhiloxKey of(uint64_t seed) {
    PhiloxKey key;
    for (uint32_t round = 0; round < 10; ++round) {
      key.of_round[round][0] = static_cast<uint32_t>(seed) + round * 0x9E3779B9;
      key.of_round[round][1] = static_cast<uint32_t>(seed >> 32) + round * 0xBB67AE85;
    }
    return key;
  }
};

struct WideProduct {
  uint32_t low, high;

  __device__ static WideProduct of(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
    // From C++, ptxas makes two instructions of this.
    WideProduct product;
    asm("{ .reg .b64 both; mul.wide.u32 both, %2, %3; mov.b64 {%0, %1}, both; }"
        : "=r"(product.low), "=r"(product.high)
        : "r"(a), "r"(b));
    return product;
#else
    return {a * b, static_cast<uint32_t>(uint64_t{a} * b >> 32)};
#endif
  }
};

__device__ inline uint4 philox4x32_10(uint4 counter, const PhiloxKey& key) {
#pragma unroll
  for (const auto& pair : key.of_round) {
    const auto a = WideProduct::of(counter.x, 0xD2511F53);
    const auto b = WideProduct::of(counter.z, 0xCD9E8D57);
    counter = {b.high ^ counter.y ^ pair[0], b.low, a.high ^ counter.w ^ pair[1], a.low};
  }
  return counter;
}

struct Dropout {
  bool active;
  float kept_factor;   ///< 1 / (1 - dropout)
  uint32_t threshold;  ///< a smaller random word drops
  uint32_t offset;
  PhiloxKey philox_key;
  Strided keep_mask;
  int heads, queries, keys;

  static Dropout of(const Attention& attention, const Dims& dims) {
    return {.active = attention.dropout > 0,
            .kept_factor = static_cast<float>(1 / (1 - double{attention.dropout})),
            .threshold = static_cast<uint32_t>(double{attention.dropout} * 0x1p32),
            .offset = attention.offset,
            .philox_key = PhiloxKey::of(attention.seed),
            .keep_mask = Strided::of(attention.keep_mask),
            .heads = static_cast<int>(dims.h),
            .queries = static_cast<int>(dims.sq),
            .keys = static_cast<int>(dims.skv)};
  }

  /// The random words of keys 4 * quad to 4 * quad + 3.
  [[nodiscard]] __device__ uint4 draw(int sequence, int head, int query, int quad) const {
    return philox4x32_10({static_cast<uint32_t>(quad), static_cast<uint32_t>(query),
                          static_cast<uint32_t>(sequence) * heads + head, offset},
                         philox_key);
  }

  /// With a keep_mask. Queries and keys past the end may be asked for.
  [[nodiscard]] __device__ bool mask_keeps(int sequence, int head, int query, int key) const {
    return query < queries && key < keys && keep_mask.at<uint8_t>(sequence, head, query, key) != 0;
  }

  /// What a probability is multiplied by.
  [[nodiscard]] __device__ float factor(int sequence, int head, int query, int key) const {
    if (!active) return 1;
    if (keep_mask.present()) return mask_keeps(sequence, head, query, key) ? kept_factor : 0;
    const uint4 words = draw(sequence, head, query, key / 4);
    const uint32_t word =
        key % 4 < 2 ? (key % 2 == 0 ? words.x : words.y) : (key % 2 == 0 ? words.z : words.w);
    return word >= threshold ? kept_factor : 0;
  }
};

}  // namespace karat::kernels::attention
