// The params, tensors, inputs and cases of cross_entropy_fwd and cross_entropy_bwd.
#include "reference/model/expect.h"
#include "reference/ops/catalogue.h"
#include "reference/ops/loss/loss.h"

namespace karat {
namespace {

std::vector<Param> params() {
  return {
      param::dim("n"),
      param::dim("v").at_least(1),
      param::dtype("dtype", kFloatDTypes),
      index_dtype_param(),
      param::choice("reduction", {"none", "sum", "mean"}),
      param::integer("ignore_index", -100).at_least(INT32_MIN).at_most(INT32_MAX).trying({-100, -100, -1, 0}),
      param::real("logit_scale", 1).at_least(0x1p-20).at_most(0x1p20).trying({1.0, 1.0, 0.0625, rn_f32(1.7)}),
      param::real("soft_cap", 0).at_least(0).trying({0.0, 0.0, 0.0, 1.5, 30.0}),
      param::real("smoothing", 0).at_least(0).at_most(1).trying({0.0, 0.0, rn_f32(0.1), 0.5}),
      param::real("z_loss", 0).at_least(0).trying({0.0, 0.0, rn_f32(1e-4), 0.25})};
}

/// One in four is ignored, and the last class is common.
void make_labels(Tensor& labels, const InputContext& context) {
  const int64_t classes = context.c["v"], ignored = context.c["ignore_index"];
  for (int64_t i = 0; i < labels.size(); ++i) {
    const int64_t kind = context.random.below(2 * i, 8);
    set_index(labels, i,
              kind < 2    ? ignored
              : kind == 2 ? classes - 1
                          : context.random.below(2 * i + 1, classes));
  }
}

/// The forward reference's result.
void make_lse(Tensor& lse, const InputContext& context) {
  const Case forward = complete({.op = &find_op(context.c.op->forward), .params = context.c.params});
  const Expected expected = compute_expected(forward, context.earlier);
  for (int64_t i = 0; i < lse.size(); ++i) lse.set(i, expected.at("lse").value[i]);
}

DimExprs loss_shape(const Case& c) { return c.is("reduction", "none") ? DimExprs{c.dim("n")} : kOneElement; }

TensorSpecs logits_and_labels(const Case& c) {
  TensorSpec logits = input("logits", c.dtype("dtype"), {c.dim("n"), c.dim("v")});
  logits.magnitudes = {.huge_exponent = 12};
  return {logits, made_by(make_labels, input("labels", c.dtype("index_dtype"), {c.dim("n")}))};
}

TensorSpecs forward_tensors(const Case& c) {
  TensorSpecs specs = logits_and_labels(c);
  specs.push_back(output("loss", DType::f32, loss_shape(c)));
  specs.push_back(output("lse", DType::f32, {c.dim("n")}));
  return specs;
}

TensorSpecs backward_tensors(const Case& c) {
  TensorSpecs specs = logits_and_labels(c);
  specs.push_back(made_by(make_lse, input("lse", DType::f32, {c.dim("n")})));
  specs.push_back(input("dloss", DType::f32, loss_shape(c)));
  specs.back().magnitudes = c.is("dtype", "f16") ? Magnitudes{-8, 8} : Magnitudes{-80, 80};
  specs.push_back(output("dx", c.dtype("dtype"), {c.dim("n"), c.dim("v")}, {"logits"}));
  return specs;
}

void check_labels(const Case& c, const Tensors& inputs) {
  const int64_t classes = c["v"], ignored = c["ignore_index"];
  require_indices(c, inputs, "labels",
                  fmt::format("be from 0 to {}, or ignore_index={}", classes - 1, ignored),
                  [&](int64_t label) { return label == ignored || (label >= 0 && label < classes); });
}

/// Both directions have the same params and cases.
Op declare_cross_entropy(Op op) {
  op.params = params();
  op.check_inputs = check_labels;
  op.golden_cases = {"n=0 v=3",
                     "n=6 v=131 values=normal:1",
                     "n=9 v=40 dtype=bf16 reduction=mean logits.strides=48,1 values=outliers:2",
                     "n=7 v=33 dtype=f16 reduction=sum smoothing=0.1 index_dtype=i32 values=normal:3",
                     "n=8 v=17 soft_cap=1.5 logit_scale=1.7 z_loss=0.25 logits.offset=1 values=normal:4",
                     "n=8 v=5 ignore_index=0 smoothing=0.5 z_loss=0.0001 reduction=mean values=offset:5",
                     "n=12 v=9 dtype=bf16 values=special:6",
                     "n=2 v=3 logits.data=-inf,1,2,nan,0,0 labels.data=1,-100"};
  op.verify_cases = {"n=3 v=151936 dtype=bf16 smoothing=0.1", "n=70001 v=3 reduction=mean",
                     "n=3 v=40 dtype=bf16 logits.strides=1073741832,1"};
  op.bench_cases = {"n=1056 v=128256 dtype=bf16 reduction=mean vs copy", "n=1024 v=50257 vs copy",
                    "n=64 v=256000 dtype=bf16 soft_cap=30 vs copy",
                    "n=4096 v=1000 dtype=f16 smoothing=0.1 vs copy"};
  op.model_cases = {{"Llama 3, 128 tokens", "n=128 v=128256 dtype=bf16 reduction=mean"},
                    {"Gemma 2, with its soft cap", "n=64 v=256000 dtype=bf16 soft_cap=30 values=outliers:0"},
                    {"GPT-2", "n=256 v=50257 reduction=mean"},
                    {"ImageNet with label smoothing", "n=4096 v=1000 dtype=f16 smoothing=0.1"}};
  return op;
}

}  // namespace

Op declare_cross_entropy_fwd() {
  return declare_cross_entropy(
      {.name = "cross_entropy_fwd",
       .summary = "Cross-entropy of logits and labels, with smoothing, soft cap and z-loss",
       .tensors = forward_tensors,
       .reference = cross_entropy_fwd_reference,
       .signature = {"logits", "labels"}});
}

Op declare_cross_entropy_bwd() {
  return declare_cross_entropy({.name = "cross_entropy_bwd",
                                .summary = "Gradient of cross_entropy_fwd, from its saved lse",
                                .tensors = backward_tensors,
                                .reference = cross_entropy_bwd_reference,
                                .forward = "cross_entropy_fwd",
                                .signature = {"dloss", "logits", "labels", "lse"}});
}

}  // namespace karat
