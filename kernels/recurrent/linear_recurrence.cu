// linear_recurrence at any shape and strides, and the list of its kernels.
//
// The columns of a state are independent, so a team of lanes takes one through its sequence, token by token.
// The column stays in the workspace, in f32.
#include "common/in_place.h"
#include "common/team.cuh"
#include "recurrent/recurrence.cuh"

namespace karat::kernels {
namespace {

struct Portable {
  Recurrence shared;
  unsigned team;           ///< the lanes of one column
  int64_t warps_per_head;  ///< each takes kWarpSize / team columns
  float* columns;          ///< [b, hv, dv, dk]
};

/// A lane has every team-th channel of `column`, from `first` to `end`.
__device__ float step(const Portable& c, float* column, int64_t first, int64_t end, int64_t token,
                      int64_t head, float v) {
  const Recurrence& p = c.shared;
  const Line k = p.k.line(token, p.key_head(head)), q = p.q.line(token, p.key_head(head));
  const auto at = [&](const Line& line, int64_t channel) {
    return load_float(line.start, channel * line.step, p.k.dtype);
  };
  const auto sum_of = [&](const auto& term) {
    float sum = 0;
#pragma unroll 1
    for (int64_t channel = first; channel < end; channel += c.team) sum += term(channel);
    return warp_reduce(sum, Sum{}, c.team);
  };
  // The keys are normalised before they meet the state, whose range they could otherwise leave.
  const auto factor_of = [&](const Line& line) {
    return p.l2norm ? Recurrence::inverse_norm(sum_of([&](int64_t i) { return at(line, i) * at(line, i); }))
                    : 1;
  };
  const float key_factor = factor_of(k), query_factor = factor_of(q);
  const float head_decay = p.decays_by_channel ? 0 : p.decay_of(p.g.at<float>(0, token, head), head);
  const float recalled = sum_of([&](int64_t i) {
    column[i] *= p.decays_by_channel ? p.decay_of(p.g.at<float>(token, head, i), head) : head_decay;
    return at(k, i) * key_factor * column[i];
  });
  const float written = p.beta_of(p.beta.real(token, head)) * (p.is_delta ? v - recalled : v);
  const float result = sum_of([&](int64_t i) {
    column[i] += at(k, i) * key_factor * written;
    return at(q, i) * query_factor * column[i];
  });
  return result * p.scale + (p.skip.data != nullptr ? p.skip_of(head) * v : 0);
}

__global__ void __launch_bounds__(kItemThreads) recurrence_kernel(const __grid_constant__ Portable c) {
  const Recurrence& p = c.shared;
  const unsigned lane = threadIdx.x % kWarpSize;
  const int64_t dk = p.k.length, dv = p.v.length, warps = p.sequences.count() * p.hv * c.warps_per_head;
  for (int64_t warp = first_item() / kWarpSize; warp < warps; warp += item_stride() / kWarpSize) {
    const auto [unit, part] = divide(warp, c.warps_per_head);
    const auto [b, head] = divide(unit, p.hv);
    const Sequence sequence = p.sequences.at(b);
    if (sequence.slot < 0 || sequence.start == sequence.end) continue;
    // A team past the last column has no channels, but takes part in the shuffles.
    const int64_t j = (part * kWarpSize + lane) / c.team, first = lane % c.team, end = j < dv ? dk : 0;
    float* column = c.columns + (unit * dv + j) * dk;
    for (int64_t i = first; i < end; i += c.team)
      column[i] = sequence.has_state ? p.state.real(sequence.slot, head, j, i) : 0;
    for (int64_t token = sequence.start; token < sequence.end; ++token) {
      const float result = step(c, column, first, end, token, head, j < dv ? p.v.real(token, head, j) : 0);
      if (j < dv && first == 0) store_float(p.o.address(token, head, j), 0, p.o.dtype, result);
    }
    for (int64_t i = first; i < end; i += c.team)
      store_float(p.state_out.address(sequence.slot, head, j, i), 0, p.state.dtype, column[i]);
  }
}

size_t columns_bytes(const LinearRecurrenceArgs& args, const Launch& /*launch*/) {
  return args.sequences.slots.shape[0] * args.v.shape[1] * args.v.shape[2] * args.k.shape[2] * sizeof(float);
}

void run_portable(const LinearRecurrenceArgs& args, const Launch& launch) {
  copy_unless_in_place(args.sequences.state, args.sequences.state_out, launch);
  // A lane takes 16 channels, or fewer if that would leave part of a warp idle.
  const int64_t dk = args.k.shape[2], to_fill = kWarpSize / std::max<int64_t>(args.v.shape[2], 1);
  const unsigned team = team_block(std::min<int64_t>(std::max(dk / 16, std::min(dk, to_fill)), kWarpSize)).x;
  const Portable c = {Recurrence(args), team, ceil_div(args.v.shape[2] * team, kWarpSize),
                      static_cast<float*>(launch.workspace)};
  const int64_t warps = c.shared.sequences.count() * c.shared.hv * c.warps_per_head;
  launch_kernel(recurrence_kernel, grid_of_items(warps * kWarpSize, launch), launch, c);
}

}  // namespace

// The rows of q, k, v and o are aligned; the gates and the tables may lie anywhere.
#define KARAT_ALIGNED_ROWS                                                                 \
  "strides=padded align=16 empty=true alias=true g.align=1 beta.strides=any beta.align=1 " \
  "cu_seqlens.strides=any "                                                                \
  "cu_seqlens.align=1 slots.strides=any slots.align=1 "

Kernels<LinearRecurrenceArgs> LinearRecurrenceArgs::kernels() {
  static constexpr Kernel<LinearRecurrenceArgs> kKernels[] = {
#ifndef KARAT_EMULATOR
      {.name = "mma",
       .run = run_chunks,
       .declines = chunks_declines,
       .where = KARAT_ALIGNED_ROWS
       "dtype=f16,bf16 dk>=16 dk<=256 dk%8=0 dv%8=0 t>=4 state.strides=any state_out.strides=any",
       .allow = "narrow_intermediates"},
#endif
      {.name = "columns",
       .run = run_columns,
       .declines = columns_declines,
       .where = KARAT_ALIGNED_ROWS "dk<=512 dk%4=0 dv%4=0"},
      {.name = "portable", .run = run_portable, .workspace_bytes = columns_bytes}};
  return kKernels;
}

}  // namespace karat::kernels
