// What a warp knows to have happened before its present step.
//
// A warp is one agent, but two of its lanes are ordered only by an instruction that both take part in. A lane
// that arrives at an mbarrier alone speaks only for itself, and one that waits alone learns only for itself.
#pragma once

#include "tools/emulator/machine/lanes.h"
#include "tools/emulator/races/flags.h"
#include "tools/emulator/races/meeting.h"

namespace karat::emulator {

enum class Scope : uint8_t { none, cluster, grid };

/// A warp's asynchronous operations of one kind, in the groups that it commits and waits for.
struct AsyncGroups {
  Agent agent = 0;
  Time open = 1;  ///< the time of what is started now
  Time completed = 0;
  std::vector<Time> committed;  ///< and not yet waited for
  LaneMask starters = 0;        ///< the lanes that have started any

  void commit() { committed.push_back(open++); }
  /// The latest group that is complete once at most `pending` are not; 0 if there is none.
  [[nodiscard]] Time latest_but(size_t pending) const {
    return committed.size() > pending ? committed[committed.size() - 1 - pending] : 0;
  }
};

class Timeline {
 public:
  /// `identity` has the warp's cluster, rank, number and agent.
  void start(const Access& identity, Flags& flags, LaneRules rules);
  [[nodiscard]] bool is_strict() const { return rules_ == LaneRules::strict; }
  /// Only these lanes make accesses until the next call.
  void set_running(LaneMask lanes) { running_ = lanes; }

  [[nodiscard]] Access access(uint32_t origin, Use use) const {
    Access result = now_;
    result.origin = origin;
    result.use = use;
    return result;
  }

  [[nodiscard]] Order order_of(const Access& earlier, const Access& present) const;
  /// For Order::by_lane.
  [[nodiscard]] bool are_lanes_ordered(const Access& earlier, int earlier_lane, int lane) const;

  void order_all_lanes(Meeting meeting) {
    all_lanes_met_ = ++now_.time;
    if (meeting == Meeting::barrier || !is_strict()) all_writes_met_ = now_.time;
    informed_ = kAllLanes;
  }
  void order_lanes(LaneMask lanes);

  /// All that these lanes have done or seen. What they do next is not in it.
  const Clock& release(LaneMask lanes = kAllLanes);
  /// The same as of its last fence, which is all that a relaxed arrival passes on.
  [[nodiscard]] const Clock& released_by_fence() const { return at_fence_; }
  void acquire(const Clock& clock, LaneMask lanes = kAllLanes);
  /// `lanes` learn of it, and each lane does of what it has started itself.
  void complete(AsyncGroups& groups, size_t pending, LaneMask lanes = kAllLanes);
  [[nodiscard]] Time seen(Agent agent) const { return clock_.seen(agent); }

  void wait_for_previous_grid() { clock_.see(kPreviousGridAgent, 1); }
  void fence(Scope scope);
  void fence_mbarrier_init();
  void fence_async_proxy();
  /// An atomic or volatile write. `scope` is that of its own release, if it has one.
  void set_flag(const void* flag, Scope scope);
  void read_flag(const void* flag);

 private:
  /// Before some lanes learn something.
  void inform(LaneMask lanes);
  /// Whether some running lanes have yet to hear of an access that the warp knows of.
  [[nodiscard]] bool is_news(const Access& earlier) const;

  Access now_;
  LaneRules rules_ = LaneRules::usual;
  LaneMask running_ = kAllLanes;
  Flags* flags_ = nullptr;
  Clock clock_;
  /// Unless all lanes are informed, the others know only `common_`.
  LaneMask informed_ = kAllLanes;
  Clock common_;
  Time all_lanes_met_ = 0;
  Time all_writes_met_ = 0;
  /// [a][b]: lane a comes after all that lane b did before this time. Empty until only some lanes meet.
  std::vector<Lanes<Time>> partial_meetings_;
  Clock at_fence_;
};

}  // namespace karat::emulator
