#include "tools/report/markup.h"

#include <fmt/core.h>

#include <algorithm>

#include "tools/report/report.h"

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

}  // namespace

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
        tests += fmt::format(R"(<failure message="{} of {} cases failed">)", tally.failed, tally.ran());
        for (const Failure& failure : report.failures) {
          if (failure.op == op && failure.kernel == kernel && !failure.is_duplicate())
            tests += escape(format_failure(failure));
        }
        tests += "</failure>";
      } else if (tally.ran() == 0) {
        ++skipped;
        tests += R"(<skipped message="it supports none of the cases"/>)";
      }
      tests += "</testcase>\n";
    }
  }
  const auto add_failed_test = [&](const std::string& name, const std::string& message) {
    ++count;
    ++failed;
    tests += fmt::format(R"(    <testcase classname="karat" name="{}"><failure message="{}"/></testcase>{})",
                         escape(name), escape(message), '\n');
  };
  for (const auto& [entry, tally] : report.known_failures) {
    if (tally.is_stale) add_failed_test(tally.place, format_stale_entry(entry, tally));
  }
  if (!report.complete) add_failed_test("complete", "not every case has run");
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

}  // namespace karat
