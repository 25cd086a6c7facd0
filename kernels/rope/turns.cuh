// The cosine and sine of each pair of a token. Angles are formed and reduced in f64, so the error does not
// grow with the position.
#pragma once

#include <numbers>

#include "common/strided.cuh"
#include "karat/rope.h"

namespace karat::kernels {

class Turns {
 public:
  explicit Turns(const RopeArgs& args)
      : positions_(args.positions),
        table_(args.source == RopeSource::table ? args.cos_sin : args.angles),
        source_(args.source),
        sign_(args.inverse ? -1 : 1),
        has_sections_(args.sections.has_value()),
        interleaves_(args.sections_interleaved),
        pairs_(args.rotary_dim / 2),
        log2_decay_(-std::log2(double{args.theta}) / static_cast<double>(std::max<int64_t>(pairs_, 1))),
        slowed_(1 / double{args.factor}),
        ramp_slope_(args.context / (2 * std::numbers::pi) / (double{args.high} - args.low)),
        ramp_start_(-args.low / (double{args.high} - args.low)) {
    if (args.sections) std::ranges::copy(*args.sections, sections_);
  }

  /// Positions are below 2^31, so those in i64 are their first word.
  [[nodiscard]] __device__ __forceinline__ int position_of(int64_t token, int64_t pair) const {
    return positions_.at<int>(has_sections_ ? position_row(pair) : 0, token);
  }

  [[nodiscard]] __device__ bool has_table() const { return source_ == RopeSource::table; }
  /// Whether a token's pairs all have one position.
  [[nodiscard]] __device__ bool has_one_position() const { return !has_sections_; }

  /// The cosine in x, and the sine in y.
  [[nodiscard]] __device__ __forceinline__ float2 at(int position, int64_t pair) const {
    return has_table() ? from_table(position, pair, table_.dtype) : computed(position, pair);
  }

  /// For two pairs. With a constant dtype, no load waits for another.
  __device__ __forceinline__ void from_table(const int (&positions)[2], const unsigned (&pairs)[2],
                                             float2 (&turns)[2]) const {
    const auto read = [&](DType dtype) {
      turns[0] = from_table(positions[0], pairs[0], dtype);
      turns[1] = from_table(positions[1], pairs[1], dtype);
    };
    table_.dtype == DType::f32   ? read(DType::f32)
    : table_.dtype == DType::f16 ? read(DType::f16)
                                 : read(DType::bf16);
  }

  [[nodiscard]] __device__ __forceinline__ float2 computed(int position, int64_t pair) const {
    const double angle = source_ == RopeSource::angles ? table_.at<float>(position, pair)
                                                       : frequency(pair) * static_cast<double>(position);
    // Next to this constant, doubles are 2 apart, so adding it rounds to whole turns.
    constexpr double kWholeTurns = 0x1.8p53;
    const auto sine = [](double x) {
      return sinpif(static_cast<float>(x - (x + kWholeTurns - kWholeTurns)));
    };
    const double half_turns = angle * std::numbers::inv_pi;
    return {sine(half_turns + 0.5), sign_ * sine(half_turns)};
  }

 private:
  [[nodiscard]] __device__ __forceinline__ float2 from_table(int position, int64_t pair, DType dtype) const {
    const char* cosine = table_.address(static_cast<unsigned>(position), pair);
    return {load_float(cosine, 0, dtype),
            sign_ * load_float(cosine + pairs_ * table_.stride_bytes[1], 0, dtype)};
  }

  [[nodiscard]] __device__ int position_row(int64_t pair) const {
    if (!interleaves_) return pair < sections_[0] ? 0 : pair < sections_[0] + sections_[1] ? 1 : 2;
    const auto row = static_cast<int>(pair % 3);
    return pair < 3 * (row == 1 ? sections_[1] : sections_[2]) ? row : 0;
  }

  [[nodiscard]] __device__ double frequency(int64_t pair) const {
    const double w = exp2(log2_decay_ * static_cast<double>(pair));
    const double share =
        source_ == RopeSource::llama3 ? fmin(fmax(w * ramp_slope_ + ramp_start_, 0.0), 1.0) : 0;
    return w * (share + (1 - share) * slowed_);
  }

  Strided<2> positions_, table_;
  RopeSource source_;
  float sign_;
  bool has_sections_, interleaves_;
  int64_t pairs_;
  double log2_decay_, slowed_, ramp_slope_, ramp_start_;
  int64_t sections_[3] = {};
};

}  // namespace karat::kernels
