// Verified timings beside a peer.
#pragma once

#include <vector>

#include "tools/runner/report.h"

namespace karat {

struct Case;
class Runner;

struct BenchRow {
  std::string case_line;
  std::string kernel;
  double us = 0;
  std::string peer;
  double peer_us = 0;
  double bytes = 0;
  double flops = 0;

  /// Above 1 is faster than the peer.
  [[nodiscard]] double ratio() const { return peer_us / us; }
};

/// Checks the first kernel that supports the case on each side, or each of ours that the settings name. Then
/// times the two sides in turns, with cold caches, and takes medians. Without a `peer` that supports it, the
/// peer is a device copy of the same bytes. Returns nothing if no kernel of ours supports the case or either
/// side fails; the runners' reports say why.
std::vector<BenchRow> bench_case(const Case& c, Runner& ours, Runner* peer);

std::string to_json(const Report& report, const std::vector<BenchRow>& rows);

}  // namespace karat
