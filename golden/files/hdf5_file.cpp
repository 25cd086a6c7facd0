#include "golden/files/hdf5_file.h"

#include <fnmatch.h>

#include "golden/files/hdf5_storage.h"

namespace karat::hdf5 {
namespace {

using Kind = StoredType::Kind;

void start_library() {
  H5dont_atexit();           // its clean-up prints complaints after a damaged file
  H5PLset_loading_state(0);  // a plugin would bring a second copy of the library
  register_filters();
}

/// Without times in the objects, the same contents give the same bytes.
Handle timeless(hid_t property_class) {
  Handle properties(H5Pcreate(property_class));
  checked(H5Pset_obj_track_times(properties.id(), false));
  return properties;
}

/// Makes the library build a file inside `image`. H5Fget_file_image would be simpler, but in 1.10 the copy it
/// returns has a wrong checksum.
H5FD_file_image_callbacks_t keep_image_in(std::string& image) {
  const auto resize = [](void* /*old*/, size_t size, H5FD_file_image_op_t, void* out) -> void* {
    static_cast<std::string*>(out)->resize(size);
    return static_cast<std::string*>(out)->data();
  };
  return {.image_realloc = resize,
          .image_free = [](void*, H5FD_file_image_op_t, void*) -> herr_t { return 0; },
          .udata_copy = [](void* out) { return out; },
          .udata_free = [](void*) -> herr_t { return 0; },
          .udata = &image};
}

hid_t create_in(std::string& image) {
  const Handle access(H5Pcreate(H5P_FILE_ACCESS));
  H5FD_file_image_callbacks_t callbacks = keep_image_in(image);
  checked(H5Pset_fapl_core(access.id(), size_t{1} << 16, false));
  checked(H5Pset_file_image_callbacks(access.id(), &callbacks));
  checked(H5Pset_meta_block_size(access.id(), 0));
  checked(H5Pset_small_data_block_size(access.id(), 0));
  // The 1.10 layout is compact, and all its metadata has checksums.
  checked(H5Pset_libver_bounds(access.id(), H5F_LIBVER_V110, H5F_LIBVER_V110));
  // The library first tries to open a file of this name, and no file can have it.
  return H5Fcreate("/dev/null/karat", H5F_ACC_TRUNC, timeless(H5P_FILE_CREATE).id(), access.id());
}

hid_t open_for_reading(const std::filesystem::path& path) {
  const Handle access(H5Pcreate(H5P_FILE_ACCESS));
  checked(H5Pset_file_locking(access.id(), false, true));  // network file systems often have no locks
  // Checked here, as closing `access` clears the error stack.
  return checked(H5Fopen(path.c_str(), H5F_ACC_RDONLY, access.id()));
}

Handle complex_type(hid_t part, const std::string& real_name, const std::string& imaginary_name) {
  const size_t bytes = H5Tget_size(part);
  Handle type(H5Tcreate(H5T_COMPOUND, 2 * bytes));
  checked(H5Tinsert(type.id(), real_name.c_str(), 0, part));
  checked(H5Tinsert(type.id(), imaginary_name.c_str(), bytes, part));
  return type;
}

hid_t scalar_type(DType dtype) {
  switch (scalar_dtype(dtype)) {
    case DType::f64:
      return H5T_IEEE_F64LE;
    case DType::f32:
    case DType::tf32:
      return H5T_IEEE_F32LE;
    case DType::i8:
      return H5T_STD_I8LE;
    case DType::i32:
      return H5T_STD_I32LE;
    case DType::i64:
      return H5T_STD_I64LE;
    default:
      return element_bytes(dtype) == 2 ? H5T_STD_U16LE : H5T_STD_U8LE;
  }
}

std::string member_name(hid_t type, unsigned index) {
  char* name = H5Tget_member_name(type, index);
  std::string copy = name == nullptr ? "" : name;
  H5free_memory(name);
  return copy;
}

bool is_complex_pair(hid_t type) {
  return H5Tget_nmembers(type) == 2 && H5Tget_member_class(type, 0) == H5T_FLOAT &&
         H5Tget_member_class(type, 1) == H5T_FLOAT && lowercase(member_name(type, 0)).starts_with('r') &&
         lowercase(member_name(type, 1)).starts_with('i');
}

bool is_boolean(hid_t enumeration) {
  std::array<uint8_t, 2> values{};
  if (H5Tget_size(enumeration) != 1 || H5Tget_nmembers(enumeration) != 2) return false;
  for (const unsigned i : {0, 1}) checked(H5Tget_member_value(enumeration, i, &values[i]));
  return values[0] + values[1] == 1;
}

StoredType classify(hid_t type) {
  const int bytes = static_cast<int>(std::min<size_t>(H5Tget_size(type), 1024));
  switch (H5Tget_class(type)) {
    case H5T_INTEGER:
      return StoredType::of(H5Tget_sign(type) == H5T_SGN_NONE ? Kind::unsigned_integer : Kind::signed_integer,
                            bytes);
    case H5T_FLOAT:
      return bytes == 2 && H5Tget_ebias(type) == 127 ? StoredType::of(DType::bf16)
                                                     : StoredType::of(Kind::real, bytes);
    case H5T_ENUM:  // h5py's bool
      return is_boolean(type) ? StoredType::of(Kind::boolean, 1) : StoredType::other("an enum");
    case H5T_OPAQUE:
    case H5T_BITFIELD:
      return StoredType::of(Kind::raw, bytes);
    case H5T_COMPOUND:
      return is_complex_pair(type) ? StoredType::of(Kind::complex, bytes) : StoredType::other("records");
    default:
      return StoredType::other("text or objects");
  }
}

Handle little_endian(hid_t type) {
  if (H5Tget_class(type) == H5T_COMPOUND) {
    return complex_type(H5Tget_size(type) == 8 ? H5T_IEEE_F32LE : H5T_IEEE_F64LE, member_name(type, 0),
                        member_name(type, 1));
  }
  Handle copy(H5Tcopy(type));
  if (H5Tget_size(type) > 1 && H5Tget_order(type) == H5T_ORDER_BE)
    checked(H5Tset_order(copy.id(), H5T_ORDER_LE));
  return copy;
}

/// Such as float8_e4m3fnuz, whose bits would pass for another format's. PyTorch's packed FP4 ends in _x2.
bool names_unknown_float(const std::string& name) {
  if (name.ends_with("_x2") && parse_dtype(name.substr(0, name.size() - 3))) return false;
  const std::string lower = lowercase(name);
  return fnmatch("*float*", lower.c_str(), 0) == 0 || fnmatch("*e[0-9]m[0-9]*", lower.c_str(), 0) == 0;
}

bool is_single(const Handle& attribute) {
  return H5Sget_simple_extent_npoints(Handle(H5Aget_space(attribute.id())).id()) == 1;
}

template <class Number>
Number read_number(hid_t owner, const std::string& name, hid_t type) {
  const Handle attribute(H5Aopen(owner, name.c_str(), H5P_DEFAULT));
  if (!is_single(attribute)) fail("the attribute {} is not one number", name);
  Number number{};
  checked(H5Aread(attribute.id(), type, &number));
  return number;
}

void write_attribute(hid_t owner, const std::string& name, hid_t type, const void* value) {
  const Handle space(H5Screate(H5S_SCALAR));
  const Handle attribute(H5Acreate2(owner, name.c_str(), type, space.id(), H5P_DEFAULT, H5P_DEFAULT));
  checked(H5Awrite(attribute.id(), type, value));
}

}  // namespace

Handle::Handle(int64_t id) : id_(checked(id)) {}

Handle::~Handle() {
  if (id_ >= 0) H5Idec_ref(id_);
}

bool Node::has(const std::string& child) const {
  return checked(H5Lexists(id(), child.c_str(), H5P_DEFAULT)) > 0;
}

Node Node::open(const std::string& path) const { return Node(H5Oopen(id(), path.c_str(), H5P_DEFAULT)); }

std::map<std::string, std::string> Node::datasets(int link_depth) const {
  std::vector<std::pair<std::string, H5L_type_t>> links;
  const auto collect = [](hid_t, const char* path, const H5L_info_t* link, void* out) -> herr_t {
    static_cast<decltype(links)*>(out)->emplace_back(path, link->type);
    return 0;
  };
  checked(H5Lvisit(id(), H5_INDEX_NAME, H5_ITER_NATIVE, collect, &links));
  std::map<std::string, std::string> found;
  for (const auto& [path, link] : links) {
    try {
      const Node child = open(path);
      const H5I_type_t kind = H5Iget_type(child.id());
      if (kind == H5I_DATASET) found[path] = "";
      if (kind != H5I_GROUP || link != H5L_TYPE_EXTERNAL || link_depth == 0) continue;
      for (auto& [inner, obstacle] : child.datasets(link_depth - 1))
        found[path + "/" + inner] = std::move(obstacle);
    } catch (const Error& error) {
      found[path] = link == H5L_TYPE_HARD ? error.what()
                                          : fmt::format("it is a link that leads nowhere; {}", error.what());
    }
  }
  return found;
}

bool Node::has_attribute(const std::string& name) const { return checked(H5Aexists(id(), name.c_str())) > 0; }

std::string Node::text(const std::string& name) const {
  if (!has_attribute(name)) return {};
  const Handle attribute(H5Aopen(id(), name.c_str(), H5P_DEFAULT));
  const Handle type(H5Aget_type(attribute.id()));
  if (H5Tget_class(type.id()) != H5T_STRING || !is_single(attribute)) return {};
  if (H5Tis_variable_str(type.id()) > 0) {
    char* letters = nullptr;
    checked(H5Aread(attribute.id(), type.id(), static_cast<void*>(&letters)));
    std::string text = letters == nullptr ? "" : letters;
    H5free_memory(letters);
    return text;
  }
  std::string text(H5Tget_size(type.id()), '\0');
  checked(H5Aread(attribute.id(), type.id(), text.data()));
  text.erase(text.find_last_not_of('\0') + 1);
  return text;
}

int64_t Node::integer(const std::string& name) const {
  return read_number<int64_t>(id(), name, H5T_STD_I64LE);
}

double Node::real(const std::string& name) const { return read_number<double>(id(), name, H5T_IEEE_F64LE); }

StoredType Node::type() const {
  StoredType type = classify(Handle(H5Dget_type(id())).id());
  const std::string name = text("dtype");
  const std::optional<DType> named = parse_dtype(name);
  const bool holds_bits = type.kind != Kind::real && type.kind != Kind::complex;
  if (!named && holds_bits && names_unknown_float(name)) return StoredType::other(name);
  if (!named || element_bytes(*named) != type.bytes || type.kind == Kind::other) return type;
  return holds_bits || *named == DType::tf32 ? StoredType::of(*named) : type;
}

Shape Node::shape() const {
  const Handle space(H5Dget_space(id()));
  if (H5Sget_simple_extent_type(space.id()) == H5S_NULL) return {0};
  std::vector<hsize_t> extents(checked(H5Sget_simple_extent_ndims(space.id())));
  std::vector<hsize_t> limits(extents.size());
  checked(H5Sget_simple_extent_dims(space.id(), extents.data(), limits.data()));
  if (!std::equal(extents.begin(), extents.end(), limits.begin(), std::less_equal()))
    fail("it is damaged: a dataset is larger than its own limits");
  return {extents.begin(), extents.end()};
}

void Node::read(std::span<uint8_t> bytes) const {
  const Handle stored(H5Dget_type(id()));
  const StoredType element = classify(stored.id());
  if (element.kind == Kind::other || count_elements(shape()) * element.bytes != std::ssize(bytes)) {
    fail("a dataset of {} {} does not take {} bytes", element.name, format_shape(shape()), bytes.size());
  }
  if (!bytes.empty()) read_elements(id(), little_endian(stored.id()).id(), bytes.data());
  if (has_attribute("crc32") && integer("crc32") != crc32_of(bytes.data(), bytes.size())) {
    fail("a dataset does not match its crc32 checksum");
  }
}

Node Node::add_group(const std::string& name) const {
  const Handle properties = timeless(H5P_GROUP_CREATE);
  // Dense link storage starts at over a kilobyte.
  checked(H5Pset_link_phase_change(properties.id(), 256, 128));
  return Node(H5Gcreate2(id(), name.c_str(), H5P_DEFAULT, properties.id(), H5P_DEFAULT));
}

void Node::add_dataset(const std::string& name, DType dtype, const Shape& shape, const void* data) const {
  const std::vector<hsize_t> extents(shape.begin(), shape.end());
  const int rank = static_cast<int>(extents.size());
  const int64_t bytes = count_elements(shape) * element_bytes(dtype);
  const Handle space(H5Screate_simple(rank, extents.data(), nullptr));
  const Handle type =
      is_complex(dtype) ? complex_type(scalar_type(dtype), "r", "i") : Handle(H5Tcopy(scalar_type(dtype)));
  const Handle properties = timeless(H5P_DATASET_CREATE);
  // Compression gains nothing on a tiny dataset, and would make a large failure slow to save.
  if (bytes >= 256 && bytes <= 1 << 20) {
    checked(H5Pset_chunk(properties.id(), rank, extents.data()));
    checked(H5Pset_shuffle(properties.id()));
    checked(H5Pset_deflate(properties.id(), 6));
  }
  const Node dataset(
      H5Dcreate2(id(), name.c_str(), type.id(), space.id(), H5P_DEFAULT, properties.id(), H5P_DEFAULT));
  if (bytes > 0) checked(H5Dwrite(dataset.id(), type.id(), H5S_ALL, H5S_ALL, H5P_DEFAULT, data));
  dataset.set_text("dtype", name_of(dtype));
  dataset.set_integer("crc32", crc32_of(data, bytes));
}

void Node::set_text(const std::string& name, std::string_view text) const {
  // Of fixed length, because strings of variable length live in a heap that has no checksum.
  const std::string terminated(text);
  const Handle type(H5Tcopy(H5T_C_S1));
  checked(H5Tset_size(type.id(), text.size() + 1));
  checked(H5Tset_cset(type.id(), H5T_CSET_UTF8));
  write_attribute(id(), name, type.id(), terminated.c_str());
}

void Node::set_integer(const std::string& name, int64_t number) const {
  write_attribute(id(), name, H5T_STD_I64LE, &number);
}

void Node::set_real(const std::string& name, double number) const {
  write_attribute(id(), name, H5T_IEEE_F64LE, &number);
}

Session::Session() {
  static std::recursive_mutex mutex;
  static std::once_flag started;
  lock_ = std::unique_lock(mutex);
  std::call_once(started, start_library);
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);  // per thread in some builds
}

File::File(const std::filesystem::path& path) : Node(open_for_reading(path)) {}

std::string make_file(const std::function<void(const Node&)>& fill) {
  const Session session;
  std::string image;
  size_t size = 0;
  {
    const Node root(create_in(image));
    fill(root);
    checked(H5Fflush(root.id(), H5F_SCOPE_GLOBAL));
    size = checked(H5Fget_file_image(root.id(), nullptr, 0));
  }
  image.resize(size);
  return image;
}

}  // namespace karat::hdf5
