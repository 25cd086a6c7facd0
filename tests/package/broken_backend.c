/* A correct f32 `add` on the CPU, in a library that each macro spoils in one way. */
#include <karat/backend.h>

#ifndef ABI
#define ABI KARAT_ABI_VERSION
#endif
#ifndef OP
#define OP "add"
#endif
#ifndef WHERE
#define WHERE "dtype=f32"
#endif
#ifndef ALLOW
#define ALLOW NULL
#endif

#ifdef OWN_OPS_VERSION
const char karat_own_ops_version[] = OWN_OPS_VERSION;
void karat_declare_ops(void* ops) {}
#endif

void never_defined(void);

static karat_status run(const karat_kernel* self, const karat_call* call, karat_message* message) {
#ifdef UNDEFINED_SYMBOL
  never_defined();
#endif
  const float* a = karat_find_tensor(call, "a")->data;
  const float* b = karat_find_tensor(call, "b")->data;
  float* y = karat_find_tensor(call, "y")->data;
  for (int64_t i = 0; i < karat_find_param(call, "n")->integer; ++i) y[i] = a[i] + b[i];
  return KARAT_OK;
}

const karat_backend* karat_get_backend(void) {
  static const karat_kernel kernel = {.op = OP, .name = "mine", .where = WHERE, .run = run, .allow = ALLOW};
  static const karat_backend backend = {
      .abi_version = ABI, .device = KARAT_DEVICE_CPU, .kernels = &kernel, .num_kernels = 1};
  return &backend;
}
