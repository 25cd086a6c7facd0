// Instructions in which the lanes of a mask exchange values: shuffles, votes and their kin.
#include <fmt/core.h>

#include "tools/emulator/decode/builder.h"
#include "tools/emulator/instructions/reduction.h"
#include "tools/emulator/instructions/table.h"
#include "tools/emulator/machine/state.h"

namespace karat::emulator {
namespace {

// A step's operands are the mask, the value that each lane offers, a result, a predicate result, and any
// others.
enum : uint8_t { kMask, kOffer, kResult, kFlag, kOthers };

/// For lanes that come apart, perhaps to different instructions. Returns those that now have their answer.
template <class T>
LaneMask offer(Warp& warp, LaneMask lanes, LaneMask members, const Lanes<T>& values, Meeting meeting) {
  if (!warp.state.exchange) warp.state.exchange = std::make_unique<Exchange>();
  Exchange& exchange = *warp.state.exchange;
  for (const int lane : LanesOf(lanes & ~exchange.answered)) {
    exchange.offers[lane] = values[lane];
    exchange.members[lane] = members;
    exchange.offering |= kLaneBits[lane];
  }
  const LaneMask needed = members & warp.live();
  LaneMask missing = needed & ~exchange.offering;
  for (const int lane : LanesOf(needed)) {
    if ((exchange.members[lane] & warp.live()) != needed) missing |= kLaneBits[lane];
  }
  if (missing == 0) {
    for (const int lane : LanesOf(needed)) {
      exchange.answers[lane] = exchange.offers;
      exchange.answered_by[lane] = needed;
    }
    exchange.offering &= ~needed;
    exchange.answered |= needed;
    warp.order_lanes(needed, meeting);
    warp.wake(needed);
  }
  const LaneMask done = lanes & exchange.answered;
  exchange.answered &= ~done;
  if (done != lanes) warp.repeat(lanes & ~done, Warp::Status::converging);
  return done;
}

/// Calls `finish(lanes, members, values)` for lanes whose members have all come. Lanes that have exited are
/// none.
template <class T, class Finish>
void exchange(Warp& warp, const Step& step, LaneMask lanes, const Lanes<T> values, const Finish& finish,
              Meeting meeting = Meeting::exchange) {
  const Lanes<uint32_t> masks = warp.lanes<uint32_t>(step[kMask]);
  for (LaneMask rest = lanes; rest != 0;) {
    const LaneMask members = masks[first_lane(rest)];
    LaneMask team = 0;
    for (int lane = 0; lane < kLanes; ++lane)
      team |= kLaneBits[lane] & -static_cast<LaneMask>(masks[lane] == members);
    team &= rest;
    rest &= ~team;
    if ((team & ~members) != 0)
      warp.fail(step, Fault::Kind::crash,
                fmt::format("lane {} is not in its own mask, {:#x}", first_lane(team & ~members), members));
    const Exchange* slow = warp.state.exchange.get();
    if (team == (members & warp.live()) &&
        (slow == nullptr || ((slow->offering | slow->answered) & team) == 0)) {
      warp.order_lanes(team, meeting);
      finish(team, team, values);
      continue;
    }
    for (const int lane : LanesOf(offer(warp, team, members, values, meeting))) {
      Lanes<T> answers;
      std::ranges::copy(warp.state.exchange->answers[lane], answers.begin());
      finish(kLaneBits[lane], warp.state.exchange->answered_by[lane], answers);
    }
  }
}

void name_operands(Decoder& decoder, const ptx::Operand& offered, Type offered_type,
                   const ptx::Operand& target) {
  static const ptx::Operand kNothing = {.name = "_"};
  const bool is_pair = target.kind == ptx::Operand::Kind::pair;
  const bool is_flag = decoder.builder().register_type(target) == Type::pred;
  decoder.need("sync");
  decoder.read(std::max(decoder.operand_count() - 1, 0), Type::b32);
  decoder.read(offered, offered_type);
  decoder.write(is_pair ? target.items[0] : is_flag ? kNothing : target, Type::b32);
  decoder.write(is_pair ? target.items[1] : is_flag ? target : kNothing, Type::pred);
}

enum class Shuffle : uint8_t { up, down, bfly, idx };

template <Shuffle kMode>
void shuffle(Warp& warp, const Step& step, LaneMask arrived) {
  exchange(warp, step, arrived, warp.lanes<uint32_t>(step[kOffer]),
           [&](LaneMask lanes, LaneMask members, const Lanes<uint32_t>& values) {
             const auto& offsets = warp.lanes<int32_t>(step[kOthers]);
             const auto& bounds = warp.lanes<int32_t>(step[kOthers + 1]);
             Lanes<uint32_t> sources;
             LaneMask in_range = 0;
             for (int lane = 0; lane < kLanes; ++lane) {
               const int offset = offsets[lane] & 31;
               const int segment = bounds[lane] >> 8 & 31;
               const int limit = (lane & segment) | (bounds[lane] & 31 & ~segment);
               const int source = kMode == Shuffle::up     ? lane - offset
                                  : kMode == Shuffle::down ? lane + offset
                                  : kMode == Shuffle::bfly ? lane ^ offset
                                                           : (lane & segment) | (offset & ~segment);
               const bool is_in_range = kMode == Shuffle::up ? source >= limit : source <= limit;
               sources[lane] = is_in_range ? source : lane;
               in_range |= kLaneBits[lane] & -static_cast<LaneMask>(is_in_range);
             }
             // What a lane outside the mask gives is undefined. All ones are a NaN in every format.
             Lanes<uint32_t> results;
             for (int lane = 0; lane < kLanes; ++lane) results[lane] = values[sources[lane]];
             for (int lane = 0; members != kAllLanes && lane < kLanes; ++lane)
               results[lane] |= (members >> sources[lane] & 1) - 1;
             warp.write(step[kResult], results, lanes);
             warp.write_predicate(step[kFlag], in_range, lanes);
           });
}

void decode_shfl(Decoder& decoder) {
  constexpr Handler kHandlers[] = {shuffle<Shuffle::up>, shuffle<Shuffle::down>, shuffle<Shuffle::bfly>,
                                   shuffle<Shuffle::idx>};
  decoder.need("b32");
  name_operands(decoder, decoder.operand(1), Type::b32, decoder.operand(0));
  decoder.read(2, Type::b32);
  decoder.read(3, Type::b32);
  decoder.emit(kHandlers[decoder.need_one_of({"up", "down", "bfly", "idx"})]);
}

enum class Vote : uint8_t { all, any, uni, ballot };

void vote(Warp& warp, const Step& step, LaneMask arrived) {
  const LaneMask offered = warp.predicate(step[kOffer]);
  Lanes<uint32_t> bits;
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = offered & kLaneBits[lane];
  exchange(warp, step, arrived, bits, [&](LaneMask lanes, LaneMask members, const Lanes<uint32_t>& values) {
    LaneMask ballot = 0;
    for (const uint32_t value : values) ballot |= value;
    ballot &= members;
    const Vote kind = step.options<Vote>();
    const bool holds =
        kind == Vote::any ? ballot != 0 : ballot == members || (kind == Vote::uni && ballot == 0);
    warp.fill(step[kResult], ballot, lanes);
    warp.write_predicate(step[kFlag], holds ? kAllLanes : 0, lanes);
  });
}

void decode_vote(Decoder& decoder) {
  const auto kind = static_cast<Vote>(decoder.need_one_of({"all", "any", "uni", "ballot"}));
  decoder.need(kind == Vote::ballot ? "b32" : "pred");
  name_operands(decoder, decoder.operand(1), Type::pred, decoder.operand(0));
  decoder.emit(vote, kind);
}

template <class T>
void match(Warp& warp, const Step& step, LaneMask arrived) {
  exchange(warp, step, arrived, warp.lanes<T>(step[kOffer]),
           [&](LaneMask lanes, LaneMask members, const Lanes<T>& values) {
             for (const int lane : LanesOf(lanes)) {
               LaneMask equals = 0;
               for (const int other : LanesOf(members))
                 equals |= values[other] == values[lane] ? kLaneBits[other] : 0;
               const bool needs_all = step.options<bool>();
               warp.lanes<uint32_t>(step[kResult])[lane] = needs_all && equals != members ? 0 : equals;
               warp.write_predicate(step[kFlag], equals == members ? kAllLanes : 0, kLaneBits[lane]);
             }
           });
}

void decode_match(Decoder& decoder) {
  const bool is_wide = decoder.need_one_of({"b32", "b64"}) == 1;
  name_operands(decoder, decoder.operand(1), is_wide ? Type::b64 : Type::b32, decoder.operand(0));
  decoder.emit(is_wide ? match<uint64_t> : match<uint32_t>, decoder.need_one_of({"any", "all"}) == 1);
}

void reduce_lanes(Warp& warp, const Step& step, LaneMask arrived) {
  exchange(warp, step, arrived, warp.lanes<uint32_t>(step[kOffer]),
           [&](LaneMask lanes, LaneMask members, const Lanes<uint32_t>& values) {
             const auto reduction = step.options<Reduction>();
             uint32_t result = values[first_lane(members)];
             for (const int lane : LanesOf(members & (members - 1)))
               reduction.apply(reinterpret_cast<std::byte*>(&result), Reduction::Unit::shared, values[lane]);
             warp.fill(step[kResult], result, lanes);
           });
}

void decode_redux(Decoder& decoder) {
  const Reduction reduction = take_reduction(decoder);
  if (!is_integer(reduction.type) || reduction.bytes() != 4) decoder.reject();
  name_operands(decoder, decoder.operand(1), Type::b32, decoder.operand(0));
  decoder.emit(reduce_lanes, reduction);
}

void elect(Warp& warp, const Step& step, LaneMask arrived) {
  exchange(
      warp, step, arrived, Lanes<uint32_t>{},
      [&](LaneMask lanes, LaneMask members, const Lanes<uint32_t>& /*values*/) {
        warp.fill<uint32_t>(step[kResult], first_lane(members), lanes);
        warp.write_predicate(step[kFlag], members & -members, lanes);
      },
      step.options<Meeting>());
}

/// bar.warp.sync is an election whose result nobody wants.
void decode_elect(Decoder& decoder) {
  const bool only_waits = decoder.take("warp");
  name_operands(decoder, {.kind = ptx::Operand::Kind::integer}, Type::b32,
                only_waits ? ptx::Operand{.name = "_"} : decoder.operand(0));
  decoder.emit(elect, only_waits ? Meeting::barrier : Meeting::exchange);
}

void active_mask(Warp& warp, const Step& step, LaneMask lanes) { warp.fill(step[0], lanes, lanes); }

void decode_activemask(Decoder& decoder) {
  decoder.need("b32");
  decoder.write(0, Type::b32);
  decoder.emit(active_mask);
}

constexpr Form kForms[] = {
    {"shfl", "", decode_shfl},
    {"vote", "", decode_vote},
    {"match", "", decode_match},
    {"redux", "", decode_redux},
    {"elect", "", decode_elect},
    {"bar", "warp", decode_elect},
    {"activemask", "", decode_activemask},
};

}  // namespace

Forms collective_forms() { return kForms; }

}  // namespace karat::emulator
