// The `vendor` backend: NVIDIA's libraries as peers in benchmarks and as the proof against false alarms.
#pragma once

#include <cublasLt.h>
#include <cublas_v2.h>

#include <string>
#include <vector>

#include "karat/call.h"

namespace karat::vendor {

std::vector<karat_kernel> cublaslt_products();
karat_kernel cublas_getrf();
karat_kernel cublas_geqrf();

inline void check(cublasStatus_t status, const char* what) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw kernels::Error(std::string(what) + ": " + cublasLtGetStatusString(status));
}

inline cublasHandle_t cublas_library() {
  static cublasHandle_t handle = nullptr;
  if (handle == nullptr) check(cublasCreate(&handle), "cublasCreate");
  return handle;
}

}  // namespace karat::vendor
