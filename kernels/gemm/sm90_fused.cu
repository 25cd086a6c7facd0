// The instances of the Hopper pipeline that apply an activation.
//
// Code for each of 128 accumulators would be too long. So a warp's sums pass through its two buffers in
// rounds, 32 columns from each half of the tile, and a loop hands them to the Finisher in strips.
#include "gemm/epilogue.cuh"
#include "gemm/sm90_multipliers.cuh"

namespace karat::kernels::pipeline {
namespace {

class Fused {
 public:
  static constexpr bool kMayPair = true;

  explicit Fused(const Plan& plan) : finisher_(plan.product) {}

  template <int kBuffers, int kCount>
  __device__ __forceinline__ void store(WarpOutput<kBuffers>& output, float (&sums)[kCount], const Job& tile,
                                        int first_row) const {
    static_assert(kBuffers >= 2 && kCount % kColumns == 0);
    if (first_row >= tile.row_end) return;
    const int lane = fresh_lane();
    char* buffers = output.buffers();
    // A round is named by a bit: its number would become a run-time index, and move the sums to local memory.
    unsigned round_bit = 1;
#pragma unroll 1
    for (int col = 0; col < kCount; col += kColumns, round_bit *= 2) {
#pragma unroll
      for (int round = 0; round < kCount / kColumns; ++round) {
        if ((round_bit >> round & 1) == 0) continue;
        write(buffers, sums + round * kColumns / 2, lane);
        write(buffers + kChunkBytes, sums + (kCount + round * kColumns) / 2, lane);
      }
      __syncwarp();
      finish_round(buffers, tile, first_row, tile.col + col, kCount, lane);
      __syncwarp();  // the next round overwrites the buffers
    }
  }

 private:
  static constexpr int kColumns = sm90::kSwizzleBytes / sizeof(float);

  __device__ __forceinline__ static void write(char* buffer, const float* sums, int lane) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 2) {
      const int offset = sm90::swizzled_offset(lane / 4 + i % 4 * 4, (i / 4 * 8 + lane % 4 * 2) * 4);
      *reinterpret_cast<float2*>(buffer + offset) = {sums[i], sums[i + 1]};
    }
  }

  __device__ __forceinline__ static Floats read(const char* buffer, int row, int pack) {
    const auto quad = [&](int byte) {
      return *reinterpret_cast<const float4*>(buffer + sm90::swizzled_offset(row, 32 * pack + byte));
    };
    const float4 low = quad(0), high = quad(16);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  /// The buffers hold the columns from `col` on, and those from `half_width` further on in the tile.
  __device__ __forceinline__ void finish_round(const char* buffers, const Job& tile, int first_row, int col,
                                               int half_width, int lane) const {
    const bool is_gated = finisher_.is_gated();
    const bool is_interleaved = is_gated && finisher_.is_interleaved();
#pragma unroll 1
    for (int turn = 0; turn < (is_gated ? 2 : 4); ++turn) {
      const int row = lane / 4 + turn % 2 * 8;
      const int half = is_interleaved ? lane / 2 % 2 : turn / 2;
      const int pack = is_interleaved ? lane % 2 * 2 : lane % 4;
      const int first = (col + half * half_width + pack * kPackSize) >> (is_interleaved ? 1 : 0);
      if (first_row + row >= tile.row_end || first >= finisher_.items()) continue;
      const char* buffer = buffers + half * kChunkBytes;
      const Floats sums = read(buffer, row, pack);
      Floats partners = {};
      if (is_gated)
        partners = read(is_interleaved ? buffer : buffer + kChunkBytes, row, pack + is_interleaved);
      finisher_.finish<Tensors::aligned>({tile.d_batch, first_row + row, first, kPackSize}, sums, partners);
    }
  }

  Finisher finisher_;
};

}  // namespace

void launch_fused(const Plan& plan, const Launch& launch) {
  if (plan.method == Method::plain) return launch_width<Plain, kFusedPlainWidths, Fused>(plan, launch);
  launch_width<BlockScales, kFusedScaleWidths, Fused>(plan, launch);
}

}  // namespace karat::kernels::pipeline
