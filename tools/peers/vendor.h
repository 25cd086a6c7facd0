// The `vendor` backend: NVIDIA's libraries as peers in benchmarks and as the proof against false alarms.
#pragma once

#include <cublasLt.h>

#include <string>

#include "karat/call.h"

namespace karat::vendor {

karat_kernel cublaslt_gemm();
karat_kernel cublas_getrf();
karat_kernel cublas_geqrf();

inline void check(cublasStatus_t status, const char* what) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw kernels::Error(std::string(what) + ": " + cublasLtGetStatusString(status));
}

}  // namespace karat::vendor
