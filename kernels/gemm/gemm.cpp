// Argument checks and kernel choice of gemm.
#include "karat/gemm.h"

#include "common/checks.h"
#include "gemm/kernels.h"
#include "karat/call.h"

namespace karat::kernels {

void GemmArgs::check() const {
  using Shape = std::vector<int64_t>;
  const Checks checks("gemm");
  checks.tensor("d", d, kFloats, {kAny, kAny});
  checks.tensor("a", a, kFloats, a_has_k_last() ? Shape{m(), kAny} : Shape{kAny, m()});
  checks.tensor("b", b, {a.dtype}, b_has_k_last() ? Shape{n(), k()} : Shape{k(), n()});
  if (c.present()) checks.like("c", c, d);
}

GemmArgs GemmArgs::from(const Call& call) {
  return {.a = call.tensor("a"),
          .b = call.tensor("b"),
          .c = call.tensor("c"),
          .d = call.tensor("d"),
          .layout = call.choice<GemmLayout>("layout", {"nt", "nn", "tn", "tt"})};
}

Kernels<GemmArgs> GemmArgs::kernels() {
  static constexpr Kernel<GemmArgs> kKernels[] = {
#ifdef KARAT_HOPPER
      {.name = "hopper",
       .run = run_hopper_gemm,
       .declines = hopper_gemm_declines,
       .where = "dtype=f16,bf16 strides=any align=1 alias=true empty=false "
                "a.strides=padded a.align=16 b.strides=padded b.align=16"},
#endif
      {.name = "portable", .run = run_portable_gemm},
  };
  return kKernels;
}

}  // namespace karat::kernels
