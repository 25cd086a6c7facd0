// Softmax forward. A team of threads shares each line; both kernels here take any axis, strides and mask.
//
//   row     holds the line in shared memory, so it reads memory once: maximum, then sum, then write.
//   online  streams a line of any length twice: a running (maximum, sum) pair, then the write.
#include "common/held_line.cuh"
#include "softmax/forward.cuh"

namespace karat::kernels {
namespace {

using namespace softmax;

template <int kBytes, Form kForm>
__global__ void __launch_bounds__(kLargestHoldingTeam, 4)
    softmax_row_kernel(const __grid_constant__ Problem problem) {
  auto* scratch = shared_memory<float>();
  auto* held = reinterpret_cast<Pack<kBytes>*>(shared_memory<char>() + kTeamScratchBytes) +
               threadIdx.y * problem.packs;
  for (int64_t first = int64_t{blockIdx.x} * blockDim.y; first < problem.layout.count();
       first += int64_t{gridDim.x} * blockDim.y) {
    using RowLine = SoftmaxLine<kBytes, kForm, int>;
    const RowLine line(problem, first + threadIdx.y);
    const auto scores = [&](int p) { return line.scores(Pack<kBytes>(held[p]), p); };
    const auto for_each_pack = [&](const auto& body) {
#pragma unroll(RowLine::kPlain ? 4 : 1)
      for (int p = static_cast<int>(threadIdx.x); p < line.packs(); p += static_cast<int>(blockDim.x))
        body(p);
    };
    for_each_pack([&](int p) {
      RowLine::kPlain ? fetch_aligned(held[p], line.x().address(p)) : fetch_pack(held[p], line.x(), p);
    });
    wait_for_packs();

    float max = -INFINITY;
    for_each_pack([&](int p) { max = largest(scores(p), max); });
    max = team_reduce(max, Max{}, -INFINITY, scratch);

    float sum = 0;
    for_each_pack([&](int p) { sum += line.sum_of_exp(scores(p), max); });
    const float inverse_sum = 1 / team_reduce(sum, Sum{}, 0, scratch);

    for_each_pack([&](int p) { line.store(scores(p), p, max, inverse_sum); });
  }
}

template <int kBytes, Form kForm>
__global__ void __launch_bounds__(kLargestTeam)
    softmax_online_kernel(const __grid_constant__ Problem problem) {
  auto* scratch = shared_memory<float>();
  for (int64_t first = int64_t{blockIdx.x} * blockDim.y; first < problem.layout.count();
       first += int64_t{gridDim.x} * blockDim.y) {
    const SoftmaxLine<kBytes, kForm, int64_t> line(problem, first + threadIdx.y);
    const auto scores = [&](int64_t p) { return line.scores(line.x().load(p), p); };
    Partial own;
    for (int64_t p = threadIdx.x; p < line.packs(); p += blockDim.x) {
      const Floats z = scores(p);
      const float max = largest(z, own.max);
      own = {max, line.rescale(own.sum, own.max, max) + line.sum_of_exp(z, max)};
    }
    const Partial whole = join_team(line, own, scratch);
    const float inverse_sum = 1 / whole.sum;

    for (int64_t p = threadIdx.x; p < line.packs(); p += blockDim.x)
      line.store(scores(p), p, whole.max, inverse_sum);
  }
}

void launch_teams(void (*kernel)(Problem), dim3 block, size_t held_bytes, const SoftmaxFwdArgs& args,
                  const Launch& launch) {
  const Problem problem = problem_of(args);
  const Grid grid = {blocks_for(ceil_div(problem.layout.count(), block.y), launch), block,
                     kTeamScratchBytes + held_bytes};
  launch_kernel(kernel, grid, launch, problem);
}

size_t held_bytes(const SoftmaxFwdArgs& args) {
  return holding_block(line_packs(args)).y * line_packs(args) * kPackSize * size_of(args.x.dtype);
}

const char* row_declines(const SoftmaxFwdArgs& args) {
  return held_bytes(args) <= kLargestHeldBytes ? nullptr
                                               : "a line of more than 98 KiB does not fit in shared memory";
}

void run_row(const SoftmaxFwdArgs& args, const Launch& launch) {
  dispatch_form(args, [&]<int kBytes, Form kForm>() {
    launch_teams(softmax_row_kernel<kBytes, kForm>, holding_block(line_packs(args)), held_bytes(args), args,
                 launch);
  });
}

void run_online(const SoftmaxFwdArgs& args, const Launch& launch) {
  dispatch_size<2, 4>(args.x.dtype, [&](auto bytes) {
    const auto kernel = scales_first(args) ? softmax_online_kernel<bytes, Form::scales_first>
                                           : softmax_online_kernel<bytes, Form::general>;
    launch_teams(kernel, team_block(ceil_div(line_packs(args), 8)), 0, args, launch);
  });
}

}  // namespace

Kernels<SoftmaxFwdArgs> SoftmaxFwdArgs::kernels() {
  static constexpr Kernel<SoftmaxFwdArgs> kKernels[] = {
      {.name = "split",
       .run = run_split,
       .declines = split_declines,
       .workspace_bytes = split_workspace_bytes,
       .where = "cols>=8192 axis=-1,3 strides=any align=1 alias=true"},
#ifdef KARAT_HOPPER
      {.name = "cluster",
       .run = run_cluster,
       .declines = cluster_declines,
       .where = "cols>=8192 axis=-1,3 strides=any align=1 alias=true"},
#endif
      {.name = "row", .run = run_row, .declines = row_declines},
      {.name = "online", .run = run_online},
  };
  return kKernels;
}

}  // namespace karat::kernels
