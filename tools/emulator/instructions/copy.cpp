// cp.async, and the groups of bulk copies.
//
// A copy moves its data at once, but as an agent of its own: only a wait puts it before what follows.
#include "tools/emulator/decode/builder.h"
#include "tools/emulator/instructions/ordering.h"
#include "tools/emulator/instructions/table.h"
#include "tools/emulator/machine/barriers.h"

namespace karat::emulator {
namespace {

struct Copy {
  uint32_t bytes;
  bool takes_predicate;  ///< that says to read nothing, in place of the bytes to read
};

void copy(Warp& warp, const Step& step, LaneMask lanes) {
  const auto how = step.options<Copy>();
  const Lanes<uint64_t>& sources = warp.lanes<uint64_t>(step[1]);
  Lanes<std::array<std::byte, 16>> values{};
  LaneMask whole = 0;
  for (const int lane : LanesOf(lanes)) {
    const uint32_t bytes = !how.takes_predicate                      ? warp.lanes<uint32_t>(step[2])[lane]
                           : has_lane(warp.predicate(step[2]), lane) ? 0
                                                                     : how.bytes;
    if (bytes > how.bytes) warp.fail(step, Fault::Kind::crash, "a copy reads more bytes than it writes");
    if (bytes == how.bytes) whole |= kLaneBits[lane];
    if (bytes == how.bytes || bytes == 0) continue;
    const Place source = locate(warp, step, Space::global, sources[lane], lane, how.bytes, how.bytes);
    check_races(warp, warp.state.timeline.access(step.origin, Use::read), lane, source,
                std::bit_floor(bytes));
    std::memcpy(reinterpret_cast<std::byte*>(&values) + size_t{how.bytes} * lane, source.data, bytes);
  }
  const auto bytes = static_cast<int>(how.bytes);
  if (whole != 0) load(warp, step, Space::global, sources, whole, bytes, &values);
  warp.state.copies.starters |= lanes;
  store(warp, step, group_access(warp, step, warp.state.copies, Actor::copy, Use::write), Space::shared,
        warp.lanes<uint64_t>(step[0]), lanes, bytes, &values);
}

void decode_copy(Decoder& decoder) {
  const int count = decoder.operand_count() - (decoder.has("L2::cache_hint") ? 1 : 0);
  ignore_cache_hints(decoder);
  decoder.need("async");
  if (decoder.take_space() != Space::shared || decoder.take_space() != Space::global) decoder.reject();
  const int64_t bytes = decoder.literal(2);
  if (bytes != 4 && bytes != 8 && bytes != 16) decoder.reject();
  const bool takes_predicate = count > 3 && decoder.builder().register_type(decoder.operand(3)) == Type::pred;
  decoder.read_address(0, Space::shared);
  decoder.read_address(1, Space::global);
  decoder.read(count > 3 ? 3 : 2, takes_predicate ? Type::pred : Type::u32);
  decoder.emit(copy, Copy{static_cast<uint32_t>(bytes), takes_predicate});
}

struct Groups {
  bool is_bulk;
  bool commits;
  bool only_reads;
  int64_t pending;  ///< after the wait; -1 for none
};

/// Each lane has groups of its own, and by strict rules its wait tells it of no other lane's.
void commit_and_wait(Warp& warp, const Step& step, LaneMask lanes) {
  const auto how = step.options<Groups>();
  Timeline& timeline = warp.state.timeline;
  const auto apply = [&](AsyncGroups& groups, bool waits) {
    if (timeline.is_strict() && groups.starters != 0 && (groups.starters & lanes) == 0) return;
    if (how.commits) groups.commit();
    if (waits && how.pending >= 0)
      timeline.complete(groups, how.pending, timeline.is_strict() ? 0 : warp.or_all(lanes));
  };
  apply(how.is_bulk ? warp.state.bulk_reads : warp.state.copies, true);
  if (how.is_bulk) apply(warp.state.bulk_writes, !how.only_reads);
}

void decode_groups(Decoder& decoder) {
  decoder.need("async");
  const bool is_bulk = decoder.take("bulk");
  const bool only_reads = is_bulk && decoder.take("read");
  const int kind = decoder.need_one_of({"commit_group", "wait_group", "wait_all"});
  decoder.emit(commit_and_wait, Groups{is_bulk, kind != 1, only_reads,
                                       kind == 0   ? -1
                                       : kind == 1 ? decoder.literal(0)
                                                   : 0});
}

/// The options are the arrivals that each lane makes: none, unless .noinc says that the count includes it.
void arrive_after_copies(Warp& warp, const Step& step, LaneMask lanes) {
  AsyncGroups& copies = warp.state.copies;
  Clock clock = warp.state.timeline.release();
  clock.see(warp.block.cluster.agent_of(copies), copies.open++);
  for (const int lane : LanesOf(lanes)) {
    Mbarrier& barrier = find_mbarrier(warp, step, lane, warp.lanes<uint64_t>(step[0])[lane]);
    barrier.gathering.join(clock);
    adjust_mbarrier(warp, step, lane, barrier, -step.options<int>(), 0);
  }
}

void decode_arrival(Decoder& decoder) {
  decoder.ignore({"async", "mbarrier", "arrive", "b64"});
  decoder.read_address(0, decoder.take_space());
  decoder.emit(arrive_after_copies, decoder.take("noinc") ? 1 : 0);
}

constexpr Form kForms[] = {
    {"cp", "ca cg", decode_copy},
    {"cp", "commit_group wait_group wait_all", decode_groups},
    {"cp", "arrive", decode_arrival},
};

}  // namespace

Forms copy_forms() { return kForms; }

}  // namespace karat::emulator
