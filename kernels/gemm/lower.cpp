// Argument checks of the seven ops, and their reduction to a Product. Both read one description of the call.
#include <algorithm>
#include <cmath>

#include "common/checks.h"
#include "gemm/product.h"

namespace karat::kernels {
namespace {

const DTypes kCodes = {DType::e4m3, DType::e5m2, DType::e2m1};
const DTypes kScales = {DType::f32, DType::e8m0};
// Those of scaled_gemm.
const DTypes kDenseCodes = {DType::e4m3, DType::e5m2, DType::e2m1, DType::i8};
const DTypes kDenseScales = {DType::f32, DType::e8m0, DType::e4m3};

/// Which axes of a tensor are the batch, rows and columns of its Stack; -1 for none.
struct Axes {
  int batch = -1;
  int row = 0;
  int col = 1;

  [[nodiscard]] std::vector<int64_t> shape(int64_t batches, int64_t rows, int64_t cols) const {
    std::vector<int64_t> extents(std::max({batch, row, col}) + 1);
    if (batch >= 0) extents[batch] = batches;
    if (row >= 0) extents[row] = rows;
    if (col >= 0) extents[col] = cols;
    return extents;
  }

  [[nodiscard]] Stack stack(const TensorView& view) const {
    const auto stride = [&](int axis) { return axis >= 0 ? view.strides[axis] : 0; };
    return {.data = view.data,
            .dtype = view.dtype,
            .rows = view.shape[row],
            .cols = col >= 0 ? view.shape[col] : 1,
            .batch_stride = stride(batch),
            .row_stride = stride(row),
            .col_stride = stride(col)};
  }
};

constexpr Axes kPlain = {-1, 0, 1};
constexpr Axes kTransposed = {-1, 1, 0};
constexpr Axes kBatched = {0, 1, 2};
constexpr Axes kBatchedTransposed = {0, 2, 1};
constexpr Axes kInterleaved = {1, 0, 2};
constexpr Axes kInterleavedTransposed = {1, 2, 0};

struct Operand {
  TensorView values;
  Axes axes;
  TensorView scales;
  int64_t block_rows = 0;
  int64_t block_terms = 0;
};

struct Description {
  const char* op;
  Operand a, b;
  TensorView c, d;
  Axes d_axes;
  Batching batching = Batching::whole;
  TensorView groups;
  int64_t align = 1;
  HeadGaps gaps;
  bool is_scaled = false;
  bool tf32 = false;
  bool is_dense = false;
  bool swizzled = false;
  TensorView a_zero;
  Epilogue epilogue;

  [[nodiscard]] bool is_gated() const { return epilogue.activation && epilogue.activation->gated; }
  [[nodiscard]] int64_t head_width() const { return gaps.left + gaps.right; }
  [[nodiscard]] int64_t g() const {
    if (d_axes.batch >= 0) return d.shape[d_axes.batch];
    return b.axes.batch >= 0 ? b.values.shape[b.axes.batch] : 1;
  }
  [[nodiscard]] int64_t m() const { return d.shape[d_axes.row]; }
  [[nodiscard]] int64_t n() const {
    if (head_width() > 0) return b.values.shape[b.axes.row];
    const int64_t cols = d.shape[d_axes.col];
    return !is_gated() ? cols : epilogue.is_gradient ? cols / 2 : 2 * cols;
  }
  [[nodiscard]] int64_t k() const {
    if (batching != Batching::k_packed) return a.values.shape[a.axes.col];
    return m() > 0 ? a.values.shape[0] / m() : b.values.shape[0] / std::max<int64_t>(n(), 1);
  }
};

template <class Args>
Description describe_tensors(const char* op, const Args& args, Axes a, Axes b, Axes d) {
  Description call = {.op = op, .a = {args.a, a}, .b = {args.b, b}, .d = args.d, .d_axes = d};
  if constexpr (requires { args.c; }) call.c = args.c;
  if constexpr (requires { args.epilogue; }) call.epilogue = args.epilogue;
  if constexpr (requires { args.tf32; }) call.tf32 = args.tf32 && args.a.dtype == DType::f32;
  if constexpr (requires { args.blocks; }) {
    call.a = {args.a, a, args.a_scale, args.blocks.a_m, args.blocks.a_k};
    call.b = {args.b, b, args.b_scale, args.blocks.b_n, args.blocks.b_k};
    call.is_scaled = true;
  }
  return call;
}

template <class Args>
Description describe_dense(const char* op, const Args& args) {
  using enum GemmLayout;
  Description call = describe_tensors(op, args, args.layout == nt || args.layout == nn ? kPlain : kTransposed,
                                      args.layout == nt || args.layout == tt ? kPlain : kTransposed, kPlain);
  call.is_dense = true;
  if constexpr (requires { args.gaps; }) {
    call.gaps = args.gaps;
    call.swizzled = args.swizzled;
    call.a_zero = args.a_zero;
  }
  return call;
}

template <class Args>
Description describe_grouped(const char* op, const Args& args) {
  using enum Batching;
  const bool is_nt = args.layout == GemmLayout::nt;
  const bool along_k = args.grouping == Grouping::k_contiguous;
  if (!is_nt && args.layout != (along_k ? GemmLayout::tn : GemmLayout::nn)) {
    constexpr std::array kNames = {"nt", "nn", "tn", "tt"};
    throw Error(std::string(op) + ": this grouping needs the layout nt or " + (along_k ? "tn" : "nn") +
                ", got " + kNames.at(static_cast<size_t>(args.layout)));
  }
  const Axes rows = args.grouping == Grouping::m_masked ? kBatched : kPlain;
  const Axes terms = is_nt ? kPlain : kTransposed;
  Description call = along_k ? describe_tensors(op, args, terms, terms, kBatched)
                             : describe_tensors(op, args, rows, is_nt ? kBatched : kBatchedTransposed, rows);
  const std::array batchings = {m_contiguous, m_psum, m_masked, is_nt ? k_packed : k_contiguous, ragged};
  call.batching = batchings.at(static_cast<size_t>(args.grouping));
  call.groups = args.groups;
  call.align = args.align;
  return call;
}

template <class Args>
Description describe_einsum(const char* op, const Args& args) {
  constexpr std::array<std::array<Axes, 3>, 4> kAxes = {{
      {kBatched, kBatched, kPlain},
      {kInterleaved, kBatched, kInterleaved},
      {kInterleaved, kBatchedTransposed, kInterleaved},
      {kInterleavedTransposed, kInterleavedTransposed, kBatched},
  }};
  const auto [a, b, d] = kAxes.at(static_cast<size_t>(args.expr));
  Description call = describe_tensors(op, args, a, b, d);
  if (args.expr == EinsumExpr::bmk_bnk_mn) call.batching = Batching::summed;
  return call;
}

Description describe_prenorm(const HcPrenormGemmArgs& args) {
  Description call = describe_tensors("hc_prenorm_gemm", args, kPlain, kPlain, kBatched);
  call.batching = Batching::k_splits;
  call.tf32 = true;
  return call;
}

bool groups_terms(const Description& call) {
  return call.batching == Batching::k_contiguous || call.batching == Batching::k_packed;
}

int64_t block_within(int64_t block, int64_t extent) {
  return std::max<int64_t>(block == 0 ? extent : std::min(block, extent), 1);
}

void check_scales(const Description& call, const char* name, const Operand& operand, int64_t rows) {
  const Checks checks(call.op);
  for (const int64_t block : {operand.block_rows, operand.block_terms})
    checks.that(block >= 0, "a block's extent must be at least 0", static_cast<double>(block));
  // Along an empty axis, a block of the whole extent may have its one scale or none.
  const auto count = [](int64_t extent, int64_t block) {
    if (extent == 0) return block == 0 ? kAny : 0;
    return (extent - 1) / block_within(block, extent) + 1;
  };
  const int64_t term_blocks = groups_terms(call) ? kAny : count(call.k(), operand.block_terms);
  const int64_t row_blocks = count(rows, operand.block_rows);
  const DTypes dtypes = operand.values.dtype == DType::i8 ? DTypes{DType::f32}
                        : call.is_dense                   ? kDenseScales
                                                          : kScales;
  if (!call.swizzled)
    return checks.tensor(name, operand.scales, dtypes, operand.axes.shape(call.g(), row_blocks, term_blocks));
  const auto padded = [](int64_t blocks, int64_t tile) {
    return blocks == kAny ? kAny : (blocks + tile - 1) / tile * tile;
  };
  checks.tensor(name, operand.scales, dtypes, {padded(row_blocks, 128), padded(term_blocks, 4)});
  if (!operand.scales.is_dense())
    throw Error(std::string(call.op) + ": a swizzled " + name + " must be dense");
}

void check_epilogue(const Description& call) {
  const Checks checks(call.op);
  const auto reject = [&](const char* rule) { throw Error(std::string(call.op) + ": " + rule); };
  const Epilogue& epilogue = call.epilogue;
  for (const float factor : {epilogue.alpha, epilogue.beta})
    checks.that(std::isfinite(factor), "alpha and beta must be finite", factor);
  if (call.head_width() > 0 && (epilogue.activation || epilogue.bias.present()))
    reject("a gapped output takes no bias or activation");
  if (epilogue.bias.present()) {
    checks.tensor("bias", epilogue.bias, kFloats,
                  call.is_dense ? std::vector{call.n()} : std::vector{call.g(), call.n()});
  }
  if (!epilogue.activation) {
    if (epilogue.aux.present() || epilogue.is_gradient) reject("aux and a gradient need an activation");
    return;
  }
  epilogue.activation->check(call.op);
  if (epilogue.is_gradient) {
    checks.like("aux", epilogue.aux, call.d);
    const int64_t cols = call.d.shape[call.d_axes.col];
    checks.that(!call.is_gated() || cols % 2 == 0, "the gradient of a gated kind must have an even width",
                static_cast<double>(cols));
  } else if (epilogue.aux.present()) {
    checks.tensor("aux", epilogue.aux, {call.d.dtype}, call.d_axes.shape(call.g(), call.m(), call.n()));
  }
}

void check_groups(const Description& call) {
  const Checks checks(call.op);
  const bool has_ids = call.batching == Batching::m_contiguous;
  const char* per_group = call.batching == Batching::m_psum ? "group_ends" : "group_sizes";
  checks.that(call.g() >= 1, "there must be at least one group", static_cast<double>(call.g()));
  checks.tensor(has_ids ? "group_ids" : per_group, call.groups, {DType::i32},
                {has_ids ? call.m() : call.g()});
  checks.that(call.align >= 1, "align must be at least 1", static_cast<double>(call.align));
  if (call.c.present() && !groups_terms(call))
    throw Error(std::string(call.op) + ": only the grouping k_contiguous takes c");
}

void check_gaps(const Description& call) {
  const Checks checks(call.op);
  for (const int64_t width : {call.gaps.left, call.gaps.mid, call.gaps.right})
    checks.that(width >= 0 && width <= int64_t{1} << 36, "a head's widths must be from 0 to 2^36",
                static_cast<double>(width));
  if (call.head_width() == 0)
    return checks.that(call.gaps.mid == 0, "head_mid must be 0 without head_left or head_right",
                       static_cast<double>(call.gaps.mid));
  checks.that(call.n() % call.head_width() == 0, "head_left + head_right must divide n",
              static_cast<double>(call.head_width()));
  checks.tensor("d", call.d, kFloats, {kAny, call.n() + call.n() / call.head_width() * call.gaps.mid});
  if (call.c.present() && call.gaps.mid > 0)
    throw Error(std::string(call.op) + ": a gapped output takes no c");
}

void check_call(const Description& call) {
  const Checks checks(call.op);
  const bool is_prenorm = call.batching == Batching::k_splits;
  const bool has_integers = call.a.values.dtype == DType::i8;
  const DTypes& codes = call.is_dense ? kDenseCodes : kCodes;
  const DTypes a_dtypes = is_prenorm ? DTypes{DType::bf16} : call.is_scaled ? codes : kFloats;
  const DTypes b_dtypes =
      call.is_scaled && !has_integers ? kCodes : DTypes{is_prenorm ? DType::f32 : call.a.values.dtype};
  checks.tensor("d", call.d, is_prenorm ? DTypes{DType::f32} : kFloats, call.d_axes.shape(kAny, kAny, kAny));
  if (call.batching == Batching::k_packed) {
    checks.tensor("a", call.a.values, a_dtypes, {call.m() * call.k()});
    checks.tensor("b", call.b.values, b_dtypes, {call.n() * call.k()});
  } else {
    const int64_t a_batches = call.b.values.present() ? call.g() : kAny;
    checks.tensor("a", call.a.values, a_dtypes, call.a.axes.shape(a_batches, call.m(), kAny));
    checks.tensor("b", call.b.values, b_dtypes, call.b.axes.shape(call.g(), call.n(), call.k()));
  }
  if (call.c.present())
    checks.tensor("c", call.c, {call.d.dtype}, call.d_axes.shape(call.g(), call.m(), call.n()));
  if (call.a_zero.present()) {
    if (!has_integers) throw Error(std::string(call.op) + ": only i8 operands take a_zero");
    checks.tensor("a_zero", call.a_zero, {DType::i32}, {call.m()});
  }
  if (call.is_scaled) {
    check_scales(call, "a_scale", call.a, call.m());
    check_scales(call, "b_scale", call.b, call.n());
  }
  if (call.batching != Batching::whole && call.batching != Batching::summed && !is_prenorm)
    check_groups(call);
  check_gaps(call);
  check_epilogue(call);
}

Factor factor_of(const Description& call, const Operand& operand, int64_t rows) {
  Factor factor = {.values = operand.axes.stack(operand.values),
                   .scales = operand.axes.stack(operand.scales),
                   .block_rows = block_within(operand.block_rows, rows),
                   .block_terms = block_within(operand.block_terms, call.k())};
  if (call.swizzled) {
    factor.is_swizzled = true;
    factor.scales = {.data = operand.scales.data,
                     .dtype = operand.scales.dtype,
                     .rows = (rows + factor.block_rows - 1) / factor.block_rows,
                     .cols = (call.k() + factor.block_terms - 1) / factor.block_terms,
                     .row_stride = operand.scales.shape[1]};
  }
  if (call.batching == Batching::k_packed)
    factor.values = {operand.values.data,      operand.values.dtype, rows, call.k(), 0, 0,
                     operand.values.strides[0]};
  return factor;
}

Stack bias_of(const TensorView& bias) {
  if (!bias.present()) return {};
  const int last = bias.rank - 1;
  return {bias.data, bias.dtype, 1, bias.shape[last], last > 0 ? bias.strides[0] : 0, 0, bias.strides[last]};
}

Product product_of(const Description& call) {
  const Epilogue& epilogue = call.epilogue;
  return {.a = factor_of(call, call.a, call.m()),
          .b = factor_of(call, call.b, call.n()),
          .c = epilogue.beta != 0 ? call.d_axes.stack(call.c) : Stack{},
          .d = call.d_axes.stack(call.d),
          .g = call.g(),
          .m = call.m(),
          .n = call.n(),
          .k = call.k(),
          .batching = call.batching,
          .groups = static_cast<const int32_t*>(call.groups.data),
          .groups_stride = call.groups.strides[0],
          .align = call.align,
          .gaps = call.gaps.mid > 0 ? call.gaps : HeadGaps{},
          .is_scaled = call.is_scaled,
          .tf32 = call.tf32,
          .zeros = Axes{-1, 0, -1}.stack(call.a_zero),
          .alpha = epilogue.alpha,
          .beta = epilogue.beta,
          .bias = bias_of(epilogue.bias),
          .aux = call.d_axes.stack(epilogue.aux),
          .finish = !epilogue.activation   ? Finish::none
                    : epilogue.is_gradient ? Finish::gradient
                                           : Finish::activate,
          .activation = epilogue.activation.value_or(Activation{})};
}

Description describe(const GemmArgs& args) { return describe_dense("gemm", args); }
Description describe(const ScaledGemmArgs& args) { return describe_dense("scaled_gemm", args); }
Description describe(const GroupedGemmArgs& args) { return describe_grouped("grouped_gemm", args); }
Description describe(const ScaledGroupedGemmArgs& args) {
  return describe_grouped("scaled_grouped_gemm", args);
}
Description describe(const EinsumArgs& args) { return describe_einsum("einsum", args); }
Description describe(const ScaledEinsumArgs& args) { return describe_einsum("scaled_einsum", args); }

}  // namespace

void GemmArgs::check() const { check_call(describe(*this)); }
void ScaledGemmArgs::check() const { check_call(describe(*this)); }
void GroupedGemmArgs::check() const { check_call(describe(*this)); }
void ScaledGroupedGemmArgs::check() const { check_call(describe(*this)); }
void EinsumArgs::check() const { check_call(describe(*this)); }
void ScaledEinsumArgs::check() const { check_call(describe(*this)); }

void HcPrenormGemmArgs::check() const {
  const Description call = describe_prenorm(*this);
  check_call(call);
  const Checks checks(call.op);
  checks.that(call.g() >= 1, "there must be at least one split", static_cast<double>(call.g()));
  checks.tensor("sqr_sum", sqr_sum, {DType::f32}, {call.g(), call.m()});
}

Product lower(const GemmArgs& args) { return product_of(describe(args)); }
Product lower(const ScaledGemmArgs& args) { return product_of(describe(args)); }
Product lower(const GroupedGemmArgs& args) { return product_of(describe(args)); }
Product lower(const ScaledGroupedGemmArgs& args) { return product_of(describe(args)); }
Product lower(const EinsumArgs& args) { return product_of(describe(args)); }
Product lower(const ScaledEinsumArgs& args) { return product_of(describe(args)); }

Product lower(const HcPrenormGemmArgs& args) {
  Product product = product_of(describe_prenorm(args));
  product.squares = Axes{0, 1, -1}.stack(args.sqr_sum);
  return product;
}

}  // namespace karat::kernels
