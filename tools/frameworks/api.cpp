// The C functions behind karat.torch, karat.jax and karat.plan; karat/_library.py calls them through ctypes.
//
// Case lines cross as they are, and the rest as JSON, which stays valid until the thread's next call. A
// function that fails returns null or -1, and karat_last_error says why.
#include <nlohmann/json.hpp>

#include "karat_version.h"
#include "reference/core/guards.h"
#include "reference/ops/catalogue.h"
#include "tools/frameworks/call_form.h"
#include "tools/frameworks/signature.h"

namespace karat {
namespace {

using Json = nlohmann::json;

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
const char* json_of(const Body& body) {
  return unless_it_throws<const char*>(nullptr, [&] {
    return (last_text = body().dump(-1, ' ', false, Json::error_handler_t::replace)).c_str();
  });
}

Json describe_op(const Op& op) {
  constexpr std::array kKinds = {"dim", "integer", "real", "flag", "choice", "dtype", "text"};
  const Signature signature = signature_of(op);
  Json described = {{"name", op.name},
                    {"summary", op.summary},
                    {"forward", op.forward},
                    {"inputs", signature.inputs},
                    {"outputs", signature.outputs},
                    {"always", signature.always},
                    {"updated", signature.updated},
                    {"returns_list", signature.returns_list},
                    {"list_with", signature.list_with}};
  for (const Param& param : op.params) {
    if (!is_guard(param))
      described["params"].push_back(Json::array({param.name, kKinds.at(static_cast<size_t>(param.kind))}));
  }
  return described;
}

/// A list of [name, dtype, shape, strides].
Arguments read_arguments(const char* text) {
  Arguments arguments;
  for (const Json& each : Json::parse(text)) {
    arguments.push_back({each.at(0).get<std::string>(), each.at(1).get<std::string>(),
                         each.at(2).get<Shape>(), each.at(3).get<Shape>()});
  }
  return arguments;
}

/// [name, dtype, shape, sources], where a source is [input, axis, divisor, factor] or null.
Json describe_output(const BoundOutput& output) {
  Json shape = Json::array();
  Json sources = Json::array();
  for (const auto& [value, source, divisor, factor] : output.shape) {
    shape.push_back(value);
    sources.push_back(source ? Json::array({source->input, source->axis, divisor, factor}) : Json());
  }
  return Json::array({output.name, name_of(output.dtype), std::move(shape), std::move(sources)});
}

Json describe_binding(const Binding& binding) {
  Json described;
  described["case"] = binding.c.line();
  described["inputs"] = binding.inputs;
  described["copied"] = binding.copied;
  Json& params = described["params"];
  for (const Param& param : binding.c.op->params) {
    if (!is_guard(param)) params[param.name] = param.format(binding.c.value(param.name));
  }
  Json& pinned = described["pinned"] = Json::array();
  for (const InputAxis& each : binding.pinned) pinned.push_back(Json::array({each.input, each.axis}));
  for (const BoundOutput& output : binding.outputs) described["outputs"].push_back(describe_output(output));
  return described;
}

Json describe_plans(const PreparedCall& call) {
  Json described = {{"case", call.c().line()}, {"accepted", Json::array()}, {"declined", Json::array()}};
  for (const auto& [kernel, accepts, plan, reason] : call.plans()) {
    if (accepts) {
      described["accepted"].push_back({{"kernel", kernel->name},
                                       {"workspace_bytes", plan.workspace_bytes},
                                       {"repeatable", plan.repeatable != 0},
                                       {"allow", plan.allow != nullptr ? plan.allow : ""}});
    } else {
      described["declined"].push_back(Json::array({kernel->name, std::string(reason.text)}));
    }
  }
  return described;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* karat_version() { return KARAT_VERSION; }

const char* karat_last_error() { return last_text.c_str(); }

const char* karat_describe_ops() {
  return json_of([] {
    Json ops;
    for (const Op& op : all_ops()) ops.push_back(describe_op(op));
    return ops;
  });
}

const char* karat_bind(const char* line, const char* arguments) {
  return json_of(
      [&] { return describe_binding(bind_arguments(parse_partial_case(line), read_arguments(arguments))); });
}

const char* karat_plan_case(const karat_backend* backend, const char* line) {
  return json_of([&] { return describe_plans(PreparedCall(*backend, parse_case(line))); });
}

/// `arguments` is as for karat_bind. Of the shapes, only the ranks count.
CallForm* karat_new_form(const karat_backend* backend, const char* line, const char* arguments) {
  return unless_it_throws<CallForm*>(
      nullptr, [&] { return new CallForm(*backend, parse_partial_case(line), read_arguments(arguments)); });
}

void karat_release_form(CallForm* form) { delete form; }

/// The call, the inputs to copy first, whether karat_resize follows these outputs, and the outputs that are
/// not updated in place.
const char* karat_prepare(CallForm* form, const int64_t* layouts) {
  return json_of([&] {
    const auto [call, binding, is_pattern] = form->prepare(layouts);
    Json outputs = Json::array();
    for (const BoundOutput& output : binding.outputs) {
      if (!binding.c.options_of(output.name).alias.empty()) continue;
      Shape shape;
      for (const Extent& extent : output.shape) shape.push_back(extent.value);
      outputs.push_back(Json::array({output.name, name_of(output.dtype), shape, dense_strides(shape)}));
    }
    return Json::array({reinterpret_cast<uintptr_t>(call), binding.copied, is_pattern, std::move(outputs)});
  });
}

SizedCalls* karat_new_sizes() {
  return unless_it_throws<SizedCalls*>(nullptr, [] { return new SizedCalls; });
}

void karat_release_sizes(SizedCalls* sizes) { delete sizes; }

/// Null is no error here, and leaves the call to karat_prepare.
const SizedCall* karat_resize(CallForm* form, SizedCalls* owner, int64_t* layouts) {
  return unless_it_throws<const SizedCall*>(nullptr, [&] { return form->resize(layouts, *owner); });
}

int64_t karat_check_contents(const CallForm* form, const SizedCall* call, void* const* addresses) {
  return unless_it_throws<int64_t>(-1, [&] {
    form->check_contents(*call, addresses);
    return 0;
  });
}

/// ctypes takes its time over each argument, so they come as one.
struct LaunchRequest {
  const CallForm* form;
  const SizedCall* call;
  void* stream;
  char* workspace;
  size_t workspace_bytes;
  // The addresses follow, as CallForm::launch takes them.
};

int64_t karat_launch(const LaunchRequest* request, const char* state) {
  return unless_it_throws<int64_t>(-1, [&] {
    const auto& [form, call, stream, workspace, bytes] = *request;
    const auto* addresses = reinterpret_cast<void* const*>(request + 1);
    return static_cast<int64_t>(form->launch(*call, addresses, stream, {workspace, bytes}, state));
  });
}
}
#pragma GCC visibility pop

}  // namespace karat
