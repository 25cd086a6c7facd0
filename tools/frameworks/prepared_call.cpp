#include "tools/frameworks/prepared_call.h"

#include <memory>

#include "reference/core/placement.h"
#include "reference/ops/displaced.h"
#include "tools/harness/crossing.h"

namespace karat {
namespace {

/// No rule reads e2m1 codes, which stay zeros.
Tensor gather(DType dtype, const DLTensor& layout, const void* address) {
  Tensor tensor(dtype, Shape(layout.shape, layout.shape + layout.ndim));
  const int64_t bytes = format_of(dtype).bits / 8, count = bytes > 0 ? count_elements(tensor.shape()) : 0;
  for (int64_t i = 0; i < count; ++i) {
    int64_t offset = 0;
    for (int64_t axis = layout.ndim - 1, rest = i; axis >= 0; rest /= layout.shape[axis--])
      offset += rest % layout.shape[axis] * layout.strides[axis];
    std::memcpy(tensor.data() + i * bytes, static_cast<const char*>(address) + offset * bytes, bytes);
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

  for (const Param& param : case_.op->params)
    params_.push_back(make_param(param, values_.emplace_back(case_.value(param.name))));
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

PreparedCall::PreparedCall(const PreparedCall& like, const std::vector<Value*>& values, Shape placements)
    : case_{.op = like.case_.op},
      like_(&like),
      checks_contents_(like.checks_contents_),
      kernels_(like.kernels_),
      placements_(std::move(placements)),
      params_(like.params_),
      tensors_(like.tensors_) {
  for (size_t p = 0; p < params_.size(); ++p) {
    if (*values[p] != like.values_[p]) params_[p] = make_param(case_.op->params[p], *values[p]);
  }
  int64_t* next = placements_.data();
  for (karat_tensor& each : tensors_) {
    each.tensor.shape = next;
    each.tensor.strides = next + each.tensor.ndim;
    next = each.tensor.strides + each.tensor.ndim;
  }
}

karat_param PreparedCall::make_param(const Param& param, const Value& value) {
  const std::string& text = texts_.emplace_front(param.format(value));
  return {param.name.c_str(), text.c_str(), as_integer(value), as_real(value)};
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

void PreparedCall::check_contents(void* const* addresses) const {
  if (!case_.op->check_inputs) return;
  Case c = like_->case_;
  for (const karat_param& param : params_) c.params[param.name] = c.op->param(param.name).parse(param.text);
  Tensors inputs;
  for (size_t t = 0; t < tensors_.size(); ++t) {
    const TensorSpec& spec = like_->specs_[t];
    if (!spec.is_output()) inputs[spec.name] = gather(spec.dtype, tensors_[t].tensor, addresses[t]);
  }
  c.op->check_inputs(c, inputs);
}

KernelPlan PreparedCall::choose(const karat_call& call) const {
  KernelPlan answer;
  for (const karat_kernel* kernel : kernels_) {
    answer = ask(*kernel, call);
    if (answer.accepts) return answer;
  }
  fail("{}: no kernel takes this call: {}", case_.op->name, answer.reason.text);
}

size_t PreparedCall::run(const KernelPlan& chosen, karat_call call, std::span<char> workspace) const {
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
  if (checks_contents_) check_contents(addresses);
  const std::vector<karat_tensor> tensors = tensors_at(addresses);
  const karat_call call = call_on(tensors, stream);
  return run(choose(call), call, workspace);
}

size_t PreparedCall::launch_again(void* const* addresses, void* stream, std::span<char> workspace,
                                  std::string_view state) const {
  if (checks_contents_) check_contents(addresses);
  const std::vector<karat_tensor> tensors = tensors_at(addresses);
  karat_call call = call_on(tensors, stream);
  std::vector<karat_param> params;
  if (!state.empty()) {
    params = params_;
    call.params = params.data();
    for (const auto& [name, value] : parse_partial_case(*case_.op, state).params) {
      karat_param& param = params[&case_.op->param(name) - case_.op->params.data()];
      param = {param.name, "", as_integer(value), as_real(value)};
    }
  }
  const auto is_aligned = [](void* address) { return reinterpret_cast<uintptr_t>(address) % 256 == 0; };
  if (!std::all_of(addresses, addresses + tensors.size(), is_aligned))
    return run(choose(call), call, workspace);
  if (const std::scoped_lock lock(choosing_); !for_aligned_.accepts) for_aligned_ = choose(call);
  return run(for_aligned_, call, workspace);
}

}  // namespace karat
