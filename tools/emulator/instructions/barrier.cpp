// The barriers of a block and of a cluster, and the waits for wgmma.
#include "tools/emulator/instructions/table.h"
#include "tools/emulator/machine/barriers.h"

namespace karat::emulator {
namespace {

struct BarrierUse {
  bool is_aligned;  ///< a warp's lanes have to come to the same instruction
  bool waits;
  bool has_count;
};

void arrive(Warp& warp, const Step& step, LaneMask lanes) {
  const auto how = step.options<BarrierUse>();
  if (how.is_aligned && !warp.converge(lanes)) return;
  const int lane = first_lane(lanes);
  arrive_at_barrier(
      warp, step, lanes,
      {.barrier = warp.lanes<uint32_t>(step[0])[lane],
       .threads = how.has_count ? std::optional(warp.lanes<uint32_t>(step[1])[lane]) : std::nullopt,
       .waits = how.waits,
       .votes = warp.predicate(step[2])});
}

enum class Tally : int8_t { none = -1, popc, all, any };

void tally_votes(Warp& warp, const Step& step, LaneMask lanes) {
  const WarpState::AtBarrier& at = warp.state.at_barrier[warp.lanes<uint32_t>(step[1])[first_lane(lanes)]];
  const Tally tally = step.options<Tally>();
  if (tally == Tally::popc) return warp.fill(step[0], at.votes, lanes);
  const bool holds = tally == Tally::all ? at.votes == at.voters : at.votes != 0;
  warp.write_predicate(step[0], holds ? kAllLanes : 0, lanes);
}

void decode_barrier(Decoder& decoder) {
  decoder.take("cta");
  const int kind = decoder.need_one_of({"sync", "arrive", "red"});
  const auto tally = kind == 2 ? static_cast<Tally>(decoder.need_one_of({"popc", "and", "or"})) : Tally::none;
  const int number = tally == Tally::none ? 0 : 1;
  const BarrierUse how = {.is_aligned = decoder.take("aligned") || decoder.opcode() == "bar",
                          .waits = kind != 1,
                          .has_count = decoder.operand_count() > 2 * number + 1};
  decoder.read(number, Type::u32);
  how.has_count ? decoder.read(number + 1, Type::u32) : decoder.read_literal(0, Type::u32);
  tally == Tally::none ? decoder.read_literal(0, Type::pred)
                       : decoder.read(how.has_count ? 3 : 2, Type::pred);
  decoder.emit(arrive, how);
  if (tally == Tally::none) return;
  decoder.need(tally == Tally::popc ? "u32" : "pred");
  decoder.write(0, tally == Tally::popc ? Type::u32 : Type::pred);
  decoder.read(number, Type::u32);
  decoder.emit(tally_votes, tally);
}

void arrive_in_cluster(Warp& warp, const Step& step, LaneMask lanes) {
  arrive_at_cluster_barrier(warp, lanes, step.options<bool>());
}
void wait_in_cluster(Warp& warp, const Step& /*step*/, LaneMask lanes) {
  wait_at_cluster_barrier(warp, lanes);
}

void decode_cluster_barrier(Decoder& decoder) {
  decoder.ignore({"cluster", "aligned", "release", "acquire"});
  if (decoder.need_one_of({"arrive", "wait"}) == 1) return decoder.emit(wait_in_cluster);
  decoder.emit(arrive_in_cluster, !decoder.take("relaxed"));
}

void fence_wgmma(Warp& warp, const Step& /*step*/, LaneMask lanes) {
  if (warp.converge(lanes)) warp.state.since_fence = WarpState::SinceFence::nothing;
}

void commit_wgmmas(Warp& warp, const Step& /*step*/, LaneMask lanes) {
  if (!warp.converge(lanes)) return;
  warp.state.wgmmas.commit();
  ++warp.block.grid.events;
}

/// A group is complete only once all four warps have committed it.
void wait_for_wgmmas(Warp& warp, const Step& step, LaneMask lanes) {
  if (!warp.converge(lanes)) return;
  const auto pending = step.options<size_t>();
  const Time group = warp.state.wgmmas.latest_but(pending);
  for (const Warp& other : warp.block.warps) {
    if (other.index / kWarpsInWarpgroup == warp.index / kWarpsInWarpgroup && other.live() != 0 &&
        other.state.wgmmas.open <= group)
      return warp.repeat(lanes, Warp::Status::yielded);
  }
  warp.state.timeline.complete(warp.state.wgmmas, pending);
  warp.state.since_fence = std::max(warp.state.since_fence, WarpState::SinceFence::waited);
}

void decode_wgmma_order(Decoder& decoder) {
  decoder.ignore({"sync", "aligned"});
  if (decoder.take("wait_group"))
    return decoder.emit(wait_for_wgmmas, static_cast<size_t>(decoder.literal(0)));
  decoder.emit(decoder.need_one_of({"fence", "commit_group"}) == 0 ? fence_wgmma : commit_wgmmas);
}

constexpr Form kForms[] = {
    {"bar", "", decode_barrier},
    {"barrier", "", decode_barrier},
    {"barrier", "cluster", decode_cluster_barrier},
    {"wgmma", "fence commit_group wait_group", decode_wgmma_order},
};

}  // namespace

Forms barrier_forms() { return kForms; }

}  // namespace karat::emulator
