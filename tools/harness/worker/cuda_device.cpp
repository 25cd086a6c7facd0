#include <array>
#include <mutex>
#include <optional>
#include <utility>

#include "tools/harness/worker/cuda_copies.h"
#include "tools/harness/worker/gpu.h"

namespace karat::worker {
namespace {

/// Holds a stream until the host writes `ticket` to `flag`. It gives up after `patience` nanoseconds, because
/// a kernel's launcher may wait for the whole device while the host waits for the launcher.
constexpr const char* kGatePtx = R"(
.version 7.0
.target sm_70
.address_size 64
.visible .entry gate(.param .u64 flag, .param .u32 ticket, .param .u64 patience) {
  .reg .pred waiting;
  .reg .u32 wanted, seen;
  .reg .u64 address, deadline, now;
  ld.param.u64 address, [flag];
  ld.param.u32 wanted, [ticket];
  ld.param.u64 deadline, [patience];
  mov.u64 now, %globaltimer;
  add.u64 deadline, deadline, now;
again:
  ld.volatile.u32 seen, [address];
  mov.u64 now, %globaltimer;
  setp.ne.u32 waiting, seen, wanted;
  setp.lt.and.u64 waiting, now, deadline, waiting;
  @waiting bra again;
  ret;
})";

class CudaDevice final : public Device {
 public:
  CudaDevice(int ordinal, int hold_milliseconds)
      : ordinal_(ordinal), hold_nanoseconds_(int64_t{1000000} * hold_milliseconds) {
    driver_.retain_primary_context(&context_, ordinal);
    driver_.set_context(context_);
    driver_.create_stream(&stream_, cuda::kStreamNonBlocking);
    copies_.emplace(driver_, stream_);
    for (cuda::Handle& event : events_) driver_.create_event(&event, 0);
    cuda::Handle module = nullptr;
    driver_.load_module(&module, kGatePtx);
    driver_.find_function(&gate_, module, "gate");
    driver_.allocate_host_memory(&gate_flag_, sizeof ticket_, cuda::kHostMemoryMapped);
    open_gate();
  }

  [[nodiscard]] std::string name() const override { return find_gpu(ordinal_).describe(); }

  [[nodiscard]] int ordinal() const override { return ordinal_; }

  Range map(int64_t bytes) override {
    const cuda::AllocationProperties properties = {.location = {.id = ordinal_}};
    const cuda::Access access = {.location = properties.location};
    size_t granule = 0;
    driver_.granularity(&granule, &properties, 0);
    const size_t size = (bytes / granule + 1) * granule;
    uint64_t memory = 0;
    char* reserved = nullptr;
    driver_.create_memory(&memory, size, &properties, 0);
    driver_.reserve_addresses(&reserved, size + 2 * kUnmappedBytes, 0, nullptr, 0);
    driver_.map(reserved + kUnmappedBytes, size, 0, memory, 0);
    driver_.release_memory(memory);  // the mapping keeps it alive
    driver_.set_access(reserved + kUnmappedBytes, size, &access, 1);
    return {reserved + kUnmappedBytes, static_cast<int64_t>(size)};
  }

  void unmap(Range range) override {
    synchronize();
    driver_.unmap(range.start, range.bytes);
    driver_.free_addresses(range.start - kUnmappedBytes, range.bytes + 2 * kUnmappedBytes);
  }

  void pin(Range host) override { copies_->pin(host); }
  void unpin(Range host) override { copies_->unpin(host); }

  void* stream(uint64_t /*seed*/, std::atomic<uint64_t>& /*heartbeat*/) override { return stream_; }
  void upload(char* target, const char* source, int64_t bytes) override {
    copies_->upload(target, source, bytes);
  }
  void download(char* target, const char* source, int64_t bytes) override {
    copies_->download(target, source, bytes);
  }
  void flush_copies() override { copies_->flush(); }
  void fill(char* target, uint8_t value, int64_t bytes) override {
    driver_.fill(target, value, bytes, stream_);
  }
  void copy(char* target, const char* source, int64_t bytes) override {
    driver_.copy(target, source, bytes, stream_);
  }

  void hold() override {
    ++ticket_;
    std::array<void*, 3> arguments = {static_cast<void*>(&gate_flag_), &ticket_, &hold_nanoseconds_};
    driver_.launch(gate_, 1, 1, 1, 1, 1, 1, 0, stream_, arguments.data(), nullptr);
  }

  void release() override {
    driver_.synchronize_stream(nullptr);  // what went to the default stream finishes before its inputs arrive
    open_gate();
  }

  void synchronize() override { driver_.synchronize_context(); }

  bool is_idle() override {
    const std::unique_lock lock(capturing_, std::try_to_lock);  // a query would spoil a capture
    if (!lock) return true;
    return driver_.set_context.attempt(context_) == 0 &&
           driver_.query_stream.attempt(stream_) != cuda::kNotReady &&
           driver_.query_stream.attempt(nullptr) != cuda::kNotReady;
  }

  bool capture(const std::function<void()>& queue) override {
    if (graph_ != nullptr) driver_.destroy_instance(std::exchange(graph_, nullptr));
    const std::scoped_lock lock(capturing_);
    driver_.begin_capture(stream_, cuda::kCaptureThreadLocal);
    bool is_whole = true;
    try {
      queue();
    } catch (const std::exception&) {
      is_whole = false;
    }
    cuda::Handle recorded = nullptr;
    if (driver_.end_capture.attempt(stream_, &recorded) != 0) return false;
    if (!is_whole || driver_.instantiate_graph.attempt(&graph_, recorded, 0) != 0) graph_ = nullptr;
    driver_.destroy_graph(recorded);
    return graph_ != nullptr;
  }

  void launch_graph() override { driver_.launch_graph(graph_, stream_); }

  [[nodiscard]] bool keeps_spare() const override {
    size_t free = 0;
    size_t total = 0;
    driver_.memory_info(&free, &total);
    return free > total / 2;
  }

  float time_microseconds(const std::function<void()>& queue) override {
    if (flush_.start == nullptr) flush_ = map(int64_t{4} * attribute(cuda::kAttributeL2Bytes));
    hold();  // so that the host's time to launch is not measured
    fill(flush_.start, 0, flush_.bytes);
    driver_.record_event(events_[0], stream_);
    queue();
    driver_.record_event(events_[1], stream_);
    open_gate();
    synchronize();
    float milliseconds = 0;
    driver_.elapsed_milliseconds(&milliseconds, events_[0], events_[1]);
    return 1000 * milliseconds;
  }

 private:
  [[nodiscard]] int attribute(int which) const {
    int value = 0;
    driver_.device_attribute(&value, which, ordinal_);
    return value;
  }
  void open_gate() { *static_cast<volatile uint32_t*>(gate_flag_) = ticket_; }

  cuda::Driver driver_;
  int ordinal_;
  int64_t hold_nanoseconds_;
  cuda::Handle context_ = nullptr;
  cuda::Handle stream_ = nullptr;
  std::optional<cuda::Copies> copies_;
  std::array<cuda::Handle, 2> events_{};
  cuda::Handle gate_ = nullptr;
  void* gate_flag_ = nullptr;
  uint32_t ticket_ = 0;
  Range flush_;
  std::mutex capturing_;
  cuda::Handle graph_ = nullptr;
};

}  // namespace

std::unique_ptr<Device> make_cuda_device(int ordinal, int hold_milliseconds) {
  const Gpu gpu = find_gpu(ordinal);
  const char* step = "cannot be opened";
  try {
    auto device = std::make_unique<CudaDevice>(ordinal, hold_milliseconds);
    step =
        "cannot map virtual memory, which the guards need; a virtual GPU has to have unified memory enabled";
    device->unmap(device->map(1));
    return device;
  } catch (const DeviceError& error) {
    throw UnfitMachine(gpu.describe() + gpu.describe_mode() + " " + step + ": " + error.what());
  }
}

}  // namespace karat::worker
