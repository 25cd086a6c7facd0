#include "common/checks.h"

#include <algorithm>
#include <sstream>

namespace karat::kernels {
namespace {

std::string describe(const DTypes& dtypes, const std::vector<int64_t>& shape) {
  constexpr std::array kNames = {"f64",  "f32", "f16",  "bf16", "e4m3", "e5m2", "e2m1",
                                 "e8m0", "c64", "c128", "i8",   "u8",   "i32",  "i64"};
  std::string text;
  for (const DType dtype : dtypes)
    text += std::string(text.empty() ? "" : " or ") + kNames[static_cast<size_t>(dtype)];
  text += " [";
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    text += std::string(axis > 0 ? "," : "") + (shape[axis] == kAny ? "any" : std::to_string(shape[axis]));
  }
  return text + "]";
}

}  // namespace

void Checks::tensor(const char* name, const TensorView& view, const DTypes& dtypes,
                    const std::vector<int64_t>& shape) const {
  const auto fits = [](int64_t wanted, int64_t got) { return got >= 0 && (wanted == kAny || wanted == got); };
  if (view.rank != std::ssize(shape) || std::find(dtypes.begin(), dtypes.end(), view.dtype) == dtypes.end() ||
      !std::equal(shape.begin(), shape.end(), view.shape.begin(), fits)) {
    throw Error(std::string(op_) + ": " + name + " must be " + describe(dtypes, shape) + ", got " +
                (view.present() ? describe({view.dtype}, shape_of(view)) : "nothing"));
  }
  if (view.data == nullptr && view.size() > 0)
    throw Error(std::string(op_) + ": " + name + " must have data, got a null pointer");
}

void Checks::that(bool holds, const char* rule, double value) const {
  if (holds) return;
  std::ostringstream message;
  message.precision(15);
  message << op_ << ": " << rule << ", got " << value;
  throw Error(message.str());
}

}  // namespace karat::kernels
