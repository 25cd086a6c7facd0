// How the tuned kernels cut a problem into jobs, and the order in which persistent blocks take them.
#pragma once

#include "attention/problem.cuh"

namespace karat::kernels::attention {

struct TilePlace {
  int sequence;
  int first_row;  ///< may lie outside the sequence, since the numbering has holes
};

/// Numbers the tiles of one side's sequences. In thd the count follows from the slots, so that one long
/// sequence among many short ones costs nothing. Even an empty sequence has a tile.
struct Tiling {
  int rows;
  int sequences;
  int per_sequence;  ///< 0 in thd
  int64_t count;

  static Tiling of(const Side& side, int sequences, int rows) {
    if (side.thd) return {rows, sequences, 0, int64_t{side.slots} / rows + sequences};
    const int per_sequence = std::max(ceil_div(side.longest, rows), 1);
    return {rows, sequences, per_sequence, int64_t{per_sequence} * sequences};
  }

  [[nodiscard]] __device__ int first_tile(const Side& side, int sequence) const {
    return side.thd ? side.tokens(sequence).first_slot / rows + sequence : sequence * per_sequence;
  }

  [[nodiscard]] __device__ TilePlace place(const Side& side, int tile) const {
    if (!side.thd) return {tile / per_sequence, tile % per_sequence * rows};
    int sequence = 0;
    for (int after = sequences; after - sequence > 1;) {
      const int middle = (sequence + after) / 2;
      if (first_tile(side, middle) <= tile) {
        sequence = middle;
      } else {
        after = middle;
      }
    }
    return {sequence, std::clamp(tile - first_tile(side, sequence), -1, side.longest / rows + 1) * rows};
  }
};

/// The query heads of one group that share a tile, when each has too few queries to fill it. Row r of the
/// tile is head r % heads of query r / heads.
struct Packing {
  int heads = 1;
  int reciprocal = 1 << 16;
  int rows = 256;  ///< those of whole queries; the tile's others are spare

  /// For at most 256 heads and rows, which keeps query_of exact.
  static Packing of(int heads, int rows = 256) {
    return {heads, ceil_div(1 << 16, heads), rows / heads * heads};
  }
  [[nodiscard]] __device__ int query_of(int row) const { return row * reciprocal >> 16; }
  [[nodiscard]] __device__ int head_of(int row) const { return row - query_of(row) * heads; }
};

/// How a problem with too few tiles to fill the GPU is cut up further.
struct Division {
  /// A tile's sum is this many jobs, each with its own result. Those of a tile of queries share out its keys,
  /// and those of a tile of keys the query heads of its group.
  int parts = 1;
  Packing packing;
};

/// Whether tiles of 128 queries beat tiles of 192, which are faster when they are full and many.
bool prefers_short_tiles(const Problem& problem, int sms);

/// Whether blocks have to take jobs from a counter. Clearing that costs more than it gains on a few equal
/// jobs.
bool needs_counter(const Problem& problem, int jobs, int blocks);

/// The fastest divisions by a rough cost, for tiles of `rows` rows and head sizes padded to `channels`.
Division divide_forward(const Problem& problem, int rows, int channels, bool may_pack, int sms);
/// The same for paged keys, whose lengths vary, with heads packed in every tile.
Division divide_paged(const Problem& problem, int rows, int channels, int sms);
Division divide_backward(const Problem& problem, int rows, int channels, int sms);

/// A tile of rows, which are queries or keys, against the columns on the other side that it sees.
struct Job {
  int sequence, head;
  int result_head;  ///< head * parts + the job's part
  int first_row;
  int first_column;
  int steps;      ///< tiles of columns: at least 1, or 0 if the job has no rows
  Sequence band;  ///< `q` stands for the rows and `kv` for the columns
};

/// Jobs go by sections of lanes, whose columns have to fit in L2 together. Within a section, the tiles that a
/// causal mask makes longest go first. Narrow sections keep the traffic to memory even, and a wide last one
/// lets blocks finish together.
struct Schedule {
  Tiling tiling;
  Division division;
  bool rows_are_keys;
  bool by_head;  ///< neighbouring lanes are one head's sequences, so that they find their shared bias in L2
  int jobs;
  int tiles;             ///< in a lane
  SmallDivisor columns;  ///< in a step
  SmallDivisor heads;    ///< with a tile of their own, times the parts
  SmallDivisor sequences, parts, group;
  SmallDivisor section,
      last_section;  ///< in lanes: heads of all sequences. In thd one runs through them all.
  SmallDivisor section_jobs;

  /// Jobs are counted in 32 bits. No tile has fewer rows than 64.
  static bool can_count(const Problem& problem) {
    const auto fits = [&](const Side& side) {
      return Tiling::of(side, problem.b, 64).count < (1 << 30) / problem.h;
    };
    return fits(problem.queries) && fits(problem.keys);
  }

  /// The problem has at least one sequence.
  static Schedule of(const Problem& problem, bool rows_are_keys, int rows, int columns,
                     const Division& division = {}) {
    // Half of an H100's L2, which keeps what both of its halves read twice, less room for the outputs.
    constexpr int64_t kCacheBytes = 16 << 20;
    // Two waves, so that the last section's short jobs can even out its long ones.
    constexpr int kLeastJobs = 256;
    const Side& side = rows_are_keys ? problem.keys : problem.queries;
    const Tiling tiling = Tiling::of(side, problem.b, rows / division.packing.heads);
    const int heads = (rows_are_keys ? problem.hk : problem.h / division.packing.heads) * division.parts;
    const int lanes = side.thd ? heads : heads * problem.b;
    const int tiles = side.thd ? static_cast<int>(tiling.count) : tiling.per_sequence;
    const int64_t tokens = rows_are_keys ? int64_t{problem.queries.longest} * problem.group / division.parts
                                         : problem.keys.longest;
    const int64_t fitting =
        std::max<int64_t>(kCacheBytes / (int64_t{2} * (problem.d + problem.dvo)) / (tokens + 1), 1);
    const Strided& bias = problem.bias;
    const bool by_head = bias.present() && bias.strides[0] == 0 && bias.strides[1] != 0 && !side.thd;
    int64_t wide = std::max<int64_t>(rows_are_keys || by_head ? fitting : fitting * (heads / problem.hk),
                                     ceil_div(kLeastJobs, tiles));
    if (by_head && problem.b <= 2 * wide) wide = std::max<int64_t>(wide / problem.b, 1) * problem.b;
    Schedule schedule = {.tiling = tiling,
                         .division = division,
                         .rows_are_keys = rows_are_keys,
                         .by_head = by_head,
                         .jobs = lanes * tiles,
                         .tiles = tiles,
                         .columns = SmallDivisor(columns),
                         .heads = SmallDivisor(heads),
                         .sequences = SmallDivisor(problem.b),
                         .parts = SmallDivisor(division.parts),
                         .group = SmallDivisor(problem.group)};
    // On an H100, narrow sections gain up to 10% on short sequences, but lose 4% where jobs over keys are
    // uneven.
    const bool shares_bias = bias.present() && (bias.strides[0] == 0 || bias.strides[1] == 0);
    const bool is_wide = shares_bias || side.thd || (rows_are_keys && !problem.sees_all());
    schedule.cut(is_wide ? wide : std::min<int64_t>(wide, 4), problem.sees_all() ? 0 : wide);
    return schedule;
  }

  /// Makes sections of `width` lanes, and a last one of at least `last_width`.
  void cut(int64_t width, int64_t last_width) {
    const int lanes = jobs / tiles;
    const auto last = static_cast<int>(std::min<int64_t>(last_width, lanes));
    section = SmallDivisor(static_cast<int>(std::min<int64_t>(width, lanes)));
    last_section = SmallDivisor(last + (lanes - last) % section.value);
    section_jobs = SmallDivisor(section.value * tiles);
  }

  template <bool kTakesChunks = true>
  [[nodiscard]] __device__ Job job(const Problem& problem, int index) const {
    return job<kTakesChunks>(problem, index, [&](int sequence) { return problem.sequence(sequence); });
  }

  template <bool kTakesChunks, class SequenceOf>
  [[nodiscard]] __device__ Job job(const Problem& problem, int index, const SequenceOf& sequence_of) const {
    const int from_end = jobs - 1 - index;
    const int from_last = from_end - last_section.value * tiles;
    const auto [sections, within] = section_jobs.into(std::max(from_last, 0));
    const auto [rank, column] = from_last < 0 ? last_section.into(from_end) : section.into(within);
    const int lane = column + (from_last < 0 ? 0 : last_section.value + sections * section.value);
    const int tile = rows_are_keys ? tiles - 1 - rank : rank;
    const auto [outer, inner] = (by_head ? sequences : heads).into(lane);
    const Side& side = rows_are_keys ? problem.keys : problem.queries;
    const TilePlace place =
        side.thd ? tiling.place(side, tile) : TilePlace{by_head ? inner : outer, tile * tiling.rows};

    const Sequence sequence = sequence_of(place.sequence);
    const auto [packed_head, part] = parts.into(by_head ? outer : inner);
    const int head = packed_head * division.packing.heads;
    Job job = {.sequence = place.sequence,
               .head = head,
               .result_head = head * division.parts + part,
               .first_row = place.first_row,
               .band = rows_are_keys ? sequence.transposed() : sequence};
    if (job.first_row < 0 || job.first_row >= job.band.q.length) return job;
    // Rows that see nothing still have zeros to write. They take one step, all of it masked.
    const Range seen = job.band.keys_of<kTakesChunks>(Range{job.first_row, job.first_row + tiling.rows});
    job.first_column = seen.empty() ? 0 : seen.begin - columns.into(seen.begin).remainder;
    job.steps = seen.empty() ? 1 : columns.into(seen.end - job.first_column - 1).quotient + 1;
    if (!rows_are_keys && division.parts > 1) keep_part(job, part);
    return job;
  }

 private:
  __device__ void keep_part(Job& job, int part) const {
    const int each = parts.into(job.steps - 1).quotient + 1;
    if (part * each < job.steps) {
      job.first_column += part * each * columns.value;
      job.steps = std::min(each, job.steps - part * each);
    } else {
      job.first_column = job.band.kv.length = 0;
      job.steps = 1;
    }
  }
};

}  // namespace karat::kernels::attention
