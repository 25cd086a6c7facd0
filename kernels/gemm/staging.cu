// What a pipeline needs in its workspace beforehand: operands, scales, and the sums of columns.
#include "common/overlap.cuh"
#include "common/strided.cuh"
#include "common/team.cuh"
#include "gemm/elements.cuh"
#include "gemm/plan.h"

namespace karat::kernels::pipeline {
namespace {

constexpr int kThreads = 256;

// Operands. A block copies one step of 128 rows, and a thread 16 bytes of 4 rows. A warp is 32 rows by 64
// bytes, so it moves whole sectors whichever axis of the source is contiguous.

constexpr int kPieceRows = 4;

struct ValueCopy {
  Stack source;
  Operand target;
  TermMap terms;
  bool is_packed;
};

template <int kWords>
struct alignas(4 * kWords) Words {
  uint32_t words[kWords];
};

/// A thread's part of the source: element (r, t) is at start + r * row_stride + t * term_stride.
struct Piece {
  const char* data;
  int64_t start;
  int64_t row_stride;
  int64_t term_stride;
  int rows;
  int terms;

  /// Whether the first element, and those `stride` apart, lie at multiples of `bytes`.
  [[nodiscard]] __device__ bool is_aligned(int64_t stride, int element_bits, int bytes) const {
    return ((reinterpret_cast<uintptr_t>(data) * 8 + start * element_bits) | stride * element_bits) %
               (uint64_t{8} * bytes) ==
           0;
  }
};

__device__ uint32_t e2m1_as_e4m3(uint32_t code) {
  constexpr uint64_t kMagnitudes = 0x4C4844403C383000;  // 0, 0.5, 1, 1.5, 2, 3, 4 and 6, from the low byte
  return static_cast<uint32_t>(kMagnitudes >> (code & 7) * 8 & 0xFF) | (code & 8) << 4;
}

template <int kBytes>
__device__ __forceinline__ void transpose_piece(Words<4> (&rows)[kPieceRows], const Piece& piece) {
  constexpr uint32_t kMask = 0xFFFFFFFF >> (32 - 8 * kBytes);
#pragma unroll
  for (int t = 0; t < 16 / kBytes; ++t) {
    const auto column =
        *reinterpret_cast<const Words<kBytes>*>(piece.data + (piece.start + t * piece.term_stride) * kBytes);
#pragma unroll
    for (int r = 0; r < kPieceRows; ++r)
      rows[r].words[t * kBytes / 4] |= (column.words[r * kBytes / 4] >> r * kBytes % 4 * 8 & kMask)
                                       << t * kBytes % 4 * 8;
  }
}

template <int kBytes>
__device__ Words<4> gather_row(const Piece& piece, int r, bool is_e2m1) {
  using Bits = std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;
  const auto* elements = reinterpret_cast<const Bits*>(piece.data);
  int64_t index = piece.start + r * piece.row_stride;
  Words<4> row = {};
  if (kBytes == 1 && is_e2m1 && piece.terms >= 16 && piece.term_stride == 1 &&
      piece.is_aligned(piece.row_stride, 4, 8)) {
    const uint64_t codes = *reinterpret_cast<const uint64_t*>(piece.data + index / 2);
#pragma unroll
    for (int t = 0; t < 16; ++t)
      row.words[t / 4] |= e2m1_as_e4m3(static_cast<uint32_t>(codes >> 4 * t)) << t % 4 * 8;
    return row;
  }
#pragma unroll
  for (int t = 0; t < 16 / kBytes; ++t, index += piece.term_stride) {
    if (t >= piece.terms) continue;
    const uint32_t bits =
        kBytes == 1 && is_e2m1 ? e2m1_as_e4m3(elements[index >> 1] >> (index & 1) * 4) : elements[index];
    row.words[t * kBytes / 4] |= bits << t * kBytes % 4 * 8;
  }
  return row;
}

template <int kBytes>
__device__ __forceinline__ void copy_piece(const Piece& piece, bool is_e2m1, char* target, int64_t pitch) {
  const auto row_at = [&](int r) -> Words<4>& { return *reinterpret_cast<Words<4>*>(target + r * pitch); };
  const bool is_whole = piece.rows >= kPieceRows && piece.terms >= 16 / kBytes && !is_e2m1;
  Words<4> rows[kPieceRows] = {};
  if (is_whole && piece.term_stride == 1 && piece.is_aligned(piece.row_stride, 8 * kBytes, 16)) {
#pragma unroll
    for (int r = 0; r < kPieceRows; ++r)
      rows[r] =
          *reinterpret_cast<const Words<4>*>(piece.data + (piece.start + r * piece.row_stride) * kBytes);
  } else if (is_whole && piece.row_stride == 1 &&
             piece.is_aligned(piece.term_stride, 8 * kBytes, kPieceRows * kBytes)) {
    transpose_piece<kBytes>(rows, piece);
  } else {
#pragma unroll 1
    for (int r = 0; r < kPieceRows && r < piece.rows; ++r) row_at(r) = gather_row<kBytes>(piece, r, is_e2m1);
    return;
  }
#pragma unroll
  for (int r = 0; r < kPieceRows; ++r) row_at(r) = rows[r];
}

template <int kBytes>
__global__ void __launch_bounds__(kThreads) stage_values_kernel(const __grid_constant__ ValueCopy copy) {
  let_next_kernel_start();
  const Stack& source = copy.source;
  const Stack& target = copy.target.values;
  const int64_t steps = target.cols * kBytes / kStepBytes;
  const int64_t tiles_down = ceil_div(target.rows, kTileM);
  const auto thread = static_cast<int>(threadIdx.x);
  const int own_byte = (thread % 4 + thread / kWarpSize % 2 * 4) * 16;
  const int own_row = (thread / 4 % 8 + thread / (2 * kWarpSize) * 8) * kPieceRows;
  for (int64_t item = blockIdx.x; item < copy.target.batches * tiles_down * steps; item += gridDim.x) {
    const auto [tile, step] = divide(item, steps);
    const auto [batch, down] = divide(tile, tiles_down);
    const int64_t row = down * kTileM + own_row;
    const auto term = static_cast<int>((step * kStepBytes + own_byte) / kBytes);
    const TermMap::Source from = copy.terms.source_of(term);
    if (copy.terms.is_in_place(from.group)) continue;
    Piece piece = {.data = static_cast<const char*>(source.data),
                   .start = source.index(batch, row, from.group.first_term + from.term),
                   .row_stride = source.row_stride,
                   .term_stride = source.col_stride,
                   .rows = static_cast<int>(source.rows - row),
                   .terms = from.count};
    if (copy.is_packed) {
      piece.row_stride = from.group.terms * source.col_stride;
      piece.start =
          (source.rows * from.group.first_term + from.term) * source.col_stride + row * piece.row_stride;
    }
    copy_piece<kBytes>(piece, source.dtype == DType::e2m1,
                       static_cast<char*>(target.data) + target.index(batch, row, term) * kBytes,
                       target.row_stride * kBytes);
  }
}

// Scales. A block writes 8 runs of 128 slots, and a thread 4 slots of one run.

constexpr int kBlockRuns = 8;
constexpr int kBlockSlots = 4 * kThreads / kBlockRuns;

struct ScaleCopy {
  struct Side {
    Factor source;
    ScaleSource target;
    int64_t items;
  };
  Side sides[2];
  TermMap terms;
  int run_terms;
};

__global__ void __launch_bounds__(kThreads) stage_scales_kernel(const __grid_constant__ ScaleCopy copy) {
  let_next_kernel_start();
  const int64_t a_items = copy.sides[0].items;
  for (int64_t item = blockIdx.x; item < a_items + copy.sides[1].items; item += gridDim.x) {
    const bool is_a = item < a_items;
    const Factor& source = copy.sides[is_a ? 0 : 1].source;
    const Stack& target = copy.sides[is_a ? 0 : 1].target.stack;
    const int64_t slot_rows = copy.sides[is_a ? 0 : 1].target.block_rows;
    const auto [line, across] = divide(is_a ? item : item - a_items, ceil_div(target.rows, kBlockSlots));
    const auto [batch, down] = divide(line, ceil_div(target.cols, kBlockRuns));
    const auto run = static_cast<int>(down * kBlockRuns + threadIdx.x % kBlockRuns);
    const auto first_slot =
        static_cast<int>(across * kBlockSlots) + static_cast<int>(threadIdx.x) / kBlockRuns * 4;
    if (run >= target.cols || first_slot >= target.rows) continue;
    const TermMap::Source from = copy.terms.source_of(run * copy.run_terms);
    const int block = (is_a ? from.group.first_a_block : from.group.first_b_block) +
                      from.term / static_cast<int>(source.block_terms);
    // Padding gets the scale 0: its terms are zeros, and any other bits might be NaN.
    const int rows = from.count > 0 && block < source.scales.cols ? static_cast<int>(source.values.rows) : 0;
    float scales[4] = {};
    const auto gather = [&](const auto& load) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int64_t row = (first_slot + i) * slot_rows;
        const int64_t index =
            scale_index(source, batch, static_cast<int>(row) / static_cast<int>(source.block_rows), block);
        if (row < rows) scales[i] = load(index);
      }
    };
    // The pipeline waits for this kernel. Without a choice of dtype between them, the four loads overlap.
    if (source.scales.dtype == DType::f32) {
      gather([&](int64_t index) { return static_cast<const float*>(source.scales.data)[index]; });
    } else if (source.scales.dtype == DType::e8m0) {
      gather([&](int64_t index) { return load_element({source.scales.data, DType::e8m0}, index); });
    } else {
      gather([&](int64_t index) { return load_element({source.scales.data, DType::e4m3}, index); });
    }
    *reinterpret_cast<float4*>(static_cast<float*>(target.data) + target.index(batch, first_slot, run)) = {
        scales[0], scales[1], scales[2], scales[3]};
  }
}

// Codes times their scales. A thread writes eight terms of a row.

struct Widening {
  Factor source;
  Stack target;
  int64_t packs, items;
};

template <DType kDType>
__device__ __forceinline__ Floats load_codes(const Stack& codes, int64_t first, int count) {
  Floats values = {};
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    if (i < count) values[i] = load_element({codes.data, kDType}, first + i * codes.col_stride);
  }
  return values;
}

__global__ void __launch_bounds__(kItemThreads, 4) widen_codes_kernel(const __grid_constant__ Widening w) {
  let_next_kernel_start();
  const Stack& codes = w.source.values;
  const bool is_k_major = codes.col_stride <= codes.row_stride;
  for (int64_t item = first_item(); item < w.items; item += item_stride()) {
    const auto [line, inner] = divide(item, is_k_major ? w.packs : codes.rows);
    const auto [batch, outer] = divide(line, is_k_major ? codes.rows : w.packs);
    const int64_t row = is_k_major ? outer : inner;
    const int64_t term = (is_k_major ? inner : outer) * kPackSize;
    const int64_t first = codes.index(batch, row, term);
    const auto count = static_cast<int>(std::min<int64_t>(codes.cols - term, kPackSize));
    Floats values = codes.dtype == DType::e2m1   ? load_codes<DType::e2m1>(codes, first, count)
                    : codes.dtype == DType::e4m3 ? load_codes<DType::e4m3>(codes, first, count)
                                                 : load_codes<DType::e5m2>(codes, first, count);
    float scale = scale_of(w.source, batch, row, term);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      if (i > 0 && i < count && w.source.block_terms % kPackSize != 0)
        scale = scale_of(w.source, batch, row, term + i);
      values[i] *= scale;
    }
    static_cast<Pack<2>*>(w.target.data)[w.target.index(batch, row, term) / kPackSize] =
        narrow<2>(values, w.target.dtype);
  }
}

/// A warp adds up a row of k-major i8 codes.
__global__ void __launch_bounds__(kItemThreads) sum_columns_kernel(const Stack b, int* sums) {
  let_next_kernel_start();
  const int64_t lane = threadIdx.x % kWarpSize;
  for (int64_t row = first_item() / kWarpSize; row < b.rows; row += item_stride() / kWarpSize) {
    const int8_t* codes = static_cast<const int8_t*>(b.data) + b.index(0, row, 0);
    uint32_t sum = 0;
#pragma unroll 4
    for (int64_t p = 16 * lane; p + 16 <= b.cols; p += int64_t{16} * kWarpSize) {
      // With its sign bit flipped a code is 128 larger. Two sums of eight bytes fit in the halves of a word.
      const auto sixteen = *reinterpret_cast<const Words<4>*>(codes + p);
      uint32_t halves = 0;
      for (const uint32_t word : sixteen.words)
        halves += ((word ^ 0x80808080) & 0x00FF00FF) + ((word ^ 0x80808080) >> 8 & 0x00FF00FF);
      sum += (halves & 0xFFFF) + (halves >> 16) - 16 * 128;
    }
    if (lane < b.cols % 16) sum += codes[b.cols - 1 - lane];
    sum = warp_reduce(sum, Sum{});
    if (lane == 0) sums[row] = static_cast<int>(sum);
  }
}

}  // namespace

void stage_values(const Plan& plan, const Launch& launch) {
  const auto stage = [&](const Stack& source, const Operand& target) {
    if (!target.is_staged) return;
    const ValueCopy copy = {source, target, plan.terms, plan.product.batching == Batching::k_packed};
    dispatch_size<1, 2, 4>(source.dtype, [&](auto size) {
      int64_t items =
          target.batches * ceil_div(source.rows, kTileM) * (target.values.cols * size / kStepBytes);
      if (plan.terms.has_groups_in_place)  // then most blocks would find nothing to do
        items = std::min(items, int64_t{8} * usable_sms(launch));
      launch_kernel(stage_values_kernel<size>, {blocks_for(items, launch), kThreads}, launch, copy);
    });
  };
  stage(plan.product.a.values, plan.a);
  stage(plan.product.b.values, plan.b);
}

void stage_scales(const Plan& plan, const Launch& launch) {
  const auto side = [](const Factor& source, const Operand& target) {
    const Stack& scales = target.scales.stack;
    const int64_t items =
        target.batches * ceil_div(scales.cols, kBlockRuns) * ceil_div(scales.rows, kBlockSlots);
    return ScaleCopy::Side{source, target.scales, target.scales.is_staged ? items : 0};
  };
  const ScaleCopy copy = {
      {side(plan.product.a, plan.a), side(plan.product.b, plan.b)}, plan.terms, plan.run_terms()};
  launch_kernel(stage_scales_kernel,
                {blocks_for(copy.sides[0].items + copy.sides[1].items, launch), kThreads}, launch, copy);
}

void widen_codes(const Plan& plan, const Launch& launch) {
  const auto widen = [&](const Factor& source, const Stack& target) {
    if (source.values.data == nullptr) return;
    const int64_t packs = ceil_div(target.cols, kPackSize);
    const int64_t items = (target.batch_stride != 0 ? plan.product.g : 1) * target.rows * packs;
    launch_kernel(widen_codes_kernel, grid_of_items(items, launch), launch,
                  Widening{source, target, packs, items});
  };
  widen(plan.narrow[0], plan.product.a.values);
  widen(plan.narrow[1], plan.product.b.values);
}

void sum_columns(const Plan& plan, const Launch& launch) {
  if (plan.adjustment.column_sums == nullptr) return;
  launch_kernel(sum_columns_kernel, grid_of_items(plan.product.n * kWarpSize, launch), launch, plan.b.values,
                plan.adjustment.column_sums);
}

}  // namespace karat::kernels::pipeline
