// The text of the wgmma instruction for every shape and dtype. wgmma.cuh is its interface.
#pragma once

#include <cstdint>
#include <type_traits>

#include "karat/tensor_view.h"

namespace karat::kernels::sm90 {

/// Which axis of an operand runs along the 128-byte rows of its tile.
enum class Major : uint8_t { k, mn };

// clang-format off
template <DType kA, DType kB> struct WgmmaTypes;
template <> struct WgmmaTypes<DType::f16, DType::f16> { static constexpr char kText[] = "k16.f32.f16.f16"; };
template <> struct WgmmaTypes<DType::bf16, DType::bf16> { static constexpr char kText[] = "k16.f32.bf16.bf16"; };
template <> struct WgmmaTypes<DType::f32, DType::f32> { static constexpr char kText[] = "k8.f32.tf32.tf32"; };
template <> struct WgmmaTypes<DType::e4m3, DType::e4m3> { static constexpr char kText[] = "k32.f32.e4m3.e4m3"; };
template <> struct WgmmaTypes<DType::e4m3, DType::e5m2> { static constexpr char kText[] = "k32.f32.e4m3.e5m2"; };
template <> struct WgmmaTypes<DType::e5m2, DType::e4m3> { static constexpr char kText[] = "k32.f32.e5m2.e4m3"; };
template <> struct WgmmaTypes<DType::e5m2, DType::e5m2> { static constexpr char kText[] = "k32.f32.e5m2.e5m2"; };

/// The last kFlags of the transpose flags of A and B.
template <int kFlags, Major kA, Major kB> struct WgmmaTransposes {
  static constexpr char kFlagA = kA == Major::mn ? '1' : '0';
  static constexpr char kFlagB = kB == Major::mn ? '1' : '0';
  static constexpr char kText[] = {kFlags > 1 ? ',' : ' ', kFlags > 1 ? kFlagA : ' ',
                                   kFlags > 0 ? ',' : ' ', kFlags > 0 ? kFlagB : ' ', '\0'};
};

// Inline assembly has to name every operand. The accumulators come first, and eight more follow.
#define KARAT_NAMES_4 "%0, %1, %2, %3"
#define KARAT_NAMES_8 KARAT_NAMES_4 ", %4, %5, %6, %7"
#define KARAT_NAMES_12 KARAT_NAMES_8 ", %8, %9, %10, %11"
#define KARAT_NAMES_16 KARAT_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define KARAT_NAMES_24 KARAT_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define KARAT_NAMES_32 KARAT_NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define KARAT_NAMES_40 KARAT_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define KARAT_NAMES_48 KARAT_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define KARAT_NAMES_56 KARAT_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define KARAT_NAMES_64 KARAT_NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define KARAT_NAMES_72 KARAT_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define KARAT_NAMES_80 KARAT_NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define KARAT_NAMES_88 KARAT_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define KARAT_NAMES_96 KARAT_NAMES_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define KARAT_NAMES_104 KARAT_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define KARAT_NAMES_112 KARAT_NAMES_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define KARAT_NAMES_120 KARAT_NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define KARAT_NAMES_128 KARAT_NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define KARAT_FOUR(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define KARAT_SUMS_4 KARAT_FOUR(0)
#define KARAT_SUMS_8 KARAT_SUMS_4, KARAT_FOUR(4)
#define KARAT_SUMS_12 KARAT_SUMS_8, KARAT_FOUR(8)
#define KARAT_SUMS_16 KARAT_SUMS_8, KARAT_FOUR(8), KARAT_FOUR(12)
#define KARAT_SUMS_24 KARAT_SUMS_16, KARAT_FOUR(16), KARAT_FOUR(20)
#define KARAT_SUMS_32 KARAT_SUMS_24, KARAT_FOUR(24), KARAT_FOUR(28)
#define KARAT_SUMS_40 KARAT_SUMS_32, KARAT_FOUR(32), KARAT_FOUR(36)
#define KARAT_SUMS_48 KARAT_SUMS_40, KARAT_FOUR(40), KARAT_FOUR(44)
#define KARAT_SUMS_56 KARAT_SUMS_48, KARAT_FOUR(48), KARAT_FOUR(52)
#define KARAT_SUMS_64 KARAT_SUMS_56, KARAT_FOUR(56), KARAT_FOUR(60)
#define KARAT_SUMS_72 KARAT_SUMS_64, KARAT_FOUR(64), KARAT_FOUR(68)
#define KARAT_SUMS_80 KARAT_SUMS_72, KARAT_FOUR(72), KARAT_FOUR(76)
#define KARAT_SUMS_88 KARAT_SUMS_80, KARAT_FOUR(80), KARAT_FOUR(84)
#define KARAT_SUMS_96 KARAT_SUMS_88, KARAT_FOUR(88), KARAT_FOUR(92)
#define KARAT_SUMS_104 KARAT_SUMS_96, KARAT_FOUR(96), KARAT_FOUR(100)
#define KARAT_SUMS_112 KARAT_SUMS_104, KARAT_FOUR(104), KARAT_FOUR(108)
#define KARAT_SUMS_120 KARAT_SUMS_112, KARAT_FOUR(112), KARAT_FOUR(116)
#define KARAT_SUMS_128 KARAT_SUMS_120, KARAT_FOUR(120), KARAT_FOUR(124)
#define KARAT_WGMMA_TEXT(n, count, types, flags, add, b, a)                                                  \
  "{ .reg .pred add; setp.ne.b32 add, %" #add ", 0;\n"                                                       \
  "wgmma.mma_async.sync.aligned.m64n" #n "%" #types " {" KARAT_NAMES_##count "}, " a ", %" #b ", add, 1, 1 " \
  "%" #flags "; }"
#define KARAT_WGMMA_INPUTS "C"(Types::kText), "C"(Transposes::kText), "r"(accumulate), "l"(b)
#define KARAT_WGMMA(n, count, flags, add, b_name, a0, a1, a2, a3)                                            \
  if constexpr (kCount == (count) && kFromRegisters)                                                         \
    asm volatile(KARAT_WGMMA_TEXT(n, count, count, flags, add, b_name, "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}") \
                 : KARAT_SUMS_##count : KARAT_WGMMA_INPUTS, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));     \
  else if constexpr (kCount == (count))                                                                      \
    asm volatile(KARAT_WGMMA_TEXT(n, count, count, flags, add, b_name, "%" #a0)                              \
                 : KARAT_SUMS_##count : KARAT_WGMMA_INPUTS, "l"(a))
// clang-format on

template <DType kTypeA, DType kTypeB, Major kMajorA, Major kMajorB, int kCount, class A>
__device__ __forceinline__ void issue_wgmma(float (&sums)[kCount], const A& a, uint64_t b, int accumulate) {
  constexpr bool kFromRegisters = std::is_array_v<A>;
  constexpr bool kCanTranspose = size_of(kTypeA) == 2;
  static_assert(kCanTranspose || (kMajorA == Major::k && kMajorB == Major::k));
  static_assert(kCount == 4 || kCount == 12 || (kCount % 8 == 0 && kCount <= 128));
  using Types = WgmmaTypes<kTypeA, kTypeB>;
  using Transposes = WgmmaTransposes<kCanTranspose ? 2 - kFromRegisters : 0, kMajorA, kMajorB>;
  KARAT_WGMMA(8, 4, 5, 6, 7, 8, 9, 10, 11);
  KARAT_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15);
  KARAT_WGMMA(24, 12, 13, 14, 15, 16, 17, 18, 19);
  KARAT_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23);
  KARAT_WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31);
  KARAT_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39);
  KARAT_WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47);
  KARAT_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55);
  KARAT_WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63);
  KARAT_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71);
  KARAT_WGMMA(144, 72, 73, 74, 75, 76, 77, 78, 79);
  KARAT_WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87);
  KARAT_WGMMA(176, 88, 89, 90, 91, 92, 93, 94, 95);
  KARAT_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103);
  KARAT_WGMMA(208, 104, 105, 106, 107, 108, 109, 110, 111);
  KARAT_WGMMA(224, 112, 113, 114, 115, 116, 117, 118, 119);
  KARAT_WGMMA(240, 120, 121, 122, 123, 124, 125, 126, 127);
  KARAT_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135);
}

}  // namespace karat::kernels::sm90
