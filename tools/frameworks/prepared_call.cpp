#include "tools/frameworks/prepared_call.h"

#include <memory>

#include "reference/core/placement.h"
#include "reference/ops/displaced.h"
#include "tools/harness/crossing.h"

namespace karat {
namespace {

/// No rule reads e2m1 codes, which stay zeros.
Tensor gather(DType dtype, const DLTensor& layout) {
  Tensor tensor(dtype, Shape(layout.shape, layout.shape + layout.ndim));
  const int64_t bytes = format_of(dtype).bits / 8, count = bytes > 0 ? count_elements(tensor.shape()) : 0;
  for (int64_t i = 0; i < count; ++i) {
    int64_t offset = 0;
    for (int64_t axis = layout.ndim - 1, rest = i; axis >= 0; rest /= layout.shape[axis--])
      offset += rest % layout.shape[axis] * layout.strides[axis];
    std::memcpy(tensor.data() + i * bytes, static_cast<const char*>(layout.data) + offset * bytes, bytes);
  }
  return tensor;
}

}  // namespace

PreparedCall::PreparedCall(const karat_backend& backend, Case c)
    : case_(std::move(c)),
      specs_(case_.tensors()),
      checks_contents_(backend.device != KARAT_DEVICE_CUDA && is_later_op(*case_.op)) {
  for (const karat_kernel& kernel : std::span(backend.kernels, backend.num_kernels)) {
    if (kernel.op == case_.op->name) kernels_.push_back(&kernel);
  }
  case_.require(!kernels_.empty(), "this build has no kernel for the op");

  for (const Param& param : case_.op->params) {
    const Value& value = case_.value(param.name);
    const std::string& text = texts_.emplace_front(param.format(value));
    params_.push_back({param.name.c_str(), text.c_str(), as_integer(value), as_real(value)});
  }
  strides_.reserve(specs_.size());
  for (TensorSpec& spec : specs_) {
    const std::string& alias = case_.options_of(spec.name).alias;
    const Shape& given = case_.options_of(alias.empty() ? spec.name : alias).strides;
    tensors_.push_back(
        {spec.name.c_str(),
         {.device = {backend.device == KARAT_DEVICE_CUDA ? kDLCUDA : kDLCPU, 0},
          .ndim = static_cast<int>(spec.shape.size()),
          .dtype = to_dlpack(spec.dtype),
          .shape = spec.shape.data(),
          .strides = strides_.emplace_back(given.empty() ? dense_strides(spec) : given).data()}});
  }
}

karat_call PreparedCall::call_on(const std::vector<karat_tensor>& tensors, void* stream) const {
  return {.op = case_.op->name.c_str(),
          .params = params_.data(),
          .num_params = static_cast<int32_t>(params_.size()),
          .tensors = tensors.data(),
          .num_tensors = static_cast<int32_t>(tensors.size()),
          .stream = stream};
}

KernelPlan PreparedCall::ask(const karat_kernel& kernel, const karat_call& call) const {
  KernelPlan answer = {.kernel = &kernel, .plan = {.allow = kernel.allow, .repeatable = kernel.repeatable}};
  const karat_status status =
      kernel.plan != nullptr ? kernel.plan(&kernel, &call, &answer.plan, &answer.reason) : KARAT_OK;
  if (status == KARAT_ERROR) fail("{} / {}: {}", case_.op->name, kernel.name, answer.reason.text);
  answer.accepts = status == KARAT_OK;
  return answer;
}

std::vector<KernelPlan> PreparedCall::plans() const {
  // A plan does not touch the tensors, so their addresses need only be aligned and apart.
  std::vector<karat_tensor> tensors = tensors_;
  for (size_t t = 0; t < tensors.size(); ++t) {
    const std::string& alias = case_.options_of(specs_[t].name).alias;
    const auto owner = std::find_if(specs_.begin(), specs_.end(), [&](const TensorSpec& spec) {
      return spec.name == (alias.empty() ? specs_[t].name : alias);
    });
    const Placement placement = placement_of(case_, *owner);
    const int64_t address = ((owner - specs_.begin() + 1) << 40) + placement.offset * placement.unit_bytes;
    tensors[t].tensor.data = reinterpret_cast<void*>(address);
  }
  std::vector<KernelPlan> answers;
  answers.reserve(kernels_.size());
  for (const karat_kernel* kernel : kernels_) answers.push_back(ask(*kernel, call_on(tensors, nullptr)));
  return answers;
}

std::vector<karat_tensor> PreparedCall::tensors_at(void* const* addresses) const {
  std::vector<karat_tensor> tensors = tensors_;
  for (size_t t = 0; t < tensors.size(); ++t) tensors[t].tensor.data = addresses[t];
  return tensors;
}

void PreparedCall::check_contents(std::span<const ParamChange> changes,
                                  const std::vector<karat_tensor>& tensors) const {
  if (!case_.op->check_inputs) return;
  Case c = case_;
  for (const auto& [p, value] : changes) c.params[c.op->params[p].name] = value;
  Tensors inputs;
  for (size_t t = 0; t < tensors.size(); ++t) {
    if (!specs_[t].is_output()) inputs[specs_[t].name] = gather(specs_[t].dtype, tensors[t].tensor);
  }
  c.op->check_inputs(c, inputs);
}

PreparedCall::Choice PreparedCall::choose(const karat_call& call) const {
  KernelPlan answer;
  for (const karat_kernel* kernel : kernels_) {
    answer = ask(*kernel, call);
    if (answer.accepts) return {kernel, answer.plan};
  }
  fail("{}: no kernel takes this call: {}", case_.op->name, answer.reason.text);
}

size_t PreparedCall::run(const Choice& chosen, karat_call call, std::span<char> workspace) const {
  if (const size_t needed = chosen.plan.workspace_bytes; needed > 0) {
    void* start = workspace.data();
    size_t room = workspace.size();
    call.workspace = std::align(kWorkspaceAlignment, needed, start, room);
    call.workspace_bytes = needed;
    if (call.workspace == nullptr) return needed + kWorkspaceAlignment;
  }
  for (const auto step : {chosen.plan.prepare, chosen.kernel->run}) {
    if (karat_message error{}; step != nullptr && step(chosen.kernel, &call, &error) != KARAT_OK)
      fail("{} / {}: {}", case_.op->name, chosen.kernel->name, error.text);
  }
  return 0;
}

size_t PreparedCall::launch(void* const* addresses, void* stream, std::span<char> workspace) const {
  const std::vector<karat_tensor> tensors = tensors_at(addresses);
  if (checks_contents_) check_contents({}, tensors);
  const karat_call call = call_on(tensors, stream);
  return run(choose(call), call, workspace);
}

std::vector<karat_tensor> SizedCall::tensors_at(void* const* addresses) const {
  std::vector<karat_tensor> tensors = like_.tensors_at(addresses);
  if (placements_.empty()) return tensors;
  auto* next = const_cast<int64_t*>(placements_.data());
  for (karat_tensor& each : tensors) {
    each.tensor.shape = next;
    each.tensor.strides = next + each.tensor.ndim;
    next = each.tensor.strides + each.tensor.ndim;
  }
  return tensors;
}

void SizedCall::check_contents(void* const* addresses) const {
  like_.check_contents(changes_, tensors_at(addresses));
}

size_t SizedCall::launch(void* const* addresses, void* stream, std::span<char> workspace,
                         std::string_view state) const {
  if (like_.checks_contents_) check_contents(addresses);
  const Op& op = *like_.case_.op;
  std::vector<karat_param> params = like_.params_;
  // The golden kernels never read a number as text.
  const auto change = [&](size_t p, const Value& value) {
    const auto* word = std::get_if<std::string>(&value);
    params[p] = {params[p].name, word != nullptr ? word->c_str() : "", as_integer(value), as_real(value)};
  };
  for (const auto& [p, value] : changes_) change(p, value);
  if (!state.empty()) {
    for (const auto& [name, value] : parse_partial_case(op, state).params)
      change(&op.param(name) - op.params.data(), value);
  }
  const std::vector<karat_tensor> tensors = tensors_at(addresses);
  karat_call call = like_.call_on(tensors, stream);
  call.params = params.data();

  const auto is_aligned = [](void* address) { return reinterpret_cast<uintptr_t>(address) % 256 == 0; };
  if (!std::all_of(addresses, addresses + tensors.size(), is_aligned))
    return like_.run(like_.choose(call), call, workspace);
  if (const std::scoped_lock lock(choosing_); for_aligned_.kernel == nullptr)
    for_aligned_ = like_.choose(call);
  return like_.run(for_aligned_, call, workspace);
}

}  // namespace karat
