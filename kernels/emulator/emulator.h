// Runs a CUDA kernel's own source on the CPU: one block at a time, one fiber per thread.
//
// Shared memory starts poisoned and ends at an unmapped page, the order of threads follows the stream's seed,
// and a barrier that only some threads reach is an error.
#pragma once

#include <vector_types.h>

#include <cstdint>
#include <functional>

// The built-in variables, set for whichever thread is running.
// NOLINTBEGIN(readability-identifier-naming)
extern uint3 threadIdx;
extern uint3 blockIdx;
extern dim3 blockDim;
extern dim3 gridDim;
// NOLINTEND(readability-identifier-naming)

namespace karat::emulator {

/// `stream` is a karat_emulated_stream or null. Throws kernels::Error for a launch that a GPU would refuse,
/// and for threads that wait for each other in vain.
void run_grid(dim3 blocks, dim3 threads, size_t shared_bytes, void* stream,
              const std::function<void()>& kernel);

void* shared_memory();

/// Waits for every thread of the block, which all have to come from the same source line.
void sync_block(int line);

unsigned lane();
/// Gives `value` to the lanes in `mask` and waits for them. Returns all 32 lanes' values.
const uint64_t* exchange(unsigned mask, uint64_t value);

}  // namespace karat::emulator
