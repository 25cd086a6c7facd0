#include "golden/files/zip_archive.h"

#include "golden/files/stored_tensor.h"
#include "reference/core/error.h"

namespace karat {
namespace {

constexpr std::string_view kLocalHeader = "PK\3\4";
constexpr std::string_view kDirectoryEntry = "PK\1\2";
constexpr std::string_view kEnd = "PK\5\6";
constexpr std::string_view kZip64End = "PK\6\6";
constexpr std::string_view kZip64Locator = "PK\6\7";
constexpr size_t kEndBytes = 22;
constexpr size_t kLocatorBytes = 20;
constexpr uint16_t kStored = 0;
constexpr uint16_t kDeflated = 8;

/// A record of fixed layout, whose fields are read by their offsets.
class Record {
 public:
  explicit Record(std::string bytes) : bytes_(std::move(bytes)) {}
  Record(ByteStream& stream, std::string_view signature, size_t size) : bytes_(stream.read_text(size)) {
    if (!bytes_.starts_with(signature)) fail("it is damaged: a zip record is not where the directory says");
  }

  template <class Number>
  [[nodiscard]] Number at(size_t offset) const {
    if (offset + sizeof(Number) > bytes_.size())
      fail("it is truncated or damaged: a zip record is cut short");
    Number number{};
    bytes_.copy(reinterpret_cast<char*>(&number), sizeof number, offset);
    return number;
  }
  [[nodiscard]] size_t size() const { return bytes_.size(); }

 private:
  std::string bytes_;
};

ByteStream stream_from(const std::filesystem::path& file, uint64_t offset) {
  const uint64_t size = std::filesystem::file_size(file);
  return ByteStream({.file = file, .offset = offset, .size = size - std::min(size, offset)});
}

struct Directory {
  uint64_t entries;
  uint64_t offset;
};

Directory find_directory(const std::filesystem::path& file) {
  const uint64_t size = std::filesystem::file_size(file);
  const uint64_t tail_bytes = std::min<uint64_t>(size, kLocatorBytes + kEndBytes + UINT16_MAX);
  const std::string tail = stream_from(file, size - tail_bytes).read_text(tail_bytes);
  const size_t at = tail.size() < kEndBytes ? std::string::npos : tail.rfind(kEnd, tail.size() - kEndBytes);
  if (at == std::string::npos) fail("it is truncated: the directory at the end of the archive is missing");
  if (at >= kLocatorBytes && tail.compare(at - kLocatorBytes, 4, kZip64Locator) == 0) {
    ByteStream stream = stream_from(file, Record(tail.substr(at - kLocatorBytes)).at<uint64_t>(8));
    const Record end(stream, kZip64End, 56);
    return {.entries = end.at<uint64_t>(32), .offset = end.at<uint64_t>(48)};
  }
  ByteStream stream = stream_from(file, size - tail_bytes + at);
  const Record end(stream, kEnd, kEndBytes);
  return {.entries = end.at<uint16_t>(10), .offset = end.at<uint32_t>(16)};
}

/// A 32-bit field of all ones has its true value in the zip64 part of the extra data, in the same order.
void widen(std::array<uint64_t, 3>& fields, const Record& extra) {
  for (size_t at = 0; at + 4 <= extra.size(); at += 4 + extra.at<uint16_t>(at + 2)) {
    if (extra.at<uint16_t>(at) != 1) continue;
    size_t next = at + 4;
    for (uint64_t& field : fields) {
      if (field == UINT32_MAX) field = extra.at<uint64_t>(std::exchange(next, next + 8));
    }
  }
}

std::pair<std::string, FileRange> read_entry(const std::filesystem::path& file, ByteStream& directory) {
  const Record entry(directory, kDirectoryEntry, 46);
  const std::string name = directory.read_text(entry.at<uint16_t>(28));
  std::array<uint64_t, 3> fields = {entry.at<uint32_t>(24), entry.at<uint32_t>(20), entry.at<uint32_t>(42)};
  widen(fields, Record(directory.read_text(entry.at<uint16_t>(30))));
  directory.read_text(entry.at<uint16_t>(32));  // a comment
  const auto [size, stored_size, header_offset] = fields;
  const auto method = entry.at<uint16_t>(10);
  if ((entry.at<uint16_t>(8) & 1) != 0) fail("it is encrypted");
  if (method != kStored && method != kDeflated)
    fail("it uses the zip compression method {}; save it with numpy.savez or numpy.savez_compressed", method);

  ByteStream member = stream_from(file, header_offset);
  const Record header(member, kLocalHeader, 30);
  if (member.read_text(header.at<uint16_t>(26)) != name || stored_size > member.remaining())
    fail("it is damaged: a member does not match the zip directory");
  return {name,
          {.file = file,
           .offset = header_offset + header.size() + name.size() + header.at<uint16_t>(28),
           .size = size,
           .deflated = method == kDeflated,
           .crc32 = entry.at<uint32_t>(16)}};
}

/// The fields that a member's header and its directory entry share.
std::string shared_fields(const std::string& name, const std::string& data) {
  constexpr int kVersion = 20;
  constexpr int kFirstDayOf1980 = 0x21;
  std::string fields;
  for (const int field : {kVersion, 0, int{kStored}, 0, kFirstDayOf1980})
    append_number<uint16_t>(fields, field);
  append_number<uint32_t>(fields, crc32_of(data.data(), data.size()));
  append_number<uint32_t>(fields, data.size());
  append_number<uint32_t>(fields, data.size());
  append_number<uint16_t>(fields, name.size());
  append_number<uint16_t>(fields, 0);
  return fields;
}

}  // namespace

std::map<std::string, FileRange> list_zip(const std::filesystem::path& file) {
  const Directory directory = find_directory(file);
  ByteStream stream = stream_from(file, directory.offset);
  std::map<std::string, FileRange> members;
  for (uint64_t i = 0; i < directory.entries; ++i) {
    auto [name, range] = read_entry(file, stream);
    members[name] = std::move(range);  // the last of a name counts, as in Python
  }
  const std::string next = stream.read_text(4);
  if (next != kEnd && next != kZip64End)
    fail("it is damaged: the zip directory does not end where it should");
  return members;
}

std::string make_zip(const std::map<std::string, std::string>& members) {
  std::string archive;
  std::string directory;
  for (const auto& [name, data] : members) {
    const std::string fields = shared_fields(name, data);
    directory.append(kDirectoryEntry).append(fields, 0, 2).append(fields).append(10, '\0');
    append_number<uint32_t>(directory, archive.size());
    directory += name;
    archive.append(kLocalHeader).append(fields).append(name).append(data);
  }
  const size_t directory_offset = archive.size();
  if (directory_offset >= UINT32_MAX) fail("karat writes .npz files of up to 4 GiB; use .h5 or .safetensors");
  archive.append(directory).append(kEnd).append(4, '\0');
  append_number<uint16_t>(archive, members.size());
  append_number<uint16_t>(archive, members.size());
  append_number<uint32_t>(archive, directory.size());
  append_number<uint32_t>(archive, directory_offset);
  archive.append(2, '\0');
  return archive;
}

}  // namespace karat
