// karat-worker LIBRARY DEVICE: loads one backend and runs its kernels for the karat process that started it.
#include <dlfcn.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <set>
#include <thread>
#include <vector>

#include "tools/harness/worker/executor.h"

namespace karat::worker {
namespace {

using protocol::kSocket;

void send_fields(const std::vector<std::string>& fields) {
  std::string text;
  for (const std::string& field : fields) text += field + '\0';
  const auto size = static_cast<int64_t>(text.size());
  send(kSocket, &size, sizeof size, MSG_NOSIGNAL);
  send(kSocket, text.data(), text.size(), MSG_NOSIGNAL);
}

const karat_backend& load_backend(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  auto* get_backend = reinterpret_cast<decltype(&karat_get_backend)>(dlsym(library, "karat_get_backend"));
  if (get_backend == nullptr)
    throw std::runtime_error("it does not export karat_get_backend, which karat/backend.h declares");
  const karat_backend* backend = get_backend();
  if (backend == nullptr) throw std::runtime_error("karat_get_backend returned null");
  if (backend->abi_version != KARAT_ABI_VERSION) {
    throw std::runtime_error("its ABI version must be " + std::to_string(KARAT_ABI_VERSION) + ", got " +
                             std::to_string(backend->abi_version));
  }
  if (backend->num_kernels <= 0 || backend->kernels == nullptr)
    throw std::runtime_error("it lists no kernels");
  for (int k = 0; k < backend->num_kernels; ++k) {
    const karat_kernel& kernel = backend->kernels[k];
    if (kernel.op == nullptr || kernel.name == nullptr || kernel.run == nullptr) {
      throw std::runtime_error("every kernel needs an op, a name and a run function; kernel " +
                               std::to_string(k) + " lacks one");
    }
  }
  return *backend;
}

std::vector<std::string> describe(const karat_backend& backend, const Device& device) {
  const auto text = [](const char* optional) { return std::string(optional != nullptr ? optional : ""); };
  std::vector<std::string> fields = {protocol::kReady, std::to_string(backend.device), device.name(),
                                     text(backend.note), text(backend.versions)};
  for (int k = 0; k < backend.num_kernels; ++k) {
    const karat_kernel& kernel = backend.kernels[k];
    fields.insert(fields.end(), {kernel.op, kernel.name, text(kernel.where), text(kernel.overwrites)});
  }
  return fields;
}

/// The handler notes where the fault was and returns; the access then repeats and ends the process.
void report_faults_to(Executor& executor) {
  static Executor* reporter = nullptr;
  static std::array<char, 1 << 16> handler_stack;
  reporter = &executor;
  const stack_t stack = {.ss_sp = handler_stack.data(), .ss_size = handler_stack.size()};
  sigaltstack(&stack, nullptr);
  struct sigaction action = {};
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESETHAND;
  action.sa_sigaction = [](int signal, siginfo_t* info, void*) {
    reporter->report_fault(static_cast<const char*>(info->si_addr));
    raise(signal);
  };
  sigaction(SIGSEGV, &action, nullptr);
}

/// Keeps the heartbeat going, and ends the process, hung kernel or not, if the checker dies during a request.
void watch(Executor& executor) {
  pollfd checker = {.fd = kSocket, .events = POLLRDHUP};
  while (poll(&checker, 1, 50) <= 0) executor.report_progress();
  sleep(2);  // an idle worker leaves by itself, which lets profilers and sanitizers write their reports
  _exit(1);
}

[[noreturn]] void serve(const karat_backend& backend, Device& device) {
  struct stat file = {};
  fstat(protocol::kMemory, &file);
  void* memory =
      mmap(nullptr, file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, protocol::kMemory, 0);
  if (memory == MAP_FAILED) throw std::runtime_error("cannot map the memory that it shares with karat");
  Executor executor(backend, device);
  report_faults_to(executor);
  std::thread(watch, std::ref(executor)).detach();
  send_fields(describe(backend, device));

  std::set<int64_t> pinned_lanes;
  for (int64_t offset = 0; recv(kSocket, &offset, sizeof offset, MSG_WAITALL) == sizeof offset;) {
    char* lane = static_cast<char*>(memory) + offset;
    if (pinned_lanes.insert(offset).second) device.pin({lane, protocol::kPinnedBytes});
    executor.execute(*reinterpret_cast<protocol::Request*>(lane));
    std::fflush(stdout);
    send(kSocket, &offset, sizeof offset, MSG_NOSIGNAL);
  }
  std::exit(0);
}

}  // namespace
}  // namespace karat::worker

int main(int argc, char** argv) {
  using namespace karat::worker;
  if (argc != 3) {
    std::fputs("karat starts this program by itself; see karat --help\n", stderr);
    return 2;
  }
  const rlimit no_core_files = {0, 0};
  setrlimit(RLIMIT_CORE, &no_core_files);
  std::signal(SIGINT, SIG_IGN);  // Ctrl-C is for the checker, and must not look like a kernel's crash
  try {
    const karat_backend& backend = load_backend(argv[1]);
    const auto device = backend.device == KARAT_DEVICE_CUDA
                            ? make_cuda_device(std::stoi(argv[2]))
                            : make_cpu_device(backend.device == KARAT_DEVICE_EMULATED);
    serve(backend, *device);
  } catch (const NoGpu& error) {
    send_fields({karat::protocol::kNoGpu, error.what()});
  } catch (const std::exception& error) {
    send_fields({karat::protocol::kBroken, error.what()});
  }
  return 1;
}
