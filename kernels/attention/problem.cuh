// An attention problem as every kernel sees it: where sequences lie, which pairs are visible, and what is
// added to their scores. Queries and keys are counted from the start of their sequence.
#pragma once

#include <cmath>

#include "attention/dropout.cuh"
#include "attention/modifiers.cuh"
#include "attention/small_divisor.cuh"

namespace karat::kernels::attention {

/// [begin, end), which is empty if end <= begin.
struct Range {
  int begin, end;

  [[nodiscard]] __device__ bool empty() const { return end <= begin; }
  [[nodiscard]] __device__ bool holds(int index) const { return index >= begin && index < end; }
};

/// One sequence's queries, or its keys: token i is in slot first_slot + i.
struct Tokens {
  int first_slot, length;
};

/// Where the queries, or the keys, of all sequences lie.
struct Side {
  int longest;  ///< no sequence has more tokens
  int slots;
  bool thd;
  Strided lengths;  ///< running totals in thd; absent if every sequence is full
  Strided offsets;  ///< thd only

  [[nodiscard]] __host__ __device__ bool ragged() const { return lengths.present(); }

  /// Lengths and offsets that break the op's rules are clamped, so they never lead outside a tensor.
  [[nodiscard]] __device__ Tokens tokens(int sequence) const {
    if (!ragged()) return {0, longest};
    const int first = thd ? std::clamp(offsets.at<int>(sequence), 0, slots) : 0;
    const int64_t length =
        thd ? int64_t{lengths.at<int>(sequence + 1)} - lengths.at<int>(sequence) : lengths.at<int>(sequence);
    return {first, static_cast<int>(std::clamp<int64_t>(length, 0, std::min(longest, slots - first)))};
  }
};

/// Lengths, mask and window together leave a band: query i sees key j if least <= j - i <= most. With a
/// `chunk`, their positions also have to lie in the same run of so many.
struct Sequence {
  Tokens q, kv;
  int least, most;
  SmallDivisor chunk = {};
  int first_query = 0, first_key = 0;  ///< their positions

  /// The keys that any of `queries` sees, segments and bias aside. A kernel that takes no chunks says so.
  template <bool kTakesChunks = true>
  [[nodiscard]] __device__ Range keys_of(Range queries) const {
    queries.end = std::min(queries.end, q.length);
    if (queries.empty()) return {0, 0};
    const Range band = {std::max(queries.begin + least, 0),
                        std::min(queries.end - 1 + most, kv.length - 1) + 1};
    if (!kTakesChunks || chunk.value == 0) return band;
    return within_chunks(band, std::max(first_query + queries.begin, 0), first_query + queries.end - 1);
  }

  /// The `keys` that lie in the chunks from that of position `first` to that of `last`.
  [[nodiscard]] __device__ Range within_chunks(Range keys, int first, int last) const {
    if (last < 0) return {0, 0};
    const auto start_of = [&](int position) { return position - chunk.into(position).remainder; };
    return {std::max(keys.begin, start_of(first) - first_key),
            std::min(keys.end + first_key, start_of(last) + chunk.value) - first_key};
  }

  /// The queries that see any of `keys`, segments and bias aside.
  [[nodiscard]] __device__ Range queries_of(Range keys) const { return transposed().keys_of(keys); }

  template <bool kTakesChunks = true>
  [[nodiscard]] __device__ Range keys_of(int query) const {
    const Range band = keys_of<false>(Range{query, query + 1});
    if (!kTakesChunks || chunk.value == 0) return band;
    return within_chunks(band, first_query + query, first_query + query);
  }
  [[nodiscard]] __device__ Range queries_of(int key) const { return queries_of(Range{key, key + 1}); }

  /// With queries and keys in each other's place.
  [[nodiscard]] __device__ Sequence transposed() const {
    return {kv, q, -most, -least, chunk, first_key, first_query};
  }

  /// How far the query's position is after the key's.
  [[nodiscard]] __device__ int distance(int query, int key) const {
    return first_query + query - (first_key + key);
  }
};

struct Problem {
  int b, h, hk, d, dvo;
  int group;  ///< h / hk: query head a reads key/value head a / group
  Side queries, keys;
  Input q, k, v;

  /// How far a query sees before and after its diagonal.
  int64_t reach_left, reach_right;
  bool bottom_right;
  SmallDivisor chunk;
  Strided segment_ids_q, segment_ids_kv;

  /// score = cap(dot_scale() * (stored q . stored k)) + ALiBi + bias_scale * bias, and dbias = bias_scale *
  /// dS.
  float scale, bias_scale;
  Strided bias;  ///< [sequence, head, query, key]
  Dropout dropout;
  bool lse_in_base_2;
  Modifiers modifiers;

  /// No position reaches 2^30.
  static SmallDivisor chunk_of(int64_t chunk) {
    return SmallDivisor(static_cast<int>(std::min<int64_t>(chunk, 1 << 30)));
  }
  static int64_t reach_of(int64_t window) {
    return window < 0 ? INT32_MAX : std::min<int64_t>(window, INT32_MAX);
  }

  static Problem of(const Attention& attention);

  /// Whether every query sees every key, segments and bias aside.
  [[nodiscard]] bool sees_all() const {
    return !queries.ragged() && !keys.ragged() && std::min(reach_left, reach_right) == INT32_MAX &&
           chunk.value == 0;
  }

  [[nodiscard]] __device__ Sequence sequence(int index) const {
    return sequence(queries.tokens(index), keys.tokens(index));
  }

  [[nodiscard]] __device__ Sequence sequence(Tokens own_q, Tokens own_kv) const {
    const int64_t shift = bottom_right ? own_kv.length - own_q.length : 0;
    return {.q = own_q,
            .kv = own_kv,
            .least = static_cast<int>(std::max<int64_t>(shift - reach_left, -own_q.length)),
            .most = static_cast<int>(std::min<int64_t>(shift + reach_right, own_kv.length)),
            .chunk = chunk,
            .first_query = static_cast<int>(shift)};
  }

  [[nodiscard]] __device__ float dot_scale() const { return scale * q.scale_inv.get() * k.scale_inv.get(); }

  [[nodiscard]] __device__ bool same_segment(int sequence, int query, int key) const {
    return !segment_ids_q.present() ||
           segment_ids_q.at<int>(sequence, query) == segment_ids_kv.at<int>(sequence, key);
  }

  /// What the bias adds to a score.
  [[nodiscard]] __device__ float bias_term(int sequence, int head, int query, int key) const {
    return bias.present()
               ? bias_scale * load_float(bias.data, bias.index(sequence, head, query, key), bias.dtype)
               : 0;
  }
};

/// Queues the zeroing of `output` at padding positions and thd gaps, and of its amax. Parts of a packed
/// tensor share an amax, so call it for every output before writing any.
void begin_output(const Problem& problem, const Side& side, const AttentionOutput& canonical_output,
                  const Launch& launch);

/// Queues the zeroing of an amax, if there is one.
void begin_amax(const Amax& amax, const Launch& launch);

}  // namespace karat::kernels::attention
