// The forward norms with any fusion, on any rows. A team streams its row for each of the statistics, and once
// more for the results.
#include "block/quantized_result.h"
#include "norm/fusion.cuh"
#include "norm/kernels.h"
#include "norm/streaming.cuh"

namespace karat::kernels::norm {
namespace {

/// One pack at any stride and alignment, with the members of HeldPacks.
class AnyPack {
 public:
  static constexpr int kCount = 1;

  __device__ static DType dtype_of(const Matrix& matrix) { return matrix.dtype; }

  class Operand {
   public:
    __device__ Operand(const AnyPack& pack, const Matrix& matrix, int64_t row)
        : values_(load_at(matrix, row, pack.col_)) {}

    [[nodiscard]] __device__ const Operand& arrived() const { return *this; }
    __device__ Floats operator[](int /*k*/) const { return values_; }

   private:
    __device__ KARAT_NOINLINE static Floats load_at(const Matrix& matrix, int64_t row, int64_t col) {
      return load_floats(matrix, row, col);
    }

    Floats values_;
  };

  __device__ AnyPack(int64_t row, int64_t col, int64_t cols)
      : row_(row), col_(col), inside_(bits_within(col, 0, cols)) {}

  [[nodiscard]] __device__ int64_t row() const { return row_; }
  [[nodiscard]] __device__ unsigned inside(int /*k*/) const { return inside_; }

  template <class PackAt>
  __device__ void store(const Matrix& matrix, const PackAt& pack_at) const {
    store_pack(matrix.row(row_), col_, pack_at(0));
  }

 private:
  int64_t row_, col_;
  unsigned inside_;
};

constexpr int kMostThreads = 512;

__global__ void __launch_bounds__(kMostThreads, 1) streamed_norm_kernel(const __grid_constant__ Fused p) {
  const Matrix& x = p.x.matrix;
  OutputCast<1>::State cast_state = {};
  for_each_streamed_row(x, [&](int64_t row) {
    const auto for_each_pack = [&](float centre, bool stores_residual, const auto& body) {
      for_each_streamed_pack(x, row, [&](int64_t first) {
        const AnyPack pack(row, first, x.cols);
        Floats t[1];
        load_input(p, pack, stores_residual, t);
        subtract(t[0], centre, pack.inside(0));
        body(pack, t);
      });
    };
    Statistics statistics = {};
#pragma unroll 1
    for (int pass = p.options.centered ? 0 : 1; pass < 2; ++pass) {
      const float estimate = statistics.correction;
      float2 sums = {0, 0};
      for_each_pack(estimate, false,
                    [&](const AnyPack& /*pack*/, Floats(&t)[1]) { add_moments(t[0], sums); });
      statistics = Statistics::of(p, estimate, streamed_sums(sums));
    }
    if (row < x.rows && threadIdx.x == 0) statistics.save(p, row);
    for_each_pack(statistics.estimate, true, [&](const AnyPack& pack, Floats(&t)[1]) {
      compute_output(p, pack, statistics, t);
      store_output(p, pack, t, cast_state);
    });
  });
  p.finish_cast(cast_state, shared_memory<float>());
}

}  // namespace

void run_streamed(const NormFwdArgs& args, const Launch& launch) {
  if (args.quantize) return quantize_unfused(args, *args.quantize, launch);
  begin_fp8_output(args.fp8, args.y.dtype, launch);
  const Tiling tiling = tiling_of(args, launch);
  const Fused problem = Fused::of(args, tiling);
  launch_kernel(streamed_norm_kernel, streaming_grid(problem.x.matrix, tiling, kMostThreads), launch,
                problem);
}

}  // namespace karat::kernels::norm
