// filter_probs and sample. Each filter is a lowest key, so the blocks of a row find the highest of the three
// and never sort. All tokens that tie with the last one stay. Masses are 64-bit fixed-point numbers.
#pragma once

#include <numbers>

#include "karat/select.h"
#include "select/radix.cuh"

namespace karat::kernels {

struct Sampling {
  Strided<2> x, out;
  Strided<1> top_k, temperature, top_p, min_p, ids;
  int64_t rows;
  bool has_logits, is_joint;
  float unit_mass;  ///< of a probability of 1, or of the largest logit
  uint64_t seed = 0, offset = 0;

  explicit Sampling(const Distributions& input)
      : x(input.rows()),
        top_k(input.top_k),
        temperature(input.temperature),
        top_p(input.top_p),
        min_p(input.min_p),
        rows(input.rows().shape[0]),
        has_logits(input.logits.present()),
        is_joint(input.is_joint),
        unit_mass(0x1p62F /
                  static_cast<float>(has_logits ? std::bit_ceil(static_cast<uint64_t>(x.length)) : 1)) {}
  explicit Sampling(const FilterProbsArgs& args) : Sampling(args.input) { out = args.out; }
  explicit Sampling(const SampleArgs& args) : Sampling(args.input) {
    ids = args.ids;
    seed = args.seed;
    offset = args.offset;
  }
};

/// The tokens of a row that have passed the filters so far.
template <class Blocks>
struct Survivors {
  SharedRow<Blocks> row;
  bool has_logits;
  float unit_mass, max = 0, log2_scale = 1;
  uint32_t lowest_key = 0;
  float least_weight = 0;

  [[nodiscard]] __device__ float weight(float x) const {
    return has_logits ? exp2f((x - max) * log2_scale) : x;
  }
  [[nodiscard]] __device__ bool keeps(float x) const {
    return row.key_of(x) >= lowest_key && weight(x) >= least_weight;
  }
  [[nodiscard]] __device__ uint64_t mass(float x) const {
    return keeps(x) ? static_cast<uint64_t>(fminf(weight(x), 1) * unit_mass) : 0;
  }
};

struct Mass {
  uint64_t own;  ///< of this thread's tokens
  Prefix prefix;
};

template <class Blocks>
__device__ KARAT_NOINLINE Mass mass_of(Survivors<Blocks> kept, SelectionMemory& shared) {
  uint64_t own = 0;
  kept.row.for_each([&](float x, int64_t) { own += kept.mass(x); });
  Prefix prefix = block_scan(own, shared.scan);
  if constexpr (Blocks::kAreSeveral) {
    const uint64_t of_block = exchange<Blocks>(prefix.total, shared);
    prefix = {prefix.before + warp_reduce(threadIdx.x % kWarpSize < Blocks::rank() ? of_block : 0, Sum{}),
              warp_reduce(of_block, Sum{})};
  }
  return {own, prefix};
}

template <class Blocks>
__device__ Survivors<Blocks> filter(const Sampling& p, int64_t r, SelectionMemory& shared) {
  const auto of_row = [&](const Strided<1>& values, float absent) {
    return values.data != nullptr ? values.at<float>(r) : absent;
  };
  Survivors<Blocks> kept = {
      .row = {p.x.line(r), p.x.dtype}, .has_logits = p.has_logits, .unit_mass = p.unit_mass};
  const float top_p = of_row(p.top_p, 1), min_p = of_row(p.min_p, 0);
  if (p.has_logits || min_p > 0) {
    float max = -INFINITY;
    kept.row.for_each([&](float x, int64_t) { max = fmaxf(max, x); });
    kept.max = team_reduce(max, Max{}, -INFINITY, reinterpret_cast<float*>(shared.scan));
    if constexpr (Blocks::kAreSeveral) {
      const auto key = static_cast<uint32_t>(exchange<Blocks>(ordered_key(kept.max), shared));
      kept.max = value_of_key(__reduce_max_sync(kWholeWarp, key));
    }
    kept.log2_scale = std::numbers::log2e_v<float> / of_row(p.temperature, 1);
  }
  const int k = p.top_k.data != nullptr ? p.top_k.at<int>(r) : 0;
  const uint32_t kth_key = k > 0 && k < p.x.length ? find_kth_largest(kept.row, k, shared).key : 0;
  if (!p.is_joint) kept.lowest_key = kth_key;
  if (const uint64_t whole = top_p < 1 ? mass_of(kept, shared).prefix.total : 0; whole > 0) {
    const auto target = static_cast<uint64_t>(ceil(static_cast<double>(whole) * top_p));
    kept.lowest_key =
        find_threshold(
            kept.row, std::clamp<uint64_t>(target, 1, whole), [&](float x) { return kept.mass(x); }, shared)
            .key;
  }
  kept.lowest_key = std::max(kept.lowest_key, kth_key);
  kept.least_weight = min_p * kept.weight(kept.max);
  return kept;
}

/// SplitMix64's finaliser.
__device__ inline uint64_t mix(uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

/// The threads' tokens lie end to end, and the thread on whose stretch a random point falls finds its token.
/// A row without mass, which has a NaN or no finite logit, gives token 0.
template <class Blocks>
__device__ void draw(const Sampling& p, int64_t r, const Survivors<Blocks>& kept, SelectionMemory& shared) {
  const auto [own, prefix] = mass_of(kept, shared);
  if (prefix.total == 0 && threadIdx.x + Blocks::rank() == 0) p.ids.at<int>(r) = 0;
  const double uniform = static_cast<double>(mix(mix(mix(p.seed) ^ p.offset) ^ r) >> 11) * 0x1p-53;
  const uint64_t point =
      std::min(static_cast<uint64_t>(uniform * static_cast<double>(prefix.total)), prefix.total - 1);
  uint64_t before = prefix.before;
  if (point < before || point - before >= own) return;
  kept.row.for_each([&](float x, int64_t token) {
    const uint64_t after = before + kept.mass(x);
    if (point >= before && point < after) p.ids.at<int>(r) = static_cast<int>(token);
    before = after;
  });
}

template <class Blocks>
__device__ void write_filtered(const Sampling& p, int64_t r, const Survivors<Blocks>& kept,
                               SelectionMemory& shared) {
  const float factor =
      p.has_logits ? 1 : p.unit_mass / static_cast<float>(mass_of(kept, shared).prefix.total);
  const SharedRow<Blocks>& row = kept.row;
  for (int64_t col = row.first(); col < row.line.length; col += row.pitch()) {
    Floats values = load_floats(row.line, col, row.dtype);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i)
      values[i] = kept.keeps(values[i]) ? values[i] * factor : p.has_logits ? -INFINITY : 0;
    row.dtype == DType::f32 ? store_pack(p.out.line(r), col, narrow<4>(values, row.dtype))
                            : store_pack(p.out.line(r), col, narrow<2>(values, row.dtype));
  }
}

/// One block has a row by its x, and several have it by their y.
template <class Blocks>
__global__ void __launch_bounds__(Blocks::kMostThreads, 1)
    sampling_kernel(const __grid_constant__ Sampling p) {
  SelectionMemory& shared = *shared_memory<SelectionMemory>();
  const unsigned teams = Blocks::kAreSeveral ? gridDim.y : gridDim.x;
  for (int64_t r = Blocks::kAreSeveral ? blockIdx.y : blockIdx.x; r < p.rows; r += teams) {
    const Survivors<Blocks> kept = filter<Blocks>(p, r, shared);
    p.ids.data != nullptr ? draw(p, r, kept, shared) : write_filtered(p, r, kept, shared);
  }
}

const char* cluster_declines(const Sampling& p);
void run_cluster(const Sampling& p, const Launch& launch);

}  // namespace karat::kernels
