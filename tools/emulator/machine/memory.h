// Memory as instructions see it: every access is checked for bounds, alignment and races.
//
// Global addresses are the host's. Shared and local memory appear in the generic space through windows where
// the host has no addresses.
#pragma once

#include "tools/emulator/machine/warp.h"
#include "tools/emulator/races/access.h"

namespace karat::emulator {

struct AsyncGroups;

inline constexpr uint64_t kSharedWindow = uint64_t{0x5E} << 48;
inline constexpr uint64_t kLocalWindow = uint64_t{0x5F} << 48;
/// The upper bits of a shared address are 0 for the warp's own block, or one more than a rank in the cluster.
inline constexpr int kSharedRankShift = 24;
inline constexpr uint32_t kSharedOffsetMask = (1U << kSharedRankShift) - 1;

constexpr bool is_in_window(uint64_t generic_address, uint64_t window) {
  return generic_address >> 32 == window >> 32;
}

/// Where bytes lie on the host.
struct Place {
  std::byte* data;
  Block* holder;  ///< null unless they are in shared memory
  bool is_global;
};

/// Checks bounds but not races. `bytes` is a multiple of `alignment`, a power of two.
Place locate(Warp& warp, const Step& step, Space space, uint64_t address, int lane, uint32_t bytes,
             uint32_t alignment);
/// The block in whose shared memory an address of the cluster lies.
Block& holder_of(Warp& warp, const Step& step, uint64_t address, uint32_t bytes);
/// Checks one lane's access for races, and records it. `bytes` is a power of two or a multiple of 16. A write
/// gives the values that it is about to store: one that changes nothing races with nothing.
void check_races(Warp& warp, const Access& access, int lane, const Place& place, uint32_t bytes,
                 const std::byte* values = nullptr);
[[noreturn]] void report_race(const Warp& warp, const Access& access, int lane, const Conflict& conflict,
                              const std::string& target);

/// An access by the open group of a warp's asynchronous operations.
Access group_access(Warp& warp, const Step& step, AsyncGroups& groups, Actor actor, Use use);

/// Where each lane reads, once that is checked. Lanes that take no part get another lane's place. Returns
/// true only if all have the same.
bool locate_reads(Warp& warp, const Step& step, Space space, const Lanes<uint64_t>& addresses, LaneMask lanes,
                  uint32_t bytes, Lanes<const std::byte*>& places);

/// A shortcut for reads of at most 16 bytes at shared addresses of 32 bits, which then count from the place
/// that it returns. Null if they are not all aligned and in the block's own memory.
const std::byte* locate_shared_reads(Warp& warp, const Step& step, Lanes<uint32_t>& addresses, LaneMask lanes,
                                     uint32_t bytes, bool& are_alike);

/// `values` has `bytes` for each of the 32 lanes. `bytes` is a power of two, at most 32.
void load(Warp& warp, const Step& step, Space space, const Lanes<uint64_t>& addresses, LaneMask lanes,
          int bytes, void* values);
void store(Warp& warp, const Step& step, Space space, const Lanes<uint64_t>& addresses, LaneMask lanes,
           int bytes, const void* values);
void store(Warp& warp, const Step& step, const Access& access, Space space, const Lanes<uint64_t>& addresses,
           LaneMask lanes, int bytes, const void* values);

/// A stretch of the block's shared memory that a wgmma reads until a wait completes its group. Both ends are
/// multiples of 16.
const std::byte* read_for_wgmma(Warp& warp, const Step& step, uint32_t address, uint32_t bytes);
/// Where shared address 0 would lie. Nothing is checked.
const std::byte* shared_origin(const Warp& warp);

}  // namespace karat::emulator
