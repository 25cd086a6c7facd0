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

/// A method's instances, and what they cost in cycles. The constants here and in cost_of() fit the times of the
/// likely schedules of random projections, with L2 flushed.
struct Instances {
  std::span<const int> widths;
  double column_cycles;  ///< of a step, for each column of a tile
  double fixed_columns;  ///< the rest of a step takes as long as this many
  double one_warpgroup;  ///< its share of the time that two take
  double scale_columns = 0;  ///< a step multiplies each of its block scales in the time of this many
};

Instances instances_of(const Question& question) {
  using Widths = std::span<const int>;
  switch (question.method) {
    case Method::plain:
      return {question.fuses ? Widths(kFusedPlainWidths) : kPlainWidths, PLAIN};
    case Method::integers:
      return {kIntegerWidths, PLAIN};
    case Method::block_scales:
      if (question.scales_last) return {question.fuses ? Widths(kFusedScaleWidths) : kBlockScaleWidths, TENSOR};
      return {question.fuses ? Widths(kFusedScaleWidths) : kBlockScaleWidths, BLOCK};
    case Method::column_scales:
      return {kColumnScaleWidths, COLUMN};
    case Method::short_runs:
      return {kShortRunWidths, 16, 10, 0.6};
    default:
      return {kPrenormWidths, 25, 10, 0.6};  // an estimate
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

COST

/// Calls `consider` with `choice`, and with each way to share out its sums.
template <class Consider>
void try_parts(const Question& question, Choice choice, const Consider& consider) {
  constexpr int kShortestPart = 2;  // steps
  consider(choice);
  const double tiles = count_tiles(question.load, choice);
  const auto most = static_cast<int>(std::min(question.sms / tiles, static_cast<double>(question.load.steps) / kShortestPart));
  if (choice.blocks_per_cluster() > 1) return;
  for (choice.sharers = 2; question.may_share && choice.sharers <= std::min(most, kMostSharers); ++choice.sharers) {
    if (tiles <= resident_clusters(choice.sharers, question.sms)) consider(choice);
  }
  choice.sharers = 1;
  for (choice.splits = most; question.may_split && choice.splits > 1; choice.splits /= 2) consider(choice);
}

bool is_possible(const Question& question, const Choice& choice) {
  // An n-major tile is whole boxes, and so is each half of a pair. Such a half is also whole blocks of scales.
  const bool has_blocks = question.pairs_halves && question.method == Method::block_scales && !question.scales_last;
  if ((!question.b_is_k_major || has_blocks) && choice.tile_n % (question.pairs_halves ? 128 : 64) != 0) return false;
  if (choice.blocks_per_cluster() > question.sms) return false;
  if (choice.cluster_width == 2) return question.m >= kTileM && question.load.n > choice.tile_n;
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
    for (Choice choice : {Choice{is_transposed, kTileM, 1, 1}, {is_transposed, kTileM, 2, 1}, {is_transposed, kTileM, 1, 2}, {is_transposed, kTileM / 2, 1, 1}}) {
      for (const int width : instances.widths) {
        choice.tile_n = width;
        if (is_possible(question, choice)) try_parts(question, choice, consider);
      }
    }
  }
  return chosen;
}

/// Trying all choices takes longer than a launch, and a call asks twice. So a thread keeps its latest answers.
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
  const Choice choice = remembered({.load = load,
                                    .m = schedule.m,
                                    .sms = sms,
                                    .method = plan.method,
                                    .fuses = plan.fuses,
                                    .scales_last = plan.scales_last,
                                    .pairs_halves = schedule.pairs_halves,
                                    .a_is_k_major = plan.a.is_k_major,
                                    .b_is_k_major = plan.b.is_k_major,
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
  schedule.band = std::min(static_cast<int>(count_of(rows, schedule.panel_rows())), kBandTiles / choice.cluster_height);
  schedule.tiles_across = static_cast<int>(count_of(columns, choice.tile_n * choice.cluster_width));
  return schedule;
}

}  // namespace karat::kernels::pipeline
