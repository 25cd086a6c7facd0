// getrf and geqrf: their dims, tensors and cases.
#include "reference/ops/linalg/linalg.h"

namespace karat {
namespace {

using namespace linalg;

/// The input `a` and the output of its shape.
TensorSpecs matrix_tensors(const Case& c, const std::string& factors) {
  const DimExprs shape = c.is("layout", "col") ? DimExprs{c.dim("batch"), c.dim("n"), c.dim("m")}
                                               : DimExprs{c.dim("batch"), c.dim("m"), c.dim("n")};
  TensorSpecs specs = {input("a", c.dtype("dtype"), shape), output(factors, c.dtype("dtype"), shape, {"a"})};
  specs[0].make = make_matrices;
  return specs;
}

DimExprs step_shape(const Case& c) { return {c.dim("batch"), min(c.dim("m"), c.dim("n"))}; }

double lu_flops(const Case& c) {
  const auto r = static_cast<double>(std::min(c["m"], c["n"]));
  const auto longer = static_cast<double>(std::max(c["m"], c["n"]));
  return static_cast<double>(c["batch"]) * r * r * (longer - r / 3) * (is_complex(c.dtype("dtype")) ? 4 : 1);
}

Names bench_cases() {
  Names lines = {"batch=10000 m=8 n=8",  "batch=10000 m=16 n=16",  "batch=10000 m=32 n=32",
                 "batch=2000 m=64 n=64", "batch=1000 m=128 n=128", "batch=256 m=256 n=256"};
  for (const char* dtype : {"f64", "c64", "c128"}) {
    lines.push_back(fmt::format("batch=10000 m=32 n=32 dtype={}", dtype));
    lines.push_back(fmt::format("batch=1000 m=128 n=128 dtype={}", dtype));
  }
  return lines;
}

/// What the two ops have in common. `factor_flops` scales LU's count.
Op declare_factorization(std::string name, std::string summary, const std::string& factors,
                         double factor_flops) {
  using enum DType;
  const std::string in_place = " " + factors + ".alias=a";
  Op op = {
      .name = std::move(name),
      .summary = std::move(summary),
      .params = {param::dim("batch").by_default(int64_t{1}), param::dim("m"), param::dim("n"),
                 param::dtype("dtype", {f32, f64, c64, c128}), param::choice("layout", {"col", "row"})},
      .flops = [=](const Case& c) { return factor_flops * lu_flops(c); },
      // Round-off decides the factors of a rank-deficient matrix, so no outside code could confirm such a
      // golden.
      .golden_cases = {"batch=2 m=0 n=3", "batch=3 m=1 n=1 dtype=c64 values=normal:1",
                       "batch=9 m=3 n=3 values=normal:2",
                       "batch=4 m=4 n=5 dtype=f64 layout=row values=normal:3",
                       "batch=3 m=5 n=2 dtype=c64 values=normal:4" + in_place,
                       "batch=2 m=6 n=6 dtype=c128 layout=row values=normal:5",
                       "m=35 n=34 values=dominant:6" + in_place, "batch=5 m=7 n=6 values=singular:7",
                       "batch=4 m=9 n=9 dtype=c64 values=permutation:8",
                       "batch=3 m=10 n=5 a.offset=1 a.strides=70,1,6 values=ill_conditioned:9",
                       "batch=3 m=4 n=4 dtype=f64 values=triangular:10", "batch=2 m=5 n=8 values=huge:11",
                       "batch=2 m=8 n=3 dtype=c128 values=tiny:12", "batch=12 m=4 n=3 values=special:13"},
      .verify_cases = {"batch=3 m=70 n=70 values=rank_deficient:1",
                       "batch=2 m=200 n=100 values=badly_scaled:2",
                       "batch=2 m=40 n=300 dtype=c64 layout=row values=singular:3" + in_place,
                       "m=600 n=20 dtype=f64 values=ill_conditioned:4", "batch=20 m=32 n=32 dtype=c128",
                       fmt::format("batch=3 m=20 n=20 a.strides=1100000000,20,1{}", in_place)},
      .bench_cases = bench_cases(),
      .model_cases = {{"Rigid-body mass matrices, 7 joints", "batch=65536 m=7 n=7"},
                      {"MIMO channels, 64 antennas and 16 users", "batch=3300 m=64 n=16 dtype=c64"},
                      {"Stiff chemistry Jacobians, 53 species", "batch=4096 m=54 n=54 dtype=f64" + in_place},
                      {"Glow invertible 1x1 convolutions", "batch=32 m=48 n=48 layout=row"}},
  };
  op.value_classes.insert(op.value_classes.end(), kMatrixClasses.begin(), kMatrixClasses.end());
  return op;
}

}  // namespace

Op declare_getrf() {
  Op op = declare_factorization("getrf", "Batched LU factorization with row pivoting", "lu", 1);
  op.check_params = [](const Case& c) {
    c.require(c["m"] <= INT32_MAX, "m must fit in the i32 pivots, got {}", c["m"]);
  };
  op.tensors = [](const Case& c) {
    TensorSpecs specs = matrix_tensors(c, "lu");
    specs.push_back(output("pivots", DType::i32, step_shape(c)));
    specs.push_back(output("info", DType::i32, {c.dim("batch")}));
    return specs;
  };
  op.reference = getrf;
  op.check_outputs = check_getrf;
  // A tie goes to the first row, and 3+3i outranks 5 though its modulus is smaller.
  op.golden_cases.emplace_back("m=3 n=2 a.data=1,-2,2,1,5,3");
  op.golden_cases.emplace_back("m=2 n=1 dtype=c64 a.data=3,3,5,0");
  // More matrices than a grid's y or z can count; `info` shows that each was reached.
  op.verify_cases.emplace_back("batch=65537 m=0 n=0");
  return op;
}

Op declare_geqrf() {
  Op op = declare_factorization("geqrf", "Batched Householder QR factorization in packed form", "qr", 2);
  op.tensors = [](const Case& c) {
    TensorSpecs specs = matrix_tensors(c, "qr");
    specs.push_back(output("tau", c.dtype("dtype"), step_shape(c)));
    return specs;
  };
  op.reference = geqrf;
  op.check_outputs = check_geqrf;
  // More matrices than a grid's y or z can count.
  op.verify_cases.emplace_back("batch=65537 m=1 n=1 dtype=c64 values=integers:5");
  return op;
}

}  // namespace karat
