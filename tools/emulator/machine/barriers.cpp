#include "tools/emulator/machine/barriers.h"

#include <fmt/core.h>

#include <utility>

#include "tools/emulator/machine/memory.h"

namespace karat::emulator {
namespace {

constexpr int64_t kLargestMbarrierCount = (1 << 20) - 1;

void open_if_complete(Block& block, uint32_t number) {
  Barrier& barrier = block.barriers[number];
  if (std::popcount(barrier.arrived_warps) < std::max(barrier.expected_warps.value_or(block.live_warps), 1))
    return;
  if (!barrier.expected_warps) barrier.clock.join(block.exited);
  int woken = 0;
  for (Warp& warp : block.warps) {
    WarpState::AtBarrier& at = warp.state.at_barrier[number];
    if (at.asleep == 0 || at.arrived != 0) continue;
    warp.state.timeline.acquire(barrier.clock);
    warp.wake(at.asleep);
    at = {.votes = barrier.votes, .voters = barrier.voters};
    ++woken;
  }
  const bool orders_all =
      barrier.expected_warps ? woken == std::ssize(block.warps) : woken == block.live_warps;
  if (orders_all && !block.has_async_accesses && block.cluster.blocks.size() == 1) block.shadow.clear();
  barrier.arrived_warps = 0;
  barrier.votes = barrier.voters = 0;
  barrier.clock.clear();
}

void count_warp_if_complete(Warp& warp, uint32_t number) {
  LaneMask& arrived = warp.state.at_barrier[number].arrived;
  if (arrived == 0 || (warp.live() & ~arrived) != 0) return;
  arrived = 0;
  Barrier& barrier = warp.block.barriers[number];
  barrier.clock.join(warp.state.timeline.release());
  warp.state.timeline.order_all_lanes(Meeting::barrier);
  barrier.arrived_warps |= 1U << warp.index;
  ++warp.block.grid.events;
  open_if_complete(warp.block, number);
}

void open_cluster_barrier_if_complete(Cluster& cluster) {
  const auto is_missing = [](const Warp* warp) {
    return (warp->live() & ~warp->state.in_cluster_phase) != 0;
  };
  if (std::ranges::any_of(cluster.running, is_missing)) return;
  cluster.completed = cluster.gathering;
  for (Warp* warp : cluster.running) warp->state.in_cluster_phase = 0;
}

/// The block's shared memory is about to go to another.
void check_bulk_stores(const Block& block) {
  for (const WarpState& state : block.states) {
    if (state.last_bulk_read.time <= state.bulk_reads.completed) continue;
    throw Fault(
        Fault::Kind::race,
        fmt::format("a race for shared memory: a bulk copy of warp {} of block {} reads it at {}; the "
                    "block exits; no wait for the first lies between",
                    state.last_bulk_read.warp, to_string(block.index),
                    block.grid.program.source_of(state.last_bulk_read.origin)));
  }
}

Block& holder_of_mbarrier(Warp& warp, const Step& step, uint64_t address) {
  if (address % 8 != 0) warp.fail(step, Fault::Kind::crash, "a misaligned address");
  return holder_of(warp, step, address, 8);
}

/// Forgets the waiters that come before a lane's arrival. None may be left once the phase is complete.
void follow_waiters(const Warp& warp, const Step& step, int lane, Mbarrier& barrier, bool completes) {
  const Timeline& timeline = warp.state.timeline;
  const Access access = timeline.access(step.origin, Use::exchange);
  std::erase_if(barrier.waiters, [&](Mbarrier::Waiter& waiter) {
    const Order order = timeline.order_of(waiter.access, access);
    if (order == Order::before) return true;
    for (const int waiting : LanesOf(order == Order::by_lane ? waiter.lanes : 0)) {
      if (timeline.are_lanes_ordered(waiter.access, waiting, lane)) waiter.lanes &= ~kLaneBits[waiting];
    }
    if (completes && waiter.lanes != 0)
      report_race(warp, access, lane, {waiter.access, first_lane(waiter.lanes), order},
                  "an mbarrier's phase");
    return waiter.lanes == 0;
  });
}

}  // namespace

void arrive_at_barrier(Warp& warp, const Step& step, LaneMask lanes, const Arrival& arrival) {
  const uint32_t threads = arrival.threads.value_or(kLanes);
  if (arrival.barrier >= kBarriers || threads == 0 || threads % kLanes != 0) {
    warp.fail(step, Fault::Kind::crash,
              fmt::format("there are barriers 0 to 15, for whole warps, but not {} for {} threads",
                          arrival.barrier, threads));
  }
  Barrier& barrier = warp.block.barriers[arrival.barrier];
  if ((barrier.arrived_warps >> warp.index & 1) != 0) {
    warp.fail(step, Fault::Kind::race,
              fmt::format("a warp comes to barrier {} again before it has opened", arrival.barrier));
  }
  barrier.expected_warps = arrival.threads ? std::optional<int>(threads / kLanes) : std::nullopt;
  barrier.votes += std::popcount(arrival.votes & lanes);
  barrier.voters += std::popcount(lanes);
  WarpState::AtBarrier& at = warp.state.at_barrier[arrival.barrier];
  at.arrived |= lanes;
  if (arrival.waits) {
    at.asleep |= lanes;
    warp.pause(lanes, Warp::Status::asleep);
  }
  count_warp_if_complete(warp, arrival.barrier);
}

void arrive_at_cluster_barrier(Warp& warp, LaneMask lanes, bool releases) {
  Timeline& timeline = warp.state.timeline;
  warp.block.cluster.gathering.join(releases ? timeline.release() : timeline.released_by_fence());
  warp.state.in_cluster_phase |= lanes;
  ++warp.block.grid.events;
  open_cluster_barrier_if_complete(warp.block.cluster);
}

void wait_at_cluster_barrier(Warp& warp, LaneMask lanes) {
  if ((warp.state.in_cluster_phase & lanes) != 0) return warp.repeat(lanes, Warp::Status::yielded);
  warp.state.timeline.acquire(warp.block.cluster.completed);
}

void leave_barriers(Warp& warp) {
  Block& block = warp.block;
  ++block.grid.events;
  if (warp.live() == 0) {
    if (--block.live_warps == 0) check_bulk_stores(block);
    block.exited.join(warp.state.timeline.release());
  }
  for (uint32_t number = 0; number < kBarriers; ++number)
    warp.live() == 0 ? open_if_complete(block, number) : count_warp_if_complete(warp, number);
  open_cluster_barrier_if_complete(block.cluster);
}

void initialise_mbarrier(Warp& warp, const Step& step, int lane, uint64_t address, uint32_t count) {
  if (count == 0 || count > kLargestMbarrierCount)
    warp.fail(step, Fault::Kind::crash, fmt::format("an mbarrier for {} arrivals", count));
  Mbarrier& barrier = holder_of_mbarrier(warp, step, address).mbarriers[address & kSharedOffsetMask];
  barrier = {.expected = static_cast<int32_t>(count),
             .pending = static_cast<int32_t>(count),
             .is_valid = true,
             .agent = barrier.agent,
             .time = barrier.time + 1,
             .initialised = warp.state.timeline.access(step.origin, Use::read),
             .initialising_lane = lane};
}

Mbarrier& find_mbarrier(Warp& warp, const Step& step, int lane, uint64_t address) {
  Mbarrier& barrier = holder_of_mbarrier(warp, step, address).mbarriers[address & kSharedOffsetMask];
  if (!barrier.is_valid)
    warp.fail(step, Fault::Kind::race, "an mbarrier is used that has not been initialised");
  const Timeline& timeline = warp.state.timeline;
  const Access access = timeline.access(step.origin, Use::read);
  // Lanes of the warp that initialised it are not told apart: a warp's accesses to mbarriers are in order.
  if (timeline.order_of(barrier.initialised, access) != Order::none) return barrier;
  Conflict conflict = {barrier.initialised, barrier.initialising_lane};
  conflict.earlier.use = Use::write;
  report_race(warp, access, lane, conflict, "an mbarrier");
}

void pass_mbarrier(Warp& warp, const Step& step, LaneMask lanes, Mbarrier& barrier) {
  Timeline& timeline = warp.state.timeline;
  timeline.acquire(barrier.completed, warp.or_all(lanes));
  if (!timeline.is_strict()) return;
  const Access access = timeline.access(step.origin, Use::read);
  std::erase_if(barrier.waiters, [&](const Mbarrier::Waiter& waiter) {
    return waiter.access.agent == access.agent && (waiter.lanes & ~lanes) == 0;
  });
  barrier.waiters.push_back({access, lanes});
}

void adjust_mbarrier(Warp& warp, const Step& step, int lane, Mbarrier& barrier, int64_t arrivals,
                     int64_t bytes) {
  arrivals += barrier.pending;
  bytes += barrier.pending_bytes;
  if (arrivals < 0)
    warp.fail(step, Fault::Kind::crash, "an mbarrier gets more arrivals than its phase expects");
  if (arrivals > kLargestMbarrierCount || std::abs(bytes) > kLargestMbarrierCount)
    warp.fail(step, Fault::Kind::crash, "an mbarrier's count overflows");
  ++warp.block.grid.events;
  barrier.pending = static_cast<int32_t>(arrivals);
  barrier.pending_bytes = static_cast<int32_t>(bytes);
  follow_waiters(warp, step, lane, barrier, arrivals == 0 && bytes == 0);
  if (arrivals != 0 || bytes != 0) return;
  if (barrier.agent != 0) barrier.gathering.see(barrier.agent, barrier.time);
  barrier.completed = barrier.gathering;
  barrier.pending = barrier.expected;
  ++barrier.phase;
  ++barrier.time;
}

}  // namespace karat::emulator
