#include "golden/supplied_tensor.h"

#include "reference/check/compare.h"

namespace karat {
namespace {

using Kind = StoredType::Kind;

bool is_whole(Kind kind) { return kind == Kind::signed_integer || kind == Kind::unsigned_integer; }

DType dtype_of_width(int bytes) {
  for (const Format& format : kFormats) {
    if (element_bytes(format.dtype) == bytes) return format.dtype;
  }
  fail("no dtype has {} bytes", bytes);
}

}  // namespace

const Tensor& SuppliedTensor::elements() const {
  if (!elements_) {
    elements_.emplace(type().dtype ? *type().dtype : dtype_of_width(type().bytes), stored_.shape);
    stored_.read(bytes_of(*elements_));
  }
  return *elements_;
}

double SuppliedTensor::value(int64_t scalar) const {
  if (type().dtype) return elements()[scalar];
  const uint64_t code = elements().code(scalar);
  if (type().kind == Kind::boolean) return code != 0 ? 1 : 0;
  // i16 is the only signed type that is no dtype.
  return type().kind == Kind::signed_integer ? static_cast<int16_t>(code) : static_cast<double>(code);
}

Packing SuppliedTensor::packing() const {
  if (!is_whole(type().kind) || type().bytes != 1) return Packing::one;
  const bool has_high_half = std::any_of(elements().data(), elements().data() + elements().size(),
                                         [](uint8_t byte) { return byte > 15; });
  return has_high_half ? Packing::two : Packing::either;
}

bool SuppliedTensor::is_packed(const TensorSpec& spec) const {
  if (spec.dtype != DType::e2m1 || stored_.shape.empty() || spec.shape.empty()) return false;
  return count_elements(stored_.shape) != count_elements(spec.shape) || packing() == Packing::two;
}

GivenTensor SuppliedTensor::described_as(std::string name) const {
  return {.name = std::move(name),
          .shape = stored_.shape,
          .type = type().name,
          .element_bytes = type().bytes,
          .origin = origin_,
          .reading_as = [this](DType dtype) { return reading_as(dtype); },
          .packing = [this] { return packing(); }};
}

int64_t SuppliedTensor::first_inexact(DType dtype) const {
  if (!first_inexact_.contains(dtype)) {
    const int64_t count = elements().size();
    int64_t i = 0;
    for (; i < count; ++i) {
      const double stored = value(i);
      const double rounded = round_to(scalar_dtype(dtype), stored);
      if (rounded != stored && !(std::isnan(rounded) && std::isnan(stored))) break;
      if (is_whole(type().kind) && std::abs(stored) >= 0x1p53) break;  // `stored` is already rounded
    }
    first_inexact_[dtype] = i < count ? i : -1;
  }
  return first_inexact_.at(dtype);
}

Reading SuppliedTensor::reading_as(DType dtype) const {
  const StoredType& stored = type();
  if (stored.dtype == dtype) return Reading::same;
  if (stored.kind == Kind::other || (stored.kind == Kind::complex && !is_complex(dtype)))
    return Reading::impossible;
  const bool same_width = stored.bytes == element_bytes(dtype);
  if (stored.kind == Kind::raw) {
    if (!same_width) return Reading::impossible;
    // NumPy saves ml_dtypes' types as void, except e5m2.
    const bool is_usual =
        stored.bytes <= 2 && !is_integer(dtype) && dtype != DType::f16 && dtype != DType::e5m2;
    return is_usual ? Reading::bits : Reading::unlikely_bits;
  }
  if (stored.dtype == DType::f32 && dtype == DType::tf32) return Reading::bits;
  if (same_width && is_whole(stored.kind)) {
    if (is_integer(dtype) ? stored.bytes >= 4 : stored.bytes <= 2) return Reading::bits;
  }
  return first_inexact(dtype) < 0 ? Reading::values : Reading::inexact;
}

void SuppliedTensor::check_rounding(const Case& c, const TensorSpec& spec) const {
  // A Python float reaches a kernel rounded, and an f64 result stands for its rounding.
  const bool is_double = type().dtype == DType::f64 || type().dtype == DType::c128;
  const bool is_wide_float = !is_integer(spec.dtype) && format_of(spec.dtype).bits >= 16;
  if (is_double && is_wide_float && (spec.is_output() || spec.shape == Shape{1})) return;
  const int64_t i = first_inexact(spec.dtype);
  c.reject(
      fmt::format("{0} must hold {1} values, got {2} = {3} in {4} ({5}); save it as the kernel {6}, or name "
                  "its dtype in the case",
                  spec.name, name_of(spec.dtype), element_name(spec.name, elements(), i), value(i), origin_,
                  type().name, spec.is_output() ? "wrote it" : "read it"));
}

Tensor SuppliedTensor::from_bits(const Case& c, const TensorSpec& spec) const {
  Tensor tensor(spec.dtype, spec.shape);
  if (is_packed(spec)) {
    const int64_t cols = tensor.shape().back();
    const uint8_t* bytes = elements().data();
    parallel_for(tensor.size(), [&](int64_t i) {
      tensor.set_code(i, bytes[i / cols * ceil_div(cols, 2) + i % cols / 2] >> 4 * (i % cols % 2) & 0xF);
    });
  } else if (elements_) {
    std::copy_n(elements_->data(), tensor.size_bytes(), tensor.data());
  } else {
    stored_.read(bytes_of(tensor));
  }
  for (int64_t i = 0; spec.dtype == DType::e2m1 && i < tensor.size(); ++i)
    c.require(tensor.code(i) < 16, "{} must hold 4-bit codes, got {:#x} in {}", spec.name, tensor.code(i),
              origin_);
  return tensor;
}

Tensor SuppliedTensor::from_values(const TensorSpec& spec) const {
  Tensor tensor(spec.dtype, spec.shape);
  const int64_t step = is_complex(spec.dtype) && type().kind != Kind::complex ? 2 : 1;
  parallel_for(elements().size(), [&](int64_t i) { tensor.set(i * step, value(i)); });
  return tensor;
}

Tensor SuppliedTensor::take(const Case& c, const TensorSpec& spec, Names& notes) {
  const Reading reading = reading_as(spec.dtype);
  const std::string dtype = name_of(spec.dtype);
  if (reading == Reading::inexact) check_rounding(c, spec);
  Tensor tensor = reading < Reading::values ? from_bits(c, spec) : from_values(spec);
  if (reading != Reading::same && type().kind != Kind::boolean) {
    const char* how = reading == Reading::values ? "read without loss as" : "read as the bits of";
    notes.push_back(fmt::format("{} is stored as {} and {} {}{}", spec.name, type().name,
                                reading == Reading::inexact ? "rounded to" : how, dtype,
                                is_packed(spec) ? ", two to a byte" : ""));
  }
  elements_.reset();
  return tensor;
}

}  // namespace karat
