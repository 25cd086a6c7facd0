// linear_recurrence on tensor cores, 16 tokens at a time: the kernel for prefill.
//
// Within a chunk, let D(j, i) be the product of the decays of tokens j + 1 to i, and S the state before it:
//
//   X = V - K_in S         K_in[i] = k[i] D(-1, i), and Q_in likewise
//   W = T X                w[i] = beta[i] (x[i] - sum over j < i of k[i] . D(j, i) k[j] w[j]), solved for w
//   O = Q_in S + A W       A[i, j] = q[i] . D(j, i) k[j], for j <= i
//   S = D(-1, 15) S + K_out^T W                      K_out[j] = k[j] D(j, 15)
//
// All but S, V, X, W and O is the same for every column, and needs no state. So `prepare_kernel` makes a
// Record of it for all chunks at once, in f32, and only multiplies decays, which cannot overflow. In
// `walk_kernel` a warp then takes 16 columns through a sequence's records. It holds S transposed in its
// accumulators, which are thereby operands too, so that warps exchange nothing.
#include "common/in_place.h"
#include "common/team.cuh"
#include "common/whole_packs.cuh"
#include "recurrent/recurrence.cuh"
#include "sm80/tile.cuh"
#include "sm80/warp_mma.cuh"

namespace karat::kernels {
namespace {

using sm80::Tile;

constexpr int kChunk = 16;
constexpr int kWalkWarps = 4, kWalkThreads = kWalkWarps * kWarpSize;
constexpr int kWarpColumns = 16, kBlockColumns = kWalkWarps * kWarpColumns;
constexpr int kStepBytes = 32;  // the depth of one mma

/// Of one chunk and head. Channels from dk on are zeros, and so are tokens past the sequence.
template <int kDk>
struct Record {
  Tile<kChunk, 2 * kDk> k_in, q_in, k_out;
  Tile<kChunk, 2 * kStepBytes> small;  ///< T, and A beside it
  float decays[kDk];                   ///< D(-1, 15)
};

struct Chunks {
  Recurrence shared;
  char* records;  ///< [hv, places]
  int64_t places;

  /// A sequence's chunks lie in a row from here on, which takes no running sum of their counts.
  [[nodiscard]] __device__ static int64_t first_place(int64_t b, int start) { return start / kChunk + b; }

  template <int kDk>
  [[nodiscard]] __device__ Record<kDk>* record(int64_t head, int64_t place) const {
    return reinterpret_cast<Record<kDk>*>(records) + (head * places + place);
  }
};

/// The 16 channels that a thread of prepare_kernel has of one token: a pack from each half of the row.
struct Share {
  Floats packs[2];

  __device__ __forceinline__ float& operator[](int i) { return packs[i / kPackSize][i % kPackSize]; }
  __device__ __forceinline__ float operator[](int i) const { return packs[i / kPackSize][i % kPackSize]; }

  __device__ __forceinline__ void fill(float value) {
#pragma unroll
    for (int i = 0; i < 16; ++i) (*this)[i] = value;
  }
  __device__ __forceinline__ void operator*=(float factor) {
#pragma unroll
    for (int i = 0; i < 16; ++i) (*this)[i] *= factor;
  }
  __device__ __forceinline__ void operator*=(const Share& factors) {
#pragma unroll
    for (int i = 0; i < 16; ++i) (*this)[i] *= factors[i];
  }
  [[nodiscard]] __device__ __forceinline__ float dot(const Share& other) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) sums[i % 2] += (*this)[i] * other[i];
    return sums[0] + sums[1];
  }
};

/// The shares of a chunk's tokens in shared memory, with no bank conflicts.
template <int kLanes>
struct Shares {
  float4 quads[kChunk][4][kLanes];

  __device__ __forceinline__ void put(int token, int lane, const Share& x) {
#pragma unroll
    for (int u = 0; u < 4; ++u) quads[token][u][lane] = {x[4 * u], x[4 * u + 1], x[4 * u + 2], x[4 * u + 3]};
  }
  [[nodiscard]] __device__ __forceinline__ Share get(int token, int lane) const {
    const auto pack = [&](int u) {
      const float4 low = quads[token][u][lane], high = quads[token][u + 1][lane];
      return Floats{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    };
    return {{pack(0), pack(2)}};
  }
};

template <int kDk>
struct PrepareMemory {
  float head_decays[kChunk], betas[kChunk];
  float keys_by_keys[kChunk][kChunk], queries_by_keys[kChunk][kChunk];
  Shares<kDk / 16> k, q, decays;  ///< the last only with a decay for each channel
};

/// Column j of T, and of A.
template <int kDk>
__device__ void write_small(const Recurrence& p, const PrepareMemory<kDk>& shared, Record<kDk>& record) {
  const int j = static_cast<int>(threadIdx.x % kChunk);
  const bool is_of_t = threadIdx.x < kChunk;
  float column[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    float rest = i == j ? 1 : 0;
#pragma unroll
    for (int s = 0; s < i && p.is_delta; ++s) rest -= shared.keys_by_keys[i][s] * column[s];
    column[i] = shared.betas[i] * rest;
    const float entry = i < j ? 0 : is_of_t ? column[i] : shared.queries_by_keys[i][j];
    *reinterpret_cast<uint16_t*>(record.small.at(i, 2 * threadIdx.x)) = narrow_pair(entry, 0, p.k.dtype);
  }
}

/// kDk / 16 lanes share a token j. They walk its key down the later tokens, and its decays up to it.
template <int kDk>
__device__ void prepare(const Recurrence& p, int64_t first, int length, int64_t head, Record<kDk>& record) {
  constexpr int kLanes = kDk / 16;
  auto& shared = *shared_memory<PrepareMemory<kDk>>();
  const int j = static_cast<int>(threadIdx.x / kLanes), lane = static_cast<int>(threadIdx.x % kLanes);
  const auto channel = [&](int u) { return u * kDk / 2 + lane * kPackSize; };
  const auto total = [](float value) { return warp_reduce(value, Sum{}, kLanes); };
  const DType dtype = p.k.dtype;
  const bool is_token = j < length;
  Pack<2> keys[2] = {}, queries[2] = {};
  Pack<4> gates[2] = {};
#pragma unroll
  for (int u = 0; u < 2; ++u) {
    if (!is_token || channel(u) >= p.k.length) continue;
    keys[u] = whole_pack<2>(p.k.address(first + j, p.key_head(head)), channel(u));
    queries[u] = whole_pack<2>(p.q.address(first + j, p.key_head(head)), channel(u));
    if (p.decays_by_channel) gates[u] = whole_pack<4>(p.g.address(first + j, head), channel(u));
  }
  if (const int i = static_cast<int>(threadIdx.x); i < kChunk) {
    const bool has_decay = i < length && !p.decays_by_channel;
    const float beta = i < length ? p.beta.real(first + i, head) : 0;
    shared.head_decays[i] = has_decay ? p.decay_of(p.g.at<float>(0, first + i, head), head) : 1;
    shared.betas[i] = i < length ? p.beta_of(beta) : 0;
  }
  Share key = {{widen(keys[0], dtype), widen(keys[1], dtype)}};
  Share query = {{widen(queries[0], dtype), widen(queries[1], dtype)}};
  if (p.l2norm) {
    key *= Recurrence::inverse_norm(total(key.dot(key)));
    query *= Recurrence::inverse_norm(total(query.dot(query)));
  }
  shared.k.put(j, lane, key);
  shared.q.put(j, lane, query);
  if (p.decays_by_channel) {
    Share decays = {{widen(gates[0], DType::f32), widen(gates[1], DType::f32)}};
#pragma unroll
    for (int i = 0; i < 16; ++i) decays[i] = is_token ? p.decay_of(decays[i], head) : 1;
    shared.decays.put(j, lane, decays);
  }
  __syncthreads();

  Share before;  // D(-1, j), but for the head's decays
  before.fill(1);
  float head_before = 1, head_since = 1;
  const int warps_first_token = static_cast<int>(threadIdx.x / kWarpSize * (kWarpSize / kLanes));
#pragma unroll 1
  for (int i = 0; i < kChunk; ++i) {
    if (p.decays_by_channel) {
      const Share decays = shared.decays.get(i, lane);
      if (i <= j) before *= decays;
      if (i > j) key *= decays;
    }
    head_before *= i <= j ? shared.head_decays[i] : 1;
    head_since *= i <= j ? 1 : shared.head_decays[i];
    if (i < warps_first_token) continue;
    const float by_key = p.is_delta ? total(key.dot(shared.k.get(i, lane))) : 0;
    const float by_query = total(key.dot(shared.q.get(i, lane)));
    if (lane > 0) continue;
    shared.keys_by_keys[i][j] = by_key * head_since;
    shared.queries_by_keys[i][j] = by_query * head_since;
  }

  const auto write = [&](Tile<kChunk, 2 * kDk>& tile, const Share& x) {
#pragma unroll
    for (int u = 0; u < 2; ++u) whole_pack<2>(tile.at(j, 2 * channel(u)), 0) = narrow<2>(x.packs[u], dtype);
  };
  const auto decayed = [&](Share x) {
    x *= before;
    return x;
  };
  before *= head_before;
  key *= head_since;
  write(record.k_out, key);
  if (p.is_delta) write(record.k_in, decayed(shared.k.get(j, lane)));
  write(record.q_in, decayed(shared.q.get(j, lane)));
#pragma unroll
  for (int i = 0; i < 16 && j == kChunk - 1; i += 4) {
    *reinterpret_cast<float4*>(&record.decays[channel(i / kPackSize) + i % kPackSize]) = {
        before[i], before[i + 1], before[i + 2], before[i + 3]};
  }
  __syncthreads();
  if (threadIdx.x < 2 * kChunk) write_small(p, shared, record);
}

template <int kDk>
__global__ void __launch_bounds__(kDk, 640 / kDk) prepare_kernel(const __grid_constant__ Chunks c) {
  const Recurrence& p = c.shared;
  for (int64_t item = blockIdx.x; item < c.places * p.hv; item += gridDim.x) {
    const auto [place, head] = divide(item, p.hv);
    const int64_t b = p.sequences.last_that(
        [at = place](int64_t each, int start) { return Chunks::first_place(each, start) <= at; });
    if (b == p.sequences.count()) continue;
    const Sequence sequence = p.sequences.at(b);
    const int64_t first = sequence.start + (place - Chunks::first_place(b, sequence.start)) * kChunk;
    if (sequence.slot < 0 || first >= sequence.end) continue;
    if (item != blockIdx.x) __syncthreads();  // the last chunk's sums have been read
    prepare(p, first, static_cast<int>(std::min<int64_t>(sequence.end - first, kChunk)), head,
            *c.record<kDk>(head, place));
  }
}

template <int kDk>
struct Stage {
  Record<kDk> record;
  Tile<kChunk, 2 * kBlockColumns> v;
};

template <int kDk>
constexpr int kStages = std::min<int>(sm80::kSharedMemoryBytes / sizeof(Stage<kDk>), 4);

/// A warp's 16 columns of a state, transposed: sums[n][2h + e] is column g + 8h and channel 8n + 2t + e, for
/// lane 4g + t.
template <DType kDType, int kDk>
class Walker {
 public:
  /// Calls `visit(element, its address)` for those that exist.
  template <class Visit>
  __device__ __forceinline__ void for_each(const Strided<4>& state, int slot, int64_t head, int64_t column,
                                           int64_t dv, const Visit& visit) {
    const unsigned lane = threadIdx.x % kWarpSize;
    char* address = state.address(slot, head, column + lane / 4, lane % 4 * 2);
#pragma unroll
    for (int n = 0; n < kDk / 8; ++n, address += 8 * state.stride_bytes[3]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (8 * n < state.length && column + i / 2 * 8 < dv)
          visit(sums_[n][i], address + i / 2 * 8 * state.stride_bytes[2] + i % 2 * state.stride_bytes[3]);
      }
    }
  }

  /// Moves the state on by a chunk. o[n][2h + e] is token g + 8h and column 8n + 2t + e.
  __device__ __forceinline__ void step(Stage<kDk>& stage, bool is_delta, float (&o)[2][4]) {
    Record<kDk>& record = stage.record;
    const unsigned lane = threadIdx.x % kWarpSize, own_byte = threadIdx.x / kWarpSize * 2 * kWarpColumns;
    uint32_t a[4], b[2][2], x[4];
    float recalled[2][4] = {};
#pragma unroll
    for (int depth = 0; depth < kDk / 16; ++depth) {
      uint32_t state[4];
      narrow_operand(sums_[2 * depth], sums_[2 * depth + 1], state);
      if (is_delta) {
        record.k_in.window().read_b(b, 0, depth * kStepBytes);
        multiply(recalled[0], recalled[1], state, b);
      }
      record.q_in.window().read_a(a, 0, depth * kStepBytes);
      multiply_by_transpose(o, a, state);
    }
    stage.v.template window<true>(0, own_byte).read_a(x, 0, 0);
#pragma unroll
    for (int i = 0; i < 4 && is_delta; ++i) {
      const float2 v = widen_pair(x[i], kDType);
      x[i] = narrow_pair(v.x - recalled[i / 2][i % 2 * 2], v.y - recalled[i / 2][i % 2 * 2 + 1], kDType);
    }
    float written[2][4] = {};
    record.small.window().read_b(b, 0, 0);
    multiply(written[0], written[1], x, b);
    narrow_operand(written[0], written[1], x);
#pragma unroll
    for (int n = 0; n < kDk / 8; ++n) {
      const float2 decays = *reinterpret_cast<const float2*>(&record.decays[8 * n + lane % 4 * 2]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums_[n][i] *= i % 2 == 0 ? decays.x : decays.y;
    }
#pragma unroll
    for (int depth = 0; depth < kDk / 16; ++depth) {
      record.k_out.template window<true>().read_b(b, 0, depth * kStepBytes);
      multiply(sums_[2 * depth], sums_[2 * depth + 1], x, b);
    }
    record.small.window().read_a(a, 0, kStepBytes);
    multiply_by_transpose(o, a, x);
  }

 private:
  __device__ __forceinline__ static void narrow_operand(const float (&left)[4], const float (&right)[4],
                                                        uint32_t (&a)[4]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      a[h] = narrow_pair(left[2 * h], left[2 * h + 1], kDType);
      a[2 + h] = narrow_pair(right[2 * h], right[2 * h + 1], kDType);
    }
  }
  __device__ __forceinline__ static void multiply(float* left, float* right, const uint32_t (&a)[4],
                                                  const uint32_t (&b)[2][2]) {
    sm80::mma<kDType>(left, a, b[0]);
    sm80::mma<kDType>(right, a, b[1]);
  }
  /// The registers of a first operand are also those of its transpose as a second.
  __device__ __forceinline__ static void multiply_by_transpose(float (&sums)[2][4], const uint32_t (&a)[4],
                                                               const uint32_t (&other)[4]) {
    multiply(sums[0], sums[1], a, {{other[0], other[2]}, {other[1], other[3]}});
  }

  float sums_[kDk / 8][4] = {};
};

template <DType kDType, int kDk>
__device__ void walk(const Chunks& c, int64_t b, const Sequence& sequence, int64_t head,
                     int64_t first_column) {
  const Recurrence& p = c.shared;
  auto* stages = shared_memory<Stage<kDk>>();
  const int length = sequence.end - sequence.start, chunks = (length - 1) / kChunk + 1;
  const int64_t dv = p.v.length;
  const auto* records = c.record<kDk>(head, Chunks::first_place(b, sequence.start));
  const sm80::Source values =
      sm80::Source{p.v.address(sequence.start, head, first_column), p.v.stride_bytes[0], 0, length,
                   2 * static_cast<int>(std::min<int64_t>(dv - first_column, kBlockColumns))}
          .of_thread();
  const auto fetch = [&](int chunk) {
    if (chunk < chunks) {
      Stage<kDk>& stage = stages[chunk % kStages<kDk>];
      constexpr int kRoundBytes = 16 * kWalkThreads;
#pragma unroll
      for (int byte = 0; byte < static_cast<int>(sizeof(Record<kDk>)); byte += kRoundBytes) {
        if (byte + 16 * threadIdx.x >= sizeof(Record<kDk>)) continue;
        if (!p.is_delta && byte < static_cast<int>(sizeof stage.record.k_in)) continue;
        sm80::copy_whole_chunk(reinterpret_cast<char*>(&stage.record) + (byte + 16 * threadIdx.x),
                               reinterpret_cast<const char*>(records + chunk) + (byte + 16 * threadIdx.x),
                               true);
      }
      stage.v.template start_copy<kWalkThreads>({values.start + int64_t{chunk} * kChunk * values.pitch,
                                                 values.pitch, values.first_row,
                                                 values.end_row - chunk * kChunk, values.bytes});
    }
    sm80::commit_copies();
  };
#pragma unroll 1
  for (int chunk = 0; chunk < kStages<kDk> - 1; ++chunk) fetch(chunk);

  const unsigned lane = threadIdx.x % kWarpSize, own_column = threadIdx.x / kWarpSize * kWarpColumns;
  const int64_t column = first_column + own_column;
  const bool has_f32_state = p.state.dtype == DType::f32;
  Walker<kDType, kDk> walker;
  const auto load = [&](DType dtype) {
    walker.for_each(p.state, sequence.slot, head, column, dv,
                    [=](float& element, const char* source) { element = load_float(source, 0, dtype); });
  };
  if (sequence.has_state) has_f32_state ? load(DType::f32) : load(DType::bf16);
  const float skip = p.skip_of(head);
  char* target = p.o.address(int64_t{sequence.start} + lane / 4, head, column + lane % 4 * 2);
  for (int chunk = 0; chunk < chunks; ++chunk, target += kChunk * p.o.stride_bytes[0]) {
    sm80::wait_for_copies<kStages<kDk> - 2>();
    __syncthreads();  // this chunk has arrived, and the stage of the one before it is free
    fetch(chunk + kStages<kDk> - 1);
    if (column >= dv) continue;
    Stage<kDk>& stage = stages[chunk % kStages<kDk>];
    float o[2][4] = {};
    walker.step(stage, p.is_delta, o);
    uint32_t v[4] = {};
    if (p.skip.data != nullptr) stage.v.window(0, 2 * own_column).read_a(v, 0, 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int n = i / 2, h = i % 2;
      if (static_cast<int>(lane / 4) + 8 * h >= length - chunk * kChunk || column + 8 * n >= dv) continue;
      const float2 skipped = widen_pair(v[i], kDType);
      *reinterpret_cast<uint32_t*>(target + 8 * h * p.o.stride_bytes[0] + 16 * n) = narrow_pair(
          o[n][2 * h] * p.scale + skip * skipped.x, o[n][2 * h + 1] * p.scale + skip * skipped.y, kDType);
    }
  }
  const auto store = [&](DType dtype) {
    walker.for_each(p.state_out, sequence.slot, head, column, dv,
                    [=](float element, char* address) { store_float(address, 0, dtype, element); });
  };
  has_f32_state ? store(DType::f32) : store(DType::bf16);
  __syncthreads();  // the next sequence overwrites the stages
}

template <DType kDType, int kDk>
__global__ void __launch_bounds__(kWalkThreads, kDk > 128 ? 1 : 3)
    walk_kernel(const __grid_constant__ Chunks c) {
  const Recurrence& p = c.shared;
  const int64_t parts = ceil_div(p.v.length, kBlockColumns);
  for (int64_t item = blockIdx.x; item < p.sequences.count() * p.hv * parts; item += gridDim.x) {
    const auto [unit, part] = divide(item, parts);
    const auto [b, head] = divide(unit, p.hv);
    const Sequence sequence = p.sequences.at(b);
    if (sequence.slot >= 0 && sequence.start < sequence.end)
      walk<kDType, kDk>(c, b, sequence, head, part * kBlockColumns);
  }
}

int64_t count_places(const LinearRecurrenceArgs& args) {
  return args.k.shape[0] / kChunk + args.sequences.slots.shape[0];
}

template <int kDk>
void launch_chunks(const LinearRecurrenceArgs& args, const Launch& launch) {
  const Chunks c = {Recurrence(args), static_cast<char*>(launch.workspace), count_places(args)};
  const Recurrence& p = c.shared;
  const size_t prepare_bytes =
      sizeof(PrepareMemory<kDk>) - (p.decays_by_channel ? 0 : sizeof(Shares<kDk / 16>));
  launch_kernel(prepare_kernel<kDk>, {blocks_for(c.places * p.hv, launch), kDk, prepare_bytes}, launch, c);
  const int64_t items = p.sequences.count() * p.hv * ceil_div(p.v.length, kBlockColumns);
  launch_kernel(p.k.dtype == DType::f16 ? walk_kernel<DType::f16, kDk> : walk_kernel<DType::bf16, kDk>,
                {blocks_for(items, launch), kWalkThreads, kStages<kDk> * sizeof(Stage<kDk>)}, launch, c);
}

}  // namespace

const char* chunks_declines(const LinearRecurrenceArgs& args) {
  if (args.k.dtype == DType::f32) return "it takes f16 and bf16";
  if (args.k.shape[2] < 16 || args.k.shape[2] > 256) return "it takes dk from 16 to 256";
  // Below that, mostly empty chunks cost more than going token by token.
  if (args.k.shape[0] < 4 * args.sequences.slots.shape[0]) return "it takes an average length of 4 or more";
  const auto tensors = {args.q, args.k, args.v, args.o};
  const bool is_aligned =
      std::ranges::all_of(tensors, has_whole_packs) && (args.g.rank == 2 || has_whole_packs(args.g));
  return is_aligned ? nullptr : "it takes rows that are made of aligned packs of 8 elements";
}

size_t chunks_bytes(const LinearRecurrenceArgs& args, const Launch& /*launch*/) {
  return count_places(args) * args.v.shape[1] *
         (args.k.shape[2] > 128 ? sizeof(Record<256>) : sizeof(Record<128>));
}

void run_chunks(const LinearRecurrenceArgs& args, const Launch& launch) {
  copy_unless_in_place(args.sequences.state, args.sequences.state_out, launch);
  args.k.shape[2] > 128 ? launch_chunks<256>(args, launch) : launch_chunks<128>(args, launch);
}

}  // namespace karat::kernels
