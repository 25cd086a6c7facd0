// The barriers of a block and of a cluster, and mbarriers.
#pragma once

#include "tools/emulator/machine/state.h"

namespace karat::emulator {

struct Arrival {
  uint32_t barrier = 0;
  std::optional<uint32_t> threads;  ///< unset: the whole block
  bool waits = true;
  LaneMask votes = 0;
};

/// A warp counts once all its lanes have come.
void arrive_at_barrier(Warp& warp, const Step& step, LaneMask lanes, const Arrival& arrival);
void arrive_at_cluster_barrier(Warp& warp, LaneMask lanes, bool releases);
void wait_at_cluster_barrier(Warp& warp, LaneMask lanes);
/// After some of the warp's lanes have exited: no barrier waits for them.
void leave_barriers(Warp& warp);

void initialise_mbarrier(Warp& warp, const Step& step, int lane, uint64_t address, uint32_t count);
/// At an address in the cluster's shared memory. Fails unless its mbarrier.init comes before this step.
Mbarrier& find_mbarrier(Warp& warp, const Step& step, int lane, uint64_t address);
/// For lanes that have found the last phase complete.
void pass_mbarrier(Warp& warp, const Step& step, LaneMask lanes, Mbarrier& barrier);
/// Adds to the arrivals and the bytes that the phase waits for, and completes it if none are left.
void adjust_mbarrier(Warp& warp, const Step& step, int lane, Mbarrier& barrier, int64_t arrivals,
                     int64_t bytes);

}  // namespace karat::emulator
