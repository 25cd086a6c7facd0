// The choice of tiles, clusters and splits for the Hopper pipeline: the cheapest by a rough cost.
#include <cmath>
#include <optional>
#include <span>

#include "gemm/hopper_widths.h"
#include "gemm/plan.h"

namespace karat::kernels::pipeline {
namespace {

double count_of(double x, double each) { return std::ceil(x / each); }

/// All that the choice depends on.
struct Question {
  Load load;
  int64_t m;  ///< of the operand, which for groups is more than the load's rows
  int sms;
  Method method;
  bool fuses, scales_last, pairs_halves;
  bool a_is_k_major, b_is_k_major;
  bool has_uneven_rows;  ///< the load has only the mean of its groups
  bool may_transpose, may_share, may_split;

  bool operator==(const Question&) const = default;

  [[nodiscard]] Question transposed() const {
    Question other = *this;
    std::swap(other.load.rows, other.load.n);
    std::swap(other.a_is_k_major, other.b_is_k_major);
    other.m = load.n;
    other.may_share = other.may_split = false;
    return other;
  }
};

/// The members of Schedule that are chosen.
struct Choice {
  bool is_transposed;
  int tile_m, cluster_height, cluster_width;
  int tile_n = 0;
  int sharers = 1;
  int splits = 1;

  [[nodiscard]] int blocks_per_cluster() const { return cluster_height * cluster_width * sharers; }
};

/// A method's instances, and what they cost in cycles. The constants here and in cost_of() fit the times of
/// the likely schedules of 1,100 random projections on an H100 and an H200, with L2 flushed.
struct Instances {
  std::span<const int> widths;
  double column_cycles;      ///< of a step, for each column of a tile
  double fixed_columns;      ///< the rest of a step takes as long as this many
  double one_warpgroup;      ///< its share of the time that two take
  double job_cycles;         ///< besides its steps and its stores
  double serial = 1;         ///< a tile over 128 wide takes this much longer, as it waits for each run
  double scale_columns = 0;  ///< a step multiplies each of its block scales in the time of this many
};

Instances instances_of(const Question& question) {
  using Widths = std::span<const int>;
  const Widths scale_widths = question.fuses ? Widths(kFusedScaleWidths) : kBlockScaleWidths;
  switch (question.method) {
    case Method::plain:
      return {question.fuses ? Widths(kFusedPlainWidths) : kPlainWidths, 3.0, 5, 0.48, 680};
    case Method::integers:
      return {kIntegerWidths, 3.0, 5, 0.48, 900};
    case Method::block_scales:
      if (question.scales_last) return {scale_widths, 2.9, 8, 0.75, 930, 1.06};
      return {scale_widths, 2.7, 29, 0.77, 1090, 1.07, 2.2};
    case Method::column_scales:  // this and the next two are estimates
      return {kColumnScaleWidths, 4.3, 20, 0.7, 1090, 1.1};
    case Method::short_runs:
      return {kShortRunWidths, 13, 10, 0.62, 1090};
    default:
      return {kPrenormWidths, 20, 10, 0.62, 680};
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

/// Of clusters, before any sum is split.
double count_tiles(const Load& load, const Choice& choice) {
  return static_cast<double>(load.products) *
         count_of(static_cast<double>(load.rows), choice.tile_m * choice.cluster_height) *
         count_of(static_cast<double>(load.n), choice.tile_n * choice.cluster_width);
}

/// A rough time in cycles.
double cost_of(const Question& question, const Instances& instances, const Choice& choice) {
  constexpr double kFullPower = 0.26;  // the clock falls as more multiprocessors work
  constexpr double kLeastStepCycles = 85;
  constexpr double kStoreCycles = 9.8 / kTileM;  // for each result
  constexpr double kUnbuffered = 1.5;            // a tile over 192 wide waits for its first stores
  constexpr double kTransposingCycles = 155;
  constexpr double kLastStoreCycles = 2.6 / kTileM;
  constexpr double kSmBytesPerCycle = 62;
  constexpr double kL2BytesPerCycle = 11400;
  constexpr double kL2Drag = 0.15;  // traffic takes power, and so time, even where it is hidden
  constexpr double kMemoryBytesPerCycle = 1970;
  constexpr double kPartnerCycles = 1140;
  constexpr double kSharingCycles = 620;
  constexpr double kSharedSumsPerCycle = 2.4;
  constexpr double kAddingCycles = 3900;
  const auto real = [](int64_t x) { return static_cast<double>(x); };
  const Load& load = question.load;
  const double tiles = count_tiles(load, choice);
  const double filled = tiles * choice.splits / resident_clusters(choice.blocks_per_cluster(), question.sms);
  // Uneven groups waste half a wave on average.
  const double waves = question.has_uneven_rows ? std::max(filled + 0.5, 1.0) : std::ceil(filled);
  const double busy = tiles * choice.splits * choice.blocks_per_cluster() / waves / question.sms;
  const int width = choice.tile_n;
  const double rows = real(std::min<int64_t>(load.rows, choice.tile_m));
  const double columns = real(std::min<int64_t>(load.n, width));
  const double tensor =
      instances.column_cycles *
      (width + instances.fixed_columns + instances.scale_columns * block_scales_per_tile(width)) *
      (rows > 64 ? 1 : instances.one_warpgroup) * (width > 128 ? instances.serial : 1) *
      (1 + kFullPower * busy);
  const double step = smooth_max(tensor, (rows + columns) * kStepBytes / kSmBytesPerCycle, kLeastStepCycles);
  const double ending = instances.job_cycles + kStoreCycles * rows * width * (width > 192 ? kUnbuffered : 1) +
                        (choice.is_transposed ? kTransposingCycles : 0);
  const double row_bytes = real(load.steps) * kStepBytes;
  const double multiplying =
      waves * (step * count_of(real(load.steps), choice.splits * choice.sharers) + ending);
  const double loading =
      tiles * (choice.cluster_height * rows + choice.cluster_width * columns) * row_bytes / kL2BytesPerCycle;
  const double reading = real(load.products) * real(load.rows + load.n) * row_bytes / kMemoryBytesPerCycle;
  double cost =
      smooth_max(multiplying, loading, reading) + kL2Drag * loading + kLastStoreCycles * rows * width;
  if (choice.cluster_height * choice.cluster_width > 1) cost += kPartnerCycles;
  if (choice.sharers > 1) cost += kSharingCycles + rows * width / kSharedSumsPerCycle;
  if (choice.splits > 1) {
    const double part_bytes = real(load.products) * real(load.rows * load.n) * sizeof(float);
    cost += kAddingCycles + 2 * choice.splits * part_bytes / kMemoryBytesPerCycle;
  }
  return cost;
}

/// Calls `consider` with `choice`, and with each way to share out its sums.
template <class Consider>
void try_parts(const Question& question, Choice choice, const Consider& consider) {
  constexpr int kShortestPart = 2;  // steps
  consider(choice);
  const double tiles = count_tiles(question.load, choice);
  const auto most = static_cast<int>(
      std::min(question.sms / tiles, static_cast<double>(question.load.steps) / kShortestPart));
  if (choice.blocks_per_cluster() > 1) return;
  for (choice.sharers = 2; question.may_share && choice.sharers <= std::min(most, kMostSharers);
       ++choice.sharers) {
    if (tiles <= resident_clusters(choice.sharers, question.sms)) consider(choice);
  }
  choice.sharers = 1;
  for (choice.splits = most; question.may_split && choice.splits > 1; choice.splits /= 2) consider(choice);
}

bool is_possible(const Question& question, const Choice& choice) {
  // An n-major tile is whole boxes, and so is each half of a pair. Such a half is also whole blocks of
  // scales.
  const bool has_blocks =
      question.pairs_halves && question.method == Method::block_scales && !question.scales_last;
  if ((!question.b_is_k_major || has_blocks) && choice.tile_n % (question.pairs_halves ? 128 : 64) != 0)
    return false;
  if (resident_clusters(choice.blocks_per_cluster(), question.sms) == 0) return false;
  // Side by side, groups took up to 7% longer.
  if (choice.cluster_width == 2)
    return !question.has_uneven_rows && question.m >= kTileM && question.load.n > choice.tile_n;
  return (choice.tile_m == kTileM && choice.cluster_height == 1) || question.load.rows > choice.tile_m;
}

Choice cheapest(const Question& given) {
  const Instances instances = instances_of(given);
  Choice chosen = {};
  double best = INFINITY;
  for (const bool is_transposed : {false, true}) {
    if (is_transposed && !given.may_transpose) break;
    const Question question = is_transposed ? given.transposed() : given;
    const auto consider = [&](const Choice& choice) {
      const double cost = cost_of(question, instances, choice);
      if (cost >= best) return;
      best = cost;
      chosen = choice;
    };
    for (Choice choice : {Choice{is_transposed, kTileM, 1, 1},
                          {is_transposed, kTileM, 2, 1},
                          {is_transposed, kTileM, 1, 2},
                          {is_transposed, kTileM / 2, 1, 1}}) {
      for (const int width : instances.widths) {
        choice.tile_n = width;
        if (is_possible(question, choice)) try_parts(question, choice, consider);
      }
    }
  }
  return chosen;
}

/// Trying all choices takes longer than a launch, and a call asks twice. So a thread keeps its latest
/// answers.
Choice remembered(const Question& question) {
  constexpr int kBits = 6;
  thread_local std::array<std::optional<std::pair<Question, Choice>>, 1 << kBits> answers;
  uint64_t hash = question.may_split ? 1 : 0;
  for (const int64_t part : {question.load.rows, question.load.n, question.load.steps})
    hash = (hash ^ static_cast<uint64_t>(part)) * 0x9E3779B97F4A7C15;
  auto& answer = answers.at(hash >> (64 - kBits));
  if (!answer || answer->first != question) answer = {question, cheapest(question)};
  return answer->second;
}

}  // namespace

Schedule choose_hopper_tiles(const Plan& plan, const Load& load, int sms, bool may_split) {
  constexpr int kBandTiles = 16;
  Schedule schedule = plan.schedule;
  const Choice choice =
      remembered({.load = load,
                  .m = schedule.m,
                  .sms = sms,
                  .method = plan.method,
                  .fuses = plan.fuses,
                  .scales_last = plan.scales_last,
                  .pairs_halves = schedule.pairs_halves,
                  .a_is_k_major = plan.a.is_k_major,
                  .b_is_k_major = plan.b.is_k_major,
                  .has_uneven_rows = schedule.walk == Walk::panels,
                  .may_transpose = plan.can_transpose(),
                  .may_share = schedule.walk == Walk::batches || schedule.walk == Walk::summed,
                  .may_split = may_split});
  const auto rows = static_cast<double>(choice.is_transposed ? load.n : load.rows);
  const auto columns = static_cast<double>(choice.is_transposed ? load.rows : load.n);
  if (choice.is_transposed) schedule.m = static_cast<int>(load.n);
  schedule.is_transposed = choice.is_transposed;
  schedule.tile_m = choice.tile_m;
  schedule.tile_n = choice.tile_n;
  schedule.cluster_height = choice.cluster_height;
  schedule.cluster_width = choice.cluster_width;
  schedule.sharers = choice.sharers;
  schedule.splits = choice.splits;
  schedule.clusters = resident_clusters(choice.blocks_per_cluster(), sms);
  schedule.band =
      std::min(static_cast<int>(count_of(rows, schedule.panel_rows())), kBandTiles / choice.cluster_height);
  schedule.tiles_across = static_cast<int>(count_of(columns, choice.tile_n * choice.cluster_width));
  return schedule;
}

}  // namespace karat::kernels::pipeline
