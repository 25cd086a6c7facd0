// The instances of the Hopper backward that ship, for f16 and for bf16, and the passes that make up a call.
#include "attention/sm90_backward.cuh"

#include <numeric>

#include "attention/staging.cuh"

namespace karat::kernels::attention {
namespace {

struct PassShape {
  Pass pass;
  Shape shape;
};

template <DType kDType, PassShape... kPasses>
Recipe recipe() {
  int query_tile = 1;
  int dq_width = 0;
  for (const PassShape& one : {kPasses...}) {
    if (rows_are_keys(one.pass)) query_tile = std::lcm(query_tile, one.shape.columns);
    if (one.pass == Pass::all) dq_width = dq_channels(one.shape);
  }
  return {[](const Problem& problem, const BackwardTensors& tensors, const Launch& launch) {
            (launch_pass<kDType, kPasses.shape, kPasses.pass>(problem, tensors, launch), ...);
          },
          std::max(query_tile, kGroupRows), 2 * kGroupRows, std::max({kPasses.shape.channels...}), dq_width};
}

// On an H100 at length 4096, these two passes are 6% faster without turns.
constexpr Shape kFree64 = {.channels = 64,
                           .columns = 128,
                           .first_stages = 4,
                           .second_stages = 4,
                           .resident_stages = 2,
                           .takes_turns = false};

// Channels, columns, and the stages of the two streams. Registers limit the columns, and shared memory the
// stages.
constexpr PassShape kAll64 = {Pass::all, {64, 128, 3, 3}};
constexpr PassShape kAll96 = {Pass::all, {96, 64, 3, 3}};
constexpr PassShape kAll128 = {Pass::all, {128, 64, 3, 3}};
constexpr PassShape kDq64 = {Pass::dq, kFree64};
constexpr PassShape kDkDv64 = {Pass::dk_dv, kFree64};
constexpr PassShape kDq128 = {Pass::dq, {128, 128, 3, 2}};
constexpr PassShape kDkDv128 = {Pass::dk_dv, {128, 64, 4, 4}};
constexpr PassShape kDq192 = {Pass::dq, {192, 80, 2, 2, 128}};
constexpr PassShape kDkDv192 = {Pass::dk_dv, {192, 32, 4, 4, 128}};

// At 256 channels, the tests for a cap, slopes and chunks cost too little to deserve instances without them.
constexpr PassShape widest(Pass pass, int columns) {
  return {pass,
          {.channels = 256, .columns = columns, .first_stages = 2, .second_stages = 2, .modifies = true}};
}

// Registers do not reach for both kinds of extras.
constexpr PassShape kModifyingAll64 = {
    Pass::all, {.channels = 64, .columns = 128, .first_stages = 3, .second_stages = 3, .modifies = true}};
constexpr PassShape kPairsAll64 = {Pass::all,
                                   {.channels = 64,
                                    .columns = 128,
                                    .first_stages = 2,
                                    .second_stages = 2,
                                    .general = true,
                                    .modifies = false}};

constexpr PassShape general(Pass pass, int channels, int columns, int first_stages = 2) {
  return {pass,
          {.channels = channels,
           .columns = columns,
           .first_stages = first_stages,
           .second_stages = 2,
           .general = true}};
}

/// Whether clearing, adding to and rounding an f32 dq costs more than two further products. On an H100 it
/// does, by 17 to 45%, with few keys and a dq that L2 cannot hold.
bool prefers_two_passes(const Problem& problem, int channels) {
  const int64_t queries = int64_t{problem.queries.slots} * (problem.queries.thd ? 1 : problem.b);
  return problem.keys.longest <= (channels <= 96 ? 512 : 1024) && queries * problem.h >= 65536;
}

template <DType kDType>
Recipe recipe_for(const Problem& problem, bool in_one_pass) {
  const int channels = std::max(problem.d, problem.dvo);
  if (channels > 128 && !has_pair_inputs(problem)) {
    if (problem.d <= 192 && problem.dvo <= 128 && !has_modifiers(problem))
      return recipe<kDType, kDq192, kDkDv192>();
    return recipe<kDType, widest(Pass::dq, 48), widest(Pass::dk, 48), widest(Pass::dv, 80)>();
  }
  if (has_extras(problem)) {
    if (in_one_pass && channels <= 64 && !has_pair_inputs(problem)) return recipe<kDType, kModifyingAll64>();
    if (in_one_pass && channels <= 64 && !has_modifiers(problem)) return recipe<kDType, kPairsAll64>();
    if (in_one_pass) return recipe<kDType, general(Pass::all, 128, 64, 3)>();
    if (channels <= 128)
      return recipe<kDType, general(Pass::dq, 128, 64, 3), general(Pass::dk_dv, 128, 64, 3)>();
    return recipe<kDType, general(Pass::dq, 256, 32), general(Pass::dk, 256, 32),
                  general(Pass::dv, 256, 32)>();
  }
  in_one_pass = in_one_pass && !prefers_two_passes(problem, channels);
  if (channels <= 64) return in_one_pass ? recipe<kDType, kAll64>() : recipe<kDType, kDq64, kDkDv64>();
  if (channels <= 96 && in_one_pass) return recipe<kDType, kAll96>();
  return in_one_pass ? recipe<kDType, kAll128>() : recipe<kDType, kDq128, kDkDv128>();
}

}  // namespace

Recipe hopper_backward(const Problem& problem, bool in_one_pass) {
  return problem.q.dtype == DType::f16 ? recipe_for<DType::f16>(problem, in_one_pass)
                                       : recipe_for<DType::bf16>(problem, in_one_pass);
}

}  // namespace karat::kernels::attention
