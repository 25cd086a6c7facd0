// Amounts as people type them. Each function throws an Error that names the option.
#pragma once

#include <cstdint>
#include <string>

namespace karat {

/// "30", "1.5h", "1h30m", or "1:30:00" as batch systems write it.
double parse_seconds(const std::string& option, const std::string& text);
/// "512MiB", "64G".
int64_t parse_bytes(const std::string& option, const std::string& text);
/// "1000", "1e3".
int64_t parse_count(const std::string& option, const std::string& text, int64_t lowest, int64_t highest);
/// A GPU's number or "cpu", from those or from "cuda:0", "gpu" and the like.
std::string parse_device(const std::string& text);

}  // namespace karat
