// The ways to run a Product, and the kernels of an op that is made of products and other steps.
#pragma once

#include <vector>

#include "gemm/kernels.h"

namespace karat::kernels {

using pipeline::Splitting;

/// The kernels for one kind of cores.
struct Family {
  const char* (*declines)(const Product&);
  size_t (*workspace_bytes)(const Product&, const Launch&, Splitting);
  void (*run)(const Product&, const Launch&, Splitting);
};

#ifdef KARAT_HOPPER
inline constexpr Family kHopper = {pipeline::hopper_declines, pipeline::hopper_workspace_bytes,
                                   pipeline::run_hopper};
#endif
#ifndef KARAT_EMULATOR
inline constexpr Family kMma = {pipeline::mma::declines, pipeline::mma_workspace_bytes, pipeline::run_mma};
#endif
inline constexpr Family kOrdinaryCores = {
    [](const Product&) -> const char* { return nullptr; },
    [](const Product&, const Launch&, Splitting) { return size_t{0}; },
    [](const Product& product, const Launch& launch, Splitting) { run_portable(product, launch); }};

/// `Composition(args, launch)` lays out a call. Its members declines, workspace_bytes and run take a Family.
template <class Args, class Composition, const Family& kFamily>
constexpr Kernel<Args> composed(const char* name, const char* where) {
  return {.name = name,
          .run = [](const Args& args, const Launch& launch) { Composition(args, launch).run(kFamily); },
          .declines = [](const Args& args) { return Composition(args, {}).declines(kFamily); },
          .workspace_bytes =
              [](const Args& args, const Launch& launch) {
                return Composition(args, launch).workspace_bytes(kFamily);
              },
          .where = where};
}

/// `list`, and then one kernel for each family.
template <class Args, class Composition>
std::vector<Kernel<Args>> with_compositions(std::vector<Kernel<Args>> list) {
  [[maybe_unused]] const char* where = "dtype=f16,bf16 strides=any align=1";
#ifdef KARAT_HOPPER
  list.push_back(composed<Args, Composition, kHopper>("hopper", where));
#endif
#ifndef KARAT_EMULATOR
  list.push_back(composed<Args, Composition, kMma>("mma", where));
#endif
  list.push_back(composed<Args, Composition, kOrdinaryCores>("portable", kAnyCase));
  return list;
}

}  // namespace karat::kernels
