#include "tools/runner/python_ops.h"

#include <unistd.h>

#include <nlohmann/json.hpp>
#include <set>

#include "fuzz/generate.h"
#include "reference/core/inputs.h"
#include "reference/model/tolerances.h"
#include "reference/ops/catalogue.h"
#include "tools/harness/child.h"
#include "tools/harness/python.h"

namespace karat {
namespace {

using Json = nlohmann::json;

/// The other side is tools/python/karat/_references.py.
class Server {
 public:
  explicit Server(int socket) : socket_(socket) {}
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() { close(socket_); }

  /// Throws the Error that Python reports.
  [[nodiscard]] Json read_message() const {
    int64_t size = 0;
    read(&size, sizeof size);
    std::string text(size, ' ');
    read(text.data(), text.size());
    Json message = Json::parse(text);
    if (message.contains("error")) throw Error(message["error"].get<std::string>());
    return message;
  }

  void compute(const Case& c, const Tensors& inputs, const Model& model, Expected& expected);

 private:
  void read(void* data, size_t bytes) const {
    if (!receive(socket_, data, bytes)) fail("the Python process ended");
  }
  void read_expectation(Expectation& expected) const;

  int socket_;
  std::mutex mutex_;
};

Json describe_arithmetic(const Case& c, const Model& model) {
  const DType dtype = c.dtype("dtype");
  const bool is_cut = dtype == DType::f32 && model.allows(Allowance::tf32);
  const bool is_narrow =
      dtype != DType::f32 && dtype != DType::f64 &&
      (model.allows(Allowance::narrow_intermediates) || model.allows(Allowance::narrow_partial_sums));
  const Tolerance& narrow = model.tolerances[is_cut ? DType::tf32 : dtype];
  return {{"unit", model.unit() * (model.allows(Allowance::fast_math) ? 8 : 1)},
          {"largest", model.tolerances[DType::f32].largest},
          {"narrow_unit", is_cut || is_narrow ? narrow.unit : 0},
          {"narrow_underflow", narrow.underflow},
          {"narrow_largest", narrow.largest}};
}

Json describe_case(const Case& c, const Model& model) {
  Json request = {{"op", c.op->name}, {"arithmetic", describe_arithmetic(c, model)}};
  for (const Param& param : c.op->params) {
    if (param.is_hint()) continue;
    Json& value = request["params"][param.name];
    std::visit([&](const auto& held) { value = held; }, c.value(param.name));
    if (param.kind == Param::Kind::flag) value = c.flag(param.name);
  }
  for (const TensorSpec& spec : c.tensors()) {
    request[spec.is_output() ? "outputs" : "inputs"].push_back(
        {{"name", spec.name}, {"shape", spec.shape}, {"is_integer", is_integer(spec.dtype)}});
  }
  return request;
}

void Server::read_expectation(Expectation& expected) const {
  expected.make_bounded();
  expected.add_states();
  for (Array<double>* array : {&expected.value, &expected.bound})
    read(array->data(), array->size() * sizeof(double));
  for (int64_t i = 0; i < expected.size(); ++i) {
    if (!std::isnan(expected.bound[i])) continue;
    expected.state[i] = State::unspecified;
    expected.value[i] = expected.bound[i] = 0;
  }
}

void Server::compute(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const std::string text = describe_case(c, model).dump();
  const auto size = static_cast<int64_t>(text.size());
  const std::scoped_lock lock(mutex_);
  // A write that fails shows in the read that follows.
  transmit(socket_, &size, sizeof size);
  transmit(socket_, text.data(), text.size());
  for (const TensorSpec& spec : c.tensors()) {
    if (spec.is_output()) continue;
    const Array<double> values = inputs.at(spec.name).to_doubles();
    transmit(socket_, values.data(), values.size() * sizeof(double));
  }
  try {
    (void)read_message();
    for (const TensorSpec& spec : c.tensors()) {
      if (spec.is_output()) read_expectation(expected.at(spec.name));
    }
  } catch (const Error& error) {
    fail("the reference failed on '{}': {}", c.line(), error.what());
  }
}

/// factors * dims / divisor + addend.
struct Axis {
  Names dims;
  Shape factors;
  int64_t divisor = 1;
  int64_t addend = 0;

  [[nodiscard]] DimExpr extent(const Case& c) const {
    std::optional<DimExpr> product;
    const auto multiply = [&](const DimExpr& factor) { product = product ? *product * factor : factor; };
    for (const int64_t factor : factors) multiply(factor);
    for (const std::string& dim : dims) multiply(c.dim(dim));
    const DimExpr quotient = product.value_or(1) / divisor;
    return addend == 0 ? quotient : addend > 0 ? quotient + addend : max(quotient + addend, 0);
  }
  bool operator==(const Axis&) const = default;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Axis, dims, factors, divisor, addend)

struct DeclaredTensor {
  std::string name;
  bool is_output = false;
  std::vector<Axis> shape;
  std::string dtype;        ///< empty for the case's
  std::vector<Axis> below;  ///< one, for indices
  std::string values;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DeclaredTensor, name, is_output, shape, dtype, below, values)

DType real_dtype(const std::string& name) {
  const auto dtype = parse_dtype(name);
  if (!dtype || is_complex(*dtype) || *dtype == DType::e2m1)
    fail("a dtype must be a real one of 8 bits or more, such as f32, bf16, e4m3 or i64, got '{}'", name);
  return *dtype;
}

TensorSpec make_spec(const DeclaredTensor& declared, const Case& c) {
  TensorSpec spec = {.name = declared.name,
                     .role = declared.is_output ? TensorSpec::Role::output : TensorSpec::Role::input,
                     .dtype = declared.dtype.empty() ? c.dtype("dtype") : real_dtype(declared.dtype)};
  // karat cannot see an own op's intermediates, so values stay where short formulas keep within range.
  spec.magnitudes = {.tiny_exponent = -20, .huge_exponent = c.dtype("dtype") == DType::f16 ? 6 : 14};
  DimExprs axes;
  for (const Axis& axis : declared.shape) axes.push_back(axis.extent(c));
  spec.set_axes(std::move(axes));
  if (!declared.below.empty()) {
    spec.make = [limit = std::max<int64_t>(declared.below[0].extent(c).value(), 1)](
                    Tensor& tensor, const InputContext& context) {
      // One draw in eight is the last index, where a kernel's tail handling shows.
      for (int64_t i = 0; i < tensor.size(); ++i)
        tensor.set(i, static_cast<double>(std::min(context.random.below(i, limit + limit / 8), limit - 1)));
    };
  } else if (!declared.values.empty()) {
    spec.make = [name = declared.values, magnitudes = spec.magnitudes](Tensor& tensor,
                                                                       const InputContext& context) {
      fill_values(tensor, {name, context.values.seed}, context.random, magnitudes);
    };
  }
  return spec;
}

TensorSpecs make_specs(const std::vector<DeclaredTensor>& tensors, const Case& c) {
  TensorSpecs specs;
  for (const DeclaredTensor& declared : tensors) {
    TensorSpec& spec = specs.emplace_back(make_spec(declared, c));
    for (const DeclaredTensor& other : tensors) {
      if (declared.is_output && !other.is_output && other.shape == declared.shape &&
          other.dtype == declared.dtype)
        spec.may_alias.push_back(other.name);
    }
  }
  return specs;
}

void check_indices(const std::vector<DeclaredTensor>& tensors, const Case& c, const Tensors& inputs) {
  for (const DeclaredTensor& declared : tensors) {
    if (declared.is_output || declared.below.empty()) continue;
    const Tensor& indices = inputs.at(declared.name);
    const int64_t limit = declared.below[0].extent(c).value();
    for (int64_t i = 0; i < indices.size(); ++i) {
      c.require(indices[i] >= 0 && indices[i] < static_cast<double>(limit), "{} must be from 0 to {}, got {}",
                declared.name, limit - 1, indices[i]);
    }
  }
}

Param make_attribute(const Json& declared) {
  const std::string name = declared.at("name");
  const std::string kind = declared.at("kind");
  const Names words = declared.at("values");
  if (kind == "choice") return param::choice(name, words);
  Param made = kind == "flag"   ? param::flag(name, false)
               : kind == "real" ? param::real(name, 0)
                                : param::integer(name, 0).at_least(-static_cast<double>(kLargestDim));
  ValueList values;
  for (const std::string& word : words) values.push_back(made.parse(word));
  return std::move(made).by_default(values.front()).trying(values);
}

std::vector<Param> make_params(const Json& declared) {
  std::vector<Param> params;
  for (const std::string& name : declared.at("dims").get<Names>()) params.push_back(param::dim(name));
  std::vector<DType> dtypes;
  for (const std::string& name : declared.at("dtypes").get<Names>()) dtypes.push_back(real_dtype(name));
  params.push_back(param::dtype("dtype", dtypes));
  for (const Json& attribute : declared.at("attributes")) params.push_back(make_attribute(attribute));
  return params;
}

/// Functions take tensors and params by name alike.
void check_declaration(const Op& op, const std::vector<DeclaredTensor>& tensors) {
  Names names = op.param_names();
  for (const DeclaredTensor& tensor : tensors) {
    if (contains(names, tensor.name)) fail("'{}' names two things; rename the tensor", tensor.name);
    names.push_back(tensor.name);
    if (!tensor.dtype.empty()) real_dtype(tensor.dtype);
    if (!tensor.values.empty() && !contains(all_value_classes(), tensor.values))
      fail("unknown value class '{}'; {}", tensor.values, suggest(tensor.values, all_value_classes()));
  }
}

/// The smaller of a few dozen generated cases.
Names choose_golden_cases(const Op& op, const std::string& where) {
  constexpr int kDrawn = 24;
  constexpr size_t kKept = 12;
  const Filter filter = Filter::parse_domain(where);
  std::set<std::pair<double, std::string>> by_size;
  for (int i = 0; i < kDrawn; ++i) {
    if (const auto c = generate_case(op, filter, 0, i))
      by_size.emplace(c->bytes(), c->line().substr(op.name.size()));
  }
  if (by_size.empty()) fail("no case fits '{}'", where);
  Names lines;
  for (const auto& entry : by_size) {
    if (lines.size() < kKept) lines.push_back(entry.second);
  }
  return lines;
}

Op make_op(const Json& declared, const std::shared_ptr<Server>& server) {
  const auto tensors = declared.at("tensors").get<std::vector<DeclaredTensor>>();
  const std::string where = declared.at("where");
  const Filter valid = Filter::parse(where);
  Op op = {
      .name = declared.at("name"),
      .summary = "Declared in Python; its bound is estimated",
      .params = make_params(declared),
      .check_params =
          [valid](const Case& c) {
            for (const Term& term : valid.terms())
              c.require(term.holds(c.value(term.key), c), "a case needs {}, got {}={}", term.text, term.key,
                        c.op->param(term.key).format(c.value(term.key)));
          },
      .tensors = [tensors](const Case& c) { return make_specs(tensors, c); },
      .check_inputs = [tensors](const Case& c, const Tensors& inputs) { check_indices(tensors, c, inputs); },
      .reference = [server](const Case& c, const Tensors& inputs, const Model& model,
                            Expected& expected) { server->compute(c, inputs, model, expected); },
      .golden_cases = declared.at("golden_cases"),
      .has_estimated_bound = true};
  // What infinity and NaN turn into depends on how a formula is written.
  std::erase(op.value_classes, "special");
  check_declaration(op, tensors);
  valid.check_keys({&op});
  if (op.golden_cases.empty()) op.golden_cases = choose_golden_cases(op, where);
  for (const std::string& line : op.golden_cases) parse_case(op, line);
  return op;
}

void register_from(int socket) {
  const auto server = std::make_shared<Server>(socket);
  const Json message = server->read_message();
  for (const Json& declared : message.at("ops")) {
    try {
      register_op(make_op(declared, server));
    } catch (const Error& error) {
      fail("karat.op(\"{}\"): {}", declared.at("name").get<std::string>(), error.what());
    }
  }
}

}  // namespace

void register_python_ops(const Names& files, const std::string& device) {
  if (python_host().ops_socket >= 0) register_from(python_host().ops_socket);
  std::set<std::filesystem::path> loaded;
  for (const std::string& file : files) {
    std::error_code ignored;
    if (!std::filesystem::is_regular_file(file, ignored)) fail("{}: no such file", file);
    if (!loaded.insert(std::filesystem::canonical(file)).second) continue;
    try {
      register_from(spawn_child(python_command({"ops", std::filesystem::absolute(file), device})).socket);
    } catch (const Error& error) {
      fail("{}: {}", file, error.what());
    }
  }
}

}  // namespace karat
