#include "tools/runner/bench_shapes.h"

#include "reference/core/random.h"

namespace karat {
namespace {

struct Transformer {
  int64_t hidden, intermediate;
  int64_t heads, kv_heads, head_dim;
  int64_t vocabulary;
  int64_t expert_width = 0;  ///< 0 in a dense model
};

constexpr Transformer kModels[] = {
    {2048, 8192, 32, 8, 64, 128256},          // Llama 3.2 1B
    {4096, 14336, 32, 8, 128, 128256},        // Llama 3 8B
    {8192, 28672, 64, 8, 128, 128256},        // Llama 3 70B
    {3584, 18944, 28, 4, 128, 152064},        // Qwen2.5 7B
    {3584, 14336, 16, 8, 256, 256000},        // Gemma 2 9B
    {3072, 8192, 32, 32, 96, 32064},          // Phi-3 mini
    {2048, 6144, 32, 4, 128, 151936, 768},    // Qwen3 30B-A3B
    {4096, 12288, 64, 4, 128, 151936, 1536},  // Qwen3 235B-A22B
};

/// One step of a model.
struct Load {
  int64_t tokens;
  int64_t context;
  int64_t projection;  ///< which of a block's four is timed
};

std::string projection(const Transformer& model, const Load& load, int64_t m) {
  const std::array<std::pair<int64_t, int64_t>, 4> sizes = {
      {{(model.heads + 2 * model.kv_heads) * model.head_dim, model.hidden},
       {model.hidden, model.heads * model.head_dim},
       {2 * model.intermediate, model.hidden},
       {model.hidden, model.intermediate}}};
  const auto [n, k] = sizes.at(load.projection % 4);
  return fmt::format("m={} n={} k={}", m, n, k);
}

/// The 16 experts that one GPU holds.
std::string experts(const Transformer& model, const Load& load) {
  const bool is_up = load.projection % 2 == 0;
  return fmt::format("g=16 m={} n={} k={} grouping=ragged layout=nt group_sizes.values=balanced",
                     round_up(2 * load.tokens, 16), is_up ? 2 * model.expert_width : model.hidden,
                     is_up ? model.hidden : model.expert_width);
}

std::string attention(const Transformer& model, int64_t b, int64_t sq, int64_t skv) {
  return fmt::format("b={} h={} hk={} sq={} skv={} d={} dtype=bf16", b, model.heads, model.kv_heads, sq, skv,
                     model.head_dim);
}

/// Sequences of uneven lengths under a table twice as wide as the longest, with no spare page. The peer has
/// as many keys in all, unpaged and of even lengths.
std::string paged_decode(const Transformer& model, const Load& load) {
  constexpr int64_t kPage = 16;
  Names lengths;
  int64_t pages = 0;
  int64_t keys = 0;
  for (int64_t b = 0; b < std::min<int64_t>(load.tokens, 64); ++b) {
    const int64_t length = load.context / (1 + b * 3 % 7);
    lengths.push_back(std::to_string(length));
    pages += ceil_div(length, kPage);
    keys += length;
  }
  return fmt::format(
      "paged_attention batch={} heads={} kv_heads={} head_dim={} pages={} page_size={} max_pages={} "
      "dtype=bf16 scale=0.0625 "
      "lengths.data={} vs attention_fwd {}",
      lengths.size(), model.heads, model.kv_heads, model.head_dim, pages, kPage,
      round_up(2 * load.context, kPage) / kPage, join(lengths, ","),
      attention(model, std::ssize(lengths), 1, keys / std::ssize(lengths)));
}

void add_layers(std::vector<Benchmark>& list, const Transformer& model, const Load& load) {
  const auto add = [&](const char* group, const std::string& line) {
    list.emplace_back(Benchmark::parse(line, group)).is_against_self = false;
  };
  const int64_t fp8_rows = round_up(load.tokens, 4);  // or cuBLASLt declines
  const std::string prefill =
      attention(model, std::max<int64_t>(load.tokens / load.context, 1), load.context, load.context) +
      " mask=causal";
  add("bf16 projections", fmt::format("gemm {} dtype=bf16", projection(model, load, load.tokens)));
  add("FP8 projections, block scales",
      fmt::format("scaled_gemm {} a_scale.strides=1,{}", projection(model, load, fp8_rows), fp8_rows));
  // No peer has a kernel for these scales, so they run the same product with a scale per tensor.
  add("FP8 projections, row scales",
      fmt::format("scaled_gemm {0} a_block_k=0 b_block_n=1 b_block_k=0 vs "
                  "scaled_gemm {0} a_block_m=0 a_block_k=0 b_block_n=0 b_block_k=0",
                  projection(model, load, fp8_rows)));
  if (model.expert_width > 0) add("bf16 experts", "grouped_gemm " + experts(model, load));
  add("attention forward", "attention_fwd " + prefill);
  add("attention backward", "attention_bwd " + prefill);
  add("attention on few queries",
      "attention_fwd " + attention(model, 1, std::min<int64_t>(load.tokens, 128), 4 * load.context));
  add("paged decode", paged_decode(model, load));
  add("RMS norm", fmt::format("rmsnorm_fwd rows={} cols={} dtype=bf16", load.tokens, model.hidden));
  add("softmax over a vocabulary", fmt::format("softmax_fwd rows={} cols={} dtype=f32",
                                               std::min<int64_t>(load.tokens, 64), model.vocabulary));
}

}  // namespace

std::vector<Benchmark> model_benchmarks() {
  constexpr std::pair<int64_t, int64_t> kSteps[] = {
      {1, 4096}, {16, 2048}, {128, 1024}, {512, 512}, {4096, 2048}};
  std::vector<Benchmark> list;
  int64_t count = 0;
  for (const Transformer& model : kModels) {
    for (const auto& [tokens, context] : kSteps) add_layers(list, model, {tokens, context, count++});
  }
  return list;
}

std::vector<Benchmark> random_benchmarks(int64_t count, uint64_t seed) {
  const Random random(seed);
  uint64_t draws = 0;
  const auto between = [&](int64_t least, int64_t most) {
    return least + random.below(draws++, most - least + 1);
  };
  const auto one_of = [&](const std::vector<int64_t>& values) {
    return values[between(0, std::ssize(values) - 1)];
  };
  /// From 2^least to below 2^most, with every octave as likely as any other.
  const auto in_octaves = [&](int64_t least, int64_t most) {
    const int64_t start = int64_t{1} << between(least, most - 1);
    return between(start, 2 * start - 1);
  };
  std::vector<Benchmark> list;
  for (int64_t i = 0; i < count; ++i) {
    Transformer model = {.hidden = 256 * between(4, 32)};
    model.intermediate = round_up(model.hidden * between(10, 16) / 4, 128);
    model.head_dim = one_of({64, 96, 128, 128, 128, 256});
    const int64_t group = one_of({1, 2, 4, 4, 5, 7, 8});
    model.kv_heads = round_up(model.hidden / model.head_dim, group) / group;
    model.heads = model.kv_heads * group;
    model.vocabulary = 64 * between(500, 4000);
    model.expert_width = 128 * between(4, 16);
    add_layers(list, model, {in_octaves(0, 12), in_octaves(8, 12), between(0, 3)});
  }
  return list;
}

}  // namespace karat
