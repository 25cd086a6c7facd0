#include "tools/frameworks/call_form.h"

namespace karat {

CallForm::CallForm(const karat_backend& backend, Case partial, Arguments arguments)
    : backend_(backend), partial_(std::move(partial)), arguments_(std::move(arguments)) {}

CallForm::Prepared CallForm::prepare(const int64_t* layouts) {
  Arguments arguments = arguments_;
  const int64_t* next = layouts;
  for (Argument& argument : arguments) {
    const size_t rank = argument.shape.size();
    argument.shape.assign(next, next + rank);
    argument.strides.assign(next + rank, next + 2 * rank);
    next += 2 * rank;
  }
  Binding binding = bind_arguments(partial_, arguments);

  const std::scoped_lock lock(mutex_);
  const PreparedCall& call = calls_.emplace_back(backend_, binding.c);
  size_t outputs = 0;
  for (const TensorSpec& spec : std::span(call.specs()).subspan(places_.size())) {
    const std::string& input = spec.is_output() ? binding.c.options_of(spec.name).alias : spec.name;
    const size_t place = std::ranges::find(arguments, input, &Argument::name) - arguments.begin();
    places_.push_back(input.empty() ? arguments.size() + outputs++ : place);
  }
  if (pattern_ == nullptr) {
    pattern_ = SizePattern::of(infer_form(partial_, arguments), arguments, binding, layouts);
    if (pattern_ != nullptr) patterned_ = &call;
  }
  return {&sizes_.emplace_back(call), std::move(binding), patterned_ == &call};
}

const SizedCall* CallForm::resize(int64_t* layouts, SizedCalls& owner) {
  const std::scoped_lock lock(mutex_);
  if (pattern_ == nullptr || !pattern_->apply(layouts)) return nullptr;
  return &owner.emplace_back(*patterned_, pattern_->changes(), pattern_->placements());
}

std::vector<void*> CallForm::in_order(void* const* addresses) const {
  std::vector<void*> ordered(places_.size());
  std::ranges::transform(places_, ordered.begin(), [&](size_t place) { return addresses[place]; });
  return ordered;
}

size_t CallForm::launch(const SizedCall& call, void* const* addresses, void* stream,
                        std::span<char> workspace, std::string_view state) const {
  return call.launch(in_order(addresses).data(), stream, workspace, state);
}

void CallForm::check_contents(const SizedCall& call, void* const* addresses) const {
  call.check_contents(in_order(addresses).data());
}

}  // namespace karat
