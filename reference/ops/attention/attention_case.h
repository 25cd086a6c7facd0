// What attention_fwd and attention_bwd share: where each vector lies, and which pairs count.
// n is a sequence, a a query head, i a query and j a key; i and j count from the start of their sequence.
#pragma once

#include "reference/ops/attention/band.h"
#include "reference/ops/common.h"

namespace karat {

/// The pairs that mask and window leave visible, over all heads, if every sequence is full.
double visible_pairs(const Case& c);

std::array<uint32_t, 4> philox4x32_10(std::array<uint32_t, 4> counter, uint64_t key);

/// o stands for dout too, and q, k and v for their gradients.
enum class Part : uint8_t { q, k, v, o };

/// A part's tensor is a matrix with one vector per row. This finds the row.
struct RowMap {
  std::string tensor;  ///< q, k, v, kv, qkv or o
  Shape shape;
  DimExprs axes;  ///< the same, as expressions
  bool is_per_query = true;
  int64_t heads = 0;
  int64_t start = 0, sequence_step = 0, slot_step = 0, head_step = 0;

  static RowMap of(const Case& c, Part part);
  /// Each element is a row.
  static RowMap of_lse(const Case& c);

  [[nodiscard]] int64_t width() const { return shape.back(); }
  [[nodiscard]] int64_t row(int64_t n, int64_t slot, int64_t head) const {
    return start + n * sequence_step + slot * slot_step + head * head_step;
  }
};

/// One sequence's queries, or its keys. Padding or a gap fills the slots from `length` to `capacity`.
struct Tokens {
  int64_t first_slot, length, capacity;
};

Band band_of(const Case& c, int64_t queries, int64_t keys);

/// A case with its inputs. Only the lengths and offsets have to exist yet; it throws Error if they are
/// invalid.
class AttentionCase {
 public:
  AttentionCase(const Case& of, const Tensors& given);

  [[nodiscard]] Tokens queries(int64_t n) const { return queries_.tokens(n); }
  [[nodiscard]] Tokens keys(int64_t n) const { return keys_.tokens(n); }
  [[nodiscard]] Tokens tokens(const RowMap& map, int64_t n) const {
    return map.is_per_query ? queries(n) : keys(n);
  }
  [[nodiscard]] Band band(int64_t n) const { return band_of(c, queries(n).length, keys(n).length); }

  /// An FP8 scale, or 1 if the case has none of that name.
  [[nodiscard]] double factor(const std::string& name) const;
  /// The real values of one head of one sequence, in the input `name`.
  [[nodiscard]] Vectors vectors(const std::string& name, const RowMap& map, int64_t n, int64_t head) const;
  [[nodiscard]] Attention head(int64_t n, int64_t a) const;
  /// The row of `bias` and `dbias` that belongs to a query.
  [[nodiscard]] int64_t bias_row(int64_t n, int64_t a, int64_t i) const;
  /// Whether a kernel may leave any constant of ALiBi in a row's lse.
  [[nodiscard]] bool has_free_lse() const;
  /// How P * M is rounded.
  [[nodiscard]] Narrowing probability_narrowing() const;

  const Case& c;
  const Tensors& inputs;
  const RowMap q, k, v, o, lse;
  const int64_t b;  ///< 0 if there is no token at all
  const int64_t h, hk, group;
  const double scale;
  const double bias_scale;   ///< S gains this times the bias
  const double kept_factor;  ///< M of a kept pair
  const double lse_unit;     ///< the stored lse times this is in base e

 private:
  struct Side {
    int64_t longest;
    const Tensor* lengths = nullptr;  ///< running totals in thd
    const Tensor* offsets = nullptr;  ///< thd only

    [[nodiscard]] Tokens tokens(int64_t n) const;
  };

  [[nodiscard]] Side side(const std::string& name) const;
  [[nodiscard]] Attention::PerPair bias_of(int64_t n, int64_t a) const;
  [[nodiscard]] Attention::PerPair dropout_of(int64_t n, int64_t a) const;

  Side queries_, keys_;
};

}  // namespace karat
