// The steps of a forward norm with a residual, a gate or modulation, before and after its statistics.
//
// `Packs` is a thread's share of a row, with the members of HeldPacks. A thread writes only elements that it
// has read itself, so an output may share its input's buffer.
#pragma once

#include "common/divisor.cuh"
#include "common/held_packs.cuh"
#include "norm/forward.cuh"

namespace karat::kernels::norm {

struct Fused : CastForward<1> {
  Matrix residual, residual_out, gate, mod_scale, mod_shift;
  Divisor rows_per_mod;
  bool rounds_input, rounds_before_gain, gates_before, gates_after, gate_is_silu, modulates, has_fp8_output;

  static Fused of(const NormFwdArgs& args, const Tiling& tiling) {
    const NormFusion& fusion = args.fusion;
    return {{Forward::of(args, tiling), {args.fp8, args.y.dtype}},
            Matrix::of(fusion.residual),
            Matrix::of(fusion.residual_out),
            Matrix::of(fusion.gate),
            Matrix::of(fusion.mod_scale),
            Matrix::of(fusion.mod_shift),
            Divisor(fusion.rows_per_mod),
            fusion.rounds_input && fusion.residual.dtype != DType::f32,
            fusion.rounds_before_gain && args.gamma.dtype != DType::f32,
            fusion.gate.present() && fusion.gate_at == GateAt::before,
            fusion.gate.present() && fusion.gate_at == GateAt::after,
            fusion.gate_kind == GateKind::silu,
            fusion.mod_scale.present() || fusion.mod_shift.present(),
            size_of(args.y.dtype) == 1};
  }

  __device__ void finish_cast(const OutputCast<1>::State& state, float* scratch) const {
    if (has_fp8_output) cast.finish(state, scratch);
  }
};

/// Sets each value to `combine(value, the operand's)`.
template <class Operand, int kCount, class Combine>
__device__ __forceinline__ void combine_with(const Operand& operand, Floats (&values)[kCount],
                                             const Combine& combine) {
  const auto& packs = operand.arrived();
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    const Floats others = packs[k];
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) values[k][i] = combine(values[k][i], others[i]);
  }
}

template <class Operand, int kCount>
__device__ __forceinline__ void apply_gate(const Fused& p, const Operand& gate, Floats (&values)[kCount]) {
  combine_with(gate, values, [&](float value, float z) {
    const float sigmoid = reciprocal_flushing(1 + exp2_flushing(-1.4426950408889634F * z));
    return value * (p.gate_is_silu ? z * sigmoid : sigmoid);
  });
}

template <int kCount>
__device__ __forceinline__ void round_to_16_bits(Floats (&values)[kCount], DType dtype) {
#pragma unroll
  for (Floats& pack : values) pack = widen(narrow<2>(pack, dtype), dtype);
}

/// Starts moving a thread's packs to L2, for a later Operand.
template <class Packs>
__device__ __forceinline__ void prefetch(const Packs& packs, const Matrix& matrix) {
  const int bytes = Packs::dtype_of(matrix) == DType::f32 ? 4 : 2;
#pragma unroll
  for (int k = 0; k < Packs::kCount; ++k) {
    [[maybe_unused]] const char* address = matrix.row(packs.row()).start + int64_t{packs.col(k)} * bytes;
#ifdef __CUDA_ARCH__
    if (packs.inside(k) != 0) asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
  }
}

/// What is normalised, with zeros outside the matrix.
template <class Packs>
__device__ __forceinline__ void load_input(const Fused& p, const Packs& packs, bool stores_residual,
                                           Floats (&t)[Packs::kCount]) {
  using Operand = typename Packs::Operand;
  const Operand x(packs, p.x.matrix, packs.row());
  const auto take_x = [&] {
    const auto& arrived = x.arrived();
#pragma unroll
    for (int k = 0; k < Packs::kCount; ++k) t[k] = arrived[k];
  };
  if constexpr (Packs::kCount > 1) {  // f32 packs are loaded one at a time
    if (p.gate.data != nullptr) prefetch(packs, p.gate);
    if (p.residual.data != nullptr && Packs::dtype_of(p.residual) == DType::f32) prefetch(packs, p.residual);
  }
  if (p.residual.data == nullptr) {
    take_x();
  } else {
    const Operand residual(packs, p.residual, packs.row());
    take_x();
    combine_with(residual, t, Sum{});
    if (p.rounds_input) round_to_16_bits(t, Packs::dtype_of(p.residual));
    if (stores_residual) store_floats(packs, p.residual_out, t);
  }
  if (p.gates_before) apply_gate(p, Operand(packs, p.gate, packs.row()), t);
}

/// The steps after the statistics: turns the deviations from their estimate into y.
template <class Packs>
__device__ __forceinline__ void compute_output(const Fused& p, const Packs& packs,
                                               const Statistics& statistics,
                                               Floats (&values)[Packs::kCount]) {
  using Operand = typename Packs::Operand;
  const float shift = -statistics.correction * statistics.rsigma;
#pragma unroll
  for (Floats& pack : values) {
#pragma unroll
    for (float& value : pack.values) value = value * statistics.rsigma + shift;
  }
  const DType weight_dtype = Packs::dtype_of(p.gamma);
  if (p.rounds_before_gain) round_to_16_bits(values, weight_dtype);
  const Operand gamma(packs, p.gamma, 0);
  const auto& gammas = gamma.arrived();
  const auto apply_gains = [&](NormGain gain) {
#pragma unroll
    for (int k = 0; k < Packs::kCount; ++k) {
      const Floats gains = gains_of(gammas[k], weight_dtype, gain);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) values[k][i] *= gains[i];
    }
  };
  p.options.gain == NormGain::gamma ? apply_gains(NormGain::gamma) : apply_gains(p.options.gain);
  if (p.options.centered) combine_with(Operand(packs, p.beta, 0), values, Sum{});
  if (p.gates_after) apply_gate(p, Operand(packs, p.gate, packs.row()), values);
  if (!p.modulates) return;
  const auto mod_row = static_cast<decltype(packs.row())>(p.rows_per_mod.into(packs.row()).quotient);
  if (p.mod_scale.data != nullptr) {
    combine_with(Operand(packs, p.mod_scale, mod_row), values,
                 [](float value, float scale) { return fmaf(value, scale, value); });
  }
  if (p.mod_shift.data != nullptr) combine_with(Operand(packs, p.mod_shift, mod_row), values, Sum{});
}

template <class Packs>
__device__ __forceinline__ void store_output(const Fused& p, const Packs& packs, Floats (&y)[Packs::kCount],
                                             OutputCast<1>::State& cast_state) {
  if (!p.has_fp8_output) return store_floats(packs, p.y, y);
  cast_state.scale = p.cast.start().scale;  // loaded this late, it takes no register until now
  packs.store(p.y, [&](int k) {
    if (packs.inside(k) == 0) return Pack<1>{};
    zero_outside(y[k], packs.inside(k));
    return p.cast.apply(y[k], cast_state);
  });
}

}  // namespace karat::kernels::norm
