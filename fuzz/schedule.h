// What costs too much for every case. Each kind comes round at fixed case numbers, and no two kinds ever want
// the same number, so a run of a known length is sure to include each.
#pragma once

#include "reference/core/op.h"

namespace karat {

struct Schedule {
  enum class Kind : uint8_t {
    ordinary,
    far_offsets,      ///< one axis of one tensor reaches past element 2^31
    many_items,       ///< one dim is past 65536, the limit of a grid's y and z and of a 16-bit index
    model_sized,      ///< one dim is as large as in a real model, and the others are whole tiles
    fills_gpu,        ///< an output has tiles for every SM several times over
    dense_past_2_31,  ///< `launch.copies` takes a dense tensor past 2^31 elements
  };

  Kind kind = Kind::ordinary;
  /// How often the kind has come round before, so that tensors and dims can take turns.
  uint64_t turn = 0;
  /// The hints `launch.replay` and `launch.repeats`.
  bool replays = false;
  bool repeats = false;

  [[nodiscard]] bool is_free() const { return kind == Kind::ordinary && !replays && !repeats; }
};

Schedule schedule_of(const Op& op, uint64_t index, bool is_gpu);

}  // namespace karat
