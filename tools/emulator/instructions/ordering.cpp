// Fences, too.
#include "tools/emulator/instructions/ordering.h"

#include "tools/emulator/instructions/table.h"
#include "tools/emulator/machine/state.h"

namespace karat::emulator {
namespace {

constexpr int kPollsInTurn = 4;

void fence(Warp& warp, const Step& step, LaneMask /*lanes*/) {
  warp.state.timeline.fence(step.options<Scope>());
}
void fence_mbarrier_init(Warp& warp, const Step& /*step*/, LaneMask /*lanes*/) {
  warp.state.timeline.fence_mbarrier_init();
}
void fence_async_proxy(Warp& warp, const Step& /*step*/, LaneMask /*lanes*/) {
  warp.state.timeline.fence_async_proxy();
}

void decode_fence(Decoder& decoder) {
  if (decoder.take("mbarrier_init")) {
    decoder.ignore({"release", "cluster"});
    return decoder.emit(fence_mbarrier_init);
  }
  const bool only_acquires = decoder.take("acquire");
  decoder.ignore(
      {"sc", "acq_rel", "release", "sync_restrict::shared::cta", "sync_restrict::shared::cluster"});
  const Scope scope = take_scope(decoder);
  if (!only_acquires) decoder.emit(fence, scope);
}

void decode_proxy_fence(Decoder& decoder) {
  decoder.need("proxy");
  if (decoder.take("alias") || decoder.take("tensormap::generic")) {
    if (decoder.take("acquire")) {
      decoder.address(0);
      decoder.literal(1);
    }
    decoder.take("release");
    take_scope(decoder);
    return;
  }
  decoder.need("async");
  if (decoder.take_space() != Space::global) decoder.emit(fence_async_proxy);
}

constexpr Form kForms[] = {
    {"fence", "proxy", decode_proxy_fence},
    {"fence", "", decode_fence},
    {"membar", "proxy", decode_proxy_fence},
    {"membar", "", decode_fence},
};

}  // namespace

void ignore_cache_hints(Decoder& decoder) {
  decoder.ignore({"ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "L1::evict_normal", "L1::evict_unchanged",
                  "L1::evict_first", "L1::evict_last", "L1::no_allocate", "L2::evict_normal",
                  "L2::evict_first", "L2::evict_last", "L2::64B", "L2::128B", "L2::256B"});
  if (decoder.take("L2::cache_hint")) decoder.operand(std::max(decoder.operand_count() - 1, 0));
}

Scope take_scope(Decoder& decoder) {
  const int scope = decoder.take_one_of({"cta", "cluster", "gpu", "sys", "gl"});
  return scope == 0 || scope == 1 ? Scope::cluster : Scope::grid;
}

Ordering take_ordering(Decoder& decoder) {
  decoder.ignore({"weak", "mmio"});
  const int semantics = decoder.take_one_of({"volatile", "relaxed", "acquire", "release", "acq_rel"});
  const Scope scope = take_scope(decoder);
  return {.is_strong = semantics >= 0,
          .is_volatile = semantics == 0,
          .release = semantics >= 3 ? scope : Scope::none};
}

void set_flag(Warp& warp, const Place& place, Scope release) {
  ++warp.block.grid.events;
  if (place.holder != nullptr) place.holder->volatile_writes.erase(place.data);
  warp.state.timeline.set_flag(place.data, release);
}

void poll(Warp& warp, LaneMask lanes, const Place& place) {
  auto& polled = warp.state.polled;
  if (std::ranges::find(polled, place.data) == polled.end()) {
    std::shift_right(polled.begin(), polled.end(), 1);
    polled.front() = place.data;
  } else if (++warp.state.repeated_polls % kPollsInTurn == 0) {
    if (place.is_global) ++warp.block.grid.global_spins;
    warp.pause(lanes, Warp::Status::yielded);
  }
}

Forms ordering_forms() { return kForms; }

}  // namespace karat::emulator
