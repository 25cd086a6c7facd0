// karat-worker LIBRARY DEVICE: loads one backend and runs its kernels for the karat process that started it.
#include <dlfcn.h>

#include <cstdio>
#include <stdexcept>

#include "tools/harness/worker/serve.h"

namespace {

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

}  // namespace

int main(int argc, char** argv) {
  using namespace karat::worker;
  if (argc != 3) {
    std::fputs("karat starts this program by itself; see karat --help\n", stderr);
    return 2;
  }
  try {
    become_worker();
    return serve(load_backend(argv[1]), nullptr, {.ordinal = std::stoi(argv[2])}) ? 0 : 1;
  } catch (const std::exception& error) {
    refuse(karat::protocol::kSocket, karat::protocol::kBroken, error.what());
    return 1;
  }
}
