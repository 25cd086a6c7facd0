#include "tools/harness/backend.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "reference/ops/catalogue.h"
#include "reference/ops/displaced.h"
#include "reference/ops/later_options.h"
#include "tools/harness/paths.h"
#include "tools/harness/python.h"

namespace karat {
namespace {

const Names kBuiltIn = {"cuda", "emulator", "vendor", "torch", "deepgemm", "liger", "flashinfer", "fla"};

constexpr int64_t kGibibyte = int64_t{1} << 30;
constexpr int64_t kPinningStep = int64_t{8} << 20;

std::filesystem::path find_file(const std::string& name) {
  if (is_python_peer(name)) return name;
  if (contains(kBuiltIn, name)) {
    std::filesystem::path library = install_root() / "lib" / ("libkarat_" + name + ".so");
    if (!exists(library))
      fail(
          "the {} backend was not built, which takes `make` and CUDA Toolkit 12.8 or later{}; pass --backend "
          "LIBRARY.so",
          name, name == "vendor" ? " with cuBLAS" : "");
    return library;
  }
  std::error_code ignored;
  if (std::filesystem::is_regular_file(name, ignored)) return std::filesystem::absolute(name);
  if (name.find_first_of("./") != std::string::npos) fail("backend {}: no such file", name);
  fail("unknown backend '{}'; {}, or the path of a library or a Python file", name, suggest(name, kBuiltIn));
}

Names worker_command(const std::string& name, const std::string& device) {
  if (python_host().is_worker()) return {};
  const std::string ordinal = device.empty() || device == "cpu" ? "0" : device;
  if (is_python_backend(name)) return python_command({"kernels", find_file(name), device});
  return {install_root() / "bin" / "karat-worker", find_file(name), ordinal};
}

/// To what the kernel names. `arguments` are those of a Python function.
void narrow_domain(KernelInfo& kernel, const std::string& arguments, const std::optional<Names>& named) {
  Filter known = kernel.domain;
  const Names left_out = keep_to_named_options(known, *kernel.op, split(arguments, ",="));
  if (!arguments.empty()) fit_to_arguments(kernel, split(arguments, ","), named);
  kernel.domain = kernel.domain & known;
  std::ranges::copy_if(left_out, std::back_inserter(kernel.never_varied),
                       [&](const std::string& name) { return !contains(kernel.never_varied, name); });
}

}  // namespace

Backend::Backend(const BackendOptions& options)
    : options_(options),
      kept_bytes_(std::max(round_up(2 * kGibibyte / options.lanes, kPinningStep), kPinningStep)),
      lane_bytes_(round_up(options.memory_limit_bytes, kGibibyte) + kGibibyte + kept_bytes_),
      memory_file_(python_host().is_worker() ? python_host().memory_file
                                             : memfd_create("karat", MFD_CLOEXEC)) {
  try {
    // The file is sparse: only what a case touches takes memory.
    const int64_t bytes = lane_bytes_ * options.lanes;
    void* memory = ftruncate(memory_file_, bytes) == 0 ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                                              MAP_SHARED | MAP_NORESERVE, memory_file_, 0)
                                                       : MAP_FAILED;
    if (memory == MAP_FAILED) {
      const int cause = errno;
      fail("cannot reserve {} of shared memory ({}); lower --memory-limit or --jobs, or raise `ulimit {}`",
           format_bytes(static_cast<double>(bytes)), std::strerror(cause), cause == EFBIG ? "-f" : "-v");
    }
    memory_ = static_cast<uint8_t*>(memory);
    for (int lane = options.lanes - 1; lane >= 0; --lane) free_lanes_.push_back(lane);

    const bool is_default = options.name.empty();
    try {
      load(!is_default ? options.name : options.device == "cpu" ? "emulator" : "cuda");
    } catch (const NoGpuError& error) {
      if (!is_default || !options.device.empty())
        throw NoGpuError(fmt::format("the {} backend needs a GPU: {}", name_, error.what()));
      load("emulator");
    }
  } catch (...) {
    release_memory();
    throw;
  }
}

Backend::~Backend() {
  sanitizers_.clear();
  workers_.clear();
  release_memory();
}

void Backend::release_memory() {
  if (memory_ != nullptr) munmap(memory_, lane_bytes_ * options_.lanes);
  close(memory_file_);
}

void Backend::load(const std::string& name) {
  name_ = name;
  const WorkerSettings settings = {.backend = name,
                                   .command = worker_command(name, options_.device),
                                   .outlives_errors = python_host().is_worker() || is_python_backend(name),
                                   .memory_file = memory_file_,
                                   .timeout_seconds = options_.timeout_seconds};
  workers_.clear();
  workers_.push_back(std::make_unique<WorkerProcess>(settings));
  const Names fields = workers_[0]->start();
  try {
    read_description(fields);
  } catch (const Error& error) {
    fail("backend {}: {}", name, error.what());
  }
  if (!options_.device.empty() && (options_.device == "cpu") == (device_ == KARAT_DEVICE_CUDA)) {
    fail("backend {} runs on {}, got --device {}", name, device_ == KARAT_DEVICE_CUDA ? "a GPU" : "the CPU",
         options_.device);
  }
  while (device_ != KARAT_DEVICE_CUDA && !settings.command.empty() && std::ssize(workers_) < options_.lanes)
    workers_.push_back(std::make_unique<WorkerProcess>(settings));

  if (options_.sanitizers.empty()) return;
  if (!is_gpu()) fail("--sanitize needs kernels on a GPU, and backend {} runs on the CPU", name);
  if (settings.command.empty())
    fail("--sanitize needs a worker process: give the kernels as --backend FILE.py");
  for (const std::string& tool : options_.sanitizers)
    sanitizers_.push_back(std::make_unique<Sanitizer>(tool, settings));
  note_ += fmt::format("{}each case also ran under {}", note_.empty() ? "" : "; ", join(options_.sanitizers));
}

void Backend::read_description(const Names& fields) {
  device_ = static_cast<karat_device>(std::stoi(fields.at(1)));
  device_name_ = fields.at(2);
  note_ = fields.at(3);
  versions_ = fields.at(4);
  files_ = split(fields.at(5), "\n");
  for (size_t at = 6; at + 4 < fields.size(); at += 5) {
    const Op* displaced = contains(kBuiltIn, name_) ? find_displaced_op(fields[at]) : nullptr;
    KernelInfo kernel = {.index = static_cast<int>(kernels_.size()),
                         .op = displaced != nullptr ? displaced : &find_op(fields[at]),
                         .name = fields[at + 1],
                         .where = fields[at + 2],
                         .domain = Filter::parse_domain(fields[at + 2]),
                         .overwrites = split(fields[at + 3], ", ")};
    kernel.domain.check_keys({kernel.op});
    narrow_domain(kernel, fields[at + 4], options_.named_attributes);
    for (const KernelInfo& earlier : kernels_) {
      if (earlier.op == kernel.op && earlier.name == kernel.name)
        fail("{} has two kernels named '{}'", kernel.op->name, kernel.name);
    }
    kernels_.push_back(kernel);
  }
}

Backend::Lane::Lane(Backend& backend) : backend_(backend) {
  std::unique_lock lock(backend.mutex_);
  backend.lane_freed_.wait(lock, [&] { return !backend.free_lanes_.empty(); });
  index_ = backend.free_lanes_.back();
  backend.free_lanes_.pop_back();
}

Backend::Lane::~Lane() {
  if (has_overflowed_) {
    fallocate(backend_.memory_file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              offset() + backend_.kept_bytes_, backend_.lane_bytes_ - backend_.kept_bytes_);
  }
  const std::scoped_lock lock(backend_.mutex_);
  backend_.free_lanes_.push_back(index_);
  backend_.lane_freed_.notify_one();
}

int64_t Backend::Lane::reserve(int64_t bytes) {
  constexpr int64_t kRequestBytes = round_up(sizeof(protocol::Request), 256);
  if (backend_.kept_bytes_ + bytes > backend_.lane_bytes_)
    fail("staging the case takes {}, which is over --memory-limit", format_bytes(static_cast<double>(bytes)));
  has_overflowed_ = kRequestBytes + bytes > backend_.kept_bytes_;
  // Pinning is slow, so the pinned part at least doubles when it grows.
  const auto wanted =
      static_cast<int64_t>(std::bit_ceil<uint64_t>(kRequestBytes + (has_overflowed_ ? 0 : bytes)));
  request().pinned_bytes = std::clamp(wanted, kPinningStep, backend_.kept_bytes_);
  return has_overflowed_ ? backend_.kept_bytes_ : kRequestBytes;
}

std::optional<Verdict> Backend::Lane::execute() {
  return backend_.workers_[index_ % backend_.workers_.size()]->execute(request(), offset());
}

std::optional<Verdict> Backend::Lane::sanitize() {
  std::optional<Verdict> obstacle;
  for (const std::unique_ptr<Sanitizer>& sanitizer : backend_.sanitizers_) {
    std::optional<Verdict> verdict = sanitizer->examine(request(), offset());
    if (verdict && verdict->failed()) return verdict;
    if (!obstacle) obstacle = std::move(verdict);
  }
  return obstacle;
}

}  // namespace karat
