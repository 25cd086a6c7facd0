// Loads and stores.
#include "tools/emulator/decode/builder.h"
#include "tools/emulator/instructions/lanewise.h"
#include "tools/emulator/instructions/ordering.h"
#include "tools/emulator/instructions/table.h"
#include "tools/emulator/machine/state.h"

namespace karat::emulator {
namespace {

// A step's first operand is the base of its address, and the elements follow.
struct Transfer {
  int64_t offset;
  Space space;
  bool has_narrow_base;
  Ordering ordering;
};

[[gnu::always_inline]] inline void compute_addresses(const Warp& warp, const Step& step, const Transfer& how,
                                                     Lanes<uint64_t>& addresses) {
  const int64_t offset = how.offset;
  if (how.has_narrow_base) {
    const auto& bases = warp.lanes<uint32_t>(step[0]);
#pragma GCC ivdep
    for (int lane = 0; lane < kLanes; ++lane) addresses[lane] = bases[lane] + static_cast<uint32_t>(offset);
  } else {
    const auto& bases = warp.lanes<uint64_t>(step[0]);
#pragma GCC ivdep
    for (int lane = 0; lane < kLanes; ++lane) addresses[lane] = bases[lane] + offset;
  }
}

/// A volatile word of shared memory may be a flag or data. What the warp does with its value tells which.
void read_volatile(Warp& warp, const Step& step, int lane, const Place& place, Conflict last_write) {
  Timeline& timeline = warp.state.timeline;
  const Access access = timeline.access(step.origin, Use::read);
  if (timeline.is_strict() && last_write.earlier.agent == access.agent && last_write.lane == lane) return;
  last_write.order = timeline.order_of(last_write.earlier, access);
  const bool is_between_lanes = last_write.order == Order::by_lane && timeline.is_strict() &&
                                !timeline.are_lanes_ordered(last_write.earlier, last_write.lane, lane);
  if (last_write.order == Order::none || is_between_lanes)
    warp.state.racy_values.add(warp, step, access, lane, last_write, RacyValues::Load::volatile_shared);
  timeline.read_flag(place.data);
}

/// Strong accesses carry order from thread to thread.
void locate_strong_reads(Warp& warp, const Step& step, const Lanes<uint64_t>& addresses, LaneMask lanes,
                         uint32_t bytes, Lanes<const std::byte*>& places) {
  const auto how = step.options<Transfer>();
  Place place = {};
  for (const int lane : LanesOf(lanes)) {
    place = locate(warp, step, how.space, addresses[lane], lane, bytes, bytes);
    if (how.ordering.is_volatile && place.holder != nullptr &&
        place.holder->volatile_writes.contains(place.data)) {
      read_volatile(warp, step, lane, place, place.holder->volatile_writes[place.data]);
    } else {
      warp.state.timeline.read_flag(place.data);
    }
    places[lane] = place.data;
  }
  for (const int lane : LanesOf(~lanes)) places[lane] = place.data;
  poll(warp, lanes, place);
}

void store_strongly(Warp& warp, const Step& step, const Lanes<uint64_t>& addresses, LaneMask lanes,
                    uint32_t bytes, const void* values) {
  const auto how = step.options<Transfer>();
  const Access access = warp.state.timeline.access(step.origin, Use::write);
  for (const int lane : LanesOf(lanes)) {
    const Place place = locate(warp, step, how.space, addresses[lane], lane, bytes, bytes);
    const std::byte* value = static_cast<const std::byte*>(values) + size_t{bytes} * lane;
    const bool changes = std::memcmp(place.data, value, bytes) != 0;
    std::memcpy(place.data, value, bytes);
    // A GPU keeps a warp's accesses to shared memory in order, so kernels write such flags without a fence.
    const Scope release =
        place.holder != nullptr ? std::max(how.ordering.release, Scope::cluster) : how.ordering.release;
    set_flag(warp, place, lane == first_lane(lanes) ? release : Scope::none);
    if (how.ordering.is_volatile && place.holder != nullptr && changes)
      place.holder->volatile_writes[place.data] = {access, lane};
  }
}

template <class T, int kCount>
[[gnu::always_inline]] inline void broadcast(Warp& warp, const Step& step, LaneMask lanes,
                                             const std::byte* place) {
  for (int i = 0; i < kCount; ++i)
    warp.fill<Held<T>>(step[1 + i], reinterpret_cast<const T*>(place)[i], lanes);
}

template <class T, int kCount, class PlaceOf>
[[gnu::always_inline]] inline void gather(Warp& warp, const Step& step, LaneMask lanes, bool are_alike,
                                          const PlaceOf& place_of) {
  if (are_alike) return broadcast<T, kCount>(warp, step, lanes, place_of(0));
  alignas(32) Lanes<std::array<T, kCount>> loaded;
#pragma GCC unroll 8
  for (int lane = 0; lane < kLanes; ++lane) std::memcpy(&loaded[lane], place_of(lane), sizeof loaded[lane]);
  alignas(32) std::array<Lanes<Held<T>>, kCount> elements;
  for (int lane = 0; lane < kLanes; ++lane) {
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) elements[i][lane] = loaded[lane][i];
  }
  for (int i = 0; i < kCount; ++i) warp.write(step[1 + i], elements[i], lanes);
}

template <class T, int kCount>
void load_elements(Warp& warp, const Step& step, LaneMask lanes) {
  const auto how = step.options<Transfer>();
  alignas(32) Lanes<uint64_t> addresses;
  compute_addresses(warp, step, how, addresses);
  alignas(32) Lanes<const std::byte*> places;
  if (how.ordering.is_strong) locate_strong_reads(warp, step, addresses, lanes, kCount * sizeof(T), places);
  const bool are_alike = !how.ordering.is_strong &&
                         locate_reads(warp, step, how.space, addresses, lanes, kCount * sizeof(T), places);
  gather<T, kCount>(warp, step, lanes, are_alike, [&](int lane) { return places[lane]; });
}

/// A plain load from shared memory with a narrow base, which is the commonest.
template <class T, int kCount>
void load_shared(Warp& warp, const Step& step, LaneMask lanes) {
  const auto offset = static_cast<uint32_t>(step.options<Transfer>().offset);
  const auto& bases = warp.lanes<uint32_t>(step[0]);
  alignas(32) Lanes<uint32_t> addresses;
#pragma GCC ivdep
  for (int lane = 0; lane < kLanes; ++lane) addresses[lane] = bases[lane] + offset;
  bool are_alike = false;
  const std::byte* memory = locate_shared_reads(warp, step, addresses, lanes, kCount * sizeof(T), are_alike);
  if (memory == nullptr) return load_elements<T, kCount>(warp, step, lanes);
  gather<T, kCount>(warp, step, lanes, are_alike, [&](int lane) { return memory + addresses[lane]; });
}

/// From a place among the kernel's parameters that is known when decoding.
template <class T, int kCount>
void load_parameter(Warp& warp, const Step& step, LaneMask lanes) {
  const Place place =
      locate(warp, step, Space::parameter, step.options<Transfer>().offset, 0, kCount * sizeof(T), sizeof(T));
  broadcast<T, kCount>(warp, step, lanes, place.data);
}

template <class T, int kCount>
void store_elements(Warp& warp, const Step& step, LaneMask lanes) {
  const auto how = step.options<Transfer>();
  Lanes<uint64_t> addresses;
  compute_addresses(warp, step, how, addresses);
  std::array<const Held<T>*, kCount> elements;
  for (int i = 0; i < kCount; ++i) elements[i] = warp.lanes<Held<T>>(step[1 + i]).data();
  Lanes<std::array<T, kCount>> values;
  for (int lane = 0; lane < kLanes; ++lane) {
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) values[lane][i] = static_cast<T>(elements[i][lane]);
  }
  how.ordering.is_strong ? store_strongly(warp, step, addresses, lanes, sizeof values[0], &values)
                         : store(warp, step, how.space, addresses, lanes, sizeof values[0], &values);
}

/// Names the base operand.
Transfer take_transfer(Decoder& decoder, int address_index) {
  ignore_cache_hints(decoder);
  Transfer how = {.space = decoder.take_space(), .ordering = take_ordering(decoder)};
  const ptx::Operand& address = decoder.address(address_index);
  if (const std::optional<Type> type = decoder.builder().register_type(address)) {
    how.offset = address.value;
    how.has_narrow_base = bits_of(*type) < 64;
    decoder.read({.name = address.name}, how.has_narrow_base ? Type::u32 : Type::u64);
  } else {
    how.has_narrow_base = how.space == Space::shared;
    decoder.read(address, how.has_narrow_base ? Type::u32 : Type::u64);
  }
  return how;
}

/// Calls `action.operator()<T, kCount>()`, where T is one of Ts of the type's size, and signed only if it is.
template <class... Ts, class Action>
void with_elements(Decoder& decoder, Type type, int count, const Action& action) {
  const int bits = bits_of(type);
  const bool extends_sign = (std::is_signed_v<Ts> || ...) && is_signed(type) && bits < 32;
  const Type held = extends_sign ? type
                    : bits == 8  ? Type::u8
                    : bits == 16 ? Type::u16
                    : bits == 32 ? Type::u32
                                 : Type::u64;
  if (bits < 8 || bits * count > 128) decoder.reject();
  with_type<Ts...>(decoder, held, [&]<class T> {
    if (count == 1) action.template operator()<T, 1>();
    if (count == 2) action.template operator()<T, 2>();
    if constexpr (sizeof(T) < 8) {
      if (count == 4) action.template operator()<T, 4>();
    }
  });
}

int take_count(Decoder& decoder) { return 1 << (1 + decoder.take_one_of({"v2", "v4"})); }

void decode_load(Decoder& decoder) {
  Transfer how = take_transfer(decoder, 1);
  const int count = take_count(decoder);
  const Type type = decoder.take_type();
  decoder.write_list(0, type, count);
  const uint64_t fixed = decoder.builder().fixed_address(decoder.address(1)).value_or(0);
  const bool is_fixed_parameter = how.space == Space::parameter && fixed >= kFirstParameterAddress;
  if (is_fixed_parameter) how.offset = static_cast<int64_t>(fixed);
  const bool is_shared = how.space == Space::shared && how.has_narrow_base && !how.ordering.is_strong;
  with_elements<uint8_t, int8_t, uint16_t, int16_t, uint32_t, uint64_t>(
      decoder, type, count, [&]<class T, int kCount> {
        decoder.emit(is_fixed_parameter ? load_parameter<T, kCount>
                     : is_shared        ? load_shared<T, kCount>
                                        : load_elements<T, kCount>,
                     how);
      });
}

void decode_store(Decoder& decoder) {
  const Transfer how = take_transfer(decoder, 0);
  const int count = take_count(decoder);
  const Type type = decoder.take_type();
  decoder.read_list(1, type, count);
  with_elements<uint8_t, uint16_t, uint32_t, uint64_t>(
      decoder, type, count, [&]<class T, int kCount> { decoder.emit(store_elements<T, kCount>, how); });
}

void decode_prefetch(Decoder& decoder) {
  ignore_cache_hints(decoder);
  decoder.take_space();
  decoder.ignore({"L1", "L2", "tensormap"});
  decoder.address(0);
  if (decoder.opcode() == "applypriority") decoder.literal(1);
}

void make_policy(Warp& warp, const Step& step, LaneMask lanes) { warp.fill<uint64_t>(step[0], 0, lanes); }

void decode_createpolicy(Decoder& decoder) {
  ignore_cache_hints(decoder);
  decoder.ignore({"fractional", "range", "cvt", "L2", "L2::evict_unchanged", "global", "b64"});
  for (int index = 1; index < decoder.operand_count(); ++index) decoder.operand(index);
  decoder.write(0, Type::b64);
  decoder.emit(make_policy);
}

constexpr Form kForms[] = {
    {"ld", "", decode_load},
    {"ldu", "", decode_load},
    {"st", "", decode_store},
    {"prefetch", "", decode_prefetch},
    {"prefetchu", "", decode_prefetch},
    {"applypriority", "", decode_prefetch},
    {"createpolicy", "", decode_createpolicy},
};

}  // namespace

Forms load_store_forms() { return kForms; }

}  // namespace karat::emulator
