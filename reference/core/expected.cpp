#include "reference/core/expected.h"

namespace karat {

Tensor& Expectation::make_exact() {
  kind = Kind::exact;
  bits = Tensor(dtype, shape);
  return bits;
}

Tensor& Expectation::make_copied() {
  make_exact();
  kind = Kind::copied;
  return bits;
}

void Expectation::make_bounded() {
  kind = Kind::bounded;
  value.resize(size());
  bound.resize(size());
}

void Expectation::add_noise_model() {
  drift.resize(size());
  sigma.resize(size());
}

void Expectation::add_states(State initial) {
  state.resize(size());
  parallel_ranges(size(), 1,
                  [&](int64_t begin, int64_t end) { std::fill_n(&state[begin], end - begin, initial); });
}

int64_t Expectation::cols() const { return (shape.empty() ? 1 : shape.back()) * (is_complex(dtype) ? 2 : 1); }

int64_t Expectation::size() const {
  if (is_sampled()) return static_cast<int64_t>(sampled_rows.size() * sampled_cols.size());
  return count_elements(shape) * (is_complex(dtype) ? 2 : 1);
}

}  // namespace karat
