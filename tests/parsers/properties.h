// What holds for any input to the parsers: it is read properly, or refused with an Error. Each function
// throws something else if that fails. The seeded tests and the libFuzzer target share them.
#pragma once

#include <stdexcept>

#include "golden/files/tensor_file.h"
#include "reference/core/filter.h"
#include "reference/core/placement.h"
#include "reference/ops/catalogue.h"

namespace karat {

inline void must_hold(bool holds, const std::string& property) {
  if (!holds) throw std::logic_error("broken property: " + property);
}

/// Returns whether the line was accepted.
inline bool try_case_line(std::string_view line) {
  Case c;
  try {
    c = parse_case(line);
  } catch (const Error&) {
    return false;
  }
  // From here on not even an Error may be thrown.
  const Case again = parse_case(c.line());
  must_hold(again.line() == c.line() && again.params == c.params,
            "the canonical line reads back: " + c.line());
  must_hold(c.bytes() >= 0 && c.flops() >= 0 && memory_needed(c) >= 0, "sizes are not negative");
  for (const TensorSpec& spec : c.tensors()) {
    must_hold(std::all_of(spec.shape.begin(), spec.shape.end(), [](int64_t extent) { return extent >= 0; }),
              "extents are not negative");
    must_hold(placement_of(c, spec).span() >= 0, "a span is not negative");
  }
  must_hold(Filter().admits(c), "the empty filter admits every case");
  return true;
}

inline bool try_filter(std::string_view text) {
  static const Case kCase = parse_case("gemm m=3 n=8 k=16 dtype=bf16 a.strides=24,1 b.offset=1");
  Filter filter;
  try {
    filter = Filter::parse(text);
    filter.check_keys({kCase.op});
  } catch (const Error&) {
    return false;
  }
  const Filter copy = filter;
  must_hold((filter & copy).admits(kCase) == filter.admits(kCase), "a filter equals itself taken twice");
  return true;
}

inline bool try_tensor_file(const std::filesystem::path& file) {
  constexpr double kLargestRead = 1 << 20;  // the commands apply the memory limit before they read
  try {
    for (const StoredTensor& tensor : open_tensor_file(file).tensors) {
      if (tensor.type.kind == StoredType::Kind::other) continue;
      must_hold(tensor.type.bytes > 0, "a type that can be read has a size");
      const double bytes = static_cast<double>(count_elements(tensor.shape)) * tensor.type.bytes;
      if (bytes > kLargestRead) continue;
      std::vector<uint8_t> elements(static_cast<size_t>(bytes));
      tensor.read(elements);
    }
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace karat
