// From a warp's 16 rows of wgmma accumulators to d, in chunks of 128 bytes per row.
//
// Each warp has kBuffers chunk buffers of its own, so it never waits for another warp, and fills them in
// rounds. A chunk leaves by TMA where d and the job's edges allow that. Otherwise the warp copies it, 16
// bytes or one element at a time, and c arrives in the same way. For a transposed tile, a warpgroup pools its
// buffers, since a chunk's 64 columns are then the rows of four warps.
#pragma once

#include "common/convert.cuh"
#include "gemm/sm90_tiles.cuh"
#include "sm90/transfers.cuh"

namespace karat::kernels::pipeline {

inline constexpr int kChunkRows = 16;
inline constexpr int kChunkBytes = kChunkRows * sm90::kSwizzleBytes;
/// The first of two named barriers, one for each consumer warpgroup.
inline constexpr int kStoreBarriers = 1;

/// sm90::store_four_matrices, but a lane names a column of its matrix.
__device__ inline void store_four_transposed(void* column, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   sm90::shared_address(column)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

struct Output {
  struct Tensor {
    Stack stack;
    bool has_vectors;  ///< every 16 bytes of a chunk's row are contiguous and aligned
  };

  int m, n;        ///< as the schedule sees them
  int plain_cols;  ///< tiles that end by this column need no general loop
  DType dtype;
  bool has_addend;
  int tma_cols;  ///< chunks that start before this column may go by TMA
  int head_width, head_mid, head_right;
  float beta;
  Tensor c, d;

  /// Also describes d to TMA, if that can take it.
  static Output of(const Plan& plan, CUtensorMap& d_map) {
    const HeadGaps gaps = plan.defers ? HeadGaps{} : plan.product.gaps;
    const int size = size_of(plan.d.dtype);
    const auto tensor = [&](const Stack& stack) {
      const int64_t steps = (plan.d_batches > 1 ? stack.batch_stride : 0) |
                            (stack.rows > 1 ? stack.row_stride : 0) | gaps.left | gaps.mid | gaps.right;
      return Tensor{
          stack, stack.col_stride == 1 && (reinterpret_cast<uintptr_t>(stack.data) | steps * size) % 16 == 0};
    };
    const Schedule& schedule = plan.schedule;
    const bool reads_aux = plan.fuses && plan.product.finish == Finish::gradient;
    const Tensor c = tensor(reads_aux ? plan.product.aux : plan.c);
    Output output = {.m = static_cast<int>(plan.d.rows),
                     .n = static_cast<int>(schedule.is_transposed ? plan.product.m : plan.product.n),
                     .dtype = plan.d.dtype,
                     .has_addend = c.stack.data != nullptr,
                     .head_width = static_cast<int>(gaps.left + gaps.right),
                     .head_mid = static_cast<int>(gaps.mid),
                     .head_right = static_cast<int>(gaps.right),
                     .beta = plan.adjustment.beta,
                     .c = c,
                     .d = tensor(plan.d)};
    const TensorView view = view_for_tma(plan.d, plan.d_batches, false);
    // No chunk may cross a gap. Chunks count from a tile's first column.
    const int64_t borders = gaps.left | gaps.right | (gaps.mid > 0 ? plan.schedule.tile_n : 0);
    if (!output.d.has_vectors || !sm90::tma_can_address(view) || borders * size % sm90::kSwizzleBytes != 0)
      return output;
    const int cols = std::min(sm90::kSwizzleBytes / size, schedule.is_transposed ? INT_MAX : schedule.tile_n);
    d_map = sm90::make_tensor_map(view, {1, kChunkRows, cols});
    // TMA moves 16 bytes at a time, so it gets a row's last chunk only if the row ends on such a boundary.
    output.tma_cols = plan.product.n * size % 16 == 0 ? output.n : output.n - cols + 1;
    const bool adds_directly = c.has_vectors && c.stack.dtype == DType::f32;
    if ((!output.has_addend || adds_directly) && gaps.mid == 0) output.plain_cols = output.tma_cols;
    return output;
  }

  [[nodiscard]] __device__ int gapped(int col) const {
    return head_mid == 0 ? col : col + head_mid * ((col + head_right) / head_width);
  }
};

template <int kBuffers>
class WarpOutput {
 public:
  /// `buffers` is kBuffers * kChunkBytes, aligned to 1024 bytes.
  __device__ WarpOutput(const Output& output, const CUtensorMap& d_map, char* buffers, int warp)
      : output_(output), d_map_(d_map), buffers_(buffers), warp_(warp) {}

  /// Brings the warp's part of c into L2 while the job multiplies.
  __device__ void prefetch_addend(const Job& job, int tile_n) const {
    const Stack& c = output_.c.stack;
    const int row = job.row + warp_ * kChunkRows + lane() / 2;
    if (!output_.has_addend) [[likely]]
      return;
    if (!output_.c.has_vectors || row >= job.row_end) return;
    const int size = element_bytes();
    const char* start = static_cast<const char*>(c.data) + c.index(job.d_batch, row, job.col) * size;
#pragma unroll 1
    for (int byte = lane() % 2 * 128; byte < min(tile_n, output_.n - job.col) * size; byte += 256)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(start + byte));
  }

  /// Whether TMA takes all of the warp's part of a tile, and any c is f32 and lies wholly within the tile.
  [[nodiscard]] __device__ bool is_plain(const Job& job, int tile_n) const {
    // TMA leaves out what lies beyond d.
    const int rows = job.row_end - job.row - warp_ * kChunkRows;
    if (output_.has_addend) [[unlikely]]
      return rows >= kChunkRows && job.col + tile_n <= output_.plain_cols;
    return rows >= (job.row_end == output_.m ? 1 : kChunkRows) &&
           min(job.col + tile_n, output_.n) <= output_.plain_cols;
  }

  /// `store` for such a tile. The tensor cores wait meanwhile, so this has no loops and few branches.
  template <int kCount>
  __device__ __forceinline__ void store_plain(float (&sums)[kCount], const Job& job) {
    if (output_.dtype == DType::bf16) [[likely]]
      return store_plain_as<DType::bf16>(sums, job);
    if (output_.dtype == DType::f16) return store_plain_as<DType::f16>(sums, job);
    if (output_.has_addend) add_directly(sums, job);
    store_plain_as<DType::f32>(sums, job);
  }

  /// For Schedule::is_transposed. The whole warpgroup calls it.
  template <int kCount>
  __device__ __forceinline__ void store_transposed(float (&sums)[kCount], const Job& job) {
    if (output_.dtype == DType::bf16) return store_transposed_as<DType::bf16>(sums, job);
    store_transposed_as<DType::f16>(sums, job);
  }

  /// One round of that, for 64 of the tile's columns: it fills a buffer of each warp, which then stores its
  /// own. `narrow(words, i)` gives the results of the i-th 16 columns, or returns false. The first `chunks`
  /// are stored.
  template <class Narrow>
  __device__ __forceinline__ void send_transposed(const Job& job, int round, int chunks,
                                                  const Narrow& narrow) const {
    const int own = warp_ % 4;
    const auto sync = [&] { sm90::sync_named(kStoreBarriers + warp_ / 4, sm90::kWarpgroupSize); };
    char* own_buffer = buffer(round % kBuffers);
    char* place = own_buffer - own * kBuffers * kChunkBytes +
                  sm90::swizzled_offset(lane() / 16 * 8 + lane() % 8, own * 32 + lane() / 8 % 2 * 16);
    if (round == 0) sm90::wait_for_store_reads<0>();
    if (round >= kBuffers) sm90::wait_for_store_reads<kBuffers - 1>();
    if (round == 0 || round >= kBuffers) sync();
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
      uint32_t words[4];
      if (narrow(words, chunk)) store_four_transposed(place + chunk * kBuffers * kChunkBytes, words);
    }
    sm90::fence_for_async_reads();
    sync();
    if (own < chunks && sm90::is_elected())
      sm90::store_box(own_buffer, d_map_,
                      {job.d_batch, job.col + (4 * round + own) * kChunkRows, job.row + warp_ / 4 * 64});
    sm90::commit_stores();
  }

  template <int kCount>
  __device__ __forceinline__ void store(float (&sums)[kCount], const Job& job) {
    const int row = job.row + warp_ * kChunkRows;
    const int rows = min(job.row_end - row, kChunkRows);
    if (rows <= 0) return;
    const int width = output_.d.stack.dtype == DType::f32 ? 32 : 64;
    const int tile_end = job.col + 2 * kCount;
    const int end = min(tile_end, output_.n);
    const bool tma_takes_rows = rows == kChunkRows || job.row_end == output_.d.stack.rows;
    const int tma_end = tma_takes_rows ? min(output_.tma_cols, tile_end - width + 1) : 0;
    const auto each_chunk = [&](int first, const auto& action) {
#pragma unroll 1
      for (int i = 0, col = first; i < kBuffers && col < end; ++i, col += width)
        action(Chunk{job.d_batch, row, col, rows, min(end - col, width)}, buffers_ + i * kChunkBytes);
    };
    unsigned round_bit = 1;
#pragma unroll 1
    for (int first = job.col; first < end; first += kBuffers * width, round_bit *= 2) {
      sm90::wait_for_store_reads<0>();
      __syncwarp();
      if (output_.c.stack.data != nullptr) {
        each_chunk(first,
                   [&](const Chunk& chunk, char* buffer) { copy_chunk<true>(output_.c, chunk, buffer); });
        exchange<true>(sums, round_bit);
      }
      exchange<false>(sums, round_bit);
      sm90::fence_for_async_reads();
      __syncwarp();
      each_chunk(first, [&](const Chunk& chunk, char* buffer) {
        if (chunk.col >= tma_end) return copy_chunk<false>(output_.d, chunk, buffer);
        if (sm90::is_elected())
          sm90::store_box(buffer, d_map_, {chunk.batch, row, output_.gapped(chunk.col)});
      });
      sm90::commit_stores();
    }
  }

  [[nodiscard]] __device__ int first_row(const Job& job) const { return job.row + warp_ * kChunkRows; }
  [[nodiscard]] __device__ char* buffer(int index) const { return buffers_ + index * kChunkBytes; }

  /// Whether TMA can take the warp's rows of a d that has whole, aligned vectors and no gaps.
  [[nodiscard]] __device__ bool leaves_by_tma(const Job& job) const {
    return output_.tma_cols > 0 && (job.row_end - first_row(job) >= kChunkRows || job.row_end == output_.m);
  }

  /// Stores a chunk of 16-bit results that the warp has written, in such a d.
  __device__ __forceinline__ void send(char* buffer, const Job& job, int col, int cols, bool by_tma) const {
    const int row = first_row(job);
    sm90::fence_for_async_reads();
    __syncwarp();
    if (!by_tma) {
      copy_vectors<false>(output_.d.stack, {job.d_batch, row, col, min(job.row_end - row, kChunkRows), cols},
                          buffer);
    } else if (sm90::is_elected()) {
      sm90::store_box(buffer, d_map_, {job.d_batch, row, col});
    }
    sm90::commit_stores();
  }

  /// Shared memory has to outlive the stores that read it.
  __device__ static void finish() { sm90::wait_for_store_reads<0>(); }

 private:
  struct Chunk {
    int batch, row, col;
    int rows, cols;
  };

  __device__ static int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }
  [[nodiscard]] __device__ int element_bytes() const { return output_.d.stack.dtype == DType::f32 ? 4 : 2; }

  template <DType kDType>
  __device__ __forceinline__ static void narrow_16_columns(uint32_t (&words)[4], const float* sums) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = narrow_pair(sums[2 * i], sums[2 * i + 1], kDType);
  }

  template <DType kDType, int kCount>
  __device__ __forceinline__ void store_plain_as(float (&sums)[kCount], const Job& job) const {
    constexpr int kWidth = std::min(sm90::kSwizzleBytes / size_of(kDType), 2 * kCount);
    sm90::wait_for_store_reads<0>();
#pragma unroll
    for (int chunk = 0; chunk < ceil_div(2 * kCount, kWidth); ++chunk) {
      const int first = min(chunk * kWidth, 2 * kCount - kWidth);  // the last may overlap the one before
      char* buffer = buffers_ + chunk % kBuffers * kChunkBytes;
      if (chunk >= kBuffers) sm90::wait_for_store_reads<kBuffers - 1>();
      __syncwarp();
#pragma unroll
      for (int col = 0; col < kWidth; col += 16)
        exchange_16_columns<false, kDType, kWidth * size_of(kDType)>(sums + (first + col) / 2, col, buffer);
      sm90::fence_for_async_reads();
      __syncwarp();
      if (sm90::is_elected())
        sm90::store_box(buffer, d_map_, {job.d_batch, job.row + warp_ * kChunkRows, job.col + first});
      sm90::commit_stores();
    }
  }

  template <DType kDType, int kCount>
  __device__ __forceinline__ void store_transposed_as(float (&sums)[kCount], const Job& job) const {
#pragma unroll
    for (int first = 0; first < kCount; first += 32) {
      send_transposed(job, first / 32, (kCount - first) / 8, [&](uint32_t (&words)[4], int i) {
        if (first + 8 * i < kCount) narrow_16_columns<kDType>(words, sums + first + 8 * i);
        return first + 8 * i < kCount;
      });
    }
  }

  /// Four lanes' sums are a whole sector of an f32 c, and all the loads are in flight together.
  template <int kCount>
  __device__ __forceinline__ void add_directly(float (&sums)[kCount], const Job& job) const {
    const Stack& c = output_.c.stack;
    const float* upper = static_cast<const float*>(c.data) +
                         c.index(job.d_batch, first_row(job) + lane() / 4, 0) + job.col + lane() % 4 * 2;
    const float* rows[2] = {upper, upper + 8 * c.row_stride};
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float2 addend = *reinterpret_cast<const float2*>(rows[i / 2 % 2] + i / 4 * 8);
      sums[i] = fmaf(output_.beta, addend.x, sums[i]);
      sums[i + 1] = fmaf(output_.beta, addend.y, sums[i + 1]);
    }
  }

  /// Adds the buffers to one round's accumulators, or writes those to the buffers. The round is named by a
  /// bit: a test of its number for equality would become a run-time index, and move the accumulators to local
  /// memory.
  template <bool kAdds, int kCount>
  __device__ __forceinline__ void exchange(float (&sums)[kCount], unsigned round_bit) const {
    if (output_.d.stack.dtype == DType::f16) return exchange_as<kAdds, DType::f16>(sums, round_bit);
    if (output_.d.stack.dtype == DType::bf16) return exchange_as<kAdds, DType::bf16>(sums, round_bit);
    exchange_as<kAdds, DType::f32>(sums, round_bit);
  }

  template <bool kAdds, DType kDType, int kCount>
  __device__ __forceinline__ void exchange_as(float (&sums)[kCount], unsigned round_bit) const {
    constexpr int kWidth = sm90::kSwizzleBytes / size_of(kDType);
    constexpr int kRoundCols = kBuffers * kWidth;
#pragma unroll
    for (int first = 0; first < 2 * kCount; first += kRoundCols) {
      if ((round_bit >> first / kRoundCols & 1) == 0) continue;
#pragma unroll
      for (int col = 0; col < kRoundCols; col += 16) {
        if (first + col < 2 * kCount)
          exchange_16_columns<kAdds, kDType>(sums + (first + col) / 2, col % kWidth,
                                             buffers_ + col / kWidth * kChunkBytes);
      }
    }
  }

  /// A chunk whose rows are shorter than usual is not swizzled.
  template <bool kAdds, DType kDType, int kRowBytes = sm90::kSwizzleBytes>
  __device__ __forceinline__ void exchange_16_columns(float* sums, int col, char* buffer) const {
    if constexpr (!kAdds && kDType != DType::f32) {
      const int row = lane() % 16, byte = 2 * col + lane() / 16 * 16;
      uint32_t words[4];
      narrow_16_columns<kDType>(words, sums);
      sm90::store_four_matrices(buffer + (kRowBytes < sm90::kSwizzleBytes ? row * kRowBytes + byte
                                                                          : sm90::swizzled_offset(row, byte)),
                                words);
    } else {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const int byte = (col + pair / 2 * 8 + lane() % 4 * 2) * size_of(kDType);
        char* place = buffer + sm90::swizzled_offset(lane() / 4 + pair % 2 * 8, byte);
        if constexpr (kAdds) {
          const float2 addend = kDType == DType::f32
                                    ? *reinterpret_cast<float2*>(place)
                                    : widen_pair(*reinterpret_cast<uint32_t*>(place), kDType);
          sums[2 * pair] = fmaf(output_.beta, addend.x, sums[2 * pair]);
          sums[2 * pair + 1] = fmaf(output_.beta, addend.y, sums[2 * pair + 1]);
        } else {
          *reinterpret_cast<float2*>(place) = {sums[2 * pair], sums[2 * pair + 1]};
        }
      }
    }
  }

  template <bool kIntoBuffer>
  __device__ __forceinline__ void copy_chunk(const Output::Tensor& tensor, const Chunk& chunk,
                                             char* buffer) const {
    const int size = element_bytes();
    if (tensor.has_vectors && chunk.cols * size % 16 == 0) {
      copy_vectors<kIntoBuffer>(tensor.stack, chunk, buffer);
    } else if (size == 4) {
      copy_elements<kIntoBuffer, uint32_t>(tensor.stack, chunk, buffer);
    } else {
      copy_elements<kIntoBuffer, uint16_t>(tensor.stack, chunk, buffer);
    }
    __syncwarp();
  }

  template <bool kIntoBuffer>
  __device__ __forceinline__ void copy_vectors(const Stack& stack, const Chunk& chunk, char* buffer) const {
    const int size = element_bytes();
    const int byte = lane() % 8 * 16;
    const int own_row = lane() / 8;
    const int col = chunk.col + (size == 4 ? byte / 4 : byte / 2);
    const int rows = byte < chunk.cols * size ? chunk.rows : 0;
    char* start = static_cast<char*>(stack.data) +
                  stack.index(chunk.batch, chunk.row + own_row, output_.gapped(col)) * size;
    const auto place = [&](int i, bool in_buffer) -> uint4& {
      return *reinterpret_cast<uint4*>(in_buffer ? buffer + sm90::swizzled_offset(own_row + 4 * i, byte)
                                                 : start + 4 * i * size * stack.row_stride);
    };
    uint4 vectors[kChunkRows / 4] = {};
#pragma unroll
    for (int i = 0; i < kChunkRows / 4; ++i) {
      if (own_row + 4 * i < rows) vectors[i] = place(i, !kIntoBuffer);
    }
#pragma unroll
    for (int i = 0; i < kChunkRows / 4; ++i) {
      if (own_row + 4 * i < rows) place(i, kIntoBuffer) = vectors[i];
    }
  }

  template <bool kIntoBuffer, class Bits>
  __device__ __forceinline__ void copy_elements(const Stack& stack, const Chunk& chunk, char* buffer) const {
#pragma unroll 1
    for (int j = lane(); j < chunk.cols; j += kWarpSize) {
      Bits* global =
          static_cast<Bits*>(stack.data) + stack.index(chunk.batch, chunk.row, output_.gapped(chunk.col + j));
#pragma unroll 1
      for (int i = 0; i < chunk.rows; ++i, global += stack.row_stride) {
        Bits& shared =
            *reinterpret_cast<Bits*>(buffer + sm90::swizzled_offset(i, j * static_cast<int>(sizeof(Bits))));
        (kIntoBuffer ? shared : *global) = kIntoBuffer ? *global : shared;
      }
    }
  }

  const Output& output_;
  const CUtensorMap& d_map_;
  char* buffers_;
  int warp_;
};

}  // namespace karat::kernels::pipeline
