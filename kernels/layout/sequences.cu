// flip_sequences and shift_right: each step of y is one step of x, or zeros.
#include "karat/layout.h"
#include "layout/move.cuh"

namespace karat::kernels {
namespace {

// A rule gives the step of x that goes to step t of sequence b. A step outside the sequence stands for zeros.

struct Flip {
  const int32_t* lengths;
  int64_t stride;

  __device__ int64_t operator()(int64_t b, int64_t t, int64_t len) const {
    const int64_t step = __ldg(lengths + b * stride) - int64_t{1} - t;
    return step < 0 ? step + len : step;
  }
};

struct Shift {
  const int32_t* segment_ids;  ///< may be null
  int64_t batch_stride;
  int64_t step_stride;

  __device__ int64_t operator()(int64_t b, int64_t t, int64_t /*len*/) const {
    if (segment_ids == nullptr || t == 0) return t - 1;
    const int32_t* id = segment_ids + b * batch_stride + t * step_stride;
    return __ldg(id) == __ldg(id - step_stride) ? t - 1 : -1;
  }
};

template <class Rule>
struct StepMap {
  UnitTensor x, y;
  Divisor len;
  Divisor units_per_step;
  Rule rule;

  __device__ __forceinline__ Move operator()(int64_t unit) const {
    const Quotient step = units_per_step.into(unit);
    const auto [b, t] = len.into(step.quotient);
    const int64_t from = rule(b, t, len.value());
    return {.source = from >= 0 && from < len.value() ? x.at(b, from, step.remainder) : nullptr,
            .target = y.at(b, t, step.remainder)};
  }
};

template <class Rule>
void move_steps(const TensorView& x, const TensorView& y, const Rule& rule, const Launch& launch) {
  if (y.size() == 0) return;
  const int unit = unit_bytes(x, y);
  const StepMap<Rule> map = {.x = UnitTensor(x, unit),
                             .y = UnitTensor(y, unit),
                             .len = Divisor(y.shape[1]),
                             .units_per_step = Divisor(y.shape[2] * size_of(y.dtype) / unit),
                             .rule = rule};
  launch_moves(map, y.size() * size_of(y.dtype), unit, launch);
}

void run_flip(const FlipSequencesArgs& args, const Launch& launch) {
  move_steps(args.x, args.y, Flip{static_cast<const int32_t*>(args.lengths.data), args.lengths.strides[0]},
             launch);
}

void run_shift(const ShiftRightArgs& args, const Launch& launch) {
  const TensorView& ids = args.segment_ids;
  move_steps(args.x, args.y, Shift{static_cast<const int32_t*>(ids.data), ids.strides[0], ids.strides[1]},
             launch);
}

}  // namespace

Kernels<FlipSequencesArgs> FlipSequencesArgs::kernels() {
  static constexpr Kernel<FlipSequencesArgs> kKernels[] = {{.name = "portable", .run = run_flip}};
  return kKernels;
}

Kernels<ShiftRightArgs> ShiftRightArgs::kernels() {
  static constexpr Kernel<ShiftRightArgs> kKernels[] = {{.name = "portable", .run = run_shift}};
  return kKernels;
}

}  // namespace karat::kernels
