// mqa_logits and paged_mqa_logits: indexer.h's score for a window of keys per query.
//
// mqa_logits:        row i sees keys k_start[i] <= j < min(k_end[i], n)
// paged_mqa_logits:  row b * next_n + u sees the first tokens of sequence b, up to and including itself.
//                    A page holds its slots' e4m3 values, and after all of them their f32 scales.
#include "reference/model/sampling.h"
#include "reference/ops/decode/decode.h"
#include "reference/ops/decode/indexer.h"

namespace karat {

void mqa_logits_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const Vectors keys = Vectors::in(inputs.at("kv"), 0, c["head_dim"], c["head_dim"]);
  const Tensor& scales = inputs.at("kv_scale");
  expect_logits(
      {.q = inputs.at("q"),
       .weights = inputs.at("weights"),
       .read_key = [&](int64_t, int64_t j, double* values) { return keys.read(j, values) * scales[j]; },
       .keys_of = dense_windows(c, inputs),
       .rows_per_sequence = c["m"],
       .moves_left = c["max_seqlen_k"] > 0,
       .cleans = c.flag("clean_logits"),
       .sampling = sampling_stream(c, inputs)},
      model, expected);
}

void paged_mqa_logits_reference(const Case& c, const Tensors& inputs, const Model& model,
                                Expected& expected) {
  const Paging paging(c, inputs, c["max_len"]);
  const IndexerCacheLayout layout(c);
  const Tensor& cache = inputs.at("kv_cache");
  const Tensor& lengths = inputs.at("lengths");
  const int64_t next_n = c["next_n"];
  std::array<double, 256> value_of_code{};
  for (size_t code = 0; code < value_of_code.size(); ++code) value_of_code[code] = decode(DType::e4m3, code);
  const auto read_key = [&](int64_t row, int64_t t, double* values) {
    const int64_t place = paging.place(row / next_n, t);
    const uint8_t* codes = cache.data() + layout.values_at(place);
    for (int64_t p = 0; p < layout.head_dim; ++p) values[p] = value_of_code[codes[p]];
    return layout.scale(cache, place);
  };
  const auto keys_of = [&, per_token = c.flag("per_token_lengths")](int64_t row) {
    return Span{0, per_token ? static_cast<int64_t>(lengths[row])
                             : paging.length(row / next_n) - next_n + row % next_n + 1};
  };
  expect_logits({.q = inputs.at("q"),
                 .weights = inputs.at("weights"),
                 .read_key = read_key,
                 .keys_of = keys_of,
                 .rows_per_sequence = next_n,
                 .moves_left = false,
                 .cleans = c.flag("clean_logits"),
                 .sampling = sampling_stream(c, inputs)},
                model, expected);
}

}  // namespace karat
