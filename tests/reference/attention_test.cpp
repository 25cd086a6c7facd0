// Attention's references: known answers, and the pass rule against simulated flash kernels.
#include <numbers>
#include <numeric>

#include "reference/check/forward_error.h"
#include "reference/ops/attention/attention_case.h"
#include "reference/ops/attention/attention_core.h"
#include "tests/reference/support.h"

namespace karat {
namespace {

Doubles values_of(const Vectors& vectors, int64_t count) {
  return load_values(vectors, index_range(0, count));
}

/// A kernel that rounds P * M and dS as flash kernels do, and is otherwise exact unless it is given a fault.
struct Flash {
  bool normalises_first = false;
  bool rounds_scores = false;
  int64_t dropped_keys = 0;
  int64_t padding_keys = 0;  ///< of zeros, which it fails to mask

  /// One sequence and query head.
  struct Head {
    const AttentionCase& problem;
    int64_t n, a;
    Attention attention = problem.head(n, a);
    int64_t rows = problem.queries(n).length;
    int64_t cols = problem.keys(n).length;
    Doubles q = values_of(attention.q, rows), k = values_of(attention.k, cols),
            v = values_of(attention.v, cols);

    [[nodiscard]] Doubles scores() const {
      const Pairs pairs(attention, index_range(0, rows), index_range(0, cols));
      Doubles s = attention.scale * multiply(q, k);
      if (attention.bias) s += pairs.bias;
      return pairs.hidden.select(-kInfinity, s);
    }
    [[nodiscard]] std::vector<double> factors(int64_t i) const {
      std::vector<double> m(cols, 1);
      if (attention.dropout) attention.dropout(i, index_range(0, cols), m.data());
      return m;
    }
    [[nodiscard]] int64_t row(const RowMap& map, int64_t i) const {
      return map.row(n, problem.tokens(map, n).first_slot + i, map.is_per_query ? a : a / problem.group);
    }
    /// Adds weights * x to the part of `sums` that `map` names.
    void add(Array<double>& sums, const RowMap& map, const Doubles& weights, const Doubles& x) const {
      const Doubles product = multiply(weights, x.transpose());
      for (int64_t i = 0; i < product.rows(); ++i) {
        for (int64_t p = 0; p < x.cols(); ++p) sums[row(map, i) * x.cols() + p] += product(i, p);
      }
    }
  };
  using Sums = std::map<std::string, Array<double>>;

  static double narrowed(double x, DType dtype, double scale) {
    return round_to(dtype, x * scale, is_fp8(dtype) ? Overflow::saturate : Overflow::standard) / scale;
  }

  void forward(const Head& head, const Doubles& scores, Sums& sums) const {
    const DType dtype = head.attention.q.dtype;
    const double p_scale = head.problem.factor("p_scale");
    Doubles weights = Doubles::Zero(head.rows, head.cols);
    for (int64_t i = 0; i < head.rows; ++i) {
      std::vector<double> s(head.cols - dropped_keys);
      for (int64_t j = 0; j < std::ssize(s); ++j)
        s[j] = rounds_scores ? round_to(dtype, scores(i, j)) : scores(i, j);
      const double max = std::ranges::max(s);
      if (max == -kInfinity) continue;
      double sum = padding_keys > 0 ? static_cast<double>(padding_keys) * std::exp(-max) : 0;
      for (double& each : s) sum += each = std::exp(each - max);
      const double early = normalises_first ? sum : 1;
      const std::vector<double> m = head.factors(i);
      for (int64_t j = 0; j < std::ssize(s); ++j)
        weights(i, j) = narrowed(s[j] / early * m[j], dtype, p_scale) * early / sum;
    }
    head.add(sums.at("o"), head.problem.o, weights, head.v);
  }

  void backward(const Head& head, const Doubles& scores, Sums& sums) const {
    const AttentionCase& problem = head.problem;
    const DType dtype = head.attention.q.dtype;
    const Doubles o = values_of(problem.vectors("o", problem.o, head.n, head.a), head.rows);
    const Doubles dout = values_of(problem.vectors("dout", problem.o, head.n, head.a), head.rows);
    const DType ds_dtype =
        is_fp8(dtype) && is_fp8(problem.c.dtype("grad_dtype")) ? problem.c.dtype("grad_dtype") : dtype;
    const double p_scale = problem.factor("p_scale");
    const double ds_scale = problem.factor("ds_scale");
    const Doubles dp = multiply(dout, head.v);
    Doubles p = Doubles::Zero(head.rows, head.cols), ds = p;
    for (int64_t i = 0; i < head.rows; ++i) {
      const double lse = problem.lse_unit * problem.inputs.at("lse")[head.row(problem.lse, i)];
      const double delta = (o.row(i) * dout.row(i)).sum();
      const std::vector<double> m = head.factors(i);
      for (int64_t j = 0, at = i * head.cols; j < head.cols - dropped_keys; ++j, ++at) {
        if (scores(at) == -kInfinity) continue;
        const double exact = std::exp((rounds_scores ? round_to(dtype, scores(at)) : scores(at)) - lse);
        p(at) = narrowed(exact * m[j], dtype, p_scale);
        ds(at) = narrowed(problem.scale * exact * (m[j] * dp(at) - delta), ds_dtype, ds_scale);
      }
    }
    head.add(sums.at("d" + problem.q.tensor), problem.q, ds, head.k);
    head.add(sums.at("d" + problem.k.tensor), problem.k, ds.transpose(), head.q);
    head.add(sums.at("d" + problem.v.tensor), problem.v, p.transpose(), dout);
  }

  /// `o`, or the gradients of q, k and v.
  Tensors operator()(const Problem& given) const {
    const AttentionCase problem(given.c, given.inputs);
    const bool is_backward = given.inputs.contains("dout");
    Sums sums;
    for (const std::string& name :
         is_backward ? Names{"d" + problem.q.tensor, "d" + problem.k.tensor, "d" + problem.v.tensor}
                     : Names{"o"})
      sums[name].assign(count_elements(given.expected.at(name).shape), 0);
    for (int64_t index = 0; index < problem.b * problem.h; ++index) {
      const Head head = {problem, index / problem.h, index % problem.h};
      if (head.rows == 0 || head.cols == 0) continue;
      const Doubles scores = head.scores();
      is_backward ? backward(head, scores, sums) : forward(head, scores, sums);
    }
    Tensors outputs;
    for (const auto& [name, values] : sums) {
      const Expectation& expected = given.expected.at(name);
      Tensor& output = outputs[name] = Tensor(expected.dtype, expected.shape);
      const double scale = problem.factor(name + "_scale");
      for (int64_t i = 0; i < output.size(); ++i) output.set(i, values[i] * scale, expected.overflow);
    }
    return outputs;
  }
};

Verdict verdict_of(const Flash& kernel, const Problem& problem) {
  return problem.verdict_on(kernel(problem));
}

TEST(Attention, TakesAnUnsignedSeed) {
  EXPECT_EQ(parse_case("attention_fwd sq=1 d=1 seed=18446744073709551615")["seed"], -1);
  EXPECT_THROW(parse_case("attention_fwd sq=1 d=1 seed=18446744073709551616"), Error);
}

TEST(Attention, PhiloxGivesItsKnownAnswers) {
  EXPECT_THAT(philox4x32_10({0, 0, 0, 0}, 0), ElementsAre(0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8));
  EXPECT_THAT(philox4x32_10({~0U, ~0U, ~0U, ~0U}, UINT64_MAX),
              ElementsAre(0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd));
  EXPECT_THAT(philox4x32_10({0, 3, 6, 7}, 42), ElementsAre(0x43891be6, 0x98441154, 0xbe4fbe68, 0x027071b6));

  const Problem problem("attention_fwd b=2 h=4 sq=4 d=1 dropout=0.25 seed=42 offset=7");
  const AttentionCase attention(problem.c, problem.inputs);
  std::vector<double> factors(4);
  attention.head(1, 2).dropout(3, {0, 1, 2, 3}, factors.data());
  EXPECT_THAT(factors, ElementsAre(4.0 / 3, 4.0 / 3, 4.0 / 3, 0));
}

TEST(Attention, MasksAndWindowsShowTheRightKeys) {
  // With equal scores, o is the mean of the visible v.
  const auto means = [](const std::string& words) {
    return Problem("attention_fwd sq=3 skv=4 d=1 dtype=f32 scale=0 v.data=6,12,24,48 " + words).ideal("o");
  };
  EXPECT_THAT(means("mask=causal"), ElementsAre(6, 9, 14));
  EXPECT_THAT(means("mask=causal_bottom_right window_left=1"), ElementsAre(9, 18, 36));
  EXPECT_THAT(means("window_left=0 window_right=0 window_align=bottom_right"), ElementsAre(12, 24, 48));
  EXPECT_THAT(means("mask=padding seqlens_q.data=2 seqlens_kv.data=3"), ElementsAre(14, 14, 0));
  EXPECT_THAT(means("mask=padding_causal_bottom_right seqlens_q.data=3 seqlens_kv.data=2"),
              ElementsAre(0, 6, 9));
  EXPECT_THAT(means("segments=true segment_ids_q.data=0,5,7 segment_ids_kv.data=5,0,0,5"),
              ElementsAre(18, 27, 0));
}

TEST(Attention, ASinkTakesItsShareAndIsTheLseOfAQueryWithoutKeys) {
  const std::string line =
      "sq=2 skv=1 d=1 dtype=f32 mask=causal_bottom_right q.data=0,0 v.data=6 sinks.present=true sinks.data=0";
  const Problem forward("attention_fwd " + line);
  EXPECT_THAT(forward.ideal("o"), ElementsAre(0, 3));
  EXPECT_THAT(forward.ideal("lse"), ElementsAre(0, std::numbers::ln2_v<float>));
  EXPECT_THAT(Problem("attention_bwd dout.data=5,2 " + line).ideal("dsinks"), ElementsAre(-0.5 * 2 * 3));
}

TEST(Attention, CatchesTheFaultsThatItsModifiersInvite) {
  const std::string shape =
      " b=2 h=2 sq=24 skv=40 d=16 dtype=bf16 slopes.present=true sinks.present=true values=normal:1 ";
  for (const std::string op : {"attention_fwd", "attention_bwd"}) {
    const Problem problem(op + shape + "mask=causal_bottom_right soft_cap=1.5 chunk=32");
    const auto fails = [&](const std::string& words, const char* name = "q", double factor = 1) {
      Tensors inputs = problem.inputs;
      for (int64_t i = 0; i < inputs.at(name).size(); ++i)
        inputs.at(name).set(i, inputs.at(name)[i] * factor);
      return problem.verdict_on(ideal_outputs(compute_expected(parse_case(op + shape + words), inputs)))
          .failed();
    };
    const std::string right = "mask=causal_bottom_right soft_cap=1.5 chunk=32";
    EXPECT_FALSE(fails(right));
    EXPECT_TRUE(fails("mask=causal_bottom_right soft_cap=1.6 chunk=32")) << op;
    EXPECT_TRUE(fails("mask=causal_bottom_right soft_cap=1.5 chunk=33")) << op;
    EXPECT_TRUE(fails(right, "sinks", 0.25)) << op << ": the sink is scaled";
    EXPECT_TRUE(fails(right, "slopes", std::numbers::ln2)) << op << ": the slope misses the change of base";
  }
}

TEST(Attention, CausalAlibiLeavesTheLseFreeUnlessThereAreSinks) {
  const auto passes_moved = [](const std::string& words) {
    const Problem problem("attention_fwd sq=8 d=4 slopes.present=true " + words);
    Tensors outputs = problem.ideal();
    outputs.at("lse").set(7, outputs.at("lse")[7] + 1);
    return passes(problem.verdict_on(outputs));
  };
  EXPECT_TRUE(passes_moved("mask=causal"));
  EXPECT_FALSE(passes_moved("mask=causal sinks.present=true"));
  EXPECT_FALSE(passes_moved("mask=none"));
}

TEST(Attention, CountsTheVisiblePairs) {
  for (const std::string words :
       {"", "mask=causal", "mask=causal_bottom_right window_left=2", "window_right=1",
        "window_left=0 window_right=20 window_align=bottom_right", "chunk=3",
        "chunk=2 mask=causal_bottom_right", "chunk=4 window_left=1 window_align=bottom_right"}) {
    const Case c = parse_case("attention_fwd sq=1 d=1 " + words);
    for (int64_t size = 0; size < 64; ++size) {
      const Band band = band_of(c, size / 8, size % 8);
      int64_t by_query = 0;
      int64_t by_key = 0;
      for (int64_t i = 0; i < 8; ++i) {
        by_query += band.keys_of(i).size();
        by_key += band.queries_of(i).size();
      }
      EXPECT_EQ(band.pairs(), by_query) << words;
      EXPECT_EQ(by_key, by_query) << words;
    }
  }
}

TEST(Attention, RefusesInvalidInputsByRuleAndValue) {
  const auto refusal = [](const std::string& words) {
    return error_of([&] { Problem("attention_bwd b=2 sq=3 d=2 " + words); });
  };
  EXPECT_THAT(refusal("h=2 sinks.present=true sinks.data=-inf,inf"),
              HasSubstr("sinks must be finite or -inf, got sinks[1] = inf"));
  EXPECT_THAT(refusal("slopes.present=true slopes.data=nan"),
              HasSubstr("slopes must be finite, got slopes[0,0] = nan"));
  EXPECT_THAT(refusal("h=6 hk=4"), HasSubstr("hk must be 1 or 2 or 3 or 6 here, got 4"));
  EXPECT_THAT(refusal("packing=qkv skv=5"), HasSubstr("skv=5 applies only with packing=separate or kv"));
  EXPECT_THAT(refusal("mask=padding seqlens_q.data=1,4"),
              HasSubstr("from 0 to sq = 3, got 4 for sequence 1"));
  EXPECT_THAT(refusal("format=thd cu_seqlens_kv.data=1,2,3"),
              HasSubstr("cu_seqlens_kv must start at 0, got 1"));
  EXPECT_THAT(refusal("format=thd tq=4 cu_seqlens_q.data=0,2,5"), HasSubstr("from 0 to tq = 4, got 0 to 5"));
  EXPECT_THAT(refusal("format=thd cu_seqlens_q.data=0,2,4 offsets_q.present=true offsets_q.data=0,1,6"),
              HasSubstr("offsets_q must leave room for the 2 tokens of sequence 0, got 1"));
  EXPECT_THAT(refusal("format=thd packing=qkv cu_seqlens_q.data=0,2,4 cu_seqlens_kv.data=0,1,4"),
              HasSubstr("the same lengths and offsets on both sides"));
  EXPECT_THAT(refusal("dtype=e4m3 p_scale.data=0"), HasSubstr("p_scale must be finite and above 0, got 0"));
  EXPECT_THAT(refusal("skv=1 dropout=0.5 keep_source=tensor keep_mask.data=0,1,1,2,0,0"),
              HasSubstr("keep_mask must hold 0 or 1, got 2 at [1,0,0,0]"));
}

TEST(Attention, PassesKernelsThatRoundTheirWeights) {
  for (const std::string op : {"attention_fwd ", "attention_bwd "}) {
    for (const std::string words :
         {"dtype=bf16 out_dtype=f32", "dtype=f16 scale=1 mask=causal values=outliers:1", "dtype=bf16 scale=0",
          "dtype=bf16 dropout=0.1 scale=2", "dtype=e4m3 out_dtype=f32 values=normal:2",
          "dtype=e5m2 dropout=0.5 values=positive:3", "dtype=f16 values=tiny:4", "dtype=f16 values=huge:5"}) {
      const Problem problem(op + "h=2 hk=1 sq=70 skv=130 d=16 " + words);
      EXPECT_TRUE(passes(verdict_of({}, problem))) << problem.c.line();
      EXPECT_TRUE(passes(verdict_of({.normalises_first = true}, problem))) << problem.c.line();
    }
  }
}

TEST(Attention, CatchesFaultsAtLength4096) {
  const Problem problem("attention_fwd sq=256 skv=4096 d=64 dtype=bf16 values=normal:1");
  EXPECT_TRUE(passes(verdict_of({}, problem)));
  EXPECT_EQ(verdict_of({.dropped_keys = 1}, problem).kind, FailureKind::wrong_value);
  EXPECT_TRUE(verdict_of({.padding_keys = 32}, problem).failed());
  const Verdict imprecise = verdict_of({.rounds_scores = true}, problem);
  EXPECT_TRUE(imprecise.failed() && imprecise.noise_only) << imprecise.noise_use;

  // lse is the sharper witness: eight keys of padding move it out of its bound.
  Tensor lse = problem.ideal().at("lse");
  for (int64_t i = 0; i < lse.size(); ++i) lse.set(i, std::log(std::exp(lse[i]) + 8));
  EXPECT_TRUE(problem.verdict_on({{"lse", lse}}).failed());
}

TEST(Attention, CatchesFaultsInTheBackward) {
  const Problem problem("attention_bwd sq=256 skv=384 d=64 dtype=bf16 values=normal:2");
  EXPECT_TRUE(passes(verdict_of({}, problem)));
  EXPECT_EQ(verdict_of({.dropped_keys = 1}, problem).kind, FailureKind::wrong_value);
  EXPECT_TRUE(verdict_of({.rounds_scores = true}, problem).failed());
}

TEST(Attention, ABackwardThatRecomputesTheForwardGetsItsError) {
  // The same inputs, but with an o that was never rounded to bf16.
  const std::string line = "attention_bwd sq=3000 skv=2 d=32 dtype=bf16 scale=0.25";
  Problem problem(line);
  const Problem recomputed(line + " out_dtype=f32");
  const Tensors gradients = Flash{}(recomputed);
  EXPECT_TRUE(problem.verdict_on(gradients).failed());
  problem.expected = expected_after_forward(problem.c, problem.inputs, problem.model, {"o", "lse"});
  EXPECT_TRUE(passes(problem.verdict_on(gradients)));
  EXPECT_TRUE(problem.verdict_on(Flash{.dropped_keys = 1}(recomputed)).failed());
}

TEST(Attention, ASampleAgreesWithTheWholeAndScansTheRest) {
  for (const std::string op : {"attention_fwd ", "attention_bwd "}) {
    for (const std::string words :
         {"packing=qkv mask=causal window_left=20", "hk=1 format=thd dtype=e4m3 values=normal:1",
          "skv=50 format=bhsd mask=padding bias_type=pre_scale bias_h=1 values=normal:3"}) {
      const std::string line = op + "b=3 h=2 sq=90 d=4 " + words;
      Tensors outputs = Problem(line).ideal();
      const Problem sampled(line, {.sampling_threshold = 20000});
      const Verdict verdict = sampled.verdict_on(outputs);
      EXPECT_TRUE(passes(verdict)) << line;
      EXPECT_TRUE(verdict.sampled && verdict.compared < verdict.elements / 2) << line;

      const auto& [name, expected] = *std::ranges::find_if(
          sampled.expected, [](const auto& entry) { return entry.second.is_sampled(); });
      int64_t skipped = 0;
      while (expected.sampled_rows[skipped] == skipped) ++skipped;
      outputs.at(name).set(skipped * expected.cols(), kNaN);
      EXPECT_THAT(sampled.verdict_on(outputs).message, HasSubstr("not finite")) << line;
    }
  }
}

TEST(Attention, AHugeBackwardIsGivenTheForwardsResults) {
  const std::string words = " sq=20000 skv=19000 d=16 dtype=bf16 mask=causal_bottom_right";
  Tensors inputs = make_inputs(parse_case("attention_bwd" + words));
  const Tensors saved = {{"o", inputs.at("o")}, {"lse", inputs.at("lse")}};
  for (const char* name : {"o", "lse", "dout"}) inputs.erase(name);
  const Case forward = parse_case("attention_fwd" + words);
  const Model sampling = {.sampling_threshold = 0x1p26};
  const Expected expected = compute_expected(forward, inputs, sampling);
  EXPECT_TRUE(passes(judge(forward, inputs, expected, saved, sampling)));
  const Expectation& o = expected.at("o");
  for (int64_t i = 0; i < o.size(); ++i)
    ASSERT_EQ(saved.at("o")[o.position(i)], round_to(o.dtype, o.value[i]));
}

}  // namespace
}  // namespace karat
