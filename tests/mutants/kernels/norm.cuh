// LayerNorm, forward and backward.
#pragma once

#include "mutant.cuh"

namespace karat::kernels::norm {

/// A block takes one row after another. Its first thread shares each row's statistics through two slots.
static __global__ void forward(View x, View gamma, View beta, View y, View mu, View rsigma, float epsilon,
                               Fault fault) {
  volatile float* slots = shared_memory<float>();
  const int64_t cols = x.shape[1];
  int64_t lanes = 1;
  while (lanes < cols) lanes *= 2;
  for (int64_t i = blockIdx.x; i < x.shape[0]; i += gridDim.x) {
    if (threadIdx.x == 0) {
      float sum = 0;
      for (int64_t j = 0; j < cols; ++j) sum += x(i, j);
      const float mean = sum / static_cast<float>(cols);
      float squares = 0;
      for (int64_t j = 0; j < (fault == Fault::padded_variance ? lanes : cols); ++j) {
        const float deviation = (j < cols ? x(i, j) : 0) - mean;
        squares += deviation * deviation;
      }
      slots[0] = mean;
      slots[1] = 1 / sqrtf(squares / static_cast<float>(cols) + epsilon);
      mu.set(slots[0], i);
      rsigma.set(slots[1], i);
    }
    __syncthreads();
    for (int64_t j = threadIdx.x; j < cols; j += kThreads)
      y.set((x(i, j) - slots[0]) * slots[1] * gamma(j) + beta(j), i, j);
    if (fault != Fault::shared_statistics_race) __syncthreads();
  }
}

inline Family forward_family() {
  return {.op = "layernorm_fwd",
          .where = "out_dtype=f32,f16,bf16 zero_centered_gamma=false strides=any align=1",
          .mutants = {{Fault::padded_variance, "F02_padded_variance"},
                      {Fault::shared_statistics_race, "F08_shared_statistics_race"}},
          .run = [](const Call& call, Fault fault) {
            launch_kernel(forward, grid_for(call.integer("rows"), call, 2 * sizeof(float)), call.launch(),
                          View(call, "x"), View(call, "gamma"), View(call, "beta"), View(call, "y"),
                          View(call, "mu"), View(call, "rsigma"), call.real("epsilon"), fault);
          }};
}

struct Backward {
  View dy, x, mu, rsigma, gamma, dx, dgamma, dbeta;
  /// Above 65536 rows, the sums over rows go through `slabs` rows of partial sums.
  int64_t slabs;
  float2* scratch;

  [[nodiscard]] __device__ float normalized(int64_t i, int64_t j) const {
    return (x(i, j) - mu(i)) * rsigma(i);
  }
};

inline int64_t slabs_for(const Call& call) { return call.integer("rows") > 65536 ? 64 : 1; }

static __global__ void input_gradient(Backward p) {
  const int64_t cols = p.x.shape[1];
  for_each_item(p.x.shape[0], [&](int64_t i) {
    float sum = 0;
    float along = 0;
    for (int64_t j = 0; j < cols; ++j) {
      sum += p.dy(i, j) * p.gamma(j);
      along += p.dy(i, j) * p.gamma(j) * p.normalized(i, j);
    }
    sum /= static_cast<float>(cols);
    along /= static_cast<float>(cols);
    for (int64_t j = 0; j < cols; ++j)
      p.dx.set(p.rsigma(i) * (p.dy(i, j) * p.gamma(j) - sum - p.normalized(i, j) * along), i, j);
  });
}

static __global__ void weight_gradients(Backward p, bool adds_slabs) {
  const int64_t cols = p.x.shape[1];
  for_each_item(adds_slabs ? cols : p.slabs * cols, [&](int64_t item) {
    const int64_t j = item % cols;
    float2 sums = {0, 0};
    for (int64_t slab = 0; adds_slabs && slab < p.slabs; ++slab)
      sums = {sums.x + p.scratch[slab * cols + j].x, sums.y + p.scratch[slab * cols + j].y};
    for (int64_t i = item / cols; !adds_slabs && i < p.x.shape[0]; i += p.slabs)
      sums = {sums.x + p.dy(i, j) * p.normalized(i, j), sums.y + p.dy(i, j)};
    if (p.slabs > 1 && !adds_slabs) {
      p.scratch[item] = sums;
    } else {
      p.dgamma.set(sums.x, j);
      p.dbeta.set(sums.y, j);
    }
  });
}

inline void run_backward(const Call& call, Fault /*fault*/) {
  const Backward p = {{call, "dy"},     {call, "x"},
                      {call, "mu"},     {call, "rsigma"},
                      {call, "gamma"},  {call, "dx"},
                      {call, "dgamma"}, {call, "dbeta"},
                      slabs_for(call),  static_cast<float2*>(call.launch().workspace)};
  const Grid columns = grid_of_items(p.slabs * p.x.shape[1], call);
  launch_kernel(input_gradient, grid_of_items(p.x.shape[0], call), call.launch(), p);
  launch_kernel(weight_gradients, columns, call.launch(), p, false);
  if (p.slabs > 1) launch_kernel(weight_gradients, columns, call.launch(), p, true);
}

inline Family backward_family() {
  return {.op = "layernorm_bwd",
          .where = "zero_centered_gamma=false strides=any align=1 empty=true",
          .mutants = {{Fault::narrow_scratch, "F05_narrow_scratch"}},
          .run = run_backward,
          .workspace_bytes = [](const Call& call, Fault fault) -> size_t {
            const int64_t width = ceil_div(call.integer("cols"), fault == Fault::narrow_scratch ? 2 : 1);
            return slabs_for(call) > 1 ? slabs_for(call) * width * sizeof(float2) : 0;
          }};
}

}  // namespace karat::kernels::norm
