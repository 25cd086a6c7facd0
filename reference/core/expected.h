// What a reference says about a kernel's outputs.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "reference/core/tensor.h"

namespace karat {

/// How one element is judged. The numbers are stored in golden files.
enum class State : uint8_t {
  checked = 0,      ///< against the bits, or the value and bound
  unspecified = 1,  ///< may hold anything
  untouched = 2,    ///< keeps the bits it had before the call
  written = 3,      ///< must be written; the op's own check judges the value
  /// Checked if it is finite. It does not depend on a NaN or infinity, but 0 times one may reach it.
  checked_if_finite = 4,
  bracketed = 5,  ///< not computed in a sample, and held to a wide bound
};

constexpr bool must_be_written(State state) {
  return state != State::unspecified && state != State::untouched;
}

/// One output. It is seen as a matrix of scalars whose columns are the last axis; `value`, `bound`, `drift`,
/// `sigma` and `state` are row-major over that matrix, or over the sampled rows and columns of it.
struct Expectation {
  enum class Kind : uint8_t {
    bounded,  ///< between round(value - bound) and round(value + bound)
    exact,    ///< `bits`, except that any NaN matches any other
    copied,   ///< `bits`, NaN payloads included
  };

  DType dtype = DType::f32;
  Shape shape;
  Kind kind = Kind::bounded;
  Overflow overflow = Overflow::standard;

  Tensor bits;
  Array<double> value;  ///< unrounded, after any FP8 scale
  Array<double> bound;
  Array<double> drift;  ///< the part of the error that need not average out; empty without a noise model
  Array<double> sigma;  ///< the expected spread of the error; empty without a noise model
  Array<State> state;   ///< empty when every element is checked

  /// Ascending; both empty unless the reference was sampled.
  std::vector<int64_t> sampled_rows;
  std::vector<int64_t> sampled_cols;
  /// When sampled: no result, in the sample or not, is larger than this.
  double magnitude_limit = kInfinity;
  /// When sampled, and if set: says what is wrong with the output as a whole. Files do not keep it.
  std::function<std::optional<std::string>(const Tensor&)> check_whole;

  /// Each of these sizes the arrays of its kind, for the reference to fill.
  Tensor& make_exact();
  Tensor& make_copied();
  void make_bounded();
  void add_noise_model();
  /// Sets every element's state. Call it before marking single elements from several threads.
  void add_states(State initial = State::checked);

  [[nodiscard]] bool is_sampled() const { return !sampled_rows.empty(); }
  [[nodiscard]] int64_t cols() const;
  /// The number of elements that the arrays describe.
  [[nodiscard]] int64_t size() const;
  /// Where entry i of the arrays lies in the output tensor.
  [[nodiscard]] int64_t position(int64_t i) const {
    if (!is_sampled()) return i;
    const auto width = static_cast<int64_t>(sampled_cols.size());
    return sampled_rows[i / width] * cols() + sampled_cols[i % width];
  }
  [[nodiscard]] State state_at(int64_t i) const { return state.empty() ? State::checked : state[i]; }
};

/// By output name.
using Expected = std::map<std::string, Expectation, std::less<>>;

}  // namespace karat
