#include "tools/emulator/races/shared_shadow.h"

#include <span>

namespace karat::emulator {
namespace {

constexpr size_t kHistoriesBetweenCollections = 1 << 13;

}  // namespace

SharedShadow::SharedShadow(uint32_t bytes)
    : pages_(bytes / kPageBytes + 1),
      cells_(std::make_unique_for_overwrite<Cell[]>(pages_.size() * kPagePitch)) {
  clear();
}

void SharedShadow::clear() {
  ++epoch_;
  log_.clear();
  histories_.resize(1);
  collect_at_ = kHistoriesBetweenCollections;
}

void SharedShadow::replay_log() {
  for (const LoggedRead& read : log_) {
    start_visit(read.access);
    Visit visit(*this);
    for (const int lane : LanesOf(read.lanes)) visit.touch(read.addresses[lane], read.bytes, lane);
  }
  log_.clear();
  for (Page& page : pages_) page.logged = 0;
}

void SharedShadow::start(const Timeline& timeline, const Access& access, uint32_t lowest, uint32_t highest) {
  timeline_ = &timeline;
  for (uint32_t page = lowest >> kPageShift; access.use != Use::read && page <= highest >> kPageShift;
       ++page) {
    if (pages_[page].logged == epoch_) replay_log();
    pages_[page].written = epoch_;
  }
  start_visit(access);
}

void SharedShadow::start_visit(const Access& access) {
  if (histories_.size() > collect_at_) collect_garbage();
  access_ = access;
  ++visit_;
  after_write_ = 0;
}

/// Gives a page cells of at most `bytes`.
void SharedShadow::prepare(uint32_t number, uint32_t bytes) {
  Page& page = pages_[number];
  Cell* cells = &cell_at(cells_.get(), number << kPageShift, 0);
  const uint32_t shift = std::countr_zero(bytes);
  if (page.epoch != epoch_) {
    std::fill_n(cells, kPageBytes >> shift, Cell{});
  } else {
    for (uint32_t cell = kPageBytes >> shift; cell-- > 0;)
      cells[cell] = cells[cell >> (page.cell_shift - shift)];
  }
  page.epoch = epoch_;
  page.cell_shift = shift;
}

bool SharedShadow::touch_unless_racing(uint32_t address, uint32_t bytes, int lane) {
  // Calls `action(change, cells)` for each run of cells with one history.
  const auto all_runs = [&](const auto& action) {
    for (uint32_t at = address, end = address + bytes; at < end;) {
      const uint32_t number = at >> kPageShift, count = std::min(end - at, kPageBytes - at % kPageBytes);
      if (pages_[number].epoch != epoch_) prepare(number, 16);
      const uint32_t shift = pages_[number].cell_shift;
      std::span rest(&cell_at(cells_.get(), at, shift), count >> shift);
      while (!rest.empty()) {
        const uint32_t history = rest.front().history;
        const Change& change = change_of(history);
        const size_t length =
            std::ranges::find_if(rest, [&](const Cell& cell) { return cell.history != history; }) -
            rest.begin();
        if (!action(change, rest.first(length))) return false;
        rest = rest.subspan(length);
      }
      at += count;
    }
    return true;
  };
  bool changes = false;
  const bool is_clean = all_runs([&](const Change& change, std::span<Cell> /*cells*/) {
    // A wgmma's reads are of no lane, and a warpgroup repeats them often.
    changes |= !change.adds_reader || access_.actor != Actor::wgmma;
    return !change.needs_check;
  });
  if (!is_clean || !changes) return is_clean;
  return all_runs([&](const Change& change, std::span<Cell> cells) {
    for (Cell& cell : cells) record(cell, change.to, access_.use == Use::read, change.adds_reader, lane);
    return true;
  });
}

// Histories and changes are filled in where they lie. Copying a struct whose fields have just been set stalls
// the CPU, and these are the emulator's hottest lines.

/// The present access, after `rest`.
uint32_t SharedShadow::add(uint32_t rest) {
  const auto number = static_cast<uint32_t>(histories_.size());
  History& added = histories_.emplace_back();
  added.latest = access_;
  added.rest = rest;
  added.write = access_.use == Use::read ? histories_[rest].write : number;
  return number;
}

uint32_t SharedShadow::without_read_of(Agent agent, uint32_t history) {
  if (history == histories_[history].write) return history;
  const uint32_t rest = histories_[history].rest;
  if (histories_[history].latest.agent == agent) return rest;
  const uint32_t shorter = without_read_of(agent, rest);
  if (shorter == rest) return history;
  const uint32_t copy = add(shorter);
  histories_[copy].latest = histories_[history].latest;
  return copy;
}

SharedShadow::Change& SharedShadow::new_change(uint32_t history, uint32_t to) {
  histories_[history].visit = visit_;
  return histories_[history].change = {.to = to};
}

void SharedShadow::plan_read(uint32_t history) {
  const Access& latest = histories_[history].latest;
  const bool adds_reader =
      latest.use == Use::read && latest.agent == access_.agent && latest.time >= access_.time;
  Change& change = new_change(history, adds_reader ? history : add(without_read_of(access_.agent, history)));
  change.adds_reader = adds_reader;
  const uint32_t write = histories_[history].write;
  if (write == 0) return;
  const Order order = change.order = timeline_->order_of(histories_[write].latest, access_);
  change.checks_writer = order == Order::by_lane;
  change.needs_check = order != Order::before;
  if (order > Order::by_lane) change.racing = write;
}

void SharedShadow::plan_write(uint32_t history) {
  if (after_write_ == 0 && access_.use != Use::exchange) after_write_ = add(0);
  Change& change = new_change(history, after_write_);
  for (uint32_t at = history; at != 0; at = histories_[at].rest) {
    const Access& earlier = histories_[at].latest;
    if (access_.use == Use::accumulate && earlier.use == Use::accumulate) continue;
    if (access_.use == Use::exchange && earlier.use != Use::write) continue;
    const Order order = timeline_->order_of(earlier, access_);
    if (order == Order::by_lane && earlier.use != Use::read) change.checks_writer = true;
    if (order == Order::by_lane && earlier.use == Use::read && at == history) change.checks_reader = true;
    if (order > Order::by_lane) {
      change.racing = at;
      change.order = order;
    }
  }
  change.needs_check = change.racing != 0 || change.checks_writer || change.checks_reader;
}

bool SharedShadow::check(const Change& change, const Cell& cell, int lane) {
  const Access& latest = histories_[cell.history].latest;
  const uint32_t write = histories_[cell.history].write;
  if (change.racing != 0) {
    const int earlier_lane = change.racing == write          ? cell.writer
                             : change.racing == cell.history ? cell.reader
                                                             : kSeveralLanes;
    conflict_ = {histories_[change.racing].latest, earlier_lane, change.order};
  } else if (change.checks_writer &&
             !timeline_->are_lanes_ordered(histories_[write].latest, cell.writer, lane)) {
    conflict_ = {histories_[write].latest, cell.writer, Order::by_lane};
  } else if (change.checks_reader && !timeline_->are_lanes_ordered(latest, cell.reader, lane)) {
    conflict_ = {latest, cell.reader, Order::by_lane};
  } else {
    return false;
  }
  return true;
}

/// Keeps the histories that cells can reach. A history's rest is always an earlier one.
void SharedShadow::collect_garbage() {
  const auto for_each_cell = [&](const auto& action) {
    for (uint32_t page = 0; page < pages_.size(); ++page) {
      if (pages_[page].epoch == epoch_)
        std::for_each_n(&cell_at(cells_.get(), page << kPageShift, 0), kPageBytes >> pages_[page].cell_shift,
                        action);
    }
  };
  std::vector<uint32_t> numbers(histories_.size());
  for_each_cell([&](const Cell& cell) {
    for (uint32_t at = cell.history; at != 0 && numbers[at] == 0; at = histories_[at].rest) numbers[at] = 1;
  });
  uint32_t kept = 1;
  for (uint32_t at = 1; at < histories_.size(); ++at) {
    if (numbers[at] == 0) continue;
    numbers[at] = kept;
    const History old = histories_[at];
    histories_[kept++] = {.latest = old.latest, .rest = numbers[old.rest], .write = numbers[old.write]};
  }
  histories_.resize(kept);
  for_each_cell([&](Cell& cell) { cell.history = numbers[cell.history]; });
  collect_at_ = 2 * size_t{kept} + kHistoriesBetweenCollections;
}

}  // namespace karat::emulator
