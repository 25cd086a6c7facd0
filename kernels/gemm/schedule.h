// The scheduler of the pipelines: which tile of which product a block works on next. Plain C++, so
// tests can run it.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <bit>
#include <cstdint>

namespace karat::kernels::pipeline {

inline constexpr int kTileM = 128;
/// A step multiplies this many bytes of each row of A.
inline constexpr int kStepBytes = 128;
/// The largest cluster that every Hopper runs.
inline constexpr int kMostSharers = 8;

/// Divides numbers from 0 to 2^31 - 1 by a multiplication. A small product waits for its first job, and each
/// real division would add about 0.1 us to that.
class Reciprocal {
 public:
  Reciprocal() = default;
  explicit Reciprocal(uint32_t divisor)
      : shift_(std::bit_width(divisor - 1)),
        factor_(static_cast<uint32_t>((((uint64_t{1} << shift_) - divisor) << 32) / divisor + 1)) {}

  [[nodiscard]] __host__ __device__ int times(int x) const {
    const auto bits = static_cast<uint32_t>(x);
    return static_cast<int>((static_cast<uint32_t>(uint64_t{bits} * factor_ >> 32) + bits) >> shift_);
  }

 private:
  uint32_t shift_ = 0;
  uint32_t factor_ = 1;
};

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
  int col;      ///< may lie beyond d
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

/// A cluster works on two tiles: one above the other, which share their tile of B, or side by side, which
/// share their tile of A. Or it has `sharers` blocks, which each sum some steps of a single tile. Cluster c
/// takes the jobs c, c + clusters, ...
struct Schedule {
  Walk walk = Walk::batches;
  bool d_has_batches = true;
  /// For a gate: a tile's first half has the columns from Job::col on, and its second those n / 2 further.
  bool pairs_halves = false;
  /// The operands trade places, so that the tile's many widths divide m. Rows here are then columns of d.
  bool is_transposed = false;
  int tile_m = kTileM;  ///< or half of it, which leaves a warpgroup idle but makes twice the tiles
  int tile_n = 0;
  int cluster_height = 1;  ///< this or the width may be 2
  int cluster_width = 1;
  int sharers = 1;
  int clusters = 1;
  int band = 1;  ///< jobs sweep this many panels column by column, so that those in flight share L2
  int m = 0;
  int g = 1;
  int tiles_across = 0;  ///< counting those side by side in a cluster as one
  int slabs = 1;         ///< products with panels of their own, times `splits`
  int splits = 1;        ///< parts of a sum that are added up afterwards
  int step_terms = 0;
  int steps = 0;  ///< in one batch
  /// From prepare(). Where rows are grouped on the device, there is one slab and the panels are unknown.
  int slab_panels = 0;
  Reciprocal per_slab, per_band, per_height, per_last_height, per_split, per_part;
  int* panel_count = nullptr;
  Panel* panels = nullptr;
  TermGroup* groups = nullptr;

  /// Comes between choosing the tiles and asking for jobs.
  void prepare() {
    slab_panels = walk == Walk::panels ? 0 : (m - 1) / panel_rows() + 1;
    per_slab = Reciprocal(slab_panels > 0 ? slab_panels * tiles_across : uint32_t{1} << 31);
    per_band = Reciprocal(band * tiles_across);
    per_height = Reciprocal(band);
    per_last_height = Reciprocal(std::max(slab_panels % band, 1));
    per_split = Reciprocal(splits);
    per_part = Reciprocal(splits * sharers);
  }

  [[nodiscard]] __host__ __device__ int panel_rows() const { return tile_m * cluster_height; }
  [[nodiscard]] __host__ __device__ int blocks_per_cluster() const {
    return cluster_height * cluster_width * sharers;
  }
  [[nodiscard]] __host__ __device__ bool has_partners() const { return cluster_height + cluster_width > 2; }
  [[nodiscard]] __host__ __device__ bool has_tables() const { return walk == Walk::panels || groups_terms(); }
  [[nodiscard]] __host__ __device__ int count_panels() const {
    return walk == Walk::panels ? *panel_count : slab_panels;
  }
  [[nodiscard]] __host__ __device__ int count_jobs(int panels_down) const {
    return slabs * panels_down * tiles_across;
  }

  /// Whether all jobs are of one dense product, and no sum is split through the workspace.
  [[nodiscard]] __host__ __device__ bool is_single() const { return walk == Walk::batches && slabs == 1; }

  /// kIsSingle promises is_single(), which saves three quarters of the instructions.
  template <bool kIsSingle = false>
  [[nodiscard]] __host__ __device__ Job job(int index, int rank, int panels_down) const {
    const bool has_panels = !kIsSingle && walk == Walk::panels;
    const int slab = kIsSingle ? 0 : per_slab.times(index);
    const int in_slab = index - slab * panels_down * tiles_across;
    const int top = per_band.times(in_slab) * band;
    const int in_band = in_slab - top * tiles_across;
    const int height = std::min(band, panels_down - top);
    int across = height == band ? per_height.times(in_band) : per_last_height.times(in_band);
    if (has_panels && height < band) across = in_band / height;
    const int down = top + in_band - across * height;
    const int product = per_split.times(slab);
    const Panel panel = has_panels ? panels[down] : Panel{product, down * panel_rows(), m};
    const int row = panel.row + (rank & (cluster_height - 1)) * tile_m;
    Job job = {
        .row = row,
        .row_end = tile_m < kTileM ? std::min(panel.row_end, row + tile_m) : panel.row_end,
        .col = (across * cluster_width + (rank & (cluster_width - 1))) * (tile_n >> (pairs_halves ? 1 : 0)),
        .d_batch = has_panels && d_has_batches ? panel.group : slab};
    const int part = (slab - product * splits) * sharers + (sharers > 1 ? rank : 0);
    if constexpr (kIsSingle) {
      job.steps = steps;
      deal(job.term, job.steps, part, sharers, per_part.times(steps));
      job.term *= step_terms;
    } else {
      choose_steps(job, panel.group, part);
    }
    return job;
  }

  /// Of a job whose sum is not split.
  [[nodiscard]] __host__ __device__ int group_of(const Job& job) const {
    return walk == Walk::panels ? job.batch : job.d_batch;
  }

  /// Moves `batch` and `term` on to the job's next step, and returns whether that is a batch's first.
  __host__ __device__ bool advance(Job& job) const {
    job.term += step_terms;
    if (job.term < steps * step_terms) return false;
    job.term = 0;
    ++job.batch;
    return true;
  }

 private:
  [[nodiscard]] __host__ __device__ bool groups_terms() const {
    return walk == Walk::shifted_groups || walk == Walk::staged_groups;
  }

  /// For one of the splits * sharers parts of product e's sum.
  __host__ __device__ void choose_steps(Job& job, int e, int part) const {
    if (groups_terms()) {
      const TermGroup& group = groups[e];
      const bool is_shifted = walk == Walk::shifted_groups;
      job.steps = group.steps;
      job.batch = is_shifted ? group.first_term : 0;
      job.term = is_shifted ? group.terms - group.steps * step_terms : group.first_step * step_terms;
      return;
    }
    int first = 0;
    int count = walk == Walk::summed ? g * steps : steps;
    if (walk == Walk::k_splits) deal(first, count, e, g, count / g);
    deal(first, count, part, splits * sharers, per_part.times(count));
    const int batches = first < steps ? 0 : first / steps;
    job.steps = std::max(count, 1);
    job.batch = walk == Walk::summed ? batches : e;
    job.term = count > 0 ? (first - batches * steps) * step_terms : -step_terms;
  }

  /// Narrows a range to one of `parts`, of which the first ones are longer than `each` by one.
  __host__ __device__ static void deal(int& first, int& count, int part, int parts, int each) {
    const int longer = count - each * parts;
    first += part * each + std::min(part, longer);
    count = each + (part < longer ? 1 : 0);
  }
};

}  // namespace karat::kernels::pipeline
