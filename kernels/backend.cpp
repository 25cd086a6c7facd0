// The golden kernels behind backend.h. Linked once with the CUDA runtime and once with the emulator's.
#include "karat/backend.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <deque>
#include <vector>

#include "karat/call.h"
#include "karat/kernels.h"

#ifdef KARAT_EMULATED
namespace karat::emulator {
/// For the emulator's runtime: the golden kernels rely on no order between lanes that PTX does not promise.
[[gnu::visibility("hidden")]] bool has_strict_lanes() { return true; }  // NOLINT(misc-use-internal-linkage)
}  // namespace karat::emulator
#endif

namespace karat::kernels {
namespace {

template <class Args>
constexpr bool kPrepares = requires(Args args) { args.steps = Steps::prepare; };

template <class Args, Steps kSteps = Steps::multiply>
karat_status run_call(const karat_kernel* self, const karat_call* raw, karat_message* message) {
  return report_errors(message, [&] {
    const Call call(*raw);
    Args args = Args::from(call);
    if constexpr (kPrepares<Args>) args.steps = kSteps;
    static_cast<const Kernel<Args>*>(self->context)->run(args, call.launch());
    return KARAT_OK;
  });
}

template <class Args>
karat_status plan_call(const karat_kernel* self, const karat_call* raw, karat_plan* plan,
                       karat_message* message) {
  return report_errors(message, [&] {
    const auto& kernel = *static_cast<const Kernel<Args>*>(self->context);
    const Call call(*raw);
    const Args args = Args::from(call);
    args.check();
    if (const char* reason = kernel.declines != nullptr ? kernel.declines(args) : nullptr) {
      return karat_say(message, KARAT_UNSUPPORTED, reason);
    }
    plan->workspace_bytes = workspace_bytes(kernel, args, call.launch());
    if constexpr (kPrepares<Args>) plan->prepare = run_call<Args, Steps::prepare>;
    return KARAT_OK;
  });
}

void add_terms(karat_kernel& kernel, std::string_view terms) {
  static std::deque<std::string> domains;
  kernel.where = domains.emplace_back(std::string(kernel.where).append(terms)).c_str();
}

#ifdef KARAT_EMULATED
/// A tensor-core kernel pays for a whole tile for each head or group, which on a CPU takes milliseconds. So
/// there it comes last in dispatch, and its domain leaves out the cases that have thousands.
void adapt_to_emulator(std::span<karat_kernel> kernels) {
  const auto is_scalar = [](const karat_kernel& kernel) {
    const std::string_view name = kernel.name;
    return !name.starts_with("hopper") && !name.starts_with("mma");
  };
  for (karat_kernel& kernel : std::ranges::stable_partition(kernels, is_scalar)) {
    const std::string_view op = kernel.op;
    const char* limits = op.starts_with("attention_")                             ? " b<=128 h<=128"
                         : op.ends_with("einsum") || op.ends_with("grouped_gemm") ? " g<=1024"
                                                                                  : "";
    add_terms(kernel, limits);
  }
}
#endif

template <class Args>
void add_kernels(std::vector<karat_kernel>& list, const char* op) {
  for (const Kernel<Args>& kernel : Args::kernels()) {
    list.push_back({.op = op,
                    .name = kernel.name,
                    .where = kernel.where,
                    .run = run_call<Args>,
                    .plan = plan_call<Args>,
                    .allow = kernel.allow,
                    .repeatable = kernel.repeatable ? 1 : 0,
                    .context = &kernel});
    if (std::string_view(kernel.where).find("options=") == std::string_view::npos)
      add_terms(list.back(), " options=all");
  }
#ifdef KARAT_EMULATED
  adapt_to_emulator(std::span(list).last(Args::kernels().size()));
#endif
}

std::vector<karat_kernel> all_kernels() {
  std::vector<karat_kernel> list;
#define KARAT_OP(name, Args) add_kernels<Args>(list, #name);
#include "list.inc"
#undef KARAT_OP
  return list;
}

}  // namespace
}  // namespace karat::kernels

const karat_backend* karat_get_backend() {
  static const std::vector<karat_kernel> kKernels = karat::kernels::all_kernels();
  static const std::string kVersions = "CUDA toolkit " + std::to_string(CUDART_VERSION / 1000) + "." +
                                       std::to_string(CUDART_VERSION % 1000 / 10);
  static const karat_backend kBackend = {
      .abi_version = KARAT_ABI_VERSION,
#ifdef KARAT_EMULATED
      .device = KARAT_DEVICE_EMULATED,
#else
      .device = KARAT_DEVICE_CUDA,
#endif
      .kernels = kKernels.data(),
      .num_kernels = static_cast<int32_t>(kKernels.size()),
      .versions = kVersions.c_str(),
  };
  return &kBackend;
}
