// A case laid out in a lane, ready for any of a backend's kernels, and the inspection of what comes back.
#pragma once

#include "tools/harness/backend.h"
#include "tools/harness/image.h"

namespace karat {

/// The configuration that launch.config made an autotuner run.
struct Configuration {
  std::string autotuner;
  int64_t number;  ///< from 1
  int64_t count;
  std::string settings;
};

/// What one request brought back.
struct Execution {
  /// Set if the kernel declined, crashed, hung, or damaged memory; there are no outputs then.
  std::optional<Verdict> verdict;
  /// Per run. Under launch.copies, the last copy of those that have copies.
  std::vector<Tensors> outputs;
  std::string allow;
  Names omitted;  ///< outputs that a Python function did not produce, which are left out of `outputs`
  bool repeatable = false;
};

enum class Timing : uint8_t {
  cold,      ///< single calls, with L2 flushed before each
  in_graph,  ///< calls that follow each other in a CUDA graph; 0 if they cannot be captured
};

class StagedCase {
 public:
  /// Base addresses keep their offsets modulo `alignment` bytes.
  StagedCase(Backend& backend, const Case& c, const Tensors& inputs, int runs, int64_t alignment);

  /// For the requests that follow.
  void use_default_stream(bool is_default) { request_.on_default_stream = is_default; }
  /// For the emulator, which updates the copy that this returns.
  const karat_ptx_mutation& use_mutation(const karat_ptx_mutation& mutation) {
    request_.has_mutation = true;
    return request_.mutation = mutation;
  }
  /// Calls a kernel that has passed once more.
  protocol::StreamUse find_stream(const KernelInfo& kernel);
  /// Of the last request, even if the worker died over it.
  [[nodiscard]] std::vector<Configuration> configurations() const;

  /// Each `round` has its own order of the emulator's threads.
  Execution execute(const KernelInfo& kernel, bool inputs_arrive_late, int64_t round = 0);
  /// What --sanitize makes of the kernel that execute() has just run, if anything.
  std::optional<Verdict> sanitize();

  /// Microseconds of several calls. After a one-run execute(), while nothing else has used the backend.
  /// Throws Error.
  std::vector<double> time_kernel(const KernelInfo& kernel, Timing timing);
  /// The same for a device copy that moves so many bytes, counting reads and writes.
  std::vector<double> time_copy(double bytes, Timing timing);

 private:
  /// An input, an output, or an input and the output that aliases it.
  struct Buffer {
    Placement placement;
    const TensorSpec* input = nullptr;
    const TensorSpec* output = nullptr;

    [[nodiscard]] const std::string& name() const { return (output != nullptr ? output : input)->name; }
  };

  void describe_params();
  void describe_tensors();
  void stage_images(int64_t alignment);
  void add_copies(protocol::Image& image, const Buffer& buffer, int64_t alignment) const;
  void stage(const Tensors& inputs, int run, bool after) const;
  [[nodiscard]] ImageView view(size_t buffer, int run, bool after) const;
  std::optional<Verdict> send(protocol::Task task, int kernel);
  std::optional<Verdict> inspect(size_t buffer, int run, const KernelInfo& kernel, Tensors& outputs) const;
  std::vector<double> time(protocol::Task task, int kernel, Timing timing);

  Backend::Lane lane_;
  protocol::Request& request_;
  const Case& case_;
  const Tensors& inputs_;
  std::optional<Tensors> other_inputs_;  ///< for launch.replay
  /// The case as the kernel sees it, which launch.copies enlarges along these axes.
  Case given_;
  std::map<std::string, size_t> copied_axes_;
  TensorSpecs specs_;
  std::vector<Buffer> buffers_;
};

}  // namespace karat
