// For the ops whose result may go through block_quantize: its arguments, and the way that takes any of them.
#pragma once

#include <optional>

#include "karat/block_scale.h"

namespace karat::kernels {

/// Nothing unless the call has `quantize=true`.
std::optional<BlockQuantizeArgs> quantize_from(const Call& call);
/// For a result of `q`'s shape.
void check_quantize(const char* op, const BlockQuantizeArgs& quantize);

/// The unrounded result at the start of the workspace.
inline TensorView unrounded_result(const BlockQuantizeArgs& quantize, const Launch& launch) {
  return TensorView::dense(launch.workspace, DType::f32, {quantize.q.shape[0], quantize.q.shape[1]});
}

/// Queues block_quantize of that result.
void quantize_unrounded_result(BlockQuantizeArgs quantize, Launch launch);
/// With room for the kernel of block_quantize that needs the most.
size_t unrounded_result_bytes(BlockQuantizeArgs quantize, const Launch& launch);

template <class Args>
size_t unfused_workspace_bytes(const Args& args, const Launch& launch) {
  return args.quantize ? unrounded_result_bytes(*args.quantize, launch) : 0;
}

/// Runs the op into f32, and then block_quantize.
template <class Args>
void quantize_unfused(Args args, const BlockQuantizeArgs& quantize, const Launch& launch) {
  args.y = unrounded_result(quantize, launch);
  args.quantize.reset();
  run(args, launch);
  quantize_unrounded_result(quantize, launch);
}

}  // namespace karat::kernels
