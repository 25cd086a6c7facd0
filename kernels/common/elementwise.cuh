// The one kernel behind every element-wise op.
//
// The rows of the output are cut into packs. A block takes kThreads * kUnroll neighbouring packs; each thread
// issues all its loads, then computes and stores. An op supplies:
//
//   Loaded load(Spot) const;                        the inputs of one pack
//   Floats compute(const Loaded&, Spot) const;      its results, which must be 0 outside the row for FP8
//   output
//
// or, to work on bits, `Pack<kOutBytes> compute(...)`; or `TwoResults compute(...)` and a `Matrix
// second_output`. If such an op's `interleaves()` is true, that matrix takes both results, in alternate
// columns.
#pragma once

#include "common/output_cast.cuh"

namespace karat::kernels {

struct Spot {
  int64_t row;
  int64_t col;             ///< of the pack's first element; may lie before the row
  bool is_whole = false;   ///< known to be inside every tensor, dense and aligned
  bool is_inside = false;  ///< the same, at any alignment
};

struct TwoResults {
  Floats first;
  Floats second;
};

/// As two neighbouring packs.
__device__ __forceinline__ TwoResults interleaved(const TwoResults& results) {
  TwoResults packs;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    Floats& target = i < kPackSize / 2 ? packs.first : packs.second;
    target[2 * i % kPackSize] = results.first[i];
    target[2 * i % kPackSize + 1] = results.second[i];
  }
  return packs;
}

/// The tensors of an element-wise op as matrices: each a single row if all are dense, so that the width is
/// moot.
class ElementwiseShape {
 public:
  ElementwiseShape(const TensorView& output, std::initializer_list<const TensorView*> inputs)
      : output_(output),
        is_flat_(output.is_dense() && std::all_of(inputs.begin(), inputs.end(),
                                                  [&](const TensorView* input) {
                                                    return input->is_dense() &&
                                                           input->size() == output.size();
                                                  })),
        is_aligned_(is_aligned(&output) && std::all_of(inputs.begin(), inputs.end(), is_aligned)) {}

  [[nodiscard]] Matrix matrix(const TensorView& view) const {
    return is_flat_ ? Matrix::flat(view) : Matrix::of(view);
  }
  [[nodiscard]] Matrix output() const { return matrix(output_); }
  [[nodiscard]] int64_t packs_per_row() const {
    if (!is_flat_) return packs_per_line(output_, output_.rank - 1, output().cols);
    return packs_per_line(TensorView::dense(output_.data, output_.dtype, {output_.size()}), 0,
                          output_.size());
  }

  /// How many packs, from the first on, need no division and no checks.
  [[nodiscard]] int64_t whole_packs() const {
    return is_flat_ && is_aligned_ ? output_.size() / kPackSize : 0;
  }

 private:
  static bool is_aligned(const TensorView* view) { return reinterpret_cast<uintptr_t>(view->data) % 16 == 0; }

  const TensorView& output_;
  bool is_flat_;
  bool is_aligned_;
};

inline constexpr int kElementwiseThreads = 256;

/// Up to 64 bytes in flight per thread, which take up to 80 in registers.
template <class Op>
inline constexpr int kElementwiseUnroll = std::clamp<int>(80 / sizeof(typename Op::Loaded), 1, 4);

struct PackCounts {
  int64_t per_row;
  int64_t all;
  int64_t whole;
};

/// A pack past the end is sent beyond the first row, where loads read nothing and stores write nothing.
template <int kOutBytes>
__device__ __forceinline__ Spot spot_of(int64_t pack, const Matrix& out, const PackCounts& packs) {
  const Quotient place = pack < packs.all ? divide(pack, packs.per_row) : Quotient{0, packs.per_row + 1};
  return {place.quotient, place.remainder * kPackSize + first_pack_start<kOutBytes>(out.row(place.quotient))};
}

template <int kOutBytes, class Op>
__global__ void __launch_bounds__(kElementwiseThreads)
    elementwise_kernel(Op op, Matrix out, OutputCast<kOutBytes> cast, PackCounts packs) {
  constexpr int kUnroll = kElementwiseUnroll<Op>;
  constexpr int64_t kTile = int64_t{kElementwiseThreads} * kUnroll;
  auto cast_state = cast.start();
  for (int64_t first = blockIdx.x * kTile + threadIdx.x; first < packs.all; first += gridDim.x * kTile) {
    const auto pack = [&](int u) { return first + int64_t{u} * kElementwiseThreads; };
    // Finding and checking a pack takes as many instructions as an activation with FP8 output has to spare.
    const bool is_whole = pack(kUnroll - 1) < packs.whole;
    Spot spots[kUnroll];
    typename Op::Loaded loaded[kUnroll];
    if (is_whole) {
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        spots[u] = {0, pack(u) * kPackSize, true};
        loaded[u] = op.load(spots[u]);
      }
    } else {
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        spots[u] = spot_of<kOutBytes>(pack(u), out, packs);
        loaded[u] = op.load(spots[u]);
      }
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const auto store = [&](const Matrix& target, const Pack<kOutBytes>& bits) {
        if (is_whole) {
          reinterpret_cast<Pack<kOutBytes>*>(target.data)[pack(u)] = bits;
        } else {
          store_pack(target.row(spots[u].row), spots[u].col, bits);
        }
      };
      const auto results = op.compute(loaded[u], spots[u]);
      if constexpr (std::is_same_v<decltype(results), const Floats>) {
        store(out, cast.apply(results, cast_state));
      } else if constexpr (std::is_same_v<decltype(results), const TwoResults>) {
        const TwoResults both = op.interleaves() ? interleaved(results) : results;
        if (op.interleaves()) spots[u].col *= 2;
        store(op.interleaves() ? op.second_output : out, cast.apply(both.first, cast_state));
        if (op.interleaves()) spots[u].col += kPackSize;
        store(op.second_output, cast.apply(both.second, cast_state));
      } else {
        store(out, results);
      }
    }
  }
  cast.finish(cast_state, shared_memory<float>());
}

template <int kOutBytes, class Op>
void launch_elementwise(const Op& op, const ElementwiseShape& shape, const Launch& launch,
                        const Fp8Output& fp8 = {}) {
  const Matrix out = shape.output();
  const int64_t packs = out.rows * shape.packs_per_row();
  const Grid grid = {
      .blocks = blocks_for(ceil_div(packs, kElementwiseThreads * kElementwiseUnroll<Op>), launch),
      .threads = kElementwiseThreads,
      .shared_bytes = OutputCast<kOutBytes>::kScratchBytes};
  begin_fp8_output(fp8, out.dtype, launch);
  launch_kernel(elementwise_kernel<kOutBytes, Op>, grid, launch, op, out,
                OutputCast<kOutBytes>(fp8, out.dtype),
                PackCounts{shape.packs_per_row(), packs, shape.whole_packs()});
}

}  // namespace karat::kernels
