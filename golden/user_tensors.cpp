#include "golden/user_tensors.h"

#include "golden/tensor_sources.h"
#include "reference/core/inputs.h"
#include "reference/core/placement.h"
#include "reference/infer/variants.h"
#include "reference/ops/catalogue.h"

namespace karat {
namespace {

using Role = TensorSpec::Role;

class Binder {
 public:
  Binder(Case partial, const Names& input_sources, const Names& output_sources, int64_t memory_limit_bytes)
      : partial_(std::move(partial)),
        inputs_(input_sources, "--inputs"),
        outputs_(output_sources, "--outputs"),
        limit_bytes_(memory_limit_bytes) {}

  BoundCase bind() {
    adopt_stored_case();
    find_tensors(Role::input);
    mark_optional_inputs();
    find_tensors(Role::output);
    check_size();
    GivenTensors given;
    for (const auto& [name, tensor] : supplied_) given.push_back(tensor.described_as(name));
    partial_ = infer_dtypes(partial_, given);
    const Case probe = with_placeholders(partial_);
    for (const Role role : {Role::input, Role::output}) account_for_names(probe, role);
    require_an_output(probe);
    if (!inputs_.empty()) claim_inputs(probe);
    bound_.c = infer_dims(partial_, given);
    check_memory(bound_.c, limit_bytes_);
    for (const TensorSpec& spec : bound_.c.tensors()) take(spec);
    outputs_.check_none_misnamed(bound_.c, supplied_);
    validate_inputs(bound_.c, bound_.inputs);
    return std::move(bound_);
  }

 private:
  [[nodiscard]] const TensorSources& sources(Role role) const {
    return role == Role::input ? inputs_ : outputs_;
  }

  /// A golden or saved failure knows its attributes, which tensors alone would not tell.
  void adopt_stored_case() {
    for (const std::string& line : inputs_.case_lines()) {
      const Case stored = parse_case(line);
      if (stored.op == partial_.op) partial_.params.insert(stored.params.begin(), stored.params.end());
    }
  }

  /// An optional input may bring an output with it, as `sinks` does `dsinks`.
  void mark_optional_inputs() {
    const Case probe = with_placeholders(partial_);
    for (const TensorSpec& spec : probe.op->tensors(probe)) {
      if (spec.optional && !spec.is_output() && (supplied_.contains(spec.name) || inputs_.has_raw(spec.name)))
        partial_.options[spec.name].present = true;
    }
  }

  /// Looks for every tensor that the op could have under some choice of dtypes.
  void find_tensors(Role role) {
    for (const Case& variant : dtype_variants(partial_)) {
      for (const std::string& name : tensor_names(variant, role)) {
        if (supplied_.contains(name) || partial_.options_of(name).data) continue;
        if (auto tensor = sources(role).find(name)) supplied_.emplace(name, std::move(*tensor));
      }
    }
    // One tensor under a name that the op does not know can only be the first input, or the first output.
    const Case probe = with_placeholders(partial_);
    const Names names = tensor_names(probe, role);
    auto lone = sources(role).lone_tensor();
    if (!lone || names.empty() || supplied_.contains(names[0]) || sources(role).has_raw(names[0]) ||
        partial_.options_of(names[0]).data)
      return;
    const std::string stored_name = std::filesystem::path(sources(role).file_names()[0]).filename();
    for (const TensorSpec& spec : probe.op->tensors(probe)) {
      if (spec.name == stored_name) return;
    }
    bound_.notes.push_back(fmt::format("{} is taken as {}", lone->origin(), names[0]));
    supplied_.emplace(names[0], std::move(*lone));
  }

  /// Inference may load the tensors before the case's own need is known, which is never less than this.
  void check_size() const {
    constexpr double kBytesPerElement = 16;
    double needed = 0;
    for (const auto& [name, tensor] : supplied_) {
      needed += kBytesPerElement * static_cast<double>(count_elements(tensor.stored_shape()));
      partial_.require(
          needed <= static_cast<double>(limit_bytes_),
          "with {} {} from {}, checking needs over {} of memory; the limit is {} (--memory-limit raises it)",
          name, format_shape(tensor.stored_shape()), tensor.origin(), format_bytes(needed),
          format_bytes(static_cast<double>(limit_bytes_)));
    }
  }

  /// Refuses a NAME= that the case has no use for, and notes the tensors of whole files that go unused.
  void account_for_names(const Case& probe, Role role) {
    const Names names = tensor_names(probe, role);
    const char* noun = role == Role::input ? "input" : "output";
    for (const std::string& name : sources(role).given_names()) {
      partial_.require(!partial_.options_of(name).data, "{0} is given both by {0}.data and by a file", name);
      if (contains(names, name)) continue;
      const std::string words = join(words_that_add(partial_, name, role), " or ");
      partial_.reject(fmt::format("this case has no {} '{}'; {}", noun, name,
                                  words.empty() ? suggest(name, names) : "it needs " + words));
    }
    for (const std::string& name : sources(role).file_names()) {
      if (contains(names, name) && partial_.options_of(name).data) {
        bound_.notes.push_back(fmt::format("{0}.data in the case replaces the file's {0}", name));
      } else if (const std::string words =
                     contains(names, name) ? "" : join(words_that_add(partial_, name, role), " or ");
                 !words.empty()) {
        bound_.notes.push_back(
            fmt::format("the file's {} is unused; it is an {} only with {}", name, noun, words));
      }
    }
  }

  void require_an_output(const Case& probe) const {
    const Names names = tensor_names(probe, Role::output);
    const auto is_supplied = [&](const std::string& name) {
      return supplied_.contains(name) || outputs_.has_raw(name);
    };
    if (outputs_.empty() || std::any_of(names.begin(), names.end(), is_supplied)) return;
    partial_.reject(
        fmt::format("no output ({}) is in the files, which hold {}. Name one with --outputs {}=FILE:TENSOR",
                    join(names), list_some(outputs_.file_names()), names[0]));
  }

  /// Marks the inputs as given, and checks that each comes from a file or from the case line.
  void claim_inputs(const Case& probe) {
    partial_.values = {.name = std::string(kGivenValues)};
    for (const TensorSpec& spec : probe.op->tensors(probe)) {
      if (spec.is_output()) continue;
      TensorOptions& options = partial_.options[spec.name];
      const bool is_supplied = supplied_.contains(spec.name) || inputs_.has_raw(spec.name);
      if (is_supplied) options.values.reset();
      const bool is_given = is_supplied || options.data || options.values;
      if (spec.optional && is_given) options.present = true;
      if (is_given || (spec.optional && !options.present)) continue;
      partial_.reject(fmt::format(
          "the input {0} is missing{1}. Add --inputs {0}=FILE or {0}=FILE:TENSOR, or put {0}.data=... in the "
          "case",
          spec.name,
          inputs_.file_names().empty() ? "" : "; the files hold " + list_some(inputs_.file_names())));
    }
  }

  void take(const TensorSpec& spec) {
    if (auto raw = sources(spec.role).find_raw(bound_.c, spec))
      supplied_.insert_or_assign(spec.name, std::move(*raw));
    const auto found = supplied_.find(spec.name);
    if (found == supplied_.end()) {
      if (!spec.is_output()) bound_.inputs.emplace(spec.name, make_input(bound_.c, spec, bound_.inputs));
      return;
    }
    const Shape& stored = found->second.stored_shape();
    if (stored.size() != spec.shape.size() && count_elements(stored) != 1) {
      bound_.notes.push_back(
          fmt::format("{} {} is read as {}", spec.name, format_shape(stored), format_shape(spec.shape)));
    }
    (spec.is_output() ? bound_.outputs : bound_.inputs)[spec.name] =
        found->second.take(bound_.c, spec, bound_.notes);
  }

  Case partial_;
  TensorSources inputs_;
  TensorSources outputs_;
  int64_t limit_bytes_;
  SuppliedTensors supplied_;
  BoundCase bound_;
};

}  // namespace

BoundCase bind_files(Case partial, const Names& input_sources, const Names& output_sources,
                     int64_t memory_limit_bytes) {
  return Binder(std::move(partial), input_sources, output_sources, memory_limit_bytes).bind();
}

}  // namespace karat
