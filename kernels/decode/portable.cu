// The portable decode kernels, in f32 on the ordinary cores: any dtype, size and strides.
#include "common/team.cuh"
#include "decode/attention.cuh"
#include "decode/logits.cuh"

namespace karat::kernels::decode {
namespace {

constexpr int kThreads = 128;

__device__ float load_element(const char* address, DType dtype) {
  if (dtype == DType::i8) return static_cast<int8_t>(*address);
  if (dtype != DType::e4m3 && dtype != DType::e5m2) return load_float(address, 0, dtype);
  const auto code = static_cast<__nv_fp8_storage_t>(*address);
  return __half2float(__half(__nv_cvt_fp8_to_halfraw(code, dtype == DType::e4m3 ? __NV_E4M3 : __NV_E5M2)));
}

/// The tokens that a block works on together.
struct TokenTile {
  const char* values[kThreads];
  float weights[kThreads];
  float scratch[kTeamScratchBytes / sizeof(float)];
};

__device__ float dot_of(const Operand& q, const char* query, const Operand& k, const char* key, int64_t width,
                        float dot) {
  for (int64_t p = 0; p < width; ++p)
    dot = fmaf(load_float(query + p * q.stride_bytes[2], 0, q.dtype),
               load_element(key + p * k.stride_bytes[3], k.dtype), dot);
  return dot;
}

/// One head against its keys [first, end). A thread scores one token of a tile, then adds the whole tile to
/// its own columns of the partial result.
__device__ void attend(const PagedAttention& problem, int64_t row, int64_t head, const Keys& keys,
                       int64_t first, int64_t end, int64_t index) {
  auto& tile = *shared_memory<TokenTile>();
  const int64_t kv_head = head / problem.group;
  float* partial = problem.partial(index);
  for (int64_t p = threadIdx.x; p < problem.dvo; p += kThreads) partial[p] = 0;
  Statistics total = {kLowestScore, 0};
  for (; first < end; first += kThreads) {
    float score = -INFINITY;
    float v_scale = 1;
    const int64_t key = first + threadIdx.x;
    const auto [entry, within] =
        problem.table.look_up(keys.sequence, keys.first_entry, static_cast<unsigned>(keys.first + key));
    tile.values[threadIdx.x] = nullptr;
    if (key < end && *entry >= 0) {
      const auto [page, slot] = problem.table.place(*entry, within);
      float dot = dot_of(problem.q, problem.q.at(row, head), problem.k_pages,
                         problem.k_pages.at(kv_head, page, slot), problem.head_dim, 0);
      dot = dot_of(problem.q_pe, problem.q_pe.at(row, head), problem.kpe, problem.kpe.at(0, page, slot),
                   problem.dr, dot);
      if (problem.k_scale.data != nullptr) dot *= *problem.k_scale.at<float>(kv_head, page, slot);
      if (problem.v_scale.data != nullptr) v_scale = *problem.v_scale.at<float>(kv_head, page, slot);
      score = problem.score(dot, problem.modifiers.slope(keys.sequence, head),
                            fabsf(static_cast<float>(keys.position - key)));
      tile.values[threadIdx.x] = problem.v_pages.at(kv_head, page, slot);
    }
    const float largest = fmaxf(total.largest, team_reduce(score, Max{}, kLowestScore, tile.scratch));
    const float decay = expf(total.largest - largest);
    const float weight = expf(score - largest);
    total = {largest, total.sum * decay + weight};
    tile.weights[threadIdx.x] = weight * v_scale;
    __syncthreads();
    const int64_t count = std::min(end - first, int64_t{kThreads});
    for (int64_t p = threadIdx.x; p < problem.dvo; p += kThreads) {
      const int64_t offset = p * problem.v_pages.stride_bytes[3];
      float sum = 0;
      for (int t = 0; t < count; ++t) {
        if (tile.values[t] != nullptr)
          sum = fmaf(tile.weights[t], load_element(tile.values[t] + offset, problem.v_pages.dtype), sum);
      }
      partial[p] = fmaf(partial[p], decay, sum);
    }
    __syncthreads();  // the next tile overwrites this one
  }
  total.sum = team_reduce(total.sum, Sum{}, 0, tile.scratch);
  if (threadIdx.x == 0) problem.statistics[index] = total;
}

/// Cuts every query's keys into at most `splits` ranges.
__global__ void __launch_bounds__(kThreads, 1)
    attention_kernel(const __grid_constant__ PagedAttention problem, int64_t splits) {
  for (int64_t job = blockIdx.x; job < problem.rows * splits * problem.heads; job += gridDim.x) {
    const auto [slot, head] = divide(job, problem.heads);
    const auto [row, split] = divide(slot, splits);
    const Keys keys = problem.keys_of(row);
    const int64_t length = keys.count;
    const int64_t tokens =
        ceil_div(std::max<int64_t>(divide(length + splits - 1, splits).quotient, 1), 64) * 64;
    const int64_t count = std::max<int64_t>(divide(length + tokens - 1, tokens).quotient, 1);
    if (split >= count) continue;
    if (split == 0 && head == 0 && threadIdx.x == 0) problem.ranges[row] = {slot, slot + count};
    attend(problem, row, head, keys, split * tokens, std::min((split + 1) * tokens, length),
           problem.partial_index(slot, head));
  }
}

/// Many queries fill a GPU uncut, and their partial results would take much workspace.
int64_t portable_splits(const PagedCall& call) {
  constexpr int64_t kEnoughJobs = 1 << 16;
  const int64_t wanted =
      std::min(call.k_splits, ceil_div(kEnoughJobs, std::max<int64_t>(call.rows() * call.heads(), 1)));
  return std::clamp<int64_t>(ceil_div(call.most_keys(), kThreads), 1, wanted);
}

constexpr int kHeadTile = 16;

/// Some heads of one query, widened to f32, with zeros beyond the last head.
struct QueryTile {
  alignas(16) float values[kThreads][kHeadTile];
};

/// The sum over heads for this thread's key, which may be null. The whole block has to call it.
__device__ float sum_over_heads(const Logits& problem, int64_t sequence, int64_t row, const char* key) {
  auto& tile = *shared_memory<QueryTile>();
  float sum = 0;
  for (int64_t first_head = 0; first_head < problem.heads; first_head += kHeadTile) {
    const int64_t heads = std::min(problem.heads - first_head, int64_t{kHeadTile});
    float dots[kHeadTile] = {};
    for (int64_t first = 0; first < problem.head_dim; first += kThreads) {
      const int64_t terms = std::min(problem.head_dim - first, int64_t{kThreads});
      __syncthreads();  // the tile before has been read
      for (int h = 0; h < kHeadTile && threadIdx.x < terms; ++h) {
        tile.values[threadIdx.x][h] =
            h < heads
                ? load_element(problem.q.at(sequence, row, first_head + h, first + threadIdx.x), DType::e4m3)
                : 0;
      }
      __syncthreads();
      for (int p = 0; p < terms && key != nullptr; ++p) {
        const float element = load_element(key + (first + p) * problem.keys.stride_bytes[2], DType::e4m3);
#pragma unroll
        for (int h = 0; h < kHeadTile; ++h) dots[h] = fmaf(tile.values[p][h], element, dots[h]);
      }
    }
#pragma unroll
    for (int h = 0; h < kHeadTile; ++h) {
      if (h < heads)
        sum = fmaf(*problem.weights.at<float>(sequence * problem.rows + row, first_head + h),
                   rectify(dots[h]), sum);
    }
  }
  return sum;
}

/// A block per row and run of columns, and a thread per column.
__global__ void __launch_bounds__(kThreads) logits_kernel(const __grid_constant__ Logits problem) {
  const int64_t runs = ceil_div(problem.columns, kThreads);
  for (int64_t job = blockIdx.x; job < problem.sequences * problem.rows * runs; job += gridDim.x) {
    const auto [line, run] = divide(job, runs);
    const auto [sequence, row] = divide(line, problem.rows);
    const Window window = problem.window(sequence, row);
    const int64_t first_key = run * kThreads + window.shift;
    const int64_t column = run * kThreads + threadIdx.x;
    const char* key = nullptr;
    float scale = 0;
    const int64_t j = first_key + threadIdx.x;
    const bool is_inside = j >= window.start && j < window.end;
    if (is_inside) {
      const auto [index, slot] = problem.page_size.into(j);
      const int page = problem.page(sequence, index);
      key = problem.keys.at(page, slot);
      memcpy(&scale, problem.scales.at(page, slot), sizeof scale);
    }
    const bool meets_window = first_key < window.end && first_key + kThreads > window.start;
    const float sum = meets_window ? sum_over_heads(problem, sequence, row, key) : 0;
    if (is_inside || (problem.cleans && column < problem.columns))
      *problem.logits.at<float>(line, column) = is_inside ? sum * scale : -INFINITY;
  }
}

}  // namespace

size_t portable_attention_workspace(const PagedCall& call, const Launch& /*launch*/) {
  return PagedAttention::workspace_bytes(call, call.rows() * portable_splits(call));
}

void run_portable_attention(const PagedCall& call, const Launch& launch) {
  if (call.rows() * call.heads() == 0) return;
  const int64_t splits = portable_splits(call);
  const PagedAttention problem = PagedAttention::of(call, call.rows() * splits, launch);
  const unsigned blocks = blocks_for(problem.rows * splits * problem.heads, launch);
  launch_kernel(attention_kernel, {blocks, kThreads, sizeof(TokenTile)}, launch, problem, splits);
  merge_partials(problem, splits, launch);
}

void run_portable_logits(const Logits& problem, const Launch& launch) {
  const int64_t jobs = problem.sequences * problem.rows * ceil_div(problem.columns, kThreads);
  launch_kernel(logits_kernel, {blocks_for(jobs, launch), kThreads, sizeof(QueryTile)}, launch, problem);
}

}  // namespace karat::kernels::decode
