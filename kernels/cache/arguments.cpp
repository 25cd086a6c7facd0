// Argument checks of kv_append and merge_attention.
#include "common/checks.h"
#include "karat/cache.h"
#include "karat/call.h"

namespace karat::kernels {
namespace {

void check_cache(const Checks& checks, const std::string& name, const Updated& cache,
                 const KvAppendArgs& args, int64_t width) {
  std::vector<int64_t> shape = {kAny, kAny, kAny, width};
  shape[args.layout == KvLayout::hpsd ? 0 : args.layout == KvLayout::hnd ? 1 : 2] = args.k.shape[1];
  if (&cache == &args.kv_cache) shape.insert(shape.begin() + (args.layout == KvLayout::hpsd ? 2 : 1), 2);
  checks.tensor(name.c_str(), cache.before, {args.k.dtype, DType::e4m3, DType::e5m2}, shape);
  checks.like((name + "_out").c_str(), cache.after, cache.before);
  const int64_t page_size = cache.before.shape[cache.before.rank - (args.layout == KvLayout::nhd ? 3 : 2)];
  checks.that(page_size > 0, "page_size must be at least 1", 0);
}

void check_addresses(const Checks& checks, const KvAppendArgs& args) {
  const int64_t tokens = args.k.shape[0];
  if (!args.position.present()) return checks.tensor("slots", args.slots, {DType::i64, DType::i32}, {tokens});
  checks.tensor("position", args.position, {DType::i32}, {tokens});
  checks.like("batch_index", args.batch_index, args.position);
  if (!args.kv_indptr.present())
    return checks.tensor("block_tables", args.block_tables, {DType::i32}, {kAny, kAny});
  checks.tensor("kv_indptr", args.kv_indptr, {DType::i32}, {kAny});
  checks.tensor("kv_indices", args.kv_indices, {DType::i32}, {kAny});
}

}  // namespace

void KvAppendArgs::check() const {
  const Checks checks("kv_append");
  const bool is_packed = kv_cache.before.present(), is_joined = joined_cache.before.present();
  checks.tensor("k", k, kFloats, {kAny, kAny, kAny});
  checks.tensor("v", v, {k.dtype}, {k.shape[0], k.shape[1], is_packed ? k.shape[2] : kAny});
  const Updated& first = is_packed ? kv_cache : is_joined ? joined_cache : k_cache;
  check_cache(checks,
              is_packed   ? "kv_cache"
              : is_joined ? "joined_cache"
                          : "k_cache",
              first, *this, k.shape[2] + (is_joined ? v.shape[2] : 0));
  if (&first == &k_cache) {
    const auto& shape = k_cache.before.shape;
    checks.tensor("v_cache", v_cache.before, {first.before.dtype},
                  {shape[0], shape[1], shape[2], v.shape[2]});
    checks.like("v_cache_out", v_cache.after, v_cache.before);
  }
  check_addresses(checks, *this);
  if (size_of(first.before.dtype) > 1) return;
  std::vector<int64_t> rows = shape_of(first.before);
  rows.pop_back();
  if (is_packed) rows.erase(rows.begin() + (layout == KvLayout::hpsd ? 2 : 1));
  checks.tensor("k_scale", k_scale, {DType::f32},
                k_scale.rank == 3 ? rows : std::vector{k_scale.size() == 1 ? 1 : k.shape[1]});
  checks.like("v_scale", v_scale, k_scale);
}

KvAppendArgs KvAppendArgs::from(const Call& call) {
  return {.k = call.tensor("k"),
          .v = call.tensor("v"),
          .k_cache = {call.tensor("k_cache"), call.tensor("k_cache_out")},
          .v_cache = {call.tensor("v_cache"), call.tensor("v_cache_out")},
          .kv_cache = {call.tensor("kv_cache"), call.tensor("kv_cache_out")},
          .joined_cache = {call.tensor("joined_cache"), call.tensor("joined_cache_out")},
          .layout = call.choice<KvLayout>("kv_layout", {"hpsd", "nhd", "hnd"}),
          .slots = call.tensor("slots"),
          .batch_index = call.tensor("batch_index"),
          .position = call.tensor("position"),
          .block_tables = call.tensor("block_tables"),
          .kv_indptr = call.tensor("kv_indptr"),
          .kv_indices = call.tensor("kv_indices"),
          .k_scale = call.tensor("k_scale"),
          .v_scale = call.tensor("v_scale")};
}

void MergeAttentionArgs::check() const {
  const Checks checks("merge_attention");
  checks.tensor("o_parts", o_parts, kFloats, {kAny, kAny, kAny, kAny});
  const auto& shape = o_parts.shape;
  checks.tensor("lse_parts", lse_parts, {DType::f32}, {shape[0], shape[1], shape[2]});
  checks.tensor("o", o, {o_parts.dtype}, {shape[1], shape[2], shape[3]});
  checks.tensor("lse", lse, {DType::f32}, {shape[1], shape[2]});
}

MergeAttentionArgs MergeAttentionArgs::from(const Call& call) {
  return {.o_parts = call.tensor("o_parts"),
          .lse_parts = call.tensor("lse_parts"),
          .o = call.tensor("o"),
          .lse = call.tensor("lse"),
          .lse_is_base_2 = call.text("lse_base") == "2",
          .plus_inf_is_empty = call.text("empty") == "any_inf"};
}

}  // namespace karat::kernels
