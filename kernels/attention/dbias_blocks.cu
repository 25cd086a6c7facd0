#include "attention/dbias_blocks.cuh"

namespace karat::kernels::attention {
namespace {

constexpr int kThreads = 256;

struct Extents {
  int64_t heads, queries, keys;
  int64_t query_blocks, key_blocks, count;
};

/// A thread takes two queries of a block. Eight blocks of keys go together, so that a warp writes whole
/// lines.
__global__ void deliver_kernel(Strided blocks, Strided dbias, Extents extents) {
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < extents.count;
       i += int64_t{gridDim.x} * kThreads) {
    const auto [rest, run] = divide(i / kWarpSize, ceil_div(extents.key_blocks, 8));
    const auto [matrix, query_block] = divide(rest, extents.query_blocks);
    const auto [sequence, head] = divide(matrix, extents.heads);
    const int64_t key_block = 8 * run + i % kWarpSize / 4;
    if (key_block >= extents.key_blocks) continue;
    const auto* lanes = reinterpret_cast<const float4*>(
        &blocks.at<float>(sequence, head, key_block, query_block * DbiasBlocks::kFloats));
    Floats values[4];
#pragma unroll
    for (int key = 0; key < kPackSize; ++key) {
      const float4 four = lanes[4 * key + i % 4];
      values[0][key] = four.x;
      values[1][key] = four.y;
      values[2][key] = four.z;
      values[3][key] = four.w;
    }
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const int64_t query = query_block * DbiasBlocks::kQueries + i % 4 * 2 + e % 2;
      const int64_t key = key_block * DbiasBlocks::kKeys + e / 2 * kPackSize;
      if (query >= extents.queries || key >= extents.keys) continue;
      const Line line = {reinterpret_cast<char*>(&dbias.at<uint16_t>(sequence, head, query)),
                         dbias.strides[3], extents.keys};
      store_pack(line, key, narrow<2>(values[e], dbias.dtype));
    }
  }
}

}  // namespace

void DbiasBlocks::deliver(const TensorView& blocks, const TensorView& dbias, const Launch& launch) {
  const auto& shape = dbias.shape;
  const int64_t query_blocks = ceil_div(shape[2], kQueries);
  const int64_t count = shape[0] * shape[1] * query_blocks * ceil_div(blocks.shape[2], 8) * kWarpSize;
  launch_kernel(deliver_kernel, {blocks_for(ceil_div(count, kThreads), launch), kThreads}, launch,
                Strided::of(blocks), Strided::of(dbias),
                Extents{shape[1], shape[2], shape[3], query_blocks, blocks.shape[2], count});
}

}  // namespace karat::kernels::attention
