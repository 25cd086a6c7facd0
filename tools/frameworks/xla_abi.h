// The part of XLA's foreign function interface that the handler reads, at major version 0. It is stated here
// so that karat builds without jaxlib. Within a major version, these structs only gain fields at their ends.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace karat::xla {

inline constexpr int kMajorVersion = 0;
inline constexpr int kMetadataExtension = 1;
inline constexpr uint32_t kMayRunInCudaGraphs = 1;
inline constexpr int kStringAttribute = 4;
inline constexpr int kInvalidArgument = 3;
inline constexpr int kBoolType = 1;
/// The element types, in the order of DType: tf32 is carried by f32, and e2m1 by u8.
inline constexpr std::array<int, 15> kTypes = {12, 11, 11, 10, 16, 20, 19, 6, 33, 15, 18, 2, 6, 4, 5};

struct Extension;

/// How most of the structs start. `size` reaches to the end of the last field.
struct Header {
  size_t size;
  Extension* extension;
};

struct Version {
  Header header;
  int major;
  int minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

struct Extension {
  size_t size;
  int type;
  Extension* next;
  Metadata* metadata;  ///< if `type` is kMetadataExtension
};

struct Text {
  const char* start;
  size_t length;
};

struct Buffer {
  Header header;
  int dtype;
  void* data;
  int64_t rank;
  const int64_t* extents;
};

struct Buffers {
  Header header;
  int64_t count;
  const int* types;
  const Buffer* const* each;
};

struct Attributes {
  Header header;
  int64_t count;
  const int* types;
  const Text* const* names;
  const void* const* values;
};

struct ErrorRequest {
  Header header;
  const char* message;
  int code;
};

struct StreamRequest {
  Header header;
  void* context;
  void* stream;
};

struct Error;

struct Api {
  Header header;
  Version version;
  const void* internal;
  Error* (*make_error)(ErrorRequest*);
  void (*read_error)();
  void (*destroy_error)();
  void (*register_handler)();
  Error* (*get_stream)(StreamRequest*);
};

struct CallFrame {
  Header header;
  const Api* api;
  void* context;
  int stage;
  Buffers operands;
  Buffers results;
  Attributes attributes;
};

}  // namespace karat::xla
