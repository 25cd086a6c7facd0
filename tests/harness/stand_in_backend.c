/* An f32 `add` for the stand-in driver's GPU. It reports any STAND_IN_KERNEL_ERROR as its launch's error. */
#include <karat/backend.h>
#include <stdlib.h>

static karat_status run(const karat_kernel* self, const karat_call* call, karat_message* message) {
  (void)self;
  const char* error = getenv("STAND_IN_KERNEL_ERROR");
  if (error != NULL) return karat_say(message, KARAT_ERROR, error);
  const float* a = karat_find_tensor(call, "a")->data;
  const float* b = karat_find_tensor(call, "b")->data;
  float* y = karat_find_tensor(call, "y")->data;
  for (int64_t i = 0; i < karat_find_param(call, "n")->integer; ++i) y[i] = a[i] + b[i];
  return KARAT_OK;
}

__attribute__((visibility("default"))) const karat_backend* karat_get_backend(void) {
  static const karat_kernel kernel = {.op = "add", .name = "mine", .where = "dtype=f32 n<=4096", .run = run};
  static const karat_backend backend = {
      .abi_version = KARAT_ABI_VERSION, .device = KARAT_DEVICE_CUDA, .kernels = &kernel, .num_kernels = 1};
  return &backend;
}
