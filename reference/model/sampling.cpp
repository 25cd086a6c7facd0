#include "reference/model/sampling.h"

namespace karat {

Random sampling_stream(const Case& c, const Tensors& inputs) {
  constexpr int64_t kProbes = 16;
  Random random(c.values.seed);
  for (const auto& [name, tensor] : inputs) {
    for (int64_t i = 0; i < tensor.size(); i += ceil_div(tensor.size(), kProbes))
      random = random.fork(tensor.code(i));
  }
  return random;
}

int64_t sampling_run(double cost, double affordable) {
  return cost > affordable ? static_cast<int64_t>(std::min(std::ceil(cost / affordable), 0x1p40)) : 1;
}

Indices sample_lines(int64_t count, int64_t run, int64_t edge, const Random& random) {
  Indices chosen;
  for (int64_t i = 0; i < count; ++i) {
    if (run == 1 || i < edge || i >= count - edge || i % run == random.below(i / run, run))
      chosen.push_back(i);
  }
  return chosen;
}

}  // namespace karat
