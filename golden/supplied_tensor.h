// A tensor from a user's file, and the ways to read it as one of karat's dtypes.
#pragma once

#include <map>

#include "golden/files/stored_tensor.h"
#include "reference/core/op.h"

namespace karat {

class SuppliedTensor {
 public:
  /// How the stored elements become those of a dtype, best first.
  enum class Reading : uint8_t {
    same,           ///< the file names the dtype
    bits,           ///< raw bits of the right width
    unlikely_bits,  ///< raw bits, though the dtype is not usually saved so
    values,         ///< another type, in which every value is one of the dtype
    inexact,        ///< another type, with values that the dtype lacks
    impossible,
  };

  /// `origin` is for messages: "dump.npz:query".
  SuppliedTensor(StoredTensor stored, std::string origin)
      : stored_(std::move(stored)), origin_(std::move(origin)) {}

  [[nodiscard]] const StoredType& type() const { return stored_.type; }
  [[nodiscard]] const std::string& origin() const { return origin_; }
  [[nodiscard]] const Shape& stored_shape() const { return stored_.shape; }
  /// The shape in elements of `dtype`: packed e2m1 has two in a byte.
  [[nodiscard]] Shape shape_as(DType dtype) const;

  /// May load the elements.
  [[nodiscard]] Reading reading_as(DType dtype) const;
  /// The tensor that `spec` describes, whose shape the caller has checked. Adds what it assumed to `notes`,
  /// and lets go of the stored elements. Throws an Error rather than change a value that a kernel could have
  /// seen.
  Tensor take(const Case& c, const TensorSpec& spec, Names& notes);

 private:
  [[nodiscard]] const Tensor& elements() const;
  [[nodiscard]] double value(int64_t scalar) const;
  [[nodiscard]] bool is_packed(DType dtype) const;
  /// The first scalar whose value `dtype` lacks, or -1.
  [[nodiscard]] int64_t first_inexact(DType dtype) const;
  void check_rounding(const Case& c, const TensorSpec& spec) const;
  [[nodiscard]] Tensor from_bits(const Case& c, const TensorSpec& spec) const;
  [[nodiscard]] Tensor from_values(const TensorSpec& spec) const;

  StoredTensor stored_;
  std::string origin_;
  /// In the stored dtype, or in one of the same width that stands in for it.
  mutable std::optional<Tensor> elements_;
  mutable std::map<DType, int64_t> first_inexact_;
};

/// By the op's names.
using SuppliedTensors = std::map<std::string, SuppliedTensor, std::less<>>;

}  // namespace karat
