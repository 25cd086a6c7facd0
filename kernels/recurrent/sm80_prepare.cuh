// What a chunk of 16 tokens needs before it meets the state, made by one warp. sm80_chunks.cu has the
// symbols.
//
// Decays are only ever multiplied, so nothing overflows however small they are.
#pragma once

#include <numbers>

#include "common/whole_packs.cuh"
#include "recurrent/recurrence.cuh"
#include "sm80/tile.cuh"
#include "sm80/warp_mma.cuh"

namespace karat::kernels::chunks {

inline constexpr int kChunk = 16;
inline constexpr int kStepBytes = 32;  ///< the depth of one mma
inline constexpr int kWarpColumns = 16;

/// A state of more than 128 channels takes twice the registers.
template <int kDk>
inline constexpr int kMostWalkers = kDk > 128 ? 4 : 8;

/// log2(1 + e^x) in a few instructions. Where its error is absolute, the decay is far enough from 1 to hide
/// that.
__device__ __forceinline__ float quick_softplus(float x) {
  constexpr float kLog2e = std::numbers::log2e_v<float>;
  const float e = exp2_flushing(x * kLog2e);
  const float series = e * (kLog2e + e * (-kLog2e / 2 + e * (kLog2e / 3 - e * (kLog2e / 4))));
  float logarithm;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(logarithm) : "f"(1 + e));
  return x > 20 ? x * kLog2e : e < 0x1p-5F ? series : logarithm;
}

/// From elements of one head's `g` to their decays.
class Gate {
 public:
  __device__ Gate(const Recurrence& p, unsigned head) {
    if (p.a_log.data == nullptr) return;
    bias_ = p.dt_bias.at<float>(head);
    factor_ = -expf(p.a_log.at<float>(head));
  }
  [[nodiscard]] __device__ __forceinline__ float step(float raw) const { return quick_softplus(raw + bias_); }
  /// From `g` itself, or under gates=raw from its step().
  [[nodiscard]] __device__ __forceinline__ float decay(float x) const { return exp2f(x * factor_); }

 private:
  float bias_ = 0, factor_ = std::numbers::log2e_v<float>;
};

/// Some tokens of one head, and the columns of v that a block has.
struct Piece {
  unsigned first;
  int length;  ///< to the end of the sequence
  unsigned head, key_head;
  int first_column, columns;  ///< which may reach past dv
};

/// Of one chunk and head. Channels from dk on are zeros, and so are tokens past the sequence.
template <int kDk>
struct Stage {
  sm80::Tile<kChunk, 2 * kDk> k_in, q_in, k_out;
  sm80::Tile<kChunk, 2 * kWarpColumns * kMostWalkers<kDk>> v;
  sm80::Tile<kChunk, 2 * kStepBytes> small;  ///< T, and A beside it
  float decays[kDk];                         ///< D(-1, 15)

  // Only the warp that prepares the stage uses these. It has no registers for the last two.
  float products[kChunk][2 * kChunk];  ///< k[i] . D(j, i) k[j], and A beside it
  float betas[kChunk];
  Piece chunk;
  Gate gate;
};

template <DType kDType>
__device__ __forceinline__ void multiply(float (&left)[4], float (&right)[4], const uint32_t (&a)[4],
                                         const uint32_t (&b)[2][2]) {
  sm80::mma<kDType>(left, a, b[0]);
  sm80::mma<kDType>(right, a, b[1]);
}

/// The registers of a first operand are also those of its transpose as a second. For lane 4g + t,
/// sums[n][2h + e] is row g + 8h of `a` times row 8n + 2t + e of `other`.
template <DType kDType>
__device__ __forceinline__ void multiply_by_transpose(float (&sums)[2][4], const uint32_t (&a)[4],
                                                      const uint32_t (&other)[4]) {
  multiply<kDType>(sums[0], sums[1], a, {{other[0], other[2]}, {other[1], other[3]}});
}

__device__ __forceinline__ int own_lane() { return static_cast<int>(threadIdx.x % kWarpSize); }
/// The same, but read here. The compiler would otherwise hold all that follows from it in registers
/// throughout.
__device__ __forceinline__ int fresh_lane() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return static_cast<int>(lane % kWarpSize);
}
__device__ __forceinline__ float from_lane(float x, int lane) { return __shfl_sync(kWholeWarp, x, lane); }

/// The keys or the queries of a chunk. Lane 4g + t has a quarter of tokens g and g + 8. The order of a sum's
/// terms is free, so they are operands of mma as they come from memory.
template <DType kDType, int kDk>
class Vectors {
 public:
  __device__ __forceinline__ Vectors(const Strided<3>& source, int64_t first, int length, int64_t head) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      char* start = source.address(first + token(h), head);
#pragma unroll
      for (int u = 0; u < kPacks; ++u) {
        const bool exists = token(h) < length && channel(u) < static_cast<int>(source.length);
        packs_[h][u] = exists ? whole_pack<2>(start, channel(u)) : Pack<2>{};
      }
    }
  }

  __device__ __forceinline__ int token(int h) const { return lane_ / 4 + 8 * h; }

  /// Laid out as by multiply_by_transpose().
  __device__ __forceinline__ void add_products(const Vectors& other, float (&sums)[2][4]) const {
#pragma unroll
    for (int step = 0; step < 2 * kPacks; ++step) {
      const int u = step / 2, w = step % 2 * 2;
      const auto &own = packs_, &others = other.packs_;
      multiply_by_transpose<kDType>(
          sums, {own[0][u].words[w], own[1][u].words[w], own[0][u].words[w + 1], own[1][u].words[w + 1]},
          {others[0][u].words[w], others[1][u].words[w], others[0][u].words[w + 1],
           others[1][u].words[w + 1]});
    }
  }

  /// Takes the vectors' products with themselves.
  __device__ __forceinline__ void normalize(const float (&products)[2][4]) {
    const int g = lane_ / 4;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float squares = g % 2 == 0 ? products[h][2 * h] : products[h][2 * h + 1];
      factors_[h] = rsqrtf(from_lane(squares, 4 * g + g / 2) + Recurrence::kNormEpsilon);
    }
  }

  /// Writes 16 columns of Stage::products from the sums of add_products().
  __device__ __forceinline__ void write_products(const Vectors& other, const float (&sums)[2][4],
                                                 float* target) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int n = i / 2, e = i % 2, j = lane_ % 4 * 2 + e;
      const float of_other = from_lane(other.factors_[n], 4 * j);
#pragma unroll
      for (int h = 0; h < 2; ++h)
        target[token(h) * 2 * kChunk + 8 * n + j] = sums[n][2 * h + e] * factors_[h] * of_other;
    }
  }

  struct Target {
    sm80::Tile<kChunk, 2 * kDk>& tile;
    float decay;  ///< lane j gives that of token j
  };

  template <int kCount>
  __device__ __forceinline__ void write(const Target (&targets)[kCount]) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float factors[kCount];
#pragma unroll
      for (int at = 0; at < kCount; ++at) factors[at] = factors_[h] * from_lane(targets[at].decay, token(h));
#pragma unroll
      for (int u = 0; u < kPacks; ++u) {
#pragma unroll
        for (int at = 0; at < kCount; ++at) {
          Floats x = widen_as<kDType>(packs_[h][u]);
#pragma unroll
          for (float& each : x.values) each *= factors[at];
          whole_pack<2>(targets[at].tile.at(token(h), 2 * channel(u)), 0) = narrow_as<kDType, 2>(x);
        }
      }
    }
  }

 private:
  static constexpr int kPacks = kDk / (4 * kPackSize);

  /// With two packs side by side, writing them has no bank conflicts.
  __device__ __forceinline__ int channel(int u) const {
    return (u / 2 * 8 + lane_ % 4 * 2 + u % 2) * kPackSize;
  }

  int lane_ = fresh_lane();
  Pack<2> packs_[2][kPacks];
  float factors_[2] = {1, 1};
};

/// Of the lane's token j, which is its number modulo 16.
struct HeadDecays {
  float before = 1;  ///< D(-1, j)
  float since = 1;   ///< D(j, 15)

  /// Applies them to the lane's column of the products.
  __device__ __forceinline__ void accumulate(float own, float (&products)[kChunk][2 * kChunk]) {
    const int lane = fresh_lane(), j = lane % kChunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float decay = from_lane(own, i);
      before *= i <= j ? decay : 1;
      since *= i <= j ? 1 : decay;
      products[i][lane] *= since;
    }
  }
};

/// A decay for each channel. A lane has two channels of every token, and the warp one box of a tile.
template <DType kDType, int kDk>
class ChannelDecays {
 public:
  static constexpr int kChannels = 2 * kWarpSize, kLevels = 4;

  __device__ __forceinline__ ChannelDecays(const Recurrence& p, const Gate gate, int64_t first, int length,
                                           int64_t head, int box)
      : box_byte_(box * sm80::kBoxBytes), byte_(box_byte_ + 4 * fresh_lane()) {
    const int count = byte_ / 2 < p.k.length ? length : 0;
    const char* source = p.g.address(first, head, byte_ / 2);
#pragma unroll
    for (int i = 0; i < kChunk; ++i, source += p.g.stride_bytes[0])
      decays_[i] = i < count ? *reinterpret_cast<const float2*>(source) : float2{};
    if (p.a_log.data != nullptr) {
#pragma unroll
      for (float2& each : decays_) each = {gate.step(each.x), gate.step(each.y)};
    }
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      decays_[i] = i < count ? float2{gate.decay(decays_[i].x), gate.decay(decays_[i].y)} : float2{1, 1};
  }

  /// Level l cuts the chunk into pairs of runs of 2^l tokens. If j is in the earlier run and i in the later,
  /// D(j, i) is a factor of j's, up to the border, times one of i's. So one mma takes all those products: of
  /// the eight later keys and queries, with the eight earlier keys. k_out and `small` hold its operands.
  __device__ __forceinline__ void add_products(Stage<kDk>& stage) const {
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const int run = 1 << level;
      const auto later_token = [&](int row) { return row / run * run + run + row; };
      // No load may pass a store, so they all come first.
      uint32_t keys[kChunk], queries[kChunk / 2];
#pragma unroll
      for (int i = 0; i < kChunk; ++i) keys[i] = word(stage.k_in, i);
#pragma unroll
      for (int row = 0; row < kChunk / 2; ++row) queries[row] = word(stage.q_in, later_token(row));
      float2 later = {}, earlier = {};
#pragma unroll
      for (int row = 0; row < kChunk / 2; ++row) {
        const int distance = row % run, i = later_token(row), j = i - 1 - 2 * distance;
        later = distance == 0 ? decays_[i] : times(later, decays_[i]);
        earlier = distance == 0 ? float2{1, 1} : times(earlier, decays_[j + 1]);
        word(stage.k_out, row) = scaled(keys[i], later);
        word(stage.k_out, row + kChunk / 2) = scaled(queries[row], later);
        *reinterpret_cast<uint32_t*>(stage.small.at(row ^ (run - 1), byte_ - box_byte_)) =
            scaled(keys[j], earlier);
      }
      __syncwarp();
      float sums[4] = {};
#pragma unroll
      for (int byte = 0; byte < sm80::kBoxBytes; byte += kStepBytes) {
        uint32_t a[4], b[2][2];
        stage.k_out.window(0, box_byte_).read_a(a, 0, byte);
        stage.small.window().read_b(b, 0, byte);
        sm80::mma<kDType>(sums, a, b[0]);
      }
      add_level(run, sums, stage);
      __syncwarp();  // the operands are overwritten next
    }
  }

  /// k_in and q_in hold the plain vectors so far.
  __device__ __forceinline__ void apply(Stage<kDk>& stage) const {
    uint32_t keys[kChunk], queries[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      keys[i] = word(stage.k_in, i);
      queries[i] = word(stage.q_in, i);
    }
    float2 before = {1, 1}, since = {1, 1};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      before = times(before, decays_[i]);
      word(stage.k_in, i) = scaled(keys[i], before);
      word(stage.q_in, i) = scaled(queries[i], before);
    }
    *reinterpret_cast<float2*>(&stage.decays[byte_ / 2]) = before;
#pragma unroll
    for (int j = kChunk - 1; j >= 0; since = times(since, decays_[j--]))
      word(stage.k_out, j) = scaled(keys[j], since);
  }

 private:
  /// Of a level's sums, those count whose tokens are in one pair of runs. The first box replaces the
  /// products.
  __device__ __forceinline__ void add_level(int run, const float (&sums)[4], Stage<kDk>& stage) const {
    const int lane = fresh_lane(), row = lane / 4;
    const int start = row / run * run;  // a row's token is so much further on, and a run more if it is later
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const int col = lane % 4 * 2 + at % 2;
      if (col / run != row / run) continue;
      float& product = stage.products[row + start + run][at / 2 * kChunk + col + start];
      product = box_byte_ == 0 ? sums[at] : product + sums[at];
    }
  }

  __device__ __forceinline__ static float2 times(float2 x, float2 y) { return {x.x * y.x, x.y * y.y}; }
  __device__ __forceinline__ static uint32_t scaled(uint32_t pair, float2 factors) {
    const float2 x = times(widen_pair(pair, kDType), factors);
    return narrow_pair(x.x, x.y, kDType);
  }
  __device__ __forceinline__ uint32_t& word(sm80::Tile<kChunk, 2 * kDk>& tile, int row) const {
    return *reinterpret_cast<uint32_t*>(tile.at(row, byte_));
  }

  int box_byte_, byte_;
  float2 decays_[kChunk];
};

/// Lane j writes column j of T, and lane 16 + j that of A.
template <DType kDType, int kDk>
__device__ __forceinline__ void write_small(Stage<kDk>& stage, bool is_delta) {
  const int lane = fresh_lane(), j = lane % kChunk;
  const float beta = stage.betas[j];
  float column[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) column[i] = i == j ? beta : 0;
  if (is_delta) {
#pragma unroll
    for (int i = 1; i < kChunk; ++i) {
      float recalled = 0;
#pragma unroll
      for (int s = 0; s < i; ++s) recalled += stage.products[i][s] * column[s];
      const float solved = -stage.betas[i] * recalled;
      if (i > j) column[i] = solved;
    }
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (lane >= kChunk && i >= j) column[i] = stage.products[i][lane];
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i)
    *reinterpret_cast<uint16_t*>(stage.small.at(i, 2 * lane)) = narrow_pair(column[i], 0, kDType);
}

template <int kDk>
__device__ __forceinline__ void start_copy_of_values(const Recurrence& p, const Piece& chunk,
                                                     Stage<kDk>& stage) {
  const int lane = fresh_lane(), row = lane / 2;
  const char* source = p.v.address(int64_t{chunk.first} + row, chunk.head, chunk.first_column);
#pragma unroll
  for (int first = 0; first < kWarpColumns * kMostWalkers<kDk>; first += kWarpColumns) {
    const int column = first + lane % 2 * kPackSize;
    if (first < chunk.columns)
      sm80::copy_whole_chunk(
          stage.v.at(row, 2 * column), source + 2 * column,
          row < chunk.length && column < static_cast<int>(p.v.length) - chunk.first_column);
  }
  sm80::commit_copies();
}

/// Starts to bring what prepare() reads into L2, for the chunk so many tokens `ahead`. Two lanes share a
/// token.
template <int kDk>
__device__ __forceinline__ void fetch(const Recurrence& p, const Piece& chunk, int ahead) {
  constexpr int kLine = 128;
  const int lane = fresh_lane(), j = lane / 2, byte = lane % 2 * kLine, dk = static_cast<int>(p.k.length);
  if (ahead + j >= chunk.length) return;
  const auto fetch_row = [&](const char* row, int bytes, int most) {
#pragma unroll
    for (int at = 0; at < most; at += 2 * kLine) {
      if (at + byte < bytes) sm80::prefetch_address(row + at + byte);
    }
  };
  const unsigned token = chunk.first + ahead + j;
  fetch_row(p.k.address(token, chunk.key_head), 2 * dk, 2 * kDk);
  fetch_row(p.q.address(token, chunk.key_head), 2 * dk, 2 * kDk);
  fetch_row(p.v.address(token, chunk.head, chunk.first_column),
            2 * std::min(chunk.columns, static_cast<int>(p.v.length) - chunk.first_column), 1);
  p.decays_by_channel ? fetch_row(p.g.address(token, chunk.head), 4 * dk, 4 * kDk)
                      : fetch_row(p.g.address(0, token, chunk.head), 1, 1);
  fetch_row(p.beta.address(token, chunk.head), 1, 1);
}

/// Fills the stage. What needs only registers comes before `wait_until_free()`.
template <DType kDType, int kDk, class Wait>
__device__ __forceinline__ void prepare(const Recurrence& p, Stage<kDk>& stage, const Wait& wait_until_free) {
  const Piece& chunk = stage.chunk;
  const Gate& gate = stage.gate;
  const int j = fresh_lane() % kChunk;
  const bool is_token = j < chunk.length;
  const int64_t token = chunk.first + (is_token ? j : 0), head = chunk.head;
  Vectors<kDType, kDk> keys(p.k, chunk.first, chunk.length, chunk.key_head);
  Vectors<kDType, kDk> queries(p.q, chunk.first, chunk.length, chunk.key_head);
  const float given_decay = p.decays_by_channel ? 0 : p.g.at<float>(0, token, head);
  const float given_beta = p.beta.real(token, head);

  float by_keys[2][4] = {}, by_queries[2][4] = {};
  keys.add_products(keys, by_keys);
  queries.add_products(keys, by_queries);
  if (p.l2norm) {
    float squares[2][4] = {};
    queries.add_products(queries, squares);
    keys.normalize(by_keys);
    queries.normalize(squares);
  }
  if (fresh_lane() < kChunk) stage.betas[j] = is_token ? p.beta_of(given_beta) : 0;
  keys.write_products(keys, by_keys, stage.products[0]);
  queries.write_products(keys, by_queries, stage.products[0] + kChunk);
  __syncwarp();
  HeadDecays decays;
  if (!p.decays_by_channel) {
    const float decay = gate.decay(p.a_log.data != nullptr ? gate.step(given_decay) : given_decay);
    decays.accumulate(is_token ? decay : 1, stage.products);
  }

  wait_until_free();
  start_copy_of_values(p, chunk, stage);
  queries.write({{stage.q_in, decays.before}});
  keys.write({{stage.k_in, decays.before}, {stage.k_out, decays.since}});
  const float whole_decay = from_lane(decays.before, kChunk - 1);
  float* own_decays = stage.decays + fresh_lane();
#pragma unroll
  for (int channel = 0; channel < kDk; channel += kWarpSize) own_decays[channel] = whole_decay;
  __syncwarp();
  if (p.decays_by_channel) {
    using Decays = ChannelDecays<kDType, kDk>;
#pragma unroll 1
    for (int box = 0; box * Decays::kChannels < p.k.length; ++box) {
      const Decays of_box(p, gate, chunk.first, chunk.length, chunk.head, box);
      of_box.add_products(stage);
      of_box.apply(stage);
    }
    __syncwarp();
  }
  write_small<kDType>(stage, p.is_delta);
  sm80::wait_for_copies<0>();
}

}  // namespace karat::kernels::chunks
