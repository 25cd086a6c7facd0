// Householder QR, one team per matrix.
//
// `panels` holds as many whole columns in registers as the team can, a few lanes to a column. It applies the
// reflectors of the earlier panels to them, then makes their own, so each element is written once.
// `unblocked` works in global memory and takes any size.
#include "linalg/matrices.cuh"

namespace karat::kernels {
namespace {

constexpr int kLargestBlock = 256;
constexpr int kTallest = 512;

template <class T>
struct Problem {
  Matrices<T> a, qr, tau;
  unsigned lanes;  ///< that share a column: a power of two up to a warp

  Problem(const GeqrfArgs& args, int rows_per_lane)
      : a(as_matrices<T>(args.a, args.layout)),
        qr(as_matrices<T>(args.qr, args.layout)),
        tau(as_rows<T>(args.tau)),
        lanes(team_block(std::min<int64_t>(ceil_div(a.first.rows, rows_per_lane), kWarpSize)).x) {}

  [[nodiscard]] dim3 block() const {
    const auto columns = static_cast<unsigned>(std::clamp<int64_t>(a.first.cols, 1, kLargestBlock / lanes));
    return team_block(int64_t{columns} * lanes, 64);
  }
};

template <class T>
struct Reflector {
  T tau;
  T diagonal;
  /// Kept apart, because their product may be out of range.
  Real<T> scale;
  T factor;

  [[nodiscard]] __device__ T vector_element(T x) const { return scaled(x, scale) * factor; }
};

/// A team's lanes within one warp.
__device__ unsigned warp_width() { return blockDim.x < kWarpSize ? blockDim.x : kWarpSize; }

/// The reflector that clears rows j+1 to m-1 of `column`. Every warp that calls it works it out for itself.
template <class T, class Index, class Column>
__device__ __forceinline__ Reflector<T> make_reflector(const Column& column, Index j, Index m) {
  using R = Real<T>;
  const unsigned width = warp_width();
  const Index start = j + 1 + (threadIdx.x & (width - 1));
  R below = 0;
#pragma unroll 1
  for (Index i = start; i < m; i += width) below = Larger{}(below, magnitude(column(i)));
  below = warp_reduce(below, Larger{}, width);

  const T alpha = column(j);
  const R scale = safe_scale(Larger{}(below, magnitude(alpha)));
  R squares = 0;
#pragma unroll 1
  for (Index i = start; i < m; i += width) squares += squared_modulus(scaled(column(i), scale));
  squares = sum_lanes(squares, width);
  if (below == 0 && imaginary_part(alpha) == 0) return {T{}, alpha, 1, T{}};

  const T head = scaled(alpha, scale);
  const R beta = -std::copysign(std::sqrt(squared_modulus(head) + squares), real_part(head));
  const T difference = head + from_parts<T>(-beta);
  return {scaled(difference, -1 / beta), from_parts<T>(beta / scale), scale, reciprocal(difference)};
}

/// A lane holds kRows consecutive rows of one column.
template <class T, int kRows>
class PanelFactorizer {
 public:
  using Line = SharedLine<T, kRows>;

  static size_t shared_bytes(unsigned lanes) { return 2 * sizeof(Line) * lanes; }

  __device__ PanelFactorizer(const Problem<T>& problem, int64_t b)
      : in_(problem.a[b]),
        out_(problem.qr[b]),
        taus_(problem.tau[b]),
        lanes_(problem.lanes),
        part_(threadIdx.x & (lanes_ - 1)),
        column_(shared_memory<Line>() + size_t{2} * lanes_ * threadIdx.y),
        vector_(column_ + lanes_) {}

  __device__ __forceinline__ void factor() {
    const auto steps = static_cast<unsigned>(taus_.cols);
    const unsigned width = blockDim.x / lanes_;
    for (int64_t first = 0; first < in_.cols; first += width) {
      const int64_t mine = first + threadIdx.x / lanes_;
      const int64_t warp_first = first + (threadIdx.x - threadIdx.x % kWarpSize) / lanes_;
      const int64_t warp_last = warp_first < in_.cols ? warp_first + kWarpSize / lanes_ - 1 : 0;
      in_.down(part_ * kRows, mine).load(held_);
      for (unsigned j = 0; j < steps && j < first + width; ++j) {
        if (j == mine) share_column();
        sync_team();
        if (j < first)
          reload_vector(j);
        else if (threadIdx.x < kWarpSize)
          finish_column(j);
        sync_team();
        if (j < warp_last) reflect();
      }
      if (mine >= steps) out_.down(part_ * kRows, mine).store(held_);
    }
  }

 private:
  static __device__ T& element(Line* lines, unsigned i) { return lines[i / kRows].at[i % kRows]; }

  __device__ __forceinline__ void share_column() const {
#pragma unroll
    for (int k = 0; k < kRows; ++k) column_[part_].at[k] = held_[k];
  }

  /// In the padding of the vector's first line.
  [[nodiscard]] __device__ T& tau() const { return vector_->at[kRows]; }

  /// These two put reflector j in shared memory; the second is the work of one warp.
  __device__ __forceinline__ void reload_vector(unsigned j) const {
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < lanes_ * kRows; i += blockDim.x)
      element(vector_, i) = i > j ? out_.load(i, j) : from_parts<T>(i == j ? 1 : 0);
    if (threadIdx.x == 0) tau() = taus_.load(0, j);
  }

  __device__ __forceinline__ void finish_column(unsigned j) const {
    const auto column = [&](unsigned i) { return element(column_, i); };
    const Reflector<T> reflector = make_reflector<T>(column, j, lanes_ * kRows);
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < lanes_ * kRows; i += warp_width()) {
      const T v = i > j ? reflector.vector_element(column(i)) : from_parts<T>(i == j ? 1 : 0);
      element(vector_, i) = v;
      out_.store(i, j, i > j ? v : i == j ? reflector.diagonal : column(i));
    }
    if (threadIdx.x != 0) return;
    tau() = reflector.tau;
    taus_.store(0, j, reflector.tau);
  }

  /// A warp's finished columns are reflected too, to no effect: they are already stored.
  __device__ __forceinline__ void reflect() {
    const Line& v = vector_[part_];
    T sums[2] = {};
#pragma unroll
    for (int k = 0; k < kRows; ++k) sums[k % 2] = add_product(sums[k % 2], conjugate(v.at[k]), held_[k]);
    const T weight = -conjugate(tau()) * sum_lanes(sums[0] + sums[1], lanes_);
#pragma unroll
    for (int k = 0; k < kRows; ++k) held_[k] = add_product(held_[k], weight, v.at[k]);
  }

  MatrixView<T> in_, out_, taus_;
  unsigned lanes_;
  unsigned part_;  ///< this lane's rank within its column
  Line* column_;
  Line* vector_;
  T held_[kRows];
};

template <class T, int kRows>
__global__ void __launch_bounds__(kLargestBlock, sizeof(T) < 16 ? 2 : 1)
    factor_panels(const __grid_constant__ Problem<T> problem) {
  for_each_matrix(problem.a.count, [&](int64_t b) { PanelFactorizer<T, kRows>(problem, b).factor(); });
}

template <class T, int kRows>
void launch_panels(const GeqrfArgs& args, const Launch& launch) {
  const Problem<T> problem(args, kRows);
  const size_t bytes = PanelFactorizer<T, kRows>::shared_bytes(problem.lanes);
  launch_kernel(factor_panels<T, kRows>, team_grid(problem.a.count, problem.block(), bytes, launch), launch,
                problem);
}

void run_panels(const GeqrfArgs& args, const Launch& launch) {
  const int64_t m = args.a.shape[row_axis(args.layout)];
  if (args.a.dtype == DType::f32 && m <= 8) return launch_panels<float, 8>(args, launch);
  if (args.a.dtype == DType::f32 && m > 16) return launch_panels<float, 32>(args, launch);
  dispatch_scalar(args.a.dtype,
                  [&]<class T>(T /*zero*/) { launch_panels<T, kTallest / kWarpSize>(args, launch); });
}

const char* panels_decline(const GeqrfArgs& args) {
  return args.a.shape[row_axis(args.layout)] > kTallest ? "m is above 512" : nullptr;
}

/// Applies reflector j, whose vector is in place, to the columns after it.
template <class T>
__device__ void reflect_in_memory(const MatrixView<T>& w, int64_t j, T tau, unsigned lanes) {
  const auto v = [&](int64_t i) { return i == j ? from_parts<T>(1) : w.load(i, j); };
  const int64_t start = j + threadIdx.x % lanes;
  for (int64_t first = j + 1; first < w.cols; first += blockDim.x / lanes) {
    const int64_t c = first + threadIdx.x / lanes;
    const int64_t end = c < w.cols ? w.rows : 0;
    T sum{};
    for (int64_t i = start; i < end; i += lanes) sum = add_product(sum, conjugate(v(i)), w.load(i, c));
    const T weight = -conjugate(tau) * sum_lanes(sum, lanes);
    for (int64_t i = start; i < end; i += lanes) w.store(i, c, add_product(w.load(i, c), weight, v(i)));
  }
}

template <class T>
__global__ void factor_unblocked(const __grid_constant__ Problem<T> problem) {
  for_each_matrix(problem.a.count, [&](int64_t b) {
    const MatrixView<T> w = problem.qr[b];
    copy_matrix(problem.a[b], w);
    for (int64_t j = 0; j < problem.tau.first.cols; ++j) {
      const Reflector<T> reflector = make_reflector<T>([&](int64_t i) { return w.load(i, j); }, j, w.rows);
      sync_team();
      for (int64_t i = j + threadIdx.x; i < w.rows; i += blockDim.x)
        w.store(i, j, i == j ? reflector.diagonal : reflector.vector_element(w.load(i, j)));
      if (threadIdx.x == 0) problem.tau[b].store(0, j, reflector.tau);
      sync_team();
      reflect_in_memory(w, j, reflector.tau, problem.lanes);
      sync_team();
    }
  });
}

void run_unblocked(const GeqrfArgs& args, const Launch& launch) {
  dispatch_scalar(args.a.dtype, [&]<class T>(T /*zero*/) {
    const Problem<T> problem(args, 32);
    launch_kernel(factor_unblocked<T>, team_grid(problem.a.count, problem.block(), 0, launch), launch,
                  problem);
  });
}

}  // namespace

Kernels<GeqrfArgs> GeqrfArgs::kernels() {
  static constexpr std::array<Kernel<GeqrfArgs>, 2> kKernels = {{
      {.name = "panels",
       .run = run_panels,
       .declines = panels_decline,
       .where = "m<=512 strides=any align=1 empty=true alias=true"},
      {.name = "unblocked", .run = run_unblocked},
  }};
  return kKernels;
}

}  // namespace karat::kernels
