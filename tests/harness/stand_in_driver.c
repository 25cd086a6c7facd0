/* A libcuda.so.1 whose one GPU is the host. It has what the worker calls, and launches nothing.
 *
 * STAND_IN_FAILS="cuInit 803" makes that function return that error; "cuCtxSynchronize 214 9" does so from
 * its ninth call on. STAND_IN_VERSION, STAND_IN_MAJOR and STAND_IN_MODE set the driver's CUDA version, the
 * compute capability and the compute mode. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static int setting(const char* name, int fallback) {
  const char* text = getenv(name);
  return text != NULL ? strtol(text, NULL, 10) : fallback;
}

static int status_of(const char* function) {
  static int calls;
  const char* text = getenv("STAND_IN_FAILS");
  const size_t length = strlen(function);
  if (text == NULL || strncmp(text, function, length) != 0 || text[length] != ' ') return 0;
  char* rest = NULL;
  const int status = strtol(text + length, &rest, 10);
  return ++calls >= strtol(rest, NULL, 10) ? status : 0;
}

#define DOES(function, parameters, work) \
  int function parameters {              \
    work;                                \
    return status_of(#function);         \
  }
#define SUCCEEDS(function) DOES(function, (), )
#define IS_UNSUPPORTED(function) DOES(function, (), return 801)
#define COPIES(function) DOES(function, (void* to, const void* from, size_t bytes), memcpy(to, from, bytes))

// clang-format off
DOES(cuGetErrorString, (int status, const char** text), *text = status != 0 ? "stand-in error" : "no error")
DOES(cuDriverGetVersion, (int* version), *version = setting("STAND_IN_VERSION", 99000))
DOES(cuDeviceGetCount, (int* count), *count = 1)
DOES(cuDeviceGetName, (char* name), strcpy(name, "Stand-in GPU"))
DOES(cuDeviceGetAttribute, (int* value, int which),
     *value = which == 75 ? setting("STAND_IN_MAJOR", 9) : which == 20 ? setting("STAND_IN_MODE", 0) : 0)
DOES(cuMemGetAllocationGranularity, (size_t* bytes), *bytes = 2 << 20)
DOES(cuMemGetInfo_v2, (size_t* unused, size_t* total), *unused = *total = 0)
DOES(cuMemAddressReserve, (void** start, size_t bytes),
     *start = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))
DOES(cuMemAddressFree, (void* start, size_t bytes), munmap(start, bytes))
DOES(cuMemSetAccess, (void* start, size_t bytes), mprotect(start, bytes, PROT_READ | PROT_WRITE))
DOES(cuMemHostAlloc, (void** start, size_t bytes), *start = malloc(bytes))
DOES(cuMemsetD8Async, (void* start, unsigned char value, size_t bytes), memset(start, value, bytes))
COPIES(cuMemcpyHtoDAsync_v2) COPIES(cuMemcpyDtoHAsync_v2) COPIES(cuMemcpyDtoDAsync_v2)
IS_UNSUPPORTED(cuMemHostRegister_v2) IS_UNSUPPORTED(cuMemHostGetDevicePointer_v2) IS_UNSUPPORTED(cuStreamEndCapture)
SUCCEEDS(cuInit) SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSynchronize)
SUCCEEDS(cuStreamCreate) SUCCEEDS(cuStreamQuery) SUCCEEDS(cuStreamSynchronize) SUCCEEDS(cuStreamBeginCapture_v2)
SUCCEEDS(cuEventCreate) SUCCEEDS(cuEventRecord) SUCCEEDS(cuEventElapsedTime)
SUCCEEDS(cuGraphInstantiateWithFlags) SUCCEEDS(cuGraphDestroy) SUCCEEDS(cuGraphExecDestroy) SUCCEEDS(cuGraphLaunch)
SUCCEEDS(cuMemCreate) SUCCEEDS(cuMemRelease) SUCCEEDS(cuMemMap) SUCCEEDS(cuMemUnmap) SUCCEEDS(cuMemHostUnregister)
SUCCEEDS(cuModuleLoadData) SUCCEEDS(cuModuleGetFunction) SUCCEEDS(cuLaunchKernel)
    // clang-format on
