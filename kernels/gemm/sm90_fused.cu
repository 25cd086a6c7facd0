// The instances of the Hopper pipeline that apply an activation, for 16-bit results without c.
//
// A warp takes its sums in rounds of four packs, where a pack is a lane's eight sums of 16 columns. They stay
// in registers until they are results. A round makes one chunk of d, or under a gate half of one. `aux`
// passes through the warp's second buffer.
//
// The tensor cores wait meanwhile, and a branch costs as much as thirty instructions. So the usual cases, a
// relu or a sigmoid's kin without aux, have their rounds unrolled. The others are loops: unrolled, a gate was
// no faster, and a gradient waited for its instructions.
#include "activation/functions.cuh"
#include "gemm/sm90_multipliers.cuh"

namespace karat::kernels::pipeline {
namespace {

using Formula = ActivationFunction::Formula;

/// A usual case, whose chunks all leave by TMA. That leaves out what lies beyond d.
template <Formula kFormula>
struct Known {
  template <class Use>
  __device__ __forceinline__ static void choose(const ActivationFunction& function, const Use& use) {
    use([&](const Floats& x) { return function.by<kFormula>(x); });
  }
};

struct Unknown {
  template <class Use>
  __device__ __forceinline__ static void choose(const ActivationFunction& function, const Use& use) {
    function.choose(use);
  }
};

template <class Case>
constexpr bool kIsUsual = !std::is_same_v<Case, Unknown>;

class Fused {
 public:
  static constexpr bool kActivates = true;

  explicit Fused(const Plan& plan)
      : n_(static_cast<int>(plan.product.n)),
        is_f16_(plan.product.d.dtype == DType::f16),
        has_aux_(plan.product.aux.data != nullptr),
        is_gradient_(plan.product.finish == Finish::gradient),
        is_gated_(plan.product.is_gated()),
        has_halves_(plan.product.gates_halves()),
        activates_last_(plan.product.activation.layout == GateLayout::act_last),
        is_simple_gate_(has_halves_ && !activates_last_ && !has_aux_ && !plan.product.activation.clamped),
        function_(plan.product.activation),
        aux_(plan.product.aux) {}

  /// Comes before the job multiplies.
  template <int kBuffers>
  __device__ __forceinline__ void prepare(WarpOutput<kBuffers>& output, const Job& tile, int width) const {
    if (is_gradient_) AuxCursor(*this, output, tile, width).fetch();
  }

  template <int kBuffers, int kCount>
  __device__ __forceinline__ void store(WarpOutput<kBuffers>& output, float (&sums)[kCount], const Job& tile,
                                        Way way) const {
    static_assert(kBuffers >= 2 && kCount % 16 == 0);
    const bool is_transposed = way == Way::transposed;
    if (!is_transposed && output.first_row(tile) >= tile.row_end) return;
    sm90::wait_for_store_reads<0>();
    if (is_gated_) return store_gated(output, sums, tile);
    if (is_gradient_) return store_gradient(output, sums, tile);
    if (!has_aux_ && (is_transposed || output.leaves_by_tma(tile))) {
      if (function_.formula() == Formula::sigmoid)
        return store_activated(output, sums, tile, is_transposed, Known<Formula::sigmoid>{});
      if (function_.formula() == Formula::relu)
        return store_activated(output, sums, tile, is_transposed, Known<Formula::relu>{});
    }
    store_activated(output, sums, tile, is_transposed, Unknown{});
  }

 private:
  static constexpr int kPacks = 4;
  static constexpr int kChunkCols = 64;

  /// A lane's 16 bytes in four rows of each round's part of aux.
  class AuxCursor {
   public:
    AuxCursor() = default;
    template <int kBuffers>
    __device__ AuxCursor(const Fused& fused, WarpOutput<kBuffers>& output, const Job& tile, int width)
        : buffer_(output.buffer(1)), step_(4 * fused.aux_.row_stride) {
      const int lane = fresh_lane();
      const int halves = fused.has_halves_ ? 1 : 0;  // as a shift
      const int own = (lane & 7 >> halves) * 8;
      const int row = output.first_row(tile) + (lane >> 3);
      const int col = tile.col + own + (fused.has_halves_ && (lane & 4) != 0 ? fused.n_ / 2 : 0);
      next_ = static_cast<uint16_t*>(fused.aux_.data) + fused.aux_.index(tile.d_batch, row, 0) + col;
      offset_ = sm90::swizzled_offset(lane >> 3, (lane & 7) * 16);
      round_cols_ = kChunkCols >> halves;
      rows_ = tile.row_end - row;
      cols_ = min(width >> halves, (fused.n_ >> halves) - tile.col) - own;
    }

    __device__ void skip() {
      next_ += round_cols_;
      cols_ -= round_cols_;
    }

    __device__ __forceinline__ void fetch() {
      move([](char* place, const uint16_t* source, bool is_there) {
        if (is_there) sm80::copy_chunk(place, source, 16);
      });
      sm80::commit_copies();
    }

    __device__ __forceinline__ void store() {
      __syncwarp();
      move([](const char* place, uint16_t* target, bool is_there) {
        const uint4 vector = *reinterpret_cast<const uint4*>(place);
        if (is_there) *reinterpret_cast<uint4*>(target) = vector;
      });
    }

   private:
    template <class Move>
    __device__ __forceinline__ void move(const Move& one) {
#pragma unroll
      for (int i = 0; i < kChunkRows / 4; ++i)  // four rows on, the swizzle differs by 64 bytes
        one(buffer_ + (offset_ ^ i % 2 * 64) + 4 * i * sm90::kSwizzleBytes, next_ + i * step_,
            cols_ > 0 && 4 * i < rows_);
      skip();
    }

    char* buffer_ = nullptr;
    int64_t step_ = 0;
    uint16_t* next_ = nullptr;
    int offset_ = 0, round_cols_ = 0, rows_ = 0, cols_ = 0;
  };

  template <int kBuffers, int kCount, class Case>
  __device__ __forceinline__ void store_activated(WarpOutput<kBuffers>& output, float (&sums)[kCount],
                                                  const Job& tile, bool is_transposed, Case) const {
    const int lane = fresh_lane();
    const bool has_aux = !kIsUsual<Case> && has_aux_;
    AuxCursor aux;
    if (has_aux) aux = AuxCursor(*this, output, tile, 2 * kCount);
#pragma unroll(kIsUsual<Case> ? 4 : 1)
    for (int round = 0; round < ceil_div(kCount, 32); ++round) {
      Floats x[kPacks];
      select<32, 16>(x, sums, round);
      if (has_aux) store_aux(x, aux, output, lane);
      Case::choose(function_, [&](const auto& function) {
#pragma unroll
        for (int i = 0; i < kPacks; ++i) {
          if (kCount % 32 != 0 && i == kPacks / 2 && round == kCount / 32) break;
          x[i] = function(x[i]).value;
        }
      });
      const Results<kPacks> results = narrowed<kPacks>(x);
      if (is_transposed) {
        output.send_transposed(tile, round, kCount / 8 - kPacks * round, [&](uint32_t (&words)[4], int i) {
          for (int w = 0; w < 4; ++w) words[w] = results.packs[i].words[w];
          return true;
        });
      } else {
        char* buffer = free_buffer(output, round, has_aux);
        write(buffer, 0, results, lane);
        send<Case>(output, buffer, tile, tile.col, round, 2 * kCount, n_);
      }
    }
  }

  template <int kBuffers, int kCount>
  __device__ __forceinline__ void store_gradient(WarpOutput<kBuffers>& output, float (&sums)[kCount],
                                                 const Job& tile) const {
    const int lane = fresh_lane();
    AuxCursor aux(*this, output, tile, 2 * kCount);
    aux.skip();  // what prepare() has fetched
#pragma unroll 1
    for (int round = 0; round < ceil_div(kCount, 32); ++round) {
      Pack<2> saved[kPacks];
      sm80::wait_for_copies<0>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kPacks; ++i)
        sm90::load_four_matrices<false>(saved[i].words, output.buffer(1) + place_of(16 * i, lane));
      __syncwarp();
      if (round + 1 < ceil_div(kCount, 32)) aux.fetch();
      Floats x[kPacks];
      by_dtype([&]<DType kDType>() {
#pragma unroll
        for (int i = 0; i < kPacks; ++i) x[i] = widen_as<kDType>(saved[i]);
      });
      function_.choose([&](const auto& function) {
#pragma unroll
        for (Floats& each : x) each = function(each).slope;
      });
      with_round<32, 16>(sums, round, [&](int i, float sum) {
        asm volatile("mul.f32 %0, %0, %1;" : "+f"(x[i / kPackSize][i % kPackSize]) : "f"(sum));
      });
      const Results<kPacks> results = narrowed<kPacks>(x);
      char* buffer = free_buffer(output, round, true);
      write(buffer, 0, results, lane);
      send<Unknown>(output, buffer, tile, tile.col, round, 2 * kCount, n_);
    }
  }

  template <int kBuffers, int kCount>
  __device__ __forceinline__ void store_gated(WarpOutput<kBuffers>& output, float (&sums)[kCount],
                                              const Job& tile) const {
    constexpr int kRounds = ceil_div(kCount, 32);
    const int lane = fresh_lane();
    AuxCursor aux;
    if (has_aux_) aux = AuxCursor(*this, output, tile, 2 * kCount);
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      Floats x[kPacks];
      has_halves_ ? select<16, kCount / 2>(x, sums, round) : select<32, 16>(x, sums, round);
      GatePair pairs[2] = {{x[0], x[2]}, {x[1], x[3]}};
      if (!is_simple_gate_) {
        if (has_aux_) store_aux(x, aux, output, lane);
        for (const int i : {0, 1}) {
          if (!has_halves_) pairs[i] = deinterleaved(x[2 * i], x[2 * i + 1]);
          if (activates_last_) pairs[i] = {x[i + 2], x[i]};
        }
        function_.limit(pairs);
      }
      function_.choose([&](const auto& function) {
        for (const int i : {0, 1}) x[i] = function(pairs[i].a).value * pairs[i].g;
      });
      const Results<2> results = narrowed<2>(x);
      char* buffer = free_buffer(output, round / 2, has_aux_);
      const int col = round % 2 * kChunkCols / 2;
      has_halves_ ? write(buffer, col, results, lane) : write_singly(buffer, col, results, lane);
      if (col > 0 || round + 1 == kRounds)
        send<Unknown>(output, buffer, tile, has_halves_ ? tile.col : tile.col / 2, round / 2, kCount, n_ / 2);
    }
  }

  /// One chunk of a tile that has `width` columns of d from `first` on, as far as they are below `end`.
  template <class Case, int kBuffers>
  __device__ __forceinline__ static void send(WarpOutput<kBuffers>& output, char* buffer, const Job& tile,
                                              int first, int chunk, int width, int end) {
    const int col = first + chunk * kChunkCols;
    const int cols = min(width - chunk * kChunkCols, kChunkCols);
    output.send(buffer, tile, col, min(cols, end - col),
                cols == kChunkCols && (kIsUsual<Case> || output.leaves_by_tma(tile)));
  }

  /// Calls `use(i, sum)` for a round's 32 sums. Rounds start kStep sums apart, and their second 16 lie
  /// kSecond after their first. `use` has to be volatile, or the round would become a run-time index, and
  /// move the sums to local memory.
  template <int kStep, int kSecond, int kRound = 0, int kCount, class Use>
  __device__ __forceinline__ static void with_round(const float (&sums)[kCount], int round, const Use& use) {
    if constexpr (kRound + 1 < ceil_div(kCount, 32)) {
      if (round > kRound) return with_round<kStep, kSecond, kRound + 1>(sums, round, use);
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) use(i, sums[(kRound * kStep + i % 16 + i / 16 * kSecond) % kCount]);
    asm volatile("// round %0" ::"n"(kRound));
  }

  template <int kStep, int kSecond, int kCount>
  __device__ __forceinline__ static void select(Floats (&x)[kPacks], const float (&sums)[kCount], int round) {
    with_round<kStep, kSecond>(sums, round, [&](int i, float sum) {
      asm volatile("mov.b32 %0, %1;" : "=f"(x[i / kPackSize][i % kPackSize]) : "f"(sum));
    });
  }

  template <class Action>
  __device__ __forceinline__ void by_dtype(const Action& action) const {
    if (is_f16_) [[unlikely]]
      return action.template operator()<DType::f16>();
    action.template operator()<DType::bf16>();
  }

  template <int kSize>
  struct Results {
    Pack<2> packs[kSize];
  };

  template <int kSize>
  [[nodiscard]] __device__ __forceinline__ Results<kSize> narrowed(const Floats (&x)[kPacks]) const {
    Results<kSize> results;
    by_dtype([&]<DType kDType>() {
#pragma unroll
      for (int i = 0; i < kSize; ++i) results.packs[i] = narrow_as<kDType, 2>(x[i]);
    });
    return results;
  }

  /// What a lane names to move a pack as four matrices.
  __device__ static int place_of(int col, int lane) {
    return sm90::swizzled_offset(lane & 15, 2 * col + (lane & 16));
  }

  template <int kSize>
  __device__ __forceinline__ static void write(char* buffer, int col, const Results<kSize>& results,
                                               int lane) {
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      sm90::store_four_matrices(buffer + place_of(col + 16 * i, lane), results.packs[i].words);
  }

  /// An interleaved gate leaves a lane one result of every four columns.
  __device__ __forceinline__ static void write_singly(char* buffer, int col, const Results<2>& results,
                                                      int lane) {
#pragma unroll
    for (int i = 0; i < 2 * kPackSize; ++i) {
      const int offset =
          sm90::swizzled_offset((lane >> 2 & 7) + i % 2 * 8, 2 * (col + i / 2 * 4 + (lane & 3)));
      *reinterpret_cast<uint16_t*>(buffer + offset) =
          results.packs[i / kPackSize].words[i % kPackSize / 2] >> i % 2 * 16;
    }
  }

  /// The buffer for one of the tile's chunks of d, once the copy engine has left it.
  template <int kBuffers>
  __device__ __forceinline__ static char* free_buffer(WarpOutput<kBuffers>& output, int chunk, bool has_aux) {
    has_aux ? sm90::wait_for_store_reads<0>() : sm90::wait_for_store_reads<1>();
    __syncwarp();
    return output.buffer(has_aux ? 0 : chunk & 1);
  }

  template <int kBuffers>
  __device__ __forceinline__ void store_aux(const Floats (&x)[kPacks], AuxCursor& aux,
                                            WarpOutput<kBuffers>& output, int lane) const {
    write(output.buffer(1), 0, narrowed<kPacks>(x), lane);
    aux.store();
  }

  int n_;
  bool is_f16_, has_aux_, is_gradient_, is_gated_, has_halves_, activates_last_;
  bool is_simple_gate_;  ///< the first half is activated as it is, and nothing is saved
  ActivationFunction function_;
  Stack aux_;
};

}  // namespace

void launch_fused(const Plan& plan, const Launch& launch) {
  if (plan.method == Method::plain) return launch_width<Plain, kFusedPlainWidths, Fused>(plan, launch);
  launch_width<BlockScales, kFusedScaleWidths, Fused>(plan, launch);
}

}  // namespace karat::kernels::pipeline
