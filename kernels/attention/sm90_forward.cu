// The instances of the Hopper forward that ship, for f16 and for bf16.
#include "attention/sm90_forward.cuh"

#include "attention/kernels.h"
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
constexpr Shape kPlain128 = {
    .channels = 128, .columns = 128, .first_stages = 3, .second_stages = 3, .rows_in_registers = true};
constexpr Shape kLong128 = {.channels = 128, .columns = 176, .first_stages = 2, .second_stages = 2};
constexpr Shape kPlain256 = {.channels = 256, .columns = 80, .first_stages = 2, .second_stages = 2};
constexpr Shape kGeneral128 = {
    .channels = 128, .columns = 64, .first_stages = 2, .second_stages = 2, .general = true};
constexpr Shape kGeneral256 = {
    .channels = 256, .columns = 32, .first_stages = 2, .second_stages = 2, .general = true};

using Instance = void (*)(const Problem&, const ForwardTensors&, const Launch&);

template <DType kDType>
Instance instance_for(const Problem& problem) {
  const int channels = std::max(problem.d, problem.dvo);
  if (has_extras(problem))
    return channels <= 128 ? launch_forward<kDType, kGeneral128> : launch_forward<kDType, kGeneral256>;
  if (channels <= 64) return launch_forward<kDType, kPlain64>;
  if (channels > 128) return launch_forward<kDType, kPlain256>;
  const bool is_long =
      !problem.keys.ragged() && std::min<int64_t>(problem.keys.longest, problem.reach_left) >= 8192;
  return is_long ? launch_forward<kDType, kLong128> : launch_forward<kDType, kPlain128>;
}

/// A call's tensors and workspace.
struct Plan {
  Problem problem;
  Workspace workspace;
  Unpacked<AttentionInput> inputs;
  StagedInput q{inputs.q, workspace}, k{inputs.k, workspace}, v{inputs.v, workspace};
  StagedOutput o;
  unsigned* counter = workspace.take<unsigned>(1);

  Plan(const AttentionFwdArgs& args, void* memory)
      : problem(Problem::of(args.attention)),
        workspace(memory),
        inputs(unpack(args.attention.inputs, args.attention)),
        o(canonical(args.o, args.attention.format), q.used.dtype, workspace) {}
};

}  // namespace
}  // namespace attention

const char* hopper_attention_fwd_declines(const AttentionFwdArgs& args) {
  if (const char* reason = attention::beyond_plain_hopper(args.attention)) return reason;
  return attention::Plan(args, nullptr).o.is_copy ? "o is not in the inputs' dtype or f32, with aligned heads"
                                                  : nullptr;
}

const char* general_hopper_attention_fwd_declines(const AttentionFwdArgs& args) {
  return attention::beyond_hopper(attention::Problem::of(args.attention));
}

size_t hopper_attention_fwd_workspace(const AttentionFwdArgs& args, const Launch& /*launch*/) {
  return attention::Plan(args, nullptr).workspace.bytes();
}

void run_hopper_attention_fwd(const AttentionFwdArgs& args, const Launch& launch) {
  using namespace attention;
  const Plan plan(args, launch.workspace);
  const ForwardTensors tensors = {.q = plan.q.used,
                                  .k = plan.k.used,
                                  .v = plan.v.used,
                                  .o = plan.o.used,
                                  .lse = canonical_lse(args.lse, args.attention.format),
                                  .p_amax = Amax::of(args.p_amax, plan.problem.q.dtype),
                                  .counter = plan.counter};
  for (const StagedInput* input : {&plan.q, &plan.k, &plan.v}) input->fill(launch);
  plan.o.begin(plan.problem, plan.problem.queries, launch);
  begin_amax(tensors.p_amax, launch);
  const Instance instance = tensors.q.dtype == DType::f16 ? instance_for<DType::f16>(plan.problem)
                                                          : instance_for<DType::bf16>(plan.problem);
  instance(plan.problem, tensors, launch);
  plan.o.deliver(launch);
}

}  // namespace karat::kernels
