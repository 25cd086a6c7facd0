/* The C interface between karat and a set of kernels. karat's own kernels use it too.
 *
 * A backend is a shared library that exports karat_get_backend. karat loads it in a worker process and calls
 * it from one thread. Within one ABI version, structs that karat fills may gain fields at their end. */
#ifndef KARAT_BACKEND_H
#define KARAT_BACKEND_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this header is plain C */
#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KARAT_ABI_VERSION 1

/* DLPack's type codes for narrow floats, which its older headers lack. tf32 crosses as f32. */
enum { KARAT_DL_E4M3 = 10, KARAT_DL_E5M2 = 12, KARAT_DL_E8M0 = 14, KARAT_DL_E2M1 = 17 };

/* `tensor.data` points at the first element, `tensor.byte_offset` is 0, and strides are always given, in
 * elements. */
typedef struct {
  const char* name;
  DLTensor tensor;
} karat_tensor;

/* A dim, an attribute or a `launch.*` hint. `text` is its spelling in a case line; numbers and flags (0 or 1)
 * also fill `integer` and `real`. */
typedef struct {
  const char* name;
  const char* text;
  int64_t integer;
  double real;
} karat_param;

typedef struct {
  const char* op;
  const karat_param* params;
  int32_t num_params;
  const karat_tensor* tensors; /* inputs, then outputs; absent optional inputs are left out */
  int32_t num_tensors;
  void* workspace; /* 256-byte aligned, with unspecified contents; null during `plan` */
  size_t workspace_bytes;
  void* stream; /* a cudaStream_t, a karat_emulated_stream*, or null on KARAT_DEVICE_CPU */
} karat_call;

/* Where `plan` and `run` say why they declined or failed. */
typedef struct {
  char text[512];
} karat_message;

typedef enum { KARAT_OK = 0, KARAT_UNSUPPORTED = 1, KARAT_ERROR = 2 } karat_status;

struct karat_kernel;

/* What a kernel says about one case. karat fills in the kernel's own declarations first. */
typedef struct {
  size_t workspace_bytes;
  const char* allow;
  int32_t repeatable;
  /* Optional: queues work that a model does once, such as repacking its weights into the workspace. It is
   * called like `run`, before it, whenever the inputs have changed. Benchmarks do not time it. */
  karat_status (*prepare)(const struct karat_kernel* self, const karat_call* call, karat_message* message);
} karat_plan;

typedef struct karat_kernel {
  const char* op;
  const char* name;
  /* The domain, as a filter. Unless it says more, tensors are dense, 16-byte aligned, non-empty and not
   * aliased. */
  const char* where;
  /* Queues the work on `call->stream` and need not wait for it. */
  karat_status (*run)(const struct karat_kernel* self, const karat_call* call, karat_message* message);
  /* Optional, called before `run` with the same addresses, whose contents it must not touch. It may decline
   * the case, and may take its time to compile. */
  karat_status (*plan)(const struct karat_kernel* self, const karat_call* call, karat_plan* plan,
                       karat_message* message);
  const char* allow;      /* allowances, separated by commas; may be null */
  const char* overwrites; /* inputs that the kernel may destroy, separated by commas; may be null */
  int32_t repeatable;     /* nonzero if the same inputs always give the same bits */
  const void* context;    /* the backend's own */
} karat_kernel;

typedef enum {
  KARAT_DEVICE_CUDA = 0,     /* device memory of the current primary context */
  KARAT_DEVICE_CPU = 1,      /* host memory; the work is done when `run` returns */
  KARAT_DEVICE_EMULATED = 2, /* host memory, with a karat_emulated_stream */
} karat_device;

typedef struct karat_emulated_stream {
  /* Call before each block of work. The inputs are in place once it has returned, and a kernel that keeps
   * calling it is slow, not hung. */
  void (*wait)(struct karat_emulated_stream* self);
  uint64_t seed; /* for the order of threads; it differs between runs */
} karat_emulated_stream;

typedef struct {
  uint32_t abi_version; /* KARAT_ABI_VERSION */
  karat_device device;
  /* Where several kernels support a case, all are checked and the first is benchmarked. */
  const karat_kernel* kernels;
  int32_t num_kernels;
  const char* note;     /* shown in summaries; may be null */
  const char* versions; /* of the libraries in use, for reports; may be null */
} karat_backend;

__attribute__((visibility("default"))) const karat_backend* karat_get_backend(void);

/* These return null when the call has no such name. */
static inline const DLTensor* karat_find_tensor(const karat_call* call, const char* name) {
  for (int32_t i = 0; i < call->num_tensors; ++i) {
    if (strcmp(call->tensors[i].name, name) == 0) return &call->tensors[i].tensor;
  }
  return NULL;
}

static inline const karat_param* karat_find_param(const karat_call* call, const char* name) {
  for (int32_t i = 0; i < call->num_params; ++i) {
    if (strcmp(call->params[i].name, name) == 0) return &call->params[i];
  }
  return NULL;
}

/* Copies as much of `text` as fits and returns `status`. */
static inline karat_status karat_say(karat_message* message, karat_status status, const char* text) {
  size_t length = strlen(text);
  if (length >= sizeof message->text) length = sizeof message->text - 1;
  memcpy(message->text, text, length);
  message->text[length] = '\0';
  return status;
}

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif
