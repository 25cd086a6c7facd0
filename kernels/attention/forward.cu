// A forward on tensor cores, with the copies before it and the merge after it.
#include "attention/forward.cuh"

#include "attention/merge.cuh"
#include "attention/staging.cuh"

namespace karat::kernels::attention {
namespace {

bool can_keep_fp8(const Family& family, const Problem& problem, const Unpacked<AttentionInput>& inputs) {
  return family.fp8_forward != nullptr && problem.q.dtype == DType::e4m3 && !has_extras(problem) &&
         is_addressable(inputs.q.values) && is_addressable(inputs.k.values) &&
         is_addressable(inputs.v.values);
}

/// A call's tensors and workspace.
struct Plan {
  Problem problem;
  Unpacked<AttentionInput> inputs;
  bool keeps_fp8;
  ForwardInstance instance;
  Division division;
  Workspace workspace;
  StagedInput q{inputs.q, workspace, keeps_fp8}, k{inputs.k, workspace, keeps_fp8},
      v{inputs.v, workspace, instance.has_value_tiles}, bias;
  StagedOutput o;
  unsigned* counter = workspace.take<unsigned>(1);
  ValueTiles value_tiles = {Tiling::of(problem.keys, problem.b, ValueTiles::kSide)};
  Results whole, parts;

  Plan(const Family& family, const AttentionFwdArgs& args, const Launch& launch)
      : problem(Problem::of(args.attention)),
        inputs(unpack(args.attention.inputs, args.attention)),
        keeps_fp8(can_keep_fp8(family, problem, inputs)),
        instance(keeps_fp8 ? family.fp8_forward(problem) : family.forward(problem, usable_sms(launch))),
        division(divide_forward(problem, instance.rows, instance.channels, !instance.general,
                                instance.blocks_per_sm * usable_sms(launch))),
        workspace(launch.workspace),
        bias(tiled_bias(family, args.attention), workspace),
        o(canonical(args.o, args.attention.format),
          keeps_fp8 && args.o.values.dtype != DType::e5m2 ? args.o.values.dtype : q.used.dtype, workspace),
        whole{o.used, canonical_lse(args.lse, args.attention.format)},
        parts(whole) {
    if (instance.has_value_tiles)
      value_tiles.data = workspace.take<char>(value_tiles.tiling.count * problem.hk * ValueTiles::kBytes);
    if (division.parts == 1) return;
    parts = {workspace.take_like(whole.o, DType::f32, division.parts),
             workspace.take_like(whole.lse, DType::f32, division.parts)};
  }
};

}  // namespace

const char* forward_declines(const Family& family, Forward kind, const AttentionFwdArgs& args) {
  if (kind == Forward::general) return beyond(family, Problem::of(args.attention));
  if (const char* reason = beyond_plain(family, args.attention)) return reason;
  const TensorView o = canonical(args.o, args.attention.format).values;
  return is_storable(o, Dims::of(args.attention).dtype)
             ? nullptr
             : "o is not in the inputs' dtype or f32, with aligned heads";
}

size_t forward_workspace(const Family& family, const AttentionFwdArgs& args, const Launch& launch) {
  return Plan(family, args, launch).workspace.bytes();
}

void run_forward(const Family& family, const AttentionFwdArgs& args, const Launch& launch) {
  const Plan plan(family, args, launch);
  const ForwardTensors tensors = {.q = plan.q.used,
                                  .k = plan.k.used,
                                  .v = plan.v.used,
                                  .o = {plan.parts.o, args.o.scale, args.o.amax},
                                  .lse = plan.parts.lse,
                                  .bias = plan.bias.used,
                                  .division = plan.division,
                                  .p_amax = Amax::of(args.p_amax, plan.problem.q.dtype),
                                  .counter = plan.counter,
                                  .value_tiles = plan.value_tiles};
  for (const StagedInput* input : {&plan.q, &plan.k, &plan.v, &plan.bias}) input->fill(launch);
  plan.o.begin(plan.problem, plan.problem.queries, launch);
  begin_amax(tensors.p_amax, launch);
  plan.instance.launch(plan.problem, tensors, launch);
  if (plan.division.parts > 1) merge_parts(plan.problem, plan.parts, plan.whole, launch);
  plan.o.deliver(launch);
}

}  // namespace karat::kernels::attention
