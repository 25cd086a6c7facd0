// Keeping an op's golden file in step with its declaration and its reference.
#pragma once

#include "golden/store.h"

namespace karat {

struct Review {
  enum class Status : uint8_t {
    current,
    other_limits,  ///< its results are current, and its limits are those of another pass rule
    stale,
    damaged,
    missing,
  };

  Status status = Status::current;
  /// What is wrong, or else which limits differ, a line each.
  Names findings;
  /// What the file should hold: the op's golden_cases, then the added cases that can be read.
  std::vector<Golden> goldens;
  bool may_lose_added = false;
};

/// Compares the op's file in `dir` with what regenerating would write. Throws an Error for a file of a newer
/// format.
Review review_goldens(const std::filesystem::path& dir, const Op& op, int64_t memory_limit_bytes);

/// Rewrites the file unless it is current. A damaged one that may hold added cases is first copied aside,
/// which the findings say.
Review regenerate_goldens(const std::filesystem::path& dir, const Op& op, int64_t memory_limit_bytes);

/// Adds a case to its op's file for good. False if the file holds it already. Throws an Error for a damaged
/// file.
bool add_golden(const std::filesystem::path& dir, const Case& c, const Tensors& inputs,
                int64_t memory_limit_bytes);

}  // namespace karat
