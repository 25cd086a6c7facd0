// What the driver says about a GPU before anything runs on it.
#pragma once

#include <string>

namespace karat::worker {

struct Gpu {
  std::string model;
  /// 90 for compute capability 9.0.
  int capability = 0;
  /// 13000 for a driver that supports CUDA 13.0.
  int driver_version = 0;
  int compute_mode = 0;

  [[nodiscard]] std::string describe() const;
  /// Empty for the default mode.
  [[nodiscard]] std::string describe_mode() const;
  /// Throws UnfitMachine unless it runs what the toolkit of `cuda_version` has built for `architectures`, as
  /// in "80,90a". Without any, only the driver matters.
  void check_runs(int cuda_version, const std::string& architectures) const;
};

/// Starts the driver. Throws NoGpu only if there is no driver or no GPU, and UnfitMachine if it is broken.
Gpu find_gpu(int ordinal);

}  // namespace karat::worker
