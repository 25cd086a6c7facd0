// paged_attention and mla_attention: attention_head.h for the newest tokens of each sequence, over the tokens
// that it has in a paged cache.
//
// The query heads of a group share their KV head, and are computed together. 8-bit K and V are multiplied by
// their scales. In MLA there is one KV head, K is ckv and kpe end to end, and V is ckv. A kernel may round
// the exponentials to `dtype`.
#include <numbers>

#include "reference/model/sampling.h"
#include "reference/ops/attention/attention_core.h"
#include "reference/ops/attention/attention_plan.h"
#include "reference/ops/attention/attention_results.h"
#include "reference/ops/decode/decode.h"
#include "reference/ops/decode/paged_case.h"

namespace karat {
namespace {

/// A kernel multiplies 8-bit codes by numbers up to `largest_factor` before it applies their scale. A token
/// for which that, or the scale itself, may overflow reads as NaN, which leaves the results unspecified.
void mark_overflows(Vectors& vectors, double largest_factor, const Model& model) {
  vectors.read = [=, &model, width = vectors.width, read = vectors.read](int64_t t, double* values) {
    const double scale = read(t, values);
    double size = 0;
    for (int64_t p = 0; p < width; ++p) size += std::abs(values[p]);
    return model.may_overflow(size * largest_factor) || model.may_overflow(std::abs(scale)) ? kNaN : scale;
  };
}

/// Some queries of PagedCase::heads.
struct QueryBlock {
  int64_t b, kv_head;
  Indices queries;
};

class PagedReference {
 public:
  PagedReference(const Case& c, const Tensors& inputs, const Model& model)
      : problem_(c, inputs),
        model_(model),
        precision_(model, c.dtype("dtype")),
        heads_(problem_.layout.heads.value()),
        hazards_(problem_.paging.sequences() * problem_.layout.kv_heads) {}

  void run(Expected& expected) {
    choose_blocks();
    Results out(model_, expected, "out", run_ > 1 ? sampled_rows() : Indices{});
    Expectation* lse = expected.contains("lse") ? &bounded(expected, "lse") : nullptr;
    if (lse != nullptr) {
      lse->add_states(State::unspecified);
      std::fill(lse->value.begin(), lse->value.end(), kNaN);
      std::fill(lse->bound.begin(), lse->bound.end(), 0);
    }
    const double share = cost_ / static_cast<double>(run_) / static_cast<double>(blocks_.size() + 1);
    parallel_for(std::ssize(blocks_), static_cast<int64_t>(std::min(share, 0x1p40)),
                 [&](int64_t i) { compute(blocks_[i], out, lse); });
    for_each_tile(unused_rows(), [&](const Indices& rows) {
      const Doubles unknown = Doubles::Constant(std::ssize(rows), problem_.layout.v.width, kNaN);
      out.store(finite(precision_.exact(unknown)), rows);
    });
    // The rounded weights of a row may add up to more than 1.
    out.finish(3 * largest_v_);
  }

 private:
  /// What may reach the results of a sequence and KV head through pairs that are hidden.
  struct Hazards {
    bool in_queries = false, in_scores = false, in_values = false;
    double largest_v = 0;
  };

  [[nodiscard]] Attention heads(int64_t b, int64_t kv_head, const Indices& queries) const {
    Attention attention = problem_.heads(b, kv_head);
    if (problem_.layout.k_scale) {
      const Doubles q = load_values(attention.q, queries).abs();
      mark_overflows(attention.k, q.size() > 0 ? q.isFinite().select(q, 0).maxCoeff() : 0, model_);
    }
    if (problem_.layout.v_scale) mark_overflows(attention.v, 1, model_);
    return attention;
  }

  [[nodiscard]] Hazards find_hazards(int64_t b, int64_t kv_head) const {
    Hazards found;
    const Band band = problem_.band(b);
    if (band.queries == 0) return found;
    const Attention attention = heads(b, kv_head, index_range(0, band.queries * problem_.group));
    const double q = largest_norm(attention.q, band.queries * problem_.group, found.in_queries);
    const double k = largest_norm(attention.k, band.keys, found.in_scores);
    if (model_.may_overflow(2 * std::max(std::abs(attention.scale), 1.0) * q * k)) found.in_scores = true;
    found.largest_v = largest_norm(attention.v, band.keys, found.in_values);
    return found;
  }

  /// Decoding takes time in proportion to the cache, and is never sampled.
  void choose_blocks() {
    const Case& c = problem_.c;
    const int64_t kv_heads = problem_.layout.kv_heads;
    const int64_t sequences = heads_ > 0 ? problem_.paging.sequences() : 0;
    for (int64_t b = 0; b < sequences; ++b) cost_ += problem_.band(b).pairs();
    cost_ *= 4 * static_cast<double>(heads_ * (problem_.layout.v.width + 16));
    if (c.flag("varlen")) run_ = sampling_run(cost_, model_.sampling_threshold);
    if (run_ > 1 || problem_.inputs.contains("cu_seqlens_q") || c["window_left"] >= 0 || c["chunk"] > 0) {
      parallel_for(sequences * kv_heads, 1 << 16,
                   [&](int64_t i) { hazards_[i] = find_hazards(i / kv_heads, i % kv_heads); });
    }
    for (const Hazards& each : hazards_) {
      // The scan that goes with a sample could not judge results that may be NaN.
      if (each.in_queries || each.in_scores || each.in_values) run_ = 1;
      largest_v_ = std::max(largest_v_, each.largest_v);
    }

    const Random random = sampling_stream(c, problem_.inputs);
    const bool is_sparse = c.is("table", "sparse");
    for (const int64_t b : sample_lines(sequences, is_sparse ? run_ : 1, 1, random)) {
      for (int64_t kv_head = 0; kv_head < kv_heads; ++kv_head) {
        const Random own = random.fork(b * kv_heads + kv_head);
        add_blocks(b, kv_head, sample_lines(problem_.queries(b).size(), run_, 1, own));
      }
    }
  }

  void add_blocks(int64_t b, int64_t kv_head, const Indices& tokens) {
    int64_t count = 0;
    for (const int64_t token : tokens) {
      for (int64_t member = 0; member < problem_.group; ++member) {
        if (count++ % kBlockRows == 0) blocks_.push_back({b, kv_head});
        blocks_.back().queries.push_back(token * problem_.group + member);
      }
    }
  }

  /// Of `out`, and the elements of `lse`.
  [[nodiscard]] Indices rows_of(const QueryBlock& block) const {
    const int64_t group = problem_.group;
    const int64_t first = problem_.queries(block.b).begin * heads_ + block.kv_head * group;
    Indices rows = block.queries;
    for (int64_t& row : rows) row = first + row / group * heads_ + row % group;
    return rows;
  }

  [[nodiscard]] Span unused_rows() const {
    return {problem_.used_rows() * heads_, problem_.layout.tokens.value() * heads_};
  }

  [[nodiscard]] Indices sampled_rows() const {
    Indices rows = index_range(unused_rows().begin, unused_rows().end);
    for (const QueryBlock& block : blocks_) std::ranges::copy(rows_of(block), std::back_inserter(rows));
    return rows;
  }

  /// An exponential times V's scale may be held in tf32, and lose its underflow step against the largest
  /// code.
  [[nodiscard]] double lost_per_token(DType codes) const {
    if (!problem_.layout.v_scale) return 0;
    return std::max(model_.underflow(), model_.tolerances[DType::tf32].underflow) *
           (format_of(codes).largest + 1);
  }

  void compute(const QueryBlock& block, Results& out, Expectation* lse) const {
    const Attention attention = heads(block.b, block.kv_head, block.queries);
    const DType dtype = problem_.c.dtype("dtype");
    const int64_t length = problem_.paging.length(block.b);
    const Attended attended = attend(precision_, attention, block.queries, {.dtype = dtype}, dtype);
    const Hazards& hazards = hazards_[block.b * problem_.layout.kv_heads + block.kv_head];
    const Mask is_open = hazards.in_queries
                             ? Mask(!load_values(attention.q, block.queries).isFinite().rowwise().all())
                             : Mask(Mask::Zero(attended.o.rows(), 1));
    const Indices rows = rows_of(block);
    const Doubles lost = Doubles::Constant(attended.o.rows(), attended.o.cols(),
                                           static_cast<double>(length) * lost_per_token(attention.v.dtype));
    out.store(unspecified_where(is_open, with_drift(attended.o, lost)), rows);
    // Kernels multiply hidden pairs by 0, or add -infinity to their scores, and neither removes a NaN.
    if (hazards.in_scores || hazards.in_values)
      out.admit_non_finite(rows, hazards.in_scores ? Mask() : non_finite_columns(attention.v, length));
    if (lse == nullptr) return;
    const Precision f32(model_);
    const Lines lines = {rows, 1};
    const double unit = problem_.c.is("lse_base", "2") ? std::numbers::log2e : 1;
    store(unspecified_where(is_open, in(f32, attended.lse) * unit), lines, *lse);
    if (problem_.has_free_lse()) admit_any_value(lines, *lse);
    if (hazards.in_scores) admit_non_finite(lines, *lse);
  }

  const PagedCase problem_;
  const Model& model_;
  const Precision precision_;
  const int64_t heads_;
  std::vector<Hazards> hazards_;  ///< none where no pair is hidden
  std::vector<QueryBlock> blocks_;
  double cost_ = 0;
  double largest_v_ = 0;
  int64_t run_ = 1;  ///< one query token in so many is computed
};

}  // namespace

void paged_attention_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  PagedReference(c, inputs, model).run(expected);
}

}  // namespace karat
