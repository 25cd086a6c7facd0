// The instances of the Hopper pipeline that apply an activation, for 16-bit results without c.
//
// Code for each of 128 accumulators would be too long. So a loop takes them in rounds of four packs, where a
// pack is a lane's eight sums of 16 columns. They stay in registers until they are results. A round makes one
// chunk of d, or under a gate half of one. `aux` passes through the warp's second buffer.
#include "activation/functions.cuh"
#include "gemm/sm90_multipliers.cuh"

namespace karat::kernels::pipeline {
namespace {

class Fused {
 public:
  static constexpr bool kActivates = true;

  explicit Fused(const Plan& plan)
      : n_(static_cast<int>(plan.product.n)),
        dtype_(plan.product.d.dtype),
        has_aux_(plan.product.aux.data != nullptr),
        is_gradient_(plan.product.finish == Finish::gradient),
        is_gated_(plan.product.is_gated()),
        has_halves_(plan.product.gates_halves()),
        activates_last_(plan.product.activation.layout == GateLayout::act_last),
        function_(plan.product.activation),
        aux_(plan.product.aux) {}

  /// Comes before the job multiplies.
  template <int kBuffers>
  __device__ __forceinline__ void prepare(WarpOutput<kBuffers>& output, const Job& tile, int width) const {
    if (is_gradient_) fetch_aux(output, tile, width, 0);
  }

  template <int kBuffers, int kCount>
  __device__ __forceinline__ void store(WarpOutput<kBuffers>& output, float (&sums)[kCount], const Job& tile,
                                        Way /*way*/) const {
    static_assert(kBuffers >= 2 && kCount % 16 == 0);
    if (output.first_row(tile) >= tile.row_end) return;
    const int lane = fresh_lane();
    // These count columns of d.
    const int round_cols = is_gated_ ? kChunkCols / 2 : kChunkCols;
    const int first = is_gated_ && !has_halves_ ? tile.col / 2 : tile.col;
    const int cols = is_gated_ ? min(kCount, n_ / 2 - first) : min(2 * kCount, n_ - first);
    sm90::wait_for_store_reads<0>();
    // A round is also named by a bit: its number would become a run-time index, and move the sums to local
    // memory.
    unsigned round_bit = 1;
#pragma unroll 1
    for (int round = 0, col = 0; col < cols; ++round, col += round_cols, round_bit *= 2) {
      Floats x[kPacks] = {};
      select(x, sums, round_bit);
      if (is_gradient_) {
        multiply_by_slopes(x, output.buffer(1), lane);
        if (col + round_cols < cols) fetch_aux(output, tile, 2 * kCount, round + 1);
      } else {
        if (has_aux_) store_aux(x, output, tile, 2 * kCount, round, lane);
        activate(x, cols - col);
      }
      const int start = col / kChunkCols * kChunkCols;
      char* buffer = output.buffer(has_aux_ ? 0 : col / kChunkCols % 2);
      has_aux_ ? sm90::wait_for_store_reads<0>() : sm90::wait_for_store_reads<1>();
      __syncwarp();
      if (is_gated_ && !has_halves_) {
        write_singly(buffer, col - start, x, lane);
      } else {
        write<0, 2>(buffer, col - start, x, lane);
        if (!is_gated_) write<2, kPacks>(buffer, 0, x, lane);
      }
      if (col + round_cols >= min(start + kChunkCols, cols))
        output.send(buffer, tile, first + start, min(cols - start, kChunkCols));
    }
  }

 private:
  static constexpr int kPacks = 4;
  static constexpr int kChunkCols = 64;

  /// Between halves, a round takes two packs from each.
  template <int kCount>
  __device__ __forceinline__ void select(Floats (&x)[kPacks], const float (&sums)[kCount], unsigned round_bit) const {
    const auto take = [&](int each, int second_pair) {
#pragma unroll
      for (int round = 0; round < ceil_div(kCount, kPacks * kPackSize); ++round) {
        if ((round_bit >> round & 1) == 0) continue;
#pragma unroll
        for (int i = 0; i < kPacks * kPackSize; ++i) {
          const int sum = round * each + i % 16 + i / 16 * second_pair;
          if (sum < kCount) asm volatile("mov.b32 %0, %1;" : "=f"(x[i / kPackSize][i % kPackSize]) : "f"(sums[sum]));
        }
      }
    };
    has_halves_ ? take(16, kCount / 2) : take(32, 16);
  }

  /// Under a gate the results are the first two packs. Only the first `cols` of them count.
  __device__ __forceinline__ void activate(Floats (&x)[kPacks], int cols) const {
    if (is_gated_) {
      GatePair pairs[2] = {{x[0], x[2]}, {x[1], x[3]}};
      if (!has_halves_) {
        pairs[0] = deinterleaved(x[0], x[1]);
        pairs[1] = deinterleaved(x[2], x[3]);
      } else if (activates_last_) {
        pairs[0] = {x[2], x[0]};
        pairs[1] = {x[3], x[1]};
      }
      function_.limit(pairs);
      x[0] = pairs[0].a, x[1] = pairs[1].a, x[2] = pairs[0].g, x[3] = pairs[1].g;
    }
    function_.choose([&](const auto& function) {
      x[0] = function(x[0]).value;
      x[1] = function(x[1]).value;
      if (is_gated_ || cols <= kChunkCols / 2) return;
      x[2] = function(x[2]).value;
      x[3] = function(x[3]).value;
    });
    if (!is_gated_) return;
    x[0] = x[0] * x[2];
    x[1] = x[1] * x[3];
  }

  __device__ __forceinline__ void multiply_by_slopes(Floats (&x)[kPacks], const char* buffer, int lane) const {
    Pack<2> saved[kPacks];
    sm80::wait_for_copies<0>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPacks; ++i) sm90::load_four_matrices<false>(saved[i].words, buffer + place_of(16 * i, lane));
    __syncwarp();  // the next round's arrive there
    Floats pre[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) pre[i] = widen(saved[i], dtype_);
    function_.choose([&](const auto& function) {
#pragma unroll
      for (int i = 0; i < kPacks; ++i) x[i] = function(pre[i]).slope * x[i];
    });
  }

  /// What a lane names to move a pack as four matrices.
  __device__ static int place_of(int col, int lane) {
    return sm90::swizzled_offset(lane % 16, 2 * col + lane / 16 * 16);
  }

  template <int kFirst, int kEnd>
  __device__ __forceinline__ void write(char* buffer, int col, const Floats (&x)[kPacks], int lane) const {
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i)
      sm90::store_four_matrices(buffer + place_of(col + 16 * i, lane), narrow<2>(x[i], dtype_).words);
  }

  /// An interleaved gate leaves a lane one result of every four columns.
  __device__ __forceinline__ void write_singly(char* buffer, int col, const Floats (&x)[kPacks], int lane) const {
    const Pack<2> packs[2] = {narrow<2>(x[0], dtype_), narrow<2>(x[1], dtype_)};
#pragma unroll
    for (int i = 0; i < 2 * kPackSize; ++i) {
      const int offset = sm90::swizzled_offset(lane / 4 + i % 2 * 8, 2 * (col + i / 2 * 4 + lane % 4));
      *reinterpret_cast<uint16_t*>(buffer + offset) = packs[i / kPackSize].words[i % kPackSize / 2] >> i % 2 * 16;
    }
  }

  /// Calls `move(place in the buffer, place in aux)` for this lane's 16 bytes of four rows of a round.
  template <int kBuffers, class Move>
  __device__ __forceinline__ void for_aux(WarpOutput<kBuffers>& output, const Job& tile, int width, int round,
                                          const Move& move) const {
    const int lane = fresh_lane();
    const int halves = has_halves_ ? 1 : 0;  // as a shift
    const int in_tile = round * (kChunkCols >> halves) + lane % (8 >> halves) * 8;
    if (in_tile >= min(width >> halves, (n_ >> halves) - tile.col)) return;
    const int row = output.first_row(tile) + lane / 8;
    const int col = tile.col + in_tile + (has_halves_ && lane % 8 >= 4 ? n_ / 2 : 0);
    uint16_t* start = static_cast<uint16_t*>(aux_.data) + aux_.index(tile.d_batch, row, 0) + col;
#pragma unroll
    for (int i = 0; i < kChunkRows; i += 4) {
      if (row + i < tile.row_end)
        move(output.buffer(1) + sm90::swizzled_offset(lane / 8 + i, lane % 8 * 16), start + i * aux_.row_stride);
    }
  }

  template <int kBuffers>
  __device__ __forceinline__ void fetch_aux(WarpOutput<kBuffers>& output, const Job& tile, int width, int round) const {
    for_aux(output, tile, width, round, [](char* place, const uint16_t* source) { sm80::copy_chunk(place, source, 16); });
    sm80::commit_copies();
  }

  template <int kBuffers>
  __device__ __forceinline__ void store_aux(const Floats (&x)[kPacks], WarpOutput<kBuffers>& output, const Job& tile,
                                            int width, int round, int lane) const {
    write<0, kPacks>(output.buffer(1), 0, x, lane);
    __syncwarp();
    for_aux(output, tile, width, round, [](const char* place, uint16_t* target) {
      *reinterpret_cast<uint4*>(target) = *reinterpret_cast<const uint4*>(place);
    });
  }

  int n_;
  DType dtype_;
  bool has_aux_, is_gradient_, is_gated_, has_halves_, activates_last_;
  ActivationFunction function_;
  Stack aux_;
};

}  // namespace

void launch_fused(const Plan& plan, const Launch& launch) {
  if (plan.method == Method::plain) return launch_width<Plain, kFusedPlainWidths, Fused>(plan, launch);
  launch_width<BlockScales, kFusedScaleWidths, Fused>(plan, launch);
}

}  // namespace karat::kernels::pipeline
