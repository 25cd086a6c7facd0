// Own ops whose references have a slip each.
#include <karat/own_op.h>

void karat_declare_ops(std::vector<karat::Op>& ops) {
  using namespace karat;
  Op op = {.params = {param::dim("n")},
           .tensors = [](const Case& c) { return TensorSpecs{output("y", DType::f32, {c["n"]})}; },
           .golden_cases = {"n=3"}};
  op.name = "forgets_output";
  op.reference = [](const Case&, const Tensors&, const Model&, Expected&) {};
  ops.push_back(op);
  op.name = "misnames_output";
  op.reference = [](const Case&, const Tensors&, const Model&, Expected& expected) {
    expected.at("z").make_exact();
  };
  ops.push_back(op);
}
