// The value classes that only some ops have. An op has each one whose subject it has: scores, lengths or
// groups.
#pragma once

#include "reference/core/op.h"

namespace karat {

/// Scores lie around 2^16 or -2^16, past any finite stand-in for infinity that was chosen with f16 in mind.
inline constexpr const char* kFarScores = "far_scores";
/// Each token of V has one nonzero element. A column of the result then has few terms, so one lost token
/// stands out of the bound in a long sequence too.
inline constexpr const char* kSparseValues = "sparse";
/// Every sequence or window is as long as it can be.
inline constexpr const char* kFullValues = "full";
/// Groups are of equal size, and fill every row.
inline constexpr const char* kBalanced = "balanced";
/// Every sequence, window or group is empty, or for one seed in four nearly every one. Groups that have to
/// cover a dim leave it to a few.
inline constexpr const char* kIdleValues = "idle";

/// Whether sequence, window or group i is empty because the class is `idle`.
inline bool is_idle(const Values& values, const Random& random, int64_t i) {
  return values.name == kIdleValues && (values.seed % 4 != 3 || random.fork("idle").below(i, 8) > 0);
}

/// Whether group e, of some that have to cover a dim, is empty. In most classes that is one in `times`.
inline bool is_empty_group(const InputContext& context, int64_t e, int64_t times) {
  if (context.values.name == kBalanced) return false;
  return context.values.name == kIdleValues ? context.random.below(2 * e, 8) > 0
                                            : context.random.below(2 * e, times) == 0;
}

inline Names common_classes_and(const Names& own) {
  Names classes = common_value_classes();
  classes.insert(classes.end(), own.begin(), own.end());
  return classes;
}

/// For Op::left_out_with. A kernel that cannot take hard values of one class is not given them under another
/// name.
inline const std::map<std::string, Names> kFarScoresAreHuge = {{"huge", {kFarScores}},
                                                               {"offset", {kFarScores}}};
inline const std::map<std::string, Names> kCodesAreExtreme = {
    {"special", {"codes"}}, {"huge", {"codes"}}, {"tiny", {"codes"}}};

}  // namespace karat
