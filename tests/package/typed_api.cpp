// The typed kernel API in a program that links nothing else of karat. The kernel runs only where there is a
// GPU.
#include <cuda_runtime_api.h>
#include <karat/kernels.h>

#include <algorithm>
#include <cstdio>
#include <numeric>

using namespace karat::kernels;

namespace {

constexpr int kLength = 1000;

AddArgs doubling(void* values, int64_t output_length) {
  const TensorView x = TensorView::dense(values, DType::f32, {kLength});
  return {.a = x, .b = x, .y = TensorView::dense(values, DType::f32, {output_length})};
}

bool refuses_a_short_output() {
  try {
    std::array<float, kLength> values{};
    run(doubling(values.data(), kLength - 1));
    return false;
  } catch (const Error& error) {
    std::puts(error.what());
    return std::string_view(error.what()).starts_with("add: ");
  }
}

bool adds() {
  void* memory = nullptr;
  if (cudaMallocManaged(&memory, kLength * sizeof(float)) != cudaSuccess) return false;
  auto* values = static_cast<float*>(memory);
  std::iota(values, values + kLength, 0.0F);
  run(doubling(values, kLength));
  if (cudaDeviceSynchronize() != cudaSuccess) return false;
  return std::all_of(values, values + kLength,
                     [&](const float& each) { return each == 2 * (&each - values); });
}

}  // namespace

int main() {
  int gpus = 0;
  const bool has_gpu = cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0;
  if (!has_gpu) std::puts("no GPU: only the argument checks run");
  return refuses_a_short_output() && (!has_gpu || adds()) ? 0 : 1;
}
