// The warps that fill the stages of the streaming 4-bit product.
#pragma once

#include "gemm/streaming_problem.cuh"

namespace karat::kernels::streaming {

/// A loading warp. Boxes come by TMA where they can, and else by cp.async, as the runs always do. Zeros stand
/// for all beyond n and k, and for absent zero points.
template <int kRuns>
class Loader {
 public:
  __device__ Loader(const Problem& p, const Tile& tile) : p_(p), plan_(p.plan), tile_(tile) {
    // Each lane copies one word of a Run.
    const bool is_scale = lane() < 16;
    const int shift = is_scale ? 1 : p.w.zero.dtype == DType::i32 ? 3 : 2;  // from words to columns
    const int across = lane() % 16 << shift, col = tile.first_col + across;
    const bool has_word = (is_scale || p.w.zero.data != nullptr) && across < kWarpCols;
    word_cols_ = has_word ? static_cast<int>(p.w.n) - col : 0;
    word_pitch_ = is_scale ? p.scale_pitch : p.zero_pitch;
    strip_bytes_ = 4 * kWarpCols >> shift;
    word_ = static_cast<const char*>(is_scale ? p.w.scale.data : p.w.zero.data) + int64_t{4} * (col >> shift);
  }

  __device__ __forceinline__ void request(int stage, int term) const {
    const int start = stage * plan_.stage_bytes;
    sm90::Barrier& full = barriers_of(plan_, stage).full;
#if __CUDA_ARCH__ >= 900
    if (p_.has_maps) {
      load_boxes(start, term, full);
    } else
#endif
    {
      copy_boxes(start, term);
    }
    copy_runs(start, term);
    full.arrive_after_copies();
  }

 private:
#if __CUDA_ARCH__ >= 900
  __device__ __forceinline__ void load_boxes(int start, int term, sm90::Barrier& full) const {
    if (!sm90::is_elected()) return;
    full.arrive_expecting(plan_.runs_offset);
    sm90::load_box(shared_at<char>(start), p_.code_map, {tile_.first_col / kWarpCols, term >> 3, 0}, full);
    sm90::load_box(shared_at<char>(start + a_boxes(plan_)), p_.a_map, {term >> 6, tile_.first_row, 0}, full);
  }
#endif

  __device__ __forceinline__ void copy_boxes(int start, int first_term) const {
    const int own = lane(), byte = own % 8 * 16, k = static_cast<int>(p_.w.k);
    const int col = tile_.first_col + own % 8 * 4, term = first_term + own / 8 * kCodesPerWord;
    const char* codes =
        static_cast<const char*>(p_.w.code.data) + (term >> 3) * p_.code_pitch + int64_t{4} * col;
#pragma unroll 1
    for (int strip = 0; strip < plan_.strips; ++strip, codes += sm90::kSwizzleBytes) {
      const int terms = col + strip * kWarpCols < static_cast<int>(p_.w.n) ? k - term : 0;
#pragma unroll
      for (int step = 0; step < kChunkSteps; ++step) {
        sm80::copy_whole_chunk(
            shared_at<char>(start + strip * kCodeBoxBytes + sm90::swizzled_offset(4 * step + own / 8, byte)),
            codes + 4 * step * p_.code_pitch, step * kStepTerms < terms);
      }
    }
    const int box = start + a_boxes(plan_) + own % 16 / 8 * plan_.halves * kBoxAlignment;
    const int a_term = first_term + own % 16 * kCodesPerWord, rows = a_term < k ? tile_.rows - own / 16 : 0;
    const char* terms = p_.a.row(tile_.first_row + own / 16).start + int64_t{2} * a_term;
#pragma unroll 1
    for (int half = 0; half < plan_.halves; ++half) {
#pragma unroll
      for (int row = 0; row < 8; row += 2, terms += 2 * p_.a.row_bytes) {
        sm80::copy_whole_chunk(
            shared_at<char>(box + half * kBoxAlignment + sm90::swizzled_offset(row + own / 16, byte)), terms,
            8 * half + row < rows);
      }
    }
  }

  __device__ __forceinline__ void copy_runs(int start, int first_term) const {
    constexpr int kRunTerms = kChunkTerms / kRuns;
    const char* sources[kRuns];
    int cols[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const unsigned term = first_term + run * kRunTerms;
      sources[run] = word_ + p_.runs_per_group.into(term / kRunTerms).quotient * word_pitch_;
      cols[run] = term < static_cast<unsigned>(p_.w.k) ? word_cols_ : 0;
    }
    Run* target = shared_at<Run>(start + word_at_);
#pragma unroll 1
    for (int strip = 0; strip < plan_.strips; ++strip, target += kRuns) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        sm80::copy_float(*reinterpret_cast<float*>(target + run), sources[run],
                         strip * kWarpCols < cols[run]);
        sources[run] += strip_bytes_;
      }
    }
  }

  const Problem& p_;
  const Plan& plan_;
  const Tile& tile_;
  const char* word_;
  int64_t word_pitch_;
  int word_cols_;  ///< from this lane's word to n, if it has one
  int strip_bytes_;
  int word_at_ = plan_.runs_offset + lane() * int{sizeof(float)};
};

/// Loading warp `warp` serves every fourth team. A team without a chunk in the last round gets an empty
/// stage, which keeps all rings in step.
template <int kRuns>
__device__ __forceinline__ void load_tile(const Problem& p, const Tile& tile, int warp, Lap& lap) {
  const Plan& plan = p.plan;
  const Loader<kRuns> loader(p, tile);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int round = 0; round < static_cast<int>(p.w.k); round += tile.round_terms, lap.advance(plan)) {
#pragma unroll 1
    for (int team = warp; team < plan.teams; team += kLoadingWarps) {
      const int stage = lap.stage * plan.teams + team, term = round + first_term_of(plan, tile, team);
      StageBarriers& barriers = barriers_of(plan, stage);
      wait(barriers.empty, lap.parity ^ 1);
      __syncwarp();
      if (term < static_cast<int>(p.w.k)) {
        loader.request(stage, term);
      } else {
        barriers.full.arrive();
        if (p.has_maps && lane() == 0) barriers.full.arrive();
      }
    }
  }
  sm80::commit_copies();
  sm80::wait_for_copies<0>();
}

}  // namespace karat::kernels::streaming
