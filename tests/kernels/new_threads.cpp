// A backend that makes each call of the golden kernels from a new thread, which has no CUDA context yet.
#include <dlfcn.h>

#include <filesystem>
#include <future>
#include <vector>

#include "karat/backend.h"

namespace {

/// From the folder of this library.
const karat_backend& golden_backend() {
  Dl_info own = {};
  dladdr(reinterpret_cast<void*>(&golden_backend), &own);
  const auto file = std::filesystem::path(own.dli_fname).replace_filename("libkarat_cuda.so");
  void* library = dlopen(file.c_str(), RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  return *reinterpret_cast<decltype(&karat_get_backend)>(dlsym(library, "karat_get_backend"))();
}

template <auto kFunction, class... Args>
karat_status in_new_thread(const karat_kernel* self, Args... args) {
  const auto* golden = static_cast<const karat_kernel*>(self->context);
  return std::async(std::launch::async, golden->*kFunction, golden, args...).get();
}

}  // namespace

const karat_backend* karat_get_backend() {
  static const karat_backend& golden = golden_backend();
  static karat_backend backend = golden;
  static std::vector<karat_kernel> kernels(golden.kernels, golden.kernels + golden.num_kernels);
  for (int i = 0; i < golden.num_kernels; ++i) {
    kernels[i].plan = in_new_thread<&karat_kernel::plan>;
    kernels[i].run = in_new_thread<&karat_kernel::run>;
    kernels[i].context = &golden.kernels[i];
  }
  backend.kernels = kernels.data();
  return &backend;
}
