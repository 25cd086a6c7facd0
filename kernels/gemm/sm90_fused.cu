// The instances of the Hopper pipeline that apply an activation, for 16-bit results without c.
//
// Code for each of 128 accumulators would be too long. So a warp's sums pass through its two buffers in
// rounds, 32 columns from each half of the tile. A lane then takes two packs in each of two rows. The tensor
// cores wait meanwhile, so it makes each choice once for all four.
#include "activation/functions.cuh"
#include "gemm/sm90_multipliers.cuh"

namespace karat::kernels::pipeline {
namespace {

class Fused {
 public:
  static constexpr bool kMayPair = true;

  explicit Fused(const Plan& plan)
      : d_(plan.product.d),
        aux_(plan.product.aux),
        n_(static_cast<int>(plan.product.n)),
        is_gradient_(plan.product.finish == Finish::gradient),
        is_gated_(plan.product.is_gated()),
        has_halves_(plan.product.gates_halves()),
        activates_last_(plan.product.activation.layout == GateLayout::act_last),
        function_(plan.product.activation) {}

  template <int kBuffers, int kCount>
  __device__ __forceinline__ void store(WarpOutput<kBuffers>& output, float (&sums)[kCount], const Job& tile,
                                        int first_row) const {
    static_assert(kBuffers >= 2 && kCount % kColumns == 0);
    if (first_row >= tile.row_end) return;
    const int lane = fresh_lane();
    char* buffers = output.buffers();
    Part part = part_of(tile, first_row, kCount, lane);
    // A round is named by a bit: its number would become a run-time index, and move the sums to local memory.
#pragma unroll 1
    for (unsigned round_bit = 1; round_bit < 1 << kCount / kColumns; round_bit *= 2) {
      Pack<2> saved[4] = {};
      if (is_gradient_) part.for_each([&](int i, int row, int col) { saved[i] = *part.aux.at(row, col); });
#pragma unroll
      for (int round = 0; round < kCount / kColumns; ++round) {
        if ((round_bit >> round & 1) == 0) continue;
        write(buffers, sums + round * kColumns / 2, lane);
        write(buffers + kChunkBytes, sums + (kCount + round * kColumns) / 2, lane);
      }
      __syncwarp();
      finish(part, saved, [&](int i) { return read(buffers, lane / 4 + i % 2 * 8, part.packs[i / 2]); });
      __syncwarp();  // the next round overwrites the buffers
      for (int& col : part.cols) col += kColumns;
    }
  }

 private:
  static constexpr int kColumns = sm90::kSwizzleBytes / sizeof(float);
  static constexpr int kPacks = kColumns / kPackSize;

  /// A lane's two rows of a tensor, which are eight apart.
  struct Rows {
    uint16_t* upper;
    int64_t distance;

    __device__ Rows(const Stack& stack, int batch, int row)
        : upper(static_cast<uint16_t*>(stack.data) + stack.index(batch, row, 0)),
          distance(8 * stack.row_stride) {}

    [[nodiscard]] __device__ Pack<2>* at(int row, int col) const {
      return reinterpret_cast<Pack<2>*>(upper + row * distance + col);
    }
  };

  /// A lane's part of a round. Its pack 2j + row is in that row, from column cols[j] on.
  struct Part {
    Rows d, aux;
    int rows;      ///< from its upper one to the end of the job
    int packs[2];  ///< counted through both buffers
    int cols[2], ends[2];

    /// Calls `visit(pack, row, column)` for those of the first kVisited packs that lie in the product.
    template <int kVisited = 4, class Visit>
    __device__ __forceinline__ void for_each(const Visit& visit) const {
#pragma unroll
      for (int i = 0; i < kVisited; ++i) {
        if (i % 2 * 8 < rows && cols[i / 2] < ends[i / 2]) visit(i, i % 2, cols[i / 2]);
      }
    }
  };

  /// Under a gate, a row's two packs belong together: they are neighbours, or lie n / 2 apart.
  [[nodiscard]] __device__ Part part_of(const Job& tile, int first_row, int half_width, int lane) const {
    const int row = first_row + lane / 4;
    Part part = {{d_, tile.d_batch, row}, {aux_, tile.d_batch, row}, tile.row_end - row};
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int pack = part.packs[j] = is_gated_ && !has_halves_ ? lane % 4 * 2 + j : lane % 4 + j * kPacks;
      part.cols[j] =
          tile.col + pack / kPacks * (has_halves_ ? n_ / 2 : half_width) + pack % kPacks * kPackSize;
      part.ends[j] = has_halves_ && j == 0 ? n_ / 2 : n_;
    }
    return part;
  }

  __device__ __forceinline__ static void write(char* buffer, const float* sums, int lane) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 2) {
      const int offset = sm90::swizzled_offset(lane / 4 + i % 4 * 4, (i / 4 * 8 + lane % 4 * 2) * 4);
      *reinterpret_cast<float2*>(buffer + offset) = {sums[i], sums[i + 1]};
    }
  }

  __device__ __forceinline__ static Floats read(const char* buffers, int row, int pack) {
    const auto quad = [&](int byte) {
      return *reinterpret_cast<const float4*>(buffers + pack / kPacks * kChunkBytes +
                                              sm90::swizzled_offset(row, pack % kPacks * 32 + byte));
    };
    const float4 low = quad(0), high = quad(16);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  /// `pre(i)` reads pack i.
  template <class Read>
  __device__ __forceinline__ void finish(const Part& part, const Pack<2> (&saved)[4], const Read& pre) const {
    const auto put = [&](const Rows& rows, int row, int col, const Floats& values) {
      *rows.at(row, col) = narrow<2>(values, d_.dtype);
    };
    if (is_gradient_) {
      return part.for_each([&](int i, int row, int col) {
        put(part.d, row, col, function_(widen(saved[i], d_.dtype)).slope * pre(i));
      });
    }
    if (aux_.data != nullptr)
      part.for_each([&](int i, int row, int col) { put(part.aux, row, col, pre(i)); });
    if (!is_gated_)
      return part.for_each([&](int i, int row, int col) { put(part.d, row, col, function_(pre(i)).value); });
    part.for_each<2>([&](int i, int row, int col) {
      const Floats first = pre(i), second = pre(i + 2);
      const GatePair pair = !has_halves_      ? deinterleaved(first, second)
                            : activates_last_ ? GatePair{second, first}
                                              : GatePair{first, second};
      put(part.d, row, has_halves_ ? col : col / 2, function_.gated(pair.a, pair.g));
    });
  }

  Stack d_, aux_;
  int n_;
  bool is_gradient_, is_gated_, has_halves_, activates_last_;
  ActivationFunction function_;
};

}  // namespace

void launch_fused(const Plan& plan, const Launch& launch) {
  if (plan.method == Method::plain) return launch_width<Plain, kFusedPlainWidths, Fused>(plan, launch);
  launch_width<BlockScales, kFusedScaleWidths, Fused>(plan, launch);
}

}  // namespace karat::kernels::pipeline
