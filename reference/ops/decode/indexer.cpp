#include "reference/ops/decode/indexer.h"

#include "reference/core/random.h"
#include "reference/ops/gemm/product.h"

namespace karat {
namespace {

/// A task multiplies up to this many heads, of one or more rows, by this many keys.
constexpr int64_t kTaskHeads = 256;
constexpr int64_t kTaskKeys = 2048;

double square(double x) { return x * x; }

/// Vectors with what a bound and a noise model need of them.
struct Factor : Panel {
  Array<double> squares;
  std::vector<uint8_t> is_integer;

  void prepare(const Vectors& vectors, const Indices& wanted) {
    load(vectors, wanted);
    squares.resize(sizes.size());
    std::transform(sizes.begin(), sizes.end(), squares.begin(), square);
    is_integer.resize(count());
    for (int64_t i = 0; i < count(); ++i) {
      const double* vector = values.data() + i * width;
      is_integer[i] =
          std::all_of(vector, vector + width, [](double x) { return x == std::trunc(x); }) ? 1 : 0;
    }
  }
};

/// Some rows of one sequence against a tile of its keys at a time.
class Scorer {
 public:
  Scorer(const Indexer& indexer, const Model& model, const Indices& rows)
      : indexer_(indexer),
        model_(model),
        heads_(indexer.weights.shape()[1]),
        width_(indexer.q.shape().back()),
        dot_error_(model.sum_of_products(DType::e4m3, DType::f32, width_)),
        // Unfused code rounds the dot products, their products with the weights, and the sum.
        narrow_(3 * model.narrow_unit(step_dtype(DType::e4m3))),
        rounding_(model.sum(heads_) + 2 * model.unit() + narrow_),
        underflow_(model.underflow() + model.narrow_underflow(step_dtype(DType::e4m3))),
        first_row_(rows.front()) {
    Indices heads;
    for (const int64_t row : rows) {
      for (int64_t i = row * heads_; i < (row + 1) * heads_; ++i) {
        heads.push_back(i);
        weights_.push_back(indexer.weights[i]);
      }
    }
    q_.prepare(Vectors::in(indexer.q, 0, width_, width_), heads);
  }

  void multiply(const Indices& keys) {
    scales_.resize(keys.size());
    const auto read = [&](int64_t j, double* values) {
      scales_[j - keys.front()] = indexer_.read_key(first_row_, j, values);
      return 1.0;
    };
    keys_.prepare({.dtype = DType::e4m3, .width = width_, .read = read}, keys);
    const auto product = [&](const Array<double>& of_keys, const Array<double>& of_q, Array<double>& result) {
      result.resize(keys_.count() * q_.count());
      multiply_nt(of_keys.data(), of_q.data(), result.data(), keys_.count(), q_.count(), width_);
    };
    product(keys_.values, q_.values, dots_);
    product(keys_.sizes, q_.sizes, sizes_);
    if (indexer_.wants_noise_model) product(keys_.squares, q_.squares, squares_);
  }

  /// Both indices count from the first that was given.
  [[nodiscard]] Noisy score(int64_t row, int64_t key) const {
    double sum = 0, carried = 0, magnitude = 0, variance = 0;
    double all_weights = 0, all_dots = 0;
    for (int64_t h = row * heads_, at = key * q_.count() + h; h < (row + 1) * heads_; ++h, ++at) {
      const bool is_exact =
          q_.is_integer[h] != 0 && keys_.is_integer[key] != 0 && sizes_[at] <= dot_error_.exact_limit;
      const double error = is_exact ? 0 : dot_error_.bound * sizes_[at];
      const double dot = std::max(dots_[at], 0.0);
      // A head that is negative beyond doubt adds exactly 0.
      const double most = std::max(dots_[at] + error, 0.0);
      const double weight = std::abs(weights_[h]);
      sum += weights_[h] * dot;
      carried += weight * std::min(error, most);
      magnitude += weight * most;
      all_weights += weight;
      all_dots += most;
      // Truncation shrinks every head, but under weights of both signs most of that acts as noise.
      if (indexer_.wants_noise_model && most > 0) {
        variance += square(weight) *
                    (square(dot_error_.sigma) * squares_[at] + square((dot_error_.drift + narrow_) * dot));
      }
    }
    // A kernel may apply the scale first, to the weights or to the dot products, or last.
    const double scale = std::abs(scales_[key]);
    const double intermediates = magnitude + all_weights + all_dots;
    if (model_.may_overflow(intermediates * std::max(scale, 1.0))) return {Estimate::unspecified()};
    if (magnitude == 0) return {};
    const double absolute =
        underflow_ * ((static_cast<double>(heads_) + 2 + all_dots) * (1 + scale) + intermediates);
    const double value = sum * scales_[key];
    return {{value, scale * (carried + rounding_ * magnitude) + absolute},
            dot_error_.drift * std::abs(value) + absolute,
            scale * std::sqrt(variance)};
  }

 private:
  const Indexer& indexer_;
  const Model& model_;
  int64_t heads_, width_;
  SumError dot_error_;
  double narrow_, rounding_, underflow_;
  int64_t first_row_;
  Factor q_, keys_;
  std::vector<double> weights_, scales_;
  Array<double> dots_, sizes_, squares_;  ///< [keys, rows * heads]
};

/// Every row, or the first and last few and one from every run in between.
Indices choose_rows(const Indexer& indexer, const Model& model) {
  constexpr int64_t kEdge = 4;
  const int64_t rows = indexer.weights.shape()[0];
  double cost = 0;
  for (int64_t row = 0; row < rows; ++row) cost += static_cast<double>(indexer.keys_of(row).size());
  cost *= static_cast<double>(indexer.q.size()) / static_cast<double>(rows);
  const auto run = static_cast<int64_t>(
      std::clamp(std::ceil(cost / model.sampling_threshold), 1.0, static_cast<double>(rows)));
  const Random random(rows);
  Indices chosen;
  for (int64_t i = 0; i < rows; ++i) {
    if (i < kEdge || i >= rows - kEdge || i % run == random.below(i / run, run)) chosen.push_back(i);
  }
  return chosen;
}

/// Rows outside a sample take their states from the sampled row before them. Where each row has its own
/// unspecified columns, every gap therefore starts with a row that is wholly unspecified.
Indices with_gaps_marked(const Indices& rows) {
  Indices marked;
  for (const int64_t row : rows) {
    if (!marked.empty() && marked.back() + 1 < row) marked.push_back(marked.back() + 1);
    marked.push_back(row);
  }
  return marked;
}

struct Task {
  Indices rows;
  Span keys;
};

std::vector<Task> make_tasks(const Indexer& indexer, const Indices& rows) {
  const int64_t most_rows =
      std::max<int64_t>(kTaskHeads / std::max<int64_t>(indexer.weights.shape()[1], 1), 1);
  std::vector<Task> tasks;
  for (auto row = rows.begin(); row != rows.end();) {
    const int64_t end = (*row / indexer.rows_per_sequence + 1) * indexer.rows_per_sequence;
    Indices block;
    while (row != rows.end() && *row < end && std::ssize(block) < most_rows) block.push_back(*row++);
    const Span keys = cover(block, indexer.keys_of);
    for (int64_t first = keys.begin; first < keys.end; first += kTaskKeys)
      tasks.push_back({block, {first, std::min(first + kTaskKeys, keys.end)}});
  }
  return tasks;
}

}  // namespace

void expect_logits(const Indexer& indexer, const Model& model, Expectation& logits) {
  if (logits.size() == 0) return logits.make_bounded();
  const int64_t cols = logits.cols();
  const Indices rows = choose_rows(indexer, model);
  const Indices listed = indexer.cleans ? rows : with_gaps_marked(rows);
  if (std::ssize(rows) < logits.shape[0]) {
    logits.sampled_rows = listed;
    logits.sampled_cols = index_range(0, cols);
  }
  logits.make_bounded();
  logits.add_states();
  if (indexer.wants_noise_model) logits.add_noise_model();
  const Noisy outside = {indexer.cleans ? Estimate{-kInfinity, 0} : Estimate::unspecified()};
  parallel_for(logits.size(), [&](int64_t i) { outside.store(logits, i); });

  const std::vector<Task> tasks = make_tasks(indexer, rows);
  parallel_for(std::ssize(tasks), kTaskHeads * kTaskKeys, [&](int64_t index) {
    const Task& task = tasks[index];
    Scorer scorer(indexer, model, task.rows);
    for_each_tile(task.keys, [&](const Indices& keys) {
      scorer.multiply(keys);
      for (int64_t i = 0; i < std::ssize(task.rows); ++i) {
        const Span window = indexer.keys_of(task.rows[i]);
        const int64_t entry_row =
            std::lower_bound(listed.begin(), listed.end(), task.rows[i]) - listed.begin();
        const int64_t entry_of_key_0 = entry_row * cols - (indexer.moves_left ? window.begin : 0);
        for (const int64_t j : keys) {
          if (window.contains(j)) scorer.score(i, j - keys.front()).store(logits, entry_of_key_0 + j);
        }
      }
    });
  });
}

}  // namespace karat
