#include "reference/ops/decode/indexer.h"

#include "reference/model/sampling.h"
#include "reference/ops/attention/attention_core.h"

namespace karat {
namespace {

/// A task multiplies up to this many heads, of one or more rows, by this many keys.
constexpr int64_t kTaskHeads = 128;
constexpr int64_t kTaskKeys = 2048;

/// Some rows of one sequence.
struct Queries {
  Panel q;          ///< a head to a row
  Doubles weights;  ///< [rows, heads]

  Queries(const Indexer& indexer, const Indices& rows) {
    const int64_t heads = indexer.weights.shape()[1];
    const int64_t width = indexer.q.shape().back();
    Lines of_weights = {rows, heads}, of_q = {.length = width};
    for (int64_t& start : of_weights.starts) start *= heads;
    of_weights.for_each([&](int64_t, int64_t head) { of_q.starts.push_back(head * width); });
    q = Panel(DType::e4m3, load(indexer.q, of_q));
    weights = load(indexer.weights, of_weights);
  }
};

/// Some keys, as that row sees them.
struct Keys {
  Panel codes;
  Doubles scales;

  Keys(const Indexer& indexer, int64_t row, const Indices& keys) : scales(std::ssize(keys), 1) {
    Doubles stored(scales.rows(), indexer.q.shape().back());
    for (int64_t j = 0; j < stored.rows(); ++j)
      scales(j) = indexer.read_key(row, keys[j], stored.data() + j * stored.cols());
    codes = Panel(DType::e4m3, std::move(stored));
  }
};

Estimates relu(const Estimates& x) {
  // A head that is negative beyond doubt adds exactly 0.
  const Doubles slope = ((x.value + x.bound) / (x.bound + 0x1p-1000)).max(0).min(1);
  return function_of(x, x.value.max(0), slope, Doubles::Zero(x.rows(), x.cols()));
}

/// [keys, rows * heads]
Estimates head_scores(const Precision& precision, const Queries& queries, const Keys& keys) {
  const Doubles &k = keys.codes.values, &q = queries.q.values;
  const ProductRules rules =
      ProductRules::of(precision.model, DType::e4m3, DType::e4m3, DType::f32, {q.cols()});
  ProductSum sums(precision, rules, k.rows(), q.rows());
  sums.add(keys.codes, queries.q);
  const Mask k_is_whole = (k == k.round()).rowwise().all(), q_is_whole = (q == q.round()).rowwise().all();
  Estimates scores = finite(sums.result());
  if (!k_is_whole.any() || !q_is_whole.any()) return scores;
  return exact_where(k_is_whole.replicate(1, q.rows()) && q_is_whole.transpose().replicate(k.rows(), 1) &&
                         sums.sizes() <= rules.error(0).exact_limit,
                     std::move(scores));
}

/// [keys, rows]
Estimates logits_of(const Precision& precision, const Queries& queries, const Keys& keys) {
  const int64_t rows = queries.weights.rows(), heads = queries.weights.cols(), count = keys.scales.rows();
  const Estimates scores =
      reshaped(rounded(relu(head_scores(precision, queries, keys))), count * rows, heads);
  const Estimates weights = finite(precision.exact(queries.weights.replicate(count, 1)));
  const Estimates total = reshaped(dot(weights, scores), count, rows);

  // A kernel may apply the scale first, to the weights or to the scores, or last.
  const auto sums_of = [&](const Doubles& terms) -> Doubles {
    return terms.rowwise().sum().reshaped<Eigen::RowMajor>(count, rows);
  };
  const Doubles all_terms = sums_of(weights.most() * scores.most()), all_scores = sums_of(scores.most());
  const Doubles all = all_terms + all_scores + sums_of(weights.most());
  const Eigen::ArrayXd growth = 1 + keys.scales.abs();
  const Doubles lost = (all_scores + static_cast<double>(heads + 2)).colwise() * growth + all;
  const Estimates logits = with_drift(total * finite(precision.exact(keys.scales)),
                                      (all_terms > 0).select(lost * precision.underflow, 0));
  return unspecified_where(all.colwise() * growth > precision.largest, logits);
}

/// What Cauchy and Schwarz say of them, at a fraction of the cost.
Estimates bracket(const Precision& precision, const Queries& queries, const Keys& keys) {
  const Eigen::ArrayXd q_norms = queries.q.values.square().rowwise().sum().sqrt();
  const Doubles weights = queries.weights.abs();
  const Doubles of_rows =
      (weights * q_norms.reshaped<Eigen::RowMajor>(weights.rows(), weights.cols())).rowwise().sum();
  const Doubles of_keys = keys.codes.values.square().rowwise().sum().sqrt() * keys.scales.abs();
  const Doubles reach = 1.1 * multiply(of_keys, of_rows) + 0x1p-100;
  return unspecified_where(reach > 0x1p100,
                           with_drift(precision.exact(Doubles::Zero(reach.rows(), reach.cols())), reach));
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

using Score = Estimates (*)(const Precision&, const Queries&, const Keys&);

void expect_rows(const Indexer& indexer, const Precision& precision, const Indices& rows, Score score,
                 State state, Expectation& logits) {
  const std::vector<Task> tasks = make_tasks(indexer, rows);
  parallel_for(std::ssize(tasks), kTaskHeads * kTaskKeys, [&](int64_t index) {
    const Task& task = tasks[index];
    const Queries queries(indexer, task.rows);
    for_each_tile(task.keys, [&](const Indices& keys) {
      const Estimates tile = score(precision, queries, Keys(indexer, task.rows.front(), keys));
      for (int64_t i = 0; i < tile.cols(); ++i) {
        const Span window = indexer.keys_of(task.rows[i]);
        const int64_t key_0 = task.rows[i] * logits.cols() - (indexer.moves_left ? window.begin : 0);
        for (int64_t j = 0; j < tile.rows(); ++j) {
          if (window.contains(keys[j])) store(tile, j * tile.cols() + i, logits, key_0 + keys[j], state);
        }
      }
    });
  });
}

}  // namespace

void expect_logits(const Indexer& indexer, const Model& model, Expected& expected) {
  Expectation& logits = bounded_sum(expected, "logits");
  if (logits.size() == 0) return;
  parallel_for(logits.size(), [&](int64_t i) {
    logits.value[i] = indexer.cleans ? -kInfinity : kNaN;
    logits.bound[i] = logits.drift[i] = logits.sigma[i] = 0;
    logits.state[i] = indexer.cleans ? State::checked : State::unspecified;
  });

  const Indices all = index_range(0, indexer.weights.shape()[0]);
  double cost = 0;
  for (const int64_t row : all) cost += static_cast<double>(indexer.keys_of(row).size());
  cost *= static_cast<double>(indexer.q.size()) / static_cast<double>(all.size());
  constexpr int64_t kEdge = 4;
  const Indices sample =
      sample_lines(std::ssize(all), sampling_run(cost, model.sampling_threshold), kEdge, indexer.sampling);
  Indices others;
  std::set_difference(all.begin(), all.end(), sample.begin(), sample.end(), std::back_inserter(others));

  const Precision precision(model, step_dtype(DType::e4m3));
  expect_rows(indexer, precision, sample, logits_of, State::checked, logits);
  expect_rows(indexer, precision, others, bracket, State::bracketed, logits);
}

}  // namespace karat
