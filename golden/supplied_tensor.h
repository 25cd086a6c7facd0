// A tensor from a user's file, and the ways to read it as one of karat's dtypes.
#pragma once

#include <map>

#include "golden/files/stored_tensor.h"
#include "reference/infer/infer.h"

namespace karat {

class SuppliedTensor {
 public:
  /// `origin` is for messages: "dump.npz:query".
  SuppliedTensor(StoredTensor stored, std::string origin)
      : stored_(std::move(stored)), origin_(std::move(origin)) {}

  [[nodiscard]] const StoredType& type() const { return stored_.type; }
  [[nodiscard]] const std::string& origin() const { return origin_; }
  [[nodiscard]] const Shape& stored_shape() const { return stored_.shape; }
  /// What inference needs. It refers to this object.
  [[nodiscard]] GivenTensor described_as(std::string name) const;

  /// May load the elements.
  [[nodiscard]] Reading reading_as(DType dtype) const;
  /// The tensor that `spec` describes, whose shape the caller has checked. Adds what it assumed to `notes`,
  /// and lets go of the stored elements. Throws an Error rather than change a value that a kernel could have
  /// seen.
  Tensor take(const Case& c, const TensorSpec& spec, Names& notes);

 private:
  [[nodiscard]] const Tensor& elements() const;
  [[nodiscard]] double value(int64_t scalar) const;
  [[nodiscard]] Packing packing() const;
  [[nodiscard]] bool is_packed(const TensorSpec& spec) const;
  /// The first scalar whose value `dtype` lacks, or -1.
  [[nodiscard]] int64_t first_inexact(DType dtype) const;
  void check_rounding(const Case& c, const TensorSpec& spec) const;
  [[nodiscard]] Tensor from_bits(const Case& c, const TensorSpec& spec) const;
  [[nodiscard]] Tensor from_values(const TensorSpec& spec) const;

  StoredTensor stored_;
  std::string origin_;
  /// In the stored dtype, or in one of the same width that carries its bits.
  mutable std::optional<Tensor> elements_;
  mutable std::map<DType, int64_t> first_inexact_;
};

/// By the op's names.
using SuppliedTensors = std::map<std::string, SuppliedTensor, std::less<>>;

}  // namespace karat
