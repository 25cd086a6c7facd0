// The decode kernels' arguments; the checks and kernel choice of mqa_logits and paged_mqa_logits.
#include "karat/decode.h"

#include <numbers>

#include "common/checks.h"
#include "decode/attention.cuh"
#include "decode/logits.cuh"
#include "karat/call.h"

namespace karat::kernels {
namespace decode {
namespace {

int64_t count_partials(const PagedCall& call, int64_t slots) {
  return slots * call.heads() * ceil_div(call.out.shape[2], 4) * 4;
}

}  // namespace

PagedAttention PagedAttention::of(const PagedCall& call, int64_t slots, const Launch& launch) {
  const auto if_present = [](const TensorView& view) {
    return view.present() ? Operand::of(view) : Operand{};
  };
  const PagedOptions& options = call.options;
  auto* ranges = static_cast<Ranges*>(launch.workspace);
  auto* partials = reinterpret_cast<float*>(ranges + call.rows());
  return {.q = Operand::of(call.q),
          .q_pe = if_present(call.q_pe),
          .k_pages = Operand::of(call.k),
          .kpe = if_present(call.kpe),
          .v_pages = Operand::of(call.v),
          .k_scale = if_present(call.k_scale),
          .v_scale = if_present(call.v_scale),
          .cu_seqlens_q = if_present(options.cu_seqlens_q),
          .out = Operand::of(call.out),
          .lse = if_present(options.lse),
          .table = PageTable::of(call),
          .rows = call.rows(),
          .sequences = call.sequences(),
          .heads = call.heads(),
          .kv_heads = call.kv_heads(),
          .group = call.heads() / call.kv_heads(),
          .head_dim = call.q.shape[2],
          .dr = call.is_latent() ? call.kpe.shape[3] : 0,
          .dvo = call.out.shape[2],
          .has_aligned_queries =
              lines_are_aligned(call.q, 2) && (!call.is_latent() || lines_are_aligned(call.q_pe, 2)),
          .stores_fours =
              size_of(call.out.dtype) == 2 && call.out.shape[2] % 4 == 0 && lines_are_aligned(call.out, 2),
          .causal = options.causal,
          .reach_left = static_cast<int>(attention::Problem::reach_of(options.window_left)),
          .chunk = static_cast<int>(std::min<int64_t>(options.chunk, INT32_MAX)),
          .scale = call.scale,
          .lse_factor = options.lse_base == LseBase::two ? std::numbers::log2e_v<float> : 1,
          .modifiers = attention::Modifiers::of(call.modifiers()),
          .ranges = ranges,
          .statistics = reinterpret_cast<Statistics*>(partials + count_partials(call, slots)),
          .partials = partials};
}

size_t PagedAttention::workspace_bytes(const PagedCall& call, int64_t slots) {
  if (call.heads() == 0 || slots == 0) return 0;
  return call.rows() * sizeof(Ranges) + count_partials(call, slots) * sizeof(float) +
         slots * call.heads() * sizeof(Statistics);
}

Logits Logits::of(const MqaLogitsArgs& args) {
  return {.q = Operand::of(args.q, 1),
          .keys = Operand::of(args.kv, 1),
          .scales = Operand::of(args.kv_scale, 1),
          .weights = Operand::of(args.weights),
          .starts = Operand::of(args.k_start, 1),
          .ends = Operand::of(args.k_end, 1),
          .block_tables = {},
          .logits = Operand::of(args.logits),
          .sequences = 1,
          .rows = args.q.shape[0],
          .heads = args.q.shape[1],
          .head_dim = args.q.shape[2],
          .pages = 1,
          .columns = args.logits.shape[1],
          .page_size = Divisor(args.kv.shape[0]),
          .most_keys = args.kv.shape[0],
          .ends_are_of_last_row = false,
          .moves_left = args.max_seqlen_k > 0,
          .cleans = args.clean_logits};
}

Logits Logits::of(const PagedMqaLogitsArgs& args) {
  const int64_t head_dim = args.q.shape[3];
  const int64_t page_size = args.kv_cache.shape[1] / (head_dim + 4);
  const int64_t page_pitch = args.kv_cache.strides[0];
  auto* cache = static_cast<char*>(args.kv_cache.data);
  char* scales = args.kv_cache.size() > 0 ? cache + page_size * head_dim : nullptr;
  return {.q = Operand::of(args.q),
          .keys = {cache, {page_pitch, head_dim, 1}, DType::e4m3},
          .scales = {scales, {page_pitch, sizeof(float)}, DType::f32},
          .weights = Operand::of(args.weights),
          .starts = {},
          .ends = Operand::of(args.lengths),
          .block_tables = Operand::of(args.block_tables),
          .logits = Operand::of(args.logits),
          .sequences = args.q.shape[0],
          .rows = args.q.shape[1],
          .heads = args.q.shape[2],
          .head_dim = head_dim,
          .pages = args.kv_cache.shape[0],
          .columns = args.logits.shape[1],
          .page_size = Divisor(page_size),
          .most_keys = std::min(args.block_tables.shape[1] * page_size, args.logits.shape[1]),
          .ends_are_of_last_row = args.lengths.rank == 1,
          .moves_left = false,
          .cleans = args.clean_logits};
}

}  // namespace decode

namespace {

template <class Args, auto kFunction, class... Rest>
auto on_logits(const Args& args, const Rest&... rest) {
  return kFunction(decode::Logits::of(args), rest...);
}

}  // namespace

void MqaLogitsArgs::check() const {
  const Checks checks("mqa_logits");
  checks.tensor("q", q, {DType::e4m3}, {kAny, kAny, kAny});
  checks.tensor("kv", kv, {DType::e4m3}, {kAny, q.shape[2]});
  checks.tensor("kv_scale", kv_scale, {DType::f32}, {kv.shape[0]});
  checks.tensor("weights", weights, {DType::f32}, {q.shape[0], q.shape[1]});
  checks.tensor("k_start", k_start, {DType::i32}, {q.shape[0]});
  checks.tensor("k_end", k_end, {DType::i32}, {q.shape[0]});
  checks.that(max_seqlen_k >= 0, "max_seqlen_k must be at least 0", static_cast<double>(max_seqlen_k));
  checks.tensor("logits", logits, {DType::f32}, {q.shape[0], max_seqlen_k > 0 ? max_seqlen_k : kv.shape[0]});
}

MqaLogitsArgs MqaLogitsArgs::from(const Call& call) {
  return {.q = call.tensor("q"),
          .kv = call.tensor("kv"),
          .kv_scale = call.tensor("kv_scale"),
          .weights = call.tensor("weights"),
          .k_start = call.tensor("k_start"),
          .k_end = call.tensor("k_end"),
          .logits = call.tensor("logits"),
          .clean_logits = call.flag("clean_logits"),
          .max_seqlen_k = call.integer("max_seqlen_k")};
}

Kernels<MqaLogitsArgs> MqaLogitsArgs::kernels() {
  static constexpr Kernel<MqaLogitsArgs> kKernels[] = {
#ifdef KARAT_HOPPER
      {.name = "hopper",
       .run = on_logits<MqaLogitsArgs, decode::run_hopper_logits, Launch>,
       .declines = on_logits<MqaLogitsArgs, decode::hopper_logits_declines>,
       .where = "heads<=128 head_dim<=128 head_dim%16=0 strides=any align=1 q.strides=padded q.align=16 "
                "kv.strides=padded kv.align=16 kv_scale.strides=dense kv_scale.align=16"},
#endif
      {.name = "portable", .run = on_logits<MqaLogitsArgs, decode::run_portable_logits, Launch>},
  };
  return kKernels;
}

void PagedMqaLogitsArgs::check() const {
  using Shape = std::vector<int64_t>;
  const Checks checks("paged_mqa_logits");
  checks.tensor("q", q, {DType::e4m3}, {kAny, kAny, kAny, kAny});
  const int64_t batch = q.shape[0];
  const int64_t next_n = q.shape[1];
  checks.tensor("kv_cache", kv_cache, {DType::u8}, {kAny, kAny});
  checks.that(kv_cache.shape[1] % (q.shape[3] + 4) == 0,
              "a page of kv_cache must have a multiple of head_dim + 4 bytes",
              static_cast<double>(kv_cache.shape[1]));
  checks.that(kv_cache.size() == 0 || kv_cache.strides[1] == 1, "the last stride of kv_cache must be 1",
              static_cast<double>(kv_cache.strides[1]));
  checks.tensor("weights", weights, {DType::f32}, {batch * next_n, q.shape[2]});
  checks.tensor("lengths", lengths, {DType::i32}, lengths.rank == 2 ? Shape{batch, next_n} : Shape{batch});
  checks.tensor("block_tables", block_tables, {DType::i32}, {batch, kAny});
  checks.tensor("logits", logits, {DType::f32}, {batch * next_n, kAny});
}

PagedMqaLogitsArgs PagedMqaLogitsArgs::from(const Call& call) {
  return {.q = call.tensor("q"),
          .kv_cache = call.tensor("kv_cache"),
          .weights = call.tensor("weights"),
          .lengths = call.tensor("lengths"),
          .block_tables = call.tensor("block_tables"),
          .logits = call.tensor("logits"),
          .clean_logits = call.flag("clean_logits")};
}

Kernels<PagedMqaLogitsArgs> PagedMqaLogitsArgs::kernels() {
  static constexpr Kernel<PagedMqaLogitsArgs> kKernels[] = {
#ifdef KARAT_HOPPER
      {.name = "hopper",
       .run = on_logits<PagedMqaLogitsArgs, decode::run_hopper_logits, Launch>,
       .declines = on_logits<PagedMqaLogitsArgs, decode::hopper_logits_declines>,
       .where = "heads<=128 head_dim<=128 head_dim%16=0 page_size%64=0 strides=any align=1 q.strides=padded "
                "q.align=16 kv_cache.align=16"},
#endif
      {.name = "portable", .run = on_logits<PagedMqaLogitsArgs, decode::run_portable_logits, Launch>},
  };
  return kKernels;
}

}  // namespace karat::kernels
