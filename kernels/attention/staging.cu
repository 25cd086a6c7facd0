#include "attention/staging.cuh"

#include "attention/schedule.cuh"

namespace karat::kernels::attention {
namespace {

constexpr int kThreads = 256;

struct Extents {
  int64_t of_axis[4];
};

template <int kFromBytes, int kToBytes>
__global__ void convert_kernel(Strided from, Output to, Extents extents, int64_t packs, int parts) {
  const int64_t length = extents.of_axis[3];
  const float scale = to.scale.get();
  float largest = 0;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < packs;
       i += int64_t{gridDim.x} * kThreads) {
    const Quotient row = divide(i, ceil_div(length, kPackSize));
    const Quotient inner = divide(row.quotient, extents.of_axis[2]);
    const Quotient outer = divide(inner.quotient, extents.of_axis[1]);
    const auto line = [&](const Strided& tensor, int bytes, int64_t head) {
      const int64_t start = tensor.index(outer.quotient, outer.remainder, head);
      return Line{static_cast<char*>(tensor.data) + start * bytes, tensor.strides[3], length};
    };
    const int64_t first = row.remainder * kPackSize;
    const auto load_part = [&](int part) {
      return widen(load_pack<kFromBytes>(line(from, kFromBytes, inner.remainder * parts + part), first),
                   from.dtype);
    };
    Floats values = load_part(0);
    for (int part = 1; part < parts; ++part) {
      const Floats more = load_part(part);
#pragma unroll
      for (int e = 0; e < kPackSize; ++e) values[e] += more[e];
    }
    if constexpr (kToBytes == 1) {
#pragma unroll
      for (float& value : values.values) {
        largest = fmaxf(largest, fabsf(value));
        value *= scale;
      }
    }
    store_pack(line(to, kToBytes, inner.remainder), first, narrow<kToBytes>(values, to.dtype));
  }
  if constexpr (kToBytes == 1) to.amax.include(largest);
}

}  // namespace

TensorView Workspace::take_like(const TensorView& like, DType dtype, int parts) {
  const auto& shape = like.shape;
  TensorView view = TensorView::dense(
      nullptr, dtype, {shape[0], shape[1], shape[2] * parts, ceil_div(shape[3], kPackSize) * kPackSize});
  view.data = take<char>(view.size() * size_of(dtype));
  view.shape[3] = shape[3];
  return view;
}

bool is_addressable(const TensorView& view) {
  const auto steps_forward = [&](Axis axis) {
    return view.shape[axis] == 1 || (view.strides[axis] > 0 && view.strides[axis] < int64_t{1} << 39);
  };
  return has_aligned_rows(view) && steps_forward(kSequence) && steps_forward(kSlot) && steps_forward(kHead);
}

bool is_loadable(const TensorView& view) { return size_of(view.dtype) == 2 && is_addressable(view); }

bool is_storable(const TensorView& view, DType dtype) {
  return (view.dtype == dtype || view.dtype == DType::f32) && has_aligned_rows(view);
}

StagedInput::StagedInput(const AttentionInput& canonical_input, Workspace& workspace, bool is_kept)
    : given(canonical_input.values),
      used(given),
      is_copy(!is_kept && given.present() && !is_loadable(given)) {
  if (is_copy) used = workspace.take_like(given, operand_dtype(given.dtype));
}

void StagedInput::fill(const Launch& launch) const {
  if (!is_copy) return;
  // cp.async reads a row's last 16 bytes whole.
  if (used.shape[kChannel] % kPackSize != 0) {
    const size_t bytes = used.shape[kSequence] * used.strides[kSequence] * size_of(used.dtype);
    check_cuda(cudaMemsetAsync(used.data, 0, bytes, static_cast<cudaStream_t>(launch.stream)),
               "clearing a copy");
  }
  convert(given, {.values = used}, launch);
}

StagedOutput::StagedOutput(const AttentionOutput& canonical_output, DType operands, Workspace& workspace,
                           int parts)
    : given(canonical_output), used(given.values), is_copy(parts > 1 || !is_storable(used, operands)) {
  if (is_copy) used = workspace.take_like(given.values, DType::f32, parts);
}

void StagedOutput::begin(const Problem& problem, const Side& side, const Launch& launch) const {
  begin_amax(Amax::of(given.amax, given.values.dtype), launch);
  begin_output(problem, side, {.values = used}, launch);
}

void StagedOutput::deliver(const Launch& launch) const {
  if (is_copy) convert(used, given, launch);
}

void convert(const TensorView& from, const AttentionOutput& to, const Launch& launch) {
  const auto& shape = to.values.shape;
  const int64_t packs = shape[0] * shape[1] * shape[2] * ceil_div(shape[3], kPackSize);
  // Few enough warps that their updates of amax do not queue up.
  const int64_t blocks = std::min<int64_t>(ceil_div(packs, kThreads), 16 * usable_sms(launch));
  const auto run = [&](auto kernel) {
    launch_kernel(kernel, {blocks_for(blocks, launch), kThreads}, launch, Strided::of(from), Output::of(to),
                  Extents{{shape[0], shape[1], shape[2], shape[3]}}, packs,
                  static_cast<int>(from.shape[2] / shape[2]));
  };
  if (from.dtype == DType::f32) {
    dispatch_size<1, 2, 4>(to.values.dtype, [&](auto bytes) { run(convert_kernel<4, bytes>); });
  } else {
    dispatch_size<1, 2>(from.dtype, [&](auto bytes) { run(convert_kernel<bytes, 2>); });
  }
}

const char* beyond(const Family& family, const Problem& problem) {
  if (family.needs_hopper && device_info().compute_capability != 90) return "the GPU is not a Hopper";
  if (problem.q.dtype == DType::f32) return "the dtype is f32";
  if (std::max(problem.d, problem.dvo) > kLargestHeadSize) return "a head size is above 256";
  if (problem.b == 0 || problem.queries.longest == 0 || problem.keys.longest == 0)
    return "there are no queries or no keys";
  if (!Schedule::can_count(problem)) return "there are 2^30 tiles or more";
  return nullptr;
}

const char* beyond_plain(const Family& family, const Attention& attention) {
  const Problem problem = Problem::of(attention);
  if (const char* reason = beyond(family, problem)) return reason;
  if (has_extras(problem)) return kHasExtras;
  const auto [q, k, v] = unpack(attention.inputs, attention);
  if (!is_loadable(q.values) || !is_loadable(k.values) || !is_loadable(v.values))
    return "q, k and v are not f16 or bf16 with heads of whole, aligned 16-byte words";
  return nullptr;
}

}  // namespace karat::kernels::attention
