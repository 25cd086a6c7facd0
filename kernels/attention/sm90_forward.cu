// The instances of the Hopper forward that ship, for f16 and for bf16.
#include "attention/sm90_forward.cuh"

#include "attention/staging.cuh"

namespace karat::kernels::attention {
namespace {

// Tuned on an H100 at lengths 4096 and 16384. Three warpgroups hide the exponentials at 64 channels (up to
// 25% faster than two). 176 columns gain 4% on the long sequences, and lose 2% to the causal diagonal on the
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
constexpr Shape kPlain96 = {.channels = 96,
                            .columns = 96,
                            .first_stages = 3,
                            .second_stages = 3,
                            .consumers = 3,
                            .waits_after_softmax = false};
constexpr Shape kPlain192 = {
    .channels = 192, .columns = 128, .first_stages = 2, .second_stages = 2, .value_channels = 128};
constexpr Shape kGeneral64 = {.channels = 64,
                              .columns = 128,
                              .first_stages = 3,
                              .second_stages = 3,
                              .resident_stages = 2,
                              .general = true};
constexpr Shape kFp8 = {
    .channels = 128, .columns = 128, .first_stages = 4, .second_stages = 4, .resident_stages = 2};

constexpr Shape kFp8Keys64 = {.channels = 64,
                              .columns = 128,
                              .first_stages = 4,
                              .second_stages = 4,
                              .resident_stages = 2,
                              .consumers = 3,
                              .widens_values = true,
                              .waits_after_softmax = false};
constexpr Shape kFp8Keys256 = {.channels = 256,
                               .columns = 96,
                               .first_stages = 2,
                               .second_stages = 2,
                               .resident_stages = 2,
                               .widens_values = true};

constexpr Shape general(int channels, int columns, int stages) {
  return {.channels = channels,
          .columns = columns,
          .first_stages = stages,
          .second_stages = stages,
          .general = true};
}

constexpr Shape modifying(const Shape& plain) {
  return {.channels = plain.channels,
          .columns = plain.columns,
          .first_stages = plain.first_stages,
          .second_stages = plain.second_stages,
          .resident_stages = plain.resident_stages,
          .consumers = plain.consumers,
          .modifies = true,
          .rows_in_registers = plain.rows_in_registers,
          .waits_after_softmax = plain.waits_after_softmax};
}

template <DType kDType, Shape kShape>
constexpr ForwardInstance kInstance = {.rows = kShape.rows(),
                                       .channels = (kShape.channels + kShape.value_channels) / 2,
                                       .general = kShape.general,
                                       .launch = launch_forward<kDType, kShape>,
                                       .has_value_tiles = kValueType<kDType, kShape> == DType::e4m3};

template <DType kDType>
ForwardInstance instance_for(const Problem& problem, int sms) {
  const int channels = std::max(problem.d, problem.dvo);
  if (has_pair_inputs(problem)) {
    if (channels <= 64) return kInstance<kDType, kGeneral64>;
    return channels <= 128 ? kInstance<kDType, general(128, 128, 2)> : kInstance<kDType, general(256, 48, 2)>;
  }
  if (has_extras(problem)) {
    if (channels <= 64) return kInstance<kDType, modifying(kPlain64)>;
    return channels <= 128 ? kInstance<kDType, modifying(kPlain128)>
                           : kInstance<kDType, modifying(kPlain256)>;
  }
  if (channels <= 64)
    return prefers_short_tiles(problem, sms) ? kInstance<kDType, kShort64> : kInstance<kDType, kPlain64>;
  if (channels <= 96 && !prefers_short_tiles(problem, sms)) return kInstance<kDType, kPlain96>;
  if (channels > 128)
    return problem.d <= 192 && problem.dvo <= 128 ? kInstance<kDType, kPlain192>
                                                  : kInstance<kDType, kPlain256>;
  const bool is_long = !problem.keys.ragged() &&
                       std::min<int64_t>(problem.keys.longest, problem.reach_left) >= 8192 &&
                       problem.queries.longest > kLong128.rows();
  return is_long ? kInstance<kDType, kLong128> : kInstance<kDType, kPlain128>;
}

}  // namespace

ForwardInstance hopper_forward(const Problem& problem, int sms) {
  return operand_dtype(problem.q.dtype) == DType::f16 ? instance_for<DType::f16>(problem, sms)
                                                      : instance_for<DType::bf16>(problem, sms);
}

ForwardInstance hopper_fp8_forward(const Problem& problem) {
  const int channels = std::max(problem.d, problem.dvo);
  if (channels <= 64) return kInstance<DType::e4m3, kFp8Keys64>;
  return channels <= 128 ? kInstance<DType::e4m3, kFp8> : kInstance<DType::e4m3, kFp8Keys256>;
}

}  // namespace karat::kernels::attention
