// How one call's case followed from its arguments' shapes, to repeat at other sizes in a few microseconds. It
// covers the usual calls, in which every dim that the shapes give is a multiple of an axis.
#pragma once

#include <span>

#include "tools/frameworks/binding.h"

namespace karat {

struct SizedCase {
  Case c;
  TensorSpecs specs;
};

class SizePattern {
 public:
  /// From a call's infer_form and bind_arguments. Nothing if the pattern would not give that binding again.
  static std::optional<SizePattern> of(const Case& form, const Arguments& arguments, const Binding& binding,
                                       const int64_t* layouts);

  /// `layouts` has each argument's shape and strides in turn, and gets those of each new output after them.
  /// The case is checked like any other. Nothing, or an Error, leaves the call to bind_arguments.
  [[nodiscard]] std::optional<SizedCase> apply(int64_t* layouts) const;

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
    AxisSource axis;
    Run run;
  };

  /// One tensor of the case.
  struct Layout {
    Shape groups;  ///< as in Binding
    Run shape;     ///< which its strides follow; none for an output that is updated in place
  };

  [[nodiscard]] bool take_input(Case& c, const TensorSpec& spec, const Layout& layout,
                                const int64_t* layouts) const;
  void write_output(const TensorSpec& spec, const Layout& layout, int64_t* layouts) const;

  Case form_;
  std::vector<Source> sources_;
  std::vector<Layout> tensors_;
  Run leading_;  ///< the several axes that the first input has in place of one
  int64_t size_ = 0;
};

}  // namespace karat
