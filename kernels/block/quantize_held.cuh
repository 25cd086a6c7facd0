// Quantises rows that teams hold in registers, in blocks that are a whole row or lie in neighbouring lanes.
#pragma once

#include "block/quantize.cuh"
#include "common/held_packs.cuh"
#include "common/overlap.cuh"

namespace karat::kernels {

/// A kernel argument.
class HeldQuantizer {
 public:
  explicit HeldQuantizer(const BlockQuantizeArgs& args)
      : quantizer_(args),
        has_lane_blocks_(cuts_rows(args)),
        blocks_across_(static_cast<unsigned>(count_blocks(args.q, args.block)[1])) {}

  static bool cuts_rows(const BlockQuantizeArgs& args) {
    return has_lane_blocks(args) && args.block.n < args.q.shape[1];
  }

  template <class Packs>
  static const char* declines(const BlockQuantizeArgs& args, int most_threads) {
    const int64_t cols = args.q.shape[1];
    if (const char* reason = Packs::declines(args.q)) return reason;
    if (has_lane_blocks(args)) return nullptr;
    if (args.block.m != 1 || (args.block.n > 0 && args.block.n < cols))
      return "a block must be one row, or a power of two from 16 to 256 of its elements";
    return cols <= int64_t{most_threads} * kHeldPacks * kPackSize ? nullptr
                                                                  : "a row does not fit in registers";
  }

  template <class Packs>
  static int64_t fewest_threads(const BlockQuantizeArgs& args) {
    return std::max<int64_t>(cuts_rows(args) ? args.block.n / kPackSize : 1, Packs::kFewestThreads);
  }

  /// The whole block has to call it. `scratch` is for team_reduce. A pack that the row ends in has zeros
  /// after it.
  template <class Packs>
  __device__ __forceinline__ void store(const Packs& packs, Floats (&values)[kHeldPacks],
                                        float* scratch) const {
    float maxima[kHeldPacks], factors[kHeldPacks];
#pragma unroll
    for (int k = 0; k < kHeldPacks; ++k) {
      float largest = 0;
#pragma unroll
      for (const float value : values[k].values) largest = fmaxf(largest, fabsf(value));
      maxima[k] = packs.inside(k) != 0 ? largest : 0;
    }
    if (has_lane_blocks_) {
      const ScaleMatrix& scales = quantizer_.scales;
      char* scale_row = scales.row_start(packs.row());
      quantizer_.settle_lane_blocks(maxima, factors, [&](int k, float scale) {
        const unsigned block = packs.col(k) >> quantizer_.log2_block_n;
        if (packs.row() < static_cast<unsigned>(quantizer_.rows) && block < blocks_across_)
          scales.store(scale_row + scales.col_offset(block), scale);
      });
    } else {
      const float own = fmaxf(fmaxf(maxima[0], maxima[1]), fmaxf(maxima[2], maxima[3]));
      const float amax = team_reduce(own, Max{}, 0, scratch);
      const float factor = quantizer_.settle_scale(packs.row(), 0, amax, threadIdx.x == 0);
#pragma unroll
      for (float& each : factors) each = factor;
    }
    quantizer_.q.store(packs, values, factors);
  }

 private:
  Quantizer quantizer_;
  bool has_lane_blocks_;
  unsigned blocks_across_;
};

/// `source(packs, values)` gives the values of a thread's Source::Packs, within the registers that
/// Source::kMostThreads leave it.
template <class Source>
struct HeldQuantization {
  Source source;
  HeldQuantizer quantizer;
  HeldTiling tiling;
};

template <class Source>
__global__ void __launch_bounds__(Source::kMostThreads, 1)
    quantize_held_kernel(const __grid_constant__ HeldQuantization<Source> p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  p.tiling.template for_each<typename Source::Packs>([&](const typename Source::Packs& packs) {
    Floats values[kHeldPacks];
    p.source(packs, values);
    p.quantizer.store(packs, values, shared_memory<float>());
  });
}

/// For arguments that HeldQuantizer does not decline.
template <class Source>
void launch_quantize_held(const Source& source, const BlockQuantizeArgs& args, const Launch& launch) {
  clear_scale_padding(args, launch);
  using Packs = typename Source::Packs;
  const int64_t fewest = HeldQuantizer::fewest_threads<Packs>(args);
  const HeldTiling tiling =
      HeldQuantizer::cuts_rows(args) ? HeldTiling::in_segments(args.q, fewest) : HeldTiling(args.q, fewest);
  launch_overlapped(quantize_held_kernel<Source>, tiling.grid<Packs>(launch), launch,
                    HeldQuantization<Source>{source, HeldQuantizer(args), tiling});
}

}  // namespace karat::kernels
