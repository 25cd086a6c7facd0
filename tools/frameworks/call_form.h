// The eager calls of one op that differ only in their sizes and strides. A program makes few forms of call
// but may make each at thousands of sizes, so a new size is worked out from an earlier one where that can be
// done.
//
// `layouts` has each argument's shape and strides in turn. Any thread may call these functions.
#pragma once

#include <deque>

#include "tools/frameworks/binding.h"
#include "tools/frameworks/prepared_call.h"
#include "tools/frameworks/size_pattern.h"

namespace karat {

using SizedCalls = std::deque<SizedCall>;

class CallForm {
 public:
  struct Prepared {
    const SizedCall* call;  ///< which lives as long as the form
    Binding binding;
    bool is_pattern;  ///< whether resize follows this binding from now on
  };

  /// Of the arguments' shapes, only the ranks count. Throws Error.
  CallForm(const karat_backend& backend, Case partial, Arguments arguments);

  /// Finds the case from scratch. Throws an Error that names the argument at fault.
  Prepared prepare(const int64_t* layouts);
  /// The quick way, as SizePattern::apply, which adds the call to `owner`. Null, or an Error, means that the
  /// call needs `prepare`.
  const SizedCall* resize(int64_t* layouts, SizedCalls& owner);

  /// As SizedCall::launch. `addresses` has the arguments', and then those of the new outputs.
  [[nodiscard]] size_t launch(const SizedCall& call, void* const* addresses, void* stream,
                              std::span<char> workspace, std::string_view state) const;
  /// As SizedCall::check_contents, with the same order of addresses.
  void check_contents(const SizedCall& call, void* const* addresses) const;

 private:
  [[nodiscard]] std::vector<void*> in_order(void* const* addresses) const;

  const karat_backend& backend_;
  Case partial_;
  Arguments arguments_;
  std::mutex mutex_;
  std::deque<PreparedCall> calls_;
  SizedCalls sizes_;  ///< one for each of those
  std::unique_ptr<SizePattern> pattern_;
  const PreparedCall* patterned_ = nullptr;  ///< the call that it was learned from
  /// For each tensor of the case, its place in `addresses`.
  std::vector<size_t> places_;
};

}  // namespace karat
