// moe_permute groups the routes, token * k + choice, by expert, and pads each group to a multiple of
// `align`.
//
// Unless it is `stable`, the order within a group is the kernel's choice, and `row_of` and `y` follow from
// it.
#include "reference/ops/moe/moe.h"
#include "reference/ops/moved_data.h"

namespace karat {
namespace {

struct Groups {
  Indices sizes, offsets;

  Groups(const Case& c, const Tensor& ids) : sizes(c["e"]), offsets(1) {
    for (int64_t route = 0; route < ids.size(); ++route) {
      if (index_at(ids, route) >= 0) ++sizes[index_at(ids, route)];
    }
    const int64_t align = c["align"];
    for (const int64_t size : sizes) offsets.push_back(offsets.back() + round_up(size, align));
  }
};

/// The outputs that depend on which row each route has. Its elements get `state`.
void expect_rows(const Case& c, const Tensors& inputs, const Indices& row_of, State state,
                 Expected& expected) {
  Expectation& rows = expected.at("row_of");
  rows.make_exact();
  rows.add_states();
  for (int64_t route = 0; route < std::ssize(row_of); ++route) {
    set_index(rows.bits, route, row_of[route]);
    if (row_of[route] >= 0) rows.state[route] = state;
  }
  if (!expected.contains("y")) return;
  Expectation& y = expected.at("y");
  y.make_copied();
  y.add_states(State::unspecified);
  const Tensor& x = inputs.at("x");
  const int64_t n = c["n"], k = c["k"];
  parallel_for(std::ssize(row_of), n, [&](int64_t route) {
    if (row_of[route] < 0) return;
    copy_elements(y.bits, row_of[route] * n, x, route / k * n, n);
    std::fill_n(y.state.data() + row_of[route] * n, n, state);
  });
}

}  // namespace

void moe_permute_reference(const Case& c, const Tensors& inputs, const Model& /*model*/, Expected& expected) {
  const Tensor& ids = inputs.at("ids");
  const Groups groups(c, ids);
  const int64_t align = c["align"];
  const State chosen = c.flag("stable") ? State::checked : State::written;
  Tensor& offsets = expected.at("offsets").make_exact();
  Expectation &order = expected.at("order"), &block_expert = expected.at("block_expert");
  for (Expectation* each : {&order, &block_expert}) {
    each->make_exact();
    each->add_states(State::unspecified);
  }
  for (int64_t expert = 0; expert < std::ssize(groups.sizes); ++expert) {
    set_index(offsets, expert + 1, groups.offsets[expert + 1]);
    for (int64_t row = groups.offsets[expert]; row < groups.offsets[expert + 1]; ++row) {
      set_index(order.bits, row, ids.size());
      set_index(block_expert.bits, row / align, expert);
      order.state[row] = block_expert.state[row / align] = State::checked;
    }
  }
  Indices next = groups.offsets, row_of(ids.size(), -1);
  for (int64_t route = 0; route < ids.size(); ++route) {
    if (index_at(ids, route) < 0) continue;
    row_of[route] = next[index_at(ids, route)]++;
    set_index(order.bits, row_of[route], route);
    order.state[row_of[route]] = chosen;
  }
  expect_rows(c, inputs, row_of, chosen, expected);
}

Objection check_permutation(const Case& c, const Tensors& inputs, const Tensors& outputs,
                            const Model& model) {
  if (c.flag("stable")) return std::nullopt;
  if (!outputs.contains("order")) {
    const bool needs_it = outputs.contains("row_of") || outputs.contains("y");
    return needs_it ? Objection("row_of and y are judged by order, which is missing") : std::nullopt;
  }
  const Tensor &ids = inputs.at("ids"), &order = outputs.at("order");
  const Groups groups(c, ids);
  Indices row_of(ids.size(), -1);
  for (int64_t expert = 0; expert < std::ssize(groups.sizes); ++expert) {
    for (int64_t row = groups.offsets[expert]; row < groups.offsets[expert] + groups.sizes[expert]; ++row) {
      const int64_t route = index_at(order, row);
      if (route < 0 || route >= ids.size() || index_at(ids, route) != expert)
        return fmt::format("order[{}] must be a route to expert {}, got {}", row, expert, route);
      if (row_of[route] >= 0)
        return fmt::format("order[{}] and order[{}] are both route {}", row_of[route], row, route);
      row_of[route] = row;
    }
  }
  Expected given_choice;
  for (const TensorSpec& spec : c.tensors()) {
    if (spec.name == "row_of" || spec.name == "y")
      given_choice[spec.name] = {.dtype = spec.dtype, .shape = spec.shape};
  }
  expect_rows(c, inputs, row_of, State::checked, given_choice);
  for (const auto& [name, expectation] : given_choice) {
    if (!outputs.contains(name)) continue;
    if (Objection wrong = check_given_choice(name, expectation, outputs.at(name), model)) return wrong;
  }
  return std::nullopt;
}

}  // namespace karat
