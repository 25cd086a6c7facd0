// flip_sequences:   y[b,t,:] = x[b, (lengths[b] - 1 - t) mod len, :]
// shift_right:      y[b,t,:] = x[b,t-1,:], or zero bits where a sequence or a segment starts
#include "reference/ops/moved_data.h"

namespace karat {
namespace {

Shape sequence_shape(const Case& c) { return {c["batch"], c["len"], c["dim"]}; }

/// Step t of sequence b comes from step `source(b, t)`; a negative one leaves zero bits.
template <class Source>
void move_steps(const Case& c, const Tensor& x, Expectation& expected, const Source& source) {
  Tensor& y = expected.make_copied();
  const int64_t len = c["len"];
  const int64_t dim = c["dim"];
  parallel_for(dim > 0 ? c["batch"] * len : 0, dim, [&](int64_t step) {
    const int64_t b = step / len;
    const int64_t from = source(b, step % len);
    if (from >= 0) copy_elements(y, step * dim, x, (b * len + from) * dim, dim);
  });
}

/// Empty and full sequences are common.
void make_lengths(Tensor& lengths, const Making& making) {
  const int64_t len = making.c["len"];
  for (int64_t b = 0; b < lengths.size(); ++b) {
    const int64_t kind = making.random.below(2 * b, 6);
    lengths.set(b, static_cast<double>(kind < 2 ? kind * len : making.random.below(2 * b + 1, len + 1)));
  }
}

TensorSpecs flip_tensors(const Case& c) {
  TensorSpec lengths = input("lengths", DType::i32, {c["batch"]});
  lengths.make = make_lengths;
  return {input("x", c.dtype("dtype"), sequence_shape(c)), lengths,
          output("y", c.dtype("dtype"), sequence_shape(c))};
}

void check_lengths(const Case& c, const Tensors& inputs) {
  const Tensor& lengths = inputs.at("lengths");
  for (int64_t b = 0; b < lengths.size(); ++b) {
    c.require(lengths[b] >= 0 && lengths[b] <= static_cast<double>(c["len"]),
              "lengths must be from 0 to len={}, got lengths[{}] = {}", c["len"], b, lengths[b]);
  }
}

void flip_reference(const Case& c, const Tensors& inputs, const Model& /*model*/, Expected& expected) {
  const Tensor& lengths = inputs.at("lengths");
  const int64_t len = c["len"];
  move_steps(c, inputs.at("x"), expected.at("y"),
             [&](int64_t b, int64_t t) { return (static_cast<int64_t>(lengths[b]) - 1 - t + len) % len; });
}

/// Short runs of a few ids, in no order and with 0 among them.
void make_segment_ids(Tensor& ids, const Making& making) {
  int64_t id = 0;
  for (int64_t i = 0; i < ids.size(); ++i) {
    if (making.random.below(2 * i, 4) == 0) id = making.random.below(2 * i + 1, 5) - 1;
    ids.set(i, static_cast<double>(id));
  }
}

TensorSpecs shift_tensors(const Case& c) {
  TensorSpecs specs = {input("x", c.dtype("dtype"), sequence_shape(c))};
  if (c.flag("segmented")) {
    specs.push_back(input("segment_ids", DType::i32, {c["batch"], c["len"]}));
    specs.back().make = make_segment_ids;
  }
  specs.push_back(output("y", c.dtype("dtype"), sequence_shape(c)));
  return specs;
}

void shift_reference(const Case& c, const Tensors& inputs, const Model& /*model*/, Expected& expected) {
  const Tensor* ids = c.flag("segmented") ? &inputs.at("segment_ids") : nullptr;
  const int64_t len = c["len"];
  move_steps(c, inputs.at("x"), expected.at("y"), [&](int64_t b, int64_t t) {
    const bool starts_segment =
        ids != nullptr && t > 0 && ids->code(b * len + t) != ids->code(b * len + t - 1);
    return starts_segment ? -1 : t - 1;
  });
}

std::vector<Param> sequence_params(const std::vector<Param>& more = {}) {
  std::vector<Param> params = {param::dim("batch").by_default(1), param::dim("len"), param::dim("dim"),
                               moved_dtype_param()};
  params.insert(params.end(), more.begin(), more.end());
  return params;
}

constexpr const char* kFarApart = "batch=3 len=9 dim=8 x.strides=1073741832,8,1 y.strides=1073741840,8,1";

}  // namespace

Op declare_flip_sequences() {
  return {
      .name = "flip_sequences",
      .summary = "Reverse each padded sequence, leaving its padding at the end",
      .params = sequence_params(),
      .tensors = flip_tensors,
      .check_inputs = check_lengths,
      .reference = flip_reference,
      .value_classes = {"normal", "special", "codes"},
      .golden_cases = {"batch=2 len=0 dim=3",
                       "batch=4 len=5 dim=1 dtype=i32 lengths.data=3,0,5,1 values=codes:1",
                       "batch=3 len=11 dim=16 values=special:2",
                       "batch=5 len=7 dim=9 dtype=bf16 x.strides=112,16,1 y.offset=1 values=codes:32600",
                       "batch=2 len=6 dim=3 dtype=c128 y.strides=1,2,12 values=normal:4",
                       "batch=6 len=33 dim=2 dtype=u8 lengths.strides=2 values=codes:5"},
      .verify_cases = {kFarApart},
      .bench_cases = {"batch=32 len=512 dim=4096 dtype=bf16"},
      .model_cases = {{"Bidirectional LSTM embeddings", "batch=64 len=56 dim=300"},
                      {"Bidirectional LSTM token ids", "batch=64 len=56 dim=1 dtype=i32"}},
  };
}

Op declare_shift_right() {
  return {
      .name = "shift_right",
      .summary = "Delay each sequence by one step, optionally within segments",
      .params = sequence_params({param::flag("segmented", false)}),
      .tensors = shift_tensors,
      .reference = shift_reference,
      .value_classes = {"normal", "special", "codes"},
      .golden_cases =
          {"batch=2 len=0 dim=3", "batch=4 len=9 dim=1 dtype=i32 values=codes:1",
           "batch=3 len=11 dim=16 segmented=true values=special:2",
           "batch=5 len=7 dim=9 dtype=bf16 x.strides=112,16,1 y.offset=1 values=codes:32600",
           "batch=2 len=6 dim=3 dtype=c64 y.strides=1,2,12 values=normal:4",
           "batch=6 len=33 dim=1 dtype=i64 segmented=true segment_ids.strides=1,6 values=codes:5"},
      .verify_cases = {kFarApart},
      .bench_cases = {"batch=32 len=512 dim=4096 dtype=bf16 segmented=true"},
      .model_cases = {{"Llama 3 packed token ids", "batch=16 len=8192 dim=1 dtype=i64 segmented=true"},
                      {"GPT-2 embeddings", "batch=8 len=1024 dim=768"}},
  };
}

}  // namespace karat
