// Some lines of a softmax, as the rows of an array.
#pragma once

#include "reference/model/arrays.h"
#include "reference/ops/softmax/softmax.h"

namespace karat {

struct SoftmaxBlock {
  Lines lines;
  Mask hidden;
  Mask has_invalid_mask;  ///< one column

  SoftmaxBlock(const SoftmaxLines& all, int64_t first, int64_t end)
      : lines{index_range(first, end), all.length(), all.step()},
        hidden(Mask::Zero(end - first, all.length())),
        has_invalid_mask(Mask::Zero(end - first, 1)) {
    for (int64_t& start : lines.starts) start = all.start(start);
    if (!all.has_mask()) return;
    lines.for_each([&](int64_t i, int64_t at) {
      const SoftmaxLines::Visibility visibility = all.visibility(at);
      hidden(i) = visibility != SoftmaxLines::Visibility::visible;
      if (visibility == SoftmaxLines::Visibility::invalid_mask_byte)
        has_invalid_mask(i / lines.length) = true;
    });
  }
};

}  // namespace karat
