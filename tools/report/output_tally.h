// How much the checks of one kernel saw of each output, and how sharply.
#pragma once

#include <map>

#include "reference/check/verdict.h"

namespace karat {

/// Sums and maxima only, so that shards and resumed runs add up to the unbroken run.
struct OutputTally {
  /// The cases in which the output was judged and had any element.
  int64_t cases = 0;
  int64_t compared = 0;
  int64_t elements = 0;
  /// Of the cases: the output had to match bit for bit; the reference was sampled; the case passed, but zeros
  /// in this output would have passed too.
  int64_t exact = 0;
  int64_t sampled = 0;
  int64_t weak = 0;
  /// For each e, the cases whose OutputSummary::relative_limit lay in (2^(e-1), 2^e].
  std::map<int, int64_t> limits;
  double largest_limit = 0;

  void add(const OutputSummary& output, bool has_passed);
  OutputTally& operator+=(const OutputTally& other);

  [[nodiscard]] double share_compared() const;
  /// Over the cases that had a limit, rounded up by less than a factor of two. It is exact for one case.
  [[nodiscard]] double median_limit() const;
};

/// By the output's name.
using OutputTallies = std::map<std::string, OutputTally>;

/// "99.9%". Only all is 100%, and only none is 0%.
std::string format_share(double share);
/// "y 100% 2.4e-04, amax 50% exact": the share compared and the median limit.
std::string format_outputs(const OutputTallies& outputs);
/// "y: compared 990 of 1000 elements (99%), to within 2.4e-04 of its RMS".
std::string describe_output(const OutputSummary& output);
/// Empty unless the verdict is a pass with a weak output.
std::string describe_weak_outputs(const Verdict& verdict);

}  // namespace karat
