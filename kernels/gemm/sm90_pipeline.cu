// A product on Hopper, from its plan to its last kernel, and the instances of the pipeline without scales.
#include "gemm/kernels.h"
#include "gemm/sm90_multipliers.cuh"

namespace karat::kernels::pipeline {
namespace {

struct GroupMapping {
  OperandMaps staged;
  Stack sources[2], targets[2];
  TermMap terms;
  OperandMaps* maps;
};

/// A block takes a group, and a thread one of its maps. Each starts at the group's first term, in the operand
/// itself or in its staged copy.
__global__ void map_groups_kernel(const __grid_constant__ GroupMapping mapping) {
  static_assert(sizeof(OperandMaps) == kGroupMapBytes);
  const int element_bytes = kStepBytes / mapping.terms.step_terms;
  const Stack& source = mapping.sources[threadIdx.x / 2];
  const Stack& target = mapping.targets[threadIdx.x / 2];
  for (int64_t e = blockIdx.x; e < mapping.terms.g; e += gridDim.x) {
    const TermGroup group = mapping.terms.groups[e];
    const bool is_in_place = mapping.terms.is_in_place(group);
    const char* start =
        is_in_place ? static_cast<const char*>(source.data) + source.rows * group.first_term * element_bytes
                    : static_cast<const char*>(target.data) + int64_t{group.first_step} * kStepBytes;
    const int terms = is_in_place ? group.terms : group.steps * mapping.terms.step_terms;
    const int64_t pitch = (is_in_place ? group.terms : target.row_stride) * element_bytes;
    CUtensorMap* map = &mapping.maps[e].a.whole + threadIdx.x;
    *map = (&mapping.staged.a.whole)[threadIdx.x];
    asm volatile(
        "tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1;\n"
        "tensormap.replace.tile.global_dim.global.b1024.b32 [%0], 0, %2;\n"
        "tensormap.replace.tile.global_stride.global.b1024.b64 [%0], 0, %3;\n"
        "fence.proxy.tensormap::generic.release.gpu;" ::"l"(__cvta_generic_to_global(map)),
        "l"(start), "r"(terms), "l"(pitch)
        : "memory");
  }
}

void map_groups(const Plan& plan, const Launch& launch) {
  if (plan.group_maps == nullptr) return;
  launch_kernel(map_groups_kernel, {blocks_for(plan.terms.g, launch), 4}, launch,
                GroupMapping{describe(plan).maps,
                             {plan.product.a.values, plan.product.b.values},
                             {plan.a.values, plan.b.values},
                             plan.terms,
                             static_cast<OperandMaps*>(plan.group_maps)});
}

}  // namespace

const char* hopper_declines(const Product& product) {
  return device_info().compute_capability != 90 ? "the GPU is not a Hopper" : declines(product);
}

size_t hopper_workspace_bytes(const Product& product, const Launch& launch, Splitting splitting) {
  return make_plan(product, launch, usable_sms(launch), splitting).workspace_bytes;
}

void run_hopper(const Product& product, const Launch& launch, Splitting splitting) {
  const Plan plan = make_plan(product, launch, usable_sms(launch), splitting);
  stage(plan, launch);
  map_groups(plan, launch);
  if (plan.fuses) {
    launch_fused(plan, launch);
  } else if (plan.method == Method::plain) {
    launch_width<Plain, kPlainWidths>(plan, launch);
  } else if (plan.method == Method::integers) {
    launch_width<Integers, kIntegerWidths>(plan, launch);
  } else if (plan.method == Method::prenorm) {
    launch_pipeline<Prenorm>(plan, launch);
  } else {
    launch_scaled(plan, launch);
  }
  finish_sums(plan, launch);
}

}  // namespace karat::kernels::pipeline
