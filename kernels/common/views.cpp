// TensorView and Call.
#include <algorithm>
#include <cstring>
#include <string>

#include "karat/call.h"

namespace karat::kernels {
namespace {

DType dtype_from_dlpack(DLDataType type) {
  struct Entry {
    int code;
    int bits;
    DType dtype;
  };
  constexpr std::array<Entry, 14> kEntries = {{
      {kDLFloat, 64, DType::f64},
      {kDLFloat, 32, DType::f32},
      {kDLFloat, 16, DType::f16},
      {kDLBfloat, 16, DType::bf16},
      {KARAT_DL_E4M3, 8, DType::e4m3},
      {KARAT_DL_E5M2, 8, DType::e5m2},
      {KARAT_DL_E2M1, 4, DType::e2m1},
      {KARAT_DL_E8M0, 8, DType::e8m0},
      {kDLComplex, 64, DType::c64},
      {kDLComplex, 128, DType::c128},
      {kDLInt, 8, DType::i8},
      {kDLUInt, 8, DType::u8},
      {kDLInt, 32, DType::i32},
      {kDLInt, 64, DType::i64},
  }};
  for (const Entry& entry : kEntries) {
    if (entry.code == type.code && entry.bits == type.bits) return entry.dtype;
  }
  throw Error("no dtype has DLPack code " + std::to_string(type.code) + " and " + std::to_string(type.bits) +
              " bits");
}

int checked_rank(size_t rank) {
  if (rank <= TensorView::kMaxRank) return static_cast<int>(rank);
  throw Error("a tensor has at most " + std::to_string(TensorView::kMaxRank) + " axes, got " +
              std::to_string(rank));
}

/// Every launch looks up dozens of names, most of which differ in their first letter.
template <class Entry>
const Entry* find_named(const Entry* entries, int count, const char* name) {
  const Entry* found = std::find_if(entries, entries + count, [&](const Entry& each) {
    return each.name[0] == name[0] && std::strcmp(each.name, name) == 0;
  });
  return found != entries + count ? found : nullptr;
}

}  // namespace

TensorView TensorView::dense(const void* data, DType dtype, std::initializer_list<int64_t> shape) {
  TensorView view{.data = const_cast<void*>(data), .dtype = dtype, .rank = checked_rank(shape.size())};
  std::copy(shape.begin(), shape.end(), view.shape.begin());
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= view.shape[axis];
    if (dtype == DType::e2m1) stride += stride % 2;  // every row starts on a byte
  }
  return view;
}

int64_t TensorView::size() const {
  int64_t count = present() ? 1 : 0;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
  return count;
}

bool TensorView::is_dense() const {
  int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != stride) return size() == 0;
    stride *= shape[axis];
  }
  return true;
}

TensorView Call::tensor(const char* name) const {
  const karat_tensor* found = find_named(call_.tensors, call_.num_tensors, name);
  if (found == nullptr) return {};
  const DLTensor* tensor = &found->tensor;
  TensorView view{
      .data = tensor->data, .dtype = dtype_from_dlpack(tensor->dtype), .rank = checked_rank(tensor->ndim)};
  std::copy_n(tensor->shape, view.rank, view.shape.begin());
  std::copy_n(tensor->strides, view.rank, view.strides.begin());
  return view;
}

void* Call::checked_data(const char* name, int element_bytes) const {
  const TensorView view = tensor(name);
  if (!view.present()) {
    std::string message = std::string(call_.op) + ": the call has no tensor '" + name + "'; it has";
    for (int32_t i = 0; i < call_.num_tensors; ++i) message += std::string(" ") + call_.tensors[i].name;
    throw Error(message);
  }
  if (size_of(view.dtype) != element_bytes) {
    throw Error(std::string(call_.op) + ": " + name + " has elements of " +
                std::to_string(size_of(view.dtype)) + " bytes, but is read as a type of " +
                std::to_string(element_bytes) + "; name the kernel's dtypes in its `where`");
  }
  return view.data;
}

Launch Call::launch() const {
  const auto hint = [&](const char* name) {
    const karat_param* found = karat_find_param(&call_, name);
    return found != nullptr ? static_cast<int>(std::min<int64_t>(found->integer, INT32_MAX)) : 0;
  };
  return {.stream = call_.stream,
          .workspace = call_.workspace,
          .workspace_bytes = call_.workspace_bytes,
          .sm_cap = hint("launch.sm_cap"),
          .expected_m = hint("launch.expected_m")};
}

const karat_param& Call::param(const char* name) const {
  if (const karat_param* found = find_named(call_.params, call_.num_params, name)) return *found;
  throw Error(std::string(call_.op) + ": the call has no " + name);
}

int Call::position(const char* name, std::initializer_list<std::string_view> words) const {
  const auto* found = std::find(words.begin(), words.end(), text(name));
  if (found == words.end())
    throw Error(std::string(call_.op) + ": " + name + " cannot be " + param(name).text);
  return static_cast<int>(found - words.begin());
}

}  // namespace karat::kernels
