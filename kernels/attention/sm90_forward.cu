// The instances of the Hopper forward that ship, for f16 and for bf16.
#include "attention/sm90_forward.cuh"

#include "attention/kernels.h"
#include "attention/sm90_merge.cuh"
#include "attention/sm90_staging.cuh"

namespace karat::kernels {
namespace attention {
namespace {

// Tuned on an H100 at lengths 4096 and 16384. Three warpgroups hide the exponentials at 64 channels (17%
// faster than two). 176 columns gain 4% on the long sequences, and lose 2% to the causal diagonal on the
// short ones.
constexpr Shape kPlain64 = {.channels = 64,
                            .columns = 128,
                            .first_stages = 4,
                            .second_stages = 4,
                            .resident_stages = 2,
                            .consumers = 3,
                            .waits_after_softmax = false};
// For lengths that leave much of a 192-row tile, or of a wave of them, empty.
constexpr Shape kShort64 = {
    .channels = 64, .columns = 128, .first_stages = 4, .second_stages = 4, .resident_stages = 2};
constexpr Shape kPlain128 = {
    .channels = 128, .columns = 128, .first_stages = 3, .second_stages = 3, .rows_in_registers = true};
constexpr Shape kLong128 = {.channels = 128, .columns = 176, .first_stages = 2, .second_stages = 2};
constexpr Shape kPlain256 = {.channels = 256, .columns = 80, .first_stages = 2, .second_stages = 2};
constexpr Shape kGeneral128 = {
    .channels = 128, .columns = 64, .first_stages = 2, .second_stages = 2, .general = true};
constexpr Shape kGeneral256 = {
    .channels = 256, .columns = 32, .first_stages = 2, .second_stages = 2, .general = true};

struct Instance {
  Shape shape;
  void (*launch)(const Problem&, const ForwardTensors&, const Launch&);
};

template <DType kDType, Shape kShape>
constexpr Instance kInstance = {kShape, launch_forward<kDType, kShape>};

template <DType kDType>
Instance instance_for(const Problem& problem, int sms) {
  const int channels = std::max(problem.d, problem.dvo);
  if (has_extras(problem))
    return channels <= 128 ? kInstance<kDType, kGeneral128> : kInstance<kDType, kGeneral256>;
  if (channels <= 64)
    return prefers_short_tiles(problem, sms) ? kInstance<kDType, kShort64> : kInstance<kDType, kPlain64>;
  if (channels > 128) return kInstance<kDType, kPlain256>;
  const bool is_long = !problem.keys.ragged() &&
                       std::min<int64_t>(problem.keys.longest, problem.reach_left) >= 8192 &&
                       problem.queries.longest > kLong128.rows();
  return is_long ? kInstance<kDType, kLong128> : kInstance<kDType, kPlain128>;
}

/// A call's tensors and workspace.
struct Plan {
  Problem problem;
  Instance instance;
  Division division;
  Workspace workspace;
  Unpacked<AttentionInput> inputs;
  StagedInput q{inputs.q, workspace}, k{inputs.k, workspace}, v{inputs.v, workspace};
  StagedOutput o;
  unsigned* counter = workspace.take<unsigned>(1);
  Results whole, parts;

  Plan(const AttentionFwdArgs& args, const Launch& launch)
      : problem(Problem::of(args.attention)),
        instance(operand_dtype(problem.q.dtype) == DType::f16
                     ? instance_for<DType::f16>(problem, usable_sms(launch))
                     : instance_for<DType::bf16>(problem, usable_sms(launch))),
        division(divide_forward(problem, instance.shape.rows(), instance.shape.channels,
                                !instance.shape.general, usable_sms(launch))),
        workspace(launch.workspace),
        inputs(unpack(args.attention.inputs, args.attention)),
        o(canonical(args.o, args.attention.format), q.used.dtype, workspace),
        whole{o.used, canonical_lse(args.lse, args.attention.format)},
        parts(whole) {
    if (division.parts == 1) return;
    parts = {workspace.take_like(whole.o, DType::f32, division.parts),
             workspace.take_like(whole.lse, DType::f32, division.parts)};
  }
};

}  // namespace
}  // namespace attention

const char* hopper_attention_fwd_declines(const AttentionFwdArgs& args) {
  if (const char* reason = attention::beyond_plain_hopper(args.attention)) return reason;
  const TensorView o = attention::canonical(args.o, args.attention.format).values;
  return attention::is_storable(o, attention::Dims::of(args.attention).dtype)
             ? nullptr
             : "o is not in the inputs' dtype or f32, with aligned heads";
}

const char* general_hopper_attention_fwd_declines(const AttentionFwdArgs& args) {
  return attention::beyond_hopper(attention::Problem::of(args.attention));
}

size_t hopper_attention_fwd_workspace(const AttentionFwdArgs& args, const Launch& launch) {
  return attention::Plan(args, launch).workspace.bytes();
}

void run_hopper_attention_fwd(const AttentionFwdArgs& args, const Launch& launch) {
  using namespace attention;
  const Plan plan(args, launch);
  const ForwardTensors tensors = {.q = plan.q.used,
                                  .k = plan.k.used,
                                  .v = plan.v.used,
                                  .o = plan.parts.o,
                                  .lse = plan.parts.lse,
                                  .division = plan.division,
                                  .p_amax = Amax::of(args.p_amax, plan.problem.q.dtype),
                                  .counter = plan.counter};
  for (const StagedInput* input : {&plan.q, &plan.k, &plan.v}) input->fill(launch);
  plan.o.begin(plan.problem, plan.problem.queries, launch);
  begin_amax(tensors.p_amax, launch);
  plan.instance.launch(plan.problem, tensors, launch);
  if (plan.division.parts > 1) merge_parts(plan.problem, plan.parts, plan.whole, launch);
  plan.o.deliver(launch);
}

}  // namespace karat::kernels
