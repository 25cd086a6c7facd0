// A vector clock: how much of each agent's work is known to be done.
//
// Each cluster numbers its own agents: each warp, its copies, its bulk stores' reads and their writes, each
// warpgroup's wgmmas, and the copies that complete on each mbarrier.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "tools/emulator/machine/lanes.h"

namespace karat::emulator {

using Agent = uint32_t;
using Time = uint32_t;

/// Its time counts the flags that have been set.
inline constexpr Agent kGridAgent = 0;
/// Its time is 1 once griddepcontrol.wait has returned.
inline constexpr Agent kPreviousGridAgent = 1;

class Clock {
 public:
  struct Entry {
    Time seen = 0;
    /// The same for writes. It is earlier after an instruction that passes on no writes.
    Time written = 0;
    /// What a fence.proxy.async has since passed on to bulk copies and wgmma.
    Time fenced = 0;
    /// For a warp: what is seen of `lanes` alone, as the others did not arrive with them.
    Time seen_of_lanes = 0;
    LaneMask lanes = 0;

    [[nodiscard]] Time seen_for(bool is_read) const { return is_read ? seen : written; }
  };

  const Entry& operator[](Agent agent) const {
    static constexpr Entry kNothing{};
    return agent < entries_.size() ? entries_[agent] : kNothing;
  }
  [[nodiscard]] Time seen(Agent agent) const { return (*this)[agent].seen; }

  void see(Agent agent, Time time) { join(agent, {.seen = time, .written = time}); }

  void join(Agent agent, const Entry& entry) {
    if (agent >= entries_.size()) entries_.resize(agent + 1);
    join(entries_[agent], entry);
  }

  void join(const Clock& other) {
    if (entries_.size() < other.entries_.size()) entries_.resize(other.entries_.size());
    for (size_t agent = 0; agent < other.entries_.size(); ++agent)
      join(entries_[agent], other.entries_[agent]);
  }

  void fence() {
    for (Entry& entry : entries_) entry.fenced = std::max({entry.fenced, entry.written, entry.seen_of_lanes});
  }

  void forget_writes() {
    for (Entry& entry : entries_) entry = {.seen = std::max(entry.seen, entry.seen_of_lanes)};
  }

  void clear() { entries_.clear(); }

 private:
  static void join(Entry& entry, const Entry& other) {
    entry = {std::max(entry.seen, other.seen), std::max(entry.written, other.written),
             std::max(entry.fenced, other.fenced), std::max(entry.seen_of_lanes, other.seen_of_lanes),
             entry.lanes | other.lanes};
  }

  std::vector<Entry> entries_;
};

}  // namespace karat::emulator
