#include "golden/files/byte_stream.h"

#include <unistd.h>
#include <zlib.h>

#include <cerrno>

#include "golden/files/stored_tensor.h"
#include "reference/core/error.h"

namespace karat {

void ByteStream::EndInflater::operator()(z_stream_s* stream) const {
  inflateEnd(stream);
  delete stream;
}

ByteStream::ByteStream(FileRange range) : range_(std::move(range)), file_(range_.file, std::ios::binary) {
  file_.seekg(static_cast<std::streamoff>(range_.offset));
  if (!range_.deflated) return;
  inflater_.reset(new z_stream{});
  if (inflateInit2(inflater_.get(), -MAX_WBITS) != Z_OK) fail("zlib cannot start");
  deflated_.resize(size_t{1} << 16);
}

void ByteStream::check_remaining(uint64_t size) const {
  if (size > remaining())
    fail("it is truncated or damaged: {} bytes are needed where {} remain", size, remaining());
}

size_t ByteStream::read_some(std::span<uint8_t> bytes) {
  file_.read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes));
  return file_.gcount();
}

void ByteStream::inflate_into(std::span<uint8_t> bytes) {
  z_stream& stream = *inflater_;
  while (!bytes.empty()) {
    if (stream.avail_in == 0) {
      stream.next_in = deflated_.data();
      stream.avail_in = read_some(deflated_);
    }
    stream.next_out = bytes.data();
    stream.avail_out = std::min<size_t>(bytes.size(), size_t{1} << 30);
    const int status = inflate(&stream, Z_NO_FLUSH);
    bytes = bytes.subspan(stream.next_out - bytes.data());
    if (status != Z_OK && (status != Z_STREAM_END || !bytes.empty()))
      fail("its compressed data is damaged: {}", stream.msg != nullptr ? stream.msg : "it ends early");
  }
}

void ByteStream::read(std::span<uint8_t> bytes) {
  check_remaining(bytes.size());
  if (range_.deflated) {
    inflate_into(bytes);
  } else if (read_some(bytes) != bytes.size()) {
    fail("it is truncated or damaged: the file ends early");
  }
  position_ += bytes.size();
  if (!range_.crc32) return;
  crc32_ = crc32_of(bytes.data(), bytes.size(), crc32_);
  if (remaining() == 0 && crc32_ != *range_.crc32)
    fail("it is damaged: the data does not match its checksum");
}

std::string ByteStream::read_text(uint64_t size) {
  constexpr uint64_t kLongestText = 100'000'000;  // safetensors' own limit for a header
  check_remaining(size);
  if (size > kLongestText) fail("it is damaged: a header claims {} bytes", size);
  std::string text(size, '\0');
  read({reinterpret_cast<uint8_t*>(text.data()), text.size()});
  return text;
}

void check_readable(const std::filesystem::path& file) {
  if (access(file.c_str(), R_OK) != 0)
    fail("cannot read {}: {}", file.string(), std::generic_category().message(errno));
  if (!std::filesystem::is_regular_file(file))
    fail("cannot read {}: it is not a regular file", file.string());
}

uint32_t crc32_of(const void* data, size_t bytes, uint32_t so_far) {
  return bytes == 0 ? so_far : crc32_z(so_far, static_cast<const Bytef*>(data), bytes);
}

}  // namespace karat
