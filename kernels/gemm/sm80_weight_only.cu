// weight_only_gemm for few rows: the codes go from global memory through registers into mma.sync.
//
// A block has 32 columns and 16 rows of d, and its warps take turns at chunks of 128 terms. The weights are
// the instruction's A. Lane 4g + t reads words of columns 4g to 4g + 3, and row g of `a` for the same eight
// terms; the order of terms within a multiply does not matter as long as both agree. A code becomes a 16-bit
// number exactly, so the sum of a run of terms is scaled in f32. At the end the warps' sums are added in a
// fixed order.
//
// It reads k8 in place. Other packings, and tensors that are not aligned, are repacked first.
#include "common/convert.cuh"
#include "common/divisor.cuh"
#include "gemm/weight_only.h"
#include "gemm/workspace.h"
#include "sm80/copies.cuh"
#include "sm80/warp_mma.cuh"

namespace karat::kernels {
namespace {

constexpr int kTileRows = 16, kTileCols = 32;
constexpr int kStepTerms = 32, kChunkSteps = 4, kChunkTerms = kStepTerms * kChunkSteps;
constexpr int kMostWarps = 16;
/// Each further tile of rows reads the codes again, from L2.
constexpr int kMostRows = 128;

struct Problem {
  Weights w;
  Matrix a, d;
  Divisor runs_per_group;
  int row_tiles, tiles;
};

struct WarpSums {
  alignas(16) float rows[kTileRows][kTileCols + 4];  // the padding spreads the rows over the banks
};

/// The nibbles 0 and 4 of `codes`, less `zeros`, as two 16-bit numbers. Both start from kOrigin, a number
/// whose last bit is worth 1.
template <DType kDType>
struct Codes {
  static constexpr uint32_t kOrigin = kDType == DType::f16 ? 0x64006400 : 0x43004300;

  __device__ static uint32_t zero_pair(uint32_t zeros, int col) {
    return __byte_perm(zeros, kOrigin, 0x5050 + col * 0x0101);
  }

  __device__ static uint32_t pair(uint32_t codes, uint32_t zeros) {
    uint32_t bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(bits) : "r"(codes), "r"(0x000F000F), "r"(kOrigin));
    using Pair = std::conditional_t<kDType == DType::f16, __half2, __nv_bfloat162>;
    const Pair difference =
        __hsub2(reinterpret_cast<const Pair&>(bits), reinterpret_cast<const Pair&>(zeros));
    return reinterpret_cast<const uint32_t&>(difference);
  }
};

template <class T>
__device__ const T* address(const Stack& stack, int row, int col) {
  return static_cast<const T*>(stack.data) + row * stack.row_stride + col;
}

/// One lane's part of a tile. A run is kRunSteps steps, which lie in one group.
template <DType kDType, int kRunSteps>
class Lane {
 public:
  __device__ Lane(const Problem& p, int first_row, int first_col)
      : p_(p),
        first_col_(first_col),
        col_(first_col + lane() / 4 * 4 < p.w.n ? first_col + lane() / 4 * 4 : first_col),
        has_lower_rows_(first_row + 8 < p.a.rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      rows_[half] = p.a.row(min(first_row + lane() / 4 + 8 * half, static_cast<int>(p.a.rows) - 1)).start;
  }

  /// Brings a chunk into L2, so that its loads need not wait for memory.
  __device__ __forceinline__ void prefetch(int first_term) const {
    const Weights& w = p_.w;
    const int col = min(first_col_ + lane() % 2 * 16, static_cast<int>(w.n) - 1);
    const int term = first_term + lane() / 2 * kCodesPerWord;
    if (term >= w.k) return;
    sm80::prefetch_address(address<uint32_t>(w.code, term / kCodesPerWord, col));
    if (lane() % (8 * kRunSteps) != 0) return;
    sm80::prefetch_address(address<uint16_t>(w.scale, group_of(term), first_col_));
    if (w.zero.data != nullptr) sm80::prefetch_address(zeros_at(group_of(term)));
  }

  __device__ __forceinline__ void add_chunk(int first_term) {
    const int k = static_cast<int>(p_.w.k);
    uint4 codes[kChunkSteps] = {}, a[kChunkSteps][2] = {};
    Run runs[kChunkSteps / kRunSteps] = {};
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      const int start = first_term + step * kStepTerms;
      if (step % kRunSteps == 0 && start < k) runs[step / kRunSteps] = load_run(group_of(start));
      const int term = start + lane() % 4 * kCodesPerWord;
      if (term >= k) continue;
      codes[step] =
          __ldcs(reinterpret_cast<const uint4*>(address<uint32_t>(p_.w.code, term / kCodesPerWord, col_)));
      a[step][0] = __ldg(reinterpret_cast<const uint4*>(rows_[0] + 2 * int64_t{term}));
      if (has_lower_rows_) a[step][1] = __ldg(reinterpret_cast<const uint4*>(rows_[1] + 2 * int64_t{term}));
    }
    has_lower_rows_ ? multiply<2>(codes, a, runs) : multiply<1>(codes, a, runs);
  }

  __device__ __forceinline__ void write(WarpSums& sums) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto& half = sums_[i / 2];
      *reinterpret_cast<float4*>(&sums.rows[i / 2 * 8 + lane() % 4 * 2 + i % 2][lane() / 4 * 4]) = {
          half[i % 2], half[2 + i % 2], half[4 + i % 2], half[6 + i % 2]};
    }
  }

 private:
  /// Of the lane's four columns, as loaded.
  struct Run {
    uint2 scales;
    uint32_t zeros;
  };

  __device__ static int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }

  [[nodiscard]] __device__ int group_of(int term) const {
    return static_cast<int>(
        p_.runs_per_group.into(static_cast<uint32_t>(term) / (kRunSteps * kStepTerms)).quotient);
  }

  [[nodiscard]] __device__ const void* zeros_at(int group) const {
    const Stack& zero = p_.w.zero;
    if (zero.dtype == DType::u8) return address<uint8_t>(zero, group, col_);
    return address<uint32_t>(zero, group, col_ / kCodesPerWord);
  }

  [[nodiscard]] __device__ __forceinline__ Run load_run(int group) const {
    return {__ldg(reinterpret_cast<const uint2*>(address<uint16_t>(p_.w.scale, group, col_))),
            p_.w.zero.data != nullptr ? __ldg(static_cast<const uint32_t*>(zeros_at(group))) : 0x08080808};
  }

  /// One to a byte.
  [[nodiscard]] __device__ __forceinline__ uint32_t zeros_of(const Run& run) const {
    uint32_t zeros = run.zeros;
    if (p_.w.zero.dtype == DType::i32) {
      const uint32_t nibbles = zeros >> col_ % kCodesPerWord * 4;
      zeros = __byte_perm(nibbles, nibbles >> 4, 0x5140) & 0x0F0F0F0F;
    }
    return zeros + p_.w.zero_offset * 0x01010101;
  }

  template <int kHalves>
  __device__ __forceinline__ void multiply(const uint4 (&codes)[kChunkSteps],
                                           const uint4 (&a)[kChunkSteps][2],
                                           const Run (&runs)[kChunkSteps / kRunSteps]) {
#pragma unroll
    for (int first = 0; first < kChunkSteps; first += kRunSteps) {
      const Run& run = runs[first / kRunSteps];
      const uint32_t zeros = zeros_of(run);
      float partial[kHalves][8] = {};
#pragma unroll
      for (int step = first; step < first + kRunSteps; ++step) add_step(partial, codes[step], a[step], zeros);
      const float2 low = widen_pair(run.scales.x, p_.w.scale.dtype),
                   high = widen_pair(run.scales.y, p_.w.scale.dtype);
      const float scales[4] = {low.x, low.y, high.x, high.y};
#pragma unroll
      for (int i = 0; i < 8 * kHalves; ++i)
        sums_[i / 8][i % 8] = fmaf(scales[i % 8 / 2], partial[i / 8][i % 8], sums_[i / 8][i % 8]);
    }
  }

  /// Multiply `part` has the terms 2 * part + (0, 4, 1, 5) of each lane's eight.
  template <int kHalves>
  __device__ __forceinline__ static void add_step(float (&partial)[kHalves][8], const uint4& codes,
                                                  const uint4 (&a)[2], uint32_t zeros) {
    const uint32_t words[4] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int part = 0; part < 2; ++part) {
#pragma unroll
      for (int col = 0; col < 4; col += 2) {
        uint32_t weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          weights[i] = Codes<kDType>::pair(words[col + i % 2] >> (8 * part + i / 2 * 4),
                                           Codes<kDType>::zero_pair(zeros, col + i % 2));
        }
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          const uint32_t low = part == 0 ? a[half].x : a[half].y, high = part == 0 ? a[half].z : a[half].w;
          sm80::mma<kDType>(partial[half] + 2 * col, weights,
                            {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)});
        }
      }
    }
  }

  const Problem& p_;
  int first_col_;
  int col_;  ///< a lane beyond d reads the tile's first columns, and one below it the last row
  bool has_lower_rows_;
  const char* rows_[2];
  float sums_[2][8] = {};  ///< [8 rows][2 * column + row % 2]
};

template <DType kDType, int kRunSteps>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, 1)
    streaming_product_kernel(const __grid_constant__ Problem p) {
  constexpr int kAhead = 2;  // turns
  auto* sums = shared_memory<WarpSums>();
  const auto warp = static_cast<int>(threadIdx.x / kWarpSize),
             warps = static_cast<int>(blockDim.x / kWarpSize);
  const int turn_terms = warps * kChunkTerms;
  for (auto tile = static_cast<int>(blockIdx.x); tile < p.tiles; tile += static_cast<int>(gridDim.x)) {
    const int first_row = tile % p.row_tiles * kTileRows, first_col = tile / p.row_tiles * kTileCols;
    Lane<kDType, kRunSteps> lane(p, first_row, first_col);
#pragma unroll
    for (int turn = 0; turn < kAhead; ++turn) lane.prefetch(warp * kChunkTerms + turn * turn_terms);
#pragma unroll 1
    for (int term = warp * kChunkTerms; term < p.w.k; term += turn_terms) {
      lane.prefetch(term + kAhead * turn_terms);
      lane.add_chunk(term);
    }
    lane.write(sums[warp]);
    __syncthreads();
    const auto col = static_cast<int>(threadIdx.x % kTileCols);
    for (int row = warp; row < kTileRows && first_row + row < p.d.rows && first_col + col < p.d.cols;
         row += warps) {
      float total = 0;
      for (int other = 0; other < warps; ++other) total += sums[other].rows[row][col];
      store_float(p.d.row(first_row + row).start, (first_col + col) * p.d.step, p.d.dtype, total);
    }
    __syncthreads();  // the next tile overwrites the sums
  }
}

/// Whether each four columns are contiguous and aligned.
bool has_quads(const Stack& stack) {
  const int64_t bytes = 4 * size_of(stack.dtype);
  const int64_t pitch = stack.rows > 1 ? stack.row_stride * size_of(stack.dtype) : 0;
  return stack.col_stride == 1 && (reinterpret_cast<uintptr_t>(stack.data) | pitch) % bytes == 0;
}

bool is_readable(const Weights& w) {
  const bool has_zeros =
      w.zero.data == nullptr || (w.zero.dtype == DType::u8 ? has_quads(w.zero) : w.zero.col_stride == 1);
  return w.packing == WeightPacking::k8 && w.n % 4 == 0 && has_quads(w.code) && has_quads(w.scale) &&
         has_zeros;
}

/// The weights as the kernel reads them: in place, or in the workspace.
Weights placed(const Weights& w, Workspace& workspace) {
  if (is_readable(w)) return w;
  const int64_t pitch = ceil_div(w.n, kTileCols) * kTileCols;
  const auto take = [&](DType dtype, int64_t rows) {
    return Stack{workspace.take<char>(rows * pitch * size_of(dtype)), dtype, rows, w.n, 0, pitch, 1};
  };
  return {.code = take(DType::i32, w.words_down()),
          .scale = take(w.packing == WeightPacking::q4_0 ? DType::f16 : w.scale.dtype, w.groups()),
          .zero = w.zero.data != nullptr ? take(DType::u8, w.groups()) : Stack{},
          .packing = WeightPacking::k8,
          .n = w.n,
          .k = w.k,
          .group = w.group};
}

const char* declines(const WeightOnlyGemmArgs& args) {
  const Weights w = Weights::of(args);
  if (args.d.size() == 0 || w.k == 0) return "the product is empty";
  if (args.a.shape[0] > kMostRows) return "a has more than 128 rows";
  if (args.group_index.present()) return "a group_index leaves no runs of terms that share a scale";
  if (w.group < w.k && w.group % kStepTerms != 0) return "group is no multiple of 32";
  if (w.k % kCodesPerWord != 0 || !lines_are_aligned(args.a, 1))
    return "the rows of a are not whole, aligned packs";
  return std::max(w.n, w.k) > 1 << 30 ? "n or k is beyond 2^30" : nullptr;
}

size_t repacked_bytes(const WeightOnlyGemmArgs& args, const Launch& /*launch*/) {
  Workspace workspace(nullptr);
  placed(Weights::of(args), workspace);
  return workspace.used();
}

void run_streaming(const WeightOnlyGemmArgs& args, const Launch& launch) {
  const Weights given = Weights::of(args);
  Workspace workspace(launch.workspace);
  const Weights w = placed(given, workspace);
  if (workspace.used() > 0 && args.steps != Steps::multiply) repack_weights(given, w, launch);
  if (args.steps == Steps::prepare) return;

  const bool has_long_runs = w.group >= w.k || w.group % kChunkTerms == 0;
  const auto row_tiles = static_cast<int>(ceil_div(args.a.shape[0], kTileRows));
  const Problem problem = {
      .w = w,
      .a = Matrix::of(args.a),
      .d = Matrix::of(args.d),
      .runs_per_group = Divisor(ceil_div(w.group, has_long_runs ? kChunkTerms : kStepTerms)),
      .row_tiles = row_tiles,
      .tiles = row_tiles * static_cast<int>(ceil_div(w.n, kTileCols))};
  // As many warps as leave all the blocks resident together.
  const auto warps = static_cast<unsigned>(std::clamp<int64_t>(
      kMostWarps / ceil_div(problem.tiles, usable_sms(launch)), 1, ceil_div(w.k, kChunkTerms)));
  const bool is_f16 = args.a.dtype == DType::f16;
  const auto kernel = has_long_runs ? (is_f16 ? streaming_product_kernel<DType::f16, kChunkSteps>
                                              : streaming_product_kernel<DType::bf16, kChunkSteps>)
                      : is_f16      ? streaming_product_kernel<DType::f16, 1>
                                    : streaming_product_kernel<DType::bf16, 1>;
  launch_kernel(kernel, {blocks_for(problem.tiles, launch), warps * kWarpSize, warps * sizeof(WarpSums)},
                launch, problem);
}

}  // namespace

Kernel<WeightOnlyGemmArgs> streaming_kernel() {
  return {.name = "mma_streaming",
          .run = run_streaming,
          .declines = declines,
          .workspace_bytes = repacked_bytes,
          .where = "m<=128 k%8=0 strides=any align=1 a.strides=padded a.align=16"};
}

}  // namespace karat::kernels
