// weight_only_gemm for few rows, bound by the bytes of the codes.
//
// A block has 16 rows of d and some strips of 32 columns. A team is a warp for each strip, so its warps read
// `a` once between them. The teams take chunks of 128 terms in turn, each through its own ring of stages,
// which four further warps fill. On a Hopper two blocks may share a tile, which can then be wider. At the end
// all teams' sums are added in a fixed order.
//
// The weights are mma.sync's A. Lane 4g + t reads words of columns 4g to 4g + 3, and row g of `a` for the
// same eight terms; the order of terms within a multiply does not matter as long as both agree. A code
// becomes a 16-bit number exactly, so the sum of a run of terms is scaled in f32.
//
// It reads k8 in place. Other packings, and tensors that are not aligned, are repacked first.
#include <optional>

#include "common/overlap.cuh"
#include "gemm/streaming_loader.cuh"
#include "gemm/streaming_multiplier.cuh"
#include "gemm/streaming_output.cuh"
#include "gemm/workspace.h"

namespace karat::kernels {
namespace {

using namespace streaming;

/// The loading warps come first. A cluster has only one tile.
template <DType kDType, int kRuns>
__global__ void __launch_bounds__((kLoadingWarps + kMostWarps) * kWarpSize, 1)
    streaming_product_kernel(const __grid_constant__ Problem p) {
  const Plan& plan = p.plan;
  let_next_kernel_start();
  const int warp = __shfl_sync(kWholeWarp, static_cast<int>(threadIdx.x / kWarpSize), 0);
  const int shift = __ffs(plan.blocks) - 1;
  const auto rank = static_cast<int>(blockIdx.x) & (plan.blocks - 1);
  if (warp < plan.teams && lane() == 0) {
#pragma unroll 1
    for (int stage = warp; stage < plan.stages * plan.teams; stage += plan.teams) {
      barriers_of(plan, stage).full.init(kWarpSize + (p.has_maps ? 1 : 0));
      barriers_of(plan, stage).empty.init(plan.strips);
    }
  }
#if __CUDA_ARCH__ >= 900
  if (p.has_maps && warp == plan.teams && sm90::is_elected()) {
    sm90::prefetch_tensor_map(p.code_map);
    sm90::prefetch_tensor_map(p.a_map);
  }
  ClusterSum cluster(plan, rank);
#endif
  Lap lap;
#pragma unroll 1
  for (unsigned index = blockIdx.x >> shift; index < p.tiles; index += gridDim.x >> shift) {
    __syncthreads();  // the barriers are ready, and the sums of the tile before have been read
    const Tile tile(p, index, rank);
    if (warp < kLoadingWarps) {
      load_tile<kRuns>(p, tile, warp, lap);
      continue;
    }
    const auto [team, strip] = p.strips.into(held(warp) - kLoadingWarps);
    const Place place = {static_cast<int>(strip), static_cast<int>(team), tile.first_row, tile.rows,
                         tile.first_col + static_cast<int>(strip) * kWarpCols};
    Multiplier<kDType, kRuns> multiplier(p, place.strip);
    plan.halves > 1 ? multiply_tile<2>(p, tile, place.team, lap, multiplier)
                    : multiply_tile<1>(p, tile, place.team, lap, multiplier);
    const int threads = plan.strips * plan.teams * kWarpSize;
    sm90::sync_named(1, threads);  // every team has left its ring
    multiplier.write(shared_memory<WarpSums>()[warp - kLoadingWarps]);
    sm90::sync_named(1, threads);
#if __CUDA_ARCH__ >= 900
    if (plan.blocks > 1) return cluster.finish(p, place);
#endif
    for_own_rows(plan, place, [&](int row) { store(p, place, row, add_teams(plan, place.strip, row)); });
#if __CUDA_ARCH__ >= 900
    if (index + (gridDim.x >> shift) < p.tiles) sm90::fence_for_async_reads();
#endif
  }
}

int64_t pitch_of(const Stack& stack) { return stack.rows > 1 ? stack.row_stride * size_of(stack.dtype) : 0; }

/// Whether each four columns are contiguous and aligned.
bool has_quads(const Stack& stack) {
  return stack.col_stride == 1 &&
         (reinterpret_cast<uintptr_t>(stack.data) | pitch_of(stack)) % (int64_t{4} * size_of(stack.dtype)) ==
             0;
}

bool is_readable(const Weights& w) {
  const bool has_zeros =
      w.zero.data == nullptr || (w.zero.dtype == DType::u8 ? has_quads(w.zero) : w.zero.col_stride == 1);
  return w.packing == WeightPacking::k8 && w.n % 4 == 0 && has_quads(w.code) && has_quads(w.scale) &&
         has_zeros;
}

/// The weights as the kernel reads them: in place, or in the workspace.
Weights placed(const Weights& w, Workspace& workspace) {
  if (is_readable(w)) return w;
  const int64_t pitch = ceil_div(w.n, kWarpCols) * kWarpCols;
  const auto take = [&](DType dtype, int64_t rows) {
    return Stack{workspace.take<char>(rows * pitch * size_of(dtype)), dtype, rows, w.n, 0, pitch, 1};
  };
  return {.code = take(DType::i32, w.words_down()),
          .scale = take(w.packing == WeightPacking::q4_0 ? DType::f16 : w.scale.dtype, w.groups()),
          .zero = w.zero.data != nullptr ? take(DType::u8, w.groups()) : Stack{},
          .packing = WeightPacking::k8,
          .n = w.n,
          .k = w.k,
          .group = w.group};
}

const char* declines(const WeightOnlyGemmArgs& args) {
  const Weights w = Weights::of(args);
  if (args.d.size() == 0 || w.k == 0) return "the product is empty";
  if (args.a.shape[0] > kMostRows) return "a has more than 128 rows";
  if (args.group_index.present()) return "a group_index leaves no runs of terms that share a scale";
  if (w.group < w.k && w.group % kStepTerms != 0) return "group is no multiple of 32";
  if (w.k % kCodesPerWord != 0 || !lines_are_aligned(args.a, 1))
    return "the rows of a are not whole, aligned packs";
  return std::max(w.n, w.k) > 1 << 30 ? "n or k is beyond 2^30" : nullptr;
}

size_t repacked_bytes(const WeightOnlyGemmArgs& args, const Launch& /*launch*/) {
  Workspace workspace(nullptr);
  placed(Weights::of(args), workspace);
  return workspace.used();
}

/// What the choice of a plan depends on.
struct Sizes {
  int rows;  ///< in a tile
  int64_t row_tiles, strips, chunks;
  int runs;  ///< in a chunk
  int sms, shared_bytes;
  bool has_maps;

  [[nodiscard]] int64_t tiles(const Plan& plan) const { return row_tiles * ceil_div(strips, plan.strips); }

  [[nodiscard]] int64_t rounds(const Plan& plan) const { return ceil_div(chunks, plan.teams * plan.blocks); }

  /// With as many stages as fit and can be used.
  [[nodiscard]] Plan plan(int block_strips, int teams, int blocks) const {
    const int halves = ceil_div(rows, 8);
    const int runs_offset = block_strips * kCodeBoxBytes + 2 * halves * kBoxAlignment;
    const int runs_bytes = block_strips * runs * int{sizeof(Run)};
    Plan plan = {.strips = block_strips,
                 .teams = teams,
                 .blocks = blocks,
                 .halves = halves,
                 .stage_bytes = runs_offset + ceil_div(runs_bytes, kBoxAlignment) * kBoxAlignment,
                 .runs_offset = runs_offset,
                 .inbox_fours = blocks > 1 ? ceil_div(block_strips * rows, blocks) * 8 : 0};
    const int inbox_bytes = blocks * plan.inbox_fours * int{sizeof(float4)};
    const int fitting = (shared_bytes - plan.shared_bytes() - inbox_bytes) / (teams * plan.stage_bytes);
    plan.stages = static_cast<int>(std::min<int64_t>({fitting, kMostStages, rounds(plan)}));
    plan.inbox_offset =
        plan.teams * std::max(plan.stages * plan.stage_bytes, block_strips * int{sizeof(WarpSums)});
    plan.barrier_offset = plan.inbox_offset + inbox_bytes;
    return plan;
  }

  /// In cycles of a Hopper. A round waits for the arithmetic, for the loading warps, or for L2.
  [[nodiscard]] int64_t time(const Plan& plan) const {
    const int request = has_maps ? 500 : 500 + 240 * plan.strips + 150 * plan.halves;
    const int round =
        std::max({250 + 340 * ceil_div(plan.strips * plan.teams, 4),
                  request * ceil_div(plan.teams, kLoadingWarps), plan.teams * plan.stage_bytes / 48});
    return ceil_div(tiles(plan) * plan.blocks, sms) * (2500 + rounds(plan) * round) +
           (plan.blocks > 1 ? 1500 : 0);
  }
};

/// Clusters of more than two blocks leave multiprocessors idle.
Plan choose_plan(const Sizes& sizes, bool has_clusters) {
  Plan best = sizes.plan(1, 1, 1);
  for (int blocks = 1; blocks <= (has_clusters ? 2 : 1); ++blocks) {
    for (int strips = 1; strips <= std::min<int64_t>(kMostStrips, sizes.strips); ++strips) {
      for (int teams = 1; teams * strips <= kMostWarps; ++teams) {
        const Plan plan = sizes.plan(strips, teams, blocks);
        if (plan.stages < std::min<int64_t>(sizes.rounds(plan), 2)) break;
        if (blocks > 1 && sizes.tiles(plan) * blocks > sizes.sms) break;
        if (sizes.time(plan) < sizes.time(best)) best = plan;
      }
    }
  }
  return best;
}

/// A matrix as [boxes across, rows, a box's row], if TMA can address it so.
std::optional<TensorView> in_boxes(const void* data, DType dtype, int64_t rows, int64_t cols,
                                   int64_t stride) {
  const int width = sm90::kSwizzleBytes / size_of(dtype);
  TensorView view = TensorView::dense(data, dtype, {cols / width, rows, width});
  view.strides = {width, rows > 1 ? stride : cols, 1};
  return cols % width == 0 && sm90::tma_can_address(view) ? std::optional(view) : std::nullopt;
}

void run_streaming(const WeightOnlyGemmArgs& args, const Launch& launch) {
  const Weights given = Weights::of(args);
  Workspace workspace(launch.workspace);
  const Weights w = placed(given, workspace);
  if (workspace.used() > 0 && args.steps != Steps::multiply) repack_weights(given, w, launch);
  if (args.steps == Steps::prepare) return;

  const bool has_long_runs = (w.group >= w.k || w.group % kChunkTerms == 0) && w.scale.dtype == args.a.dtype;
  const bool is_f16 = args.a.dtype == DType::f16;
  const auto kernel =
      has_long_runs
          ? (is_f16 ? streaming_product_kernel<DType::f16, 1> : streaming_product_kernel<DType::bf16, 1>)
      : is_f16 ? streaming_product_kernel<DType::f16, kChunkSteps>
               : streaming_product_kernel<DType::bf16, kChunkSteps>;
  cudaFuncAttributes compiled;
  check_cuda(cudaFuncGetAttributes(&compiled, kernel), "querying a kernel");
  const bool is_hopper = compiled.ptxVersion >= 90 && device_info().compute_capability == 90;
  const auto codes = in_boxes(w.code.data, DType::i32, w.words_down(), w.n, w.code.row_stride);
  const auto a = in_boxes(args.a.data, args.a.dtype, args.a.shape[0], w.k, args.a.strides[0]);
  const bool has_maps = is_hopper && codes.has_value() && a.has_value();
  const Sizes sizes = {.rows = static_cast<int>(std::min<int64_t>(args.a.shape[0], kTileRows)),
                       .row_tiles = ceil_div(args.a.shape[0], kTileRows),
                       .strips = ceil_div(w.n, kWarpCols),
                       .chunks = ceil_div(w.k, kChunkTerms),
                       .runs = has_long_runs ? 1 : kChunkSteps,
                       .sms = usable_sms(launch),
                       .shared_bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                       .has_maps = has_maps};
  const Plan plan = choose_plan(sizes, is_hopper);
  const Problem problem = {
      .code_map = has_maps
                      ? sm90::make_tensor_map(*codes, {plan.strips, kChunkTerms / kCodesPerWord, kWarpCols})
                      : CUtensorMap{},
      .a_map = has_maps ? sm90::make_tensor_map(*a, {2, 8 * plan.halves, kChunkTerms / 2}) : CUtensorMap{},
      .has_maps = has_maps,
      .stores_fours = size_of(args.d.dtype) == 2 && w.n % 4 == 0 && lines_are_aligned(args.d, 1),
      .plan = plan,
      .runs_per_group = SmallDivisor(ceil_div(w.group, kChunkTerms / sizes.runs)),
      .row_tiles = SmallDivisor(sizes.row_tiles),
      .strips = SmallDivisor(plan.strips),
      .tiles = static_cast<unsigned>(sizes.tiles(plan)),
      .code_pitch = pitch_of(w.code),
      .scale_pitch = pitch_of(w.scale),
      .zero_pitch = pitch_of(w.zero),
      .a = Matrix::of(args.a),
      .d = Matrix::of(args.d),
      .w = w};
  launch_overlapped(kernel,
                    {blocks_for(int64_t{problem.tiles} * plan.blocks, launch),
                     static_cast<unsigned>((kLoadingWarps + plan.strips * plan.teams) * kWarpSize),
                     static_cast<size_t>(plan.shared_bytes())},
                    launch, problem, plan.blocks > 1 ? plan.blocks : 0);
}

}  // namespace

Kernel<WeightOnlyGemmArgs> streaming_kernel() {
  return {.name = "mma_streaming",
          .run = run_streaming,
          .declines = declines,
          .workspace_bytes = repacked_bytes,
          .where = "m<=128 k%8=0 strides=any align=1 a.strides=padded a.align=16"};
}

}  // namespace karat::kernels
