#include "golden/files/hdf5_storage.h"

#include "golden/files/hdf5_file.h"

namespace karat::hdf5 {
namespace {

using Extents = std::vector<hsize_t>;

/// The decoder of LZF, h5py's own compression filter. A byte below 32 starts a run of literals; any other
/// holds the length and distance of a copy. Returns 0 for damaged input.
size_t expand_lzf(std::span<const uint8_t> in, std::span<uint8_t> out) {
  size_t size = 0;
  for (size_t at = 0; at < in.size();) {
    const size_t control = in[at++];
    if (control < 32) {
      if (control >= in.size() - at || control >= out.size() - size) return 0;
      for (size_t i = 0; i <= control; ++i) out[size++] = in[at++];
      continue;
    }
    size_t length = (control >> 5) + 2;
    if (length == 9 && at < in.size()) length += in[at++];
    if (at == in.size()) return 0;
    const size_t distance = ((control & 31) << 8) + in[at++] + 1;
    if (distance > size || length > out.size() - size) return 0;
    for (; length > 0; --length, ++size) out[size] = out[size - distance];
  }
  return size;
}

/// h5py gives a chunk's expanded size as the third setting.
size_t lzf_filter(unsigned flags, size_t setting_count, const unsigned* settings, size_t bytes,
                  size_t* capacity, void** buffer) {
  if ((flags & H5Z_FLAG_REVERSE) == 0 || setting_count < 3) return 0;
  void* expanded = H5allocate_memory(settings[2], false);
  if (expanded == nullptr) return 0;
  const size_t size =
      expand_lzf({static_cast<uint8_t*>(*buffer), bytes}, {static_cast<uint8_t*>(expanded), settings[2]});
  H5free_memory(std::exchange(*buffer, expanded));
  *capacity = settings[2];
  return size == settings[2] ? size : 0;
}

void check_filters(const Handle& properties) {
  for (int i = 0; i < H5Pget_nfilters(properties.id()); ++i) {
    const H5Z_filter_t filter =
        H5Pget_filter2(properties.id(), i, nullptr, nullptr, nullptr, 0, nullptr, nullptr);
    if (H5Zfilter_avail(filter) <= 0) {
      fail("it is compressed with the HDF5 plugin filter {}; save it with gzip, lzf or no compression",
           filter);
    }
  }
}

/// Calls one of the library's functions that fill a buffer with a name, first for its length.
template <class Get>
std::string name_from(const Get& get) {
  std::string name(checked(get(nullptr, 0)), '\0');
  checked(get(name.data(), name.size() + 1));
  return name;
}

/// The library reads the fill value in place of a virtual dataset's missing source.
void check_sources(hid_t dataset, int depth) {
  const Handle properties(H5Dget_create_plist(dataset));
  check_filters(properties);
  if (H5Pget_layout(properties.id()) != H5D_VIRTUAL) return;
  if (depth == 0) fail("it is a virtual dataset whose sources nest too deeply");
  const std::filesystem::path own =
      name_from([&](char* text, size_t size) { return H5Fget_name(dataset, text, size); });
  size_t count = 0;
  checked(H5Pget_virtual_count(properties.id(), &count));
  for (size_t i = 0; i < count; ++i) {
    const std::string file = name_from(
        [&](char* text, size_t size) { return H5Pget_virtual_filename(properties.id(), i, text, size); });
    const std::string name = name_from(
        [&](char* text, size_t size) { return H5Pget_virtual_dsetname(properties.id(), i, text, size); });
    // Where the library looks: at the path from this file's folder, beside this file, and from the working
    // folder.
    std::filesystem::path path = file == "." ? own : own.parent_path() / file;
    if (!exists(path)) path = own.parent_path() / path.filename();
    if (!exists(path)) path = file;
    try {
      check_sources(File(path).open(name).id(), depth - 1);
    } catch (const Error& error) {
      fail("it is a virtual dataset whose source {}:{} cannot be read; {}", file, name, error.what());
    }
  }
}

/// The extents of a block of whole chunks that one call reads. The library takes kilobytes of memory for each
/// chunk in a call.
Extents block_extents(hid_t dataset, const Extents& whole) {
  hsize_t chunks_left = 1024;
  const Handle properties(H5Dget_create_plist(dataset));
  Extents block = whole;
  if (H5Pget_layout(properties.id()) != H5D_CHUNKED) return block;
  checked(H5Pget_chunk(properties.id(), static_cast<int>(block.size()), block.data()));
  for (size_t axis = block.size(); axis-- > 0;) {
    if (block[axis] == 0) fail("it is damaged: its chunks are empty");
    const hsize_t chunks = std::min((whole[axis] - 1) / block[axis] + 1, chunks_left);
    block[axis] *= chunks;
    chunks_left /= chunks;
  }
  return block;
}

}  // namespace

std::string last_error() {
  std::string cause;  // the innermost message of the error stack
  const auto keep_first = [](unsigned /*depth*/, const H5E_error2_t* error, void* out) -> herr_t {
    auto& text = *static_cast<std::string*>(out);
    if (text.empty() && error->desc != nullptr) text = error->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, keep_first, &cause);
  std::string text = "HDF5 says: " + cause.substr(0, cause.find('\n'));
  if (cause.find("version") == std::string::npos) return text;
  return text +
         ". Unless the file is damaged, it needs a newer HDF5 than this karat's " H5_VERSION
         ": save it without libver=\"latest\", or as .npz or .safetensors, or build karat on a newer HDF5";
}

void register_filters() {
  static const H5Z_class2_t kLzf = {
      .version = H5Z_CLASS_T_VERS, .id = 32000, .decoder_present = 1, .name = "lzf", .filter = lzf_filter};
  H5Zregister(&kLzf);
}

void read_elements(hid_t dataset, hid_t type, void* elements) {
  check_sources(dataset, 4);
  const Handle space(H5Dget_space(dataset));
  Extents whole(checked(H5Sget_simple_extent_ndims(space.id())));
  checked(H5Sget_simple_extent_dims(space.id(), whole.data(), nullptr));
  const Extents block = block_extents(dataset, whole);
  Extents start(whole.size());
  for (bool has_more = true; has_more;) {
    Extents count(whole.size());
    for (size_t axis = 0; axis < whole.size(); ++axis)
      count[axis] = std::min(block[axis], whole[axis] - start[axis]);
    if (count != whole)
      checked(H5Sselect_hyperslab(space.id(), H5S_SELECT_SET, start.data(), nullptr, count.data(), nullptr));
    checked(H5Dread(dataset, type, space.id(), space.id(), H5P_DEFAULT, elements));
    has_more = false;
    for (size_t axis = whole.size(); axis-- > 0 && !has_more;) {
      start[axis] += block[axis];
      has_more = start[axis] < whole[axis];
      if (!has_more) start[axis] = 0;
    }
  }
}

}  // namespace karat::hdf5
