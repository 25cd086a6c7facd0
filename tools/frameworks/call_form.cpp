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
  const bool had_pattern = pattern_.has_value();
  if (!had_pattern) pattern_ = SizePattern::of(infer_form(partial_, arguments), arguments, binding, layouts);
  return {&call, std::move(binding), !had_pattern && pattern_};
}

const PreparedCall* CallForm::resize(int64_t* layouts) {
  const std::scoped_lock lock(mutex_);
  std::optional<SizedCase> sized = pattern_ ? pattern_->apply(layouts) : std::nullopt;
  return sized ? &calls_.emplace_back(backend_, std::move(sized->c), std::move(sized->specs)) : nullptr;
}

size_t CallForm::launch(const PreparedCall& call, void* const* addresses, void* stream,
                        std::span<char> workspace, std::string_view state) const {
  std::vector<void*> in_order(places_.size());
  std::ranges::transform(places_, in_order.begin(), [&](size_t place) { return addresses[place]; });
  return call.launch_again(in_order.data(), stream, workspace, state);
}

}  // namespace karat
