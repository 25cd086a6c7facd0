#include "emulator/emulator.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "karat/backend.h"
#include "karat/tensor_view.h"

uint3 threadIdx;
uint3 blockIdx;
dim3 blockDim;
dim3 gridDim;

namespace karat::emulator {
namespace {

namespace context = boost::context;
using kernels::Error;

constexpr unsigned kLanes = 32;
constexpr size_t kPageBytes = 4096;
constexpr size_t kLargestBlock = 1024;
constexpr size_t kLargestSharedBytes = 99 * size_t{1024};  // what sm_89 and sm_120 give a block

/// Memory between two unmapped pages.
char* map_guarded(size_t bytes) {
  void* start = mmap(nullptr, bytes + 2 * kPageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED ||
      mprotect(static_cast<char*>(start) + kPageBytes, bytes, PROT_READ | PROT_WRITE) != 0) {
    throw Error("the emulator is out of memory");
  }
  return static_cast<char*>(start) + kPageBytes;
}

/// Stacks live as long as the process. Their tops are staggered so that they do not share cache sets.
struct StackAllocator {
  size_t index;

  [[nodiscard]] context::stack_context allocate() const {
    constexpr size_t kBytes = 128 * size_t{1024};
    static std::array<char*, kLargestBlock> stacks;
    if (stacks[index] == nullptr) stacks[index] = map_guarded(kBytes);
    context::stack_context stack;
    stack.size = kBytes - index % 61 * 256;
    stack.sp = stacks[index] + stack.size;
    return stack;
  }
  void deallocate(context::stack_context& /*stack*/) const {}
};

struct Thread {
  enum class State : uint8_t { ready, at_barrier, in_exchange, finished };

  context::fiber fiber;
  State state = State::ready;
  uint3 index{};
  unsigned number = 0;
  int barrier_line = 0;
  unsigned exchange_mask = 0;
  uint64_t offered = 0;
  const uint64_t* received = nullptr;
};

struct Warp {
  unsigned arrived = 0;
  /// A ring. At most one exchange finishes per resumed lane, so an entry outlives its last reader.
  std::array<std::array<uint64_t, kLanes>, 2 * size_t{kLanes}> values;
  size_t exchanges = 0;
};

/// The fibers of one launch, which run its blocks one after another.
class Block {
 public:
  Block(dim3 shape, const std::function<void()>& kernel)
      : threads_(size_t{shape.x} * shape.y * shape.z),
        warps_((threads_.size() + kLanes - 1) / kLanes),
        warp_order_(warps_.size()) {
    std::iota(warp_order_.begin(), warp_order_.end(), 0);
    std::iota(lane_order_.begin(), lane_order_.end(), 0);
    for (unsigned t = 0; t < threads_.size(); ++t) {
      threads_[t].number = t;
      threads_[t].index = {t % shape.x, t / shape.x % shape.y, t / shape.x / shape.y};
      threads_[t].fiber =
          context::fiber(std::allocator_arg, StackAllocator{t}, [this, &kernel](context::fiber&& from) {
            scheduler_ = std::move(from);
            while (!closing_) {
              kernel();
              suspend(Thread::State::finished);
            }
            return std::move(scheduler_);
          });
    }
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  /// Letting a fiber return is far cheaper than having its destructor unwind it.
  ~Block() {
    closing_ = true;
    for (Thread& thread : threads_) {
      if (thread.state == Thread::State::finished) resume(thread);
    }
  }

  /// Each warp runs as far as it can before the next starts, which is the order most likely to show a missing
  /// barrier.
  void run(std::minstd_rand& random) {
    for (Thread& thread : threads_) thread.state = Thread::State::ready;
    std::shuffle(lane_order_.begin(), lane_order_.end(), random);
    do {
      std::shuffle(warp_order_.begin(), warp_order_.end(), random);
      for (const unsigned warp : warp_order_) run_warp(warp);
    } while (open_barrier());
  }

  void sync(int line) {
    current_->barrier_line = line;
    suspend(Thread::State::at_barrier);
  }

  [[nodiscard]] unsigned lane() const { return current_->number % kLanes; }

  const uint64_t* exchange(unsigned mask, uint64_t value) {
    Thread& self = *current_;
    Warp& warp = warps_[self.number / kLanes];
    const unsigned first = self.number - lane();
    const size_t lanes = std::min<size_t>(kLanes, threads_.size() - first);
    self.exchange_mask = mask & static_cast<unsigned>((uint64_t{1} << lanes) - 1);
    self.offered = value;
    self.state = Thread::State::in_exchange;
    warp.arrived |= 1U << lane();
    if ((warp.arrived & self.exchange_mask) == self.exchange_mask && (mask >> lane() & 1) != 0) {
      finish_exchange(warp, first, self.exchange_mask);
    }
    suspend(self.state);
    return self.received;
  }

 private:
  void finish_exchange(Warp& warp, unsigned first, unsigned mask) {
    auto& values = warp.values[warp.exchanges++ % warp.values.size()];
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      values[lane] = UINT64_MAX;  // what a lane outside the mask would give is undefined
      if ((mask >> lane & 1) == 0) continue;
      Thread& thread = threads_[first + lane];
      values[lane] = thread.offered;
      thread.received = values.data();
      thread.state = Thread::State::ready;
    }
    warp.arrived &= ~mask;
  }

  void suspend(Thread::State state) {
    current_->state = state;
    scheduler_ = std::move(scheduler_).resume();
  }

  void resume(Thread& thread) {
    current_ = &thread;
    threadIdx = thread.index;
    thread.fiber = std::move(thread.fiber).resume();
  }

  void run_warp(unsigned warp) {
    for (bool moved = true; moved;) {
      moved = false;
      for (const unsigned lane : lane_order_) {
        const unsigned t = warp * kLanes + lane;
        if (t >= threads_.size() || threads_[t].state != Thread::State::ready) continue;
        resume(threads_[t]);
        moved = true;
      }
    }
  }

  static std::string describe(const Thread& thread) {
    const std::string name = "thread " + std::to_string(thread.number);
    if (thread.state == Thread::State::finished) return name + " has returned";
    if (thread.state == Thread::State::in_exchange)
      return name + " waits for its warp in a shuffle, vote or __syncwarp";
    return name + " waits at __syncthreads on line " + std::to_string(thread.barrier_line);
  }

  /// With no thread able to run: lets all through if they wait at one barrier. Returns false if all have
  /// finished.
  bool open_barrier() {
    const Thread& first = threads_.front();
    const auto differs = [&](const Thread& thread) {
      return thread.state != first.state ||
             (first.state == Thread::State::at_barrier && thread.barrier_line != first.barrier_line);
    };
    const auto other = std::find_if(threads_.begin(), threads_.end(), differs);
    if (other != threads_.end() || first.state == Thread::State::in_exchange) {
      throw Error("a barrier that only some threads reach: in block " + std::to_string(blockIdx.x) + ", " +
                  describe(first) + " while " + describe(other != threads_.end() ? *other : threads_.back()));
    }
    if (first.state == Thread::State::finished) return false;
    for (Thread& thread : threads_) thread.state = Thread::State::ready;
    return true;
  }

  context::fiber scheduler_;
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  std::vector<unsigned> warp_order_;
  std::array<unsigned, kLanes> lane_order_{};
  Thread* current_ = nullptr;
  bool closing_ = false;
};

Block* running_block = nullptr;
char* block_shared_memory = nullptr;

void check_limits(dim3 blocks, dim3 threads, size_t shared_bytes) {
  const auto limit = [](const char* what, size_t value, size_t lowest, size_t highest) {
    if (value >= lowest && value <= highest) return;
    throw Error(std::string("a launch needs ") + what + " from " + std::to_string(lowest) + " to " +
                std::to_string(highest) + ", got " + std::to_string(value));
  };
  limit("threads per block", size_t{threads.x} * threads.y * threads.z, 1, kLargestBlock);
  limit("a grid's x", blocks.x, 0, INT32_MAX);
  limit("a grid's y and z", std::max(blocks.y, blocks.z), 0, 65535);
  limit("shared memory bytes", shared_bytes, 0, kLargestSharedBytes);
}

}  // namespace

void run_grid(dim3 blocks, dim3 threads, size_t shared_bytes, void* stream,
              const std::function<void()>& kernel) {
  check_limits(blocks, threads, shared_bytes);
  const uint64_t count = uint64_t{blocks.x} * blocks.y * blocks.z;
  if (count == 0) return;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  constexpr size_t kSharedArenaBytes = (kLargestSharedBytes / kPageBytes + 1) * kPageBytes;
  static char* const kSharedEnd = map_guarded(kSharedArenaBytes) + kSharedArenaBytes;
  block_shared_memory = kSharedEnd - (shared_bytes + 15) / 16 * 16;

  auto* emulated = static_cast<karat_emulated_stream*>(stream);
  const uint64_t seed = emulated != nullptr ? emulated->seed : 0;
  std::minstd_rand random(seed + 1);
  Block block(threads, kernel);
  running_block = &block;
  gridDim = blocks;
  blockDim = threads;
  for (uint64_t turn = 0; turn < count; ++turn) {
    if (emulated != nullptr) emulated->wait(emulated);
    const uint64_t b = seed % 2 == 0 ? turn : count - 1 - turn;
    blockIdx = {static_cast<unsigned>(b % blocks.x), static_cast<unsigned>(b / blocks.x % blocks.y),
                static_cast<unsigned>(b / blocks.x / blocks.y)};
    std::fill(block_shared_memory, kSharedEnd, seed % 2 == 0 ? '\x7B' : '\xFF');  // a large number, or NaN
    block.run(random);
  }
}

void* shared_memory() { return block_shared_memory; }
void sync_block(int line) { running_block->sync(line); }
unsigned lane() { return running_block->lane(); }
const uint64_t* exchange(unsigned mask, uint64_t value) { return running_block->exchange(mask, value); }

}  // namespace karat::emulator
