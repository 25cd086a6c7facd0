// The three tensors of a block-scaled matrix: its floats, its narrow codes and its scales.
//
// FloatMatrix and CodeMatrix have the same members, so that one kernel can convert in either direction.
#pragma once

#include "block/swizzle.cuh"
#include "common/byte_run.cuh"
#include "common/convert.cuh"
#include "common/strips.cuh"
#include "karat/block_scale.h"

namespace karat::kernels {

__device__ __forceinline__ Floats repeated(float value) {
  Floats values;
#pragma unroll
  for (float& each : values.values) each = value;
  return values;
}

__device__ __forceinline__ Floats product(Floats values, const Floats& factors) {
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) values[i] = __fmul_rn(values[i], factors[i]);
  return values;
}

/// x / y, correctly rounded, from 1 / y; for a remainder and a quotient in the normal range.
__device__ __forceinline__ float quotient(float x, float y, float inverse) {
  const float first = __fmul_rn(x, inverse);
  return fmaf(fmaf(-y, first, x), inverse, first);
}

/// The same for a y up to 2^126, with any remainder. These are the steps of div.rn without its branch and its
/// call, and equal divisors share those up to the inverse.
__device__ __forceinline__ float quotient(float x, float y) {
  const float lift = y < 0x1p-64F ? 0x1p64F : 1;  // keeps the remainder from underflowing
  const float divisor = __fmul_rn(y, lift);
  const float guess = reciprocal_flushing(divisor);
  return quotient(__fmul_rn(x, lift), divisor, fmaf(fmaf(-divisor, guess, 1), guess, guess));
}

__device__ __forceinline__ Floats quotient(Floats values, const Floats& divisors) {
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) values[i] = quotient(values[i], divisors[i]);
  return values;
}

/// Loads the pack at `col` of kCount rows that are `row_step` apart; what lies outside reads as zero. If the
/// rows are contiguous, all the loads are in flight together, aligned or not.
template <int kBytes, int kCount>
__device__ __forceinline__ void load_strip(Pack<kBytes> (&packs)[kCount], const Matrix& matrix, int64_t row,
                                           int64_t row_step, int64_t col) {
  using Element =
      std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;
  constexpr int kPerWord = 4 / kBytes;
  const char* first = matrix.data + row * matrix.row_bytes + col * kBytes;
  const int64_t pitch = row_step * matrix.row_bytes;
  const bool is_inside = matrix.step == 1 && col >= 0 && col + kPackSize <= matrix.cols &&
                         row + (kCount - 1) * row_step < matrix.rows;
  if (is_inside && (reinterpret_cast<uintptr_t>(first) | pitch) % kPackAlignment<kBytes> == 0) {
#pragma unroll
    for (int u = 0; u < kCount; ++u) packs[u] = *reinterpret_cast<const Pack<kBytes>*>(first + u * pitch);
  } else if (is_inside && kBytes < 4 && col >= kPerWord && col + kPackSize + kPerWord <= matrix.cols) {
    // The aligned words that cover such a pack lie within its row.
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
      const auto skew = static_cast<unsigned>(reinterpret_cast<uintptr_t>(first + u * pitch) % 4);
      const auto* words = reinterpret_cast<const uint32_t*>(first + u * pitch - skew);
#pragma unroll
      for (int w = 0; w < 2 * kBytes; ++w)
        packs[u].words[w] = __funnelshift_r(words[w], words[w + 1], 8 * skew);
    }
  } else if (matrix.step == 1) {
    const unsigned columns = bits_within(col, 0, matrix.cols);
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
      const auto* elements = reinterpret_cast<const Element*>(first + u * pitch);
      const unsigned inside = row + u * row_step < matrix.rows ? columns : 0;
      packs[u] = {};
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        const uint32_t element = (inside >> i & 1) != 0 ? elements[i] : 0;
        packs[u].words[i / kPerWord] |= element << i % kPerWord * kBytes * 8;
      }
    }
  } else {
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
      const int64_t at = row + u * row_step;
      packs[u] = at < matrix.rows ? load_pack<kBytes>(matrix.row(at), col) : Pack<kBytes>{};
    }
  }
}

template <int kBytes>
struct FloatMatrix {
  using Loaded = Pack<kBytes>;

  Matrix matrix;

  template <int kCount>
  __device__ __forceinline__ void load(Loaded (&packs)[kCount], Strip strip) const {
    load_strip(packs, matrix, strip.row, blockDim.y, strip.col);
  }
  [[nodiscard]] __device__ __forceinline__ Floats decode(const Loaded& pack) const {
    return widen(pack, matrix.dtype);
  }

  /// Where the packs that store() takes start.
  [[nodiscard]] __device__ int first_col(int64_t row) const {
    return first_pack_start<kBytes>(matrix.row(row));
  }
  __device__ __forceinline__ void store(int64_t row, int64_t col, const Floats& values,
                                        const Floats& factors) const {
    store_pack(matrix.row(row), col, narrow<kBytes>(product(values, factors), matrix.dtype));
  }
};

/// Eight e2m1 codes, the first in the lowest bits.
struct Fp4Pack {
  uint32_t words[1];
};

/// Ties go to the even code, and overflow saturates.
__device__ __forceinline__ uint32_t narrow_to_e2m1(const Floats& values) {
  // The code rises by 4 up to a magnitude of 2, by 2 more up to 4, and by 1 up to 6. Only one of these terms
  // is no whole number, and next to 2^23 it is rounded to one, which lands in the low bits.
  uint32_t magnitudes = 0, signs = 0;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    const auto part = [size = fabsf(values[i])](float start) {
      return __saturatef(fmaf(size, 0.5F, -start / 2));
    };
    const float code = fmaf(part(2), 2, fmaf(part(0), 4, 0x1p23F)) + part(4);
    magnitudes = __funnelshift_r(magnitudes, __float_as_uint(code), 4);
    signs = __funnelshift_l(__float_as_uint(values[kPackSize - 1 - i]), signs, 4);
  }
  return magnitudes | (signs & 0x88888888);
}

/// Ties go to even. The values have to lie in the range of i8.
__device__ __forceinline__ Pack<1> narrow_to_i8(const Floats& values) {
  Pack<1> codes = {};
#pragma unroll
  for (int i = 0; i < kPackSize; ++i)
    codes.words[i / 4] = __funnelshift_r(codes.words[i / 4], __float_as_uint(values[i] + 0x1.8p23F), 8);
  return codes;
}

/// Each code, plus 128, becomes the low byte of 2^23. That is twice as fast as the conversion instruction.
__device__ __forceinline__ Floats widen_i8(const Pack<1>& codes) {
  Floats values;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    const uint32_t bits = __byte_perm(codes.words[i / 4] ^ 0x80808080, 0x4B000000, 0x7650 + i % 4);
    values[i] = __uint_as_float(bits) - (0x1p23F + 128);
  }
  return values;
}

/// Looks up the magnitudes' e4m3 codes, four at a time.
__device__ __forceinline__ Floats widen_e2m1(uint32_t codes) {
  Pack<1> e4m3;
#pragma unroll
  for (int w = 0; w < 2; ++w) {
    const uint32_t signs = __byte_perm(codes << 4, codes, w == 0 ? 0x5140 : 0x7362) & 0x80808080;
    e4m3.words[w] = __byte_perm(0x3C383000, 0x4C484440, (codes & 0x77777777) >> 16 * w) | signs;
  }
  return widen_as<DType::e4m3>(e4m3);
}

/// Stores eight bytes at any address, in at most four aligned pieces.
__device__ KARAT_NOINLINE inline void store_in_pieces(char* target, uint64_t bytes) {
  const char* end = target + sizeof bytes;
  const auto put = [&](auto piece) {
    *reinterpret_cast<decltype(piece)*>(target) = static_cast<decltype(piece)>(bytes);
    target += sizeof piece;
    bytes >>= 8 * sizeof piece;
  };
  if ((reinterpret_cast<uintptr_t>(target) & 1) != 0) put(uint8_t{});
  if ((reinterpret_cast<uintptr_t>(target) & 2) != 0) put(uint16_t{});
  put(uint32_t{});
  const auto left = static_cast<int>(end - target);
  if ((left & 4) != 0) put(uint32_t{});
  if ((left & 2) != 0) put(uint16_t{});
  if ((left & 1) != 0) put(uint8_t{});
}

/// FP8, e2m1 or i8 codes.
class CodeMatrix {
 public:
  using Loaded = Pack<1>;

  explicit CodeMatrix(const TensorView& view, Tie tie = Tie::even) : bytes_(Matrix::of(view)), tie_(tie) {
    half_smallest_ = view.dtype == DType::i8 ? 0.5F : view.dtype == DType::e4m3 ? 0x1p-10F : 0x1p-17F;
    if (view.dtype != DType::e2m1) return;
    half_smallest_ = 0.25F;
    bytes_.row_bytes /= 2;
    bytes_.cols = ceil_div(bytes_.cols, 2);
  }

  template <int kCount>
  __device__ __forceinline__ void load(Loaded (&packs)[kCount], Strip strip) const {
    if (!is_fp4()) return load_strip(packs, bytes_, strip.row, blockDim.y, strip.col);
    const char* first = bytes_.data + strip.row * bytes_.row_bytes + (strip.col >> 1);
    const int64_t pitch = blockDim.y * bytes_.row_bytes;
    if (strip.col >= 0 && strip.col % 2 == 0 && strip.col + kPackSize <= 2 * bytes_.cols &&
        strip.row_at(kCount - 1) < bytes_.rows && (reinterpret_cast<uintptr_t>(first) | pitch) % 4 == 0) {
#pragma unroll
      for (int u = 0; u < kCount; ++u) packs[u] = {*reinterpret_cast<const uint32_t*>(first + u * pitch), 0};
      return;
    }
    load_strip(packs, bytes_, strip.row, blockDim.y, strip.col >> 1);
    if (strip.col % 2 == 0) return;
#pragma unroll
    for (Loaded& pack : packs) pack.words[0] = pack.words[0] >> 4 | pack.words[1] << 28;
  }
  [[nodiscard]] __device__ __forceinline__ Floats decode(const Loaded& pack) const {
    return is_fp4() ? widen_e2m1(pack.words[0]) : is_i8() ? widen_i8(pack) : widen(pack, bytes_.dtype);
  }

  [[nodiscard]] __device__ static int first_col(int64_t /*row*/) { return 0; }
  /// Values beyond the row have to be +0, as one may share a byte with the last code.
  [[nodiscard]] __device__ __forceinline__ Pack<1> encode(const Floats& values, const Floats& factors) const {
    Floats scaled[1] = {values};
    Pack<1> encoded[1];
    encode(scaled, [&](int /*k*/) { return factors; }, encoded);
    return encoded[0];
  }

  /// For packs that share their factors. The usual format has a branch of its own, which keeps its code
  /// together.
  template <int kCount, class ValuesOf>
  __device__ __forceinline__ void encode_each(const ValuesOf& values_of, const Floats& factors,
                                              Pack<1> (&codes)[kCount]) const {
    if (bytes_.dtype == DType::e4m3 && tie_ == Tie::even) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) codes[k] = narrow<1>(product(values_of(k), factors), DType::e4m3);
    } else {
#pragma unroll
      for (int k = 0; k < kCount; ++k) codes[k] = encode(values_of(k), factors);
    }
  }

  __device__ __forceinline__ void store(int64_t row, int64_t col, const Floats& values,
                                        const Floats& factors) const {
    store(row, col, encode(values, factors));
  }
  __device__ __forceinline__ void store(int64_t row, int64_t col, const Pack<1> codes) const {
    const Line line = bytes_.row(row);
    if (is_fp4()) return store_fp4(line, col / 2, codes.words[0]);
    char* target = line.start + col;
    if (line.step != 1 || col + kPackSize > line.length) {
      if (col < line.length)
        store_elements(line.start + col * line.step, line.step, bits_within(col, 0, line.length), codes);
    } else if (reinterpret_cast<uintptr_t>(target) % sizeof codes == 0) {
      *reinterpret_cast<Pack<1>*>(target) = codes;
    } else {
      store_in_pieces(target, codes.words[0] | uint64_t{codes.words[1]} << 32);
    }
  }

  /// Puts the codes in a line of shared memory.
  __device__ __forceinline__ void stage(char* line, unsigned col, const Pack<1>& codes) const {
    if (is_fp4()) *reinterpret_cast<uint32_t*>(line + col / 2) = codes.words[0];
    if (!is_fp4()) *reinterpret_cast<Pack<1>*>(line + col) = codes;
  }

  /// Up to `length` elements of a contiguous row.
  [[nodiscard]] __device__ ByteRun run(int64_t row, int64_t col, int length, RunLanes lanes) const {
    const int shift = is_fp4() ? 1 : 0;
    return {bytes_.row(row).start + (col >> shift),
            static_cast<int>(std::min<int64_t>(length >> shift, bytes_.cols - (col >> shift))), lanes};
  }
  [[nodiscard]] __device__ int64_t row_bytes() const { return bytes_.row_bytes; }

  /// For a thread's HeldPacks, with one factor for each.
  template <class Packs, int kCount>
  __device__ __forceinline__ void store(const Packs& packs, Floats (&values)[kCount],
                                        const float (&factors)[kCount]) const {
    Pack<1> codes[kCount];
    encode(values, [&](int k) { return repeated(factors[k]); }, codes);
    if (is_fp4()) return packs.store(bytes_, [&](int k) { return Fp4Pack{codes[k].words[0]}; });
    packs.store(bytes_, [&](int k) { return codes[k]; });
  }

  /// The values of a thread's HeldPacks.
  template <class Packs, int kCount>
  __device__ __forceinline__ void read(const Packs& packs, Floats (&values)[kCount]) const {
    const auto set_values = [&](const auto& values_of) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) values[k] = values_of(k);
    };
    if (is_fp4()) {
      Fp4Pack codes[kCount];
      packs.load(bytes_, codes);
      return set_values([&](int k) { return widen_e2m1(codes[k].words[0]); });
    }
    Pack<1> codes[kCount];
    packs.load(bytes_, codes);
    if (is_i8()) return set_values([&](int k) { return widen_i8(codes[k]); });
    if (bytes_.dtype == DType::e4m3) return set_values([&](int k) { return widen(codes[k], DType::e4m3); });
    set_values([&](int k) { return widen(codes[k], DType::e5m2); });
  }

 private:
  /// i8 divides by the factors, and the others multiply. Each choice is made once for all the packs.
  template <int kCount, class FactorsOf>
  __device__ __forceinline__ void encode(Floats (&values)[kCount], const FactorsOf& factors_of,
                                         Pack<1> (&codes)[kCount]) const {
    const auto for_each_pack = [](const auto& body) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) body(k);
    };
    if (is_i8()) {
      for_each_pack([&](int k) { values[k] = quotient(values[k], factors_of(k)); });
    } else {
      for_each_pack([&](int k) { values[k] = product(values[k], factors_of(k)); });
    }
    if (tie_ == Tie::zero) for_each_pack([&](int k) { step_toward_zero(values[k]); });
    if (tie_ != Tie::even) for_each_pack([&](int k) { make_odd(values[k]); });
    if (bytes_.dtype == DType::e4m3)
      return for_each_pack([&](int k) { codes[k] = narrow<1>(values[k], DType::e4m3); });
    if (is_fp4()) return for_each_pack([&](int k) { codes[k] = {narrow_to_e2m1(values[k]), 0}; });
    if (is_i8()) return for_each_pack([&](int k) { codes[k] = narrow_to_i8(values[k]); });
    for_each_pack([&](int k) { codes[k] = narrow<1>(values[k], DType::e5m2); });
  }

  [[nodiscard]] __device__ bool is_fp4() const { return bytes_.dtype == DType::e2m1; }
  [[nodiscard]] __device__ bool is_i8() const { return bytes_.dtype == DType::i8; }

  /// A tie has an even f32 code. Making every code odd breaks the ties away from zero, or after a step toward
  /// zero toward it, and makes no new ones.
  __device__ __forceinline__ static void make_odd(Floats& values) {
#pragma unroll
    for (float& value : values.values) value = __uint_as_float(__float_as_uint(value) | 1);
  }
  __device__ __forceinline__ void step_toward_zero(Floats& values) const {
#pragma unroll
    for (float& value : values.values)
      value = fabsf(value) <= half_smallest_ ? 0 : __uint_as_float(__float_as_uint(value) - 1);
  }

  __device__ __forceinline__ static void store_fp4(const Line& line, int64_t byte, uint32_t codes) {
    char* target = line.start + byte;
    if (byte + 4 <= line.length && reinterpret_cast<uintptr_t>(target) % 4 == 0) {
      *reinterpret_cast<uint32_t*>(target) = codes;
    } else if (byte < line.length) {
      store_elements(target, 1, bits_within(byte, 0, line.length) & 0xF, Pack<1>{codes, 0});
    }
  }

  Matrix bytes_;
  Tie tie_;
  float half_smallest_;
};

/// 2^(code - 127) for an e8m0 code below 255. Code 0 is an f32 subnormal.
__device__ inline float e8m0_value(uint32_t code) {
  return code == 0 ? 0x1p-127F : __uint_as_float(code << 23);
}

__device__ inline uint8_t e4m3_code(float value) {
  return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
}
__device__ inline float e4m3_value(uint8_t code) {
  return __half2float(__half(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3)));
}

/// f32, f16, e8m0 or e4m3 scales.
class ScaleMatrix {
 public:
  explicit ScaleMatrix(const TensorView& view, bool swizzled = false)
      : data_(static_cast<char*>(view.data)),
        bytes_(size_of(view.dtype)),
        row_bytes_((swizzled ? view.shape[1] : view.strides[0]) * bytes_),
        col_bytes_((swizzled ? 1 : view.strides[1]) * bytes_),
        tile_gap_(swizzled ? (kSwizzledRows - 1) * kSwizzledCols * bytes_ : 0),
        dtype_(view.dtype) {}

  /// With unsigned 32-bit indices, these two take half the instructions.
  template <class Index>
  [[nodiscard]] __device__ __forceinline__ char* row_start(Index row) const {
    if (tile_gap_ == 0) return data_ + row * row_bytes_;
    const auto in_tile = static_cast<unsigned>(row) % kSwizzledRows;
    return data_ + (row - in_tile) * row_bytes_ +
           static_cast<unsigned>(swizzled_offset(in_tile, 0, 0)) * bytes_;
  }
  template <class Index>
  [[nodiscard]] __device__ __forceinline__ int64_t col_offset(Index col) const {
    return col * col_bytes_ + static_cast<int64_t>(static_cast<uint64_t>(col) / kSwizzledCols * tile_gap_);
  }

  [[nodiscard]] __device__ uint32_t load(int64_t row, int64_t col) const {
    const char* place = at(row, col);
    if (bytes_ == 4) return *reinterpret_cast<const uint32_t*>(place);
    return bytes_ == 1 ? *reinterpret_cast<const uint8_t*>(place) : *reinterpret_cast<const uint16_t*>(place);
  }
  [[nodiscard]] __device__ float decode(uint32_t code) const {
    if (dtype_ == DType::f32) return __uint_as_float(code);
    if (dtype_ == DType::e8m0) return code == 0xFF ? NAN : e8m0_value(code);
    return dtype_ == DType::e4m3 ? e4m3_value(code) : widen_f16_pair(code).x;
  }

  /// Of a thread's HeldPacks, in blocks whose sides are powers of two. Each choice is made once for all.
  template <class Packs, int kCount>
  __device__ __forceinline__ void load(const Packs& packs, int log2_block_m, int log2_block_n,
                                       uint32_t (&codes)[kCount]) const {
    const char* row = row_start(packs.row() >> log2_block_m);
    const char* places[kCount];
#pragma unroll
    for (int k = 0; k < kCount; ++k) places[k] = row + col_offset(packs.col(k) >> log2_block_n);
    const auto load_as = [&](auto code) {
#pragma unroll
      for (int k = 0; k < kCount; ++k)
        codes[k] = packs.inside(k) != 0 ? *reinterpret_cast<const decltype(code)*>(places[k]) : 0;
    };
    if (bytes_ == 4) return load_as(uint32_t{});
    bytes_ == 1 ? load_as(uint8_t{}) : load_as(uint16_t{});
  }

  __device__ void store(int64_t row, int64_t col, float scale) const { store(at(row, col), scale); }
  __device__ void store(char* place, float scale) const {
    if (bytes_ > 1) return store_float(place, 0, bytes_ == 4 ? DType::f32 : DType::f16, scale);
    *reinterpret_cast<uint8_t*>(place) =
        dtype_ == DType::e8m0 ? __float_as_uint(scale) >> 23 : e4m3_code(scale);
  }

 private:
  [[nodiscard]] __device__ char* at(int64_t row, int64_t col) const {
    return tile_gap_ == 0 ? data_ + row * row_bytes_ + col * col_bytes_ : row_start(row) + col_offset(col);
  }

  char* data_;
  unsigned bytes_;
  int64_t row_bytes_, col_bytes_;
  unsigned tile_gap_;  ///< the bytes from a row's end in one swizzled tile to its start in the next; else 0
  DType dtype_;
};

}  // namespace karat::kernels
