// The layout is described in docs/formats.md.
#include "golden/store.h"

#include <karat_version.h>

#include "golden/files/atomic_file.h"
#include "golden/files/byte_stream.h"
#include "golden/files/hdf5_file.h"
#include "reference/core/inputs.h"
#include "reference/ops/catalogue.h"

namespace karat {
namespace {

using hdf5::Node;

constexpr std::string_view kFormatName = "karat golden";
constexpr int64_t kFormatVersion = 1;
/// In the order of their enums.
constexpr std::array<std::string_view, 3> kKinds = {"bounded", "exact", "copied"};
constexpr std::array<std::string_view, 2> kOverflows = {"standard", "saturate"};

/// A reason not to read a file that is no fault of the file's.
class Refusal : public Error {
 public:
  using Error::Error;
};

std::string case_group(int64_t index) { return fmt::format("{:04}", index); }

/// The shape of an array with one entry per scalar that the Expectation describes.
Shape entry_shape(const Expectation& expected) {
  if (expected.is_sampled()) return {std::ssize(expected.sampled_rows), std::ssize(expected.sampled_cols)};
  Shape shape = expected.shape;
  if (is_complex(expected.dtype)) shape.push_back(2);
  return shape;
}

bool has_complex_value(const Expectation& expected) {
  return is_complex(expected.dtype) && !expected.is_sampled();
}

void write_tensors(const Node& group, const Tensors& tensors) {
  for (const auto& [name, tensor] : tensors) group.add_dataset(name, tensor);
}

void write_expectation(const Node& group, const Expectation& expected) {
  group.set_text("dtype", name_of(expected.dtype));
  group.set_text("kind", kKinds[static_cast<size_t>(expected.kind)]);
  group.set_text("overflow", kOverflows[static_cast<size_t>(expected.overflow)]);
  if (expected.is_sampled()) {
    group.set_real("magnitude_limit", expected.magnitude_limit);
    group.add_dataset("sampled_rows", DType::i64, {std::ssize(expected.sampled_rows)},
                      expected.sampled_rows.data());
    group.add_dataset("sampled_cols", DType::i64, {std::ssize(expected.sampled_cols)},
                      expected.sampled_cols.data());
  }
  const auto write_entries = [&](const char* name, DType dtype, const auto& entries) {
    if (std::ssize(entries) != expected.size())
      fail("{} has {} entries, not {}", name, entries.size(), expected.size());
    group.add_dataset(name, dtype, dtype == DType::c128 ? expected.shape : entry_shape(expected),
                      entries.data());
  };
  if (expected.kind == Expectation::Kind::bounded) {
    write_entries("value", has_complex_value(expected) ? DType::c128 : DType::f64, expected.value);
    write_entries("bound", DType::f64, expected.bound);
  } else {
    group.add_dataset("bits", expected.bits);
  }
  if (!expected.drift.empty()) write_entries("drift", DType::f64, expected.drift);
  if (!expected.sigma.empty()) write_entries("sigma", DType::f64, expected.sigma);
  if (!expected.state.empty()) write_entries("state", DType::u8, expected.state);
}

void write_case(const Node& group, const Golden& golden) {
  group.set_text("line", golden.c.line());
  group.set_integer("added", golden.added ? 1 : 0);
  write_tensors(group.add_group("inputs"), golden.inputs);
  const Node expected = group.add_group("expected");
  for (const auto& [name, expectation] : golden.expected)
    write_expectation(expected.add_group(name), expectation);
  if (!golden.failure) return;
  const Node failure = group.add_group("failure");
  failure.set_text("backend", golden.failure->backend);
  failure.set_text("kernel", golden.failure->kernel);
  failure.set_text("kind", golden.failure->kind);
  failure.set_text("message", golden.failure->message);
  write_tensors(group.add_group("outputs"), golden.failure->outputs);
}

/// Reads the cases of one file, which together have to fit in the memory limit.
class CaseReader {
 public:
  explicit CaseReader(int64_t memory_limit_bytes) : limit_bytes_(memory_limit_bytes) {}

  Golden read(const Node& group) {
    Golden golden{.c = parse_case(group.text("line")), .added = group.integer("added") != 0};
    if (group.has("failure")) {
      const Node failure = group.open("failure");
      golden.failure = {.backend = failure.text("backend"),
                        .kernel = failure.text("kernel"),
                        .kind = failure.text("kind"),
                        .message = failure.text("message")};
    }
    for (const TensorSpec& spec : golden.c.tensors()) {
      if (!spec.is_output()) {
        golden.inputs[spec.name] = read_tensor(group, "inputs/" + spec.name, spec.dtype, spec.shape);
        continue;
      }
      golden.expected[spec.name] = read_expectation(group.open("expected/" + spec.name), spec);
      if (golden.failure && group.open("outputs").has(spec.name)) {
        golden.failure->outputs[spec.name] =
            read_tensor(group, "outputs/" + spec.name, spec.dtype, spec.shape);
      }
    }
    validate_inputs(golden.c, golden.inputs);
    return golden;
  }

 private:
  /// Opens a dataset that has to be of this dtype and shape, and counts its bytes against the limit.
  Node admit(const Node& group, const std::string& name, DType dtype, const Shape& shape) {
    Node dataset = group.open(name);
    if (dataset.type().dtype != dtype || dataset.shape() != shape || !dataset.has_attribute("crc32")) {
      fail("{} must be {} {} with a checksum, got {} {}", name, name_of(dtype), format_shape(shape),
           dataset.type().name, format_shape(dataset.shape()));
    }
    used_bytes_ += static_cast<double>(count_elements(shape)) * element_bytes(dtype);
    if (used_bytes_ > static_cast<double>(limit_bytes_)) {
      throw Refusal(fmt::format("it needs at least {} of memory; the limit is {} (--memory-limit raises it)",
                                format_bytes(used_bytes_), format_bytes(static_cast<double>(limit_bytes_))));
    }
    return dataset;
  }

  Tensor read_tensor(const Node& group, const std::string& name, DType dtype, const Shape& shape) {
    const Node dataset = admit(group, name, dtype, shape);
    Tensor tensor(dtype, shape);
    dataset.read(bytes_of(tensor));
    return tensor;
  }

  template <class Vector>
  void read_array(Vector& array, const Node& group, const std::string& name, DType dtype,
                  const Shape& shape) {
    const Node dataset = admit(group, name, dtype, shape);
    const size_t bytes = count_elements(shape) * element_bytes(dtype);
    array.resize(bytes / sizeof array[0]);
    dataset.read({reinterpret_cast<uint8_t*>(array.data()), bytes});
  }

  std::vector<int64_t> read_sample(const Node& group, const std::string& name, int64_t extent) {
    std::vector<int64_t> indices;
    read_array(indices, group, name, DType::i64, {count_elements(group.open(name).shape())});
    if (indices.empty() || !std::is_sorted(indices.begin(), indices.end()) || indices.front() < 0 ||
        indices.back() >= extent) {
      fail("{} must be ascending indices below {}", name, extent);
    }
    return indices;
  }

  template <class Enum, size_t kCount>
  static Enum read_enum(const Node& group, const std::string& name,
                        const std::array<std::string_view, kCount>& words) {
    const auto found = std::find(words.begin(), words.end(), group.text(name));
    if (found == words.end()) fail("{} cannot be '{}'", name, group.text(name));
    return static_cast<Enum>(found - words.begin());
  }

  Expectation read_expectation(const Node& group, const TensorSpec& spec) {
    Expectation expected{.dtype = spec.dtype,
                         .shape = spec.shape,
                         .kind = read_enum<Expectation::Kind>(group, "kind", kKinds),
                         .overflow = read_enum<Overflow>(group, "overflow", kOverflows)};
    if (group.has("sampled_rows")) {
      expected.magnitude_limit = group.real("magnitude_limit");
      const int64_t rows = expected.size() / std::max<int64_t>(expected.cols(), 1);
      expected.sampled_cols = read_sample(group, "sampled_cols", expected.cols());
      expected.sampled_rows = read_sample(group, "sampled_rows", rows);
    }
    const Shape entries = entry_shape(expected);
    if (expected.kind == Expectation::Kind::bounded) {
      const bool as_complex = has_complex_value(expected);
      read_array(expected.value, group, "value", as_complex ? DType::c128 : DType::f64,
                 as_complex ? spec.shape : entries);
      read_array(expected.bound, group, "bound", DType::f64, entries);
    } else {
      expected.bits = read_tensor(group, "bits", spec.dtype, spec.shape);
    }
    if (group.has("drift") || group.has("sigma")) {
      read_array(expected.drift, group, "drift", DType::f64, entries);
      read_array(expected.sigma, group, "sigma", DType::f64, entries);
    }
    if (group.has("state")) read_array(expected.state, group, "state", DType::u8, entries);
    if (std::any_of(expected.state.begin(), expected.state.end(),
                    [](State s) { return s > State::bracketed; }))
      fail("{} has an unknown state", spec.name);
    return expected;
  }

  int64_t limit_bytes_;
  double used_bytes_ = 0;
};

bool may_be_added(const Node& root, const std::string& group) {
  try {
    return root.open(group).integer("added") != 0;
  } catch (const Error&) {
    return true;
  }
}

void read_cases(const Node& root, int64_t memory_limit_bytes, Salvage& salvage) {
  const int64_t count = root.integer("case_count");
  if (count < 0 || root.has(case_group(count)) || (count > 0 && !root.has(case_group(count - 1))))
    fail("it does not hold the {} cases that it counts", count);
  CaseReader reader(memory_limit_bytes);
  for (int64_t index = 0; index < count; ++index) {
    const std::string group = case_group(index);
    try {
      salvage.goldens.push_back(reader.read(root.open(group)));
    } catch (const Refusal&) {
      throw;
    } catch (const Error& error) {
      salvage.problems.push_back(fmt::format("case {}: {}", group, error.what()));
      salvage.may_lose_added = salvage.may_lose_added || may_be_added(root, group);
    }
  }
}

}  // namespace

bool is_golden_format(const Node& root) {
  if (root.text("format") != kFormatName) return false;
  const int64_t version = root.integer("format_version");
  if (version > kFormatVersion) {
    throw Refusal(
        fmt::format("it is in the newer format version {} (from karat {}); karat {} reads version {}",
                    version, root.text("karat_version"), KARAT_VERSION, kFormatVersion));
  }
  if (version < 1) fail("there is no format version {}", version);
  return true;
}

std::string only_case_line(const Node& root) {
  return root.integer("case_count") == 1 ? root.open(case_group(0)).text("line") : "";
}

Salvage salvage_goldens(const std::filesystem::path& file, int64_t memory_limit_bytes) {
  check_readable(file);
  Salvage salvage;
  try {
    const hdf5::File root(file);
    if (!is_golden_format(root)) fail("it has no format attribute that says '{}'", kFormatName);
    read_cases(root, memory_limit_bytes, salvage);
  } catch (const Refusal& refusal) {
    fail("cannot read {}: {}", file.string(), refusal.what());
  } catch (const Error& error) {
    salvage.problems.emplace_back(error.what());
    salvage.may_lose_added = true;
  }
  return salvage;
}

std::vector<Golden> read_goldens(const std::filesystem::path& file, int64_t memory_limit_bytes) {
  Salvage salvage = salvage_goldens(file, memory_limit_bytes);
  if (!salvage.problems.empty())
    fail("{} is damaged or is not a golden file: {}", file.string(), salvage.problems.front());
  return std::move(salvage.goldens);
}

void write_goldens(const std::filesystem::path& file, const std::vector<Golden>& goldens) {
  std::string image;
  try {
    image = hdf5::make_file([&](const Node& root) {
      root.set_text("format", kFormatName);
      root.set_integer("format_version", kFormatVersion);
      root.set_text("karat_version", KARAT_VERSION);
      root.set_integer("case_count", std::ssize(goldens));
      for (int64_t i = 0; i < std::ssize(goldens); ++i) write_case(root.add_group(case_group(i)), goldens[i]);
    });
  } catch (const Error& error) {
    fail("cannot write {}: {}", file.string(), error.what());
  }
  write_atomically(file, image);
}

}  // namespace karat
