// The arguments of --inputs and --outputs, and which tensor of which file each of an op's names stands for.
#pragma once

#include "golden/files/tensor_file.h"
#include "golden/supplied_tensor.h"

namespace karat {

class TensorSources {
 public:
  /// Opens each FILE, NAME=FILE or NAME=FILE:TENSOR. `option` is for messages. Throws Error.
  TensorSources(const Names& arguments, std::string option);

  /// Nothing if no file has it. Throws an Error if several do.
  [[nodiscard]] std::optional<SuppliedTensor> find(const std::string& name) const;
  /// The only tensor there is, unless an argument names it.
  [[nodiscard]] std::optional<SuppliedTensor> lone_tensor() const;

  /// A raw file says nothing of its dtype or shape, so `find` passes it over until the case is whole.
  [[nodiscard]] bool has_raw(const std::string& name) const { return raw_files_.contains(name); }
  [[nodiscard]] std::optional<SuppliedTensor> find_raw(const Case& c, const TensorSpec& spec) const;

  /// Throws an Error if `supplied` lacks an output while an unused tensor of a whole file has its shape.
  void check_none_misnamed(const Case& c, const SuppliedTensors& supplied) const;

  /// The names that arguments give with NAME=, or as that of a raw file.
  [[nodiscard]] Names given_names() const;
  /// The names of the tensors in the files that are given whole.
  [[nodiscard]] Names file_names() const;
  /// Those of the goldens and saved failures among the files.
  [[nodiscard]] const Names& case_lines() const { return case_lines_; }
  /// Whether there were no arguments.
  [[nodiscard]] bool empty() const { return empty_; }

 private:
  struct Entry {
    std::string file;
    StoredTensor tensor;
  };

  void add(const std::string& argument);
  /// A raw file has no entries, and is kept under `name`.
  std::vector<Entry> open(const std::string& file, const std::string& name);
  [[nodiscard]] std::optional<SuppliedTensor> pick(const std::vector<Entry>& entries,
                                                   const std::string& wanted, const std::string& name) const;

  std::string option_;
  bool empty_;
  SuppliedTensors named_;
  std::vector<Entry> unnamed_;
  std::map<std::string, std::string> raw_files_;
  Names case_lines_;
};

/// "a, b, c and 70 more".
std::string list_some(Names names);

}  // namespace karat
