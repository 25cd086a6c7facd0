// The JUnit and HTML forms of a report.
#include <fmt/core.h>

#include "tools/runner/report.h"

namespace karat {
namespace {

/// The length of the UTF-8 character at the start of `text`, or 0 if it is not one that XML allows.
size_t character_length(std::string_view text) {
  const auto byte = [&](size_t i) { return static_cast<unsigned char>(text[i]); };
  if (byte(0) < 0x80) return byte(0) >= 0x20 || byte(0) == '\n' || byte(0) == '\t' ? 1 : 0;
  const size_t length = byte(0) >= 0xF0 ? 4 : byte(0) >= 0xE0 ? 3 : 2;
  if (byte(0) < 0xC2 || byte(0) > 0xF4 || length > text.size()) return 0;
  uint32_t code = byte(0) & (0x7F >> length);
  for (size_t i = 1; i < length; ++i) {
    if ((byte(i) & 0xC0) != 0x80) return 0;
    code = code << 6 | (byte(i) & 0x3F);
  }
  if (length == 3) return code >= 0x800 && code < 0xFFFE && (code < 0xD800 || code > 0xDFFF) ? 3 : 0;
  return length == 2 || (code >= 0x10000 && code <= 0x10FFFF) ? length : 0;
}

std::string escape(std::string_view text) {
  std::string escaped;
  while (!text.empty()) {
    const size_t length = character_length(text);
    if (std::string_view("<>&\"'").find(text[0]) != std::string_view::npos) {
      escaped += fmt::format("&#{};", static_cast<int>(text[0]));
    } else {
      escaped += length > 0 ? text.substr(0, length) : "?";
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return escaped;
}

std::string html_row(const std::string& op, const std::string& kernel, const Tally& tally) {
  return fmt::format("<tr{}><td>{}<td>{}<td>{}<td>{}<td>{}<td>{:.2f}<td>{:.2f}\n",
                     tally.failed > 0 ? " class=failed" : "", escape(op), escape(kernel), tally.passed,
                     tally.failed, tally.unsupported, tally.bound_use, tally.noise_use);
}

}  // namespace

/// One test per kernel of each op, since a fuzz run has too many cases to list.
std::string to_junit(const Report& report) {
  std::string tests;
  int count = 0;
  int failed = 0;
  int skipped = 0;
  for (const auto& [op, op_tally] : report.ops) {
    for (const auto& [kernel, tally] : op_tally.kernels) {
      ++count;
      tests += fmt::format(R"(    <testcase classname="{}" name="{}">)", escape(op), escape(kernel));
      if (tally.failed > 0) {
        ++failed;
        tests += fmt::format(R"(<failure message="{} of {} cases failed">)", tally.failed,
                             tally.failed + tally.passed);
        for (const Failure& failure : report.failures) {
          if (failure.op == op && failure.kernel == kernel) tests += escape(format_failure(failure));
        }
        tests += "</failure>";
      } else if (tally.passed == 0) {
        ++skipped;
        tests += R"(<skipped message="it supports none of the cases"/>)";
      }
      tests += "</testcase>\n";
    }
  }
  return fmt::format(R"(<?xml version="1.0" encoding="UTF-8"?>
<testsuites>
  <testsuite name="karat {}" tests="{}" failures="{}" errors="0" skipped="{}" time="{:.3f}">
{}    <system-out>{}</system-out>
  </testsuite>
</testsuites>
)",
                     escape(report.backend), count, failed, skipped, report.seconds, tests,
                     escape(format_summary(report)));
}

std::string to_html(const Report& report) {
  const Tally total = report.summary();
  std::string page = R"(<!doctype html>
<html lang=en><meta charset=utf-8><title>karat report</title>
<style>
body { font: 15px system-ui, sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse }
th, td { padding: .3em 1em; border-bottom: 1px solid #ddd; text-align: right }
th:nth-child(-n+2), td:nth-child(-n+2) { text-align: left }
pre { background: #f5f5f5; padding: 1em; overflow-x: auto }
.failed { color: #b00020 }
</style>
)";
  page += fmt::format("<h1>{} passed, {} failed, {} unsupported</h1>\n<p>{} on {}. {}\n", total.passed,
                      total.failed, total.unsupported, escape(report.backend), escape(report.device),
                      escape(report.versions));
  for (const std::string& note : report.notes) page += fmt::format("<p>Note: {}\n", escape(note));
  if (!report.allowances.empty()) page += fmt::format("<p>Allowed: {}\n", escape(join(report.allowances)));
  if (!report.tolerance_overrides.empty())
    page += fmt::format("<p>Tolerances overridden: {}\n", escape(join(report.tolerance_overrides, " ")));
  if (total.sampled > 0) page += fmt::format("<p>{} passed on a sampled reference.\n", total.sampled);
  page += "<table>\n<tr><th>Op<th>Kernel<th>Passed<th>Failed<th>Unsupported<th>Bound used<th>Noise used\n";
  for (const auto& [op, op_tally] : report.ops) {
    for (const auto& [kernel, tally] : op_tally.kernels) page += html_row(op, kernel, tally);
  }
  page += "</table>\n";
  for (const Failure& failure : report.failures)
    page += fmt::format("<pre>{}</pre>\n", escape(format_failure(failure)));
  return page + "</html>\n";
}

}  // namespace karat
