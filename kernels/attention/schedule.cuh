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

/// A tile of rows, which are queries or keys, against the columns on the other side that it sees.
struct Job {
  int sequence, head;
  int first_row;
  int first_column;
  int steps;      ///< tiles of columns: at least 1, or 0 if the job has no rows
  Sequence band;  ///< `q` stands for the rows and `kv` for the columns
};

/// Jobs go by sections of heads whose columns fit in L2 together. Within a section, the tiles that a causal
/// mask makes longest go first, so that blocks finish together.
struct Schedule {
  Tiling tiling;
  bool rows_are_keys;
  int columns;  ///< in a step
  int heads;
  int lanes;  ///< heads of all sequences; in thd a lane runs through every sequence
  int tiles;  ///< in a lane
  int section;
  int jobs;

  /// Jobs are counted in 32 bits. No tile has fewer rows than 64.
  static bool can_count(const Problem& problem) {
    const auto fits = [&](const Side& side) {
      return Tiling::of(side, problem.b, 64).count < (1 << 30) / problem.h;
    };
    return fits(problem.queries) && fits(problem.keys);
  }

  /// The problem has at least one sequence.
  static Schedule of(const Problem& problem, bool rows_are_keys, int rows, int columns) {
    // Half of an H100's L2, which keeps what both of its halves read twice, less room for the outputs.
    constexpr int64_t kCacheBytes = 16 << 20;
    const Side& side = rows_are_keys ? problem.keys : problem.queries;
    const Tiling tiling = Tiling::of(side, problem.b, rows);
    const int heads = rows_are_keys ? problem.hk : problem.h;
    const int lanes = side.thd ? heads : heads * problem.b;
    const int tiles = side.thd ? static_cast<int>(tiling.count) : tiling.per_sequence;
    const int64_t tokens =
        rows_are_keys ? int64_t{problem.queries.longest} * problem.group : problem.keys.longest;
    const int64_t fitting =
        std::max<int64_t>(kCacheBytes / (int64_t{2} * (problem.d + problem.dvo)) / (tokens + 1), 1);
    const int64_t section = rows_are_keys ? fitting : fitting * problem.group;
    return {.tiling = tiling,
            .rows_are_keys = rows_are_keys,
            .columns = columns,
            .heads = heads,
            .lanes = lanes,
            .tiles = tiles,
            .section = static_cast<int>(std::min<int64_t>(section, lanes)),
            .jobs = lanes * tiles};
  }

  [[nodiscard]] __device__ Job job(const Problem& problem, int index) const {
    // Counting backward puts the one narrow section first.
    const auto from_end = static_cast<unsigned>(jobs - 1 - index);
    const unsigned first_lane = from_end / (section * tiles) * section;
    const unsigned width = std::min<unsigned>(section, lanes - first_lane);
    const unsigned within = from_end - first_lane * tiles;
    const unsigned lane = first_lane + within % width;
    const unsigned tile = rows_are_keys ? tiles - 1 - within / width : within / width;
    const TilePlace place = tiling.place(rows_are_keys ? problem.keys : problem.queries,
                                         static_cast<int>(lane / heads * tiles + tile));

    const Sequence sequence = problem.sequence(place.sequence);
    Job job = {.sequence = place.sequence,
               .head = static_cast<int>(lane % heads),
               .first_row = place.first_row,
               .band = rows_are_keys ? sequence.transposed() : sequence};
    if (job.first_row < 0 || job.first_row >= job.band.q.length) return job;
    // Rows that see nothing still have zeros to write. They take one step, all of it masked.
    const Range seen = job.band.keys_of(Range{job.first_row, job.first_row + tiling.rows});
    job.first_column = seen.empty() ? 0 : seen.begin - seen.begin % columns;
    job.steps = seen.empty() ? 1 : ceil_div(seen.end - job.first_column, columns);
    return job;
  }
};

}  // namespace karat::kernels::attention
