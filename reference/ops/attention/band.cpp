#include "reference/ops/attention/band.h"

namespace karat {
namespace {

/// Those of `count` tokens from position `first` on that share a chunk with `position`.
Span in_chunk_of(int64_t position, int64_t chunk, int64_t first, int64_t count) {
  const int64_t start = position - (position % chunk + chunk) % chunk - first;
  return {std::clamp<int64_t>(start, 0, count), std::clamp<int64_t>(start + chunk, 0, count)};
}

double pairs_without_chunks(const Band& band) {
  // The sum of clamp(t, 0, keys) over every t below `end`.
  const auto ramp = [&](int64_t end) {
    const auto rising = static_cast<double>(std::clamp<int64_t>(end, 0, band.keys));
    return rising * (rising - 1) / 2 +
           static_cast<double>(std::max<int64_t>(end - band.keys, 0)) * static_cast<double>(band.keys);
  };
  const auto before = [&](int64_t edge) { return ramp(band.queries + edge) - ramp(edge); };
  return before(std::min(band.most + 1, band.keys)) - before(band.least);
}

}  // namespace

Band Band::of(int64_t queries, int64_t keys, int64_t shift, int64_t left, int64_t right, int64_t chunk) {
  const auto reach = [&](int64_t window) { return window < 0 ? queries + keys : window; };
  return {queries, keys, shift - reach(left), shift + reach(right), chunk, shift};
}

Span Band::keys_of(int64_t i) const {
  if (i >= queries) return {};
  const Span all = chunk > 0 ? in_chunk_of(first_query + i, chunk, first_key, keys) : Span{0, keys};
  return {std::clamp(i + least, all.begin, all.end), std::clamp(i + most + 1, all.begin, all.end)};
}

double Band::pairs() const {
  if (chunk == 0) return pairs_without_chunks(*this);
  const auto in_chunk = [&](int64_t index) {
    const Span rows = in_chunk_of(index * chunk, chunk, first_query, queries);
    const Span cols = in_chunk_of(index * chunk, chunk, first_key, keys);
    const int64_t moved = rows.begin - cols.begin;
    return pairs_without_chunks({rows.size(), cols.size(), least + moved, most + moved});
  };
  const Span shared = {std::max(first_query, first_key), std::min(first_query + queries, first_key + keys)};
  if (shared.size() == 0) return 0;
  const int64_t first = shared.begin / chunk;
  const int64_t last = (shared.end - 1) / chunk;
  if (first == last) return in_chunk(first);
  // Those in between are whole, and so alike.
  return in_chunk(first) + in_chunk(last) + static_cast<double>(last - first - 1) * in_chunk(first + 1);
}

}  // namespace karat
