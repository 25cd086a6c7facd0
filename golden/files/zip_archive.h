// As much of the zip format as .npz files use.
#pragma once

#include <map>

#include "golden/files/byte_stream.h"

namespace karat {

/// The members by name. Throws Error.
std::map<std::string, FileRange> list_zip(const std::filesystem::path& file);

/// The bytes of an uncompressed archive. Throws an Error beyond 4 GiB.
std::string make_zip(const std::map<std::string, std::string>& members);

}  // namespace karat
