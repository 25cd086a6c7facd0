// The XLA custom call that runs any op. Its one attribute is `case`, a case line. Its operands are the case's
// inputs, and its results the case's outputs and then a workspace of bytes.
#include <atomic>
#include <cfenv>
#include <memory>
#include <mutex>

#include "reference/core/placement.h"
#include "reference/ops/catalogue.h"
#include "tools/frameworks/prepared_call.h"
#include "tools/frameworks/xla_abi.h"

namespace karat {
namespace {

/// Whether XLA's number for an element type is that of `dtype`, or of the type that carries it.
bool is_type_of(int xla_type, DType dtype) {
  static_assert(xla::kTypes.size() == kFormats.size());
  return xla_type == xla::kTypes[static_cast<size_t>(dtype)] ||
         (xla_type == xla::kBoolType && dtype == DType::u8);
}

int64_t count_of(const xla::Buffer& buffer) {
  return count_elements({buffer.extents, buffer.extents + buffer.rank});
}

std::string_view case_line(const xla::Attributes& attributes) {
  const auto view = [](const void* text) {
    return std::string_view(static_cast<const xla::Text*>(text)->start,
                            static_cast<const xla::Text*>(text)->length);
  };
  if (attributes.count != 1 || attributes.types[0] != xla::kStringAttribute ||
      view(attributes.names[0]) != "case")
    fail("karat's custom calls take one attribute, the text `case`");
  return view(attributes.values[0]);
}

/// XLA's threads flush subnormals, which the emulator's kernels must not.
class KeepingSubnormals {
 public:
  KeepingSubnormals() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  KeepingSubnormals(const KeepingSubnormals&) = delete;
  KeepingSubnormals& operator=(const KeepingSubnormals&) = delete;
  ~KeepingSubnormals() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_{};
};

/// The handler of one platform.
class Handler {
 public:
  void use(const karat_backend* backend) { backend_ = backend; }

  xla::Error* handle(const xla::CallFrame& frame) {
    if (const xla::Extension* asked = frame.header.extension;
        asked != nullptr && asked->type == xla::kMetadataExtension) {
      asked->metadata->version = {.header = {sizeof(xla::Version), nullptr},
                                  .major = xla::kMajorVersion,
                                  .minor = frame.api->version.minor};
      asked->metadata->traits = xla::kMayRunInCudaGraphs;
      return nullptr;
    }
    try {
      const KeepingSubnormals keeping;
      xla::StreamRequest request = {.header = {sizeof request, nullptr}, .context = frame.context};
      if (backend_.load()->device == KARAT_DEVICE_CUDA) {
        if (xla::Error* error = frame.api->get_stream(&request)) return error;
      }
      run(*prepared(case_line(frame.attributes)), frame, request.stream);
      return nullptr;
    } catch (const std::exception& error) {
      xla::ErrorRequest request = {.header = {offsetof(xla::ErrorRequest, code) + sizeof(int), nullptr},
                                   .message = error.what(),
                                   .code = xla::kInvalidArgument};
      return frame.api->make_error(&request);
    }
  }

 private:
  std::shared_ptr<const PreparedCall> prepared(std::string_view line) {
    constexpr size_t kMostKept = 4096;
    const std::scoped_lock lock(mutex_);
    if (const auto found = calls_.find(line); found != calls_.end()) return found->second;
    if (calls_.size() == kMostKept) calls_.clear();
    auto call = std::make_shared<const PreparedCall>(*backend_, parse_case(line));
    return calls_[std::string(line)] = std::move(call);
  }

  /// The buffers are checked because a caller may spell out the custom call without karat.jax.
  static void run(const PreparedCall& call, const xla::CallFrame& frame, void* stream) {
    const Case& c = call.c();
    const int64_t inputs = std::count_if(call.specs().begin(), call.specs().end(),
                                         [](const TensorSpec& spec) { return !spec.is_output(); });
    const int64_t outputs = std::ssize(call.specs()) - inputs;
    c.require(frame.operands.count == inputs && frame.results.count == outputs + 1,
              "the call needs {} operands and {} results, the last a workspace, got {} and {}", inputs,
              outputs + 1, frame.operands.count, frame.results.count);
    std::vector<void*> addresses;
    for (const TensorSpec& spec : call.specs()) {
      const int64_t t = std::ssize(addresses);
      const xla::Buffer& buffer = t < inputs ? *frame.operands.each[t] : *frame.results.each[t - inputs];
      const int64_t span = placement_of(c, spec).span();
      c.require(is_type_of(buffer.dtype, spec.dtype) && count_of(buffer) == span,
                "{} must have {} elements of {}, got {} of XLA's type {}", spec.name, span,
                format_of(spec.dtype).name, count_of(buffer), buffer.dtype);
      addresses.push_back(buffer.data);
    }
    const xla::Buffer& workspace = *frame.results.each[outputs];
    const size_t bytes = is_type_of(workspace.dtype, DType::u8) ? count_of(workspace) : 0;
    const size_t needed = call.launch(addresses.data(), stream, {static_cast<char*>(workspace.data), bytes});
    c.require(needed == 0, "the workspace must be {} of u8, got {}", needed, bytes);
  }

  std::atomic<const karat_backend*> backend_ = nullptr;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<const PreparedCall>, std::less<>> calls_;
};

using HandlerFunction = xla::Error* (*)(xla::CallFrame*);

/// XLA hands a handler no state, so each device has a function of its own.
template <karat_device kDevice>
HandlerFunction handler_for(const karat_backend* backend) {
  static Handler handler;
  handler.use(backend);
  return [](xla::CallFrame* frame) { return handler.handle(*frame); };
}

}  // namespace
}  // namespace karat

extern "C" __attribute__((visibility("default"))) karat::HandlerFunction karat_xla_handler(
    const karat_backend* backend) {
  return backend->device == KARAT_DEVICE_CUDA ? karat::handler_for<KARAT_DEVICE_CUDA>(backend)
                                              : karat::handler_for<KARAT_DEVICE_EMULATED>(backend);
}
