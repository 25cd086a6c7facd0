// All that a running grid has besides its registers.
#pragma once

#include <map>
#include <optional>

#include "tools/emulator/machine/launch.h"
#include "tools/emulator/machine/warp.h"
#include "tools/emulator/races/global_shadow.h"
#include "tools/emulator/races/racy_values.h"
#include "tools/emulator/races/shared_shadow.h"

namespace karat::emulator {

inline constexpr int kBarriers = 16;
inline constexpr int kWarpsInWarpgroup = 4;

struct Trace {
  const Program& program;
  Launch launch;
  GlobalShadow shadow;
};

struct Grid {
  const Program& program;
  const Launch& launch;
  const Trace* previous;  ///< of a kernel that this one overlaps, if any
  Buffer parameters;
  /// What cooperative groups synchronise a grid through.
  std::array<uint32_t, 2> cooperative_workspace{};

  Flags flags;
  GlobalShadow shadow;
  /// Counts whatever could end a wait.
  uint64_t events = 0;
  /// Counts the times that a warp has given way while spinning on global memory.
  uint64_t global_spins = 0;
  uint64_t nanoseconds = 0;
};

struct Barrier {
  uint32_t arrived_warps = 0;         ///< a bit for each
  std::optional<int> expected_warps;  ///< unset: all that have not exited
  uint32_t votes = 0;
  uint32_t voters = 0;
  Clock clock;
};

struct Mbarrier {
  int32_t expected = 0;
  int32_t pending = 0;
  int32_t pending_bytes = 0;
  uint32_t phase = 0;
  bool is_valid = false;
  /// The copies that complete on it. Their time is that of the phase, and goes on through a new
  /// mbarrier.init.
  Agent agent = 0;
  Time time = 1;
  Clock gathering;
  Clock completed;
  Access initialised;
  int initialising_lane = 0;

  /// Lanes that have seen the last phase complete, and that no arrival is known to follow. Were this phase to
  /// complete first, they would miss the last one.
  struct Waiter {
    Access access;
    LaneMask lanes;
  };
  std::vector<Waiter> waiters;
};

/// What lanes hand each other in a shuffle or a vote, if they come to it apart.
struct Exchange {
  LaneMask offering = 0;
  LaneMask answered = 0;
  Lanes<LaneMask> members;
  Lanes<uint64_t> offers;
  Lanes<Lanes<uint64_t>> answers;
  Lanes<LaneMask> answered_by;
};

struct WarpState {
  Buffer registers;
  Buffer local;  ///< each lane's in turn
  std::array<Lanes<uint32_t>, 3> thread_index;
  Timeline timeline;
  RacyValues racy_values;

  AsyncGroups copies;
  /// A wait may be for the reads of bulk stores alone.
  AsyncGroups bulk_reads;
  AsyncGroups bulk_writes;
  Access last_bulk_read;
  AsyncGroups wgmmas;
  /// What the warp has done since its last wgmma.fence.
  enum class SinceFence : uint8_t { nothing, waited, touched_registers } since_fence{};

  struct AtBarrier {
    LaneMask arrived = 0;  ///< while others of the warp have not
    LaneMask asleep = 0;
    uint32_t votes = 0;  ///< of the barrier's last opening
    uint32_t voters = 0;
  };
  std::array<AtBarrier, kBarriers> at_barrier;
  LaneMask in_cluster_phase = 0;  ///< lanes that have arrived at the cluster's barrier since it last opened
  std::unique_ptr<Exchange> exchange;

  std::array<const void*, 4> polled{};
  int repeated_polls = 0;
};

struct Cluster;

struct Block {
  Block(Grid& owner, Cluster& own_cluster, int own_rank);

  Grid& grid;
  Cluster& cluster;
  const int rank;
  Extents index{};
  Buffer shared;  ///< from address 0
  SharedShadow shadow;
  bool has_async_accesses = false;  ///< which a barrier alone does not order

  std::vector<WarpState> states;
  std::vector<Warp> warps;
  int live_warps = 0;
  Clock exited;
  std::array<Barrier, kBarriers> barriers;
  std::map<uint32_t, Mbarrier> mbarriers;
  std::unordered_map<const std::byte*, Conflict> volatile_writes;  ///< the last to each place
};

struct Cluster {
  uint32_t number = 0;
  Extents index{};
  std::vector<std::unique_ptr<Block>> blocks;
  std::vector<Warp*> running;
  Agent agents = 0;

  Clock gathering;  ///< at barrier.cluster
  Clock completed;

  Agent new_agent() { return ++agents; }
  /// A warp's asynchronous work gets an agent once it has some.
  Agent agent_of(AsyncGroups& groups) {
    return groups.agent != 0 ? groups.agent : groups.agent = new_agent();
  }
};

Extents position_in(const Extents& extents, uint64_t number);
/// "3" or "(3,1)"
std::string to_string(const Extents& position);

}  // namespace karat::emulator
