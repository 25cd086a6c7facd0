// What a warp of sm80_attention.cu keeps in shared memory, and how its queries and tokens get there.
//
// Each warp has its own ring of stages, which runs on from one job to the next. A job's first step is its
// queries, and each further one 16 tokens. The copies that fill a stage also bring the table's entries for
// the step that fills it next, so nothing waits for the table.
#pragma once

#include "decode/shares.cuh"
#include "sm80/tile.cuh"

namespace karat::kernels::decode {

inline constexpr int kHeadTile = 16;
inline constexpr int kMergedHeads = 8;  ///< at a time, which is what fits in a stage

/// MLA's positional channels, a quarter for each warp of a team.
class PositionalTile {
 public:
  static constexpr int kBytes = 32;
  [[nodiscard]] __device__ char* at(unsigned row, unsigned byte) { return rows_[row] + byte; }

 private:
  alignas(16) char rows_[kStep][kBytes];
};

/// A warp has kChannels of the keys and of the values. The values of a latent cache are its keys.
template <DType kType, int kChannels, int kElementBytes, bool kIsLatent = false>
struct Config {
  static constexpr DType kDType = kType;
  static constexpr int kDim = kChannels, kBytes = kElementBytes;
  static constexpr bool kLatent = kIsLatent;
  static constexpr int kRowBytes = kDim * kBytes;
  static constexpr int kSecondRowBytes = kLatent ? PositionalTile::kBytes : kRowBytes;
  static constexpr int kLargestTeam = kLatent ? 4 : kDim / 64;
  static constexpr int kWarpsPerSm = kDim > 64 ? 8 : 12;  ///< as many as have enough registers
  /// More bytes in flight only make the blocks end further apart.
  static constexpr int kStages = kLatent ? 4 : kRowBytes > 128 ? 2 : 3;

  using Rows = sm80::Tile<kStep, kRowBytes>;
  using SecondRows = std::conditional_t<kLatent, PositionalTile, Rows>;

  /// Queries lie in `first`, and in `second` what does not fit there.
  struct Tiles {
    Rows first;         ///< K
    SecondRows second;  ///< V, or the positional channels
  };
  struct ScaledTiles : Tiles {
    float scales[2 * kStep];  ///< K's, then V's
  };
  using Stage = std::conditional_t<kBytes == 1, ScaledTiles, Tiles>;

  struct Result {
    float sums[kMergedHeads][kDim + 8];  // the padding spreads the rows over the banks
    Statistics statistics[kMergedHeads];
  };
  union Slot {
    Stage stage;
    Result result;
  };
};

/// Which tokens a stage has, and will have next.
struct Listing {
  static constexpr int kNothing = INT32_MIN;

  int entries[kStep];  ///< the table's
  int within[kStep];   ///< the token's place in its entry; or kNothing; or ~b for a head of row b of q
  unsigned existing;   ///< a bit for each token that the stage has
};

/// A warp's part in its block's work.
struct Role {
  unsigned kv_head, first_head;
  int heads;
  unsigned team, part;  ///< the warps of a team have the same tokens, and a part of the channels each
  unsigned round;       ///< the tokens of one step of every team
};

/// Goes through some jobs round by round. All the warps of a block take the same rounds.
class Walk {
 public:
  __device__ Walk(const Jobs& jobs, const Role& role) : jobs_(jobs), role_(role), lanes_(jobs.lanes) {}

  /// Returns false after the last.
  __device__ __forceinline__ bool advance() {
    if (!ends_job()) {
      first_ += role_.round;
      return true;
    }
    if (lanes_ == 0) return false;
    job_ = jobs_.of_lane(__ffs(static_cast<int>(lanes_)) - 1);
    lanes_ &= lanes_ - 1;
    first_ = job_.first - role_.round;
    return true;
  }

  [[nodiscard]] __device__ const Job& job() const { return job_; }
  [[nodiscard]] __device__ bool is_at_queries() const { return first_ + role_.round == job_.first; }
  [[nodiscard]] __device__ bool ends_job() const { return job_.end - first_ <= role_.round; }
  [[nodiscard]] __device__ bool is_done() const { return lanes_ == 0 && ends_job(); }
  [[nodiscard]] __device__ unsigned first_token() const { return first_ + role_.team * kStep; }

 private:
  const Jobs& jobs_;
  const Role& role_;
  unsigned lanes_;  ///< whose jobs are left
  Job job_ = {};
  unsigned first_ = 0;
};

/// Fills a warp's stages. Lane i finds row i of a stage's first tile, and lane 16 + i that of its second.
template <class C>
class Loader {
 public:
  __device__ Loader(const PagedAttention& problem, const Role& role) : problem_(problem), role_(role) {
    const Operand& second = C::kLatent ? problem.kpe : problem.v_pages;
    const auto rows_of = [&](const Operand& pages, int skipped) {
      return Rows{pages.at(role.kv_head) + skipped, pages.stride_bytes[1], pages.stride_bytes[2]};
    };
    tokens_ = lane_ < kStep ? rows_of(problem.k_pages, skipped(C::kRowBytes))
                            : rows_of(second, skipped(C::kSecondRowBytes));
    if constexpr (C::kBytes == 1)
      scales_ = lane_ < kStep ? rows_of(problem.k_scale, 0) : rows_of(problem.v_scale, 0);
  }

  /// Brings a sequence's step into L2, and the queries of row `sequence`.
  __device__ __forceinline__ void prefetch(unsigned sequence, unsigned step) const {
    constexpr int kLineBytes = 128;
    const PageTable& table = problem_.table;
    const unsigned token = step * kStep + lane_ % kStep;
    const auto [place, within] = table.look_up(sequence, 0, token);
    const int entry = token < static_cast<unsigned>(table.capacity) ? __ldg(place) : -1;
    const int length = table.lengths.present() ? table.lengths.at<int>(sequence) : table.capacity;
    const int byte = skipped(2 * C::kDim) + static_cast<int>(lane_ / kStep * kLineBytes);
    if (role_.team == 0 && static_cast<int>(lane_ % kStep) < role_.heads && byte < 2 * problem_.head_dim)
      sm80::prefetch_address(problem_.q.at(sequence, role_.first_head + lane_ % kStep) + byte);
    const char* row = tokens_.at(table.place(std::max(entry, 0), within));
    const int bytes = entry < 0 || static_cast<int>(token) >= length ? 0
                      : lane_ < kStep ? min(first_bytes(), C::kRowBytes)
                                      : min(second_bytes(), C::kSecondRowBytes);
#pragma unroll
    for (int across = 0; across < C::kRowBytes; across += kLineBytes) {
      if (across < bytes) sm80::prefetch_address(row + across);
    }
  }

  /// Starts to list the walk's next step.
  __device__ __forceinline__ void look_up(Walk& walk, Listing& listing) const {
    const bool has_step = walk.advance();
    const Job& job = walk.job();
    const unsigned row = lane_ % kStep, token = walk.first_token() + row;
    const auto [entry, within] = problem_.table.look_up(job.sequence, job.first_entry, token);
    const bool is_query = walk.is_at_queries();
    const bool exists = has_step && (is_query ? static_cast<int>(row) < role_.heads : token < job.end);
    if (lane_ < kStep) {
      sm80::copy_float(reinterpret_cast<float&>(listing.entries[row]), entry, exists && !is_query);
    } else {
      listing.within[row] = !exists    ? Listing::kNothing
                            : is_query ? ~static_cast<int>(job.b)
                                       : static_cast<int>(within);
    }
  }

  /// Starts to copy what is listed. Zeros stand for the rows that do not exist, and for the channels beyond
  /// the head size.
  __device__ __forceinline__ void request(typename C::Stage& stage, Listing& listing) const {
    const int entry = listing.entries[lane_ % kStep], within = listing.within[lane_ % kStep];
    const bool exists = entry >= 0 && within != Listing::kNothing;
    const unsigned existing = __ballot_sync(kWholeWarp, exists);
    if (lane_ == 0) listing.existing = existing;
    if (existing == 0) return;
    Copy copy = {nullptr, existing, first_bytes(), second_bytes()};
    const bool are_queries = __any_sync(kWholeWarp, exists && within < 0) != 0;
    if (are_queries) {
      const unsigned b = ~within, head = role_.first_head + lane_ % kStep;
      copy.own = problem_.q.at(b, head) + skipped(2 * C::kDim);
      copy.first_bytes = 2 * static_cast<int>(problem_.head_dim) - skipped(2 * C::kDim);
      if constexpr (C::kLatent) {
        if (lane_ >= kStep) copy.own = problem_.q_pe.at(b, head) + skipped(C::kSecondRowBytes);
      } else {
        if (lane_ >= kStep) copy.own += C::kRowBytes;
        copy.second_bytes = C::kBytes == 1 ? copy.first_bytes - C::kRowBytes : 0;
      }
    } else {
      const Place place = problem_.table.place(exists ? entry : 0, exists ? within : 0);
      copy.own = tokens_.at(place);
      if constexpr (C::kBytes == 1) sm80::copy_float(stage.scales[lane_], scales_.at(place), exists);
    }
    const bool is_aligned = !are_queries || problem_.has_aligned_queries;
    if (is_aligned && (copy.first_bytes | copy.second_bytes) % 16 == 0) {
      copy_chunks<C::kRowBytes>(stage.first, copy, 0, copy.first_bytes);
      copy_chunks<C::kSecondRowBytes>(stage.second, copy, kStep, copy.second_bytes);
    } else {
      copy_own_row(stage, copy.own, exists ? (lane_ < kStep ? copy.first_bytes : copy.second_bytes) : 0,
                   is_aligned);
    }
  }

 private:
  struct Rows {
    const char* start;
    int64_t page_bytes, slot_bytes;

    [[nodiscard]] __device__ const char* at(Place place) const {
      return start + place.page * page_bytes + place.slot * slot_bytes;
    }
  };

  struct Copy {
    const char* own;                ///< this lane's row, from the warp's first channel on
    unsigned existing;              ///< a bit for each row
    int first_bytes, second_bytes;  ///< what is left of the rows of each tile
  };

  [[nodiscard]] __device__ int skipped(int bytes) const { return static_cast<int>(role_.part) * bytes; }
  [[nodiscard]] __device__ int first_bytes() const {
    return static_cast<int>(problem_.head_dim) * C::kBytes - skipped(C::kRowBytes);
  }
  [[nodiscard]] __device__ int second_bytes() const {
    return static_cast<int>(C::kLatent ? problem_.dr : problem_.dvo) * C::kBytes -
           skipped(C::kSecondRowBytes);
  }

  /// The lanes from `first_lane` on have the tile's rows.
  template <int kRowBytes, class Tile>
  __device__ __forceinline__ void copy_chunks(Tile& tile, const Copy& copy, unsigned first_lane,
                                              int bytes) const {
    constexpr int kPassBytes = std::min(kRowBytes, int{sm80::kBoxBytes}), kLanes = kPassBytes / 16;
    const auto byte = static_cast<int>(lane_ % kLanes * 16);
    const unsigned existing = copy.existing >> lane_ / kLanes;
#pragma unroll
    for (unsigned down = 0; down < kStep; down += kWarpSize / kLanes) {
      const unsigned row = down + lane_ / kLanes;
      const auto* source = reinterpret_cast<const char*>(
          __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(copy.own), static_cast<int>(first_lane + row)));
#pragma unroll
      for (int across = 0; across < kRowBytes; across += kPassBytes) {
        sm80::copy_whole_chunk(tile.at(row, byte) + across * kStep, source + byte + across,
                               (existing >> down & 1) != 0 && across + byte < bytes);
      }
    }
  }

  /// For rows that end within a chunk, and for queries that are not aligned.
  __device__ __forceinline__ void copy_own_row(typename C::Stage& stage, const char* source, int bytes,
                                               bool is_aligned) const {
#pragma unroll 1
    for (int byte = 0; byte < (lane_ < kStep ? C::kRowBytes : C::kSecondRowBytes);
         byte += is_aligned ? 16 : 2) {
      char* target = lane_ < kStep ? stage.first.at(lane_, byte) : stage.second.at(lane_ - kStep, byte);
      if (is_aligned) {
        sm80::copy_chunk(target, source + byte, std::clamp(bytes - byte, 0, 16));
      } else {
        *reinterpret_cast<uint16_t*>(target) =
            byte < bytes ? __ldg(reinterpret_cast<const uint16_t*>(source + byte)) : 0;
      }
    }
  }

  const PagedAttention& problem_;
  const Role& role_;
  const unsigned lane_ = threadIdx.x % kWarpSize;
  Rows tokens_, scales_ = {};
};

}  // namespace karat::kernels::decode
