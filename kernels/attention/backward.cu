// A backward on tensor cores, with the small kernels before and after its passes.
#include "attention/backward.cuh"

#include "attention/dbias_blocks.cuh"

namespace karat::kernels::attention {
namespace {

bool shares_dbias(const AttentionBwdArgs& args) {
  const Dims dims = Dims::of(args.attention);
  return args.attention.bias_type != AttentionBias::none &&
         (args.dbias.shape[0] < dims.b || args.dbias.shape[1] < dims.h);
}

/// Whether the passes can store into `dbias` itself.
bool is_direct(const TensorView& dbias) {
  const auto& shape = dbias.shape;
  return has_aligned_rows(dbias) &&
         dbias.strides ==
             TensorView::dense(nullptr, dbias.dtype, {shape[0], shape[1], shape[2], shape[3]}).strides;
}

/// A call's tensors and workspace.
struct Plan {
  Problem problem;
  Recipe passes;
  Division division;
  Workspace workspace;
  Unpacked<AttentionInput> inputs;
  Unpacked<AttentionOutput> gradients;
  StagedInput q{inputs.q, workspace}, k{inputs.k, workspace}, v{inputs.v, workspace}, dout, bias;
  StagedOutput dq{gradients.q, problem.q.dtype, workspace};
  StagedOutput dk{gradients.k, problem.q.dtype, workspace, division.parts};
  StagedOutput dv{gradients.v, problem.q.dtype, workspace, division.parts};
  unsigned* counter = workspace.take<unsigned>(1);
  PerQuery per_query;
  TensorView dbias;
  bool has_dbias_blocks = false;

  Plan(const Family& family, Backward kind, const AttentionBwdArgs& args, const Launch& launch)
      : problem(Problem::of(args.attention)),
        passes(family.backward(problem, is_one_pass(kind))),
        division(divide_backward(problem, passes.key_tile, passes.channels, usable_sms(launch))),
        workspace(launch.workspace),
        inputs(unpack(args.attention.inputs, args.attention)),
        gradients(unpack(args.gradients, args.attention)),
        dout(canonical(args.dout, args.attention.format), workspace),
        bias(tiled_bias(family, args.attention), workspace),
        per_query{.tiling = Tiling::of(problem.queries, problem.b, passes.query_tile),
                  .adds_singly = passes.adds_singly} {
    const int64_t entries = per_query.first_of_tile(problem.h, 0);
    per_query.minus_lse = workspace.take<float>(entries);
    per_query.minus_d = workspace.take<float>(entries);
    per_query.deltas = take_deltas(args, workspace);
    if (passes.dq_channels > 0) per_query.dq_sums = workspace.take<float>(entries * passes.dq_channels);
    if (!problem.bias.present()) return;
    dbias = args.dbias;
    has_dbias_blocks = shares_dbias(args) && is_one_pass(kind);
    if (has_dbias_blocks) {
      dbias = DbiasBlocks::take(dbias, workspace);
    } else if (shares_dbias(args) || !is_direct(dbias)) {
      dbias = workspace.take_like(dbias, shares_dbias(args) ? DType::f32 : dbias.dtype);
    }
  }
};

}  // namespace

const char* backward_declines(const Family& family, Backward kind, const AttentionBwdArgs& args) {
  const bool is_plain = kind == Backward::one_pass || kind == Backward::ordered;
  const auto problem = Problem::of(args.attention);
  if (const char* reason = is_plain ? beyond_plain(family, args.attention) : beyond(family, problem))
    return reason;
  if (is_fp8(problem.q.dtype)) return "the dtype is FP8";
  if (args.dout.values.dtype != problem.q.dtype) return "the gradients are not in the inputs' dtype";
  if (family.needs_hopper && problem.modifiers.caps() && problem.bias.present())
    return "there is both a soft cap and a bias";
  if (args.deterministic && uses_atomics(kind)) return "it adds in no fixed order";
  if (is_one_pass(kind) && std::max(problem.d, problem.dvo) > 128) return "a head size is above 128";
  if (!is_one_pass(kind) && shares_dbias(args) != (kind == Backward::shared_bias))
    return kind == Backward::shared_bias ? "no bias is broadcast" : "the bias is broadcast";
  const auto [dq, dk, dv] = unpack(args.gradients, args.attention);
  const auto can_store = [&](const AttentionOutput& gradient) {
    return is_storable(gradient.values, problem.q.dtype);
  };
  if (is_plain && !(is_loadable(canonical(args.dout, args.attention.format).values) && can_store(dq) &&
                    can_store(dk) && can_store(dv)))
    return "a gradient's heads are not whole, aligned 16-byte words";
  return nullptr;
}

size_t backward_workspace(const Family& family, Backward kind, const AttentionBwdArgs& args,
                          const Launch& launch) {
  return Plan(family, kind, args, launch).workspace.bytes();
}

void run_backward(const Family& family, Backward kind, const AttentionBwdArgs& args, const Launch& launch) {
  const Plan plan(family, kind, args, launch);
  const Problem& problem = plan.problem;
  const AttentionFormat format = args.attention.format;
  for (const StagedInput* input : {&plan.q, &plan.k, &plan.v, &plan.dout, &plan.bias}) input->fill(launch);
  plan.dq.begin(problem, problem.queries, launch);
  plan.dk.begin(problem, problem.keys, launch);
  plan.dv.begin(problem, problem.keys, launch);
  if (plan.dbias.present() && (shares_dbias(args) || !problem.sees_all())) {
    const size_t bytes = plan.dbias.shape[0] * plan.dbias.strides[0] * size_of(plan.dbias.dtype);
    check_cuda(cudaMemsetAsync(plan.dbias.data, 0, bytes, static_cast<cudaStream_t>(launch.stream)),
               "clearing dbias");
  }
  prepare_queries(problem, plan.per_query, canonical(args.o, format), plan.dout.used,
                  canonical_lse(args.lse, format), early_scale(problem), launch);

  find_dsinks(problem, canonical_lse(args.lse, format), plan.per_query.deltas, args.dsinks, launch);

  const BackwardTensors tensors = {.q = plan.q.used,
                                   .k = plan.k.used,
                                   .v = plan.v.used,
                                   .dout = plan.dout.used,
                                   .dq = plan.dq.used,
                                   .dk = plan.dk.used,
                                   .dv = plan.dv.used,
                                   .division = plan.division,
                                   .bias = plan.bias.used,
                                   .dbias = Strided::of(plan.dbias),
                                   .shares_dbias = shares_dbias(args),
                                   .per_query = plan.per_query,
                                   .counter = plan.counter};
  plan.passes.launch_passes(problem, tensors, launch);

  if (plan.passes.dq_channels > 0) deliver_dq(problem, plan.per_query, plan.dq.used, launch);
  for (const StagedOutput* output : {&plan.dq, &plan.dk, &plan.dv}) output->deliver(launch);
  if (plan.has_dbias_blocks) {
    DbiasBlocks::deliver(plan.dbias, args.dbias, launch);
  } else if (plan.dbias.present() && plan.dbias.data != args.dbias.data) {
    convert(plan.dbias, {.values = args.dbias}, launch);
  }
}

}  // namespace karat::kernels::attention
