// What holds for every op, and the dtypes that need an op of their own. tests/python has the files of other
// programs.
#include "golden/user_tensors.h"

#include "golden/files/tensor_file.h"
#include "reference/check/judge.h"
#include "reference/core/inputs.h"
#include "reference/core/placement.h"
#include "reference/core/probe.h"
#include "reference/ops/catalogue.h"
#include "tests/golden/scratch.h"

namespace karat {
namespace {

const Op kCopy = {
    .name = "copy",
    .params = {param::dim("rows"), param::dim("cols"),
               param::dtype("dtype",
                            {DType::f32, DType::e2m1, DType::e8m0, DType::c64, DType::c128, DType::i32})},
    .tensors =
        [](const Case& c) { return TensorSpecs{input("x", c.dtype("dtype"), {c["rows"], c["cols"]})}; },
};

Tensor tensor_of(DType dtype, const Shape& shape, const std::vector<double>& values) {
  Tensor tensor(dtype, shape);
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.set(i, values.at(i));
  return tensor;
}

class UserTensors : public ScratchTest {
 protected:
  [[nodiscard]] std::string save(const std::string& name, const Tensors& tensors) const {
    write_tensor_file(folder() / name, tensors);
    return folder() / name;
  }

  [[nodiscard]] Tensor bind_x(const std::string& words, const Tensor& x,
                              const std::string& name = "x.npz") const {
    return bind_files(parse_partial_case(kCopy, words), {save(name, {{"x", x}})}, {}, kDefaultMemoryLimit)
        .inputs.at("x");
  }
};

/// The case less its dtypes, its tensor options and every dim that is the extent of some axis.
Case without_what_tensors_tell(const Case& c) {
  Case partial{.op = c.op, .params = c.params};
  const auto sources = find_axis_sources(c);
  for (const TensorSpec& spec : c.tensors()) {
    for (size_t axis = 0; axis < spec.shape.size(); ++axis) {
      const AxisSource& source = sources.at(spec.name)[axis];
      if (source.factor == 1 && !source.key.empty() && c[source.key] == spec.shape[axis])
        partial.params.erase(source.key);
    }
  }
  for (const Param& param : c.op->params) {
    if (param.kind == Param::Kind::dtype) partial.params.erase(param.name);
  }
  return partial;
}

TEST_F(UserTensors, EveryOpTakesItsDimsAndDTypesFromFiles) {
  for (const Op& op : all_ops()) {
    for (const std::string& words : op.golden_cases) {
      const Case c = parse_case(op, words);
      SCOPED_TRACE(c.line());
      const Tensors inputs = make_inputs(c);
      const Tensors outputs = ideal_outputs(compute_expected(c, inputs));
      const BoundCase bound = bind_files(without_what_tensors_tell(c), {save("in.h5", inputs)},
                                         {save("out.h5", outputs)}, kDefaultMemoryLimit);
      EXPECT_TRUE(bound.inputs == inputs && bound.outputs == outputs) << bound.c.line();
    }
  }
}

TEST_F(UserTensors, E2m1IsReadPackedUnpackedOrWidened) {
  const Tensor x = tensor_of(DType::e2m1, {2, 2}, {0.5, -6, 1, 0});
  EXPECT_TRUE(bind_x("dtype=fp4", tensor_of(DType::u8, {2, 1}, {0xF1, 0x02})) == x);
  EXPECT_TRUE(bind_x("dtype=fp4", tensor_of(DType::u8, {2, 2}, {1, 15, 2, 0})) == x);
  EXPECT_TRUE(bind_x("dtype=fp4", x) == x);
  EXPECT_TRUE(bind_x("dtype=fp4", x, "x.safetensors") == x);
  EXPECT_TRUE(bind_x("dtype=fp4 cols=3", tensor_of(DType::u8, {2, 2}, {0x21, 0x03, 0x54, 0x06})) ==
              tensor_of(DType::e2m1, {2, 3}, {0.5, 1, 1.5, 2, 3, 4}));
}

TEST_F(UserTensors, ComplexNumbersSurviveEveryFormat) {
  const Tensor x = tensor_of(DType::c64, {1, 2}, {1, -2, 3, 0.5});
  for (const char* name : {"x.h5", "x.npz", "x.safetensors"}) EXPECT_TRUE(bind_x("", x, name) == x) << name;
  EXPECT_TRUE(bind_x("dtype=c64", converted(x, DType::c128)) == x);
  EXPECT_TRUE(bind_x("dtype=c64", tensor_of(DType::f32, {1, 2}, {1, 3})) ==
              tensor_of(DType::c64, {1, 2}, {1, 0, 3, 0}));
}

TEST_F(UserTensors, ValuesAreNeverChangedToFit) {
  EXPECT_TRUE(bind_x("dtype=i32", tensor_of(DType::i64, {1, 1}, {-7})) ==
              tensor_of(DType::i32, {1, 1}, {-7}));
  EXPECT_THAT([&] { return bind_x("dtype=i32", tensor_of(DType::i64, {1, 1}, {0x1p31})); },
              fails_with("must hold i32"));
  EXPECT_THAT([&] { return bind_x("dtype=e8m0", tensor_of(DType::f32, {1, 2}, {4, -2})); },
              fails_with("x[0,1] = -2"));
}

}  // namespace
}  // namespace karat
