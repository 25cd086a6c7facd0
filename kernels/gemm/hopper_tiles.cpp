// The choice of tiles, clusters and splits for the Hopper pipeline: the cheapest by a rough cost.
#include <cmath>
#include <span>
#include <vector>
#include <cstdio>

#include "gemm/hopper_widths.h"
#include "gemm/plan.h"

namespace karat::kernels::pipeline {
namespace {

int64_t count_of(int64_t x, int64_t each) { return (x + each - 1) / each; }

/// A method's instances, and their cycles for each column of a tile.
struct Instances {
  std::span<const int> widths;
  double step_cycles;
  double start_cycles;       ///< paid once. A wider tile has more code to fetch.
  double scale_columns = 0;  ///< a step multiplies each of its block scales in the time of this many
};

Instances instances_of(const Plan& plan) {
  using Widths = std::span<const int>;
  switch (plan.method) {
    case Method::plain:
      return {plan.fuses ? Widths(kFusedPlainWidths) : kPlainWidths, 3.65, 11};
    case Method::integers:
      return {kIntegerWidths, 3.65, 11};
    case Method::block_scales:
      return {plan.fuses ? Widths(kFusedScaleWidths) : kBlockScaleWidths, 3.8, 34, 3};
    case Method::column_scales:
      return {kColumnScaleWidths, 6.5, 34};
    case Method::short_runs:
      return {kShortRunWidths, 16, 34};
    default:
      return {kPrenormWidths, 25, 0};  // an estimate
  }
}

/// How many clusters of `blocks` blocks run at once. A cluster stays within one group of multiprocessors, and
/// the groups differ in size. These are the counts of an H100 with 132.
int resident_clusters(int blocks, int sms) {
  constexpr std::array<int, kMostSharers> kCounts = {132, 66, 39, 30, 22, 17, 15, 15};
  return sms * kCounts.at(blocks - 1) / 132;
}

/// Near the largest, but more if the others come close: work that overlaps never does so wholly.
double smooth_max(double x, double y, double z) {
  return std::sqrt(std::sqrt(x * x * x * x + y * y * y * y + z * z * z * z));
}

/// A rough time in cycles. The constants fit an H100's times for every schedule on 1,200 random projections
/// of 4 to 4096 rows, with L2 flushed.
double cost_of(const Load& load, const Instances& instances, const Schedule& schedule, int sms) {
  constexpr double kFixedColumns = 10;
  constexpr double kOneWarpgroup = 0.62;  // of the time that two take
  constexpr double kLeastStepCycles = 180;
  constexpr double kEpilogueCycles = 1200;
  constexpr double kSmBytesPerCycle = 80;
  constexpr double kL2BytesPerCycle = 10000;
  constexpr double kL2Drag = 0.3;  // traffic takes power, and so time, even where it is hidden
  constexpr double kMemoryBytesPerCycle = 1800;
  constexpr double kPartnerCycles = 750;
  constexpr double kSharingCycles = 700;
  constexpr double kSharedSumsPerCycle = 7;
  constexpr double kAddingCycles = 7200;
  const auto real = [](int64_t x) { return static_cast<double>(x); };
  const int64_t tiles = load.products * count_of(load.rows, schedule.panel_rows()) * schedule.tiles_across;
  const int64_t waves =
      count_of(tiles * schedule.splits, std::max(resident_clusters(schedule.blocks_per_cluster(), sms), 1));
  const double rows = real(std::min<int64_t>(load.rows, schedule.tile_m));
  const double width = schedule.tile_n;
  const double columns =
      width + kFixedColumns + instances.scale_columns * block_scales_per_tile(schedule.tile_n);
  const double step = std::max({instances.step_cycles * columns * (rows > 64 ? 1 : kOneWarpgroup),
                                (rows + width) * kStepBytes / kSmBytesPerCycle, kLeastStepCycles});
  const double steps = real(count_of(load.steps, int64_t{schedule.splits} * schedule.sharers));
  const double row_bytes = real(load.steps) * kStepBytes;
  const double multiplying = real(waves) * (step * steps + kEpilogueCycles);
  const double loading = real(tiles) * (schedule.cluster_height * rows + schedule.cluster_width * width) * row_bytes / kL2BytesPerCycle;
  const double reading = real(load.products) * real(load.rows + load.n) * row_bytes / kMemoryBytesPerCycle;
  double cost =
      smooth_max(multiplying, loading, reading) + kL2Drag * loading + instances.start_cycles * width;
  if (schedule.has_partners()) cost += kPartnerCycles;
  if (schedule.sharers > 1) cost += kSharingCycles + rows * width / kSharedSumsPerCycle;
  if (schedule.splits > 1) {
    const double part_bytes = real(load.products) * real(load.rows * load.n) * sizeof(float);
    cost += kAddingCycles + 2 * schedule.splits * part_bytes / kMemoryBytesPerCycle;
  }
  return cost;
}

}  // namespace

Schedule choose_hopper_tiles(const Plan& plan, const Load& given, int sms, bool may_split) {
  constexpr int kShortestPart = 2;  // steps
  constexpr int kBandTiles = 16;
  const Instances instances = instances_of(plan);
  const Walk walk = plan.schedule.walk;
  const int most_sharers = walk == Walk::batches || walk == Walk::summed ? kMostSharers : 1;
  std::vector<std::pair<double, Schedule>> all;
  all.reserve(300);
  for (const bool is_transposed : {false, true}) {
  if (is_transposed && (!plan.can_transpose() || getenv("NOT"))) continue;
  Load load = given;
  if (is_transposed) std::swap(load.rows, load.n);
  const auto consider = [&](const Schedule& trial) {
    all.emplace_back(cost_of(load, instances, trial, sms) * (is_transposed ? (getenv("TRANS") ? 0.01 : 1.01) : 1) * (getenv("WIDE") && trial.cluster_width == 2 ? 0.01 : 1), trial);
  };
  for (const auto& [tile_m, cluster_size] : {std::pair{kTileM, 1}, {kTileM, 2}, {kTileM / 2, 1}}) for (const int cluster_width : {1, 2}) {
    if (cluster_width == 2 && (tile_m < kTileM || cluster_size == 2 || (is_transposed ? given.n : plan.schedule.m) < kTileM || 2 * cluster_size > sms || plan.method == Method::prenorm)) continue;
    const bool is_usual = tile_m == kTileM && cluster_size == 1;
    if (cluster_size > sms || (!is_usual && load.rows <= tile_m)) continue;
    Schedule trial = plan.schedule;
    trial.is_transposed = is_transposed;
    if (is_transposed) trial.m = static_cast<int>(load.rows);
    trial.tile_m = tile_m;
    trial.cluster_height = cluster_size;
    trial.cluster_width = cluster_width;
    const int64_t panels = count_of(load.rows, trial.panel_rows());
    trial.band = static_cast<int>(std::min<int64_t>(panels, kBandTiles / cluster_size));
    for (const int width : instances.widths) {
      // An n-major tile is whole boxes, and so is each half of a pair.
      if (!(is_transposed ? plan.a : plan.b).is_k_major && width % (trial.pairs_halves ? 128 : 64) != 0) continue;
      if (trial.pairs_halves && plan.method == Method::block_scales && !plan.scales_last && width % 128 != 0) continue;
      trial.tile_n = width;
      trial.tiles_across = static_cast<int>(count_of(load.n, width * cluster_width));
      trial.splits = trial.sharers = 1;
      consider(trial);
      const int64_t blocks = load.products * panels * cluster_size * trial.tiles_across;
      const auto most_parts = static_cast<int>(std::min(sms / blocks, load.steps / kShortestPart));
      if (trial.has_partners() || is_transposed || most_parts < 2) continue;
      for (trial.sharers = 2; trial.sharers <= std::min(most_parts, most_sharers); ++trial.sharers) {
        if (blocks <= resident_clusters(trial.sharers, sms)) consider(trial);
      }
      trial.sharers = 1;
      for (trial.splits = most_parts; may_split && trial.splits > 1; trial.splits /= 2) consider(trial);
    }
  }
  }
  const char* pick = getenv("PICK");
  const size_t index = std::min<size_t>(pick ? atoi(pick) : 0, all.size() - 1);
  std::vector<std::pair<double, int>> order;
  for (const auto& each : all) order.emplace_back(each.first, static_cast<int>(order.size()));
  std::nth_element(order.begin(), order.begin() + index, order.end());
  Schedule s = all[order[index].second].second;
  if (const char* force = getenv("FORCE")) {
    int t, r, w, c, h;
    sscanf(force, "%d,%d,%d,%d,%d", &t, &r, &w, &c, &h);
    for (const auto& [cost, e] : all)
      if (e.is_transposed == (t != 0) && e.tile_m == r && e.tile_n == w && e.cluster_height + 10 * (e.cluster_width - 1) == c && e.sharers == h && e.splits == 1) s = e;
  }
  s.clusters = std::max(resident_clusters(s.blocks_per_cluster(), sms), 1);
  if (const char* band = getenv("BAND")) s.band = std::min<int>(atoi(band), count_of(s.m, s.panel_rows()));
  if (const char* out = getenv("PICKED"))
    sprintf(reinterpret_cast<char*>(strtoull(out, nullptr, 10)), "%d,%d,%d,%d,%d,%d %.3f", s.is_transposed, s.tile_m, s.tile_n, s.cluster_height + 10 * (s.cluster_width - 1), s.sharers, s.splits,
            index + 1 == all.size() ? 99 : order[index].first / std::min_element(order.begin(), order.end())->first);
  return s;
}

}  // namespace karat::kernels::pipeline
