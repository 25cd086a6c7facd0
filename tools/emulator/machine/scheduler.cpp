#include <random>

#include "tools/emulator/machine/gpu.h"
#include "tools/emulator/machine/launch.h"
#include "tools/emulator/machine/limits.h"
#include "tools/emulator/machine/reports.h"
#include "tools/emulator/machine/state.h"
#include "tools/emulator/machine/unmapped.h"

namespace karat::emulator {
namespace {

/// Kernels count on as many resident blocks as a real GPU has, whatever the emulator reports.
constexpr int kRealMultiprocessors = 132;
/// Turns without an event, after which the warps that poll are taken to do so for ever.
constexpr int64_t kMostIdleTurns = 200'000;
constexpr int64_t kStepsInTurn = 16;

class Scheduler {
 public:
  explicit Scheduler(Grid& grid) : grid_(grid), launch_(grid.launch), random_(launch_.seed + 1) {
    for (size_t axis = 0; axis < 3; ++axis) clusters_[axis] = launch_.grid[axis] / launch_.cluster[axis];
    end_ = volume(clusters_);
    const uint64_t blocks =
        blocks_in_multiprocessor(grid.program, volume(launch_.block), launch_.shared_bytes);
    most_resident_ =
        std::max(kRealMultiprocessors, emulated_gpu().multiprocessors) * blocks / volume(launch_.cluster);
  }

  void run() {
    if (const auto address = catch_unmapped_access([&] { run_clusters(); }))
      report_unmapped_access(*running_, *address);
  }

 private:
  void run_clusters() {
    while (first_ < end_ || !resident_.empty()) {
      // Odd seeds run the grid backward. A block that spins, though, may count on those before it.
      if (resident_.empty()) admit(launch_.seed % 2 == 0 ? first_++ : --end_);
      const uint64_t spins = grid_.global_spins;
      run_round();
      const bool has_progress = retire() || pages_reached_ != grid_.shadow.pages_reached();
      if (has_progress) {
        note_progress();
      } else if (grid_.global_spins != spins && first_ < end_ && resident_.size() < most_resident_) {
        admit(first_++);
      } else if (idle_turns_ > kMostIdleTurns) {
        report_hang(*resident_.front(), "no warp can go on");
      } else if (steps_without_progress_ > launch_.patience) {
        report_hang(*resident_.front(), "a loop does not end");
      }
    }
  }

  void run_round() {
    const uint64_t events = grid_.events;
    int64_t turns = 0;
    for (const auto& cluster : resident_) {
      std::shuffle(cluster->running.begin(), cluster->running.end(), random_);
      for (Warp* warp : cluster->running) {
        running_ = warp;
        const int64_t steps = warp->take_turn() + kStepsInTurn;
        steps_without_progress_ += steps;
        grid_.nanoseconds += steps;
        ++turns;
      }
      std::erase_if(cluster->running, [](const Warp* warp) { return warp->live() == 0; });
    }
    idle_turns_ = grid_.events == events ? idle_turns_ + turns : 0;
  }

  void note_progress() {
    pages_reached_ = grid_.shadow.pages_reached();
    steps_without_progress_ = 0;
    if (launch_.on_progress) launch_.on_progress();
  }

  /// Returns whether any cluster has ended.
  bool retire() {
    const auto has_ended = [&](std::unique_ptr<Cluster>& cluster) {
      if (!cluster->running.empty()) return false;
      grid_.flags.end_cluster(cluster->number);
      spare_ = std::move(cluster);
      return true;
    };
    return std::erase_if(resident_, has_ended) > 0;
  }

  void admit(uint64_t number) {
    Cluster& cluster = *resident_.emplace_back(spare_ ? std::move(spare_) : std::make_unique<Cluster>());
    while (cluster.blocks.size() < volume(launch_.cluster))
      cluster.blocks.push_back(
          std::make_unique<Block>(grid_, cluster, static_cast<int>(cluster.blocks.size())));
    cluster.number = static_cast<uint32_t>(number);
    cluster.index = position_in(clusters_, number);
    cluster.agents = kPreviousGridAgent;
    cluster.gathering.clear();
    cluster.completed.clear();
    for (const auto& block : cluster.blocks) start(*block);
  }

  void start(Block& block) {
    const Extents within = position_in(launch_.cluster, block.rank);
    for (size_t axis = 0; axis < 3; ++axis)
      block.index[axis] = block.cluster.index[axis] * launch_.cluster[axis] + within[axis];
    const int poison = launch_.seed % 2 == 0 ? 0x7B : 0xFF;  // a large number, or NaN
    std::memset(block.shared.data(), poison, block.shared.size());
    block.shadow.clear();
    block.has_async_accesses = grid_.program.uses_async_proxy;
    block.live_warps = static_cast<int>(block.warps.size());
    block.exited.clear();
    for (Barrier& barrier : block.barriers) {
      if (barrier.voters != 0) barrier = {};
    }
    block.mbarriers.clear();
    if (!block.volatile_writes.empty()) block.volatile_writes.clear();
    for (Warp& warp : block.warps) {
      WarpState& state = warp.state;
      if (state.local.size() > 0) std::memset(state.local.data(), poison, state.local.size());
      state.timeline.start({.cluster = block.cluster.number,
                            .agent = block.cluster.new_agent(),
                            .rank = static_cast<uint8_t>(block.rank),
                            .warp = static_cast<uint8_t>(warp.index)},
                           grid_.flags, launch_.lane_rules);
      state.copies = state.bulk_reads = state.bulk_writes = state.wgmmas = {};
      state.last_bulk_read = {};
      state.since_fence = WarpState::SinceFence::touched_registers;
      state.at_barrier = {};
      state.in_cluster_phase = 0;
      state.exchange.reset();
      state.polled = {};
      state.racy_values.clear();
      const uint64_t lanes =
          std::min<uint64_t>(kLanes, volume(launch_.block) - uint64_t{kLanes} * warp.index);
      warp.start(grid_.program.steps.data(), kAllLanes >> (kLanes - lanes));
      block.cluster.running.push_back(&warp);
    }
  }

  Grid& grid_;
  const Launch& launch_;
  std::minstd_rand random_;
  Extents clusters_{};
  uint64_t first_ = 0;  ///< of the clusters that have not started
  uint64_t end_ = 0;
  uint64_t most_resident_ = 0;
  std::vector<std::unique_ptr<Cluster>> resident_;
  std::unique_ptr<Cluster> spare_;
  const Warp* running_ = nullptr;

  uint64_t pages_reached_ = 0;
  int64_t steps_without_progress_ = 0;
  int64_t idle_turns_ = 0;
};

}  // namespace

Extents position_in(const Extents& extents, uint64_t number) {
  return {static_cast<uint32_t>(number % extents[0]), static_cast<uint32_t>(number / extents[0] % extents[1]),
          static_cast<uint32_t>(number / extents[0] / extents[1])};
}

Block::Block(Grid& owner, Cluster& own_cluster, int own_rank)
    : grid(owner),
      cluster(own_cluster),
      rank(own_rank),
      shared(grid.launch.shared_bytes > 0 ? grid.program.dynamic_shared_address + grid.launch.shared_bytes
                                          : kFirstSharedAddress + grid.program.static_shared_bytes),
      shadow(static_cast<uint32_t>(shared.size())),
      states(round_up(volume(grid.launch.block), kLanes) / kLanes) {
  warps.reserve(states.size());
  for (WarpState& state : states) {
    Warp& warp = warps.emplace_back(*this, state, static_cast<int>(warps.size()));
    state.registers = Buffer(grid.program.register_bytes);
    state.local = Buffer(size_t{kLanes} * grid.program.local_bytes);
    warp.bind(state.registers.data(), grid.program.constants.data());
    for (int lane = 0; lane < kLanes; ++lane) {
      const Extents thread = position_in(grid.launch.block, warp.index * kLanes + lane);
      for (size_t axis = 0; axis < 3; ++axis) state.thread_index[axis][lane] = thread[axis];
    }
  }
}

std::shared_ptr<Trace> run(const Program& program, Launch launch, const std::shared_ptr<Trace>& previous) {
  check_limits(program, launch);
  launch.lane_rules = emulated_gpu().lane_rules.value_or(launch.lane_rules);
  Grid grid = {.program = program,
               .launch = launch,
               .previous = launch.overlaps ? previous.get() : nullptr,
               .parameters = Buffer(program.parameter_bytes)};
  if (grid.previous != nullptr) {
    grid.shadow = std::move(previous->shadow);
    grid.shadow.start_next_grid();
  }
  for (size_t i = 0; i < program.parameters.size(); ++i)
    std::memcpy(grid.parameters.data() + program.parameters[i].offset, launch.arguments[i],
                program.parameters[i].bytes);
  Scheduler(grid).run();
  return std::make_shared<Trace>(Trace{program, std::move(launch), std::move(grid.shadow)});
}

}  // namespace karat::emulator
