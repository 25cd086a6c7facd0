// The accesses to a block's shared memory that a later one could race with.
//
// A cell is as wide as the narrowest access to its page. It names a history: the last write, and each agent's
// last read since. Histories never change and cells share them, so an access is checked once for each history
// that it meets. Reads of pages that hold no write are merely logged, until a write comes or a barrier.
#pragma once

#include <memory>

#include "tools/emulator/races/timeline.h"

namespace karat::emulator {

class SharedShadow {
 public:
  explicit SharedShadow(uint32_t bytes);

  /// For when every access so far comes before all that are to come.
  void clear();

  /// Records a read and returns true, if it cannot race with anything so far. All 32 addresses lie from
  /// `lowest` to `highest`.
  bool log_read(const Timeline& timeline, uint32_t origin, const Lanes<uint32_t>& addresses, LaneMask lanes,
                uint32_t bytes, uint32_t lowest, uint32_t highest) {
    if (log_.size() == kLongestLog) replay_log();
    for (uint32_t page = lowest >> kPageShift; page <= highest >> kPageShift; ++page) {
      if (pages_[page].written == epoch_) return false;
      pages_[page].logged = epoch_;
    }
    LoggedRead& read = log_.emplace_back();
    read.access = timeline.access(origin, Use::read);
    // Two of the lanes that read one place leave the same record as all do.
    read.lanes = lowest == highest ? std::bit_floor(lanes) | (lanes & -lanes) : lanes;
    read.bytes = bytes;
#pragma GCC ivdep
    for (int lane = 0; lane < kLanes; ++lane) read.addresses[lane] = addresses[lane];
    return true;
  }

  class Visit;
  /// Starts an access that lies from `lowest` to `highest`.
  Visit begin(const Timeline& timeline, const Access& access, uint32_t lowest, uint32_t highest);
  /// Touches a multiple of 16 bytes at once and returns true. If any could race, it touches none.
  bool touch_unless_racing(uint32_t address, uint32_t bytes, int lane);

 private:
  static constexpr size_t kLongestLog = 2048;
  static constexpr uint32_t kPageShift = 9;
  static constexpr uint32_t kPageBytes = 1U << kPageShift;
  /// Most pages use only their first cells, which a power of two would put in the same few sets of the CPU's
  /// caches.
  static constexpr uint32_t kPagePitch = kPageBytes + 136;

  struct Cell {
    uint32_t history;
    uint8_t writer;  ///< the lane of the history's write
    uint8_t reader;  ///< that of its latest read
  };

  /// Each field holds only in the epoch that it names.
  struct Page {
    uint32_t epoch = 0;
    uint32_t cell_shift = 0;
    uint32_t written = 0;
    uint32_t logged = 0;
  };

  /// What the present access does to the cells of one history.
  struct Change {
    uint32_t to = 0;
    uint32_t racing = 0;  ///< a history whose latest access it races with
    Order order = Order::before;
    bool checks_writer = false;
    bool checks_reader = false;
    bool needs_check = false;
    bool adds_reader = false;
  };

  /// Number 0 is the empty one.
  struct History {
    Access latest;
    uint32_t rest = 0;
    uint32_t write = 0;  ///< the history at the end of the chain, if that is a write
    uint64_t visit = 0;  ///< the access that `change` is for
    Change change;
  };

  struct LoggedRead {
    LoggedRead() {}  // NOLINT(modernize-use-equals-default): that would zero the addresses

    Access access;
    LaneMask lanes;
    uint32_t bytes;
    Lanes<uint32_t> addresses;
  };

  /// It is valid until the next call.
  const Change& change_of(uint32_t history) {
    if (histories_[history].visit != visit_)
      access_.use == Use::read ? plan_read(history) : plan_write(history);
    return histories_[history].change;
  }

  static Cell& cell_at(Cell* cells, uint32_t address, uint32_t cell_shift) {
    return cells[(address >> kPageShift) * kPagePitch + (address % kPageBytes >> cell_shift)];
  }

  static void record(Cell& cell, uint32_t history, bool is_read, bool adds_reader, int lane) {
    const bool has_other_reader = adds_reader && cell.reader != lane;
    cell.history = history;
    if (!is_read) cell.writer = static_cast<uint8_t>(lane);
    cell.reader = static_cast<uint8_t>(has_other_reader ? kSeveralLanes : lane);
  }

  void start(const Timeline& timeline, const Access& access, uint32_t lowest, uint32_t highest);
  void prepare(uint32_t number, uint32_t bytes);
  void start_visit(const Access& access);
  Change& new_change(uint32_t history, uint32_t to);
  void plan_read(uint32_t history);
  void plan_write(uint32_t history);
  bool check(const Change& change, const Cell& cell, int lane);
  uint32_t add(uint32_t rest);
  uint32_t without_read_of(Agent agent, uint32_t history);
  void replay_log();
  void collect_garbage();

  std::vector<Page> pages_;
  std::unique_ptr<Cell[]> cells_;
  std::vector<History> histories_;
  size_t collect_at_ = 0;
  std::vector<LoggedRead> log_;
  uint32_t epoch_ = 0;

  const Timeline* timeline_ = nullptr;
  Access access_;
  uint64_t visit_ = 0;
  uint32_t after_write_ = 0;
  Conflict conflict_;
};

/// What an access keeps from piece to piece. It is apart from the shadow so that it can stay in registers.
class SharedShadow::Visit {
 public:
  explicit Visit(SharedShadow& shadow)
      : shadow_(shadow),
        pages_(shadow.pages_.data()),
        cells_(shadow.cells_.get()),
        epoch_(shadow.epoch_),
        is_read_(shadow.access_.use == Use::read) {}

  /// `bytes` is a power of two, at most 16. Returns what the piece races with, if anything.
  [[gnu::always_inline]] const Conflict* touch(uint32_t address, uint32_t bytes, int lane) {
    const Page& page = pages_[address >> kPageShift];
    if (page.epoch != epoch_ || bytes >> page.cell_shift == 0) [[unlikely]]
      shadow_.prepare(address >> kPageShift, bytes);
    Cell* cell = &cell_at(cells_, address, page.cell_shift);
    const Conflict* conflict = nullptr;
    const Cell* end = cell + (bytes >> page.cell_shift);
    do {
      if (cell->history != safe_) {
        const Change& change = shadow_.change_of(cell->history);
        safe_ = change.needs_check ? UINT32_MAX : cell->history;
        next_ = change.to;
        adds_reader_ = change.adds_reader;
        if (change.needs_check && shadow_.check(change, *cell, lane)) conflict = &shadow_.conflict_;
      }
      record(*cell, next_, is_read_, adds_reader_, lane);
    } while (++cell != end);
    return conflict;
  }

  /// For the piece just touched, if either of two writes would do.
  [[gnu::always_inline]] void forget(uint32_t address, uint32_t bytes) {
    const uint32_t shift = pages_[address >> kPageShift].cell_shift;
    std::fill_n(&cell_at(cells_, address, shift), bytes >> shift, Cell{});
  }

 private:
  SharedShadow& shadow_;
  const Page* pages_;
  Cell* cells_;
  uint32_t epoch_;
  bool is_read_;
  /// The last history met, if it needs no check, and its change.
  uint32_t safe_ = UINT32_MAX;
  uint32_t next_ = 0;
  bool adds_reader_ = false;
};

inline SharedShadow::Visit SharedShadow::begin(const Timeline& timeline, const Access& access,
                                               uint32_t lowest, uint32_t highest) {
  start(timeline, access, lowest, highest);
  return Visit(*this);
}

}  // namespace karat::emulator
