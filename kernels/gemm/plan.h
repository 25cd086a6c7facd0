// How a Product runs on tensor cores: its tiles, and what passes through the workspace.
//
//   list_groups    turns the group sizes, which stay on the device, into the scheduler's tables
//   widen_codes    multiplies out the codes and scales that tensor cores are to take as 16-bit numbers
//   stage_values   copies an operand that TMA or wgmma cannot take into a k-major one that they can
//   stage_scales   does the same for scales: f32, with one for each run of terms
//   sum_columns    adds up the codes of each column of B, for the zero points of A
//   (the pipeline)
//   finish_sums    adds up the parts of a split sum in a fixed order, and ends what the pipeline has left
//
// All but the pipeline is the same for Hopper and for mma.sync.
#pragma once

#include <array>
#include <numeric>

#include "gemm/product.h"
#include "gemm/schedule.h"

namespace karat::kernels::pipeline {

/// What the consumers do with a step.
enum class Method : uint8_t {
  plain,          ///< f16, bf16 or tf32
  block_scales,   ///< FP8 with a scale per step for each row, and for each block of columns
  column_scales,  ///< the same for each row and each column
  short_runs,     ///< the same for each kShortRun terms
  prenorm,        ///< bf16 times tf32, and the squares of A
  integers,       ///< i8, with scales that do not change along k
};

/// The columns of a tile that share a block scale. The blocks of B are a multiple of 64 wide.
constexpr int block_scale_columns(int tile_n) { return std::gcd(tile_n, 64); }
constexpr int block_scales_per_tile(int tile_n) { return tile_n / block_scale_columns(tile_n); }
inline constexpr int kShortRun = 32;
/// The four tensor maps of a group along k.
inline constexpr int kGroupMapBytes = 512;

/// Where the terms of staged operands come from. Each `segment` terms of a group share their scales, and are
/// followed by zeros up to `padded_segment`, so that no run of the tensor cores mixes scales.
struct TermMap {
  int segment = kStepBytes;
  int padded_segment = kStepBytes;
  int k = 0;
  int step_terms = 0;
  int g = 0;
  const TermGroup* groups = nullptr;
  /// Of k_packed operands, TMA can read the groups whose rows are aligned. Only the device knows which those
  /// are.
  bool has_groups_in_place = false;

  struct Source {
    TermGroup group;
    int term;   ///< within the group
    int count;  ///< of terms from there on that are not padding; may be negative
  };

  [[nodiscard]] __host__ __device__ int64_t staged_terms(int64_t terms) const {
    return terms + terms / segment * (padded_segment - segment);
  }

  [[nodiscard]] __host__ __device__ bool is_in_place(const TermGroup& group) const {
    const int aligned_terms = step_terms / (kStepBytes / 16);
    return has_groups_in_place && group.terms > 0 &&
           ((group.first_term | group.terms) & (aligned_terms - 1)) == 0;
  }

  [[nodiscard]] __host__ __device__ Source source_of(int staged_term) const {
    TermGroup group = {.terms = k};
    if (groups != nullptr) {
      int e = 0;
      for (int end = g; end - e > 1;) {
        const int middle = e + (end - e) / 2;
        (groups[middle].first_step * step_terms <= staged_term ? e : end) = middle;
      }
      group = groups[e];
    }
    const int local = staged_term - group.first_step * step_terms;
    const int within = local % padded_segment;
    const int term = local / padded_segment * segment + within;
    const int left = group.terms - term;
    return {group, term, segment == padded_segment ? left : std::min(left, segment - within)};
  }
};

/// An operand's scales as the pipeline reads them, in place or in the workspace.
struct ScaleSource {
  Stack stack;   ///< f32 [batch, row / block_rows, run of terms]
  int rows = 0;  ///< of the operand; a multiple of 4 if is_bulk
  int block_rows = 1;
  Reciprocal per_block;  ///< of block_rows
  bool is_staged = false;
  bool is_bulk = false;  ///< the copy engine can take a tile's scales in one piece; else a warp gathers them

  /// Unsigned coordinates take half the instructions.
  [[nodiscard]] __host__ __device__ const float* at(unsigned batch, unsigned block, unsigned run = 0) const {
    return static_cast<const float*>(stack.data) + stack.index(batch, block, run);
  }
};

/// A or B as the pipeline reads it.
struct Operand {
  Stack values;
  int batches = 1;
  bool is_k_major = true;
  bool is_staged = false;
  ScaleSource scales;
};

/// Whether a plan may split sums through the workspace, to keep more multiprocessors at work.
enum class Splitting : uint8_t { allowed, never };

/// What a pipeline does to its sums before it stores them.
struct Adjustment {
  float alpha = 1;
  float beta = 1;
  Stack bias;
  Stack zeros;
  int* column_sums = nullptr;  ///< of B's codes, if there are zeros

  [[nodiscard]] __host__ __device__ bool has_alpha_or_bias() const {
    return alpha != 1 || bias.data != nullptr;
  }
  [[nodiscard]] __host__ __device__ uint32_t zero_of(int row) const {
    return static_cast<const uint32_t*>(zeros.data)[zeros.index(0, row, 0)];
  }
};

struct Plan {
  Product product;
  Factor narrow[2];  ///< the codes and scales of A and of B, where `product` has them widened
  Method method = Method::plain;
  /// No scale changes along k, so the steps take scales of 1, and each finished sum its row's and column's.
  bool scales_last = false;
  Schedule schedule;
  int panel_capacity = 0;
  TermMap terms;
  void* group_maps = nullptr;  ///< kGroupMapBytes for each group, if terms.has_groups_in_place
  Operand a, b;
  bool fuses = false;   ///< the pipeline applies the activation
  bool defers = false;  ///< the pipeline leaves f32 sums to finish_sums
  Adjustment adjustment;
  Stack c, d, squares;  ///< the pipeline's own: in the workspace if it defers
  int d_batches = 1;
  size_t workspace_bytes = 0;

  [[nodiscard]] int run_terms() const { return method == Method::short_runs ? kShortRun : kStepBytes; }
  [[nodiscard]] bool has_tables() const { return schedule.has_tables(); }
  /// Whether the Hopper pipeline could work on the transpose of d.
  [[nodiscard]] bool can_transpose() const;
};

/// The work that a schedule has to spread, as far as the host knows it.
struct Load {
  int64_t products;
  int64_t rows;
  int64_t n;
  int64_t steps;

  bool operator==(const Load&) const = default;
};

/// Gives the plan's schedule with its tiles, band and splits, and with the clusters that can run at once. The
/// operands have their places by then.
using ChooseTiles = Schedule (*)(const Plan& plan, const Load& load, int sms, bool may_split);
Schedule choose_hopper_tiles(const Plan& plan, const Load& load, int sms, bool may_split);

/// What a plan has to know of the kernels that it is for.
struct Target {
  ChooseTiles choose_tiles = choose_hopper_tiles;
  bool has_tma = true;  ///< without it, an operand's contiguous axis has to be a multiple of 16 bytes long
  bool can_fuse = true;
};

/// Why the pipeline cannot take the product, or null if it can.
const char* declines(const Product& given);
/// For `sms` multiprocessors. Without a workspace, only the sizes are of use.
Plan make_plan(const Product& given, const Launch& launch, int sms, Splitting splitting = Splitting::allowed,
               const Target& target = {});

/// Each does nothing if the plan has no need of it.
void list_groups(const Plan& plan, const Launch& launch);
void widen_codes(const Plan& plan, const Launch& launch);
void stage_values(const Plan& plan, const Launch& launch);
void stage_scales(const Plan& plan, const Launch& launch);
void sum_columns(const Plan& plan, const Launch& launch);
void finish_sums(const Plan& plan, const Launch& launch);

/// All that comes before the pipeline.
inline void stage(const Plan& plan, const Launch& launch) {
  for (const auto step : {list_groups, widen_codes, stage_values, stage_scales, sum_columns})
    step(plan, launch);
}

}  // namespace karat::kernels::pipeline
