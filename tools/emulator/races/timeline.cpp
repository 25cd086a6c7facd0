#include "tools/emulator/races/timeline.h"

#include <cstddef>

namespace karat::emulator {

void Timeline::start(const Access& identity, Flags& flags, LaneRules rules) {
  now_ = identity;
  now_.time = 1;
  flags_ = &flags;
  clock_.clear();
  rules_ = rules;
  informed_ = kAllLanes;
  all_lanes_met_ = all_writes_met_ = 1;
  partial_meetings_.clear();
  at_fence_.clear();
}

Order Timeline::order_of(const Access& earlier, const Access& present) const {
  const auto is_flagged = [&] {
    const Time known = clock_.seen(kGridAgent);
    return known > 0 && flags_->covers(earlier, now_.cluster, known);
  };
  const bool is_own = earlier.agent == now_.agent;
  const bool is_read = earlier.use == Use::read;
  const Clock::Entry& entry = clock_[earlier.agent];
  if (earlier.cluster != now_.cluster ||
      (!is_own && std::max(entry.seen_for(is_read), entry.seen_of_lanes) < earlier.time))
    return is_flagged() ? Order::before : Order::none;
  const bool crosses_proxies = earlier.actor == Actor::thread && present.use == Use::read &&
                               (present.actor == Actor::bulk_copy || present.actor == Actor::wgmma);
  if (crosses_proxies && entry.fenced < earlier.time) return Order::unfenced;
  const bool holds_for_all_lanes = is_own ? earlier.time < (is_read ? all_lanes_met_ : all_writes_met_)
                                          : earlier.time <= entry.seen_for(is_read) && !is_news(earlier);
  return holds_for_all_lanes || is_flagged() ? Order::before : Order::by_lane;
}

bool Timeline::is_news(const Access& earlier) const {
  return (running_ & ~informed_) != 0 &&
         common_[earlier.agent].seen_for(earlier.use == Use::read) < earlier.time;
}

bool Timeline::are_lanes_ordered(const Access& earlier, int earlier_lane, int lane) const {
  const bool is_of_several = earlier_lane == kSeveralLanes;
  if (earlier.agent == now_.agent) {
    if (earlier_lane == lane) return true;
    if (!partial_meetings_.empty() &&
        earlier.time < partial_meetings_[lane][is_of_several ? lane : earlier_lane])
      return true;
  }
  const Clock::Entry& entry = clock_[earlier.agent];
  if (earlier.agent != now_.agent && earlier.time <= entry.seen_for(earlier.use == Use::read)) {
    const bool is_own_copy =
        earlier.rank == now_.rank && earlier.warp == now_.warp && (is_of_several || earlier_lane == lane);
    return has_lane(informed_, lane) || is_own_copy;
  }
  return earlier.time <= entry.seen_of_lanes &&
         (is_of_several ? std::popcount(entry.lanes) > 1 : has_lane(entry.lanes, earlier_lane));
}

void Timeline::order_lanes(LaneMask lanes) {
  informed_ |= lanes;
  partial_meetings_.resize(kLanes);
  Lanes<Time> known{};
  for (const int lane : LanesOf(lanes)) {
    for (int other = 0; other < kLanes; ++other)
      known[other] = std::max(known[other], partial_meetings_[lane][other]);
  }
  ++now_.time;
  for (const int lane : LanesOf(lanes)) known[lane] = now_.time;
  for (const int lane : LanesOf(lanes)) partial_meetings_[lane] = known;
}

const Clock& Timeline::release(LaneMask lanes) {
  // Where teams of lanes have met, one is taken to speak for the warp.
  const bool is_of_all = lanes == kAllLanes || !partial_meetings_.empty();
  clock_.join(now_.agent, is_of_all ? Clock::Entry{.seen = now_.time, .written = now_.time}
                                    : Clock::Entry{.seen = all_lanes_met_ - 1,
                                                   .written = all_writes_met_ - 1,
                                                   .seen_of_lanes = now_.time,
                                                   .lanes = lanes});
  ++now_.time;
  return clock_;
}

void Timeline::inform(LaneMask lanes) {
  if (lanes == kAllLanes) return;
  if (informed_ == kAllLanes) {
    common_ = clock_;
    informed_ = 0;
  }
  informed_ |= lanes;
}

void Timeline::acquire(const Clock& clock, LaneMask lanes) {
  inform(lanes);
  if (lanes == kAllLanes && informed_ != kAllLanes) common_.join(clock);
  all_lanes_met_ = std::max(all_lanes_met_, clock[now_.agent].seen + 1);
  all_writes_met_ = std::max(all_writes_met_, clock[now_.agent].written + 1);
  clock_.join(clock);
}

void Timeline::complete(AsyncGroups& groups, size_t pending, LaneMask lanes) {
  groups.completed = std::max(groups.completed, groups.latest_but(pending));
  if (groups.agent != 0) {
    inform(lanes);
    if (lanes == kAllLanes && informed_ != kAllLanes) common_.see(groups.agent, groups.completed);
    clock_.see(groups.agent, groups.completed);
  }
  std::vector<Time>& committed = groups.committed;
  if (committed.size() > pending)
    committed.erase(committed.begin(), committed.end() - static_cast<std::ptrdiff_t>(pending));
}

void Timeline::fence(Scope scope) {
  const Access fencing = now_;
  at_fence_ = release();
  flags_->add_fence(fencing, at_fence_, scope == Scope::grid);
}

/// An mbarrier.init counts as a read here, so that the fence passes on no other write.
void Timeline::fence_mbarrier_init() {
  Clock released = release();
  if (is_strict()) released.forget_writes();
  at_fence_.join(released);
}

void Timeline::fence_async_proxy() {
  clock_.join(now_.agent, {.fenced = now_.time++});
  clock_.fence();
}

void Timeline::set_flag(const void* flag, Scope scope) {
  if (scope != Scope::none) flags_->publish(now_.cluster, release(), scope == Scope::grid);
  flags_->set(flag, now_, clock_);
}

void Timeline::read_flag(const void* flag) { clock_.see(kGridAgent, flags_->time_of(flag)); }

}  // namespace karat::emulator
