// Verified timings beside the fastest peer.
#pragma once

#include <optional>
#include <vector>

#include "tools/runner/runner.h"

namespace karat {

struct Benchmark {
  Case c;
  std::optional<Case> peer_case;  ///< what the peers run, if they do equal work with another op
  std::string group;
  /// Whether the peer is our own backend, unless the user names another.
  bool is_against_self = false;
  std::string peer;  ///< `copy` or a backend: the only peer, unless the user names others

  /// `CASE`, `CASE vs PEER_CASE` or `CASE vs PEER`. The group defaults to the op's name. Throws Error.
  static Benchmark parse(const std::string& line, const std::string& group = "");
};

/// A benchmark's inputs and references, which take longer to make than all else. Any thread may make them.
struct BenchTasks {
  BenchTasks(const Benchmark& benchmark, const Runner& runner);

  Task ours;
  std::optional<Task> peer;
};

struct Peers {
  std::vector<Runner*> runners;
  /// Whether a device copy of the case's bytes competes with them. It always stands in if none takes the
  /// case.
  bool has_copy = false;
  /// The user named them, so a wrong result of theirs fails the run. Otherwise its kernel is left out.
  bool are_named = false;
};

/// Checks our first kernel that supports the case, or each that the settings name, and each peer's first two.
/// Then times ours and the fastest peer in turns, with cold caches, and takes medians; a small case also in a
/// graph. Returns nothing if no kernel of ours supports the case or the run fails; the runners' reports say
/// why.
std::vector<BenchRow> bench_case(const Benchmark& benchmark, BenchTasks tasks, Runner& ours,
                                 const Peers& peers);

/// A line for each group, with the geometric mean of its ratios and its worst case.
std::string format_groups(const std::vector<BenchRow>& rows);

}  // namespace karat
