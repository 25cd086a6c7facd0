// How dtypes and the values of params cross backend.h.
#pragma once

#include "karat/backend.h"
#include "reference/core/param.h"

namespace karat {

inline DLDataType to_dlpack(DType dtype) {
  const auto code = [&]() -> uint8_t {
    switch (dtype) {
      case DType::bf16:
        return kDLBfloat;
      case DType::e4m3:
        return KARAT_DL_E4M3;
      case DType::e5m2:
        return KARAT_DL_E5M2;
      case DType::e2m1:
        return KARAT_DL_E2M1;
      case DType::e8m0:
        return KARAT_DL_E8M0;
      case DType::u8:
        return kDLUInt;
      default:
        return is_complex(dtype) ? kDLComplex : is_integer(dtype) ? kDLInt : kDLFloat;
    }
  };
  return {.code = code(), .bits = static_cast<uint8_t>(format_of(dtype).bits), .lanes = 1};
}

/// 0 for text.
inline double as_real(const Value& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return static_cast<double>(*integer);
  return std::holds_alternative<double>(value) ? std::get<double>(value) : 0;
}

inline int64_t as_integer(const Value& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return *integer;
  return static_cast<int64_t>(round_to(DType::i64, as_real(value)));
}

}  // namespace karat
