#include "tools/emulator/races/racy_values.h"

#include <algorithm>
#include <span>

#include "tools/emulator/decode/draft.h"
#include "tools/emulator/machine/memory.h"
#include "tools/emulator/machine/state.h"

namespace karat::emulator {
namespace {

// Steps that write no register have an effect too.
constexpr std::string_view kWithEffect[] = {"atom", "bar", "barrier", "mbarrier"};
constexpr std::string_view kBranches[] = {"bra"};
constexpr std::string_view kComparisons[] = {"set", "setp", "slct", "testp"};
constexpr std::string_view kAcrossLanes[] = {"ldmatrix", "match", "mma",   "movmatrix", "redux",
                                             "shfl",     "vote",  "wgmma", "wmma"};

std::span<const Program::OperandUse> uses_of(const Warp& warp, const Step& step) {
  const Program& program = warp.block.grid.program;
  return std::span(program.operand_uses).subspan(step.operands - program.operands.data(), step.operand_count);
}

bool is_among(const Warp& warp, const Step& step, std::span<const std::string_view> opcodes) {
  return std::ranges::count(opcodes, warp.block.grid.program.origins[step.origin].instruction->opcode) > 0;
}

bool has_effect(const Warp& warp, const Step& step) {
  return std::ranges::none_of(uses_of(warp, step), &Program::OperandUse::writes) ||
         is_among(warp, step, kWithEffect);
}

bool stores_for_others(const Warp& warp, const Step& step) {
  const ptx::Instruction& instruction = *warp.block.grid.program.origins[step.origin].instruction;
  return instruction.opcode == "st" &&
         std::ranges::none_of(instruction.modifiers, [](std::string_view space) {
           return space == "local" || space.starts_with("param");
         });
}

/// Where the ways from a branch meet again, if all of them go forward and only compute, as in `tanhf`. Else
/// null.
const Step* end_of_pure_choice(const Warp& warp, const Step& branch) {
  const Step* end = &branch + 1;
  for (const Step* step = &branch; step < end; ++step) {
    if (is_among(warp, *step, kBranches)) {
      const int distance = step->options<Jump>().distance;
      if (distance <= 0) return nullptr;
      end = std::max(end, step + distance);
    } else if (has_effect(warp, *step)) {
      return nullptr;
    }
  }
  return end;
}

}  // namespace

void RacyValues::Taint::join(const Taint& other, LaneMask among) {
  const LaneMask joined = lanes | (other.lanes & among);
  if (lanes == 0) *this = other;
  lanes = joined;
}

void RacyValues::Taint::report(const Warp& warp) const {
  report_race(warp, access, lane, conflict,
              load == Load::global ? "global memory" : "volatile shared memory");
}

void RacyValues::add(Warp& warp, const Step& step, const Access& access, int lane, const Conflict& conflict,
                     Load load) {
  const Taint taint{is_among(warp, step, kAcrossLanes) ? kAllLanes : kLaneBits[lane], access, lane, conflict,
                    load};
  if (has_effect(warp, step)) taint.report(warp);
  const auto uses = uses_of(warp, step);
  for (size_t i = 0; i < uses.size(); ++i) {
    if (uses[i].writes) registers_[step.operands[i]].join(taint, kAllLanes);
  }
  warp.choose_again();
}

void RacyValues::follow(const Warp& warp, const Step& step, LaneMask active, LaneMask lanes) {
  Taint taint;
  const auto join = [&](Slot slot, LaneMask among) {
    if (const auto found = registers_.find(slot); found != registers_.end()) taint.join(found->second, among);
  };
  join(step.guard, active);
  const auto uses = uses_of(warp, step);
  for (size_t i = 0; i < uses.size(); ++i) {
    if (uses[i].reads) join(step.operands[i], lanes);
  }
  if (&step < end_of_choice_) {
    taint.join(choice_, active);
  } else {
    choice_.lanes &= ~active;
    if (choice_.lanes == 0) end_of_choice_ = nullptr;
  }
  if (taint.lanes != 0 && taint.load == Load::volatile_shared) {
    if (stores_for_others(warp, step)) taint.report(warp);
    if (is_among(warp, step, kComparisons)) {
      std::erase_if(registers_, [](const auto& entry) { return entry.second.load == Load::volatile_shared; });
      taint = {};
    }
  } else if (taint.lanes != 0 && has_effect(warp, step)) {
    const Step* end = is_among(warp, step, kBranches) ? end_of_pure_choice(warp, step) : nullptr;
    if (end == nullptr) taint.report(warp);
    choice_.join(taint, kAllLanes);
    end_of_choice_ = std::max(end_of_choice_, end);
  }
  if (taint.lanes != 0 && is_among(warp, step, kAcrossLanes)) taint.lanes = active;
  for (size_t i = 0; i < uses.size(); ++i) {
    if (!uses[i].writes) continue;
    Taint& target = registers_[step.operands[i]];
    target.lanes &= ~lanes;
    target.join(taint, kAllLanes);
    if (target.lanes == 0) registers_.erase(step.operands[i]);
  }
}

}  // namespace karat::emulator
