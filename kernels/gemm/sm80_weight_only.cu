// weight_only_gemm for few rows: the codes go from global memory through registers into mma.sync.
//
// A block has 32 columns and 16 rows of d, and each of its warps a share of the chunks of 128 terms. The
// weights are the instruction's A. Lane 4g + t reads words of columns 4g to 4g + 3, and row g of `a` for the
// same eight terms; the order of terms within a multiply does not matter as long as both agree. A code
// becomes a 16-bit number exactly, so the sum of a run of terms is scaled in f32. At the end the warps' sums
// are added in a fixed order.
//
// It reads k8 in place. Other packings, and tensors that are not aligned, are repacked first.
#include "common/convert.cuh"
#include "common/overlap.cuh"
#include "gemm/weight_only.h"
#include "gemm/workspace.h"
#include "sm80/copies.cuh"
#include "sm80/warp_mma.cuh"

namespace karat::kernels {
namespace {

constexpr int kTileRows = 16, kTileCols = 32;
constexpr int kStepTerms = 32, kLongRunSteps = 4, kLongRunTerms = kStepTerms * kLongRunSteps;
constexpr int kMostWarps = 16;
/// Each further tile of rows reads the codes again, from L2.
constexpr int kMostRows = 128;

struct Problem {
  Weights w;
  Matrix a, d;
  int64_t code_pitch, scale_pitch, zero_pitch;  ///< in bytes
  int runs_per_group;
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

/// A place in a matrix that moves down its rows.
struct Cursor {
  const char* place;
  int64_t pitch;

  __device__ Cursor(const Stack& stack, int64_t row_bytes, int row, int64_t byte)
      : place(static_cast<const char*>(stack.data) + row * row_bytes + byte), pitch(row_bytes) {}

  [[nodiscard]] __device__ const char* below(int rows) const { return place + rows * pitch; }
  __device__ void advance(int rows) { place = below(rows); }
};

template <class T>
__device__ T load(const char* place) {
  return __ldg(reinterpret_cast<const T*>(place));
}

/// One lane's part of a tile, over the terms from `first` to `end`. A run is kRunSteps steps, which lie in
/// one group. The loop has about as many instructions as memory leaves time for, so all addresses are found
/// by addition.
template <DType kDType, int kRunSteps>
class Lane {
  /// What is loaded together. Short runs need registers for more scales.
  static constexpr int kChunkSteps = std::max(kRunSteps, 2), kChunkTerms = kChunkSteps * kStepTerms;

 public:
  __device__ Lane(const Problem& p, int first_row, int first_col, int first, int end)
      : p_(p),
        col_(first_col + lane() / 4 * 4 < p.w.n ? first_col + lane() / 4 * 4 : first_col),
        has_lower_rows_(first_row + 8 < p.a.rows),
        terms_left_(end - first),
        runs_left_(p.runs_per_group - first / kRunTerms % p.runs_per_group),
        codes_(p.w.code, p.code_pitch, first / kCodesPerWord + lane() % 4, int64_t{4} * col_),
        scales_(p.w.scale, p.scale_pitch, group_of(first), int64_t{2} * col_),
        zeros_(p.w.zero, p.zero_pitch, group_of(first),
               has_packed_zeros() ? col_ / kCodesPerWord * 4 : col_) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(first_row + lane() / 4 + 8 * half, static_cast<int>(p.a.rows) - 1);
      rows_[half] = p.a.row(row).start + 2 * int64_t{first + lane() % 4 * kCodesPerWord};
    }
  }

  __device__ __forceinline__ void add_all(int first) {
    constexpr int kAhead = 256 / kChunkTerms;  // chunks
#pragma unroll
    for (int chunk = 0; chunk < kAhead; ++chunk) prefetch(chunk);
    const int groups = group_of(first + terms_left_ - 1) - group_of(first) + 1;
#pragma unroll 1
    for (int group = lane(); group < groups; group += kWarpSize) {
      sm80::prefetch_address(scales_.below(group));
      if (has_zeros()) sm80::prefetch_address(zeros_.below(group));
    }
    wait_for_previous_kernel();
#pragma unroll 1
    for (; terms_left_ > 0; terms_left_ -= kChunkTerms) {
      prefetch(kAhead);
      Chunk chunk;
      terms_left_ >= kChunkTerms ? load_chunk(chunk, kChunkTerms) : load_chunk(chunk, terms_left_);
      has_lower_rows_ ? multiply<2>(chunk) : multiply<1>(chunk);
    }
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

  struct Chunk {
    uint4 codes[kChunkSteps], a[kChunkSteps][2];
    Run runs[kChunkSteps / kRunSteps];
  };

  static constexpr int kRunTerms = kRunSteps * kStepTerms;

  __device__ static int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }
  [[nodiscard]] __device__ bool has_zeros() const { return p_.w.zero.data != nullptr; }
  [[nodiscard]] __device__ bool has_packed_zeros() const { return p_.w.zero.dtype == DType::i32; }
  [[nodiscard]] __device__ int group_of(int term) const { return term / kRunTerms / p_.runs_per_group; }

  /// Brings the codes of a later chunk into L2, so that its loads need not wait for memory.
  /// Each lane has one row of words, and 64 bytes of it.
  __device__ __forceinline__ void prefetch(int chunks_ahead) const {
    const int rows = (chunks_ahead * kChunkTerms + lane() / 4 % kChunkSteps * kStepTerms) / kCodesPerWord;
    if ((rows + lane() % 4) * kCodesPerWord < terms_left_) sm80::prefetch_address(codes_.below(rows));
  }

  /// With zeros after so many terms.
  __device__ __forceinline__ void load_chunk(Chunk& chunk, int terms) {
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      const bool is_there = step * kStepTerms + lane() % 4 * kCodesPerWord < terms;
      const int bytes = 2 * step * kStepTerms;
      chunk.codes[step] = is_there ? __ldcs(reinterpret_cast<const uint4*>(codes_.place)) : uint4{};
      chunk.a[step][0] = is_there ? load<uint4>(rows_[0] + bytes) : uint4{};
      if (has_lower_rows_) chunk.a[step][1] = is_there ? load<uint4>(rows_[1] + bytes) : uint4{};
      codes_.advance(kStepTerms / kCodesPerWord);
      if (step % kRunSteps == 0)
        chunk.runs[step / kRunSteps] = step * kStepTerms < terms ? next_run() : Run{};
    }
    for (const char*& row : rows_) row += 2 * kChunkTerms;
  }

  __device__ __forceinline__ Run next_run() {
    const Run run = {load<uint2>(scales_.place), has_zeros() ? load<uint32_t>(zeros_.place) : 0x08080808};
    if (--runs_left_ == 0) {
      runs_left_ = p_.runs_per_group;
      scales_.advance(1);
      zeros_.advance(1);
    }
    return run;
  }

  /// One to a byte.
  [[nodiscard]] __device__ __forceinline__ uint32_t zeros_of(const Run& run) const {
    uint32_t zeros = run.zeros;
    if (has_packed_zeros()) {
      const uint32_t nibbles = zeros >> col_ % kCodesPerWord * 4;
      zeros = __byte_perm(nibbles, nibbles >> 4, 0x5140) & 0x0F0F0F0F;
    }
    return zeros + p_.w.zero_offset * 0x01010101;
  }

  template <int kHalves>
  __device__ __forceinline__ void multiply(const Chunk& chunk) {
#pragma unroll
    for (int first = 0; first < kChunkSteps; first += kRunSteps) {
      const Run& run = chunk.runs[first / kRunSteps];
      const uint32_t zeros = zeros_of(run);
      float partial[kHalves][8] = {};
#pragma unroll
      for (int step = first; step < first + kRunSteps; ++step)
        add_step(partial, chunk.codes[step], chunk.a[step], zeros);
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
  int col_;  ///< a lane beyond d reads the tile's first columns, and one below it the last row
  bool has_lower_rows_;
  int terms_left_;
  int runs_left_;  ///< in the group
  Cursor codes_, scales_, zeros_;
  const char* rows_[2];
  float sums_[2][8] = {};  ///< [8 rows][2 * column + row % 2]
};

/// The grid brings `a` into L2. Every block reads it in the same order, so each chunk would wait for memory.
__device__ void prefetch_rows(const Matrix& a) {
  constexpr int kTerms = 32;
  const auto across = static_cast<unsigned>(ceil_div(a.cols, kTerms));
  const unsigned piece = threadIdx.x * gridDim.x + blockIdx.x;
  if (piece / across < a.rows)
    sm80::prefetch_address(a.row(piece / across).start + int64_t{2} * kTerms * (piece % across));
}

template <DType kDType, int kRunSteps>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, 1)
    streaming_product_kernel(const __grid_constant__ Problem p) {
  auto* sums = shared_memory<WarpSums>();
  let_next_kernel_start();
  prefetch_rows(p.a);
  const auto warp = static_cast<int>(threadIdx.x / kWarpSize),
             warps = static_cast<int>(blockDim.x / kWarpSize);
  const auto k = static_cast<int>(p.w.k);
  const auto start_of = [&](int share) {
    return min(ceil_div(k, kLongRunTerms) * share / warps * kLongRunTerms, k);
  };
  const int first = start_of(warp), end = start_of(warp + 1);
  for (auto tile = static_cast<int>(blockIdx.x); tile < p.tiles; tile += static_cast<int>(gridDim.x)) {
    const int first_row = tile % p.row_tiles * kTileRows, first_col = tile / p.row_tiles * kTileCols;
    Lane<kDType, kRunSteps> lane(p, first_row, first_col, first, end);
    lane.add_all(first);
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

int64_t pitch_of(const Stack& stack) { return stack.rows > 1 ? stack.row_stride * size_of(stack.dtype) : 0; }

/// Whether each four columns are contiguous and aligned.
bool has_quads(const Stack& stack) {
  return stack.col_stride == 1 &&
         (reinterpret_cast<uintptr_t>(stack.data) | pitch_of(stack)) % (int64_t{4} * size_of(stack.dtype)) ==
             0;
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

  const bool has_long_runs = w.group >= w.k || w.group % kLongRunTerms == 0;
  const auto row_tiles = static_cast<int>(ceil_div(args.a.shape[0], kTileRows));
  const Problem problem = {
      .w = w,
      .a = Matrix::of(args.a),
      .d = Matrix::of(args.d),
      .code_pitch = pitch_of(w.code),
      .scale_pitch = pitch_of(w.scale),
      .zero_pitch = pitch_of(w.zero),
      .runs_per_group = static_cast<int>(ceil_div(w.group, has_long_runs ? kLongRunTerms : kStepTerms)),
      .row_tiles = row_tiles,
      .tiles = row_tiles * static_cast<int>(ceil_div(w.n, kTileCols))};
  // As many warps as leave all the blocks resident together.
  const auto warps = static_cast<unsigned>(std::clamp<int64_t>(
      kMostWarps / ceil_div(problem.tiles, usable_sms(launch)), 1, ceil_div(w.k, kLongRunTerms)));
  const bool is_f16 = args.a.dtype == DType::f16;
  const auto kernel = has_long_runs ? (is_f16 ? streaming_product_kernel<DType::f16, kLongRunSteps>
                                              : streaming_product_kernel<DType::bf16, kLongRunSteps>)
                      : is_f16      ? streaming_product_kernel<DType::f16, 1>
                                    : streaming_product_kernel<DType::bf16, 1>;
  launch_overlapped(kernel, {blocks_for(problem.tiles, launch), warps * kWarpSize, warps * sizeof(WarpSums)},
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
