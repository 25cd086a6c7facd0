// Which lines of a result a reference computes when the whole costs too much.
#pragma once

#include "reference/core/case.h"
#include "reference/core/random.h"
#include "reference/core/tensor.h"

namespace karat {

/// It follows the case's seed, and the inputs themselves, since a user's have no seed.
Random sampling_stream(const Case& c, const Tensors& inputs);

/// One line in so many fits the model's threshold.
int64_t sampling_run(double cost, double affordable);

/// Of `count` lines: the first and last `edge`, and one at random from every `run` in between.
Indices sample_lines(int64_t count, int64_t run, int64_t edge, const Random& random);

}  // namespace karat
