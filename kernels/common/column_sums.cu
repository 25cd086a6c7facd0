// A block takes blockDim.x columns. Its threads split the parts blockDim.y ways, then add their sums in a
// tree. Narrow inputs get narrow, tall blocks, so that there are enough loads in flight either way.
#include "common/column_sums.cuh"

#include <bit>

#include "common/convert.cuh"

namespace karat::kernels {
namespace {

constexpr int kThreads = 1024;
constexpr int kUnroll = 8;

struct Job {
  const float* partials;
  int64_t pitch;
  Matrix sums;
};

__device__ float sum_of_share(const float* column, int64_t pitch, int64_t parts) {
  float sum = 0;
  for (int64_t first = threadIdx.y; first < parts; first += int64_t{kUnroll} * blockDim.y) {
    float terms[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int64_t part = first + int64_t{u} * blockDim.y;
      terms[u] = part < parts ? column[part * pitch] : 0;
    }
#pragma unroll
    for (const float term : terms) sum += term;
  }
  return sum;
}

__global__ void __launch_bounds__(kThreads) column_sums_kernel(Job first, Job second, int64_t parts) {
  const Job job = blockIdx.y == 0 ? first : second;
  const int64_t col = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  float* own = shared_memory<float>() + size_t{threadIdx.y} * blockDim.x + threadIdx.x;
  *own = col < job.sums.cols ? sum_of_share(job.partials + col, job.pitch, parts) : 0;
  for (size_t half = blockDim.y / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.y < half) *own += own[half * blockDim.x];
  }
  if (threadIdx.y == 0 && col < job.sums.cols)
    store_float(job.sums.data, col * job.sums.step, job.sums.dtype, *own);
}

Job job_of(const ColumnSum& sum) {
  const Matrix sums = Matrix::of(sum.sums);
  return {sum.partials, sum.pitch > 0 ? sum.pitch : sums.cols, sums};
}

}  // namespace

void launch_column_sums(int64_t parts, const Launch& launch, const ColumnSum& first,
                        const ColumnSum& second) {
  const int64_t cols = std::max(first.sums.size(), second.sums.size());
  // From one 32-byte sector of each part up, as long as that leaves about a block per multiprocessor.
  const unsigned width = std::bit_floor(static_cast<unsigned>(std::clamp<int64_t>(cols / 128, 8, 128)));
  const unsigned height = std::bit_ceil(
      static_cast<unsigned>(std::clamp<int64_t>(ceil_div(parts, kUnroll), 1, kThreads / width)));
  const Grid grid = {
      .blocks = {static_cast<unsigned>(ceil_div(cols, width)), second.sums.present() ? 2U : 1U},
      .threads = {width, height},
      .shared_bytes = sizeof(float) * width * height};
  launch_kernel(column_sums_kernel, grid, launch, job_of(first), job_of(second), parts);
}

}  // namespace karat::kernels
