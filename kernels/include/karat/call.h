// A karat_call, read through C++ types.
#pragma once

#include <string_view>

#include "karat/backend.h"
#include "karat/tensor_view.h"

struct CUstream_st;  // NOLINT(readability-identifier-naming): what a cudaStream_t points at

namespace karat::kernels {

class Call {
 public:
  explicit Call(const karat_call& call) : call_(call) {}

  [[nodiscard]] std::string_view op() const { return call_.op; }

  /// An absent view if the call has no such tensor.
  [[nodiscard]] TensorView tensor(const char* name) const;
  /// A tensor's first element. Throws Error if the call has no such tensor, or its elements have another
  /// size.
  template <class T>
  [[nodiscard]] T* data(const char* name) const {
    return static_cast<T*>(checked_data(name, sizeof(T)));
  }

  /// Whether the call has such a dim or attribute.
  [[nodiscard]] bool has(const char* name) const { return karat_find_param(&call_, name) != nullptr; }
  /// These throw Error if the call has no such dim or attribute.
  [[nodiscard]] int64_t integer(const char* name) const { return param(name).integer; }
  [[nodiscard]] float real(const char* name) const { return static_cast<float>(param(name).real); }
  [[nodiscard]] bool flag(const char* name) const { return param(name).integer != 0; }
  [[nodiscard]] std::string_view text(const char* name) const { return param(name).text; }
  /// The enumerator whose position in `words` the attribute's value has.
  template <class Enum>
  [[nodiscard]] Enum choice(const char* name, std::initializer_list<std::string_view> words) const {
    return static_cast<Enum>(position(name, words));
  }

  [[nodiscard]] Launch launch() const;
  [[nodiscard]] CUstream_st* stream() const { return static_cast<CUstream_st*>(call_.stream); }

 private:
  [[nodiscard]] void* checked_data(const char* name, int element_bytes) const;
  [[nodiscard]] const karat_param& param(const char* name) const;
  [[nodiscard]] int position(const char* name, std::initializer_list<std::string_view> words) const;

  const karat_call& call_;
};

/// Runs the body of a `plan` or `run` function, which no exception may leave.
template <class Body>
karat_status report_errors(karat_message* message, const Body& body) {
  try {
    return body();
  } catch (const std::exception& error) {
    return karat_say(message, KARAT_ERROR, error.what());
  }
}

}  // namespace karat::kernels
