#include "tools/emulator/machine/warp.h"

#include <fmt/core.h>

#include "tools/emulator/machine/barriers.h"
#include "tools/emulator/machine/state.h"

namespace karat::emulator {
namespace {

/// After so many steps in loops a warp lets the others run.
constexpr int64_t kLongestTurn = 1 << 20;

const Step* const kNoStop = reinterpret_cast<const Step*>(UINTPTR_MAX);

}  // namespace

void Warp::start(const Step* first, LaneMask lanes) {
  live_ = lanes;
  groups_.assign({{first, first, lanes, Status::ready}});
}

template <bool kHasRacyValues>
void Warp::run_group() {
  do {
    const Step& step = *next_++;
    const LaneMask lanes = active_ & (predicate(step.guard) ^ step.guard_inversion);
    if (kHasRacyValues) state.racy_values.follow(*this, step, active_, lanes);
    if (lanes != 0) step.run(*this, step, lanes);
  } while (next_ < stop_);
}

int64_t Warp::take_turn() {
  looped_steps_ = 0;
  for (Group& group : groups_) {
    if (group.status == Status::yielded) group.status = Status::ready;
  }
  while (pick_group()) {
    state.timeline.set_running(active_);
    state.racy_values.empty() ? run_group<false>() : run_group<true>();
    if (active_ != 0) set_aside({next_, next_, active_, Status::ready});
  }
  return looped_steps_;
}

bool Warp::pick_group() {
  next_ = stop_ = kNoStop;
  for (const Group& group : groups_) {
    if (group.status != Status::ready || group.next == next_) continue;
    stop_ = std::min(stop_, std::max(next_, group.next));
    next_ = std::min(next_, group.next);
  }
  active_ = 0;
  std::erase_if(groups_, [&](const Group& group) {
    const bool joins =
        group.next == next_ && (group.status == Status::ready || group.status == Status::converging);
    if (joins) active_ |= group.lanes;
    return joins;
  });
  return active_ != 0;
}

/// Takes lanes out of the running group, and makes the warp choose a group anew.
void Warp::set_aside(const Group& group) {
  active_ &= ~group.lanes;
  stop_ = nullptr;
  for (Group& other : groups_) {
    if (other.next != group.next || other.status != group.status) continue;
    other.lanes |= group.lanes;
    if (other.status == Status::converging) other.status = Status::ready;
    return;
  }
  groups_.push_back(group);
}

void Warp::jump(LaneMask lanes, const Step* target) {
  if (target < next_) looped_steps_ += next_ - target;
  if (target < next_ && looped_steps_ > kLongestTurn) {
    ++block.grid.events;
    set_aside({target, next_ - 1, lanes, Status::yielded});
  } else if (lanes == active_) {
    next_ = target;
  } else {
    set_aside({target, next_ - 1, lanes, Status::ready});
  }
}

void Warp::pause(LaneMask lanes, Status status) { set_aside({next_, next_ - 1, lanes, status}); }
void Warp::repeat(LaneMask lanes, Status status) { set_aside({next_ - 1, next_ - 1, lanes, status}); }

void Warp::wake(LaneMask lanes) {
  stop_ = nullptr;
  for (size_t g = 0, count = groups_.size(); g < count; ++g) {
    Group woken = groups_[g];
    woken.lanes &= lanes;
    woken.status = Status::ready;
    if (woken.lanes == groups_[g].lanes) {
      groups_[g] = woken;
    } else if (woken.lanes != 0) {
      groups_[g].lanes &= ~lanes;
      groups_.push_back(woken);
    }
  }
}

void Warp::exit(LaneMask lanes) {
  live_ &= ~lanes;
  active_ &= ~lanes;
  stop_ = nullptr;
  for (Group& group : groups_) {
    if (group.status == Status::converging) group.status = Status::ready;
  }
  leave_barriers(*this);
}

bool Warp::converge(LaneMask lanes) {
  if (lanes == live_) {
    state.timeline.order_all_lanes(Meeting::exchange);
    return true;
  }
  repeat(lanes, Status::converging);
  return false;
}

void Warp::order_lanes(LaneMask lanes, Meeting meeting) {
  (live_ & ~lanes) == 0 ? state.timeline.order_all_lanes(meeting) : state.timeline.order_lanes(lanes);
}

void Warp::fail(const Step& step, Fault::Kind kind, const std::string& what) const {
  const std::string instruction = block.grid.program.describe(step.origin);
  if (kind == Fault::Kind::unsupported) throw Fault(kind, fmt::format("{}: {}", instruction, what));
  throw Fault(
      kind, fmt::format("{}: {}, in warp {} of block {}", what, instruction, index, to_string(block.index)));
}

}  // namespace karat::emulator
