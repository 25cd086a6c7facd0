#include "tools/cli/own_ops.h"

#include <dlfcn.h>

#include <filesystem>

#include "reference/include/karat/own_op.h"
#include "reference/ops/catalogue.h"

namespace karat {
namespace {

std::vector<Op> read_declarations(const std::filesystem::path& file) {
  if (!is_regular_file(file)) fail("no such file");
  // Lazily, so that a library for another version gets as far as saying so.
  void* library = dlopen(file.c_str(), RTLD_LAZY);
  if (library == nullptr) fail("{}", dlerror());
  const auto* version = static_cast<const char*>(dlsym(library, "karat_own_ops_version"));
  auto* declare = reinterpret_cast<void (*)(std::vector<Op>&)>(dlsym(library, "karat_declare_ops"));
  if (version == nullptr || declare == nullptr)
    fail("it does not export karat_declare_ops, which karat/own_op.h declares");
  if (std::string_view(version) != KARAT_VERSION)
    fail("it was built for karat {}, and this is {}; rebuild it", version, KARAT_VERSION);
  const auto* layout = static_cast<const size_t*>(dlsym(library, "karat_own_ops_layout"));
  if (layout == nullptr || *layout != karat_own_ops_layout)
    fail("it was built with the headers of another build of karat {}; rebuild it", version);
  std::vector<Op> ops;
  declare(ops);
  if (ops.empty()) fail("it declares no ops");
  return ops;
}

bool is_filled(const Expectation& output) {
  if (output.kind != Expectation::Kind::bounded) return output.bits.shape() == output.shape;
  return std::ssize(output.value) == output.size() && std::ssize(output.bound) == output.size();
}

/// Turns the usual slips in a new reference into messages.
void guard_reference(Op& op) {
  if (!op.reference) return;
  op.reference = [reference = op.reference](const Case& c, const Tensors& inputs, const Model& model,
                                            Expected& expected) {
    try {
      reference(c, inputs, model, expected);
    } catch (const std::out_of_range& error) {
      c.require(false, "its reference asks for a tensor or an element that is not there ({})", error.what());
    }
    for (const auto& [name, output] : expected)
      c.require(is_filled(output), "its reference must call make_bounded or make_exact on the output {}",
                name);
  };
}

}  // namespace

void load_own_ops(const std::string& library) {
  try {
    for (Op& op : read_declarations(std::filesystem::absolute(library))) {
      guard_reference(op);
      register_op(std::move(op));
    }
  } catch (const std::exception& error) {
    fail("--own-ops {}: {}", library, error.what());
  }
}

}  // namespace karat
