// linear_recurrence on tensor cores, 16 tokens at a time: the kernel for prefill.
//
// Within a chunk, let D(j, i) be the product of the decays of tokens j + 1 to i, and S the state before it:
//
//   X = V - K_in S         K_in[i] = k[i] D(-1, i), and Q_in likewise
//   W = T X                w[i] = beta[i] (x[i] - sum over j < i of k[i] . D(j, i) k[j] w[j]), solved for w
//   O = Q_in S + A W       A[i, j] = q[i] . D(j, i) k[j], for j <= i
//   S = D(-1, 15) S + K_out^T W                      K_out[j] = k[j] D(j, 15)
//
// All but S, V, X, W and O is the same for every column, and needs no state. A block has some columns of one
// state. Its first warps take turns to prepare the chunks, each in a stage of shared memory that is its own.
// Each of the others walks 16 columns through the stages in turn. It holds S transposed in its accumulators,
// which are thereby operands too, so that walkers exchange nothing. Two named barriers hand a stage to and
// fro.
#include "common/in_place.h"
#include "recurrent/sm80_prepare.cuh"

namespace karat::kernels {
namespace chunks {
namespace {

/// Each stage has two of the 16 named barriers.
constexpr int kMostStages = 8;

template <int kDk>
constexpr int kMostWarps = kDk > 128 ? 8 : 16;

struct Chunks {
  Recurrence shared;
  int64_t first_block;
  int parts, stages;
  int columns;  ///< of a block
  int handover_threads;
};

/// Between the walkers and the warp that prepares one stage.
struct Handover {
  int barrier, threads;

  __device__ static Handover full(const Chunks& c, int stage) { return {2 * stage, c.handover_threads}; }
  __device__ static Handover free(const Chunks& c, int stage) { return {2 * stage + 1, c.handover_threads}; }

  __device__ void arrive() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
  }
  __device__ void wait() const { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }
};

/// The warp's 8 by 8 matrix of 16-bit elements.
__device__ __forceinline__ uint32_t transposed(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// A warp's 16 columns of a state, transposed: sums[n][2h + e] is column g + 8h and channel 8n + 2t + e, for
/// lane 4g + t.
template <DType kDType, int kDk>
class Walker {
 public:
  /// Calls `visit(element, its address)` for those that exist.
  template <class Visit>
  __device__ __forceinline__ void for_each(const Strided<4>& state, unsigned slot, unsigned head,
                                           unsigned column, int columns, const Visit& visit) {
    char* address = state.address(slot, head, column + own_lane() / 4, own_lane() % 4 * 2);
#pragma unroll
    for (int n = 0; n < kDk / 8; ++n, address += 8 * state.stride_bytes[3]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (8 * n < static_cast<int>(state.length) && i / 2 * 8 < columns)
          visit(sums_[n][i], address + i / 2 * 8 * state.stride_bytes[2] + i % 2 * state.stride_bytes[3]);
      }
    }
  }

  /// Moves the state on by a chunk. V, X, W and O are transposed too: o[n][2h + e] is column g + 8h and token
  /// 8n + 2t + e.
  __device__ __forceinline__ void step(Stage<kDk>& stage, const uint32_t (&v)[4], bool is_delta,
                                       float (&o)[2][4]) {
    uint32_t b[2][2], x[4] = {v[0], v[1], v[2], v[3]};
    is_delta ? recall<true>(stage, x, o) : recall<false>(stage, x, o);
    float written[2][4] = {};
    stage.small.window().read_b(b, 0, 0);
    multiply<kDType>(written[0], written[1], x, b);
#pragma unroll
    for (int n = 0; n < kDk / 8; ++n) {
      const float2 decays = *reinterpret_cast<const float2*>(&stage.decays[8 * n + own_lane() % 4 * 2]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums_[n][i] *= i % 2 == 0 ? decays.x : decays.y;
    }
    narrow_operand(written[0], written[1], x);
    stage.small.window().read_b(b, 0, kStepBytes);
    multiply<kDType>(o[0], o[1], x, b);
#pragma unroll
    for (int depth = 0; depth < kDk / 16; ++depth) {
      stage.k_out.template window<true>().read_b(b, 0, depth * kStepBytes);
      multiply<kDType>(sums_[2 * depth], sums_[2 * depth + 1], x, b);
    }
  }

 private:
  /// Adds Q_in S to o, and under the delta rule takes K_in S from x.
  template <bool kIsDelta>
  __device__ __forceinline__ void recall(Stage<kDk>& stage, uint32_t (&x)[4], float (&o)[2][4]) const {
    float recalled[2][4] = {};
#pragma unroll
    for (int depth = 0; depth < kDk / 16; ++depth) {
      uint32_t state[4], b[2][2];
      narrow_operand(sums_[2 * depth], sums_[2 * depth + 1], state);
      if constexpr (kIsDelta) {
        stage.k_in.window().read_b(b, 0, depth * kStepBytes);
        multiply<kDType>(recalled[0], recalled[1], state, b);
      }
      stage.q_in.window().read_b(b, 0, depth * kStepBytes);
      multiply<kDType>(o[0], o[1], state, b);
    }
#pragma unroll
    for (int i = 0; i < 4 && kIsDelta; ++i) {
      const float2 v = widen_pair(x[i], kDType);
      x[i] = narrow_pair(v.x - recalled[i / 2][i % 2 * 2], v.y - recalled[i / 2][i % 2 * 2 + 1], kDType);
    }
  }

  __device__ __forceinline__ static void narrow_operand(const float (&left)[4], const float (&right)[4],
                                                        uint32_t (&a)[4]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      a[h] = narrow_pair(left[2 * h], left[2 * h + 1], kDType);
      a[2 + h] = narrow_pair(right[2 * h], right[2 * h + 1], kDType);
    }
  }

  float sums_[kDk / 8][4] = {};
};

template <DType kDType, int kDk>
__device__ __forceinline__ void prepare_chunks(const Chunks& c, const Piece& all, int stage) {
  const Recurrence& p = c.shared;
  const int round = c.stages * kChunk;
  Stage<kDk>& own = shared_memory<Stage<kDk>>()[stage];
  if (own_lane() == 0) {
    own.chunk = all;
    own.chunk.first += stage * kChunk;
    own.chunk.length -= stage * kChunk;
    own.gate = Gate(p, all.head);
  }
  __syncwarp();
  for (bool is_free = true; own.chunk.length > 0; is_free = false) {
    fetch<kDk>(p, own.chunk, round);
    prepare<kDType>(p, own, [&] {
      if (!is_free) Handover::free(c, stage).wait();
    });
    Handover::full(c, stage).arrive();
    __syncwarp();  // the chunk is no longer read
    if (fresh_lane() == 0) {
      own.chunk.first += round;
      own.chunk.length -= round;
    }
    __syncwarp();
  }
}

template <DType kDType, int kDk>
__device__ __forceinline__ void walk(const Chunks& c, const Piece& all, const Sequence& sequence,
                                     int own_column) {
  const Recurrence& p = c.shared;
  const int column = all.first_column + own_column;
  const int columns = static_cast<int>(p.v.length) - column, row = own_lane() / 4;
  const bool has_f32_state = p.state.dtype == DType::f32;
  Walker<kDType, kDk> walker;
  const auto load = [&](DType dtype) {
    walker.for_each(p.state, sequence.slot, all.head, column, columns,
                    [=](float& element, const char* source) { element = load_float(source, 0, dtype); });
  };
  if (sequence.has_state) has_f32_state ? load(DType::f32) : load(DType::bf16);
  const float skip = p.skip_of(all.head);
  char* target = p.o.address(int64_t{all.first} + row, all.head, column + own_lane() % 4 * 2);
  for (int left = all.length, at = 0; left > 0; left -= kChunk, at = at + 1 == c.stages ? 0 : at + 1) {
    Stage<kDk>& stage = shared_memory<Stage<kDk>>()[at];
    float o[2][4] = {};
    uint32_t v[4];
    Handover::full(c, at).wait();
    stage.v.template window<true>(0, 2 * own_column).read_a(v, 0, 0);
    walker.step(stage, v, p.is_delta, o);
    if (left > c.stages * kChunk) Handover::free(c, at).arrive();
#pragma unroll
    for (int n = 0; n < 2; ++n, target += 8 * p.o.stride_bytes[0]) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float2 skipped = widen_pair(p.skip.data != nullptr ? v[2 * n + h] : 0, kDType);
        const uint32_t pair = transposed(narrow_pair(o[n][2 * h] * p.scale + skip * skipped.x,
                                                     o[n][2 * h + 1] * p.scale + skip * skipped.y, kDType));
        if (row + 8 * n < left && 8 * h < columns) *reinterpret_cast<uint32_t*>(target + 16 * h) = pair;
      }
    }
  }
  const auto store = [&](DType dtype) {
    walker.for_each(p.state_out, sequence.slot, all.head, column, columns,
                    [=](float element, char* address) { store_float(address, 0, dtype, element); });
  };
  has_f32_state ? store(DType::f32) : store(DType::bf16);
}

template <DType kDType, int kDk>
__global__ void __launch_bounds__(kMostWarps<kDk>* kWarpSize, 1)
    chunks_kernel(const __grid_constant__ Chunks c) {
  const Recurrence& p = c.shared;
  // The shuffle tells the compiler that a value is the same across the warp, which saves its register.
  const auto uniform = [](int64_t value) { return __shfl_sync(kWholeWarp, static_cast<int>(value), 0); };
  const int warp = uniform(threadIdx.x / kWarpSize);
  const auto [state, part] = divide(c.first_block + blockIdx.x, c.parts);
  const auto [b, head] = divide(state, p.hv);
  const Sequence given = p.sequences.at(b);
  const Sequence sequence = {uniform(given.start), uniform(given.end), uniform(given.slot), given.has_state};
  const Piece all = {.first = static_cast<unsigned>(sequence.start),
                     .length = sequence.end - sequence.start,
                     .head = static_cast<unsigned>(uniform(head)),
                     .key_head = static_cast<unsigned>(uniform(p.key_head(head))),
                     .first_column = uniform(part) * c.columns,
                     .columns = c.columns};
  if (sequence.slot < 0 || all.length == 0) return;
  warp < c.stages ? prepare_chunks<kDType, kDk>(c, all, warp)
                  : walk<kDType, kDk>(c, all, sequence, (warp - c.stages) * kWarpColumns);
}

/// Each block of a state prepares all its chunks. So a state is cut only to give idle SMs work.
template <int kDk>
void launch_chunks(const LinearRecurrenceArgs& args, const Launch& launch) {
  const Recurrence p(args);
  const int64_t states = p.sequences.count() * p.hv, warps = ceil_div(p.v.length, kWarpColumns);
  if (states * warps == 0) return;
  const int sms = usable_sms(launch);
  const int64_t most_parts = std::max(ceil_div(warps, kMostWalkers<kDk>), std::min(sms / states, warps));
  const auto walkers = static_cast<int>(ceil_div(warps, most_parts));
  const auto parts = static_cast<int>(ceil_div(warps, walkers));
  // Two small blocks share an SM if there are more blocks than SMs.
  const int in_sm = states * parts > sms && 4 * walkers <= kMostWarps<kDk> ? 2 : 1;
  const int fitting = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) / in_sm / sizeof(Stage<kDk>);
  const int stages = std::min({kMostWarps<kDk> / in_sm - walkers, fitting, kMostStages});
  Grid grid = {.threads = static_cast<unsigned>(stages + walkers) * kWarpSize,
               .shared_bytes = stages * sizeof(Stage<kDk>)};
  // The kernel has no register to spare for a loop over states, so a cap on the SMs takes several launches.
  for (int64_t first = 0; first < states * parts; first += grid.blocks.x) {
    grid.blocks = blocks_for(states * parts - first, launch);
    launch_kernel(p.k.dtype == DType::f16 ? chunks_kernel<DType::f16, kDk> : chunks_kernel<DType::bf16, kDk>,
                  grid, launch,
                  Chunks{p, first, parts, stages, walkers * kWarpColumns, (walkers + 1) * kWarpSize});
  }
}

}  // namespace
}  // namespace chunks

const char* chunks_declines(const LinearRecurrenceArgs& args) {
  if (args.k.dtype == DType::f32) return "it takes f16 and bf16";
  if (args.k.shape[2] < 16 || args.k.shape[2] > 256) return "it takes dk from 16 to 256";
  if (std::max(args.v.shape[1], args.v.shape[2]) > 1 << 30) return "it takes hv and dv up to 2^30";
  // Below that, mostly empty chunks cost more than going token by token.
  if (args.k.shape[0] < 4 * args.sequences.slots.shape[0]) return "it takes an average length of 4 or more";
  const auto tensors = {args.q, args.k, args.v, args.o};
  const bool is_aligned =
      std::ranges::all_of(tensors, has_whole_packs) && (args.g.rank == 2 || has_whole_packs(args.g));
  return is_aligned ? nullptr : "it takes rows that are made of aligned packs of 8 elements";
}

void run_chunks(const LinearRecurrenceArgs& args, const Launch& launch) {
  copy_unless_in_place(args.sequences.state, args.sequences.state_out, launch);
  args.k.shape[2] > 128 ? chunks::launch_chunks<256>(args, launch) : chunks::launch_chunks<128>(args, launch);
}

}  // namespace karat::kernels
