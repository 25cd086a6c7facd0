#include "tools/peers/vendor.h"

#include <array>

const karat_backend* karat_get_backend() {
  static const std::array kKernels = {karat::vendor::cublaslt_gemm(), karat::vendor::cublas_getrf(),
                                      karat::vendor::cublas_geqrf()};
  static const std::string kVersions = "cuBLASLt " + std::to_string(cublasLtGetVersion());
  static const karat_backend kBackend = {.abi_version = KARAT_ABI_VERSION,
                                         .device = KARAT_DEVICE_CUDA,
                                         .kernels = kKernels.data(),
                                         .num_kernels = kKernels.size(),
                                         .versions = kVersions.c_str()};
  return &kBackend;
}
