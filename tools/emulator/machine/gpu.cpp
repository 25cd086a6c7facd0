#include "tools/emulator/machine/gpu.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "tools/emulator/fault.h"

namespace karat::emulator {
namespace {

constexpr Gpu kGpus[] = {{90, 227 * 1024}, {89, 99 * 1024}, {86, 99 * 1024}, {80, 163 * 1024}};
constexpr int kMostMultiprocessors = 256;

std::string_view setting(const char* name, std::string_view otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

std::optional<LaneRules> choose_lane_rules() {
  const std::string_view name = setting("KARAT_EMULATED_LANES", "");
  if (name.empty()) return std::nullopt;
  if (name == "usual" || name == "strict") return name == "usual" ? LaneRules::usual : LaneRules::strict;
  throw Fault(Fault::Kind::refused,
              fmt::format("KARAT_EMULATED_LANES must be usual or strict, got '{}'", name));
}

Gpu choose_gpu() {
  const std::string_view name = setting("KARAT_EMULATED_GPU", "sm_90");
  const Gpu* found =
      std::ranges::find(kGpus, name, [](const Gpu& gpu) { return fmt::format("sm_{}", gpu.capability); });
  if (found == std::end(kGpus))
    throw Fault(Fault::Kind::refused,
                fmt::format("KARAT_EMULATED_GPU must be sm_80, sm_86, sm_89 or sm_90, got '{}'", name));
  Gpu gpu = *found;
  gpu.lane_rules = choose_lane_rules();
  const std::string_view count = setting("KARAT_EMULATED_SMS", "");
  if (count.empty()) return gpu;
  const auto [end, error] = std::from_chars(count.begin(), count.end(), gpu.multiprocessors);
  if (error != std::errc() || end != count.end() || gpu.multiprocessors < 1 ||
      gpu.multiprocessors > kMostMultiprocessors)
    throw Fault(Fault::Kind::refused, fmt::format("KARAT_EMULATED_SMS must be from 1 to {}, got '{}'",
                                                  kMostMultiprocessors, count));
  return gpu;
}

}  // namespace

const Gpu& emulated_gpu() {
  static const Gpu kGpu = choose_gpu();
  return kGpu;
}

}  // namespace karat::emulator
