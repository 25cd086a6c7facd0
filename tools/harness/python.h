// What is particular to kernels that are Python functions.
#pragma once

#include "tools/harness/backend.h"

namespace karat {

/// The files that a Python process hands over, in KARAT_HOST, when it starts this program. Each may be -1.
struct PythonHost {
  int ops_socket = -1;     ///< it computes the references of its own ops
  int worker_socket = -1;  ///< it is the worker
  int memory_file = -1;
  int console = -1;  ///< its standard error

  [[nodiscard]] bool is_worker() const { return worker_socket >= 0; }
};

const PythonHost& python_host();

/// Whether --backend NAME is a Python file or a Python peer.
bool is_python_backend(const std::string& name);
/// Whether it is one that comes with karat, as the package karat.NAME_backend.
bool is_python_peer(const std::string& name);
/// Runs karat._child with `arguments`, in the interpreter that KARAT_PYTHON names, else in python3.
Names python_command(const Names& arguments);

Names attributes_named(const Filter& filter);
/// Narrows a kernel's domain to what its function takes (worker/serve.h), apart from the `named` attributes.
/// Throws an Error for an argument that the op does not have.
void fit_to_arguments(KernelInfo& kernel, const Names& arguments, const std::optional<Names>& named);

}  // namespace karat
