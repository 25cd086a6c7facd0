// One case on one backend, with everything but its addresses worked out, to run many times from any thread.
#pragma once

#include <forward_list>
#include <mutex>
#include <span>

#include "karat/backend.h"
#include "reference/core/op.h"

namespace karat {

/// What one kernel says about a call.
struct KernelPlan {
  const karat_kernel* kernel = nullptr;
  bool accepts = false;
  karat_plan plan{};
  karat_message reason{};
};

/// A param, by its place among the op's, and another value for it.
struct ParamChange {
  size_t param;
  Value value;
};

class PreparedCall {
 public:
  /// A workspace may have any alignment if it is this much larger than the kernel needs.
  static constexpr size_t kWorkspaceAlignment = 256;

  /// Throws Error.
  PreparedCall(const karat_backend& backend, Case c);
  PreparedCall(const PreparedCall&) = delete;
  PreparedCall& operator=(const PreparedCall&) = delete;

  [[nodiscard]] const Case& c() const { return case_; }
  [[nodiscard]] const TensorSpecs& specs() const { return specs_; }

  /// Each kernel's answer, in order of preference, for tensors at the case's offsets. Throws Error.
  [[nodiscard]] std::vector<KernelPlan> plans() const;

  /// Queues the first kernel that accepts the call, and returns 0. If `workspace` is too small for that
  /// kernel, returns the size to come back with instead. There is one address per tensor of the case. Throws
  /// Error.
  [[nodiscard]] size_t launch(void* const* addresses, void* stream, std::span<char> workspace) const;

 private:
  friend class SizedCall;

  struct Choice {
    const karat_kernel* kernel = nullptr;
    karat_plan plan{};
  };

  [[nodiscard]] karat_call call_on(const std::vector<karat_tensor>& tensors, void* stream) const;
  [[nodiscard]] std::vector<karat_tensor> tensors_at(void* const* addresses) const;
  void check_contents(std::span<const ParamChange> changes, const std::vector<karat_tensor>& tensors) const;
  [[nodiscard]] Choice choose(const karat_call& call) const;
  [[nodiscard]] size_t run(const Choice& chosen, karat_call call, std::span<char> workspace) const;
  [[nodiscard]] KernelPlan ask(const karat_kernel& kernel, const karat_call& call) const;

  Case case_;
  TensorSpecs specs_;
  /// On the CPU that waits for no device. The ops of the first release never did, and so do not.
  bool checks_contents_;
  std::vector<const karat_kernel*> kernels_;
  /// These two own what `params_` and `tensors_` point at.
  std::forward_list<std::string> texts_;
  std::vector<Shape> strides_;
  std::vector<karat_param> params_;
  std::vector<karat_tensor> tensors_;
};

/// A prepared call at its own size or another, for a caller that keeps to one device, so that aligned tensors
/// always get the same kernel. Thousands may be made, so it holds only what differs.
class SizedCall {
 public:
  /// `like` has to outlive it. `placements`, if any, has each tensor's shape and strides in turn.
  explicit SizedCall(const PreparedCall& like, std::vector<ParamChange> changes = {}, Shape placements = {})
      : like_(like), changes_(std::move(changes)), placements_(std::move(placements)) {}

  /// Throws Error if the inputs, which these addresses have on the host, break a rule on their contents.
  void check_contents(void* const* addresses) const;

  /// As PreparedCall::launch. `state` has words such as seed=7, for attributes that change neither a shape
  /// nor the kernel.
  [[nodiscard]] size_t launch(void* const* addresses, void* stream, std::span<char> workspace,
                              std::string_view state) const;

 private:
  [[nodiscard]] std::vector<karat_tensor> tensors_at(void* const* addresses) const;

  const PreparedCall& like_;
  std::vector<ParamChange> changes_;
  Shape placements_;
  mutable std::mutex choosing_;
  mutable PreparedCall::Choice for_aligned_;
};

}  // namespace karat
