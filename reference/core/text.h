// Splitting, number parsing and the wording that messages share.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace karat {

using Names = std::vector<std::string>;

/// Splits at any of `separators` and drops empty pieces.
Names split(std::string_view text, std::string_view separators);
/// Splits at white space, reading a byte-order mark or a no-break space (from pasted text) as a space.
Names split_words(std::string_view text);
std::string join(const Names& names, std::string_view separator = ", ");
std::string join(const std::vector<int64_t>& numbers, std::string_view separator = ",");
std::string lowercase(std::string_view text);
bool contains(const Names& names, std::string_view name);

std::optional<int64_t> parse_integer(std::string_view text);
/// Also as people write sizes: 4_096, and 4k for 4096.
std::optional<int64_t> parse_size(std::string_view text);
std::optional<uint64_t> parse_unsigned(std::string_view text);
std::optional<double> parse_real(std::string_view text);
/// true/false, yes/no, on/off or 1/0, in any letter case.
std::optional<bool> parse_flag(std::string_view text);

/// "did you mean 'x'? (choices: x, y)", or the choices alone when none is near.
std::string suggest(std::string_view name, const Names& choices);
/// One word of a POSIX shell command that stands for exactly `text`.
std::string shell_quote(std::string_view text);
/// "1.5 GiB".
std::string format_bytes(double bytes);

}  // namespace karat
