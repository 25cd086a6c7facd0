// A warp: its registers, and where each of its lanes is in the program.
//
// Lanes at the same step form a group. The group that is furthest behind runs, so groups that a branch has
// parted meet again where their paths do.
#pragma once

#include <string>
#include <vector>

#include "tools/emulator/fault.h"
#include "tools/emulator/machine/registers.h"
#include "tools/emulator/races/meeting.h"

namespace karat::emulator {

struct Block;
struct WarpState;

class Warp : public Registers {
 public:
  enum class Status : uint8_t {
    ready,
    yielded,     ///< until the warp's next turn
    converging,  ///< until other lanes come to the same step or exit; the step then runs again
    asleep,      ///< until `wake`
  };

  struct Group {
    const Step* next;
    const Step* last;  ///< the step that stopped it
    LaneMask lanes;
    Status status;
  };

  Warp(Block& owner, WarpState& own_state, int number) : block(owner), state(own_state), index(number) {}

  /// For an instruction that the whole warp executes together. Returns false if some lanes are still to come:
  /// the handler then returns at once, and is called again when they have.
  [[nodiscard]] bool converge(LaneMask lanes);
  /// What any of these lanes has done so far comes before what any does next. `converge` includes it.
  void order_lanes(LaneMask lanes, Meeting meeting = Meeting::exchange);

  /// Throws a Fault that says where the kernel is.
  [[noreturn]] void fail(const Step& step, Fault::Kind kind, const std::string& what) const;

  /// The lanes that have not exited.
  [[nodiscard]] LaneMask live() const { return live_; }
  /// kAllLanes if these are all that have not.
  [[nodiscard]] LaneMask or_all(LaneMask lanes) const { return (live_ & ~lanes) == 0 ? kAllLanes : lanes; }
  [[nodiscard]] const std::vector<Group>& groups() const { return groups_; }

  // For the handler of the running step.
  void jump(LaneMask lanes, const Step* target);
  void exit(LaneMask lanes);
  /// The lanes stop after this step.
  void pause(LaneMask lanes, Status status);
  /// The lanes stop, and then execute this step again.
  void repeat(LaneMask lanes, Status status);
  void wake(LaneMask lanes);
  /// Makes the warp choose a group anew after this step.
  void choose_again() { stop_ = nullptr; }

  // For the scheduler.
  void start(const Step* first, LaneMask lanes);
  /// Runs until no lane is ready. Returns about how many steps that took.
  int64_t take_turn();
  [[nodiscard]] const Step& running_step() const { return next_[-1]; }

  Block& block;
  WarpState& state;
  const int index;  ///< in the block

 private:
  void set_aside(const Group& group);
  bool pick_group();
  template <bool kHasRacyValues>
  void run_group();

  const Step* next_ = nullptr;
  const Step* stop_ = nullptr;  ///< where the running group meets or overtakes another
  LaneMask active_ = 0;
  LaneMask live_ = 0;
  int64_t looped_steps_ = 0;
  std::vector<Group> groups_;  ///< all but the running one
};

}  // namespace karat::emulator
