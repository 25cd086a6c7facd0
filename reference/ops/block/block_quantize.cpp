// block_quantize, per block:   s = rule(max |x|)      q = rn_out(clamp(rn_f32(x * rn_f32(1 / s))))
// block_dequantize:            x = rn_out(rn_f32(q * s))
// Every step is one correctly rounded f32 operation, which makes both ops bit-exact.
#include "reference/ops/common.h"

namespace karat {
namespace {

const std::vector<DType> kCodeDTypes = {DType::e4m3, DType::e5m2, DType::e2m1};

/// How an [m,n] matrix is cut into blocks, which are numbered as the scales are.
class Blocks {
 public:
  explicit Blocks(const Case& c)
      : m_(c["m"]), n_(c["n"]), height_(extent(c["block_m"], m_)), width_(extent(c["block_n"], n_)) {}

  [[nodiscard]] Shape shape() const { return {ceil_div(m_, height_), across()}; }
  [[nodiscard]] int64_t block_of(int64_t element) const {
    return element / n_ / height_ * across() + element % n_ / width_;
  }

  /// The largest magnitude in a block, or infinity if it holds a NaN.
  [[nodiscard]] double amax(const Tensor& x, int64_t block) const {
    const int64_t top = block / across() * height_;
    const int64_t left = block % across() * width_;
    double largest = 0;
    for (int64_t i = top; i < std::min(top + height_, m_); ++i) {
      for (int64_t j = left; j < std::min(left + width_, n_); ++j) {
        const double value = x[i * n_ + j];
        largest = std::isnan(value) ? kInfinity : std::max(largest, std::abs(value));
      }
    }
    return largest;
  }

 private:
  static int64_t extent(int64_t block, int64_t whole) {
    return block > 0 ? block : std::max<int64_t>(whole, 1);
  }
  [[nodiscard]] int64_t across() const { return ceil_div(n_, width_); }

  int64_t m_, n_, height_, width_;
};

/// One per block; NaN where the block is not finite.
Array<double> block_scales(const Case& c, const Tensor& x) {
  const Blocks blocks(c);
  const double qmax = format_of(c.dtype("out_dtype")).largest;
  const double floor = c.real("amax_floor");
  const bool is_mx = c.is("scale_rule", "mx");
  const bool rounds_up = c.is("scale_rule", "pow2_up");
  const auto scale_for = [&](double amax) {
    if (std::isinf(amax)) return kNaN;
    if (is_mx) return power_of_two(std::clamp(exponent_of(amax) - exponent_of(qmax), -127, 127));
    const double scale = rn_f32(std::max(amax, floor) / qmax);
    const double power = power_of_two(exponent_of(scale));
    return rounds_up && power < scale ? 2 * power : scale;
  };
  Array<double> scales(count_elements(blocks.shape()));
  const int64_t count = std::ssize(scales);
  parallel_for(count, x.size() / std::max<int64_t>(count, 1),
               [&](int64_t block) { scales[block] = scale_for(blocks.amax(x, block)); });
  return scales;
}

/// The nearest value of the format, ties to the smaller magnitude, and never -0.
double round_ties_to_zero(const Format& format, double y) {
  const double step = ulp(format, y);
  const double magnitude = std::ceil(std::abs(y) / step - 0.5) * step;
  return magnitude > 0 ? std::copysign(magnitude, y) : 0;
}

/// Element i is `value_at(i)`: exactly, or to within `relative` if that is not 0. A NaN is unspecified.
template <class ValueAt>
void expect(Expectation& expected, double relative, const ValueAt& value_at) {
  expected.overflow = Overflow::saturate;
  expected.add_states();
  if (relative > 0) {
    expected.make_bounded();
  } else {
    expected.make_exact();
  }
  parallel_for(expected.size(), [&](int64_t i) {
    const double value = value_at(i);
    if (std::isnan(value)) expected.state[i] = State::unspecified;
    if (relative == 0) return expected.bits.set(i, value, Overflow::saturate);
    expected.value[i] = value;
    expected.bound[i] = std::abs(value) * relative;
  });
}

void quantize_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const Tensor& x = inputs.at("x");
  const Blocks blocks(c);
  const Array<double> scales = block_scales(c, x);
  const Format& format = format_of(c.dtype("out_dtype"));
  // The amax rule divides twice, by numbers that are not powers of two, so approximate division shows there.
  const bool is_approximate = model.allows(Allowance::fast_math) && c.is("scale_rule", "amax");
  const double division = is_approximate ? model.function() + model.unit() : 0;
  const bool ties_to_zero = c.is("tie", "zero") && !is_approximate;

  expect(expected.at("scale"), division, [&](int64_t block) { return scales[block]; });
  expect(expected.at("q"), 3 * division, [&](int64_t i) {
    const double y = rn_f32(x[i] * rn_f32(1 / scales[blocks.block_of(i)]));
    return ties_to_zero && !std::isnan(y) ? round_ties_to_zero(format, y) : y;
  });
  excuse_flushed(expected.at("scale"), model, [&](int64_t block) { return is_f32_subnormal(scales[block]); });
  excuse_flushed(expected.at("q"), model, [&](int64_t i) {
    return is_f32_subnormal(x[i]) || is_f32_subnormal(scales[blocks.block_of(i)]);
  });
}

TensorSpecs quantize_tensors(const Case& c) {
  const Shape shape = {c["m"], c["n"]};
  return {input("x", c.dtype("dtype"), shape), output("q", c.dtype("out_dtype"), shape),
          output("scale", c.dtype("scale_dtype"), Blocks(c).shape())};
}

/// Neighbouring blocks differ widely. The tiny and huge classes push products past the ends of the output.
void make_scales(Tensor& scale, const Making& making) {
  const std::string& name = making.values.name;
  if (name == "special" || name == "codes") return fill_from_class(scale, making);
  const Format& in = format_of(making.c.dtype("dtype"));
  const Format& out = format_of(making.c.dtype("out_dtype"));
  int centre = 0;
  if (name == "tiny") centre = out.min_exponent - in.min_exponent;
  if (name == "huge") centre = exponent_of(out.largest) - exponent_of(in.largest) - 4;
  parallel_for(scale.size(), [&](int64_t i) {
    const double power = power_of_two(centre + static_cast<int>(making.random.below(2 * i, 13)) - 6);
    scale.set(i, power * (1 + making.random.uniform(2 * i + 1)), Overflow::saturate);
  });
}

TensorSpecs dequantize_tensors(const Case& c) {
  const Shape shape = {c["m"], c["n"]};
  TensorSpec scale = input("scale", c.dtype("scale_dtype"), Blocks(c).shape());
  scale.make = make_scales;
  return {input("q", c.dtype("dtype"), shape), scale, output("x", c.dtype("out_dtype"), shape)};
}

void dequantize_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const Tensor& q = inputs.at("q");
  const Tensor& scale = inputs.at("scale");
  const Blocks blocks(c);
  Tensor& x = expected.at("x").make_exact();
  parallel_for(x.size(), [&](int64_t i) { x.set(i, rn_f32(q[i] * scale[blocks.block_of(i)])); });
  excuse_flushed(expected.at("x"), model, [&](int64_t i) {
    const double s = scale[blocks.block_of(i)];
    return is_f32_subnormal(s) || is_f32_subnormal(q[i] * s);
  });
}

Param block_m_param() {
  return param::integer("block_m", 1).trying({1, 1, 1, 1, 128, 128, 0, 3, 8, 32, 200});
}
Param block_n_param() {
  return param::integer("block_n", 128).trying({128, 128, 128, 32, 32, 1, 1, 0, 3, 8, 16, 20, 256, 512});
}

std::vector<Param> quantize_params() {
  return {param::dim("m"),
          param::dim("n"),
          param::dtype("dtype", {DType::bf16, DType::f32, DType::f16}),
          param::dtype("out_dtype", kCodeDTypes),
          block_m_param(),
          block_n_param(),
          param::choice("scale_rule", {"amax", "pow2_up", "mx"}),
          param::dtype("scale_dtype", {DType::f32, DType::e8m0}).only_with("scale_rule", {"pow2_up", "mx"}),
          param::real("amax_floor", 1e-4).at_least(0x1p-100).trying({1e-4, 1e-4, 0x1p-100, 1e-12, 1.5}),
          param::choice("tie", {"even", "zero"})};
}

/// Every 16-bit input, under every rule and into every format. A high floor fixes the scale, so that the
/// inputs sweep the output's subnormals too.
Names quantize_verify_cases() {
  Names lines = {"m=3 n=300 x.strides=1073741832,1 q.strides=1073741840,1 values=normal:1",
                 "m=300 n=1031 block_m=128 x.offset=1 values=outliers:2",
                 "m=300 n=1024 block_m=128 block_n=1 values=structured:3"};
  for (const char* dtype : {"f16", "bf16"}) {
    for (const char* out_dtype : {"e4m3", "e5m2", "e2m1"}) {
      for (const char* form :
           {"", "scale_rule=pow2_up amax_floor=400", "scale_rule=pow2_up amax_floor=5 tie=zero",
            "block_n=32 scale_rule=mx scale_dtype=e8m0"}) {
        lines.push_back(
            fmt::format("m=256 n=256 dtype={} out_dtype={} {} values=codes:0", dtype, out_dtype, form));
      }
    }
  }
  return lines;
}

/// Every code under every e8m0 scale, into every dtype.
Names dequantize_verify_cases() {
  Names lines = {"m=3 n=300 q.strides=1073741832,1 x.strides=1073741840,1 values=normal:1"};
  for (const DType dtype : kCodeDTypes) {
    for (const DType out_dtype : kFloatDTypes) {
      lines.push_back(
          fmt::format("m=256 n=256 dtype={} out_dtype={} block_n=0 scale_dtype=e8m0 values=codes:0",
                      name_of(dtype), name_of(out_dtype)));
    }
  }
  return lines;
}

/// The default blocks at three shapes and an odd width, then the other common blocks.
Names bench_cases(std::string_view common, std::string_view mx) {
  Names lines;
  for (const char* line : {"m=16384 n=4096", "m=2048 n=32768", "m=262144 n=256", "m=16384 n=4095",
                           "m=16384 n=4096 block_m=128", "m=16384 n=4096 block_m=128 block_n=1"}) {
    lines.push_back(fmt::format("{} {}", line, common));
  }
  lines.push_back(fmt::format("m=16384 n=4096 block_n=32 scale_dtype=e8m0 {} {}", common, mx));
  return lines;
}

}  // namespace

Op declare_block_quantize() {
  return {
      .name = "block_quantize",
      .summary = "Narrow to FP8 or FP4 with one scale per block",
      .params = quantize_params(),
      .tensors = quantize_tensors,
      .reference = quantize_reference,
      .value_classes = all_value_classes(),
      .golden_cases =
          {"m=0 n=8 block_m=0", "m=5 n=300 values=normal:1",
           "m=130 n=17 block_m=128 scale_rule=pow2_up x.strides=24,1 q.offset=3 values=outliers:2",
           "m=131 n=10 dtype=f16 out_dtype=e5m2 block_m=128 block_n=1 values=huge:3",
           "m=9 n=160 dtype=f32 block_n=32 scale_rule=mx scale_dtype=e8m0 values=tiny:4",
           "m=12 n=97 out_dtype=e2m1 block_n=32 scale_rule=mx scale_dtype=e8m0 values=normal:5",
           "m=8 n=128 out_dtype=e2m1 block_n=32 scale_rule=pow2_up tie=zero q.offset=2 values=normal:6",
           "m=31 n=41 dtype=f32 out_dtype=e2m1 block_m=2 block_n=3 x.strides=1,31 values=special:7",
           "m=6 n=70 block_m=0 block_n=0 scale_rule=pow2_up scale_dtype=e8m0 tie=zero values=normal:8",
           "m=24 n=50 dtype=f16 block_n=8 amax_floor=1.5 values=structured:9",
           "m=4 n=2 dtype=f32 block_n=0 scale_rule=pow2_up x.data=448,17,448.00003,-19,500,-0,0,0"},
      .verify_cases = quantize_verify_cases(),
      .bench_cases = bench_cases("dtype=bf16", "scale_rule=mx"),
      .model_cases = {{"DeepSeek-V3 activation, 4096 tokens", "m=4096 n=7168 values=outliers:0"},
                      {"DeepSeek-V3 expert weight", "m=2048 n=7168 block_m=128"},
                      {"DeepSeek-V3 activation for the weight gradient",
                       "m=4096 n=2048 block_m=128 block_n=1"},
                      {"Llama 3 8B attention weight in MXFP4",
                       "m=6144 n=4096 out_dtype=e2m1 block_n=32 scale_rule=mx scale_dtype=e8m0"},
                      {"GPT-2 activation, one scale per token", "m=1024 n=768 dtype=f32 block_n=0"}},
  };
}

Op declare_block_dequantize() {
  return {
      .name = "block_dequantize",
      .summary = "Widen FP8 or FP4 and apply one scale per block",
      .params = {param::dim("m"), param::dim("n"), param::dtype("dtype", kCodeDTypes),
                 param::dtype("out_dtype", kFloatDTypes), block_m_param(), block_n_param(),
                 param::dtype("scale_dtype", {DType::f32, DType::e8m0})},
      .tensors = dequantize_tensors,
      .reference = dequantize_reference,
      .value_classes = all_value_classes(),
      .golden_cases = {"m=4 n=0", "m=5 n=300 values=normal:1",
                       "m=130 n=17 out_dtype=bf16 block_m=128 q.offset=1 x.strides=24,1 values=outliers:2",
                       "m=131 n=10 dtype=e5m2 out_dtype=f16 block_m=128 block_n=1 values=huge:3",
                       "m=256 n=16 dtype=e2m1 block_n=32 scale_dtype=e8m0 values=codes:0",
                       "m=7 n=97 dtype=e2m1 out_dtype=bf16 block_n=32 x.offset=3 values=tiny:5",
                       "m=16 n=16 block_m=0 block_n=0 scale.data=0.3 values=codes:0",
                       "m=11 n=23 dtype=e5m2 block_m=2 block_n=3 scale.strides=1,6 values=special:7"},
      .verify_cases = dequantize_verify_cases(),
      .bench_cases = bench_cases("out_dtype=bf16", ""),
      .model_cases = {{"DeepSeek-V3 expert weight", "m=2048 n=7168 out_dtype=bf16 block_m=128"},
                      {"DeepSeek-V3 activation, 4096 tokens", "m=4096 n=7168 out_dtype=bf16"},
                      {"Llama 3 8B attention weight in MXFP4",
                       "m=6144 n=4096 dtype=e2m1 out_dtype=bf16 block_n=32 scale_dtype=e8m0"}},
  };
}

}  // namespace karat
