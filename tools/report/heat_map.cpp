#include "tools/report/heat_map.h"

#include "reference/check/compare.h"

namespace karat {
namespace {

constexpr int64_t kMostRows = 64;
constexpr int64_t kMostCols = 96;

/// A power of two, so that the edges of cells fall on those of a kernel's tiles.
int64_t cell_size(int64_t extent, int64_t most_cells) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(ceil_div(extent, most_cells))));
}

/// Applies the checker's own rule to some entries of an output.
Comparison compare_entries(const Expectation& expected, const Tensor& actual, const Tolerance& tolerance,
                           const std::vector<int64_t>& entries) {
  const auto count = std::ssize(entries);
  Expectation part = {.dtype = scalar_dtype(expected.dtype),
                      .shape = {count},
                      .kind = expected.kind,
                      .overflow = expected.overflow};
  Tensor got(part.dtype, part.shape);
  const bool is_bounded = expected.kind == Expectation::Kind::bounded;
  if (is_bounded) {
    part.make_bounded();
  } else {
    part.bits = got;
  }
  for (int64_t i = 0; i < count; ++i) {
    got.set_code(i, actual.code(expected.position(entries[i])));
    if (is_bounded) {
      part.value[i] = expected.value[entries[i]];
      part.bound[i] = expected.bound[entries[i]];
    } else {
      part.bits.set_code(i, expected.bits.code(entries[i]));
    }
  }
  return compare(part, got, tolerance);
}

char level_of(const Comparison& cell) {
  if (cell.compared == 0) return HeatMap::kNotCompared;
  const auto& limits = HeatMap::kLimits;
  return static_cast<char>('0' +
                           (std::lower_bound(limits.begin(), limits.end(), cell.worst_use) - limits.begin()));
}

HeatMap draw(const Expectation& expected, const Tensor& actual, const Tolerance& tolerance) {
  HeatMap map = {.shape = format_shape(expected.shape), .sampled = expected.is_sampled()};
  map.cols = map.sampled ? std::ssize(expected.sampled_cols) : expected.cols();
  map.rows = expected.size() / map.cols;
  map.cell_rows = cell_size(map.rows, kMostRows);
  map.cell_cols = cell_size(map.cols, kMostCols);
  std::vector<int64_t> entries;
  for (int64_t top = 0; top < map.rows; top += map.cell_rows) {
    std::string& line = map.cells.emplace_back();
    for (int64_t left = 0; left < map.cols; left += map.cell_cols) {
      entries.clear();
      for (int64_t row = top; row < std::min(top + map.cell_rows, map.rows); ++row) {
        for (int64_t col = left; col < std::min(left + map.cell_cols, map.cols); ++col) {
          if (expected.state_at(row * map.cols + col) == State::checked)
            entries.push_back(row * map.cols + col);
        }
      }
      line += level_of(compare_entries(expected, actual, tolerance, entries));
    }
  }
  return map;
}

}  // namespace

std::optional<HeatMap> make_heat_map(const Case& c, const Expected& expected, const Tensors& outputs,
                                     const Model& model) {
  const std::string* chosen = nullptr;
  std::pair<int64_t, double> worst = {-1, 0};
  for (const auto& [name, actual] : outputs) {
    const Comparison whole = compare(expected.at(name), actual, model.tolerances[actual.dtype()]);
    if (whole.compared == 0 || std::pair(whole.wrong, whole.worst_use) <= worst) continue;
    worst = {whole.wrong, whole.worst_use};
    chosen = &name;
  }
  if (chosen == nullptr) return std::nullopt;
  const Tensor& actual = outputs.at(*chosen);
  HeatMap map = draw(expected.at(*chosen), actual, model.tolerances[actual.dtype()]);
  map.case_line = c.line();
  map.tensor = *chosen;
  return map;
}

}  // namespace karat
