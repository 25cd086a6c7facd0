// The scheduler of the pipelines: which tile of which product a block works on next. Plain C++, so
// tests can run it.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>

namespace karat::kernels::pipeline {

inline constexpr int kTileM = 128;
/// A step multiplies this many bytes of each row of A.
inline constexpr int kStepBytes = 128;
/// The largest cluster that every Hopper runs.
inline constexpr int kMostSharers = 8;

/// Rows of one group, as many as a cluster takes at once.
struct Panel {
  int group;
  int row;
  int row_end;
};

/// The terms of one group along k.
struct TermGroup {
  int first_term;
  int terms;
  int first_step;  ///< in the staged operands, where every group starts a step and has at least one
  int steps;
  int first_a_block;
  int first_b_block;
};

/// One tile of d, and the steps that it sums.
struct Job {
  int row;
  int row_end;  ///< rows from here on are not stored; it may be below `row`
  int col;
  int d_batch;
  int batch;  ///< of the operands that have more than one
  int term;   ///< terms below 0 read as zeros
  int steps;  ///< at least 1
};

enum class Walk : uint8_t {
  batches,
  summed,    ///< one d, whose steps run on from each batch into the next
  panels,    ///< rows grouped on the device
  k_splits,  ///< the steps dealt out evenly
  /// Terms grouped on the device, read in place. Batch b of the operands is the same matrix from term b on,
  /// and a group's first step starts below term 0, so that its last ends with the group.
  shifted_groups,
  staged_groups,
};

/// A cluster works on `cluster_size` tiles, one above the other, which share their tile of B. Or it has
/// `sharers` blocks, which each sum some steps of a single tile. Cluster c takes the jobs c, c + clusters,
/// ...
struct Schedule {
  Walk walk = Walk::batches;
  int tile_m = kTileM;  ///< or half of it, which leaves a warpgroup idle but makes twice the tiles
  int tile_n = 0;
  int cluster_size = 1;
  int sharers = 1;
  int clusters = 1;
  int band = 1;  ///< jobs sweep this many panels column by column, so that those in flight share L2
  int m = 0;
  int g = 1;
  int tiles_across = 0;
  int slabs = 1;   ///< products with panels of their own, times `splits`
  int splits = 1;  ///< parts of a sum that are added up afterwards
  int step_terms = 0;
  int steps = 0;  ///< in one batch
  bool d_has_batches = true;
  /// For a gate: a tile's first half has the columns from Job::col on, and its second those n / 2 further.
  bool pairs_halves = false;
  int* panel_count = nullptr;
  Panel* panels = nullptr;
  TermGroup* groups = nullptr;

  [[nodiscard]] __host__ __device__ int panel_rows() const { return tile_m * cluster_size; }
  [[nodiscard]] __host__ __device__ int blocks_per_cluster() const { return cluster_size * sharers; }
  [[nodiscard]] __host__ __device__ bool has_tables() const { return panels != nullptr || groups != nullptr; }
  [[nodiscard]] __host__ __device__ int count_panels() const {
    return walk == Walk::panels ? *panel_count : quotient(m + panel_rows() - 1, panel_rows());
  }
  [[nodiscard]] __host__ __device__ int count_jobs(int panels_down) const {
    return slabs * panels_down * tiles_across;
  }

  [[nodiscard]] __host__ __device__ Job job(int index, int rank, int panels_down) const {
    const int slab = quotient(index, panels_down * tiles_across);
    const int in_slab = index - slab * panels_down * tiles_across;
    const int top = quotient(in_slab, band * tiles_across) * band;
    const int in_band = in_slab - top * tiles_across;
    const int height = std::min(band, panels_down - top);
    const int across = quotient(in_band, height);
    const int down = top + in_band - across * height;
    const int product = quotient(slab, splits);
    const Panel panel = walk == Walk::panels ? panels[down] : Panel{product, down * panel_rows(), m};
    const int row = panel.row + (sharers > 1 ? 0 : rank * tile_m);
    Job job = {.row = row,
               .row_end = tile_m < kTileM ? std::min(panel.row_end, row + tile_m) : panel.row_end,
               .col = across * (pairs_halves ? tile_n / 2 : tile_n),
               .d_batch = walk == Walk::panels && d_has_batches ? panel.group : slab};
    choose_steps(job, panel.group, slab - product * splits, rank);
    return job;
  }

  /// Of a job whose sum is not split.
  [[nodiscard]] __host__ __device__ int group_of(const Job& job) const {
    return walk == Walk::panels ? job.batch : job.d_batch;
  }

  /// Moves `batch` and `term` on to the job's next step.
  __host__ __device__ void advance(Job& job) const {
    job.term += step_terms;
    if (job.term < steps * step_terms) return;
    job.term = 0;
    ++job.batch;
  }

 private:
  /// A small product waits for each division before its first load, and most of them are trivial.
  __host__ __device__ static int quotient(int x, int y) {
    if (x < y) return 0;
    return y == 1 ? x : static_cast<int>(static_cast<unsigned>(x) / static_cast<unsigned>(y));
  }

  __host__ __device__ void choose_steps(Job& job, int e, int split, int rank) const {
    if (walk == Walk::shifted_groups || walk == Walk::staged_groups) {
      const TermGroup& group = groups[e];
      const bool is_shifted = walk == Walk::shifted_groups;
      job.steps = group.steps;
      job.batch = is_shifted ? group.first_term : 0;
      job.term = is_shifted ? group.terms - group.steps * step_terms : group.first_step * step_terms;
      return;
    }
    int first = 0;
    int count = walk == Walk::summed ? g * steps : steps;
    if (walk == Walk::k_splits) deal(first, count, e, g);
    deal(first, count, split, splits);
    deal(first, count, rank, sharers);
    const int batches = quotient(first, steps);
    job.steps = std::max(count, 1);
    job.batch = walk == Walk::summed ? batches : e;
    job.term = count > 0 ? (first - batches * steps) * step_terms : -step_terms;
  }

  /// Narrows a range to one of `parts`, of which the first ones are longer by one.
  __host__ __device__ static void deal(int& first, int& count, int part, int parts) {
    if (parts == 1) return;
    const int each = count / parts;
    const int longer = count - each * parts;
    first += part * each + std::min(part, longer);
    count = each + (part < longer ? 1 : 0);
  }
};

}  // namespace karat::kernels::pipeline
