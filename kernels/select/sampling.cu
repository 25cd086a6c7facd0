// filter_probs and sample with a block for each row, and the list of their kernels.
#include "select/sampling.cuh"

namespace karat::kernels {
namespace {

void run_radix(const Sampling& p, const Launch& launch) {
  launch_kernel(sampling_kernel<OneBlock>, block_per_row(p.rows, p.x.length, launch), launch, p);
}

template <class Args>
Kernels<Args> list_kernels() {
  static constexpr Kernel<Args> kKernels[] = {
#ifdef KARAT_HOPPER
      {.name = "cluster",
       .run = [](const Args& args, const Launch& launch) { run_cluster(Sampling(args), launch); },
       .declines = [](const Args& args) { return cluster_declines(Sampling(args)); },
       .where = "b<=64 v>=1024 strides=any align=1 alias=true"},
#endif
      {.name = "radix",
       .run = [](const Args& args, const Launch& launch) { run_radix(Sampling(args), launch); }}};
  return kKernels;
}

}  // namespace

Kernels<FilterProbsArgs> FilterProbsArgs::kernels() { return list_kernels<FilterProbsArgs>(); }
Kernels<SampleArgs> SampleArgs::kernels() { return list_kernels<SampleArgs>(); }

}  // namespace karat::kernels
