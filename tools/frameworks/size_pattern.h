// How one call's case followed from its arguments' shapes, to repeat at other sizes in a few microseconds. It
// covers the usual calls, in which every dim that the shapes give is a multiple of an axis.
#pragma once

#include <deque>
#include <span>

#include "tools/frameworks/binding.h"
#include "tools/frameworks/prepared_call.h"

namespace karat {

class SizePattern {
 public:
  /// From a call's infer_form and bind_arguments. Null if the pattern would not give that binding again.
  static std::unique_ptr<SizePattern> of(const Case& form, const Arguments& arguments, const Binding& binding,
                                         const int64_t* layouts);

  /// `layouts` has each argument's shape and strides in turn, and gets those of each new output after them.
  /// The case is checked like any other. False, or an Error, leaves the call to bind_arguments.
  bool apply(int64_t* layouts);

  /// After `apply`: the params that differ from the first call's, and each tensor's shape and strides in
  /// turn, in the op's terms.
  [[nodiscard]] std::vector<ParamChange> changes() const;
  [[nodiscard]] const Shape& placements() const { return placements_; }

 private:
  /// Neighbouring extents in `layouts`, which stand for one axis of the op.
  struct Run {
    int64_t start = 0;
    int64_t count = 0;

    [[nodiscard]] std::span<const int64_t> in(const int64_t* layouts) const {
      return {layouts + start, static_cast<size_t>(count)};
    }
  };

  struct Source {
    size_t param;
    AxisSource axis;
    Run run;
  };

  struct Layout {
    TensorSpec spec;
    Shape groups;  ///< as in Binding
    Run shape;     ///< which its strides follow; none for an output that is updated in place
    Shape strides;
    const Layout* alias = nullptr;
    std::vector<const Value*> dims;  ///< for each axis that is simply a dim, which then needs no look-up
  };

  void learn(const Case& form, const Arguments& arguments, const Binding& binding);
  /// Finds the few params whose default or rule reads a size. `known` are those that take no default.
  void learn_dependants(const Names& known);
  /// Gives the other params their defaults, and the tensors their shapes.
  void follow_dims();
  /// Whether the axes' expressions hold where the dims are not those of the first call.
  bool has_general_axes();
  bool take_input(Layout& layout, const int64_t* layouts);
  void write_output(const Layout& layout, int64_t* layouts) const;

  Case c_;
  std::vector<Value*> values_;
  std::vector<Source> sources_;
  std::vector<size_t> defaulted_;
  std::vector<const Param*> checked_;
  std::vector<ParamChange> first_values_;  ///< of the sources and the defaulted
  std::deque<Layout> tensors_;
  Run leading_;  ///< the several axes that the first input has in place of one
  int64_t size_ = 0;
  Shape merged_;  ///< take_input's, kept for its memory
  Shape placements_;
};

}  // namespace karat
