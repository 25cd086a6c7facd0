#include "golden/files/tensor_file.h"

#include "golden/files/atomic_file.h"
#include "golden/files/file_formats.h"
#include "golden/files/zip_archive.h"
#include "reference/core/error.h"
#include "reference/core/text.h"

namespace karat {
namespace {

namespace fs = std::filesystem;

/// A Python string literal.
std::string python_quote(std::string_view text) {
  std::string quoted = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') quoted += '\\';
    quoted += letter == '\n' ? std::string("\\n") : std::string(1, letter);
  }
  return quoted + "\"";
}

/// The recipe names a nested tensor by its path, as in layer/0/x, and overwrites nothing.
[[noreturn]] void refuse_pickle(const fs::path& file) {
  fs::path target = fs::path(file).replace_extension(".safetensors");
  for (int number = 2; exists(target); ++number)
    target = fs::path(file).replace_extension(fmt::format(".{}.safetensors", number));
  const std::string script = fmt::format(
      "import torch, safetensors.torch as st; t = torch.load({}, map_location=\"cpu\", weights_only=True); "
      "parts = lambda t: t.items() if isinstance(t, dict) else enumerate(t) if isinstance(t, (list, tuple)) "
      "else (); "
      "flat = lambda t, path: [(path, t)] if torch.is_tensor(t) else [x for k, v in parts(t) for x in "
      "flat(v, path + [str(k)])]; "
      "st.save_file({{\"/\".join(path) or {}: v.detach().contiguous().clone() for path, v in flat(t, [])}}, "
      "{})",
      python_quote(file.string()), python_quote(file.stem().string()), python_quote(target.string()));
  fail("it is a pickle, which only Python can read. Convert it with:\n  python -c {}", shell_quote(script));
}

std::vector<StoredTensor> list_npz(const fs::path& file) {
  std::vector<StoredTensor> tensors;
  for (const auto& [name, range] : list_zip(file)) {
    if (name.ends_with("data.pkl")) refuse_pickle(file);
    if (name.ends_with(".npy") && !name.starts_with("__MACOSX/"))
      tensors.push_back(list_npy(name.substr(0, name.size() - 4), range));
  }
  return tensors;
}

bool is_hdf5(const FileRange& whole) {
  constexpr std::string_view kMagic = "\x89HDF\r\n\x1a\n";
  // The signature may follow a user block, as in MATLAB's files.
  for (uint64_t at = 0; at + kMagic.size() <= whole.size; at = std::max<uint64_t>(2 * at, 512)) {
    if (ByteStream({.file = whole.file, .offset = at, .size = kMagic.size()}).read_text(kMagic.size()) ==
        kMagic)
      return true;
  }
  return false;
}

TensorFile list_any(const fs::path& file) {
  using namespace std::string_view_literals;
  const FileRange whole = FileRange::whole(file);
  const std::string start = ByteStream(whole).read_text(std::min<uint64_t>(whole.size, 64));
  // Raw elements may start like anything, so in a file that may hold them only long signatures count.
  const bool may_be_raw = contains({".bin", ".raw", ".dat"}, lowercase(file.extension().string()));
  if (start.starts_with(kNpyMagic)) return {.tensors = {list_npy(file.stem().string(), whole)}};
  if (start.size() > 8 && start.substr(5).starts_with(may_be_raw ? "\0\0\0{\""sv : "\0\0\0{"sv))
    return {.tensors = list_safetensors(file)};
  if (start.starts_with(may_be_raw ? "PK\3\4" : "PK")) return {.tensors = list_npz(file)};
  if (is_hdf5(whole)) return list_hdf5(file);
  if (start.starts_with("version https://git-lfs"))
    fail("it is a Git LFS pointer; fetch the file with git lfs pull");
  if (start.starts_with("\x80\x02\x8a\x0a\x6c\xfc")) refuse_pickle(file);  // PyTorch's older format
  if (may_be_raw) return {.is_raw = true};
  if (start.empty()) fail("it is empty");
  if (start.size() > 8 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5) refuse_pickle(file);
  if (start.starts_with('{')) return {.tensors = list_safetensors_index(file)};
  if (start.starts_with("\x1f\x8b")) fail("it is compressed with gzip; unpack it first");
  if (start.starts_with("MATLAB 5.0")) fail("it is in one of MATLAB's older formats; save it with -v7.3");
  fail(
      "it is damaged, or is not an .h5, .npy, .npz or .safetensors file. A file of raw elements has to end "
      "in .bin");
}

std::string make_npz(const Tensors& tensors) {
  std::map<std::string, std::string> members;
  for (const auto& [name, tensor] : tensors) members[name + ".npy"] = make_npy(tensor);
  return make_zip(members);
}

auto* maker_for(const fs::path& file) {
  const std::string extension = lowercase(file.extension().string());
  if (extension == ".h5" || extension == ".hdf5") return make_hdf5;
  if (extension == ".npz") return make_npz;
  if (extension == ".safetensors") return make_safetensors;
  fail("cannot write {}: the name must end in .h5, .npz or .safetensors", file.string());
}

}  // namespace

TensorFile open_tensor_file(const fs::path& file) {
  check_readable(file);
  TensorFile contents;
  try {
    contents = list_any(file);
  } catch (const Error& error) {
    fail("cannot read {}: {}", file.string(), error.what());
  }
  for (StoredTensor& tensor : contents.tensors) {
    tensor.read = [file, name = tensor.name, read = tensor.read](std::span<uint8_t> bytes) {
      try {
        read(bytes);
      } catch (const Error& error) {
        fail("cannot read {} in {}: {}", name, file.string(), error.what());
      }
    };
  }
  return contents;
}

StoredTensor raw_tensor(const fs::path& file, DType dtype, const Shape& shape) {
  const FileRange whole = FileRange::whole(file);
  const int64_t count = count_elements(shape);
  const int64_t cols = count == 0 || shape.empty() ? 1 : shape.back();
  const int64_t row_bytes = ceil_div(cols, 2);
  const bool is_packed = dtype == DType::e2m1 && std::cmp_not_equal(whole.size, count);
  if (const int64_t bytes = is_packed ? count / cols * row_bytes : count * element_bytes(dtype);
      std::cmp_not_equal(whole.size, bytes)) {
    fail("{} {} takes {} bytes, but {} holds {}. A raw file needs its dims and dtype in the case line",
         name_of(dtype), format_shape(shape), bytes, file.string(), whole.size);
  }
  const auto read = [=](std::span<uint8_t> bytes) {
    ByteStream(whole).read(bytes.first(whole.size));
    for (int64_t i = is_packed ? count : 0; i-- > 0;)
      bytes[i] = bytes[i / cols * row_bytes + i % cols / 2] >> 4 * (i % cols % 2) & 0xF;
  };
  return {.name = file.stem(), .type = StoredType::of(dtype), .shape = shape, .read = read};
}

void check_tensor_file_name(const fs::path& file) { maker_for(file); }

void write_tensor_file(const fs::path& file, const Tensors& tensors) {
  write_atomically(file, maker_for(file)(tensors));
}

}  // namespace karat
