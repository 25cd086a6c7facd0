// What the GPU backends declare, which karat itself reads only once it has found a GPU.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <span>

#include "karat/backend.h"
#include "reference/core/filter.h"
#include "reference/model/tolerances.h"
#include "reference/ops/catalogue.h"
#include "tools/harness/paths.h"

namespace karat {
namespace {

TEST(GpuBackends, DeclareValidDomainsAndAllowances) {
  for (const char* name : {"libkarat_cuda.so", "libkarat_vendor.so"}) {
    void* library = dlopen((install_root() / "lib" / name).c_str(), RTLD_LAZY);
    ASSERT_NE(library, nullptr) << dlerror();
    const auto get = reinterpret_cast<decltype(&karat_get_backend)>(dlsym(library, "karat_get_backend"));
    const karat_backend& backend = *get();
    ASSERT_GT(backend.num_kernels, 0);
    for (const karat_kernel& kernel : std::span(backend.kernels, backend.num_kernels)) {
      SCOPED_TRACE(std::string(name) + ": " + kernel.op + " / " + kernel.name);
      EXPECT_NO_THROW(Filter::parse_domain(kernel.where).check_keys({&find_op(kernel.op)}));
      EXPECT_NO_THROW(Allowances::parse(kernel.allow != nullptr ? kernel.allow : ""));
    }
  }
}

}  // namespace
}  // namespace karat
