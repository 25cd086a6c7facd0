// mbarriers. A step's first operand is the address of one.
#include <utility>

#include "tools/emulator/instructions/ordering.h"
#include "tools/emulator/instructions/table.h"
#include "tools/emulator/machine/barriers.h"

namespace karat::emulator {
namespace {

/// What an arrival returns: the phase, and below it the arrivals that were pending.
constexpr int kPhaseShift = 32;

Mbarrier& barrier_of(Warp& warp, const Step& step, int lane) {
  return find_mbarrier(warp, step, lane, warp.lanes<uint64_t>(step[0])[lane]);
}

void read_barrier(Decoder& decoder, int index) {
  decoder.need("b64");
  decoder.read_address(index, decoder.take_space());
}

void initialise(Warp& warp, const Step& step, LaneMask lanes) {
  for (const int lane : LanesOf(lanes))
    initialise_mbarrier(warp, step, lane, warp.lanes<uint64_t>(step[0])[lane],
                        warp.lanes<uint32_t>(step[1])[lane]);
}

void decode_init(Decoder& decoder) {
  decoder.need("init");
  read_barrier(decoder, 0);
  decoder.read(1, Type::u32);
  decoder.emit(initialise);
}

void invalidate(Warp& warp, const Step& step, LaneMask lanes) {
  // Several threads may do so, as Triton's do.
  for (const int lane : LanesOf(lanes)) {
    const uint64_t address = warp.lanes<uint64_t>(step[0])[lane];
    holder_of(warp, step, address, sizeof(uint64_t)).mbarriers[address & kSharedOffsetMask].is_valid = false;
  }
}

void decode_inval(Decoder& decoder) {
  decoder.need("inval");
  read_barrier(decoder, 0);
  decoder.emit(invalidate);
}

struct Arriving {
  bool releases;
  bool drops;
  bool expects_bytes;
};

void arrive(Warp& warp, const Step& step, LaneMask lanes) {
  const auto how = step.options<Arriving>();
  const Clock& clock = how.releases ? warp.state.timeline.release(warp.or_all(lanes))
                                    : warp.state.timeline.released_by_fence();
  const Mbarrier* joined = nullptr;
  for (const int lane : LanesOf(lanes)) {
    Mbarrier& barrier = barrier_of(warp, step, lane);
    const uint32_t count = warp.lanes<uint32_t>(step[1])[lane];
    const int64_t arrivals = how.expects_bytes ? 1 : count;
    if (std::exchange(joined, &barrier) != &barrier) barrier.gathering.join(clock);
    warp.lanes<uint64_t>(step[2])[lane] = uint64_t{barrier.phase} << kPhaseShift | barrier.pending;
    if (how.drops) barrier.expected -= static_cast<int32_t>(arrivals);
    adjust_mbarrier(warp, step, lane, barrier, -arrivals, how.expects_bytes ? count : 0);
  }
}

void decode_arrive(Decoder& decoder) {
  decoder.ignore({"release", "noComplete"});
  take_scope(decoder);
  read_barrier(decoder, 1);
  decoder.operand_count() > 2 ? decoder.read(2, Type::u32) : decoder.read_literal(1, Type::u32);
  decoder.write(0, Type::b64);
  decoder.emit(arrive, Arriving{.releases = !decoder.take("relaxed"),
                                .drops = decoder.need_one_of({"arrive", "arrive_drop"}) == 1,
                                .expects_bytes = decoder.take("expect_tx")});
}

/// The options are 1 to expect the bytes and -1 to complete them.
void count_bytes(Warp& warp, const Step& step, LaneMask lanes) {
  for (const int lane : LanesOf(lanes))
    adjust_mbarrier(warp, step, lane, barrier_of(warp, step, lane), 0,
                    step.options<int64_t>() * warp.lanes<uint32_t>(step[1])[lane]);
}

void decode_bytes(Decoder& decoder) {
  decoder.take("relaxed");
  take_scope(decoder);
  read_barrier(decoder, 0);
  decoder.read(1, Type::u32);
  decoder.emit<int64_t>(count_bytes, decoder.need_one_of({"expect_tx", "complete_tx"}) == 0 ? 1 : -1);
}

/// The options say whether the operand is a parity. Lanes whose phase is not complete give way to others.
void test(Warp& warp, const Step& step, LaneMask lanes) {
  const auto& addresses = warp.lanes<uint64_t>(step[0]);
  const auto& phases = warp.lanes<uint64_t>(step[1]);
  LaneMask complete = 0;
  for (LaneMask rest = lanes; rest != 0;) {
    const int first = first_lane(rest);
    LaneMask alike = 0;
    for (int lane = 0; lane < kLanes; ++lane)
      alike |= kLaneBits[lane] & -static_cast<LaneMask>(((addresses[lane] ^ addresses[first]) |
                                                         (phases[lane] ^ phases[first])) == 0);
    rest &= ~alike;
    Mbarrier& barrier = barrier_of(warp, step, first);
    if (((phases[first] >> (step.options<bool>() ? 0 : kPhaseShift) ^ barrier.phase) & 1) == 0) continue;
    complete |= alike;
    pass_mbarrier(warp, step, alike & lanes, barrier);
  }
  warp.write_predicate(step[2], complete, lanes);
  if ((lanes & ~complete) != 0) warp.pause(lanes & ~complete, Warp::Status::yielded);
}

void decode_test(Decoder& decoder) {
  if (decoder.need_one_of({"test_wait", "try_wait"}) == 1 && decoder.operand_count() > 3) decoder.operand(3);
  decoder.ignore({"acquire", "relaxed"});
  take_scope(decoder);
  read_barrier(decoder, 1);
  decoder.read(2, Type::b64);
  decoder.write(0, Type::pred);
  decoder.emit(test, decoder.take("parity"));
}

void copy_count(Warp& warp, const Step& step, LaneMask lanes) {
  warp.write(step[0], warp.lanes<uint32_t>(step[1]), lanes);
}

void decode_pending_count(Decoder& decoder) {
  decoder.ignore({"pending_count", "b64"});
  decoder.write(0, Type::u32);
  decoder.read(1, Type::u32);
  decoder.emit(copy_count);
}

constexpr Form kForms[] = {
    {"mbarrier", "init", decode_init},
    {"mbarrier", "inval", decode_inval},
    {"mbarrier", "arrive arrive_drop", decode_arrive},
    {"mbarrier", "expect_tx complete_tx", decode_bytes},
    {"mbarrier", "test_wait try_wait", decode_test},
    {"mbarrier", "pending_count", decode_pending_count},
};

}  // namespace

Forms mbarrier_forms() { return kForms; }

}  // namespace karat::emulator
