#include "reference/check/independence.h"

#include "reference/check/judge.h"
#include "reference/core/guards.h"
#include "reference/core/inputs.h"

namespace karat {
namespace {

/// The indices before `axis`, each of which has a stretch of a dense tensor.
int64_t count_stretches(const Tensor& tensor, size_t axis) {
  return count_elements({tensor.shape().begin(), tensor.shape().begin() + static_cast<int64_t>(axis)});
}

Tensor concatenate(const Tensor& first, const Tensor& second, size_t axis) {
  Shape shape = first.shape();
  shape[axis] *= 2;
  Tensor both(first.dtype(), shape);
  const int64_t stretches = count_stretches(first, axis);
  for (int64_t s = 0; s < stretches; ++s) {
    const int64_t bytes = first.size_bytes() / stretches;
    std::copy_n(first.data() + s * bytes, bytes, both.data() + 2 * s * bytes);
    std::copy_n(second.data() + s * bytes, bytes, both.data() + (2 * s + 1) * bytes);
  }
  return both;
}

Tensor second_half(const Tensor& both, size_t axis) {
  Shape shape = both.shape();
  shape[axis] /= 2;
  Tensor half(both.dtype(), shape);
  const int64_t stretches = count_stretches(half, axis);
  for (int64_t s = 0; s < stretches; ++s) {
    const int64_t bytes = half.size_bytes() / stretches;
    std::copy_n(both.data() + (2 * s + 1) * bytes, bytes, half.data() + s * bytes);
  }
  return half;
}

/// Two copies cannot show what begins further on, as at the edge of a window. A batch has no such positions.
void require_no_positions(const Case& c, const Param& dim) {
  if (dim.fallback && dim.condition_key.empty()) return;
  for (const Param& param : c.op->params) {
    if (param.kind != Param::Kind::integer || param.is_hint()) continue;
    c.require(c.value(param.name) == param.fallback(c), "{}={} may count positions along {}", param.name,
              c[param.name], dim.name);
  }
}

void require_independence(const Case& c, const Tensors& inputs, const Copies& copies) {
  const std::map<std::string, size_t> axes = find_copied_axes(c, copies);
  require_no_positions(c, c.op->param(copies.dim));
  const Case doubled = enlarged(c, {copies.dim, 2});
  const Tensors others = make_other_inputs(c, inputs);
  Tensors both = inputs;
  for (auto& [name, tensor] : both) {
    if (axes.contains(name)) tensor = concatenate(others.at(name), tensor, axes.at(name));
  }
  validate_inputs(doubled, both);
  Tensors outputs;
  for (const auto& [name, tensor] : ideal_outputs(compute_expected(doubled, both))) {
    if (axes.contains(name)) outputs[name] = second_half(tensor, axes.at(name));
  }
  const Verdict verdict = judge(c, inputs, compute_expected(c, inputs), outputs);
  c.require(verdict.passed() && verdict.compared > 0 && !verdict.weak,
            "no output has parts along {} that are shown to be independent", copies.dim);
}

}  // namespace

std::optional<std::string> find_dependence(const Case& c, const Tensors& inputs, const Copies& copies) {
  try {
    require_independence(c, inputs, copies);
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace karat
