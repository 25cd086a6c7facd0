#include "reference/core/op.h"

#include "reference/core/error.h"

namespace karat {

bool TensorSpec::has_axes() const {
  return std::equal(axes.begin(), axes.end(), shape.begin(), shape.end(),
                    [](const DimExpr& axis, int64_t extent) { return axis.value() == extent; });
}

void TensorSpec::set_axes(DimExprs expressions) {
  shape = shape_of(expressions);
  axes = std::move(expressions);
}

const Param* Op::find_param(std::string_view key) const {
  const auto found =
      std::find_if(params.begin(), params.end(), [&](const Param& each) { return each.name == key; });
  return found == params.end() ? nullptr : &*found;
}

const Param& Op::param(std::string_view key) const {
  if (const Param* found = find_param(key)) return *found;
  Names keys = param_names();
  keys.emplace_back("values");
  fail("unknown dim or attribute '{}'; {}", key, suggest(key, keys));
}

Names Op::param_names() const {
  Names names;
  for (const Param& each : params) names.push_back(each.name);
  return names;
}

}  // namespace karat
