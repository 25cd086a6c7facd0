// The instances of the Hopper pipeline that ship. plan.cpp chooses among the same ones.
#include "gemm/kernels.h"
#include "gemm/sm90_multipliers.cuh"

namespace karat::kernels::pipeline {
namespace {

struct Instance {
  Method method;
  int tile_n;
  void (*launch)(const Plan&, const Launch&);
};

template <int kWidth>
constexpr Instance kPlain = {Method::plain, kWidth, launch_pipeline<Plain<kWidth>>};
template <int kWidth, Method kMethod>
constexpr Instance kPromoted = {kMethod, kWidth, launch_pipeline<Promoted<kWidth, kMethod>>};

constexpr Instance kInstances[] = {
    kPlain<256>,
    kPlain<224>,
    kPlain<192>,
    kPlain<176>,
    kPlain<160>,
    kPlain<144>,
    kPlain<128>,
    kPlain<96>,
    kPlain<64>,
    kPlain<48>,
    kPromoted<256, Method::block_scales>,
    kPromoted<192, Method::block_scales>,
    kPromoted<176, Method::block_scales>,
    kPromoted<160, Method::block_scales>,
    kPromoted<128, Method::block_scales>,
    kPromoted<96, Method::block_scales>,
    kPromoted<64, Method::block_scales>,
    kPromoted<48, Method::block_scales>,
    kPromoted<192, Method::column_scales>,
    kPromoted<128, Method::column_scales>,
    kPromoted<128, Method::short_runs>,
    {Method::prenorm, Prenorm::kTileN, launch_pipeline<Prenorm>},
};

}  // namespace

const char* hopper_declines(const Product& product) {
  return device_info().compute_capability != 90 ? "the GPU is not a Hopper" : declines(product);
}

size_t hopper_workspace_bytes(const Product& product, const Launch& launch, Splitting splitting) {
  return make_plan(product, launch, usable_sms(launch), splitting).workspace_bytes;
}

void run_hopper(const Product& product, const Launch& launch, Splitting splitting) {
  const Plan plan = make_plan(product, launch, usable_sms(launch), splitting);
  const Instance* instance =
      std::find_if(std::begin(kInstances), std::end(kInstances), [&](const Instance& each) {
        return each.method == plan.method && each.tile_n == plan.schedule.tile_n;
      });
  if (instance == std::end(kInstances))
    throw Error("the Hopper product has no instance " + std::to_string(plan.schedule.tile_n) + " wide");
  list_groups(plan, launch);
  stage_values(plan, launch);
  stage_scales(plan, launch);
  instance->launch(plan, launch);
  add_splits(plan, launch);
}

}  // namespace karat::kernels::pipeline
