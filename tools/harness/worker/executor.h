// Carries out one Request: places the buffers, calls the kernel and brings the buffers back.
#pragma once

#include "tools/harness/worker/mappings.h"
#include "tools/harness/worker/serve.h"

namespace karat::worker {

class Executor {
 public:
  Executor(const karat_backend& backend, const PythonHooks* python, Device& device)
      : backend_(backend), python_(python), device_(device), mappings_(device) {}

  /// `request` starts its lane. Sets its status; after a device fault the process is of no further use.
  void execute(protocol::Request& request);

  /// For the watchdog thread: raises the heartbeat unless the kernel alone is keeping the worker waiting.
  void report_progress();
  /// For a signal handler: notes the buffer whose unmapped surroundings hold `address`.
  void report_fault(const char* address);

 private:
  struct Call {
    std::array<karat_param, protocol::kMaxParams> params;
    std::array<karat_tensor, protocol::kMaxTensors> tensors;
    std::array<char*, protocol::kMaxTensors> buffers;
    uint64_t seed = 0;
    karat_call call;
    decltype(karat_plan::prepare) prepare = nullptr;
  };

  char* place(int slot, int64_t bytes, int run);
  void set_up(Call& call, int run);
  void call_step(decltype(karat_kernel::run) step, const Call& call);
  /// The kernel's `prepare`, if it has one, and then its `run`.
  void run_kernel(const Call& call);
  void run_and_collect(const Call& call);
  enum class Transfer : uint8_t { upload, upload_other_inputs, download };
  void transfer(const Call& call, int run, Transfer direction);
  void transfer_copies(const protocol::Image& image, char* on_device, char* in_lane, bool is_upload);
  void poison_workspace(const Call& call, int run);
  void fetch_workspace_guards(const Call& call, int run);
  bool capture(const std::function<void()>& queue);
  bool rehearse(const Call& call);
  void check(int run);
  void time();
  void find_stream();

  const karat_backend& backend_;
  const PythonHooks* python_;
  Device& device_;
  std::atomic<protocol::Request*> request_ = nullptr;
  std::atomic<bool> kernel_is_running_ = false;
  Mappings mappings_;
  bool runs_overlap_ = false;  ///< the two runs of the case may have bytes of a range in common
};

}  // namespace karat::worker
