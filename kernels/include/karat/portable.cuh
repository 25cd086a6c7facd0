// Include this in place of the CUDA headers, and your kernel builds both with nvcc and for the emulator.
// docs/own-kernels.md lists what such a kernel may use.
#pragma once

#include "common/portable.cuh"

#ifdef KARAT_EMULATOR

// Everyday CUDA that the golden kernels do without. Macros, where the C library may declare the same name.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
using std::max;
using std::min;
inline constexpr int warpSize = karat::kernels::kWarpSize;
#define __expf(x) expf(x)
#define __logf(x) logf(x)
#define __fdividef(x, y) __fdiv_rn(x, y)
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

#endif
