// NumPy's .npy: a magic word, a version, a Python dict as the header, then the elements.
#include "golden/files/file_formats.h"
#include "reference/core/error.h"
#include "reference/core/text.h"

namespace karat {
namespace {

using Kind = StoredType::Kind;

/// NumPy's letter for each StoredType::Kind.
constexpr std::string_view kKindLetters = "fciubV";

struct Header {
  StoredType type;
  Shape shape;
  bool big_endian = false;
  bool fortran_order = false;
};

/// The text from the start of a key's value onwards.
std::string_view value_of(std::string_view dict, std::string_view key) {
  const size_t at = std::min(dict.rfind(fmt::format("'{}'", key)), dict.rfind(fmt::format("\"{}\"", key)));
  const size_t start = at == std::string_view::npos ? at : dict.find_first_not_of(": ", at + key.size() + 2);
  if (start == std::string_view::npos) fail("it is damaged: the .npy header has no '{}'", key);
  return dict.substr(start);
}

StoredType parse_descr(std::string_view descr) {
  if (const size_t start = descr.find_first_not_of("<>|="); start != std::string_view::npos) {
    const size_t kind = kKindLetters.find(descr[start]);
    const int64_t bytes = parse_integer(descr.substr(start + 1)).value_or(0);
    // Of ml_dtypes' types, e5m2 alone calls itself a float; the others are saved as void.
    if (descr.substr(start) == "f1") return StoredType::of(DType::e5m2);
    if (kind != std::string_view::npos && bytes >= 1 && bytes <= 32)
      return StoredType::of(static_cast<Kind>(kind), static_cast<int>(bytes));
  }
  if (const auto dtype = parse_dtype(descr)) return StoredType::of(*dtype);
  return StoredType::other(descr.ends_with('O') ? "pickled Python objects"
                                                : fmt::format("NumPy's '{}'", descr));
}

Shape parse_shape(std::string_view text) {
  const size_t end = text.find(')');
  if (!text.starts_with('(') || end == std::string_view::npos)
    fail("it is damaged: the shape is not a tuple");
  Shape shape;
  for (const std::string& word : split(text.substr(1, end - 1), ", L")) {  // Python 2 wrote 3L
    shape.push_back(parse_integer(word).value_or(-1));
    if (shape.back() < 0) fail("it is damaged: the shape holds '{}'", word);
  }
  return shape;
}

Header read_header(ByteStream& stream) {
  if (stream.read_text(kNpyMagic.size()) != kNpyMagic) fail("it is damaged: the .npy magic word is missing");
  const int version = stream.read_number<uint16_t>() & 0xFF;
  if (version < 1 || version > 3) fail("it is in version {} of the .npy format; karat reads 1 to 3", version);
  const std::string dict =
      stream.read_text(version == 1 ? stream.read_number<uint16_t>() : stream.read_number<uint32_t>());
  const std::string_view descr = value_of(dict, "descr");
  const std::string_view order = value_of(dict, "fortran_order");
  if (!order.starts_with("True") && !order.starts_with("False"))
    fail("it is damaged: fortran_order is neither True nor False");
  return {.type = descr.starts_with('[') ? StoredType::other("records")
                                         : parse_descr(descr.substr(1, descr.find(descr[0], 1) - 1)),
          .shape = parse_shape(value_of(dict, "shape")),
          .big_endian = descr.substr(1).starts_with('>'),
          .fortran_order = order.starts_with("True")};
}

void swap_bytes(std::span<uint8_t> bytes, int64_t word_bytes) {
  parallel_for(std::ssize(bytes) / word_bytes, [&](int64_t i) {
    std::reverse(bytes.data() + i * word_bytes, bytes.data() + (i + 1) * word_bytes);
  });
}

void read_elements(const FileRange& range, std::span<uint8_t> bytes) {
  ByteStream stream(range);
  const Header header = read_header(stream);
  stream.read(bytes);
  if (header.big_endian) swap_bytes(bytes, header.type.bytes / (header.type.kind == Kind::complex ? 2 : 1));
  if (header.fortran_order) to_row_major(bytes, header.shape, header.type.bytes);
}

}  // namespace

StoredTensor list_npy(std::string name, const FileRange& range) {
  ByteStream stream(range);
  const Header header = read_header(stream);
  const uint64_t bytes = count_elements(header.shape) * header.type.bytes;
  if (header.type.kind != Kind::other && bytes != stream.remaining()) {
    fail("it is {}: {} {} takes {} bytes, and it holds {}",
         bytes > stream.remaining() ? "truncated" : "damaged, or holds several arrays", header.type.name,
         format_shape(header.shape), bytes, stream.remaining());
  }
  return {.name = std::move(name),
          .type = header.type,
          .shape = header.shape,
          .read = [range](std::span<uint8_t> elements) { read_elements(range, elements); }};
}

std::string make_npy(const Tensor& tensor) {
  const StoredType type = StoredType::of(tensor.dtype());
  if (type.kind == Kind::real && type.bytes < 4 && tensor.dtype() != DType::f16)
    return make_npy(converted(tensor, DType::f32));
  std::string dict = fmt::format("{{'descr': '<{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                                 kKindLetters[static_cast<size_t>(type.kind)], type.bytes,
                                 join(tensor.shape(), ", "), tensor.shape().size() == 1 ? "," : "");
  constexpr int64_t kPreambleBytes = 10;
  dict.resize(round_up(kPreambleBytes + std::ssize(dict) + 1, 64) - kPreambleBytes, ' ');
  dict.back() = '\n';
  std::string bytes(kNpyMagic);
  append_number<uint16_t>(bytes, 1);
  append_number<uint16_t>(bytes, dict.size());
  bytes.append(dict).append(chars_of(tensor));
  return bytes;
}

}  // namespace karat
