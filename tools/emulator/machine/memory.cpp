#include "tools/emulator/machine/memory.h"

#include <fmt/core.h>

#include "tools/emulator/machine/state.h"

namespace karat::emulator {
namespace {

/// What the shadows take at once.
constexpr uint32_t kPieceBytes = 16;

[[noreturn]] void fail_outside(const Warp& warp, const Step& step, std::string_view memory, int64_t offset,
                               uint32_t bytes, size_t size) {
  warp.fail(step, Fault::Kind::illegal_address,
            fmt::format("an access to bytes {} to {} of {} memory, which has {}", offset, offset + bytes - 1,
                        memory, size));
}

Space space_of(uint64_t generic_address) {
  return is_in_window(generic_address, kSharedWindow)  ? Space::shared
         : is_in_window(generic_address, kLocalWindow) ? Space::local
                                                       : Space::global;
}

[[noreturn, gnu::noinline]] void fail_in_race(const Warp& warp, const Access& access, int lane,
                                              const Conflict& conflict, bool is_global, uint64_t address) {
  report_race(warp, access, lane, conflict,
              is_global ? "global memory"
                        : fmt::format("byte {} of shared memory",
                                      static_cast<uint32_t>(address - kFirstSharedAddress)));
}

/// One piece of an access that the shadow has begun.
template <class Shadow, class Address>
[[gnu::always_inline]] inline void touch(Shadow& shadow, Address address, const Warp& warp,
                                         const Access& access, int lane, const std::byte* data,
                                         uint32_t bytes, const std::byte* values) {
  const Conflict* conflict = shadow.touch(address, bytes, lane);
  if (conflict == nullptr) return;
  if (values != nullptr && std::memcmp(data, values, bytes) == 0) return shadow.forget(address, bytes);
  fail_in_race(warp, access, lane, *conflict, std::is_same_v<Shadow, GlobalShadow>, address);
}

/// Gives the lanes that take no part the value of one that does.
template <class T>
[[gnu::always_inline]] inline const Lanes<T>& filled(const Lanes<T>& given, LaneMask lanes, Lanes<T>& copy) {
  if (lanes == kAllLanes) return given;  // NOLINT(bugprone-return-const-ref-from-parameter)
  const T first = given[first_lane(lanes)];
#pragma GCC ivdep
  for (int lane = 0; lane < kLanes; ++lane) {
    const T own = given[lane];
    copy[lane] = has_lane(lanes, lane) ? own : first;
  }
  return copy;
}

/// The bits in which the values differ.
template <class T>
[[gnu::always_inline]] inline T differences_of(const Lanes<T>& values) {
  T differences = 0;
  for (const T value : values) differences |= value ^ values[0];
  return differences;
}

/// Where a warp's accesses start, in a memory other than global.
struct Range {
  uint32_t lowest = UINT32_MAX;
  uint32_t highest = 0;

  [[gnu::always_inline]] static Range of(const Lanes<uint32_t>& offsets) {
    uint32_t least = UINT32_MAX, most = 0;
    for (const uint32_t offset : offsets) {
      least = offset < least ? offset : least;
      most = offset > most ? offset : most;
    }
    return {least, most};
  }

  [[nodiscard]] bool lies_in(uint32_t start, size_t end, uint32_t bytes) const {
    return lowest >= start && uint64_t{highest} + bytes <= end;
  }
  [[nodiscard]] bool is_shared(const Block& block, uint32_t bytes) const {
    return lies_in(block.grid.program.lowest_shared_address, block.shared.size(), bytes);
  }
};

/// A warp's access, if all of it is aligned and goes to the same memory. Most are such.
struct Uniform {
  enum class Memory : uint8_t { mixed, global, shared, local, parameters };

  [[gnu::always_inline]] Uniform(Warp& warp, Space space, const Lanes<uint64_t>& given, LaneMask lanes,
                                 uint32_t bytes)
      : addresses(filled(given, lanes, copy_)), differences(differences_of(addresses)) {
    const uint64_t first = addresses[0];
    if (((differences | first) & (bytes - 1)) != 0) return;
    if (space == Space::generic && differences >> 48 != 0) return;
    if (space == Space::generic) space = space_of(first);
    if (space == Space::global || space == Space::constant) {
      if (first >> 48 == 0) memory = Memory::global;
      return;
    }
#pragma GCC ivdep
    for (int lane = 0; lane < kLanes; ++lane) offsets[lane] = static_cast<uint32_t>(addresses[lane]);
    range = differences == 0 ? Range{offsets[0], offsets[0]} : Range::of(offsets);
    const Grid& grid = warp.block.grid;
    if (space == Space::shared) {
      if (range.is_shared(warp.block, bytes)) memory = Memory::shared;
    } else if (range.lies_in(0, grid.program.local_bytes, bytes)) {
      memory = Memory::local;
    } else if (space == Space::parameter &&
               range.lies_in(kFirstParameterAddress, kFirstParameterAddress + grid.parameters.size(),
                             bytes)) {
      memory = Memory::parameters;
    }
  }

 private:
  alignas(32) Lanes<uint64_t> copy_;

 public:
  const Lanes<uint64_t>& addresses;
  uint64_t differences;
  Memory memory = Memory::mixed;
  /// In a memory other than global.
  Range range;
  alignas(32) Lanes<uint32_t> offsets;
};

[[gnu::always_inline]] inline void check_shared_reads(Warp& warp, const Step& step,
                                                      const Lanes<uint32_t>& offsets, Range range,
                                                      LaneMask lanes, uint32_t bytes) {
  SharedShadow& shadow = warp.block.shadow;
  const Timeline& timeline = warp.state.timeline;
  if (shadow.log_read(timeline, step.origin, offsets, lanes, bytes, range.lowest, range.highest)) return;
  const Access access = timeline.access(step.origin, Use::read);
  SharedShadow::Visit visit = shadow.begin(timeline, access, range.lowest, range.highest);
  for (const int lane : LanesOf(lanes))
    touch(visit, offsets[lane], warp, access, lane, nullptr, bytes, nullptr);
}

[[gnu::always_inline]] inline void check_global_reads(Warp& warp, const Step& step, const Uniform& reads,
                                                      LaneMask lanes, uint32_t bytes) {
  GlobalShadow& shadow = warp.block.grid.shadow;
  if (reads.differences >> GlobalShadow::kRegionShift == 0 && !shadow.may_hold_writes(reads.addresses[0]))
    return;
  const Access access = warp.state.timeline.access(step.origin, Use::read);
  shadow.begin(warp.state.timeline, access);
  for (const int lane : LanesOf(lanes)) {
    if (const Conflict* conflict = shadow.touch(reads.addresses[lane], bytes, lane))
      warp.state.racy_values.add(warp, step, access, lane, *conflict, RacyValues::Load::global);
  }
}

template <uint32_t kBytes>
[[gnu::flatten]] void store_lanes(Warp& warp, const Step& step, const Access& access, Space space,
                                  const Lanes<uint64_t>& addresses, LaneMask lanes, const std::byte* values) {
  const Timeline& timeline = warp.state.timeline;
  const Uniform writes(warp, space, addresses, lanes, kBytes);
  const auto for_each_lane = [&](const auto& check_and_locate) {
    for (const int lane : LanesOf(lanes)) {
      const std::byte* value = values + size_t{kBytes} * lane;
      std::memcpy(check_and_locate(lane, value), value, kBytes);
    }
  };
  if (kBytes <= kPieceBytes && writes.memory == Uniform::Memory::global) {
    GlobalShadow& shadow = warp.block.grid.shadow;
    shadow.begin(timeline, access);
    for_each_lane([&](int lane, const std::byte* value) {
      auto* data = reinterpret_cast<std::byte*>(addresses[lane]);
      touch(shadow, addresses[lane], warp, access, lane, data, kBytes, value);
      return data;
    });
  } else if (kBytes <= kPieceBytes && writes.memory == Uniform::Memory::shared) {
    warp.block.has_async_accesses |= access.actor != Actor::thread;
    std::byte* memory = warp.block.shared.data();
    SharedShadow::Visit visit =
        warp.block.shadow.begin(timeline, access, writes.range.lowest, writes.range.highest);
    for_each_lane([&](int lane, const std::byte* value) {
      std::byte* data = memory + writes.offsets[lane];
      touch(visit, writes.offsets[lane], warp, access, lane, data, kBytes, value);
      return data;
    });
  } else if (writes.memory == Uniform::Memory::local) {
    const size_t stride = warp.block.grid.program.local_bytes;
    std::byte* local = warp.state.local.data();
    for_each_lane(
        [&](int lane, const std::byte* /*value*/) { return local + lane * stride + writes.offsets[lane]; });
  } else {
    for_each_lane([&](int lane, const std::byte* value) {
      const Place place = locate(warp, step, space, addresses[lane], lane, kBytes, kBytes);
      check_races(warp, access, lane, place, kBytes, value);
      return place.data;
    });
  }
}

}  // namespace

Block& holder_of(Warp& warp, const Step& step, uint64_t address, uint32_t bytes) {
  const auto& blocks = warp.block.cluster.blocks;
  const uint32_t rank = static_cast<uint32_t>(address) >> kSharedRankShift;
  Block& holder = rank == 0 || rank > blocks.size() ? warp.block : *blocks[rank - 1];
  const uint32_t offset = static_cast<uint32_t>(address) & (rank > blocks.size() ? ~0U : kSharedOffsetMask);
  if (offset < warp.block.grid.program.lowest_shared_address ||
      uint64_t{offset} + bytes > holder.shared.size()) {
    fail_outside(warp, step, "shared", static_cast<int32_t>(offset - kFirstSharedAddress), bytes,
                 holder.shared.size() - kFirstSharedAddress);
  }
  if (holder.live_warps == 0)
    warp.fail(
        step, Fault::Kind::race,
        fmt::format("block {} has exited before this access to its shared memory", to_string(holder.index)));
  return holder;
}

[[gnu::noinline]] Place locate(Warp& warp, const Step& step, Space space, uint64_t address, int lane,
                               uint32_t bytes, uint32_t alignment) {
  if ((address & (alignment - 1)) != 0)
    warp.fail(step, Fault::Kind::crash,
              fmt::format("a misaligned address, {} past a multiple of {}", address % alignment, alignment));
  if (space == Space::generic) space = space_of(address);
  if (space == Space::global || space == Space::constant) {
    if (address >> 48 != 0)
      warp.fail(step, Fault::Kind::illegal_address, fmt::format("an access to address {:#x}", address));
    return {.data = reinterpret_cast<std::byte*>(address), .is_global = true};
  }
  if (space == Space::shared) {
    Block& holder = holder_of(warp, step, address, bytes);
    return {.data = holder.shared.data() + (address & kSharedOffsetMask), .holder = &holder};
  }
  Grid& grid = warp.block.grid;
  const bool is_kernels = space == Space::parameter && address >= kFirstParameterAddress / 2;
  const auto offset = static_cast<int32_t>(address - (is_kernels ? kFirstParameterAddress : 0));
  const size_t size = is_kernels ? grid.parameters.size() : grid.program.local_bytes;
  if (offset < 0 || offset + size_t{bytes} > size)
    fail_outside(warp, step, is_kernels ? "parameter" : "local", offset, bytes, size);
  return {.data = (is_kernels ? grid.parameters.data() : warp.state.local.data() + lane * size) + offset};
}

[[gnu::noinline]] void check_races(Warp& warp, const Access& access, int lane, const Place& place,
                                   uint32_t bytes, const std::byte* values) {
  const uint32_t piece = std::min(bytes, kPieceBytes);
  const auto touch_all = [&](auto& shadow, auto address) {
    for (uint32_t done = 0; done < bytes; done += piece)
      touch(shadow, address + done, warp, access, lane, place.data + done, piece,
            values != nullptr ? values + done : nullptr);
  };
  if (bytes == 0) return;
  if (place.holder != nullptr) {
    const auto address = static_cast<uint32_t>(place.data - place.holder->shared.data());
    place.holder->has_async_accesses |= access.actor != Actor::thread;
    SharedShadow::Visit visit =
        place.holder->shadow.begin(warp.state.timeline, access, address, address + bytes - 1);
    if (bytes <= kPieceBytes || !place.holder->shadow.touch_unless_racing(address, bytes, lane))
      touch_all(visit, address);
  } else if (place.is_global) {
    GlobalShadow& shadow = warp.block.grid.shadow;
    const auto address = reinterpret_cast<uint64_t>(place.data);
    if (access.use == Use::read && !shadow.may_hold_writes(address) &&
        !shadow.may_hold_writes(address + bytes - 1))
      return;
    shadow.begin(warp.state.timeline, access);
    touch_all(shadow, address);
  }
}

const std::byte* locate_shared_reads(Warp& warp, const Step& step, Lanes<uint32_t>& addresses, LaneMask lanes,
                                     uint32_t bytes, bool& are_alike) {
  filled(addresses, lanes, addresses);
  const uint32_t differences = differences_of(addresses);
  const Range range = differences == 0 ? Range{addresses[0], addresses[0]} : Range::of(addresses);
  if (((differences | range.lowest) & (bytes - 1)) != 0 || !range.is_shared(warp.block, bytes))
    return nullptr;
  check_shared_reads(warp, step, addresses, range, lanes, bytes);
  are_alike = differences == 0;
  return warp.block.shared.data();
}

bool locate_reads(Warp& warp, const Step& step, Space space, const Lanes<uint64_t>& addresses, LaneMask lanes,
                  uint32_t bytes, Lanes<const std::byte*>& places) {
  const Uniform reads(warp, space, addresses, lanes, bytes);
  const auto place_in = [&](const std::byte* memory, size_t stride = 0) {
#pragma GCC ivdep
    for (int lane = 0; lane < kLanes; ++lane) places[lane] = memory + lane * stride + reads.offsets[lane];
    return reads.differences == 0 && stride == 0;
  };
  switch (bytes <= kPieceBytes ? reads.memory : Uniform::Memory::mixed) {
    case Uniform::Memory::global:
      check_global_reads(warp, step, reads, lanes, bytes);
#pragma GCC ivdep
      for (int lane = 0; lane < kLanes; ++lane)
        places[lane] = reinterpret_cast<const std::byte*>(reads.addresses[lane]);
      return reads.differences == 0;
    case Uniform::Memory::shared:
      check_shared_reads(warp, step, reads.offsets, reads.range, lanes, bytes);
      return place_in(warp.block.shared.data());
    case Uniform::Memory::local:
      return place_in(warp.state.local.data(), warp.block.grid.program.local_bytes);
    case Uniform::Memory::parameters:
      return place_in(warp.block.grid.parameters.data() - kFirstParameterAddress);
    case Uniform::Memory::mixed:
      break;
  }
  const Access access = warp.state.timeline.access(step.origin, Use::read);
  for (const int lane : LanesOf(lanes)) {
    const Place place = locate(warp, step, space, addresses[lane], lane, bytes, bytes);
    check_races(warp, access, lane, place, bytes);
    places[lane] = place.data;
  }
  for (const int lane : LanesOf(~lanes)) places[lane] = places[first_lane(lanes)];
  return false;
}

void load(Warp& warp, const Step& step, Space space, const Lanes<uint64_t>& addresses, LaneMask lanes,
          int bytes, void* values) {
  Lanes<const std::byte*> places;
  locate_reads(warp, step, space, addresses, lanes, bytes, places);
  for (const int lane : LanesOf(lanes)) {
    std::byte* value = static_cast<std::byte*>(values) + static_cast<ptrdiff_t>(lane) * bytes;
    bytes == 16 ? std::memcpy(value, places[lane], 16) : std::memcpy(value, places[lane], bytes);
  }
}

void store(Warp& warp, const Step& step, const Access& access, Space space, const Lanes<uint64_t>& addresses,
           LaneMask lanes, int bytes, const void* values) {
  static constexpr std::array kBySize = {store_lanes<1>, store_lanes<2>,  store_lanes<4>,
                                         store_lanes<8>, store_lanes<16>, store_lanes<32>};
  kBySize[std::countr_zero<unsigned>(bytes)](warp, step, access, space, addresses, lanes,
                                             static_cast<const std::byte*>(values));
}

void store(Warp& warp, const Step& step, Space space, const Lanes<uint64_t>& addresses, LaneMask lanes,
           int bytes, const void* values) {
  store(warp, step, warp.state.timeline.access(step.origin, Use::write), space, addresses, lanes, bytes,
        values);
}

Access group_access(Warp& warp, const Step& step, AsyncGroups& groups, Actor actor, Use use) {
  Access access = warp.state.timeline.access(step.origin, use);
  access.agent = warp.block.cluster.agent_of(groups);
  access.time = groups.open;
  access.actor = actor;
  return access;
}

const std::byte* read_for_wgmma(Warp& warp, const Step& step, uint32_t address, uint32_t bytes) {
  // The four warps' wgmmas are one agent, since a wait in any of them is for all.
  AsyncGroups& groups = warp.state.wgmmas;
  groups.agent =
      warp.block.cluster.agent_of(warp.block.states[warp.index - warp.index % kWarpsInWarpgroup].wgmmas);
  const Access access = group_access(warp, step, groups, Actor::wgmma, Use::read);
  const Place place = locate(warp, step, Space::shared, address, 0, bytes, kPieceBytes);
  check_races(warp, access, 0, place, bytes);
  return place.data;
}

const std::byte* shared_origin(const Warp& warp) { return warp.block.shared.data(); }

}  // namespace karat::emulator
