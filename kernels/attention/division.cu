// Whether cutting a problem into more jobs pays. Times are microseconds on an H100.
#include "attention/schedule.cuh"

namespace karat::kernels::attention {
namespace {

constexpr double kFlopsPerSm = 5e6;
constexpr double kMemoryBytes = 2.5e6;
constexpr double kJobStart = 3;
constexpr double kPagedJobStart = 8;  ///< its lengths, its table and its keys are read one after another
constexpr double kKernelStart = 3;

/// The most columns that a tile of rows sees.
int count_columns(const Problem& problem, const Side& columns, int rows) {
  const int64_t reach =
      problem.chunk.value > 0 ? problem.chunk.value : problem.reach_left + problem.reach_right;
  return static_cast<int>(std::min<int64_t>(columns.longest, reach + rows));
}

/// Whether a causal mask hides about half of the pairs.
bool is_triangle(const Problem& problem) {
  const int64_t queries = problem.queries.longest;
  return problem.reach_right == 0 && problem.reach_left >= queries && 2 * queries > problem.keys.longest;
}

/// Of writing and reading again `parts` f32 results of each of a side's tokens.
double adding_time(const Problem& problem, const Side& side, int numbers, int parts) {
  const double tokens = static_cast<double>(side.slots) * (side.thd ? 1 : problem.b);
  return parts == 1 ? 0 : kKernelStart + tokens * numbers * parts * 2 * sizeof(float) / kMemoryBytes;
}

/// The tiles of queries of all heads.
int64_t count_query_tiles(const Problem& problem, int rows, int packed) {
  const Side& queries = problem.queries;
  const int64_t tiles = Tiling::of(queries, problem.b, rows / packed).count;
  return (queries.longest <= rows / packed ? problem.b : tiles) * (problem.h / packed);
}

/// `unevenness` is the chance that the keys' lengths lie anywhere below the longest, and not all at it.
int choose_key_parts(const Problem& problem, int rows, int channels, int64_t jobs, double start,
                     double unevenness, int sms) {
  constexpr int kMostParts = 128;
  constexpr int kShortestPart = 256;
  const int keys = count_columns(problem, problem.keys, rows);
  const auto time = [&](int parts) {
    const double steps = 4.0 * rows * channels * ceil_div(keys, parts) / kFlopsPerSm;
    const double waves = static_cast<double>(jobs) * parts / sms;
    const double even = (start + steps) * std::ceil(waves);
    const double uneven = std::max(start + steps, (start + steps / 2) * waves + steps / 2);
    return std::lerp(even, uneven, unevenness) +
           adding_time(problem, problem.queries, problem.h * problem.dvo, parts);
  };
  const int most =
      jobs < (unevenness > 0 ? 4 : 2) * int64_t{sms} ? std::min(keys / kShortestPart, kMostParts) : 1;
  int best = 1;
  for (int parts = 2; parts <= most; ++parts) {
    if (time(parts) < time(best)) best = parts;
  }
  return best;
}

}  // namespace

bool needs_counter(const Problem& problem, int jobs, int blocks) {
  constexpr int kMostWaves = 8;
  constexpr int kShort = 384;  // tokens, with which a job's start outweighs its length
  if (problem.queries.ragged() || problem.keys.ragged()) return jobs > blocks;
  const bool are_alike =
      problem.sees_all() || std::max(problem.queries.longest, problem.keys.longest) <= kShort;
  return jobs > blocks * (are_alike ? kMostWaves : 2);
}

bool prefers_short_tiles(const Problem& problem, int sms) {
  const double slowdown = is_triangle(problem) ? 1.12 : 1.25;  // of two warpgroups against three, per row
  const auto time = [&](int rows) {
    const int tiles = ceil_div(problem.queries.longest, rows);
    const double waves = static_cast<double>(tiles) * problem.b * problem.h / sms;
    if (!is_triangle(problem)) return std::ceil(waves) * rows;
    // The tiles see 1, 2, ... times their height in keys, and the long ones go first.
    return std::max(waves * (tiles + 1) / 2, static_cast<double>(tiles)) * rows * rows;
  };
  return slowdown * time(128) < time(192);
}

Division divide_forward(const Problem& problem, int rows, int channels, bool may_pack, int sms) {
  int packed = may_pack ? std::clamp(rows / problem.queries.longest, 1, problem.group) : 1;
  while (problem.group % packed != 0) --packed;
  // The largest weight of a row, which FP8 reports, is not known before the parts are merged.
  if (is_fp8(problem.q.dtype)) return {.packing = Packing::of(packed)};
  return {
      choose_key_parts(problem, rows, channels, count_query_tiles(problem, rows, packed), kJobStart, 0, sms),
      Packing::of(packed)};
}

Division divide_paged(const Problem& problem, int rows, int channels, int sms) {
  const auto tiles = [&](int packed) { return count_query_tiles(problem, rows, packed); };
  int best = 1;
  for (int packed = 2; packed <= std::min(problem.group, rows); ++packed) {
    if (problem.group % packed == 0 && tiles(packed) <= tiles(best)) best = packed;
  }
  const double unevenness = problem.keys.ragged() && problem.b > 1 ? 0.35 : 0;
  return {choose_key_parts(problem, rows, channels, tiles(best), kPagedJobStart, unevenness, sms),
          Packing::of(best, rows)};
}

Division divide_backward(const Problem& problem, int rows, int channels, int sms) {
  const int64_t jobs = Tiling::of(problem.keys, problem.b, rows).count * problem.hk;
  const int queries = count_columns(problem, problem.queries, rows);
  constexpr double kTail = 0.45;  // uneven jobs end this much of the longest after their mean would
  const bool is_uneven = is_triangle(problem) || problem.queries.ragged();
  const auto time = [&](int parts) {
    const double longest = kJobStart + 10.0 * rows * channels * queries * problem.group / parts / kFlopsPerSm;
    const double waves = static_cast<double>(jobs) * parts / sms;
    return longest * (is_uneven ? std::max(1.0, waves / 2 + kTail) : std::ceil(waves)) +
           adding_time(problem, problem.keys, problem.hk * (problem.d + problem.dvo), parts);
  };
  Division best;
  for (int parts = 2; parts <= std::min(problem.group, sms); ++parts) {
    if (problem.group % parts == 0 && time(parts) < time(best.parts)) best.parts = parts;
  }
  return best;
}

}  // namespace karat::kernels::attention
