// Softmax forward. A team of threads shares each line; both kernels take any axis, strides and mask.
//
//   row     holds the line in shared memory, so it reads memory once: maximum, then sum, then write.
//   online  streams a line of any length twice: a running (maximum, sum) pair, then the write.
#include "common/convert.cuh"
#include "common/held_line.cuh"
#include "softmax/lines.cuh"

namespace karat::kernels {
namespace {

constexpr float kLog2e = 1.4426950408889634F;
constexpr float kMaskFill = -10000;

struct Problem {
  LineLayout layout;
  LineTensor x, y, mask;
  DType dtype;
  float scale;
  bool fills_hidden;
  float empty_value;
  int64_t packs;  ///< per line
};

/// One team's line. A team without a line gets an empty one and still takes part in the reductions.
template <int kBytes>
class SoftmaxLine {
 public:
  __device__ SoftmaxLine(const Problem& problem, int64_t line) : problem_(problem) {
    const bool exists = line < problem.layout.count();
    const int64_t length = exists ? problem.layout.length() : 0;
    const LinePosition at = problem.layout.position(exists ? line : 0);
    x_ = problem.x.line(at, length);
    y_ = problem.y.line(at, length);
    mask_ = problem.mask.line(at, length);
    range_ = problem.layout.visible(at, length);
    first_ = first_pack_start<kBytes>(y_);
  }

  /// Where the line's p-th pack starts.
  template <class Index>
  [[nodiscard]] __device__ Index start(Index p) const {
    return first_ + p * kPackSize;
  }
  [[nodiscard]] __device__ const Line& x() const { return x_; }

  [[nodiscard]] __device__ __forceinline__ Floats scores(const Pack<kBytes>& bits, int64_t start) const {
    Floats z = widen(bits, problem_.dtype);
#pragma unroll
    for (float& value : z.values)
      value = __fmul_rn(value, problem_.scale);  // fused with z - m, it would miss m
    const unsigned visible = visible_bits(start);
    if (visible == 0xFF) return z;
    const unsigned filled = problem_.fills_hidden ? bits_within(start, 0, x_.length) : 0;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      if ((visible >> i & 1) == 0) z[i] = (filled >> i & 1) != 0 ? kMaskFill : -INFINITY;
    }
    return z;
  }

  __device__ __forceinline__ void store(Floats z, int64_t start, float max, float inverse_sum) const {
    if (max == -INFINITY || (problem_.fills_hidden && max == kMaskFill)) {
#pragma unroll
      for (float& value : z.values) value = problem_.empty_value;
    } else {
#pragma unroll
      for (float& value : z.values) value = exp2f((value - max) * kLog2e) * inverse_sum;
    }
    store_pack(y_, start, narrow<kBytes>(z, problem_.dtype));
  }

 private:
  [[nodiscard]] __device__ __forceinline__ unsigned visible_bits(int64_t start) const {
    const unsigned visible = bits_within(start, range_.begin, range_.end);
    if (problem_.mask.data == nullptr) return visible;
    const Pack<1> bytes = load_pack<1>(mask_, start);
    // The product gathers the low bits of four bytes in its top byte.
    const auto gather = [](uint32_t word) { return (word & 0x01010101) * 0x01020408 >> 24; };
    return visible & ~(gather(bytes.words[0]) | gather(bytes.words[1]) << 4);
  }

  const Problem& problem_;
  Line x_, y_, mask_;
  VisibleRange range_;
  int first_;
};

__device__ __forceinline__ float largest(const Floats& z, float max) {
#pragma unroll
  for (const float value : z.values) max = fmaxf(max, value);
  return max;
}

/// The sum is at least 1 in the end, so terms below the normal range do not matter. A maximum of -infinity
/// means that nothing is visible yet.
__device__ __forceinline__ float sum_of_exp(const Floats& z, float max) {
  const float reference = max == -INFINITY ? 0 : max;
  float sum = 0;
#pragma unroll
  for (const float value : z.values) sum += exp2_flushing((value - reference) * kLog2e);
  return sum;
}

template <int kBytes>
__global__ void __launch_bounds__(kLargestHoldingTeam, 4)
    softmax_row_kernel(const __grid_constant__ Problem problem) {
  auto* scratch = shared_memory<float>();
  const int packs = static_cast<int>(problem.packs);
  const int rank = static_cast<int>(threadIdx.x);
  const int team = static_cast<int>(blockDim.x);
  auto* held = reinterpret_cast<Pack<kBytes>*>(shared_memory<char>() + kTeamScratchBytes) +
               threadIdx.y * problem.packs;
  for (int64_t first = int64_t{blockIdx.x} * blockDim.y; first < problem.layout.count();
       first += int64_t{gridDim.x} * blockDim.y) {
    const SoftmaxLine<kBytes> line(problem, first + threadIdx.y);
    const auto scores = [&](int p) { return line.scores(Pack<kBytes>(held[p]), line.start(p)); };
    for (int p = rank; p < packs; p += team) fetch_pack(held[p], line.x(), line.start(p));
    wait_for_packs();

    float max = -INFINITY;
    for (int p = rank; p < packs; p += team) max = largest(scores(p), max);
    max = team_reduce(max, Max{}, -INFINITY, scratch);

    float sum = 0;
    for (int p = rank; p < packs; p += team) sum += sum_of_exp(scores(p), max);
    const float inverse_sum = 1 / team_reduce(sum, Sum{}, 0, scratch);

    for (int p = rank; p < packs; p += team) line.store(scores(p), line.start(p), max, inverse_sum);
  }
}

/// Moves a sum of exponentials from one maximum to a larger one.
__device__ float rescale(float sum, float from, float to) {
  return from == to ? sum : sum * exp2_flushing((from - to) * kLog2e);
}

template <int kBytes>
__global__ void __launch_bounds__(kLargestTeam)
    softmax_online_kernel(const __grid_constant__ Problem problem) {
  auto* scratch = shared_memory<float>();
  for (int64_t first = int64_t{blockIdx.x} * blockDim.y; first < problem.layout.count();
       first += int64_t{gridDim.x} * blockDim.y) {
    const SoftmaxLine<kBytes> line(problem, first + threadIdx.y);
    const auto scores = [&](int64_t p) {
      return line.scores(load_pack<kBytes>(line.x(), line.start(p)), line.start(p));
    };
    float max = -INFINITY;
    float sum = 0;
    for (int64_t p = threadIdx.x; p < problem.packs; p += blockDim.x) {
      const Floats z = scores(p);
      const float new_max = largest(z, max);
      sum = rescale(sum, max, new_max) + sum_of_exp(z, new_max);
      max = new_max;
    }
    const float line_max = team_reduce(max, Max{}, -INFINITY, scratch);
    const float inverse_sum = 1 / team_reduce(rescale(sum, max, line_max), Sum{}, 0, scratch);

    for (int64_t p = threadIdx.x; p < problem.packs; p += blockDim.x)
      line.store(scores(p), line.start(p), line_max, inverse_sum);
  }
}

int64_t line_packs(const SoftmaxFwdArgs& args) {
  return packs_per_line(args.y, reduced_axis(args.axis), args.y.shape[reduced_axis(args.axis)]);
}

void launch_teams(void (*kernel)(Problem), dim3 block, size_t held_bytes, const SoftmaxFwdArgs& args,
                  const Launch& launch) {
  const LineLayout layout(args.x, args.axis, args.mask);
  const bool has_mask_tensor = args.mask == SoftmaxMask::tensor;
  const bool fills_hidden = has_mask_tensor && args.mask_fill == MaskFill::minus_10000;
  const Problem problem = {
      .layout = layout,
      .x = LineTensor::of(args.x, args.axis, layout.length()),
      .y = LineTensor::of(args.y, args.axis, layout.length()),
      .mask = has_mask_tensor ? LineTensor::of(args.mask_tensor, args.axis, layout.length()) : LineTensor{},
      .dtype = args.x.dtype,
      .scale = args.scale,
      .fills_hidden = fills_hidden,
      .empty_value =
          args.empty_row == EmptyRow::uniform && !fills_hidden ? 1 / static_cast<float>(layout.length()) : 0,
      .packs = line_packs(args)};
  launch_kernel(
      kernel, {blocks_for(ceil_div(layout.count(), block.y), launch), block, kTeamScratchBytes + held_bytes},
      launch, problem);
}

size_t held_bytes(const SoftmaxFwdArgs& args) {
  return holding_block(line_packs(args)).y * line_packs(args) * kPackSize * size_of(args.x.dtype);
}

const char* row_declines(const SoftmaxFwdArgs& args) {
  return held_bytes(args) <= kLargestHeldBytes ? nullptr
                                               : "a line of more than 98 KiB does not fit in shared memory";
}

void run_row(const SoftmaxFwdArgs& args, const Launch& launch) {
  dispatch_size<2, 4>(args.x.dtype, [&](auto bytes) {
    launch_teams(softmax_row_kernel<bytes>, holding_block(line_packs(args)), held_bytes(args), args, launch);
  });
}

void run_online(const SoftmaxFwdArgs& args, const Launch& launch) {
  dispatch_size<2, 4>(args.x.dtype, [&](auto bytes) {
    launch_teams(softmax_online_kernel<bytes>, team_block(ceil_div(line_packs(args), 8)), 0, args, launch);
  });
}

}  // namespace

Kernels<SoftmaxFwdArgs> SoftmaxFwdArgs::kernels() {
  static constexpr Kernel<SoftmaxFwdArgs> kKernels[] = {
      {.name = "row", .run = run_row, .declines = row_declines},
      {.name = "online", .run = run_online},
  };
  return kKernels;
}

}  // namespace karat::kernels
