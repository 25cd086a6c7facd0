// Large arrays, and the one way they are processed in parallel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace karat {

/// Asks for transparent huge pages, which make the first touch of a large array several times cheaper.
void advise_huge_pages(void* start, size_t bytes);

/// Makes the process keep freed arrays' pages for the next case, since touching fresh pages can cost more
/// than computing on them.
void reuse_freed_memory();

template <class T>
struct UninitializedAllocator : std::allocator<T> {
  UninitializedAllocator() = default;
  template <class U>
  explicit UninitializedAllocator(const UninitializedAllocator<U>& /*other*/) {}

  T* allocate(size_t count) {
    T* start = std::allocator<T>::allocate(count);
    advise_huge_pages(start, count * sizeof(T));
    return start;
  }
  void construct(T* /*place*/) {}
  void construct(T* place, const T& value) { *place = value; }
};

/// A vector of plain numbers whose `Array(n)` and `resize(n)` leave the elements uninitialised, so that
/// threads can be the first to touch them.
template <class T>
using Array = std::vector<T, UninitializedAllocator<T>>;

/// Calls `body(begin, end)` on disjoint ranges that cover [0, count), on all threads when the work is large.
/// `item_cost` is roughly the elements that one item touches. `body` must not throw.
void parallel_ranges(int64_t count, int64_t item_cost, const std::function<void(int64_t, int64_t)>& body);

/// Calls `body(i)` for every i in [0, count).
template <class Body>
void parallel_for(int64_t count, int64_t item_cost, const Body& body) {
  parallel_ranges(count, item_cost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

template <class Body>
void parallel_for(int64_t count, const Body& body) {
  parallel_for(count, 1, body);
}

constexpr int64_t ceil_div(int64_t x, int64_t y) { return (x + y - 1) / y; }
constexpr int64_t round_up(int64_t x, int64_t y) { return ceil_div(x, y) * y; }

}  // namespace karat
