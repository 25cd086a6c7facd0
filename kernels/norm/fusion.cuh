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
  bool rounds_input, rounds_before_gain, gates_before, gates_after, gate_is_silu, has_fp8_output;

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
            size_of(args.y.dtype) == 1};
  }

  [[nodiscard]] __device__ OutputCast<1>::State start_cast() const {
    return has_fp8_output ? cast.start() : OutputCast<1>::State{};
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
  if (p.gate.data != nullptr) packs.prefetch(p.gate);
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

/// The steps after the statistics. The load of gamma starts when it is made, and arrives while the team finds
/// those.
template <class Packs>
class Output {
 public:
  __device__ __forceinline__ Output(const Fused& p, const Packs& packs)
      : p_(p), packs_(packs), gamma_(packs, p.gamma, 0) {}

  /// Turns the deviations from the statistics' estimate into y.
  __device__ __forceinline__ void compute(const Statistics& statistics,
                                          Floats (&values)[Packs::kCount]) const {
    const float shift = -statistics.correction * statistics.rsigma;
#pragma unroll
    for (Floats& pack : values) {
#pragma unroll
      for (float& value : pack.values) value = value * statistics.rsigma + shift;
    }
    if (p_.rounds_before_gain) round_to_16_bits(values, Packs::dtype_of(p_.gamma));
    combine_with(Gains{p_, gamma_.arrived()}, values, [](float value, float gain) { return value * gain; });
    if (p_.options.centered) combine_with(Operand(packs_, p_.beta, 0), values, Sum{});
    if (p_.gates_after) apply_gate(p_, Operand(packs_, p_.gate, packs_.row()), values);
    if (p_.mod_scale.data != nullptr) {
      combine_with(Operand(packs_, p_.mod_scale, mod_row()), values,
                   [](float value, float scale) { return value * (1 + scale); });
    }
    if (p_.mod_shift.data != nullptr) combine_with(Operand(packs_, p_.mod_shift, mod_row()), values, Sum{});
  }

  __device__ __forceinline__ void store(Floats (&y)[Packs::kCount], OutputCast<1>::State& cast_state) const {
    if (!p_.has_fp8_output) return store_floats(packs_, p_.y, y);
    packs_.store(p_.y, [&](int k) {
      if (packs_.inside(k) == 0) return Pack<1>{};
      zero_outside(y[k], packs_.inside(k));
      return p_.cast.apply(y[k], cast_state);
    });
  }

 private:
  using Operand = typename Packs::Operand;

  struct Gains {
    const Fused& p;
    const Operand& gamma;

    [[nodiscard]] __device__ const Gains& arrived() const { return *this; }

    __device__ __forceinline__ Floats operator[](int k) const {
      return gains_of(gamma[k], Packs::dtype_of(p.gamma), p.options.gain);
    }
  };

  [[nodiscard]] __device__ auto mod_row() const {
    return static_cast<decltype(packs_.row())>(p_.rows_per_mod.into(packs_.row()).quotient);
  }

  const Fused& p_;
  const Packs& packs_;
  const Operand gamma_;
};

}  // namespace karat::kernels::norm
