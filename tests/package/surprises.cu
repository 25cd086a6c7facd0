// Kernels that meet karat's rules on a first run: correct ones that round twice, and wrappers with slips.
#include <karat/wrap.h>
#include <karat/portable.cuh>

namespace {

using namespace karat::kernels;
using BFloat = __nv_bfloat16;

Grid warp_per_row(const Call& call) {
  return {.blocks = static_cast<unsigned>(call.integer("rows")), .threads = 32};
}

/// Narrows the activation before the gate.
__global__ void swiglu(const BFloat* x, BFloat* y, int64_t cols) {
  const BFloat* row = x + 2 * cols * blockIdx.x;
  for (int64_t i = threadIdx.x; i < cols; i += warpSize) {
    const float value = row[i];
    const BFloat activation = value / (1 + expf(-value));
    y[cols * blockIdx.x + i] = float{activation} * float{row[cols + i]};
  }
}

void run_swiglu(const Call& call) {
  launch_kernel(swiglu, warp_per_row(call), call.launch(), call.data<BFloat>("x"), call.data<BFloat>("y"),
                call.integer("cols"));
}

/// Narrows the normalised value before the gain.
__global__ void rmsnorm(const BFloat* x, const BFloat* gamma, BFloat* y, float* rsigma, int64_t cols,
                        float epsilon) {
  const BFloat* row = x + cols * blockIdx.x;
  float* squares = shared_memory<float>();
  squares[threadIdx.x] = 0;
  for (int64_t i = threadIdx.x; i < cols; i += warpSize)
    squares[threadIdx.x] += float{row[i]} * float{row[i]};
  __syncthreads();
  float sum = 0;
  for (int lane = 0; lane < warpSize; ++lane) sum += squares[lane];
  const float scale = rsqrtf(sum / static_cast<float>(cols) + epsilon);
  if (threadIdx.x == 0) rsigma[blockIdx.x] = scale;
  for (int64_t i = threadIdx.x; i < cols; i += warpSize)
    y[cols * blockIdx.x + i] = float{BFloat(float{row[i]} * scale)} * float{gamma[i]};
}

void run_rmsnorm(const Call& call) {
  Grid grid = warp_per_row(call);
  grid.shared_bytes = 32 * sizeof(float);
  launch_kernel(rmsnorm, grid, call.launch(), call.data<BFloat>("x"), call.data<BFloat>("gamma"),
                call.data<BFloat>("y"), call.data<float>("rsigma"), call.integer("cols"),
                call.real("epsilon"));
}

__global__ void add(const float* a, const float* b, float* staging, float* y, int64_t n) {
  for (int64_t i = threadIdx.x; i < n; i += warpSize) staging[i] = a[i] + b[i];
  for (int64_t i = threadIdx.x; i < n; i += warpSize) y[i] = staging[i];
}

void run_add(const Call& call) {
  launch_kernel(add, {.blocks = 1, .threads = 32}, call.launch(), call.data<float>("a"),
                call.data<float>("b"), static_cast<float*>(call.launch().workspace), call.data<float>("y"),
                call.integer("n"));
}

constexpr const char* kSwiglu = "kind=swiglu dtype=bf16 out_dtype=bf16";
constexpr const char* kRmsnorm = "dtype=bf16 weight_dtype=bf16 out_dtype=bf16 zero_centered_gamma=false";
constexpr const char* kNarrow = "narrow_intermediates";

const Wrap wraps[] = {
    Wrap({.op = "activation_fwd", .name = "rounds_twice", .where = kSwiglu, .run = run_swiglu}),
    Wrap({.op = "activation_fwd",
          .name = "declares_allowance",
          .where = kSwiglu,
          .allow = kNarrow,
          .run = run_swiglu}),
    Wrap({.op = "rmsnorm_fwd", .name = "rounds_twice", .where = kRmsnorm, .run = run_rmsnorm}),
    Wrap({.op = "rmsnorm_fwd",
          .name = "declares_allowance",
          .where = kRmsnorm,
          .allow = kNarrow,
          .run = run_rmsnorm}),
    Wrap({.op = "add",
          .name = "with_workspace",
          .where = "dtype=f32",
          .repeatable = true,
          .declines = [](const Call& call) { return call.integer("n") == 13 ? "13 is unlucky" : nullptr; },
          .workspace_bytes = [](const Call& call) -> size_t { return call.integer("n") * sizeof(float); },
          .run = run_add}),
    Wrap({.op = "add", .name = "any_dtype", .run = run_add}),
    Wrap({.op = "add",
          .name = "misnames_tensor",
          .run = [](const Call& call) { (void)call.data<float>("x"); }}),
};

}  // namespace
