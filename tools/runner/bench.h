// Verified timings beside a peer.
#pragma once

#include <vector>

#include "tools/report/report.h"

namespace karat {

struct Case;
class Runner;

/// Checks the first kernel that supports the case on each side, or each of ours that the settings name. Then
/// times the two sides in turns, with cold caches, and takes medians. Without a `peer` that supports it, the
/// peer is a device copy of the same bytes. Returns nothing if no kernel of ours supports the case or either
/// side fails; the runners' reports say why. The peer runs `peer_case` instead, if there is one.
std::vector<BenchRow> bench_case(const Case& c, Runner& ours, Runner* peer, const Case* peer_case = nullptr);

}  // namespace karat
