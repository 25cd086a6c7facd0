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

[[noreturn]] void refuse_pickle(const fs::path& file) {
  const std::string script = fmt::format(
      "import torch, safetensors.torch as st; t = torch.load({}, map_location=\"cpu\", weights_only=True); "
      "t = t if isinstance(t, dict) else {{{}: t}}; "
      "st.save_file({{k: v.detach().contiguous().clone() for k, v in t.items() if torch.is_tensor(v)}}, {})",
      python_quote(file.string()), python_quote(file.stem().string()),
      python_quote(fs::path(file).replace_extension(".safetensors").string()));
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

bool is_hdf5(std::string_view start) {
  constexpr std::string_view kMagic = "\x89HDF\r\n\x1a\n";
  // The signature may follow a user block, as in MATLAB's files.
  for (size_t at = 0; at < start.size(); at = std::max<size_t>(2 * at, 512)) {
    if (start.substr(at).starts_with(kMagic)) return true;
  }
  return false;
}

TensorFile list_any(const fs::path& file) {
  const FileRange whole = FileRange::whole(file);
  const std::string start = ByteStream(whole).read_text(std::min<uint64_t>(whole.size, 8200));
  if (start.empty()) fail("it is empty");
  if (start.starts_with(kNpyMagic)) return {.tensors = {list_npy(file.stem().string(), whole)}};
  if (start.size() > 8 && start.compare(5, 4, std::string_view("\0\0\0{", 4)) == 0)
    return {.tensors = list_safetensors(file)};
  if (start.starts_with("PK")) return {.tensors = list_npz(file)};
  if (is_hdf5(start)) return list_hdf5(file);
  if (start.size() > 8 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5) refuse_pickle(file);
  if (start.starts_with("version https://git-lfs"))
    fail("it is a Git LFS pointer; fetch the file with git lfs pull");
  if (start.starts_with("\x1f\x8b")) fail("it is compressed with gzip; unpack it first");
  fail("it is damaged, or is not an .h5, .npy, .npz or .safetensors file");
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

void check_tensor_file_name(const fs::path& file) { maker_for(file); }

void write_tensor_file(const fs::path& file, const Tensors& tensors) {
  write_atomically(file, maker_for(file)(tensors));
}

}  // namespace karat
