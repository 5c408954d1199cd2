// What a saved model holds, as plain data. model.fbs says what each field means.
#pragma once

#include <model_generated.h>

#include "ir/graph.h"

namespace pliant::format {

using wire::Expectation;
using wire::PartKind;
using wire::Route;

/// A model is not one that this release can load.
struct Invalid : std::runtime_error {
  using std::runtime_error::runtime_error;
};

using Literal = std::variant<std::monostate, bool, int64_t, double, std::string>;

/// Floats are compared by their bits.
bool is_same(const Literal& a, const Literal& b);
/// As Python would write it.
std::string to_string(const Literal& literal);

struct Source {
  Route route;
  size_t parent = 0;
  Literal key;
  std::string name;
};

struct Guard {
  size_t source;
  Expectation expects;
  std::vector<Literal> values;
  size_t number = 0;
  std::string where;
};

struct TensorInput {
  bool is_weight;
  size_t index;
  bool requires_grad = false, is_inference = false;
};

struct NumberInput {
  ir::Expr symbol;
  std::optional<size_t> source;
  int64_t bits = 0;
};

struct Output {
  bool is_input;
  size_t index;
  ir::Sizes sizes;
  std::optional<ir::Affine> layout;  // of a window
};

struct Store {
  size_t input, output;
  bool bumps_version;
};

struct Part {
  PartKind kind;
  size_t index = 0;
  std::vector<size_t> operands;
  std::vector<Literal> keys, fields;
  std::string class_name;
};
/// The most that the parts of a result may nest.
constexpr size_t kMaxNesting = 512;
/// How many a jagged tensor has, from Route::Values on.
constexpr size_t kJaggedParts = 6;

struct Autograd {
  bool grad, inference;
  friend bool operator==(Autograd, Autograd) = default;
};

struct Trace {
  ir::Autocast autocast;
  ir::DType default_dtype = ir::DType::F32;
  std::vector<Source> sources;
  std::vector<Guard> guards;
  std::vector<TensorInput> tensor_inputs;
  std::vector<NumberInput> number_inputs;
  ir::Graph graph;
  std::vector<Store> stores;
  std::vector<Output> tensors;
  std::vector<ir::Expr> numbers;
  std::vector<Part> parts;
  size_t result = 0;
  std::optional<Autograd> autograd;
  bool conforms = false;
};

struct Storage {
  uint64_t offset, bytes;
};
/// Of the data in the file, and of each storage in that.
constexpr uint64_t kAlignment = 64;
constexpr uint64_t aligned(uint64_t offset) {
  return (offset + kAlignment - 1) / kAlignment * kAlignment;
}

struct Weight {
  std::string name;
  ir::DType dtype;
  std::vector<int64_t> sizes, strides;
  size_t storage = 0;
  int64_t offset = 0;
};

struct Model {
  std::string name, home, writer;
  std::vector<Literal> named;
  bool zero_padding = false;
  std::vector<Storage> storages;
  std::vector<Weight> weights;
  std::vector<Trace> traces;
};

inline const std::string& name_of(const TensorInput& input, const Trace& trace,
                                  const Model& model) {
  return input.is_weight ? model.weights[input.index].name : trace.sources[input.index].name;
}

/// What a guard asks, to follow "should be".
std::string expected_by(const Guard& guard, const Trace& trace);
/// The part of torch's mode that a call must share with a trace.
std::string mode_of(ir::Autocast autocast, ir::DType default_dtype,
                    std::optional<Autograd> autograd);
inline std::string mode_of(const Trace& trace) {
  return mode_of(trace.autocast, trace.default_dtype, trace.autograd);
}

/// Whether it writes to an argument, or returns a window on one.
bool shares_arguments(const Trace& trace);

/// Calls `visit` on each expression that a trace has.
void for_each_expr(const Trace& trace, const std::function<void(ir::Expr)>& visit);

}  // namespace pliant::format
