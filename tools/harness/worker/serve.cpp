#include "tools/harness/worker/serve.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <map>
#include <thread>
#include <vector>

#include "tools/harness/worker/executor.h"

namespace karat::worker {
namespace {

/// How long a held stream waits for the kernel's launcher to return.
constexpr int kHoldMilliseconds = 1;
constexpr int kPythonHoldMilliseconds = 10;

void send_fields(int socket, const std::vector<std::string>& fields) {
  std::string text;
  for (const std::string& field : fields) text += field + '\0';
  const auto size = static_cast<int64_t>(text.size());
  send(socket, &size, sizeof size, MSG_NOSIGNAL);
  send(socket, text.data(), text.size(), MSG_NOSIGNAL);
}

std::vector<std::string> describe(const karat_backend& backend, const PythonHooks* python,
                                  const Device& device, const char* files) {
  const auto text = [](const char* optional) { return std::string(optional != nullptr ? optional : ""); };
  std::string note = text(backend.note);
  if (kUnmappedBytes < kWidestUnmappedBytes) {
    note += (note.empty() ? "" : "; ") + ("under `ulimit -v`, only " + std::to_string(kUnmappedBytes >> 20) +
                                          " MiB are unmapped on each side of a buffer");
  }
  std::vector<std::string> fields = {protocol::kReady,       std::to_string(backend.device),
                                     device.name(),          note,
                                     text(backend.versions), text(files)};
  for (int k = 0; k < backend.num_kernels; ++k) {
    const karat_kernel& kernel = backend.kernels[k];
    fields.insert(fields.end(), {kernel.op, kernel.name, text(kernel.where), text(kernel.overwrites),
                                 python != nullptr ? python->arguments[k] : ""});
  }
  return fields;
}

/// While it lives, a segmentation fault is noted in the request, and then handled as it was before.
class FaultReporter {
 public:
  explicit FaultReporter(Executor& executor) {
    static std::array<char, 1 << 16> handler_stack;
    reporter = &executor;
    const stack_t stack = {.ss_sp = handler_stack.data(), .ss_size = handler_stack.size()};
    sigaltstack(&stack, nullptr);
    struct sigaction action = {};
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    action.sa_sigaction = [](int signal, siginfo_t* info, void*) {
      if (Executor* current = reporter) current->report_fault(static_cast<const char*>(info->si_addr));
      sigaction(signal, &earlier, nullptr);
      raise(signal);
    };
    if (reporters++ == 0) sigaction(SIGSEGV, &action, &earlier);
  }
  FaultReporter(const FaultReporter&) = delete;
  FaultReporter& operator=(const FaultReporter&) = delete;
  ~FaultReporter() {
    reporter = nullptr;
    if (--reporters == 0) sigaction(SIGSEGV, &earlier, nullptr);
  }

 private:
  static inline std::atomic<Executor*> reporter = nullptr;
  static inline std::atomic<int> reporters = 0;
  static inline struct sigaction earlier = {};
};

/// The checker's memory file, mapped, with as much of each lane pinned as its requests have asked for.
class Lanes {
 public:
  Lanes(int file, Device& device) : device_(device) {
    struct stat status = {};
    fstat(file, &status);
    void* start = mmap(nullptr, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file, 0);
    if (start == MAP_FAILED)
      throw std::runtime_error(
          "cannot map the memory that it shares with karat; lower --memory-limit or --jobs");
    memory_ = {static_cast<char*>(start), status.st_size};
  }
  Lanes(const Lanes&) = delete;
  Lanes& operator=(const Lanes&) = delete;
  ~Lanes() {
    for (const auto& [lane, bytes] : pinned_) device_.unpin({lane, bytes});
    munmap(memory_.start, memory_.bytes);
  }

  protocol::Request& request_at(int64_t offset) {
    char* lane = memory_.start + offset;
    auto& request = *reinterpret_cast<protocol::Request*>(lane);
    if (int64_t& pinned = pinned_[lane]; pinned < request.pinned_bytes) {
      if (pinned > 0) device_.unpin({lane, pinned});
      pinned = request.pinned_bytes;
      device_.pin({lane, pinned});
    }
    return request;
  }

 private:
  Device& device_;
  Range memory_;
  std::map<char*, int64_t> pinned_;
};

void keep_heartbeat(const std::stop_token& stop, Executor& executor) {
  std::mutex mutex;
  std::condition_variable_any stopped;
  for (std::unique_lock lock(mutex);
       !stopped.wait_for(lock, stop, std::chrono::milliseconds(50), [&] { return stop.stop_requested(); });)
    executor.report_progress();
}

std::atomic<bool> is_serving = false;

/// Ends a worker that is loading, or is in a hung kernel, when the checker leaves.
void follow_checker() {
  pollfd checker = {.fd = protocol::kSocket, .events = POLLRDHUP};
  TEMP_FAILURE_RETRY(poll(&checker, 1, -1));
  if (is_serving)
    sleep(2);  // an idle worker leaves by itself, which lets profilers and sanitizers write their reports
  _exit(1);
}

void serve_on(Device& device, const karat_backend& backend, const PythonHooks* python,
              const Connection& connection) {
  const int socket = connection.socket;
  Lanes lanes(connection.memory_file, device);
  Executor executor(backend, python, device);
  const FaultReporter reporter(executor);
  const std::jthread heart(keep_heartbeat, std::ref(executor));
  is_serving = true;
  send_fields(socket, describe(backend, python, device, connection.files));
  for (int64_t offset = 0;
       TEMP_FAILURE_RETRY(recv(socket, &offset, sizeof offset, MSG_WAITALL)) == sizeof offset;) {
    executor.execute(lanes.request_at(offset));
    std::fflush(stdout);
    send(socket, &offset, sizeof offset, MSG_NOSIGNAL);
  }
}

}  // namespace

void become_worker() {
  const rlimit no_core_files = {0, 0};
  setrlimit(RLIMIT_CORE, &no_core_files);
  // Ctrl-C, `timeout` and batch systems signal every process of a job, which must not look like a kernel's
  // crash. Nor must a print to a closed pipe or a full log.
  sigset_t ignored;
  sigemptyset(&ignored);
  for (const int signal : {SIGINT, SIGTERM, SIGPIPE, SIGXFSZ}) {
    std::signal(signal, SIG_IGN);
    sigaddset(&ignored, signal);
  }
  pthread_sigmask(SIG_UNBLOCK, &ignored, nullptr);
  for (const int file : {protocol::kSocket, protocol::kMemory}) fcntl(file, F_SETFD, FD_CLOEXEC);
  std::thread(follow_checker).detach();
}

bool serve(const karat_backend& backend, const PythonHooks* python, const Connection& connection) {
  try {
    const auto device = backend.device == KARAT_DEVICE_CUDA
                            ? make_cuda_device(connection.ordinal, python != nullptr ? kPythonHoldMilliseconds
                                                                                     : kHoldMilliseconds)
                            : make_cpu_device(backend.device == KARAT_DEVICE_EMULATED);
    serve_on(*device, backend, python, connection);
    return true;
  } catch (const std::exception& error) {
    refuse(connection.socket, error);
  }
  return false;
}

void refuse(int socket, const std::string& reason, const std::string& message) {
  send_fields(socket, {reason, message});
}

void refuse(int socket, const std::exception& error) {
  const char* reason = dynamic_cast<const NoGpu*>(&error) != nullptr          ? protocol::kNoGpu
                       : dynamic_cast<const UnfitMachine*>(&error) != nullptr ? protocol::kUnfitMachine
                                                                              : protocol::kBroken;
  refuse(socket, reason, error.what());
}

}  // namespace karat::worker
