#include "golden/tensor_sources.h"

#include <cstdlib>

namespace karat {
namespace {

bool exists(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

/// Not every shell expands the tilde in x=~/x.npy.
std::string expand_home(const std::string& path) {
  const char* home = std::getenv("HOME");
  return path.starts_with("~/") && home != nullptr && !exists(path) ? home + path.substr(1) : path;
}

/// Both a path and a tensor's name may hold colons, so the longest path that exists wins.
std::pair<std::string, std::string> split_location(const std::string& text) {
  if (exists(text)) return {text, ""};
  for (size_t at = text.rfind(':'); at != std::string::npos && at > 0; at = text.rfind(':', at - 1)) {
    if (exists(text.substr(0, at))) return {text.substr(0, at), text.substr(at + 1)};
  }
  return {text, ""};
}

std::string origin_of(const std::string& file, const StoredTensor& tensor) {
  return file.ends_with(".npy") ? file : file + ":" + tensor.name;
}

SuppliedTensor supply(const std::string& file, const StoredTensor& tensor) {
  if (!tensor.obstacle.empty()) fail("cannot read {} in {}: {}", tensor.name, file, tensor.obstacle);
  return {tensor, origin_of(file, tensor)};
}

/// The same, but for axes that are folded or flattened.
bool has_like_shape(const Shape& stored, const Shape& wanted) {
  const auto last = [](const Shape& shape) { return shape.empty() ? 1 : shape.back(); };
  return count_elements(stored) == count_elements(wanted) &&
         (stored.size() == 1 || wanted.size() == 1 || last(stored) == last(wanted));
}

}  // namespace

std::string list_some(Names names) {
  constexpr size_t kShown = 12;
  if (names.empty()) return "nothing";
  if (names.size() <= kShown) return join(names);
  const size_t more = names.size() - kShown;
  names.resize(kShown);
  return fmt::format("{} and {} more", join(names), more);
}

TensorSources::TensorSources(const Names& arguments, std::string option)
    : option_(std::move(option)), empty_(arguments.empty()) {
  for (auto argument = arguments.begin(); argument != arguments.end(); ++argument) {
    if (std::find(arguments.begin(), argument, *argument) == argument) add(*argument);
  }
}

std::vector<TensorSources::Entry> TensorSources::open(const std::string& file, const std::string& name) {
  TensorFile contents = open_tensor_file(file);
  if (contents.is_raw && !raw_files_.emplace(name, file).second) fail("{} gives {} twice", option_, name);
  if (!contents.case_line.empty()) case_lines_.push_back(contents.case_line);
  std::vector<Entry> entries;
  entries.reserve(contents.tensors.size());
  for (StoredTensor& tensor : contents.tensors)
    entries.push_back({.file = file, .tensor = std::move(tensor)});
  return entries;
}

void TensorSources::add(const std::string& argument) {
  const size_t equals = argument.find('=');
  if (equals == std::string::npos || argument.find('/') < equals || exists(argument)) {
    const auto [file, tensor] = split_location(argument);
    if (!tensor.empty()) fail("say which of the op's tensors this is: {} NAME={}", option_, argument);
    for (Entry& entry : open(file, std::filesystem::path(file).stem())) unnamed_.push_back(std::move(entry));
    return;
  }
  const std::string name = argument.substr(0, equals);
  if (named_.contains(name) || has_raw(name)) fail("{} gives {} twice", option_, name);
  const auto [file, tensor] = split_location(expand_home(argument.substr(equals + 1)));
  const std::vector<Entry> entries = open(file, name);
  if (has_raw(name)) return;
  const std::string wanted = tensor.empty() ? name : tensor.substr(tensor.starts_with('/') ? 1 : 0);
  std::optional<SuppliedTensor> found = pick(entries, wanted, name);
  if (!found && tensor.empty() && entries.size() == 1) found = supply(file, entries[0].tensor);
  if (!found) {
    Names held;
    for (const Entry& entry : entries) held.push_back(entry.tensor.name);
    fail("{} has no tensor '{}'; it holds {}. Choose one with {} {}={}:TENSOR", file, wanted, list_some(held),
         option_, name, file);
  }
  named_.emplace(name, std::move(*found));
}

std::optional<SuppliedTensor> TensorSources::pick(const std::vector<Entry>& entries,
                                                  const std::string& wanted, const std::string& name) const {
  // A tensor inside an HDF5 group answers to its last name, unless another has that name outright.
  for (const bool in_group : {false, true}) {
    std::optional<SuppliedTensor> found;
    Names origins;
    for (const Entry& entry : entries) {
      if (in_group ? !entry.tensor.name.ends_with("/" + wanted) : entry.tensor.name != wanted) continue;
      found = supply(entry.file, entry.tensor);
      origins.push_back(found->origin());
    }
    if (origins.size() > 1) {
      fail("{} could be any of {}; choose one, as in {} {}", name, list_some(origins), option_,
           shell_quote(name + "=" + origins.front()));
    }
    if (found) return found;
  }
  return std::nullopt;
}

std::optional<SuppliedTensor> TensorSources::find(const std::string& name) const {
  return named_.contains(name) ? named_.at(name) : pick(unnamed_, name, name);
}

std::optional<SuppliedTensor> TensorSources::lone_tensor() const {
  if (unnamed_.size() != 1) return std::nullopt;
  return supply(unnamed_[0].file, unnamed_[0].tensor);
}

std::optional<SuppliedTensor> TensorSources::find_raw(const Case& c, const TensorSpec& spec) const {
  const auto file = raw_files_.find(spec.name);
  if (file == raw_files_.end()) return std::nullopt;
  try {
    return SuppliedTensor(raw_tensor(file->second, spec.dtype, spec.shape), file->second);
  } catch (const Error& error) {
    c.reject(fmt::format("{} as {}", spec.name, error.what()));
  }
}

void TensorSources::check_none_misnamed(const Case& c, const SuppliedTensors& supplied) const {
  const TensorSpecs specs = c.tensors();
  for (const Entry& entry : unnamed_) {
    const std::string origin = origin_of(entry.file, entry.tensor);
    const std::string name = std::filesystem::path(entry.tensor.name).filename();
    if (std::any_of(specs.begin(), specs.end(), [&](const TensorSpec& spec) { return spec.name == name; }) ||
        std::any_of(supplied.begin(), supplied.end(),
                    [&](const auto& each) { return each.second.origin() == origin; }))
      continue;
    for (const TensorSpec& spec : specs) {
      // Any scalar has the shape of any other.
      if (!spec.is_output() || supplied.contains(spec.name) || count_elements(spec.shape) <= 1) continue;
      c.require(!has_like_shape(entry.tensor.shape, spec.shape),
                "the output {0} is in no file, but the unused {1} has its shape. Add {2} {3}, or leave {0} "
                "unchecked by naming each of the others as NAME=FILE",
                spec.name, origin, option_, shell_quote(spec.name + "=" + origin));
    }
  }
}

Names TensorSources::given_names() const {
  Names names;
  for (const auto& entry : named_) names.push_back(entry.first);
  for (const auto& entry : raw_files_) names.push_back(entry.first);
  return names;
}

Names TensorSources::file_names() const {
  Names names;
  for (const Entry& entry : unnamed_) names.push_back(entry.tensor.name);
  return names;
}

}  // namespace karat
