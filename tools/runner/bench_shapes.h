// Benchmarks in the shapes of language models' layers.
#pragma once

#include "tools/runner/bench.h"

namespace karat {

/// Each kind of layer of several published models, at 1 to 4096 tokens.
std::vector<Benchmark> model_benchmarks();

/// `count` of each kind of layer, from made-up models of the usual proportions.
std::vector<Benchmark> random_benchmarks(int64_t count, uint64_t seed);

}  // namespace karat
