// The CUDA built-ins that a portable kernel may use, for a plain C++ compiler.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "emulator/emulator.h"

// cuda_runtime.h turns __shared__ into nothing, which would silently make a local variable. Use
// shared_memory().
#undef __shared__
#undef __grid_constant__
#undef __launch_bounds__
#define __grid_constant__
#define __launch_bounds__(...)

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA chose these names

inline void __syncthreads(int line = __builtin_LINE()) { karat::emulator::sync_block(line); }
inline int __syncthreads_or(int predicate, int line = __builtin_LINE()) {
  static thread_local bool any;
  __syncthreads(line);  // the last call's result has been read
  any = false;
  __syncthreads(line);
  any = any || predicate != 0;
  __syncthreads(line);
  return any ? 1 : 0;
}
inline void __syncwarp(unsigned mask = 0xFFFFFFFF) { karat::emulator::exchange(mask, 0); }
inline void __threadfence() {}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  const unsigned lane = karat::emulator::lane() / width * width + static_cast<unsigned>(source) % width;
  std::memcpy(&value, karat::emulator::exchange(mask, bits) + lane, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, static_cast<int>(karat::emulator::lane()) ^ distance);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance) {
  const unsigned lane = karat::emulator::lane();
  return __shfl_sync(mask, value, static_cast<int>(lane + distance < 32 ? lane + distance : lane));
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  const unsigned lane = karat::emulator::lane();
  return __shfl_sync(mask, value, static_cast<int>(lane >= distance ? lane - distance : lane));
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  const uint64_t* votes = karat::emulator::exchange(mask, predicate != 0 ? 1 : 0);
  unsigned ballot = 0;
  for (unsigned lane = 0; lane < 32; ++lane) ballot |= votes[lane] == 1 ? 1U << lane : 0;
  return ballot;
}

inline unsigned __reduce_max_sync(unsigned mask, unsigned value) {
  const uint64_t* values = karat::emulator::exchange(mask, value);
  for (unsigned lane = 0; lane < 32; ++lane) {
    if ((mask >> lane & 1) != 0) value = std::max(value, static_cast<unsigned>(values[lane]));
  }
  return value;
}

inline unsigned __reduce_add_sync(unsigned mask, unsigned value) {
  const uint64_t* values = karat::emulator::exchange(mask, value);
  unsigned sum = 0;
  for (unsigned lane = 0; lane < 32; ++lane)
    sum += (mask >> lane & 1) != 0 ? static_cast<unsigned>(values[lane]) : 0;
  return sum;
}

// Only one thread runs at a time, so atomics are plain updates.
template <class T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}
template <class T>
T atomicMax(T* address, T value) {
  return std::exchange(*address, std::max(*address, value));
}
template <class T>
T atomicMin(T* address, T value) {
  return std::exchange(*address, std::min(*address, value));
}

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline uint32_t __funnelshift_l(uint32_t low, uint32_t high, uint32_t shift) {
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) << shift % 32 >> 32);
}
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> shift % 32);
}
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= static_cast<uint32_t>((uint64_t{high} << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 0xFF)
              << 8 * i;
  return result;
}
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline long long __double_as_longlong(double value) { return std::bit_cast<long long>(value); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __saturatef(float x) { return x > 0 ? std::min(x, 1.0F) : 0; }
inline float __fdiv_rn(float a, float b) { return a / b; }

// Only recent C libraries have these.
inline float gpu_rsqrtf(float x) { return 1 / std::sqrt(x); }
#define rsqrtf gpu_rsqrtf
inline float gpu_sinpif(float x) { return static_cast<float>(std::sin(std::remainder(double{x}, 2) * M_PI)); }
#define sinpif gpu_sinpif

inline uint32_t __vmaxu2(uint32_t a, uint32_t b) {
  return std::max(a & 0xFFFF, b & 0xFFFF) | std::max(a & 0xFFFF0000, b & 0xFFFF0000);
}

// A GPU ignores a signalling NaN in a maximum or minimum, where the C library returns it.
inline float gpu_fmaxf(float a, float b) { return a > b || std::isnan(b) ? a : b; }
inline float gpu_fminf(float a, float b) { return a < b || std::isnan(b) ? a : b; }
#define fmaxf gpu_fmaxf
#define fminf gpu_fminf

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
