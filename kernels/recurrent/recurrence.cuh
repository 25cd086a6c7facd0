// What the kernels of linear_recurrence share: their arguments, and each token's gates.
#pragma once

#include "recurrent/sequences.cuh"

namespace karat::kernels {

/// As [slots, hv, dv, dk], whatever its layout.
inline TensorView by_column(TensorView state, const LinearRecurrenceArgs& args) {
  if (args.state_has_k_last) return state;
  std::swap(state.shape[2], state.shape[3]);
  std::swap(state.strides[2], state.strides[3]);
  return state;
}

struct Recurrence {
  static constexpr float kNormEpsilon = 1e-6F;

  Strided<3> q, k, v, o, g;
  Strided<2> beta;
  Strided<1> skip, a_log, dt_bias;
  Strided<4> state, state_out;  ///< [slots, hv, dv, dk]
  SequenceTable sequences;
  int64_t hv, heads_per_key;
  float scale;
  bool is_delta, l2norm, decays_by_channel;

  explicit Recurrence(const LinearRecurrenceArgs& args)
      : q(args.q),
        k(args.k),
        v(args.v),
        o(args.o),
        g(args.g),
        beta(args.beta),
        skip(args.skip),
        a_log(args.a_log),
        dt_bias(args.dt_bias),
        state(by_column(args.sequences.state, args)),
        state_out(by_column(args.sequences.state_out, args)),
        sequences(args.sequences),
        hv(args.v.shape[1]),
        heads_per_key(hv / args.k.shape[1]),
        scale(args.scale),
        is_delta(args.is_delta),
        l2norm(args.l2norm),
        decays_by_channel(args.g.rank == 3) {}

  [[nodiscard]] __device__ int64_t key_head(int64_t head) const {
    return divide(head, heads_per_key).quotient;
  }
  [[nodiscard]] __device__ float skip_of(int64_t head) const {
    return skip.data != nullptr ? skip.at<float>(head) : 0;
  }
  /// From an element of `beta`.
  [[nodiscard]] __device__ float beta_of(float given) const {
    return a_log.data != nullptr ? reciprocal_flushing(1 + expf(-given)) : given;
  }
  /// From an element of `g`.
  [[nodiscard]] __device__ float decay_of(float given, int64_t head) const {
    if (a_log.data != nullptr) given = log_decay(given + dt_bias.at<float>(head), a_log.at<float>(head));
    return expf(given);
  }
  /// What l2norm multiplies a vector by, from its sum of squares.
  [[nodiscard]] __device__ static float inverse_norm(float squares) {
    return reciprocal_flushing(sqrtf(squares + kNormEpsilon));
  }

 private:
  __device__ static float log_decay(float step, float log_rate) {
    return -expf(log_rate) * (step > 20 ? step : log1pf(expf(step)));
  }
};

const char* columns_declines(const LinearRecurrenceArgs& args);
void run_columns(const LinearRecurrenceArgs& args, const Launch& launch);

const char* chunks_declines(const LinearRecurrenceArgs& args);
void run_chunks(const LinearRecurrenceArgs& args, const Launch& launch);

}  // namespace karat::kernels
