// kv_append. The packs of a key and then of its value make a row, of which a thread moves a few.
#include "common/divisor.cuh"
#include "common/in_place.h"
#include "common/overlap.cuh"
#include "common/strided.cuh"
#include "common/whole_packs.cuh"
#include "karat/cache.h"

namespace karat::kernels {
namespace {

/// Keys or values.
struct Side {
  Strided<3> x;
  Strided<4> cache;  ///< [pages, page_size, hk, d]
  Strided<4> scale;  ///< [pages, page_size, hk, 1]
};

struct Append {
  Side sides[2];
  Strided<1> slots, batch_index, position, indptr;
  Strided<2> table;  ///< a CSR table is one row
  Divisor page_size, lanes, heads;
  int64_t items;
  int64_t first_value;  ///< its column in a row
  bool has_token_scales;

  /// The token's page and slot. The page is negative if it is skipped.
  [[nodiscard]] __device__ Quotient place_of(int64_t token) const {
    if (slots.data != nullptr) {
      const int64_t slot = slots.index(token);
      return slot < 0 ? Quotient{-1, 0} : page_size.into(slot);
    }
    const int sequence = batch_index.at<int>(token);
    if (sequence < 0) return {-1, 0};
    const auto [column, slot] = page_size.into(position.at<int>(token));
    return {table.at<int>(sequence, column + (indptr.data != nullptr ? indptr.at<int>(sequence) : 0)), slot};
  }
};

__device__ KARAT_NOINLINE Floats quotients_of_any(Floats x, float scale) {
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) x[i] = __fdiv_rn(x[i], scale);
  return x;
}

/// x / scale, as far as an FP8 code can tell. These are the steps of a division, with one test of the range
/// for all: a quotient below it is zero in FP8. Their signs are such that -0 stays.
__device__ __forceinline__ Floats quotients(const Floats& x, float scale) {
  const float rough = reciprocal_flushing(scale), reciprocal = fmaf(rough, fmaf(-scale, rough, 1), rough);
  Floats result;
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    const float first = x[i] * reciprocal;
    squares = fmaf(first, first, squares);
    result[i] = fmaf(fmaf(first, scale, -x[i]), -reciprocal, first);
  }
  return squares < 0x1p80F && scale > 0x1p-40F && scale < 0x1p40F ? result : quotients_of_any(x, scale);
}

/// With whole packs, a thread has 64 bytes in flight.
template <int kBytes, bool kIsWhole>
constexpr int kPacks = kIsWhole ? 8 / kBytes : 1;

template <int kBytes, bool kIsWhole>
__global__ void __launch_bounds__(kItemThreads, kIsWhole ? 4 : 2)
    append_kernel(const __grid_constant__ Append p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  using Col = std::conditional_t<kIsWhole, unsigned, int64_t>;
  const Side &keys = p.sides[0], &values = p.sides[1];
  for (int64_t item = first_item(); item < p.items; item += item_stride()) {
    const auto [row, lane] = p.lanes.into(item);
    const auto [token, head] = p.heads.into(row);
    // Calls `visit(u, whether it is of the value, its line, its first column)` for each of the thread's
    // packs.
    const auto for_each = [&, first = static_cast<Col>(lane)](const Line& key, const Line& value,
                                                              const auto& visit) {
      const auto first_value = static_cast<Col>(p.first_value),
                 end = static_cast<Col>(p.first_value + value.length);
#pragma unroll
      for (int u = 0; u < kPacks<kBytes, kIsWhole>; ++u) {
        const Col col = (first + u * static_cast<Col>(p.lanes.value())) * kPackSize;
        const bool is_value = col >= first_value;
        const Line line = {is_value ? value.start : key.start, is_value ? value.step : key.step,
                           is_value ? value.length : key.length};
        if (col < end) visit(u, is_value, line, is_value ? col - first_value : col);
      }
    };
    Pack<kBytes> loaded[kPacks<kBytes, kIsWhole>];
    for_each(
        keys.x.line(token, head), values.x.line(token, head),
        [&](int u, bool, const Line& line, Col col) { loaded[u] = load_pack<kBytes>(line, col, kIsWhole); });
    const bool has_scales = keys.scale.data != nullptr;
    float2 scales = {};
    if (has_scales && !p.has_token_scales)  // these need not wait for the slot
      scales = {keys.scale.at<float>(0, 0, head), values.scale.at<float>(0, 0, head)};
    const auto [page, slot] = p.place_of(token);
    if (page < 0) continue;
    if (p.has_token_scales)
      scales = {keys.scale.at<float>(page, slot, head), values.scale.at<float>(page, slot, head)};
    for_each(keys.cache.line(page, slot, head), values.cache.line(page, slot, head),
             [&](int u, bool is_value, const Line& line, Col col) {
               if (!has_scales) return store_pack(line, col, loaded[u], kIsWhole);
               const Floats scaled =
                   quotients(widen(loaded[u], keys.x.dtype), is_value ? scales.y : scales.x);
               store_pack(line, col, narrow<1>(scaled, keys.cache.dtype), kIsWhole);
             });
  }
}

/// The keys (0) or values (1) of any cache, as [pages, page_size, hk, d].
TensorView side_of(const TensorView& cache, KvLayout layout, int side) {
  const int packed = cache.rank - 4;
  const std::array<int, 4> axes = layout == KvLayout::hpsd ? std::array{1, 2 + packed, 0, 3 + packed}
                                  : layout == KvLayout::nhd
                                      ? std::array{0, 1 + packed, 2 + packed, 3 + packed}
                                      : std::array{0, 2 + packed, 1 + packed, 3 + packed};
  const int64_t offset = int64_t{side} * packed * cache.strides[axes[0] + 1] * size_of(cache.dtype);
  TensorView view = {.data = static_cast<char*>(cache.data) + offset, .dtype = cache.dtype, .rank = 4};
  for (int axis = 0; axis < 4; ++axis) {
    view.shape[axis] = cache.shape[axes[axis]];
    view.strides[axis] = cache.strides[axes[axis]];
  }
  return view;
}

/// One scale for each row of side_of's result.
TensorView scales_of(TensorView scale, KvLayout layout) {
  if (scale.rank == 3) {
    scale.shape[scale.rank++] = 1;
    return side_of(scale, layout, 0);
  }
  scale.strides = {0, 0, scale.size() > 1 ? scale.strides[0] : 0, 0};
  scale.rank = 4;
  return scale;
}

std::pair<TensorView, TensorView> keys_and_values(const KvAppendArgs& args) {
  if (args.kv_cache.after.present())
    return {side_of(args.kv_cache.after, args.layout, 0), side_of(args.kv_cache.after, args.layout, 1)};
  if (!args.joined_cache.after.present())
    return {side_of(args.k_cache.after, args.layout, 0), side_of(args.v_cache.after, args.layout, 0)};
  TensorView keys = side_of(args.joined_cache.after, args.layout, 0), values = keys;
  keys.shape[3] = args.k.shape[2];
  values.shape[3] = args.v.shape[2];
  values.data = static_cast<char*>(keys.data) + keys.shape[3] * keys.strides[3] * size_of(keys.dtype);
  return {keys, values};
}

void run_portable(const KvAppendArgs& args, const Launch& launch) {
  for (const Updated& cache : {args.k_cache, args.v_cache, args.kv_cache, args.joined_cache})
    copy_unless_in_place(cache.before, cache.after, launch);
  const auto [keys, values] = keys_and_values(args);
  const bool is_fp8 = size_of(keys.dtype) == 1;
  const bool is_whole = has_whole_packs(args.k) && has_whole_packs(args.v) && has_whole_packs(keys) &&
                        has_whole_packs(values) && args.k.shape[2] + args.v.shape[2] <= INT32_MAX;
  dispatch_size<2, 4>(args.k.dtype, [&](auto bytes) {
    const int64_t first_value = ceil_div(args.k.shape[2], kPackSize) * kPackSize;
    const int64_t lanes =
        ceil_div(first_value + args.v.shape[2], int64_t{kPackSize} * (is_whole ? kPacks<bytes, true> : 1));
    const Append p = {
        .sides = {{args.k, keys, is_fp8 ? scales_of(args.k_scale, args.layout) : TensorView{}},
                  {args.v, values, is_fp8 ? scales_of(args.v_scale, args.layout) : TensorView{}}},
        .slots = args.position.present() ? TensorView{} : args.slots,
        .batch_index = args.batch_index,
        .position = args.position,
        .indptr = args.kv_indptr,
        .table = args.kv_indptr.present() ? args.kv_indices : args.block_tables,
        .page_size = Divisor(keys.shape[1]),
        .lanes = Divisor(lanes),
        .heads = Divisor(args.k.shape[1]),
        .items = args.k.shape[0] * args.k.shape[1] * lanes,
        .first_value = first_value,
        .has_token_scales = is_fp8 && (args.k_scale.rank == 3 || args.v_scale.rank == 3)};
    launch_overlapped(is_whole ? append_kernel<bytes, true> : append_kernel<bytes, false>,
                      grid_of_items(p.items, launch), launch, p);
  });
}

}  // namespace

Kernels<KvAppendArgs> KvAppendArgs::kernels() {
  static constexpr Kernel<KvAppendArgs> kKernels[] = {{.name = "portable", .run = run_portable}};
  return kKernels;
}

}  // namespace karat::kernels
