// linear_recurrence, for each token in order:
//
//   S = exp(g) * S     w = beta * (v - k^T S), or beta * v     S = S + k w^T     o = scale * q^T S + skip * v
//
// memory.h has its errors.
#include "reference/model/gates.h"
#include "reference/model/gather.h"
#include "reference/model/log_sum_exp.h"
#include "reference/ops/recurrent/memory.h"
#include "reference/ops/recurrent/recurrent.h"

namespace karat {
namespace {

using recurrence::Estimate;

constexpr double kNormEpsilon = 1e-6;
constexpr int64_t kFewestChannels = 16;

/// `compute(first, end)` for all of `count` rows.
template <class Compute>
Estimates in_blocks(const Precision& precision, int64_t count, int64_t length, const Compute& compute) {
  Estimates all = precision.exact(Doubles::Zero(count, length));
  if (length > 0)
    for_each_block(count, length,
                   [&](int64_t first, int64_t end) { place_rows(all, first, finite(compute(first, end))); });
  return all;
}

/// What a kernel makes of each token's inputs before the recurrence, with a row for each token and head.
struct Tokens {
  Estimates q, k, decay, beta;

  Tokens(const Case& c, const Tensors& inputs, const Precision& precision, const Precision& f32) {
    const int64_t dk = c["dk"], hv = c["hv"], decays = c.is("decay", "channel") ? dk : 1;
    const bool is_raw = c.is("gates", "raw");
    const auto vectors = [&](const char* name) {
      return in_blocks(precision, c["t"] * c["hk"], dk, [&](int64_t first, int64_t end) {
        const Estimates x = precision.input(inputs, name, Lines::rows(first, end, dk));
        return c.flag("l2norm") ? x * rsqrt(sum(square(finite(x))) + kNormEpsilon, rn_f32(kNormEpsilon)) : x;
      });
    };
    q = vectors("q");
    k = vectors("k");
    beta = in_blocks(precision, c["t"] * hv, 1, [&](int64_t first, int64_t end) {
      const Estimates given = precision.input(inputs, "beta", Lines::rows(first, end, 1));
      return is_raw ? sigmoid(given) : given;
    });
    const Estimates zero = f32.exact(Doubles::Zero(1, 1));
    decay = in_blocks(f32, c["t"] * hv, decays, [&](int64_t first, int64_t end) {
      const Estimates g = f32.input(inputs, "g", Lines::rows(first, end, decays));
      if (!is_raw) return exact_where(g.value == 0, exp_of_scores(g, zero));
      Indices heads = index_range(first, end);
      for (int64_t& head : heads) head %= hv;
      const auto of_head = [&](const char* name) { return finite(f32.input(inputs, name, {heads, 1})); };
      return exp_of_scores(
          exp_of_scores(of_head("a_log"), zero) * softplus(finite(g) + of_head("dt_bias")) * -1, zero);
    });
  }
};

bool mostly_have_few_values(const Doubles& lines, double unit) {
  RegularityMeter meter(lines.rows(), unit);
  meter.add(lines, lines.abs());
  return 2 * std::ranges::count(meter.result(), true, &Regularity::has_few_values) >= lines.rows();
}

/// Without statistics the worst case is the limit.
void expect(Expectation& output, int64_t at, const Estimate& x, bool has_statistics = false) {
  const bool is_specified = std::isfinite(x.value + x.bound);
  const bool has_noise = is_specified && has_statistics && std::isfinite(x.drift + x.variance);
  output.value[at] = is_specified ? x.value : kNaN;
  output.drift[at] = has_noise ? x.drift : is_specified ? x.bound : 0;
  output.sigma[at] = has_noise ? std::sqrt(x.variance) : 0;
  output.bound[at] = is_specified ? std::min(x.bound, output.drift[at] + kDeviations * output.sigma[at]) : 0;
  output.state[at] = is_specified ? State::checked : State::unspecified;
}

}  // namespace

void linear_recurrence_reference(const Case& c, const Tensors& inputs, const Model& model,
                                 Expected& expected) {
  const Precision f32(model), precision(model, c.dtype("dtype"));
  Expectation &o = bounded_sum(expected, "o"), &state_out = bounded_sum(expected, "state_out");
  const Tensor &state = inputs.at("state"), &v = inputs.at("v");
  const Tensor* skip = inputs.contains("skip") ? &inputs.at("skip") : nullptr;
  parallel_for(o.size(), [&](int64_t i) { expect(o, i, {kNaN}); });
  parallel_for(state.size(), [&](int64_t i) {
    state_out.value[i] = state[i];
    state_out.bound[i] = state_out.drift[i] = state_out.sigma[i] = 0;
  });
  if (state.size() == 0) return;

  const Tokens tokens(c, inputs, precision, f32);
  const int64_t hv = c["hv"], hk = c["hk"], dk = c["dk"], dv = c["dv"], sequences = c["b"];
  const bool is_delta = c.is("rule", "delta"), has_k_last = c.is("state_layout", "k_last");
  const double scale = c.real("scale");
  // Few channels repeat their directions, and a narrow state stops decaying where the decay is near 1.
  const bool may_average_out =
      dk >= kFewestChannels && (precision.dtype == DType::f32 || state.dtype() == DType::f32);
  parallel_for(sequences * hv, ceil_div(c["t"], sequences) * dk * dv, [&](int64_t item) {
    const Sequence sequence(inputs, item / hv);
    if (sequence.slot < 0) return;
    const int64_t head = item % hv;
    const Lines lines = Lines::range(0, dk, has_k_last ? 1 : dv, dv, has_k_last ? dk : 1)
                            .shifted((sequence.slot * hv + head) * dk * dv);
    if (sequence.length == 0) {  // without a state, kernels either skip it or clear its slot
      if (!sequence.has_state)
        lines.for_each([&](int64_t, int64_t at) { state_out.state[at] = State::unspecified; });
      return;
    }
    const int64_t key_head = head / (hv / hk), first_row = sequence.start * hv + head;
    const Doubles values = load(v, Lines::range(0, sequence.length, hv * dv, dv).shifted(first_row * dv));
    const Lines keys =
        Lines::range(0, sequence.length, hk * dk, dk).shifted((sequence.start * hk + key_head) * dk);
    const bool has_statistics = may_average_out &&
                                !mostly_have_few_values(values.transpose(), precision.unit) &&
                                !mostly_have_few_values(load(inputs.at("k"), keys), precision.unit);
    recurrence::Memory memory({precision, is_delta, scale, skip != nullptr ? (*skip)[head] : 0},
                              sequence.has_state ? load(state, lines) : Doubles::Zero(dk, dv));
    recurrence::Token token;
    for (int64_t i = 0; i < sequence.length; ++i) {
      const int64_t row = first_row + i * hv, key_row = (sequence.start + i) * hk + key_head;
      token.decay.load(tokens.decay, row, dk);
      token.k.load(tokens.k, key_row, dk);
      token.q.load(tokens.q, key_row, dk);
      token.beta = tokens.beta.value(row);
      token.beta_bound = tokens.beta.bound(row);
      token.v = values.row(i).transpose();
      const std::vector<Estimate>& output = memory.step(token);
      for (int64_t j = 0; j < dv; ++j) expect(o, row * dv + j, output[j], has_statistics);
    }
    lines.for_each([&](int64_t i, int64_t at) {
      expect(state_out, at, memory.element(i / dv, i % dv), has_statistics);
    });
    // A kernel that takes a chunk of tokens at once multiplies the later ones by 0.
    for (int64_t i = 0; i < sequence.length; ++i) {
      for (int64_t j = 0, at = (first_row + i * hv) * dv; j < dv; ++j, ++at) {
        if (!memory.is_specified(j) && o.state[at] == State::checked) o.state[at] = State::checked_if_finite;
      }
    }
  });
}

}  // namespace karat
