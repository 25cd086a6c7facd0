// Softmax backward: dx = scale * y * (dy - sum of dy * y). A team of threads shares each line.
//
// The team holds as much of dy and y as fits in shared memory. It reads the rest of a longer line twice, the
// second time mostly from L2.
#include "common/convert.cuh"
#include "common/held_line.cuh"
#include "softmax/lines.cuh"

namespace karat::kernels {
namespace {

constexpr int kLargestBlock = 512;
/// Two blocks of this size fit on a multiprocessor of the H100.
constexpr size_t kHeldBytes = 96 * size_t{1024};

struct Problem {
  LineLayout layout;
  LineTensor dy, y, dx;
  DType dtype;
  float scale;
  int64_t packs;   ///< per line
  int held_packs;  ///< the first ones
};

/// One team's line. A team without a line gets an empty one and still takes part in the reduction.
template <int kBytes>
class GradientLine {
 public:
  __device__ GradientLine(const Problem& problem, int64_t line) : problem_(problem) {
    const bool exists = line < problem.layout.count();
    const int64_t length = exists ? problem.layout.length() : 0;
    const LinePosition at = problem.layout.position(exists ? line : 0);
    dy_ = problem.dy.line(at, length);
    y_ = problem.y.line(at, length);
    dx_ = problem.dx.line(at, length);
    range_ = problem.layout.visible(at, length);
    first_ = first_pack_start<kBytes>(dx_);
  }

  __device__ __forceinline__ void fetch(int p, Pack<kBytes>& dy, Pack<kBytes>& y) const {
    if (start(p) >= range_.end || start(p) + kPackSize <= range_.begin) return;
    fetch_pack(dy, dy_, start(p));
    fetch_pack(y, y_, start(p));
  }
  [[nodiscard]] __device__ __forceinline__ Pack<kBytes> load_dy(int64_t p) const {
    return load_pack<kBytes>(dy_, start(p));
  }
  [[nodiscard]] __device__ __forceinline__ Pack<kBytes> load_y(int64_t p) const {
    return load_pack<kBytes>(y_, start(p));
  }

  [[nodiscard]] __device__ __forceinline__ float dot(int64_t p, Pack<kBytes> dy_bits,
                                                     Pack<kBytes> y_bits) const {
    const Floats dy = widen(dy_bits, problem_.dtype);
    const Floats y = widen(y_bits, problem_.dtype);
    const unsigned visible = bits_within(start(p), range_.begin, range_.end);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      if ((visible >> i & 1) != 0) sum += dy[i] * y[i];
    }
    return sum;
  }

  __device__ __forceinline__ void store(int64_t p, Pack<kBytes> dy_bits, Pack<kBytes> y_bits,
                                        float sum) const {
    const Floats dy = widen(dy_bits, problem_.dtype);
    const Floats y = widen(y_bits, problem_.dtype);
    const unsigned visible = bits_within(start(p), range_.begin, range_.end);
    Floats dx;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i)
      dx[i] = (visible >> i & 1) != 0 ? y[i] * (dy[i] - sum) * problem_.scale : 0;
    store_pack(dx_, start(p), narrow<kBytes>(dx, problem_.dtype));
  }

 private:
  [[nodiscard]] __device__ int64_t start(int64_t p) const { return first_ + p * kPackSize; }

  const Problem& problem_;
  Line dy_, y_, dx_;
  VisibleRange range_;
  int first_;
};

template <int kBytes>
__global__ void __launch_bounds__(kLargestBlock, kBytes == 2 ? 2 : 1)
    softmax_backward_kernel(const __grid_constant__ Problem problem) {
  const int held = problem.held_packs;
  const int rank = static_cast<int>(threadIdx.x);
  const int team = static_cast<int>(blockDim.x);
  auto* dy = reinterpret_cast<Pack<kBytes>*>(shared_memory<char>() + kTeamScratchBytes) +
             size_t{threadIdx.y} * 2 * held;
  auto* y = dy + held;
  for (int64_t first = int64_t{blockIdx.x} * blockDim.y; first < problem.layout.count();
       first += int64_t{gridDim.x} * blockDim.y) {
    const GradientLine<kBytes> line(problem, first + threadIdx.y);
    for (int p = rank; p < held; p += team) line.fetch(p, dy[p], y[p]);

    float sum = 0;
    for (int64_t p = held + rank; p < problem.packs; p += team)
      sum += line.dot(p, line.load_dy(p), line.load_y(p));
    wait_for_packs();
    for (int p = rank; p < held; p += team) sum += line.dot(p, dy[p], y[p]);
    sum = team_reduce(sum, Sum{}, 0, shared_memory<float>());

    for (int64_t p = held + rank; p < problem.packs; p += team)
      line.store(p, line.load_dy(p), line.load_y(p), sum);
    for (int p = rank; p < held; p += team) line.store(p, dy[p], y[p], sum);
  }
}

void run_row(const SoftmaxBwdArgs& args, const Launch& launch) {
  const LineLayout layout(args.y, args.axis, args.mask);
  const int64_t packs = packs_per_line(args.dx, reduced_axis(args.axis), layout.length());
  const dim3 block =
      team_block(std::clamp<int64_t>(ceil_div(packs, 4), std::min<int64_t>(packs, 8), kLargestBlock));
  const size_t pair_bytes = size_t{block.y} * 2 * kPackSize * size_of(args.y.dtype);
  const Problem problem = {.layout = layout,
                           .dy = LineTensor::of(args.dy, args.axis, layout.length()),
                           .y = LineTensor::of(args.y, args.axis, layout.length()),
                           .dx = LineTensor::of(args.dx, args.axis, layout.length()),
                           .dtype = args.y.dtype,
                           .scale = args.scale,
                           .packs = packs,
                           .held_packs = static_cast<int>(std::min<size_t>(packs, kHeldBytes / pair_bytes))};
  const Grid grid = {blocks_for(ceil_div(layout.count(), block.y), launch), block,
                     kTeamScratchBytes + problem.held_packs * pair_bytes};
  dispatch_size<2, 4>(args.y.dtype, [&](auto bytes) {
    launch_kernel(softmax_backward_kernel<bytes>, grid, launch, problem);
  });
}

}  // namespace

Kernels<SoftmaxBwdArgs> SoftmaxBwdArgs::kernels() {
  static constexpr Kernel<SoftmaxBwdArgs> kKernels[] = {{.name = "row", .run = run_row}};
  return kKernels;
}

}  // namespace karat::kernels
