// The inputs of the sequence moves that a value class alone does not make.
#include "reference/ops/layout/layout.h"
#include "reference/ops/op_classes.h"

namespace karat {

/// Empty and full sequences are common.
void make_flip_lengths(Tensor& lengths, const InputContext& context) {
  const int64_t len = context.c["len"];
  for (int64_t b = 0; b < lengths.size(); ++b) {
    const int64_t kind = is_idle(context.values, context.random, b) ? 0
                         : context.values.name == kFullValues       ? 1
                                                                    : context.random.below(2 * b, 6);
    lengths.set(b, static_cast<double>(kind < 2 ? kind * len : context.random.below(2 * b + 1, len + 1)));
  }
}

/// Short runs of a few ids, in no order and with 0 among them.
void make_shift_segment_ids(Tensor& ids, const InputContext& context) {
  int64_t id = 0;
  for (int64_t i = 0; i < ids.size(); ++i) {
    if (context.random.below(2 * i, 4) == 0) id = context.random.below(2 * i + 1, 5) - 1;
    ids.set(i, static_cast<double>(id));
  }
}

}  // namespace karat
