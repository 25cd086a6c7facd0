// What the Hopper pipeline is told of a Plan. A and B are as the schedule sees them, so a transposed one
// swaps them.
#pragma once

#include "gemm/sm90_output.cuh"

namespace karat::kernels::pipeline {

/// The first lines of each of an operand's rows. Memory would idle until the first jobs are found, so the
/// blocks together bring these into L2 meanwhile.
struct Head {
  static constexpr int kLineBytes = 64;
  static constexpr int kLinesPerBlock = 6 * kWarpSize;

  const char* first = nullptr;
  uint32_t pitch = 0;
  uint32_t rows = 0;
  uint32_t row_bytes = 0;
  uint32_t shift = 0;  ///< a row has 2^shift lines here

  /// At most `lines` of them.
  static Head of(const Operand& operand, int64_t lines) {
    const Stack& values = operand.values;
    const int size = size_of(values.dtype);
    const int64_t rows = operand.is_k_major ? values.rows : values.cols;
    const int64_t row_bytes = (operand.is_k_major ? values.cols : values.rows) * size;
    const int64_t pitch = (operand.is_k_major ? values.row_stride : values.col_stride) * size;
    if (operand.is_staged || rows > lines || std::max(pitch, row_bytes) > INT_MAX) return {};
    const auto each =
        static_cast<uint64_t>(std::min(lines / rows, 2 * ceil_div<int64_t>(row_bytes, kLineBytes) - 1));
    return {static_cast<const char*>(values.data), static_cast<uint32_t>(pitch), static_cast<uint32_t>(rows),
            static_cast<uint32_t>(row_bytes), static_cast<uint32_t>(std::bit_width(each) - 1)};
  }

  __device__ void prefetch(uint32_t line) const {
    const uint32_t row = line >> shift;
    const uint32_t byte = (line - (row << shift)) * kLineBytes;
    if (row < rows && byte < row_bytes) sm80::prefetch_address(first + uint64_t{row} * pitch + byte);
  }
};

/// A small product waits for each line of its arguments that it touches, so what all need comes first.
struct Problem {
  Head heads[2];
  Schedule schedule;
  Input a, b;
  bool has_one_batch;  ///< in each job
  bool scales_last;
  bool has_column_scales;  ///< among those
  bool loads_scales;
  bool has_bias;
  bool has_alpha_or_bias;
  uint8_t gathering_lanes;        ///< of the warp that loads scales
  const OperandMaps* group_maps;  ///< Plan::group_maps, which stand in for `maps`
  Output output;
  ScaleSource scales[2];
  Adjustment adjustment;
  Stack squares;
  OperandMaps maps;
  CUtensorMap d_map;

  [[nodiscard]] __device__ int arrivals_per_stage() const { return loads_scales ? 2 + gathering_lanes : 1; }
};

/// All but `gathering_lanes`.
inline Problem describe(const Plan& plan) {
  const Schedule& schedule = plan.schedule;
  const Operand& a = schedule.is_transposed ? plan.b : plan.a;
  const Operand& b = schedule.is_transposed ? plan.a : plan.b;
  Problem problem = {.schedule = schedule,
                     .has_one_batch = schedule.walk != Walk::summed,
                     .scales_last = plan.scales_last,
                     .has_column_scales = b.scales.stack.row_stride != 0,
                     .loads_scales = plan.product.is_scaled && !plan.scales_last,
                     .has_bias = plan.adjustment.bias.data != nullptr,
                     .has_alpha_or_bias = plan.adjustment.has_alpha_or_bias(),
                     .group_maps = static_cast<const OperandMaps*>(plan.group_maps),
                     .scales = {a.scales, b.scales},
                     .adjustment = plan.adjustment,
                     .squares = plan.squares};
  problem.output = Output::of(plan, problem.d_map);
  if (schedule.is_single() && schedule.count_jobs(schedule.slab_panels) == schedule.clusters) {
    const int lines = schedule.clusters * schedule.blocks_per_cluster() * Head::kLinesPerBlock;
    problem.heads[0] = Head::of(b, lines);
    problem.heads[1] = Head::of(a, lines);
  }
  const int n = problem.output.n, width = schedule.tile_n;
  // Only the device knows where groups end. Theirs is a guess that covers most small ones.
  const int a_edge = schedule.walk == Walk::panels
                         ? 2 * std::min(ceil_div(schedule.m, schedule.g), kTileM / 4)
                         : (schedule.m - 1) % schedule.tile_m + 1;
  problem.a = Input::of(a, std::min(schedule.m, schedule.tile_m), a_edge);
  problem.b = Input::of(b, width, schedule.pairs_halves ? width : (n - 1) % width + 1);
  if (schedule.pairs_halves) problem.b.skip = (n - width) / 2;
  problem.maps.a = problem.a.maps_of(a, schedule.cluster_width);
  problem.maps.b = problem.b.maps_of(b, schedule.pairs_halves && b.is_k_major ? 2 : schedule.cluster_height);
  return problem;
}

}  // namespace karat::kernels::pipeline
