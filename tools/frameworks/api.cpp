// The C functions behind karat.torch, karat.jax and karat.plan; karat/_library.py calls them through ctypes.
//
// Text crosses as lines of words, each line starting with what it describes. It stays valid until the
// thread's next call. A function that fails returns null or -1, and karat_last_error says why.
#include "golden/inference.h"
#include "karat_version.h"
#include "reference/core/guards.h"
#include "reference/core/probe.h"
#include "reference/ops/catalogue.h"
#include "tools/frameworks/binding.h"
#include "tools/frameworks/prepared_call.h"

namespace karat {
namespace {

thread_local std::string last_text;

template <class Result, class Body>
Result unless_it_throws(Result failure, const Body& body) {
  try {
    return body();
  } catch (const std::exception& error) {
    last_text = error.what();
    return failure;
  }
}

template <class Body>
const char* text_of(const Body& body) {
  return unless_it_throws<const char*>(nullptr, [&] { return (last_text = body()).c_str(); });
}

/// The default case's inputs come first, with its indices after its data. Outputs keep the op's order.
std::string describe_tensors(const Op& op) {
  TensorSpecs specs = op.tensors(with_placeholders({.op = &op}));
  std::stable_partition(specs.begin(), specs.end(),
                        [](const TensorSpec& spec) { return spec.is_output() || !holds_indices(spec); });
  const std::vector<Case> cases = cases_with_every_tensor(op);
  std::map<std::string, size_t> needed_by;
  for (const Case& c : cases) {
    for (const TensorSpec& spec : op.tensors(c)) {
      specs.push_back(spec);
      needed_by[spec.name] += spec.optional ? 0 : 1;
    }
  }
  std::string text;
  Names listed;
  for (const TensorSpec& spec : specs) {
    if (contains(listed, spec.name)) continue;
    listed.push_back(spec.name);
    text += fmt::format("{} {} {}\n", spec.is_output() ? "output" : "input", spec.name,
                        needed_by[spec.name] == cases.size() ? "always" : "sometimes");
  }
  return text;
}

std::string describe_op(const Op& op) {
  constexpr std::array kKinds = {"dim", "integer", "real", "flag", "choice", "dtype", "text"};
  std::string text = "summary " + op.summary + "\n";
  for (const Param& param : op.params) {
    if (!is_guard(param))
      text += fmt::format("param {} {}\n", param.name, kKinds.at(static_cast<size_t>(param.kind)));
  }
  return text + describe_tensors(op);
}

Shape parse_numbers(std::string_view text) {
  Shape numbers;
  for (const std::string& number : split(text, "[],")) numbers.push_back(parse_integer(number).value());
  return numbers;
}

/// Lines such as "x bf16 [4,8] [16,1]".
Arguments parse_arguments(std::string_view text) {
  Arguments arguments;
  for (const std::string& line : split(text, "\n")) {
    const Names words = split_words(line);
    arguments.push_back({words.at(0), words.at(1), parse_numbers(words.at(2)), parse_numbers(words.at(3))});
  }
  return arguments;
}

std::string describe_binding(const Binding& binding) {
  std::string text = "case " + binding.c.line() + "\n";
  for (const Param& param : binding.c.op->params) {
    if (!is_guard(param))
      text += fmt::format("param {} {}\n", param.name, param.format(binding.c.value(param.name)));
  }
  for (const TensorSpec& spec : binding.c.tensors()) {
    if (!spec.is_output()) text += "input " + spec.name + "\n";
  }
  for (const std::string& name : binding.copied) text += "copied " + name + "\n";
  for (const InputAxis& each : binding.pinned) text += fmt::format("pinned {} {}\n", each.input, each.axis);
  for (const BoundOutput& output : binding.outputs) {
    text += fmt::format("output {} {}", output.name, name_of(output.dtype));
    for (const auto& [value, source, divisor, factor] : output.shape) {
      text += fmt::format(" {}", value);
      if (source) text += fmt::format(",{},{},{},{}", source->input, source->axis, divisor, factor);
    }
    text += '\n';
  }
  return text;
}

std::string describe_plans(const PreparedCall& call) {
  std::string text = "case " + call.c().line() + "\n";
  for (const auto& [kernel, accepts, plan, reason] : call.plans()) {
    text += accepts ? fmt::format("accepts {} {} {} {}\n", kernel->name, plan.workspace_bytes,
                                  plan.repeatable, plan.allow != nullptr ? plan.allow : "")
                    : fmt::format("declines {} {}\n", kernel->name, reason.text);
  }
  return text;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* karat_version() { return KARAT_VERSION; }

const char* karat_last_error() { return last_text.c_str(); }

const char* karat_op_names() {
  return text_of([] {
    std::string text;
    for (const Op& op : all_ops()) text += "op " + op.name + "\n";
    return text;
  });
}

const char* karat_describe_op(const char* name) {
  return text_of([&] { return describe_op(find_op(name)); });
}

const char* karat_bind(const char* line, const char* arguments) {
  return text_of(
      [&] { return describe_binding(bind_arguments(parse_partial_case(line), parse_arguments(arguments))); });
}

const char* karat_plan_case(const karat_backend* backend, const char* line) {
  return text_of([&] { return describe_plans(PreparedCall(*backend, parse_case(line))); });
}

PreparedCall* karat_prepare(const karat_backend* backend, const char* line) {
  return unless_it_throws<PreparedCall*>(nullptr,
                                         [&] { return new PreparedCall(*backend, parse_case(line)); });
}

void karat_release(PreparedCall* call) { delete call; }

int64_t karat_launch(const PreparedCall* call, void* const* addresses, void* stream, char* workspace,
                     size_t workspace_bytes) {
  return unless_it_throws<int64_t>(-1, [&] {
    return static_cast<int64_t>(call->launch(addresses, stream, {workspace, workspace_bytes}));
  });
}
}
#pragma GCC visibility pop

}  // namespace karat
