#include "tools/harness/staged_case.h"

#include "reference/check/compare.h"
#include "reference/core/copies.h"
#include "reference/core/guards.h"
#include "reference/core/inputs.h"
#include "tools/harness/crossing.h"

namespace karat {
namespace {

char letter_of(Param::Kind kind) {
  using enum Param::Kind;
  return kind == dim ? 'd' : kind == integer ? 'i' : kind == real ? 'r' : kind == flag ? 'f' : 't';
}

protocol::Text to_text(const Case& c, const std::string& text) {
  protocol::Text fixed{};
  c.require(text.size() < fixed.size(), "a name or value has at most {} characters, got '{}'",
            fixed.size() - 1, text);
  text.copy(fixed.data(), text.size());
  return fixed;
}

}  // namespace

StagedCase::StagedCase(Backend& backend, const Case& c, const Tensors& inputs, int runs, int64_t alignment)
    : lane_(backend), request_(lane_.request()), case_(c), inputs_(inputs), given_(c), specs_(c.tensors()) {
  const std::optional<Copies> copies = Copies::of(c);
  request_.copies = copies ? copies->count : 1;
  if (copies) {
    given_ = enlarged(c, *copies);
    copied_axes_ = find_copied_axes(c, *copies);
  }
  request_.runs = runs;
  request_.on_default_stream = false;
  request_.has_mutation = false;
  request_.replays = c.flag(kReplayGuard);
  if (request_.replays) other_inputs_ = make_other_inputs(c, inputs);
  describe_params();
  describe_tensors();
  stage_images(alignment);
}

void StagedCase::describe_params() {
  request_.num_params = 0;
  for (const Param& param : case_.op->params) {
    const Value& value = given_.value(param.name);
    protocol::Param& wire = request_.params.at(request_.num_params++);
    wire = {.name = to_text(case_, param.name),
            .text = to_text(case_, param.format(value)),
            .kind = letter_of(param.kind)};
    wire.integer = as_integer(value);
    wire.real = as_real(value);
  }
}

void StagedCase::describe_tensors() {
  request_.num_tensors = 0;
  const TensorSpecs given_specs = request_.copies > 1 ? given_.tensors() : TensorSpecs{};
  for (const TensorSpec& spec : specs_) {
    const TensorSpec& seen = request_.copies > 1 ? given_specs[request_.num_tensors] : spec;
    case_.require(spec.shape.size() <= protocol::kMaxRank, "a tensor has at most {} axes, got {}",
                  protocol::kMaxRank, spec.shape.size());
    const std::string& alias = case_.options_of(spec.name).alias;
    auto buffer = std::find_if(buffers_.begin(), buffers_.end(), [&](const Buffer& each) {
      return each.input != nullptr && each.input->name == alias;
    });
    if (buffer == buffers_.end()) buffer = buffers_.insert(buffer, {.placement = placement_of(case_, spec)});
    (spec.is_output() ? buffer->output : buffer->input) = &spec;

    protocol::Tensor& wire = request_.tensors.at(request_.num_tensors++);
    wire = {.name = to_text(case_, spec.name),
            .is_output = spec.is_output(),
            .buffer = static_cast<int>(buffer - buffers_.begin()),
            .dtype = to_dlpack(spec.dtype),
            .rank = static_cast<int>(spec.shape.size())};
    const Shape& given = case_.options_of(alias.empty() ? spec.name : alias).strides;
    const Shape strides = given.empty() ? dense_strides(seen) : given;
    std::copy(seen.shape.begin(), seen.shape.end(), wire.shape.begin());
    std::copy(strides.begin(), strides.end(), wire.strides.begin());
  }
  request_.num_buffers = static_cast<int>(buffers_.size());
}

void StagedCase::stage_images(int64_t alignment) {
  const auto allot_from = [&](int64_t end) {
    for (size_t b = 0; b < buffers_.size(); ++b) {
      for (int run = 0; run < request_.runs; ++run) {
        protocol::Image& image = request_.images[b][run];
        image = lay_out_image(buffers_[b].placement, run, alignment);
        if (copied_axes_.contains(buffers_[b].name())) add_copies(image, buffers_[b], alignment);
        const int64_t bytes = round_up(image.pieces * image.piece_bytes, 256);
        image.before = end;
        image.after = end + bytes;
        end += 2 * bytes;
      }
    }
    return end;
  };
  allot_from(lane_.reserve(allot_from(0)));
  for (int run = 0; run < request_.runs; ++run) stage(inputs_, run, false);
}

void StagedCase::add_copies(protocol::Image& image, const Buffer& buffer, int64_t alignment) const {
  const Shape& shape = buffer.placement.shape;
  const auto axis = shape.begin() + static_cast<int64_t>(copied_axes_.at(buffer.name()));
  image.stretches = count_elements({shape.begin(), axis});
  image.stretch_bytes = count_elements({axis, shape.end()}) * buffer.placement.unit_bytes;
  image.extent += round_up((request_.copies - 1) * image.stretches * image.stretch_bytes, alignment);
}

void StagedCase::stage(const Tensors& inputs, int run, bool after) const {
  for (size_t b = 0; b < buffers_.size(); ++b) {
    const ImageView image = view(b, run, after);
    image.fill(protocol::kPoison[run]);
    if (buffers_[b].input != nullptr) image.write(inputs.at(buffers_[b].input->name));
  }
}

ImageView StagedCase::view(size_t buffer, int run, bool after) const {
  const protocol::Image& image = request_.images[buffer][run];
  return {buffers_[buffer].placement, image, lane_.bytes() + (after ? image.after : image.before)};
}

std::optional<Verdict> StagedCase::send(protocol::Task task, int kernel) {
  request_.task = task;
  request_.kernel = kernel;
  request_.configurations.front() = '\0';
  std::optional<Verdict> death = lane_.execute();
  if (request_.faulted_buffer >= 0) {
    const std::string name = request_.faulted_buffer < request_.num_buffers
                                 ? buffers_[request_.faulted_buffer].name()
                                 : "the workspace";
    // The emulator survives the access, and says after a colon where the kernel made it.
    const std::string_view said = death ? "" : request_.message.text;
    return Verdict::failure(FailureKind::out_of_bounds,
                            fmt::format("touched unmapped memory {} of {}{}",
                                        request_.faulted_before ? "before the start" : "past the end", name,
                                        said.substr(std::min(said.find(':'), said.size()))));
  }
  if (death) return death;
  const std::string message = request_.message.text;
  switch (request_.status) {
    case protocol::Status::done:
      return std::nullopt;
    case protocol::Status::declined:
      return Verdict::unsupported(message);
    case protocol::Status::out_of_memory:
      return Verdict::unsupported(kTooLittleMemory + message);
    case protocol::Status::illegal_address:
      return Verdict::failure(FailureKind::out_of_bounds, "touched unmapped memory: " + message);
    case protocol::Status::race:
      return Verdict::failure(FailureKind::race, message);
    case protocol::Status::hang:
      return Verdict::failure(FailureKind::hang, message);
    case protocol::Status::overrun:
      return Verdict::failure(FailureKind::out_of_bounds, message);
    case protocol::Status::misuse:
      return Verdict::failure(FailureKind::crash, message);
    case protocol::Status::kernel_error:
      return Verdict::failure(FailureKind::crash, "the kernel reported an error: " + message);
    default:
      return Verdict::failure(FailureKind::crash, "the device faulted: " + message);
  }
}

/// Takes the buffer's output, if it has one, and checks that nothing else in it has changed.
std::optional<Verdict> StagedCase::inspect(size_t buffer, int run, const KernelInfo& kernel,
                                           Tensors& outputs) const {
  const Buffer& held = buffers_[buffer];
  const ImageView after = view(buffer, run, true);
  if (held.output != nullptr) {
    bool clean_padding = true;
    outputs[held.output->name] = after.read(*held.output, &clean_padding);
    if (!clean_padding) {
      return Verdict::failure(FailureKind::wrong_value,
                              fmt::format("a row of {} does not end in a zero high nibble", held.name()));
    }
  } else if (after.same_bytes(view(buffer, run, false))) {
    return std::nullopt;
  } else if (!contains(kernel.overwrites, held.name())) {
    const Tensor now = after.read(*held.input);
    const Tensor& given = inputs_.at(held.name());
    for (int64_t i = 0; i < given.size(); ++i) {
      if (now.code(i) == given.code(i)) continue;
      return Verdict::failure(FailureKind::input_modified,
                              fmt::format("the input {} changed from {} to {}",
                                          element_name(held.name(), given, i), given[i], now[i]));
    }
  }
  after.fill_elements(protocol::kPoison[run]);
  const auto stray = after.find_other_than(protocol::kPoison[run]);
  if (!stray) return std::nullopt;
  return Verdict::failure(FailureKind::out_of_bounds,
                          fmt::format("wrote outside {}, {}", held.name(), *stray));
}

Execution StagedCase::execute(const KernelInfo& kernel, bool inputs_arrive_late, int64_t round) {
  request_.seed = case_.values.seed + round;
  if (other_inputs_) stage(*other_inputs_, 0, true);
  request_.inputs_arrive_late = inputs_arrive_late;
  if (auto verdict = send(protocol::Task::check, kernel.index)) return {.verdict = std::move(verdict)};
  Execution execution = {.outputs = std::vector<Tensors>(request_.runs),
                         .allow = request_.allow.text,
                         .omitted = split(request_.omitted.text, ","),
                         .repeatable = request_.repeatable};
  for (int run = 0; run < request_.runs; ++run) {
    for (size_t b = 0; b < buffers_.size(); ++b) {
      if (auto verdict = inspect(b, run, kernel, execution.outputs[run]))
        return {.verdict = std::move(verdict)};
    }
    for (const std::string& name : execution.omitted) execution.outputs[run].erase(name);
    if (request_.copies > 1)  // an output that has no copies, such as a sum over them, has no reference
      std::erase_if(execution.outputs[run],
                    [&](const auto& entry) { return !copied_axes_.contains(entry.first); });
    const auto& guards = request_.workspace_guards[run];
    if (std::count(guards.begin(), guards.end(), protocol::kPoison[run]) != std::ssize(guards)) {
      return {.verdict = Verdict::failure(FailureKind::out_of_bounds, "wrote outside the workspace")};
    }
  }
  return execution;
}

protocol::StreamUse StagedCase::find_stream(const KernelInfo& kernel) {
  return send(protocol::Task::find_stream, kernel.index) ? protocol::StreamUse::unknown : request_.stream_use;
}

std::vector<Configuration> StagedCase::configurations() const {
  request_.configurations.back() = '\0';
  std::vector<Configuration> all;
  for (const std::string& line : split(request_.configurations.data(), "\n")) {
    if (const Names fields = split(line, "\t"); fields.size() == 4) {
      all.push_back(
          {fields[0], parse_integer(fields[1]).value_or(0), parse_integer(fields[2]).value_or(0), fields[3]});
    }
  }
  return all;
}

std::optional<Verdict> StagedCase::sanitize() {
  // A sanitizer sees each access, so one plain run shows it all.
  const int runs = std::exchange(request_.runs, 1);
  const bool replays = std::exchange(request_.replays, false);
  std::optional<Verdict> verdict = lane_.sanitize();
  request_.runs = runs;
  request_.replays = replays;
  return verdict;
}

std::vector<double> StagedCase::time(protocol::Task task, int kernel, Timing timing) {
  request_.in_graph = timing == Timing::in_graph;
  if (const auto verdict = send(task, kernel)) case_.reject("while timing: " + verdict->message);
  return {request_.microseconds.begin(), request_.microseconds.end()};
}

std::vector<double> StagedCase::time_kernel(const KernelInfo& kernel, Timing timing) {
  if (kernel.domain.has_default_stream()) use_default_stream(true);
  return time(protocol::Task::time_kernel, kernel.index, timing);
}

std::vector<double> StagedCase::time_copy(double bytes, Timing timing) {
  request_.copy_bytes = static_cast<int64_t>(bytes);
  return time(protocol::Task::time_copy, 0, timing);
}

}  // namespace karat
