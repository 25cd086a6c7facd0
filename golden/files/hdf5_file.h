// The part of HDF5 that karat uses. Every failure is an Error; the caller adds the file's name.
#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <utility>

#include "golden/files/stored_tensor.h"
#include "reference/core/text.h"

namespace karat::hdf5 {

/// Owns one of the library's identifiers.
class Handle {
 public:
  /// Throws the library's error if `id` is the result of a failed call.
  explicit Handle(int64_t id);
  Handle(Handle&& other) noexcept : id_(std::exchange(other.id_, -1)) {}
  Handle& operator=(Handle&&) = delete;
  ~Handle();

  [[nodiscard]] int64_t id() const { return id_; }

 private:
  int64_t id_;
};

/// A group or a dataset. It must not outlive its File.
class Node {
 public:
  explicit Node(int64_t id) : handle_(id) {}

  [[nodiscard]] bool has(const std::string& child) const;
  [[nodiscard]] Node open(const std::string& path) const;
  /// By path, the datasets at any depth below this group, through up to `link_depth` links to groups in other
  /// files. What cannot be opened is among them, with the reason.
  [[nodiscard]] std::map<std::string, std::string> datasets(int link_depth = 2) const;

  [[nodiscard]] bool has_attribute(const std::string& name) const;
  /// Empty if the attribute is absent or is not one string.
  [[nodiscard]] std::string text(const std::string& name) const;
  [[nodiscard]] int64_t integer(const std::string& name) const;
  [[nodiscard]] double real(const std::string& name) const;

  /// A dataset's type, which its `dtype` attribute may refine.
  [[nodiscard]] StoredType type() const;
  [[nodiscard]] Shape shape() const;
  /// Reads a whole dataset, little-endian, and checks its `crc32` attribute if it has one.
  void read(std::span<uint8_t> bytes) const;

  [[nodiscard]] Node add_group(const std::string& name) const;
  /// Adds a dataset with `dtype` and `crc32` attributes. Floats narrower than f32 go in as unsigned integers.
  void add_dataset(const std::string& name, DType dtype, const Shape& shape, const void* data) const;
  void add_dataset(const std::string& name, const Tensor& tensor) const {
    add_dataset(name, tensor.dtype(), tensor.shape(), tensor.data());
  }
  void set_text(const std::string& name, std::string_view text) const;
  void set_integer(const std::string& name, int64_t number) const;
  void set_real(const std::string& name, double number) const;

  [[nodiscard]] int64_t id() const { return handle_.id(); }

 private:
  Handle handle_;
};

/// The library is not thread-safe, so only one thread at a time holds it.
class Session {
 public:
  Session();

 private:
  std::unique_lock<std::recursive_mutex> lock_;
};

/// A file opened for reading.
class File : private Session, public Node {
 public:
  explicit File(const std::filesystem::path& path);
};

/// The bytes of a new file whose root group `fill` has filled. The same calls give the same bytes.
std::string make_file(const std::function<void(const Node&)>& fill);

}  // namespace karat::hdf5
