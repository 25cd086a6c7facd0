// safetensors: the length of a JSON header, the header, then the tensors' bytes.
#include <nlohmann/json.hpp>
#include <set>

#include "golden/files/file_formats.h"
#include "reference/core/error.h"
#include "reference/core/text.h"

namespace karat {
namespace {

using Kind = StoredType::Kind;

StoredType parse_type(const std::string& name) {
  if (const auto dtype = parse_dtype(name)) return StoredType::of(*dtype);
  if (name == "BOOL") return StoredType::of(Kind::boolean, 1);
  if (!contains({"I16", "U16", "U32", "U64"}, name)) return StoredType::other(name);
  return StoredType::of(name[0] == 'I' ? Kind::signed_integer : Kind::unsigned_integer,
                        std::stoi(name.substr(1)) / 8);
}

std::string type_name(DType dtype) {
  constexpr std::array<std::string_view, kFormats.size()> kNames = {
      "F64",     "F32", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2", "",
      "F8_E8M0", "C64", "",    "I8",  "U8",   "I32",     "I64"};
  return std::string(kNames[static_cast<size_t>(dtype)]);
}

/// F4 holds two elements a byte, the first in the low bits.
void read_nibbles(const FileRange& range, std::span<uint8_t> codes) {
  ByteStream(range).read(codes.first(range.size));
  for (size_t i = codes.size(); i-- > 0;) codes[i] = codes[i / 2] >> 4 * (i % 2) & 0xF;
}

StoredTensor parse_entry(const std::string& name, const nlohmann::json& entry, const FileRange& data) {
  StoredTensor tensor{.name = name,
                      .type = parse_type(entry.at("dtype").get<std::string>()),
                      .shape = entry.at("shape").get<Shape>()};
  const auto [begin, end] = entry.at("data_offsets").get<std::array<uint64_t, 2>>();
  if (end > data.size)
    fail("it is truncated: {} ends at byte {} of the data, which has {}", name, end, data.size);
  const bool is_packed = tensor.type.dtype == DType::e2m1;
  const int64_t count = count_elements(tensor.shape);
  const uint64_t bytes = is_packed ? ceil_div(count, 2) : count * tensor.type.bytes;
  if (tensor.type.kind != Kind::other && (begin > end || end - begin != bytes)) {
    fail("it is damaged: {} is {} {} but lies between bytes {} and {}", name, tensor.type.name,
         format_shape(tensor.shape), begin, end);
  }
  const FileRange range{.file = data.file, .offset = data.offset + begin, .size = bytes};
  tensor.read = [range, is_packed](std::span<uint8_t> elements) {
    is_packed ? read_nibbles(range, elements) : ByteStream(range).read(elements);
  };
  return tensor;
}

}  // namespace

std::vector<StoredTensor> list_safetensors(const std::filesystem::path& file) {
  ByteStream stream(FileRange::whole(file));
  const std::string header = stream.read_text(stream.read_number<uint64_t>());
  const FileRange data{.file = file, .offset = sizeof(uint64_t) + header.size(), .size = stream.remaining()};
  std::vector<StoredTensor> tensors;
  try {
    const nlohmann::json entries = nlohmann::json::parse(header);
    for (const auto& item : entries.items()) {
      if (item.key() != "__metadata__") tensors.push_back(parse_entry(item.key(), item.value(), data));
    }
  } catch (const nlohmann::json::exception& error) {
    fail("its header is damaged: {}", std::string_view(error.what()).substr(0, 200));
  }
  return tensors;
}

std::vector<StoredTensor> list_safetensors_index(const std::filesystem::path& file) {
  constexpr uint64_t kLargestBytes = uint64_t{64} << 20;
  if (file_size(file) > kLargestBytes) fail("it is over the limit of 64 MiB for a safetensors index");
  std::map<std::string, std::set<std::string>> names_by_shard;
  try {
    const nlohmann::json index = nlohmann::json::parse(std::ifstream(file));
    for (const auto& item : index.at("weight_map").items())
      names_by_shard[item.value().get<std::string>()].insert(item.key());
  } catch (const nlohmann::json::exception& error) {
    fail("it is damaged, or is not a safetensors index: {}", std::string_view(error.what()).substr(0, 200));
  }
  std::vector<StoredTensor> tensors;
  for (auto& [shard, names] : names_by_shard) {
    const std::filesystem::path path = file.parent_path() / shard;
    std::string cause = "it lacks the tensor";
    try {
      check_readable(path);
      for (StoredTensor& tensor : list_safetensors(path)) {
        if (names.erase(tensor.name) > 0) tensors.push_back(std::move(tensor));
      }
    } catch (const Error& error) {
      cause = error.what();
    }
    for (const std::string& name : names)
      tensors.push_back({.name = name, .obstacle = fmt::format("it is in {}: {}", shard, cause)});
  }
  return tensors;
}

std::string make_safetensors(const Tensors& tensors) {
  nlohmann::json entries = nlohmann::json::object();
  std::string data;
  const auto add = [&](const std::string& name, const Tensor& tensor) {
    if (type_name(tensor.dtype()).empty())
      fail("safetensors has no {} for {}; use .h5 or .npz", name_of(tensor.dtype()), name);
    entries[name] = {{"dtype", type_name(tensor.dtype())},
                     {"shape", tensor.shape()},
                     {"data_offsets", {data.size(), data.size() + tensor.size_bytes()}}};
    data += chars_of(tensor);
  };
  // Wide elements first, which keeps every tensor aligned.
  for (const int bytes : {16, 8, 4, 2, 1}) {
    for (const auto& [name, tensor] : tensors) {
      if (element_bytes(tensor.dtype()) != bytes) continue;
      tensor.dtype() == DType::e2m1 ? add(name, converted(tensor, DType::e4m3)) : add(name, tensor);
    }
  }
  std::string header = entries.dump();
  header.resize(round_up(std::ssize(header), 8), ' ');
  std::string preamble;
  append_number<uint64_t>(preamble, header.size());
  data.insert(0, preamble + header);
  return data;
}

}  // namespace karat
