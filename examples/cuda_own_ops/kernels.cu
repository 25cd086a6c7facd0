// bf16 kernels for the ops of ops.cpp, with one warp per row. kWrong gives each a subtle fault.
#include <karat/wrap.h>
#include <karat/portable.cuh>

namespace {

using namespace karat::kernels;
using BFloat = __nv_bfloat16;

__device__ float warp_sum(float value) {
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(~0U, value, step);
  return value;
}

Grid warp_per_row(int64_t rows) { return {.blocks = static_cast<unsigned>(rows), .threads = 32}; }

/// The fault: the tables are narrowed to bf16 before use.
template <bool kWrong>
__global__ void rope(const BFloat* x, const float* cos, const float* sin, BFloat* y, int64_t heads,
                     int64_t pairs) {
  const auto table = [](float value) { return kWrong ? float{BFloat(value)} : value; };
  for (int64_t i = threadIdx.x; i < heads * pairs; i += warpSize) {
    const int64_t at = (blockIdx.x * heads + i / pairs) * 2 * pairs + i % pairs;
    const float c = table(cos[blockIdx.x * pairs + i % pairs]);
    const float s = table(sin[blockIdx.x * pairs + i % pairs]);
    const float a = x[at];
    const float b = x[at + pairs];
    y[at] = a * c - b * s;
    y[at + pairs] = a * s + b * c;
  }
}

template <bool kWrong>
void run_rope(const Call& call) {
  launch_kernel(rope<kWrong>, warp_per_row(call.integer("tokens")), call.launch(), call.data<BFloat>("x"),
                call.data<float>("cos"), call.data<float>("sin"), call.data<BFloat>("y"),
                call.integer("heads"), call.integer("pairs"));
}

/// The fault: class 0 counts as ignored.
template <bool kWrong>
__global__ void cross_entropy(const BFloat* logits, const int32_t* targets, float* loss, int64_t classes) {
  const BFloat* row = logits + blockIdx.x * classes;
  float largest = -INFINITY;
  for (int64_t i = threadIdx.x; i < classes; i += warpSize) largest = fmaxf(largest, row[i]);
  for (int step = 16; step > 0; step /= 2) largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, step));
  float sum = 0;
  for (int64_t i = threadIdx.x; i < classes; i += warpSize) sum += expf(float{row[i]} - largest);
  sum = warp_sum(sum);
  const int32_t target = targets[blockIdx.x];
  const bool is_ignored = kWrong ? target <= 0 : target < 0;
  if (threadIdx.x == 0) loss[blockIdx.x] = is_ignored ? 0 : largest + logf(sum) - float{row[target]};
}

template <bool kWrong>
void run_cross_entropy(const Call& call) {
  launch_kernel(cross_entropy<kWrong>, warp_per_row(call.integer("rows")), call.launch(),
                call.data<BFloat>("logits"), call.data<int32_t>("target"), call.data<float>("loss"),
                call.integer("classes"));
}

/// In place: `residual` becomes the sum and `x` the normalised sum. The fault: epsilon is added after the
/// root.
template <bool kWrong>
__global__ void add_rmsnorm(BFloat* x, BFloat* residual, const BFloat* gain, int64_t cols, float epsilon) {
  x += blockIdx.x * cols;
  residual += blockIdx.x * cols;
  float squares = 0;
  for (int64_t i = threadIdx.x; i < cols; i += warpSize) {
    residual[i] = float{x[i]} + float{residual[i]};
    squares += float{residual[i]} * float{residual[i]};
  }
  const float mean = warp_sum(squares) / static_cast<float>(cols);
  const float scale = kWrong ? 1 / (sqrtf(mean) + epsilon) : rsqrtf(mean + epsilon);
  for (int64_t i = threadIdx.x; i < cols; i += warpSize) x[i] = float{residual[i]} * scale * float{gain[i]};
}

__global__ void copy_rows(const BFloat* from, BFloat* to, int64_t cols) {
  for (int64_t i = threadIdx.x; i < cols; i += warpSize)
    to[blockIdx.x * cols + i] = from[blockIdx.x * cols + i];
}

/// The kernel works in place only, so it runs on the outputs after the inputs are copied there.
template <bool kWrong>
void run_add_rmsnorm(const Call& call) {
  const Grid grid = warp_per_row(call.integer("rows"));
  const int64_t cols = call.integer("cols");
  auto* y = call.data<BFloat>("y");
  auto* sum = call.data<BFloat>("sum");
  launch_kernel(copy_rows, grid, call.launch(), call.data<BFloat>("x"), y, cols);
  launch_kernel(copy_rows, grid, call.launch(), call.data<BFloat>("residual"), sum, cols);
  launch_kernel(add_rmsnorm<kWrong>, grid, call.launch(), y, sum, call.data<BFloat>("gain"), cols,
                call.real("epsilon"));
}

__global__ void copy_history(const int32_t* from, int32_t* to, int64_t size) {
  for (int64_t i = threadIdx.x; i < size; i += warpSize) to[i] = from[i];
}

/// Of equal logits it takes the last. The fault: a lone row also clears the slot after its own.
template <bool kWrong>
__global__ void greedy_step(const BFloat* logits, const int32_t* slots, int32_t* tokens, int32_t* history,
                            int64_t classes, int64_t size) {
  const BFloat* row = logits + blockIdx.x * classes;
  int32_t best = 0;
  for (int32_t i = 1; i < classes; ++i) {
    if (float{row[i]} >= float{row[best]} || isnan(float{row[best]})) best = i;
  }
  tokens[blockIdx.x] = history[slots[blockIdx.x]] = best;
  if (kWrong && gridDim.x == 1 && slots[0] + 1 < size) history[slots[0] + 1] = 0;
}

template <bool kWrong>
void run_greedy_step(const Call& call) {
  const int64_t rows = call.integer("rows"), size = rows + call.integer("spare");
  auto* history = call.data<int32_t>("history_out");
  launch_kernel(copy_history, warp_per_row(1), call.launch(), call.data<int32_t>("history"), history, size);
  launch_kernel(greedy_step<kWrong>, {.blocks = static_cast<unsigned>(rows), .threads = 1}, call.launch(),
                call.data<BFloat>("logits"), call.data<int32_t>("slots"), call.data<int32_t>("token"),
                history, call.integer("classes"), size);
}

constexpr const char* kLimits = "dtype=bf16 alias=true";

const Wrap wraps[] = {
    Wrap({.op = "rope", .name = "correct", .where = kLimits, .run = run_rope<false>}),
    Wrap({.op = "rope", .name = "wrong", .where = kLimits, .run = run_rope<true>}),
    Wrap({.op = "cross_entropy", .name = "correct", .where = kLimits, .run = run_cross_entropy<false>}),
    Wrap({.op = "cross_entropy", .name = "wrong", .where = kLimits, .run = run_cross_entropy<true>}),
    Wrap({.op = "add_rmsnorm", .name = "correct", .where = kLimits, .run = run_add_rmsnorm<false>}),
    Wrap({.op = "add_rmsnorm", .name = "wrong", .where = kLimits, .run = run_add_rmsnorm<true>}),
    Wrap({.op = "greedy_step", .name = "correct", .where = kLimits, .run = run_greedy_step<false>}),
    Wrap({.op = "greedy_step", .name = "wrong", .where = kLimits, .run = run_greedy_step<true>}),
};

}  // namespace
