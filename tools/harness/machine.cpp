#include "tools/harness/machine.h"

#include <algorithm>
#include <array>

namespace karat {
namespace {

/// The worker gives a CUDA error's number. A kernel passes on the runtime's text, or the end of its name.
struct CudaFault {
  int code;
  const char* text;
  const char* name;
  const char* remedy;
};

constexpr const char* kNewerDriver =
    "update the NVIDIA driver, or build with a CUDA toolkit that it supports";
constexpr const char* kBrokenHardware =
    "the hardware is at fault; have the GPU reset, or choose another with --device";

constexpr std::array<CudaFault, 9> kFaults = {{
    {35, "driver version is insufficient", "ErrorInsufficientDriver", kNewerDriver},
    {46, "busy or unavailable", "ErrorDevicesUnavailable",
     "in the exclusive-process compute mode a GPU serves one process at a time, and `bench --peer` needs "
     "two; "
     "end the other process, start MPS, or have the mode changed with `nvidia-smi -c DEFAULT`"},
    {209, "no kernel image is available", "ErrorNoKernelImageForDevice",
     "the backend has no code for this GPU; build it for the compute capability that `nvidia-smi "
     "--query-gpu=compute_cap --format=csv` prints"},
    {214, "uncorrectable ECC error", "ErrorECCUncorrectable", kBrokenHardware},
    {220, "uncorrectable NVLink error", "ErrorNvlinkUncorrectable", kBrokenHardware},
    {222, "compiled with an unsupported toolchain", "ErrorUnsupportedPtxVersion", kNewerDriver},
    {802, "system not yet initialized", "ErrorSystemNotReady",
     "start nvidia-fabricmanager, in the driver's own version"},
    {803, "unsupported display driver / cuda driver", "ErrorSystemDriverMismatch",
     "libcuda and the kernel module differ; reboot after a driver update, and keep other copies of libcuda "
     "off "
     "LD_LIBRARY_PATH"},
    {804, "forward compatibility was attempted", "ErrorCompatNotSupportedOnDevice",
     "take the cuda-compat folder off LD_LIBRARY_PATH, or update the NVIDIA driver"},
}};

const CudaFault* find_fault(const std::string& message) {
  const auto has = [&](const std::string& words) { return message.find(words) != std::string::npos; };
  const auto* found = std::find_if(kFaults.begin(), kFaults.end(), [&](const CudaFault& fault) {
    return has(fmt::format("(CUDA error {})", fault.code)) || has(fault.text) || has(fault.name);
  });
  return found == kFaults.end() ? nullptr : found;
}

std::string with_remedy(const std::string& cause) {
  const CudaFault* fault = find_fault(cause);
  return fmt::format("this machine cannot run the kernels: {}\n{}", cause,
                     fault != nullptr ? fault->remedy
                                      : "`nvidia-smi` may say more, and --device cpu checks without the GPU");
}

}  // namespace

MachineError::MachineError(const std::string& cause) : Error(with_remedy(cause)) {}

bool is_machine_fault(const std::string& message) { return find_fault(message) != nullptr; }

}  // namespace karat
