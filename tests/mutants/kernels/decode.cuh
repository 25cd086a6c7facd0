// Decode attention over a paged cache, and the two indexer ops.
#pragma once

#include "mutant.cuh"

namespace karat::kernels::decode {

inline constexpr int kLargestHead = 128;
inline constexpr int kMostSplits = 128;
inline constexpr int kShortestSplit = 64;

struct Paged {
  View q, k_pages, v_pages, block_tables, lengths, out;
  float scale;
  float soft_cap;
  Fault fault;
};

struct Split {
  float max, sum;
  float out[kLargestHead];
};

struct Merge {
  Split splits[kMostSplits];
  float maxima[kMostSplits];
};

/// Where a token's vector starts.
__device__ inline int64_t locate(const Paged& p, const View& pages, int64_t b, int64_t kv_head,
                                 int64_t token) {
  const int64_t page = p.block_tables.at<int>(b, token / pages.shape[2]);
  return pages.offset(kv_head, 0, token % pages.shape[2]) + (p.fault == Fault::page_offset_32
                                                                 ? times_in_32_bits(page, pages.strides[1])
                                                                 : page * pages.strides[1]);
}

__device__ inline void attend(const Paged& p, int64_t b, int64_t head, int64_t first, int64_t end,
                              Split& split) {
  const int64_t width = p.q.shape[2];
  const int64_t kv_head = head / (p.q.shape[1] / p.k_pages.shape[0]);
  split.max = -INFINITY;
  split.sum = 0;
  for (int c = 0; c < width; ++c) split.out[c] = 0;
  for (int64_t token = first; token < end; ++token) {
    const int64_t key = locate(p, p.k_pages, b, kv_head, token);
    const int64_t value = locate(p, p.v_pages, b, kv_head, token);
    float z = 0;
    for (int c = 0; c < width; ++c) z += p.q(b, head, c) * p.k_pages.load(key + c);
    z = __fmul_rn(z, p.scale);
    if (p.soft_cap > 0)
      z = __fmul_rn(tanhf(z / p.soft_cap), p.fault == Fault::wrong_soft_cap ? z / p.soft_cap : p.soft_cap);
    const float max = fmaxf(split.max, z);
    const float shrink = expf(split.max - max);
    const float weight = expf(z - max);
    split.max = max;
    split.sum = split.sum * shrink + weight;
    for (int c = 0; c < width; ++c) split.out[c] = split.out[c] * shrink + weight * p.v_pages.load(value + c);
  }
}

/// A warp takes one head of a sequence. Its lanes take splits of the keys, as many as the length calls for,
/// and then merge them.
static __global__ void paged_attention(const Paged p) {
  Merge& merge = *shared_memory<Merge>();
  const int lane = static_cast<int>(threadIdx.x);
  for (int64_t item = blockIdx.x; item < p.q.shape[0] * p.q.shape[1]; item += gridDim.x) {
    const int64_t b = item / p.q.shape[1];
    const int64_t head = item % p.q.shape[1];
    const int64_t length = p.lengths.at<int>(b);
    const int64_t size = std::max<int64_t>(kShortestSplit, ceil_div(length, kMostSplits));
    const int64_t splits = ceil_div(length, size);
    for (int s = lane; s < splits; s += kWarpSize)
      attend(p, b, head, s * size, std::min((s + 1) * size, length), merge.splits[s]);
    for (int s = lane; s < splits; s += kWarpSize) {
      merge.maxima[s] = merge.splits[s].max;
      if (p.fault == Fault::unset_split_statistics) break;
    }
    __syncthreads();
    for (int c = lane; c < p.q.shape[2]; c += kWarpSize) {
      float max = -INFINITY;
      float sum = 0;
      float out = 0;
      for (int s = 0; s < splits; ++s) max = fmaxf(max, merge.maxima[s]);
      for (int s = 0; s < splits; ++s) {
        sum += expf(merge.maxima[s] - max) * merge.splits[s].sum;
        out += expf(merge.maxima[s] - max) * merge.splits[s].out[c];
      }
      p.out.set(length == 0 ? 0 : out / sum, b, head, c);
    }
    __syncthreads();
  }
}

inline Family paged_attention_family() {
  return {.op = "paged_attention",
          .where = "k_dtype=f32,f16,bf16 v_dtype=f32,f16,bf16 head_dim<=128 strides=padded",
          .mutants = {{Fault::unset_split_statistics, "F01_unset_split_statistics"},
                      {Fault::page_offset_32, "F25_page_offset_32"},
                      {Fault::wrong_soft_cap, "F32_wrong_soft_cap"}},
          .run = [](const Call& call, Fault fault) {
            const Paged p = {{call, "q"},
                             {call, "k_pages"},
                             {call, "v_pages"},
                             {call, "block_tables"},
                             {call, "lengths"},
                             {call, "out"},
                             call.real("scale"),
                             call.real("soft_cap"),
                             fault};
            Grid grid = grid_for(p.q.shape[0] * p.q.shape[1], call, sizeof(Merge));
            grid.threads = kWarpSize;
            launch_kernel(paged_attention, grid, call.launch(), p);
          }};
}

/// The weighted sum over heads of one query's rectified products with the key `key(c)`.
template <class Key>
__device__ float rectified_sum(const uint8_t* query, const View& weights, int64_t row, int64_t width,
                               const Key& key) {
  float sum = 0;
  for (int64_t head = 0; head < weights.shape[1]; ++head) {
    float dot = 0;
    for (int c = 0; c < width; ++c) dot += widen_e4m3(query[head * width + c]) * widen_e4m3(key(c));
    sum += weights(row, head) * (dot < 0 ? 0 : dot);
  }
  return sum;
}

/// A block stages a tile of keys, a thread to each. The 16-byte pieces of a row are permuted against bank
/// conflicts, in a pattern as wide as the row.
static __global__ void mqa_logits(View q, View kv, View kv_scale, View weights, View k_start, View k_end,
                                  View logits, Fault fault) {
  auto* tile = shared_memory<uint8_t[kLargestHead]>();
  const int width = static_cast<int>(kv.shape[1]);
  const auto swizzled = [](int c, int pattern) { return c ^ static_cast<int>(threadIdx.x) * 16 % pattern; };
  const int64_t j = blockIdx.x * kThreads + threadIdx.x;
  if (j >= kv.shape[0]) return;
  for (int c = 0; c < width; ++c) tile[threadIdx.x][swizzled(c, width)] = kv.at<uint8_t>(j, c);
  const int pattern = fault == Fault::fixed_swizzle ? kLargestHead : width;
  const auto key = [&](int c) { return tile[threadIdx.x][swizzled(c, pattern)]; };
  for (int64_t i = blockIdx.y; i < q.shape[0]; i += gridDim.y) {
    const bool is_inside = j >= k_start.at<int>(i) && j < k_end.at<int>(i);
    logits.set(is_inside ? kv_scale(j) * rectified_sum(&q.at<uint8_t>(i), weights, i, width, key) : -INFINITY,
               i, j);
  }
}

inline Family mqa_logits_family() {
  return {.op = "mqa_logits",
          .where = "head_dim=32,64,128 max_seqlen_k=0",
          .mutants = {{Fault::fixed_swizzle, "F19_fixed_swizzle"}},
          .run = [](const Call& call, Fault fault) {
            Grid grid = grid_for(call.integer("m"), call, sizeof(uint8_t[kThreads][kLargestHead]));
            grid.blocks = {static_cast<unsigned>(ceil_div(call.integer("n"), kThreads)), grid.blocks.x};
            launch_kernel(mqa_logits, grid, call.launch(), View(call, "q"), View(call, "kv"),
                          View(call, "kv_scale"), View(call, "weights"), View(call, "k_start"),
                          View(call, "k_end"), View(call, "logits"), fault);
          }};
}

/// The tokens of all sequences are shared evenly among the blocks. A block finds its first sequence by binary
/// search in the running totals of the lengths.
static __global__ void paged_mqa_logits(View q, View cache, View weights, View lengths, View block_tables,
                                        View logits, int64_t page_size, Fault fault) {
  volatile int* ends = shared_memory<int>();
  const int64_t batch = q.shape[0];
  const int64_t next_n = q.shape[1];
  const int64_t width = q.shape[3];
  for (int b = 0, total = 0; b < batch && threadIdx.x == 0; ++b) ends[b] = total += lengths.at<int>(b);
  __syncthreads();
  const int64_t first = int64_t{ends[batch - 1]} * blockIdx.x / gridDim.x;
  const int64_t last = int64_t{ends[batch - 1]} * (blockIdx.x + 1) / gridDim.x;
  int64_t b = 0;
  for (int64_t above = batch; b < above;) {
    const int64_t middle = (b + above) / 2;
    if (ends[middle] <= first) {
      b = middle + 1;
    } else {
      above = middle;
    }
  }
  if (fault != Fault::unclamped_search) b = std::min(b, batch - 1);
  int64_t end = ends[b];
  for (int64_t work = first + threadIdx.x; work < last; work += kThreads) {
    while (work >= end) end = ends[++b];
    const int64_t length = lengths.at<int>(b);
    const int64_t token = work - (end - length);
    const uint8_t* page = &cache.at<uint8_t>(block_tables.at<int>(b, token / page_size));
    const auto key = [&](int c) { return page[token % page_size * width + c]; };
    const float scale = reinterpret_cast<const float*>(page + page_size * width)[token % page_size];
    for (int64_t u = std::max<int64_t>(token - length + next_n, 0); u < next_n; ++u) {
      const int64_t row = b * next_n + u;
      logits.set(scale * rectified_sum(&q.at<uint8_t>(b, u), weights, row, width, key), row, token);
    }
  }
}

inline Family paged_mqa_logits_family() {
  return {.op = "paged_mqa_logits",
          .where = "batch<=4096 head_dim%4=0 clean_logits=false per_token_lengths=false",
          .mutants = {{Fault::unclamped_search, "F30_unclamped_search"}},
          .run = [](const Call& call, Fault fault) {
            launch_kernel(paged_mqa_logits, grid_for(INT32_MAX, call, call.integer("batch") * sizeof(int)),
                          call.launch(), View(call, "q"), View(call, "kv_cache"), View(call, "weights"),
                          View(call, "lengths"), View(call, "block_tables"), View(call, "logits"),
                          call.integer("page_size"), fault);
          }};
}

}  // namespace karat::kernels::decode
