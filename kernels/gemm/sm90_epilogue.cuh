// From a warp's 16 rows of wgmma accumulators to d, in chunks of 128 bytes per row.
//
// Each warp has two chunk buffers of its own and takes them in turn, so it never waits for another warp. A
// chunk leaves by TMA where d allows that, and element by element otherwise; c arrives element by element.
#pragma once

#include "common/convert.cuh"
#include "sm90/tma.cuh"

namespace karat::kernels {

inline constexpr int kChunkRows = 16;
inline constexpr int kChunkBytes = kChunkRows * sm90::kSwizzleBytes;

struct GemmOutput {
  CUtensorMap d_map;
  Matrix c, d;
  /// Chunks that start before this column go by TMA.
  int tma_cols;

  static GemmOutput of(const TensorView& c, const TensorView& d) {
    GemmOutput output = {.c = Matrix::of(c), .d = Matrix::of(d), .tma_cols = 0};
    if (!sm90::tma_can_address(d)) return output;
    // TMA moves 16 bytes at a time, so it gets a row's last chunk only if the row ends on such a boundary.
    const int64_t row_bytes = d.shape[1] * size_of(d.dtype);
    const int64_t tma_bytes =
        row_bytes % 16 == 0 ? row_bytes : row_bytes / sm90::kSwizzleBytes * sm90::kSwizzleBytes;
    output.d_map = sm90::make_tensor_map(d, kChunkRows);
    output.tma_cols = static_cast<int>(tma_bytes / size_of(d.dtype));
    return output;
  }
};

class WarpEpilogue {
 public:
  /// `buffers` is 2 * kChunkBytes, aligned to 1024 bytes.
  __device__ WarpEpilogue(const GemmOutput& output, char* buffers)
      : output_(output), buffers_(buffers), lane_(static_cast<int>(threadIdx.x) % kWarpSize) {}

  template <int kCount>
  __device__ __forceinline__ void store(const float (&sums)[kCount], int row, int col) {
    if (row >= output_.d.rows) return;
    if (output_.d.dtype == DType::bf16) {
      store_as<DType::bf16, uint16_t>(sums, row, col);
    } else if (output_.d.dtype == DType::f16) {
      store_as<DType::f16, uint16_t>(sums, row, col);
    } else {
      store_as<DType::f32, uint32_t>(sums, row, col);
    }
  }

  /// Shared memory has to outlive the stores that read it.
  __device__ void finish() const { sm90::wait_for_store_reads<0>(); }

 private:
  template <DType kDType, class Bits, int kCount>
  __device__ __forceinline__ void store_as(const float (&sums)[kCount], int row, int col) {
    constexpr int kCols = sm90::kSwizzleBytes / sizeof(Bits);
#pragma unroll
    for (int first = 0; first < 2 * kCount; first += kCols) {
      if (col + first >= output_.d.cols) return;
      char* buffer = take_buffer();
      if (output_.c.data != nullptr) {
        copy_elements<Bits, true>(output_.c, buffer, row, col + first);
        write_chunk<kDType, Bits, true>(buffer, sums + first / 2);
      } else {
        write_chunk<kDType, Bits, false>(buffer, sums + first / 2);
      }
      sm90::fence_for_async_reads();
      __syncwarp();
      if (col + first >= output_.tma_cols) {
        copy_elements<Bits, false>(output_.d, buffer, row, col + first);
      } else if (lane_ == 0) {
        sm90::store_box(buffer, output_.d_map, {row, col + first});
      }
      sm90::commit_stores();
    }
  }

  /// Every chunk commits one group, so with one group pending, the other buffer is free.
  __device__ char* take_buffer() {
    sm90::wait_for_store_reads<1>();
    __syncwarp();
    turn_ ^= 1;
    return buffers_ + turn_ * kChunkBytes;
  }

  template <DType kDType, class Bits, bool kAddsToBuffer>
  __device__ __forceinline__ void write_chunk(char* buffer, const float* sums) const {
#pragma unroll
    for (int pair = 0; pair < sm90::kSwizzleBytes / static_cast<int>(sizeof(Bits)) / 4; ++pair) {
      const int col = pair / 2 * 8 + lane_ % 4 * 2;
      char* place =
          buffer + sm90::swizzled_offset(lane_ / 4 + pair % 2 * 8, col * static_cast<int>(sizeof(Bits)));
      float2 value = {sums[2 * pair], sums[2 * pair + 1]};
      if constexpr (kAddsToBuffer) {
        const float2 addend = kDType == DType::f32 ? *reinterpret_cast<float2*>(place)
                                                   : widen_pair(*reinterpret_cast<uint32_t*>(place), kDType);
        value = {value.x + addend.x, value.y + addend.y};
      }
      if constexpr (kDType == DType::f32) {
        *reinterpret_cast<float2*>(place) = value;
      } else {
        *reinterpret_cast<uint32_t*>(place) = narrow_pair(value.x, value.y, kDType);
      }
    }
  }

  template <class Bits, bool kIntoBuffer>
  __device__ __forceinline__ void copy_elements(const Matrix& matrix, char* buffer, int row, int col) const {
    constexpr int kCols = sm90::kSwizzleBytes / sizeof(Bits);
#pragma unroll 1
    for (int slot = lane_; slot < kChunkRows * kCols; slot += kWarpSize) {
      const int i = slot / kCols;
      const int j = slot % kCols;
      if (row + i >= matrix.rows || col + j >= matrix.cols) continue;
      Bits& global = reinterpret_cast<Bits*>(matrix.row(row + i).start)[(col + j) * matrix.step];
      Bits& shared =
          *reinterpret_cast<Bits*>(buffer + sm90::swizzled_offset(i, j * static_cast<int>(sizeof(Bits))));
      (kIntoBuffer ? shared : global) = kIntoBuffer ? global : shared;
    }
    __syncwarp();
  }

  const GemmOutput& output_;
  char* buffers_;
  int lane_;
  int turn_ = 0;
};

}  // namespace karat::kernels
