// The instances of the Hopper backward that ship, for f16 and for bf16, and the passes that make up a call.
#include "attention/sm90_backward.cuh"

#include <numeric>

#include "attention/kernels.h"
#include "attention/sm90_staging.cuh"

namespace karat::kernels {
namespace attention {
namespace {

struct PassShape {
  Pass pass;
  Shape shape;
};

/// Passes that together make every gradient.
struct Recipe {
  void (*launch_passes)(const Problem&, const BackwardTensors&, const Launch&);
  int query_tile;  ///< every step over queries lies within one tile of this many
  int channels;
  int dq_channels;  ///< of PerQuery::dq_sums; 0 without them
};

template <DType kDType, PassShape... kPasses>
Recipe recipe() {
  int query_tile = 1;
  int dq_channels = 0;
  for (const PassShape& one : {kPasses...}) {
    if (rows_are_keys(one.pass)) query_tile = std::lcm(query_tile, one.shape.columns);
    if (one.pass == Pass::all) dq_channels = one.shape.channels;
  }
  return {[](const Problem& problem, const BackwardTensors& tensors, const Launch& launch) {
            (launch_pass<kDType, kPasses.shape, kPasses.pass>(problem, tensors, launch), ...);
          },
          std::max(query_tile, kGroupRows), std::max({kPasses.shape.channels...}), dq_channels};
}

// On an H100 at length 4096, these two passes are 6% faster without turns.
constexpr Shape kFree64 = {.channels = 64,
                           .columns = 128,
                           .first_stages = 4,
                           .second_stages = 4,
                           .resident_stages = 2,
                           .takes_turns = false};

// Channels, columns, and the stages of the two streams. Registers limit the columns, and shared memory the
// stages.
constexpr PassShape kAll64 = {Pass::all, {64, 128, 3, 3}};
constexpr PassShape kAll128 = {Pass::all, {128, 64, 3, 3}};
constexpr PassShape kDq64 = {Pass::dq, kFree64};
constexpr PassShape kDkDv64 = {Pass::dk_dv, kFree64};
constexpr PassShape kDq128 = {Pass::dq, {128, 128, 3, 2}};
constexpr PassShape kDkDv128 = {Pass::dk_dv, {128, 64, 4, 4}};
constexpr PassShape kDq256 = {Pass::dq, {256, 48, 2, 2}};
constexpr PassShape kDk256 = {Pass::dk, {256, 48, 2, 2}};
constexpr PassShape kDv256 = {Pass::dv, {256, 80, 2, 2}};

constexpr PassShape general(Pass pass, int channels, int columns) {
  return {pass,
          {.channels = channels, .columns = columns, .first_stages = 3, .second_stages = 2, .general = true}};
}

template <DType kDType>
Recipe recipe_for(const Problem& problem, bool in_one_pass) {
  const int channels = std::max(problem.d, problem.dvo);
  if (has_extras(problem)) {
    if (channels <= 128) return recipe<kDType, general(Pass::dq, 128, 64), general(Pass::dk_dv, 128, 32)>();
    return recipe<kDType, general(Pass::dq, 256, 32), general(Pass::dk, 256, 32),
                  general(Pass::dv, 256, 32)>();
  }
  if (channels <= 64) return in_one_pass ? recipe<kDType, kAll64>() : recipe<kDType, kDq64, kDkDv64>();
  if (channels <= 128) return in_one_pass ? recipe<kDType, kAll128>() : recipe<kDType, kDq128, kDkDv128>();
  return recipe<kDType, kDq256, kDk256, kDv256>();
}

bool shares_dbias(const AttentionBwdArgs& args) {
  const Dims dims = Dims::of(args.attention);
  return args.attention.bias_type != AttentionBias::none &&
         (args.dbias.shape[0] < dims.b || args.dbias.shape[1] < dims.h);
}

/// A call's tensors and workspace.
struct Plan {
  Problem problem;
  Recipe passes;
  Division division;
  Workspace workspace;
  Unpacked<AttentionInput> inputs;
  Unpacked<AttentionOutput> gradients;
  StagedInput q{inputs.q, workspace}, k{inputs.k, workspace}, v{inputs.v, workspace}, dout;
  StagedOutput dq{gradients.q, problem.q.dtype, workspace};
  StagedOutput dk{gradients.k, problem.q.dtype, workspace, division.parts};
  StagedOutput dv{gradients.v, problem.q.dtype, workspace, division.parts};
  unsigned* counter = workspace.take<unsigned>(1);
  PerQuery per_query;
  TensorView dbias;

  Plan(const AttentionBwdArgs& args, bool in_one_pass, const Launch& launch)
      : problem(Problem::of(args.attention)),
        passes(problem.q.dtype == DType::f16 ? recipe_for<DType::f16>(problem, in_one_pass)
                                             : recipe_for<DType::bf16>(problem, in_one_pass)),
        division(divide_backward(problem, 2 * kGroupRows, passes.channels, usable_sms(launch))),
        workspace(launch.workspace),
        inputs(unpack(args.attention.inputs, args.attention)),
        gradients(unpack(args.gradients, args.attention)),
        dout(canonical(args.dout, args.attention.format), workspace),
        per_query{.tiling = Tiling::of(problem.queries, problem.b, passes.query_tile)} {
    const int64_t entries = per_query.first_of_tile(problem.h, 0);
    per_query.minus_lse = workspace.take<float>(entries);
    per_query.minus_d = workspace.take<float>(entries);
    if (passes.dq_channels > 0) per_query.dq_sums = workspace.take<float>(entries * passes.dq_channels);
    if (problem.bias.present()) dbias = workspace.take_like(args.dbias, DType::f32);
  }
};

void run_plan(const Plan& plan, const AttentionBwdArgs& args, const Launch& launch) {
  const Problem& problem = plan.problem;
  const AttentionFormat format = args.attention.format;
  for (const StagedInput* input : {&plan.q, &plan.k, &plan.v, &plan.dout}) input->fill(launch);
  plan.dq.begin(problem, problem.queries, launch);
  plan.dk.begin(problem, problem.keys, launch);
  plan.dv.begin(problem, problem.keys, launch);
  if (plan.dbias.present()) {
    const size_t bytes = plan.dbias.shape[0] * plan.dbias.strides[0] * sizeof(float);
    check_cuda(cudaMemsetAsync(plan.dbias.data, 0, bytes, static_cast<cudaStream_t>(launch.stream)),
               "clearing dbias");
  }
  prepare_queries(problem, plan.per_query, canonical(args.o, format), plan.dout.used,
                  canonical_lse(args.lse, format), has_extras(problem) ? 1 : problem.scale, launch);

  const BackwardTensors tensors = {.q = plan.q.used,
                                   .k = plan.k.used,
                                   .v = plan.v.used,
                                   .dout = plan.dout.used,
                                   .dq = plan.dq.used,
                                   .dk = plan.dk.used,
                                   .dv = plan.dv.used,
                                   .division = plan.division,
                                   .dbias = Strided::of(plan.dbias),
                                   .shares_dbias = shares_dbias(args),
                                   .per_query = plan.per_query,
                                   .counter = plan.counter};
  plan.passes.launch_passes(problem, tensors, launch);

  if (plan.passes.dq_channels > 0) deliver_dq(problem, plan.per_query, plan.dq.used, launch);
  for (const StagedOutput* output : {&plan.dq, &plan.dk, &plan.dv}) output->deliver(launch);
  if (plan.dbias.present()) convert(plan.dbias, {.values = args.dbias}, launch);
}

}  // namespace
}  // namespace attention

template <HopperBackward kKind>
const char* HopperAttentionBwd<kKind>::declines(const AttentionBwdArgs& args) {
  constexpr bool kIsPlain = kKind == HopperBackward::one_pass || kKind == HopperBackward::ordered;
  const auto problem = attention::Problem::of(args.attention);
  if (const char* reason = kIsPlain ? attention::beyond_plain_hopper(args.attention) : beyond_hopper(problem))
    return reason;
  if (attention::is_fp8(problem.q.dtype)) return "the dtype is FP8";
  if (args.dout.values.dtype != problem.q.dtype) return "the gradients are not in the inputs' dtype";
  if (args.deterministic && (kKind == HopperBackward::one_pass || kKind == HopperBackward::shared_bias))
    return "it adds in no fixed order";
  if (kKind == HopperBackward::one_pass && std::max(problem.d, problem.dvo) > 128)
    return "a head size is above 128";
  if (attention::shares_dbias(args) != (kKind == HopperBackward::shared_bias))
    return kKind == HopperBackward::shared_bias ? "no bias is broadcast" : "the bias is broadcast";
  const auto [dq, dk, dv] = attention::unpack(args.gradients, args.attention);
  const auto is_storable = [&](const AttentionOutput& gradient) {
    return attention::is_storable(gradient.values, problem.q.dtype);
  };
  if (kIsPlain && !(attention::is_loadable(attention::canonical(args.dout, args.attention.format).values) &&
                    is_storable(dq) && is_storable(dk) && is_storable(dv)))
    return "a gradient's heads are not whole, aligned 16-byte words";
  return nullptr;
}

template <HopperBackward kKind>
size_t HopperAttentionBwd<kKind>::workspace_bytes(const AttentionBwdArgs& args, const Launch& launch) {
  return attention::Plan(args, kKind == HopperBackward::one_pass, launch).workspace.bytes();
}

template <HopperBackward kKind>
void HopperAttentionBwd<kKind>::run(const AttentionBwdArgs& args, const Launch& launch) {
  attention::run_plan({args, kKind == HopperBackward::one_pass, launch}, args, launch);
}

template struct HopperAttentionBwd<HopperBackward::one_pass>;
template struct HopperAttentionBwd<HopperBackward::ordered>;
template struct HopperAttentionBwd<HopperBackward::general>;
template struct HopperAttentionBwd<HopperBackward::shared_bias>;

}  // namespace karat::kernels
