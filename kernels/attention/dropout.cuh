// Which probabilities dropout keeps.
#pragma once

#include "attention/tensors.cuh"

namespace karat::kernels::attention {

__device__ inline uint4 philox4x32_10(uint4 counter, uint32_t key0, uint32_t key1) {
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const uint64_t a = uint64_t{0xD2511F53} * counter.x;
    const uint64_t b = uint64_t{0xCD9E8D57} * counter.z;
    counter = {static_cast<uint32_t>(b >> 32) ^ counter.y ^ key0, static_cast<uint32_t>(b),
               static_cast<uint32_t>(a >> 32) ^ counter.w ^ key1, static_cast<uint32_t>(a)};
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
  return counter;
}

struct Dropout {
  bool active;
  float kept_factor;   ///< 1 / (1 - dropout)
  uint32_t threshold;  ///< a smaller random word drops
  uint32_t offset;
  uint64_t seed;
  Strided keep_mask;
  int heads, queries, keys;

  static Dropout of(const Attention& attention, const Dims& dims) {
    return {.active = attention.dropout > 0,
            .kept_factor = static_cast<float>(1 / (1 - double{attention.dropout})),
            .threshold = static_cast<uint32_t>(double{attention.dropout} * 0x1p32),
            .offset = attention.offset,
            .seed = attention.seed,
            .keep_mask = Strided::of(attention.keep_mask),
            .heads = static_cast<int>(dims.h),
            .queries = static_cast<int>(dims.sq),
            .keys = static_cast<int>(dims.skv)};
  }

  /// Bit e says whether key 4 * quad + e is kept. Queries and keys past the end may be asked for.
  [[nodiscard]] __device__ uint32_t keeps_of_quad(int sequence, int head, int query, int quad) const {
    return keep_mask.present() ? given_keeps(sequence, head, query, quad)
                               : random_keeps(sequence, head, query, quad);
  }

  [[nodiscard]] __device__ uint32_t given_keeps(int sequence, int head, int query, int quad) const {
    uint32_t bits = 0;
#pragma unroll 1
    for (int e = 0; e < 4 && query < queries && 4 * quad + e < keys; ++e)
      bits |= keep_mask.at<uint8_t>(sequence, head, query, 4 * quad + e) != 0 ? 1U << e : 0;
    return bits;
  }

  [[nodiscard]] __device__ uint32_t random_keeps(int sequence, int head, int query, int quad) const {
    const uint4 counter = {static_cast<uint32_t>(quad), static_cast<uint32_t>(query),
                           static_cast<uint32_t>(sequence) * heads + head, offset};
    const uint4 words =
        philox4x32_10(counter, static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32));
    return (words.x >= threshold ? 1 : 0) | (words.y >= threshold ? 2 : 0) | (words.z >= threshold ? 4 : 0) |
           (words.w >= threshold ? 8 : 0);
  }

  /// What a probability is multiplied by.
  [[nodiscard]] __device__ float factor(int sequence, int head, int query, int key) const {
    if (!active) return 1;
    return (keeps_of_quad(sequence, head, query, key / 4) >> key % 4 & 1) != 0 ? kept_factor : 0;
  }
};

}  // namespace karat::kernels::attention
