// Tensors in a user's HDF5 file. Most such files have no checksums on their structure, and damage there can
// crash the library or make it loop, so a child process does the reading.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <sstream>

#include "golden/files/file_formats.h"
#include "golden/files/hdf5_file.h"
#include "golden/store.h"

namespace karat {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void run_child(int output, uint64_t bytes, const std::function<std::string()>& work) {
  constexpr rlim_t kSlowestBytesPerSecond = 2'000'000;
  const rlim_t seconds = 3 + bytes / kSlowestBytesPerSecond;
  const rlimit cpu_time = {.rlim_cur = seconds, .rlim_max = seconds};
  const rlimit no_core = {};
  setrlimit(RLIMIT_CPU, &cpu_time);
  setrlimit(RLIMIT_CORE, &no_core);
  close(STDERR_FILENO);
  std::string reply;
  int status = 0;
  try {
    reply = work();
  } catch (const std::exception& error) {
    reply = error.what();
    status = 1;
  }
  for (std::string_view rest = reply; !rest.empty();) {
    const ssize_t written = TEMP_FAILURE_RETRY(write(output, rest.data(), rest.size()));
    if (written < 0) _exit(2);
    rest.remove_prefix(written);
  }
  _exit(status);
}

/// What `work` returns or throws in a child process, whose time limit grows with `bytes`. `work` must use
/// neither OpenMP nor CUDA, which do not survive a fork.
std::string in_child(uint64_t bytes, const std::function<std::string()>& work) {
  std::array<int, 2> ends{};
  const pid_t child = pipe(ends.data()) == 0 ? fork() : -1;
  if (child < 0) fail("no process can be started to read it: {}", std::generic_category().message(errno));
  close(ends[child == 0 ? 0 : 1]);
  if (child == 0) run_child(ends[1], bytes, work);
  std::string reply;
  std::vector<char> piece(size_t{1} << 16);
  for (ssize_t size = 0; (size = TEMP_FAILURE_RETRY(read(ends[0], piece.data(), piece.size()))) > 0;)
    reply.append(piece.data(), size);
  close(ends[0]);
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  if (WIFEXITED(status) && WEXITSTATUS(status) == 1) throw Error(reply);
  if (status != 0) fail("it is damaged: the HDF5 library crashes or hangs on it");
  return reply;
}

/// MATLAB writes an array's axes in reverse, so that HDF5's row-major order is its own column-major one.
StoredTensor describe_matlab(const hdf5::Node& dataset) {
  StoredTensor tensor = {.type = dataset.type(), .shape = dataset.shape()};
  std::reverse(tensor.shape.begin(), tensor.shape.end());
  if (dataset.text("MATLAB_class") == "logical")
    tensor.type = StoredType::of(StoredType::Kind::boolean, tensor.type.bytes);
  if (dataset.text("MATLAB_class") == "char") tensor.type = StoredType::other("text");
  if (dataset.has_attribute("MATLAB_empty"))
    tensor.obstacle = "it is an empty MATLAB array, which holds its shape alone";
  return tensor;
}

/// The case line, then per dataset its path, obstacle, order, type name, kind, width and shape. Each field
/// ends in a zero byte.
std::string table_of_contents(const fs::path& file) {
  const hdf5::File root(file);
  const bool is_golden = is_golden_format(root);
  std::string table = (is_golden ? only_case_line(root) : "") + '\0';
  for (const auto& [path, obstacle] : root.datasets()) {
    if (is_golden && path.find("/expected/") != std::string::npos) continue;
    StoredTensor tensor = {.obstacle = obstacle};
    bool is_matlab = false;
    if (obstacle.empty()) {
      const hdf5::Node dataset = root.open(path);
      is_matlab = dataset.has_attribute("MATLAB_class");
      tensor = is_matlab ? describe_matlab(dataset)
                         : StoredTensor{.type = dataset.type(), .shape = dataset.shape()};
    }
    const StoredType& type = tensor.type;
    for (const std::string& field :
         {path, tensor.obstacle, std::string(is_matlab ? "F" : "C"), type.name,
          std::to_string(static_cast<int>(type.kind)), std::to_string(type.bytes), join(tensor.shape)}) {
      table += field + '\0';
    }
  }
  return table;
}

void read_dataset(const fs::path& file, const std::string& path, std::span<uint8_t> bytes) {
  const std::string reply = in_child(bytes.size() + fs::file_size(file), [&] {
    std::string elements(bytes.size(), '\0');
    hdf5::File(file).open(path).read({reinterpret_cast<uint8_t*>(elements.data()), elements.size()});
    return elements;
  });
  if (reply.size() != bytes.size()) fail("{} of its {} bytes could be read", reply.size(), bytes.size());
  std::copy(reply.begin(), reply.end(), bytes.begin());
}

}  // namespace

TensorFile list_hdf5(const fs::path& file) {
  std::istringstream table(in_child(fs::file_size(file), [&] { return table_of_contents(file); }));
  const auto next_field = [&] {
    std::string field;
    std::getline(table, field, '\0');
    return field;
  };
  TensorFile contents{.case_line = next_field()};
  for (std::string path = next_field(); !path.empty(); path = next_field()) {
    StoredTensor& tensor = contents.tensors.emplace_back(StoredTensor{.name = path});
    tensor.obstacle = next_field();
    const bool is_column_major = next_field() == "F";
    tensor.type.name = next_field();
    tensor.type.kind = static_cast<StoredType::Kind>(std::stoi(next_field()));
    tensor.type.bytes = std::stoi(next_field());
    tensor.type.dtype = parse_dtype(tensor.type.name);
    for (const std::string& extent : split(next_field(), ",")) tensor.shape.push_back(std::stoll(extent));
    tensor.read = [=, shape = tensor.shape, width = tensor.type.bytes](std::span<uint8_t> bytes) {
      read_dataset(file, path, bytes);
      if (is_column_major) to_row_major(bytes, shape, width);
    };
  }
  return contents;
}

std::string make_hdf5(const Tensors& tensors) {
  return hdf5::make_file([&](const hdf5::Node& root) {
    for (const auto& [name, tensor] : tensors) root.add_dataset(name, tensor);
  });
}

}  // namespace karat
