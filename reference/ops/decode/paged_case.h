// What paged_attention and mla_attention share: their options, where each vector lies, and which keys a
// query sees.
#pragma once

#include "reference/ops/attention/band.h"
#include "reference/ops/decode/paging.h"

namespace karat {

/// One kind of vector in a tensor. That of a head and a token, or of a head and a place, is `width` scalars.
struct VectorMap {
  std::string tensor;
  DimExprs axes;
  int64_t width = 0;
  int64_t start = 0, head_step = 0, page_step = 0, slot_step = 0;
  int64_t page_size = 1;  ///< a query has a page to itself

  [[nodiscard]] int64_t at(int64_t head, int64_t place) const {
    return start + head * head_step + place / page_size * page_step + place % page_size * slot_step;
  }
};

inline bool is_latent(const Case& c) { return c.params.contains("dc"); }

/// Where a case keeps its vectors. Those of q and k are their parts end to end.
struct PagedLayout {
  explicit PagedLayout(const Case& c);

  DimExpr tokens, heads, out_width;
  int64_t kv_heads = 1;
  std::vector<VectorMap> q, k;
  VectorMap v;
  std::optional<VectorMap> k_scale, v_scale;
};

/// The dims and attributes that choose the table and the queries. They come before any that read `batch`.
std::vector<Param> table_and_batch_params();
std::vector<Param> cache_size_params();
/// The masks, ALiBi and lse.
std::vector<Param> paged_option_params();
void check_paged_params(const Case& c);

/// Every input but q and the cache: those that come before the cache, and those after it.
TensorSpecs table_inputs(const Case& c);
TensorSpecs modifier_inputs(const Case& c, const PagedLayout& layout);
TensorSpecs paged_outputs(const Case& c, const PagedLayout& layout);
TensorSpecs query_inputs(const Case& c, const PagedLayout& layout);
/// The input that holds these vectors, and any others that share it.
TensorSpec cache_input(const VectorMap& map, DType dtype);
TensorSpec scale_input(const VectorMap& map, DType codes);

void check_paged_inputs(const Case& c, const Tensors& inputs);
/// `history`, a sequence's tokens before its queries, and the `unused_slots` of q after the last sequence.
decltype(Op::measures) paged_measures();
/// With every sequence full. Decoding has none, since memory traffic limits it.
double paged_flops(const Case& c);
double paged_work(const Case& c);

/// A case with its inputs. Only the tables have to exist yet; it throws Error if they are invalid.
class PagedCase {
 public:
  PagedCase(const Case& of, const Tensors& given);

  /// The sequence's rows of q.
  [[nodiscard]] Span queries(int64_t b) const;
  /// The rows of q that belong to a sequence.
  [[nodiscard]] int64_t used_rows() const;
  [[nodiscard]] Band band(int64_t b) const;
  /// The query heads of a KV head and sequence as one. Its query i * group + g is head g of token i.
  [[nodiscard]] Attention heads(int64_t b, int64_t kv_head) const;
  /// Whether a kernel may leave any constant of ALiBi in a row's lse.
  [[nodiscard]] bool has_free_lse() const;

  const Case& c;
  const Tensors& inputs;
  const PagedLayout layout;
  const Paging paging;
  const int64_t group;

 private:
  /// Vector i is that of the head and place that `locate(i)` gives.
  using Locate = std::function<std::pair<int64_t, int64_t>(int64_t)>;
  [[nodiscard]] Vectors vectors(const std::vector<VectorMap>& parts, const std::optional<VectorMap>& scales,
                                Locate locate) const;

  const Tensor* totals_;  ///< cu_seqlens_q
};

}  // namespace karat
