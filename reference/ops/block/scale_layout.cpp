// scale_layout: f32 block scales with the mn axis last and padded to four words, either as they are or with
// the exponent bytes of four k blocks in each word.
#include "reference/ops/block/block.h"

namespace karat {

void scale_layout_reference(const Case& c, const Tensors& inputs, const Model& /*model*/,
                            Expected& expected) {
  const Tensor& scale = inputs.at("scale");
  Expectation& out = expected.at("out");
  out.make_copied();
  out.add_states(State::unspecified);
  const int64_t mn = c["mn"];
  const int64_t block_mn = c["block_mn"];
  const bool grouped = is_k_grouped(c);
  const bool packed = has_packed_scales(c);
  const int64_t per_word = packed ? kScalesPerWord : 1;
  int64_t group_start = 0;
  int64_t out_row = 0;
  for (int64_t e = 0; e < c["g"]; ++e) {
    const int64_t kb =
        ceil_div(grouped ? static_cast<int64_t>(inputs.at("group_sizes")[e]) : c["k"], c["block_k"]);
    parallel_for(mn, kb, [&](int64_t i) {
      for (int64_t p = 0; p < kb; ++p) {
        const uint64_t bits = scale.code(group_start + (grouped ? p * mn + i : i / block_mn * kb + p));
        const int64_t word = (out_row + p / per_word) * out.cols() + i;
        out.bits.set_code(word, packed ? out.bits.code(word) | bits >> 23 << p % per_word * 8 : bits);
        out.state[word] = State::checked;
      }
    });
    group_start += kb * ceil_div(mn, block_mn);
    out_row += ceil_div(kb, per_word);
  }
}

}  // namespace karat
