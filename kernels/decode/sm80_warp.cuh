// A warp's arithmetic in sm80_attention.cu: 16 heads against 16 tokens at a time, over its channels.
//
// Lane 4g + t has heads g and g + 8. Its score [n][2h + e] is that of head g + 8h and token 8n + 2t + e.
// Over an 8-bit cache the second product is in tf32: p times V's scale needs the range of f32.
#pragma once

#include "decode/sm80_stages.cuh"
#include "sm80/fp8_mma.cuh"

namespace karat::kernels::decode {

/// Four codes, exactly.
template <DType kCodes>
__device__ __forceinline__ float4 widen_codes(uint32_t codes) {
  if constexpr (kCodes == DType::i8) {
    // As the lowest byte of the f32 2^23, a code plus 128 adds itself to it. That avoids the slow I2F.
    const auto widen = [&](int i) {
      return __uint_as_float(__byte_perm(codes ^ 0x80808080, 0x4B000000, 0x7440 + i)) - (0x1p23F + 128);
    };
    return {widen(0), widen(1), widen(2), widen(3)};
  } else {
    const float2 low = widen_f16_pair(sm80::widen_to_f16<kCodes>(codes, 0));
    const float2 high = widen_f16_pair(sm80::widen_to_f16<kCodes>(codes, 1));
    return {low.x, low.y, high.x, high.y};
  }
}

/// Calls `body` with an 8-bit dtype as a compile-time constant.
template <class Body>
__device__ __forceinline__ void with_codes(DType dtype, const Body& body) {
  if (dtype == DType::e4m3) return body(std::integral_constant<DType, DType::e4m3>{});
  if (dtype == DType::e5m2) return body(std::integral_constant<DType, DType::e5m2>{});
  body(std::integral_constant<DType, DType::i8>{});
}

using Scores = float[2][4];

template <class C>
class Warp {
  using Stage = typename C::Stage;

 public:
  __device__ Warp(const PagedAttention& problem, const Role& role) : problem_(problem), role_(role) {}

  __device__ __forceinline__ void start(const Job& job, Stage& queries) {
    if constexpr (C::kBytes == 1) {
#pragma unroll
      for (int j = 0; j < kKeySteps; ++j)
        read_fours(queries_[j], j < kKeySteps / 2 ? queries.first : queries.second, 32 * j % C::kRowBytes);
    } else {
      const auto window = queries.first.window();
#pragma unroll
      for (int j = 0; j < kKeySteps; ++j) window.read_a(queries_[j], 0, 32 * j);
    }
    if constexpr (C::kLatent) read_fours(positional_, queries.second, 0);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      totals_[h] = {kLowestScore, 0};
      const bool sees = g_ + 8 * h < role_.heads && job.end > job.first;
      slopes_[h] = sees ? problem_.modifiers.slope(job.sequence, role_.first_head + g_ + 8 * h) : 0;
    }
#pragma unroll
    for (int i = 0; i < C::kDim / 2; ++i) sums_[i / 4][i % 4] = 0;
  }

  /// Adds to `dots`.
  __device__ __forceinline__ void multiply_keys(Scores& dots, Stage& stage) const {
    if constexpr (C::kLatent) {
      uint32_t k[4];
      read_fours(k, stage.second, 0);
      sm80::mma<C::kDType>(dots[0], positional_, {k[0], k[2]});
      sm80::mma<C::kDType>(dots[1], positional_, {k[1], k[3]});
    }
    const auto window = stage.first.window();
    if constexpr (C::kBytes == 1) {
      with_codes(problem_.k_pages.dtype, [&](auto dtype) {
#pragma unroll
        for (int j = 0; j < kKeySteps; j += 2) {
          uint32_t codes[2][2];
          window.read_b(codes, 0, 16 * j);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float4 k = widen_codes<decltype(dtype)::value>(codes[i % 2][i / 2]);
            sm80::mma<C::kDType>(dots[i % 2], queries_[j + i / 2],
                                 {narrow_pair(k.x, k.y, C::kDType), narrow_pair(k.z, k.w, C::kDType)});
          }
        }
      });
    } else {
      Scores odd = {};  // halves the chains of multiplies that wait for each other
#pragma unroll
      for (int j = 0; j < kKeySteps; ++j) {
        uint32_t k[2][2];
        window.read_b(k, 0, 32 * j);
#pragma unroll
        for (int n = 0; n < 2; ++n) sm80::mma<C::kDType>(j % 2 == 0 ? dots[n] : odd[n], queries_[j], k[n]);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) dots[i / 4][i % 4] += odd[i / 4][i % 4];
    }
  }

  /// Turns dot products into the weights of V, and brings the sums to the new maximum. `existing` has a bit
  /// for each token, and the first is `ahead` of the query.
  __device__ __forceinline__ void softmax(Scores& x, const Stage& stage, unsigned existing, int ahead) {
    if constexpr (C::kBytes == 1)
      for_each(x, [&](float& dot, int, int token) { dot *= stage.scales[token]; });
    if (problem_.modifiers.change_scores()) {
      for_each(x, [&](float& dot, int h, int token) {
        dot = problem_.score(dot, slopes_[h], fabsf(static_cast<float>(ahead + token)));
      });
    } else {
      for_each(x, [&](float& dot, int, int) { dot *= problem_.scale; });
    }
    float largest[2] = {totals_[0].largest, totals_[1].largest};
    for_each(x, [&](float& score, int h, int token) {
      if ((existing >> token & 1) == 0) score = -INFINITY;
      largest[h] = fmaxf(largest[h], score);
    });
    if (__any_sync(kWholeWarp, largest[0] > totals_[0].largest ||
                                   (role_.heads > 8 && largest[1] > totals_[1].largest)) != 0) {
      rescale(0, warp_reduce(largest[0], Max{}, 4));
      if (role_.heads > 8) rescale(1, warp_reduce(largest[1], Max{}, 4));
    }
    for_each(x, [&](float& score, int h, [[maybe_unused]] int token) {
      score = fast_exp(score - totals_[h].largest);
      totals_[h].sum += score;
      if constexpr (C::kBytes == 1) score *= stage.scales[kStep + token];
    });
  }

  __device__ __forceinline__ void add_values(const Scores& p, const Stage& stage) {
    if constexpr (C::kBytes == 1) {
      with_codes(problem_.v_pages.dtype, [&](auto dtype) { add_codes<decltype(dtype)::value>(p, stage); });
    } else {
      uint32_t weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        weights[i] = narrow_pair(p[i / 2][i % 2 * 2], p[i / 2][i % 2 * 2 + 1], C::kDType);
      const auto window = values_of(stage).template window<true>();
#pragma unroll
      for (int j = 0; j < C::kDim / 8; j += 2) {
        uint32_t v[2][2];
        window.read_b(v, 0, 16 * j);
        sm80::mma<C::kDType>(sums_[j], weights, v[0]);
        sm80::mma<C::kDType>(sums_[j + 1], weights, v[1]);
      }
    }
  }

  /// Of head g.
  [[nodiscard]] __device__ __forceinline__ Statistics statistics() const {
    return {totals_[0].largest, warp_reduce(totals_[0].sum, Sum{}, 4)};
  }

  /// Calls `body(first channel, sums)` for this lane's runs of that head's channels.
  template <class Body>
  __device__ __forceinline__ void for_each_run(const Body& body) const {
#pragma unroll
    for (int j = 0; j < C::kDim / 8; ++j) {
      if constexpr (C::kBytes == 2) {
        body(8 * j + 2 * t_, float2{sums_[j][0], sums_[j][1]});
      } else if (j % 2 == 0) {
        body(8 * j + 4 * t_, float4{sums_[j][0], sums_[j | 1][0], sums_[j][1], sums_[j | 1][1]});
      }
    }
  }

  /// Makes heads g + 8 the heads g.
  __device__ __forceinline__ void move_up() {
    totals_[0] = totals_[1];
#pragma unroll
    for (int i = 0; i < C::kDim / 4; ++i) sums_[i / 2][i % 2] = sums_[i / 2][2 + i % 2];
  }

 private:
  static constexpr int kKeySteps = C::kDim / 16;

  /// A first operand in which a lane's terms are four neighbours, as they are in a word of codes.
  template <class Tile>
  __device__ __forceinline__ void read_fours(uint32_t (&a)[4], Tile& tile, int byte) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const uint2 four = *reinterpret_cast<const uint2*>(tile.at(g_ + 8 * h, byte + 8 * t_));
      a[h] = four.x;
      a[2 + h] = four.y;
    }
  }

  __device__ static const typename C::Rows& values_of(const Stage& stage) {
    if constexpr (C::kLatent) {
      return stage.first;
    } else {
      return stage.second;
    }
  }

  /// Calls `body(score, h, token)`.
  template <class Body>
  __device__ __forceinline__ void for_each(Scores& x, const Body& body) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) body(x[i / 4][i % 4], i % 4 / 2, i / 4 * 8 + 2 * t_ + i % 2);
  }

  __device__ __forceinline__ void rescale(int h, float largest) {
    const float decay = fast_exp(totals_[h].largest - largest);
    totals_[h] = {largest, totals_[h].sum * decay};
#pragma unroll
    for (int i = 0; i < C::kDim / 4; ++i) sums_[i / 2][2 * h + i % 2] *= decay;
  }

  /// A transposed word has two neighbouring channels of two tokens. So of 16 channels, sums[j] gets the even
  /// ones and sums[j + 1] the odd ones.
  template <DType kCodes>
  __device__ __forceinline__ void add_codes(const Scores& p, const Stage& stage) {
    uint32_t weights[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) weights[i / 4][i % 4] = sm80::round_to_tf32(p[i / 4][i % 2 * 2 + i % 4 / 2]);
    const auto window = stage.second.template window<true>();
#pragma unroll
    for (int first = 0; first < C::kDim / 8; first += 4) {
      uint32_t codes[2][2];
      window.read_b(codes, 0, 8 * first);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int j = first + i % 2 * 2, n = i / 2;
        const float4 v = widen_codes<kCodes>(codes[i % 2][n]);
        sm80::mma<DType::f32>(sums_[j], weights[n], {__float_as_uint(v.x), __float_as_uint(v.z)});
        sm80::mma<DType::f32>(sums_[j + 1], weights[n], {__float_as_uint(v.y), __float_as_uint(v.w)});
      }
    }
  }

  const PagedAttention& problem_;
  const Role& role_;
  const int g_ = static_cast<int>(threadIdx.x % kWarpSize / 4);
  const int t_ = static_cast<int>(threadIdx.x % 4);
  uint32_t queries_[kKeySteps][4] = {}, positional_[4] = {};
  float sums_[C::kDim / 8][4] = {};
  Statistics totals_[2] = {};  ///< the sums are over this lane's tokens
  float slopes_[2] = {};
};

}  // namespace karat::kernels::decode
