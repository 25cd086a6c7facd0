// What a large case costs the fuzzer, where the sizes of its tensors do not say.
#pragma once

#include "reference/core/case.h"

namespace karat {

/// Op::work for a reference that takes the product of `dims` in terms, each as dear as an element.
inline double work_of_terms(const Case& c, std::initializer_list<const char*> dims) {
  double work = 128;
  for (const char* dim : dims) work *= static_cast<double>(c[dim]);
  return work;
}

}  // namespace karat
