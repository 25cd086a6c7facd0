#include "tools/harness/worker/executor.h"

#include <optional>

#include "tools/harness/worker/emulator_watch.h"

namespace karat::worker {
namespace {

using protocol::kGuardBytes;
using protocol::Status;

constexpr int64_t kWorkspaceAlignment = 256;
constexpr int kCallsInGraph = 32;

int64_t padded_workspace(size_t bytes) {
  return static_cast<int64_t>((bytes + kWorkspaceAlignment - 1) / kWorkspaceAlignment * kWorkspaceAlignment);
}

void throw_unless_ok(karat_status status, karat_message& message) {
  message.text[sizeof message.text - 1] = '\0';
  if (status == KARAT_OK) return;
  throw DeviceError(status == KARAT_UNSUPPORTED ? Status::declined : Status::kernel_error,
                    message.text[0] != '\0' ? message.text : "the kernel gave no reason");
}

void move(Device& device, char* on_device, char* in_lane, int64_t bytes, bool is_upload) {
  if (bytes == 0) return;
  is_upload ? device.upload(on_device, in_lane, bytes) : device.download(in_lane, on_device, bytes);
}

std::string roles_in(const protocol::Request& request) {
  std::string roles;
  for (int p = 0; p < request.num_params; ++p) roles += request.params[p].kind;
  for (int t = 0; t < request.num_tensors; ++t) roles += request.tensors[t].is_output ? 'o' : 'i';
  return roles;
}

}  // namespace

char* Executor::place(int slot, int64_t bytes, int run) {
  const Range range = mappings_.take(slot, bytes);
  runs_overlap_ |= 2 * bytes > range.bytes;
  return run == 0 ? range.start + range.bytes - bytes : range.start;
}

/// Places the buffers, lets the kernel plan, and gives it its workspace.
void Executor::set_up(Call& call, int run) {
  protocol::Request& request = *request_;
  const karat_kernel& kernel = backend_.kernels[request.kernel];
  mappings_.start_case();
  for (int b = 0; b < request.num_buffers; ++b)
    call.buffers[b] = place(b, request.images[b][run].extent, run);
  for (int p = 0; p < request.num_params; ++p) {
    const protocol::Param& param = request.params[p];
    call.params[p] = {param.name.data(), param.text.data(), param.integer, param.real};
  }
  for (int t = 0; t < request.num_tensors; ++t) {
    protocol::Tensor& tensor = request.tensors[t];
    call.tensors[t] = {
        tensor.name.data(),
        {.data = call.buffers[tensor.buffer] + request.images[tensor.buffer][run].lead,
         .device = {backend_.device == KARAT_DEVICE_CUDA ? kDLCUDA : kDLCPU, device_.ordinal()},
         .ndim = tensor.rank,
         .dtype = tensor.dtype,
         .shape = tensor.shape.data(),
         .strides = tensor.strides.data()}};
  }
  call.seed = protocol::kRuns * request.seed + run;
  call.call = {.op = kernel.op,
               .params = call.params.data(),
               .num_params = request.num_params,
               .tensors = call.tensors.data(),
               .num_tensors = request.num_tensors,
               .stream = device_.stream(call.seed, request.heartbeat)};

  if (python_ != nullptr)
    python_->announce(roles_in(request).c_str(), request.configurations.data(),
                      request.configurations.size());
  karat_plan plan = {.allow = kernel.allow, .repeatable = kernel.repeatable};
  karat_message message = {};
  if (kernel.plan != nullptr) throw_unless_ok(kernel.plan(&kernel, &call.call, &plan, &message), message);
  karat_say(&request.allow, KARAT_OK, plan.allow != nullptr ? plan.allow : "");
  request.repeatable = plan.repeatable != 0;
  call.prepare = plan.prepare;
  if (plan.workspace_bytes == 0) return;
  if (plan.workspace_bytes > size_t{1} << 40) {
    throw DeviceError(Status::kernel_error,
                      "it asked for a workspace of " + std::to_string(plan.workspace_bytes) + " bytes");
  }
  char* start = place(request.num_buffers, padded_workspace(plan.workspace_bytes) + kGuardBytes, run);
  call.call.workspace = run == 0 ? start + kGuardBytes : start;
  call.call.workspace_bytes = plan.workspace_bytes;
}

void Executor::call_step(decltype(karat_kernel::run) step, const Call& call) {
  const karat_kernel& kernel = backend_.kernels[request_.load()->kernel];
  karat_message message = {};
  std::optional<EmulatorWatch> emulator;
  if (backend_.device != KARAT_DEVICE_CUDA) emulator.emplace(device_, call.call, call.seed, *request_);
  const karat_status status = step(&kernel, &call.call, &message);
  if (emulator) {
    report_fault(static_cast<const char*>(emulator->unmapped_address));
    emulator->check();
  }
  throw_unless_ok(status, message);
}

void Executor::run_kernel(const Call& call) {
  if (call.prepare != nullptr) call_step(call.prepare, call);
  call_step(backend_.kernels[request_.load()->kernel].run, call);
}

void Executor::run_and_collect(const Call& call) {
  run_kernel(call);
  karat_message& omitted = request_.load()->omitted;
  omitted = {};
  if (karat_message message = {}; python_ != nullptr)
    throw_unless_ok(python_->collect(&omitted, &message), message);
}

void Executor::transfer(const Call& call, int run, Transfer direction) {
  const bool is_upload = direction != Transfer::download;
  protocol::Request& request = *request_;
  for (int b = 0; b < request.num_buffers; ++b) {
    const protocol::Image& image = request.images[b][run];
    char* in_lane =
        reinterpret_cast<char*>(&request) + (direction == Transfer::upload ? image.before : image.after);
    if (image.stretches > 0) {
      transfer_copies(image, call.buffers[b], in_lane, is_upload);
      continue;
    }
    for (int64_t piece = 0; piece < image.pieces; ++piece) {
      move(device_, call.buffers[b] + piece * image.pitch, in_lane + piece * image.piece_bytes,
           image.piece_bytes, is_upload);
    }
  }
  if (!is_upload) fetch_workspace_guards(call, run);
  device_.flush_copies();
}

/// The lane stands for the guard bands and the last copy of each stretch. The device makes the other copies.
void Executor::transfer_copies(const protocol::Image& image, char* on_device, char* in_lane, bool is_upload) {
  const int64_t bytes = image.stretch_bytes;
  const int64_t pitch = request_.load()->copies * bytes;
  const auto end_of = [&](int64_t stretch) { return on_device + image.lead + (stretch + 1) * pitch; };
  const int64_t tail = image.lead + image.stretches * bytes;
  move(device_, on_device, in_lane, image.lead, is_upload);
  for (int64_t s = 0; s < image.stretches; ++s)
    move(device_, end_of(s) - bytes, in_lane + image.lead + s * bytes, bytes, is_upload);
  move(device_, end_of(image.stretches - 1), in_lane + tail, image.piece_bytes - tail, is_upload);
  if (!is_upload) return;
  device_.flush_copies();
  for (int64_t s = 0; s < image.stretches; ++s) {
    for (int64_t done = bytes; done < pitch; done *= 2) {
      const int64_t more = std::min(done, pitch - done);
      device_.copy(end_of(s) - done - more, end_of(s) - more, more);
    }
  }
}

/// With its guard bands.
void Executor::poison_workspace(const Call& call, int run) {
  request_.load()->workspace_guards[run].fill(protocol::kPoison[run]);
  if (call.call.workspace == nullptr) return;
  device_.fill(static_cast<char*>(call.call.workspace) - (run == 0 ? kGuardBytes : 0), protocol::kPoison[run],
               padded_workspace(call.call.workspace_bytes) + kGuardBytes);
}

void Executor::fetch_workspace_guards(const Call& call, int run) {
  if (call.call.workspace == nullptr) return;
  char* guards = reinterpret_cast<char*>(request_.load()->workspace_guards[run].data());
  const char* workspace = static_cast<char*>(call.call.workspace);
  const auto used = static_cast<int64_t>(call.call.workspace_bytes);
  const int64_t lead = run == 0 ? kGuardBytes : 0;
  const int64_t tail = padded_workspace(used) - used + kGuardBytes - lead;
  if (lead > 0) device_.download(guards, workspace - lead, lead);
  if (tail > 0) device_.download(guards + lead, workspace + used, tail);
}

bool Executor::capture(const std::function<void()>& queue) {
  if (device_.capture(queue)) return true;
  // A kernel need not be capturable. The attempt can leave an error behind in its CUDA runtime, which this
  // call takes away.
  try {
    queue();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a lasting error shows in the next call
  }
  device_.synchronize();
  return false;
}

/// Calls the kernel on other inputs, and returns whether it has also captured such a call in a graph. It then
/// replays the graph once or twice, so that the replay which is judged is not the first. The workspace stays
/// as each call leaves it, as in a model.
bool Executor::rehearse(const Call& call) {
  const auto upload = [&] {  // every time, since a call may overwrite some inputs
    transfer(call, 0, Transfer::upload_other_inputs);
    device_.synchronize();
  };
  poison_workspace(call, 0);
  upload();
  kernel_is_running_ = true;
  run_and_collect(call);
  device_.synchronize();
  // A Python function allocates its results, which a graph could not keep.
  if (python_ != nullptr || backend_.device != KARAT_DEVICE_CUDA) return false;
  upload();
  if (!capture([&] { run_kernel(call); })) return false;
  device_.launch_graph();
  if (request_.load()->seed % 2 == 1) {  // for state that flips at every replay
    upload();
    device_.launch_graph();
  }
  device_.synchronize();
  return true;
}

void Executor::check(int run) {
  Call call;
  if (run == 0) runs_overlap_ = false;
  set_up(call, run);
  mappings_.trim();
  const bool replays = run == 0 && request_.load()->replays;
  const bool has_graph = replays && rehearse(call);
  // The second run, because the first may spend longer loading or compiling than the stream can be held.
  const bool is_late = run == 1 && request_.load()->inputs_arrive_late;
  // The first run's download goes on meanwhile, unless a kernel on another stream could write into it.
  if (is_late && runs_overlap_) device_.synchronize();
  if (is_late) device_.hold();
  transfer(call, run, Transfer::upload);
  if (!replays) poison_workspace(call, run);
  if (!is_late) device_.synchronize();
  kernel_is_running_ = true;
  has_graph ? device_.launch_graph() : run_and_collect(call);
  is_late ? device_.release() : device_.synchronize();
  transfer(call, run, Transfer::download);
  if (run + 1 == request_.load()->runs) device_.synchronize();
  kernel_is_running_ = false;
}

void Executor::time() {
  protocol::Request& request = *request_;
  Call call;
  std::function<void()> work = [&] { run_kernel(call); };
  if (request.task == protocol::Task::time_copy) {
    const int64_t bytes = request.copy_bytes / 2;
    char* target = place(Mappings::kCopySlot, bytes, 1);
    const char* source = place(Mappings::kCopySlot + 1, bytes, 1);
    work = [=, this] { device_.copy(target, source, bytes); };
  } else {
    set_up(call, 0);
  }
  kernel_is_running_ = true;
  device_.time_microseconds(work);  // warms up
  call.prepare = nullptr;
  request.microseconds = {};
  const int calls = request.in_graph ? kCallsInGraph : 1;
  if (request.in_graph) {
    const auto repeat = [&] {
      for (int i = 0; i < calls; ++i) work();
    };
    if (!capture(repeat)) return;
    work = [this] { device_.launch_graph(); };
  }
  for (float& microseconds : request.microseconds) {
    microseconds = device_.time_microseconds(work) / static_cast<float>(calls);
    ++request.heartbeat;
  }
}

void Executor::find_stream() {
  protocol::Request& request = *request_;
  request.stream_use = device_.find_stream([&] {
    Call call;
    set_up(call, 0);
    transfer(call, 0, Transfer::upload);
    kernel_is_running_ = true;
    run_kernel(call);
  });
}

void Executor::execute(protocol::Request& request) {
  request_ = &request;
  const auto fail = [&](Status status, const char* text) {
    request.status = status;
    karat_say(&request.message, KARAT_ERROR, text);
  };
  try {
    request.status = Status::done;
    try {
      device_.use_default_stream(request.on_default_stream);
      if (request.task == protocol::Task::find_stream) find_stream();
      if (request.task == protocol::Task::time_kernel || request.task == protocol::Task::time_copy) time();
      for (int run = 0; request.task == protocol::Task::check && run < request.runs; ++run) check(run);
    } catch (const DeviceError& error) {
      fail(error.status, error.what());
    } catch (const std::exception& error) {
      fail(Status::kernel_error, error.what());
    }
    if (request.status !=
        Status::done) {  // a device fault explains more than the error that followed from it
      device_.release();
      device_.synchronize();
    }
  } catch (const DeviceError& error) {
    fail(error.status, error.what());
  }
  kernel_is_running_ = false;
  request_ = nullptr;
}

void Executor::report_progress() {
  protocol::Request* request = request_;
  if (request != nullptr && (!kernel_is_running_ || device_.is_idle())) ++request->heartbeat;
}

void Executor::report_fault(const char* address) {
  protocol::Request* request = request_;
  if (request == nullptr) return;
  for (int slot = 0; slot <= request->num_buffers; ++slot) {
    const Range range = mappings_.of(slot);
    if (range.start != nullptr && address >= range.start - kUnmappedBytes &&
        address < range.start + range.bytes + kUnmappedBytes) {
      request->faulted_buffer = slot;
      request->faulted_before = address < range.start;
    }
  }
}

}  // namespace karat::worker
