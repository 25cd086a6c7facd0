// Argument checks of moe_route, moe_permute and moe_combine.
#include "common/checks.h"
#include "karat/call.h"
#include "karat/moe.h"

namespace karat::kernels {

void MoeRouteArgs::check() const {
  const Checks checks("moe_route");
  checks.tensor("logits", logits, kFloats, {kAny, kAny});
  const int64_t experts = logits.shape[1];
  checks.that(experts <= INT32_MAX, "e must be below 2^31", static_cast<double>(experts));
  if (bias.present()) checks.tensor("bias", bias, {DType::f32}, {experts});
  checks.tensor("ids", ids, {DType::i32}, {logits.shape[0], kAny});
  checks.tensor("weights", weights, {DType::f32}, shape_of(ids));
  checks.that(groups >= 1 && experts % groups == 0, "groups must divide e", groups);
  checks.that(groups_kept >= 1 && groups_kept <= groups, "groups_kept must be from 1 to groups", groups_kept);
  checks.that(group_top >= 1 && group_top <= experts / groups, "group_top must be from 1 to e / groups",
              group_top);
  checks.that(ids.shape[1] <= experts / groups * groups_kept,
              "k must be at most the experts of the kept groups", static_cast<double>(ids.shape[1]));
}

MoeRouteArgs MoeRouteArgs::from(const Call& call) {
  return {.logits = call.tensor("logits"),
          .bias = call.tensor("bias"),
          .ids = call.tensor("ids"),
          .weights = call.tensor("weights"),
          .scoring = call.choice<Scoring>("scoring", {"softmax", "sigmoid", "sqrt_softplus"}),
          .groups = static_cast<int>(call.integer("groups")),
          .groups_kept = static_cast<int>(call.integer("groups_kept")),
          .group_top = static_cast<int>(call.integer("group_top")),
          .renormalize = call.flag("renormalize"),
          .epsilon = call.real("epsilon"),
          .factor = call.real("factor")};
}

void MoePermuteArgs::check() const {
  const Checks checks("moe_permute");
  checks.tensor("ids", ids, {DType::i32}, {kAny, kAny});
  checks.like("row_of", row_of, ids);
  checks.tensor("offsets", offsets, {DType::i32}, {kAny});
  const int64_t experts = offsets.shape[0] - 1, rows = ids.size() + experts * (align - 1);
  checks.that(experts >= 1, "e must be at least 1", static_cast<double>(experts));
  checks.that(align >= 1, "align must be at least 1", align);
  checks.that(rows < INT32_MAX, "t * k + e * (align - 1) must be below 2^31 - 1", static_cast<double>(rows));
  checks.tensor("order", order, {DType::i32}, {rows});
  checks.tensor("block_expert", block_expert, {DType::i32}, {(rows + align - 1) / align});
  if (!x.present()) return;
  checks.tensor("x", x, kFloatsAndFp8s, {ids.shape[0], kAny});
  checks.tensor("y", y, {x.dtype}, {rows, x.shape[1]});
}

MoePermuteArgs MoePermuteArgs::from(const Call& call) {
  return {.ids = call.tensor("ids"),
          .order = call.tensor("order"),
          .offsets = call.tensor("offsets"),
          .block_expert = call.tensor("block_expert"),
          .row_of = call.tensor("row_of"),
          .x = call.tensor("x"),
          .y = call.tensor("y"),
          .align = static_cast<int>(call.integer("align"))};
}

void MoeCombineArgs::check() const {
  const Checks checks("moe_combine");
  checks.tensor("y", y, kFloats, {kAny, kAny});
  checks.tensor("row_of", row_of, {DType::i32}, {kAny, kAny});
  checks.tensor("weights", weights, {DType::f32}, shape_of(row_of));
  checks.tensor("out", out, {y.dtype}, {row_of.shape[0], y.shape[1]});
}

MoeCombineArgs MoeCombineArgs::from(const Call& call) {
  return {call.tensor("y"), call.tensor("row_of"), call.tensor("weights"), call.tensor("out"),
          call.real("factor")};
}

}  // namespace karat::kernels
