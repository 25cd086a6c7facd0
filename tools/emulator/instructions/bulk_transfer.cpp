#include "tools/emulator/instructions/bulk_transfer.h"

#include "tools/emulator/instructions/ordering.h"
#include "tools/emulator/machine/barriers.h"

namespace karat::emulator {

BulkOptions take_bulk_options(Decoder& decoder, int barrier) {
  ignore_cache_hints(decoder);
  decoder.ignore({"async", "bulk"});
  const BulkOptions options = {.target = decoder.take_space(),
                               .source = decoder.take_space(),
                               .multicasts = decoder.take("multicast::cluster"),
                               .reduces = decoder.take("reduce")};
  if (options.target != Space::shared && options.target != Space::global) decoder.reject();
  decoder.need(options.target == Space::shared ? "mbarrier::complete_tx::bytes" : "bulk_group");
  options.target == Space::shared ? decoder.read_address(barrier, Space::shared)
                                  : decoder.read_literal(0, Type::u64);
  options.multicasts ? decoder.read(barrier + 1, Type::b16) : decoder.read_literal(0, Type::b16);
  return options;
}

BulkTransfer::BulkTransfer(Warp& warp, const Step& step, int lane, std::optional<int> rank)
    : options(step.options<BulkOptions>()), warp_(warp), step_(step), lane_(lane), rank_(rank) {
  reading_ = group_access(warp, step, warp.state.bulk_reads, Actor::bulk_copy, Use::read);
  if (options.target != Space::shared) {
    warp.state.last_bulk_read = reading_;
    warp.state.bulk_reads.starters = warp.state.bulk_writes.starters |= kLaneBits[lane];
    writing_ = group_access(warp, step, warp.state.bulk_writes, Actor::bulk_copy, Use::write);
    return;
  }
  barrier_ = &find_mbarrier(warp, step, lane, in_target_block(warp.lanes<uint64_t>(step[0])[lane]));
  if (barrier_->agent == 0) barrier_->agent = warp.block.cluster.new_agent();
  reading_.agent = barrier_->agent;
  reading_.time = barrier_->time;
  writing_ = reading_;
}

uint64_t BulkTransfer::in_target_block(uint64_t address) const {
  return rank_ ? (address & kSharedOffsetMask) | static_cast<uint64_t>(*rank_ + 1) << kSharedRankShift
               : address;
}

/// A row that ends at a tensor's edge may end in pieces of less than 16 bytes.
void BulkTransfer::check(const Access& access, const Place& place, uint32_t bytes, const std::byte* values) {
  for (uint32_t done = 0; done < bytes;) {
    const uint32_t rest = bytes - done;
    const uint32_t piece = rest >= 16 ? rest / 16 * 16 : std::bit_floor(rest);
    check_races(warp_, access, lane_, {place.data + done, place.holder, place.is_global}, piece,
                values != nullptr ? values + done : nullptr);
    done += piece;
  }
}

const std::byte* BulkTransfer::read(Space space, uint64_t address, uint32_t bytes, uint32_t alignment) {
  const Place place = locate(warp_, step_, space, address, lane_, bytes, alignment);
  check(reading_, place, bytes, nullptr);
  return place.data;
}

void BulkTransfer::write(uint64_t address, const std::byte* values, uint32_t bytes, uint32_t alignment) {
  const Place place = locate(warp_, step_, options.target, in_target_block(address), lane_, bytes, alignment);
  Access access = writing_;
  access.use = options.reduces ? options.reduction.use() : Use::write;
  check(access, place, bytes, options.reduces ? nullptr : values);
  if (!options.reduces) return void(std::memmove(place.data, values, bytes));
  const uint32_t size = options.reduction.bytes();
  for (uint32_t done = 0; done < bytes; done += size) {
    uint64_t operand = 0;
    size == 4 ? std::memcpy(&operand, values + done, 4) : std::memcpy(&operand, values + done, size);
    options.reduction.apply(place.data + done, Reduction::Unit::bulk_copy, operand);
  }
}

void BulkTransfer::release() { barrier_->gathering.join(warp_.state.timeline.release()); }

void BulkTransfer::complete(uint32_t bytes) {
  if (barrier_ != nullptr) adjust_mbarrier(warp_, step_, lane_, *barrier_, 0, -int64_t{bytes});
}

}  // namespace karat::emulator
