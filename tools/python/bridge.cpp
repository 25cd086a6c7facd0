// The C functions that the Python package calls through ctypes.
#include <algorithm>

#include "tools/harness/worker/serve.h"

namespace {

/// A tensor's description that outlives the call. It does not own the elements.
struct Export {
  DLManagedTensor managed;
  std::array<int64_t, karat::protocol::kMaxRank> shape;
  std::array<int64_t, karat::protocol::kMaxRank> strides;
};

}  // namespace

extern "C" {

void karat_become_worker() { karat::worker::become_worker(); }

void karat_serve(const karat_backend* backend, const karat::worker::PythonHooks* hooks,
                 const karat::worker::Connection* connection) {
  karat::worker::serve(*backend, hooks, *connection);
}

void karat_refuse(int socket, bool lacks_gpu, const char* message) {
  karat::worker::refuse(socket, lacks_gpu ? karat::protocol::kNoGpu : karat::protocol::kBroken, message);
}

/// For a DLPack capsule, whose consumer calls the deleter.
DLManagedTensor* karat_export(const DLTensor* tensor) {
  auto* made = new Export{.managed = {.dl_tensor = *tensor}};
  std::copy_n(tensor->shape, tensor->ndim, made->shape.begin());
  std::copy_n(tensor->strides, tensor->ndim, made->strides.begin());
  made->managed.dl_tensor.shape = made->shape.data();
  made->managed.dl_tensor.strides = made->strides.data();
  made->managed.manager_ctx = made;
  made->managed.deleter = [](DLManagedTensor* self) { delete static_cast<Export*>(self->manager_ctx); };
  return &made->managed;
}
}
