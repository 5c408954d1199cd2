// What a library call runs, as plain data. The runtime looks it up when it loads a plan.
#pragma once

#include <algorithm>
#include <complex>
#include <memory>
#include <utility>
#include <variant>

#include "ir/device.h"
#include "ir/layout.h"
#include "ir/scalar_ops.h"

namespace pliant::ir {

struct Node;

/// An argument of an operator: a literal, or a hole for one of the node's tensors or numbers.
struct Argument {
  struct Tensor {
    size_t operand;
  };
  /// A wrapped number is passed as a tensor, which counts for less in type promotion.
  struct Number {
    size_t index;
    shape::Type type;
    bool is_wrapped = false;
  };
  struct Complex {
    std::complex<double> value;
    bool is_wrapped = false;
  };
  struct Device {
    std::string name;
  };
  struct UndefinedTensor {};
  /// Something with state, such as a generator. No call that has one can be run.
  struct Opaque {
    std::string type;
  };
  struct Items {
    enum class Kind : uint8_t { List, Tuple, Dict };
    std::vector<Argument> all;  // a dict's keys and values in turn
    Kind kind = Kind::List;
  };

  std::variant<std::monostate, bool, int64_t, uint64_t, double, std::string, Complex, Device,
               UndefinedTensor, Opaque, Tensor, Number, Items>
      value;

  /// Whether it is of one of these kinds, or has an item at some depth that is.
  template <class... Kinds>
  [[nodiscard]] bool contains() const {
    const auto* items = std::get_if<Items>(&value);
    return items != nullptr ? std::ranges::any_of(items->all, &Argument::contains<Kinds...>)
                            : (std::holds_alternative<Kinds>(value) || ...);
  }
};

struct Autocast {
  bool is_on = false;
  DType dtype = DType::BF16;  // which counts even if it is off, as the program may turn it on
  friend bool operator==(Autocast, Autocast) = default;
};

/// What a custom operator's kernel can see of the place that it is called from.
struct CallSite {
  ByDevice<Autocast> autocast;
  bool grad;
  bool inference;
};

/// An operator of torch's dispatcher. Its results are the new contents of the operands that it
/// writes, and then the tensors that it returns besides.
struct Operator {
  std::string name;  // `aten::add`
  std::string overload;
  std::vector<Argument> arguments;
  std::vector<size_t> written;  // positions among the operands
  /// By operand, the order that its size-1 dimensions have in eager, if the operator picks a memory
  /// format by it.
  std::vector<Order> operand_orders;
  std::optional<CallSite> site;  // of a custom operator
  /// False for a custom operator that is the first in its call to touch what it writes. Nothing
  /// before it could tell that its writes were left in place, and it does not run again.
  bool needs_undo = true;
};

/// The derivative of an operator, which torch's own autograd node takes at run time. The node's
/// operands are the saved tensors, and then the gradient of each result in `outputs`. Its numbers
/// are the operator's, and then the sizes of each tensor that is not saved.
struct Gradient {
  struct Tensor {
    DType dtype;
    size_t rank;
    Device device;
    bool is_saved = true;
  };
  Operator op;
  /// The results as the operator returns them. Nothing if torch takes it apart, so that it has to
  /// run again.
  std::optional<std::vector<Argument>> answer;
  std::vector<Tensor> tensors;  // its operands, and then those results
  size_t operands = 0;
  size_t numbers = 0;          // of the operator
  std::vector<size_t> inputs;  // the operands whose gradients are the node's results
  std::vector<size_t> outputs;
  std::optional<DType> autocast;  // that the backward runs under
};

/// What is done with the tensors of all ranks. Those that are equal can be merged.
struct Collective {
  enum class Kind : uint8_t { AllReduce, AllGather, ReduceScatter, Broadcast, AllToAll };
  /// In the order of c10d::ReduceOp.
  static constexpr std::array kReductions = {"sum", "avg",  "product", "min",
                                             "max", "band", "bor",     "bxor"};
  Kind kind;
  int64_t argument = 0;  // the number of a reduction, or the rank that broadcasts

  static std::optional<int64_t> reduction(std::string_view name);
  [[nodiscard]] bool reduces() const {
    return kind == Kind::AllReduce || kind == Kind::ReduceScatter;
  }
  [[nodiscard]] std::string to_string() const;
  friend bool operator==(const Collective&, const Collective&) = default;
};

/// A collective in the process group of this name. Its result is there only after a wait. The
/// node's numbers are the splits of an all-to-all.
struct Communication {
  Collective what;
  std::string group;
};

/// A node that would be fused, and is computed with ATen instead. See passes/reference.h.
struct Reference {
  std::shared_ptr<const Node> node;
  DType dtype;
  Order order;
  Device device;
};

struct Callee {
  std::variant<Operator, Gradient, Communication, Reference> what;
  /// Why it is not part of a fused kernel.
  std::string why = "it is one of pliant's own routines";
  bool draws_random_numbers = false;
  /// Whether it is attention on its first three operands, in which the heads of the query may be a
  /// multiple of the others'.
  bool groups_heads = false;

  template <class T>
  [[nodiscard]] const T* as() const {
    return std::get_if<T>(&what);
  }
  /// The operands of which its first results are new versions.
  [[nodiscard]] std::span<const size_t> written() const {
    return as<Operator>() != nullptr ? as<Operator>()->written : std::span<const size_t>();
  }
  [[nodiscard]] bool is_custom_operator() const {
    return as<Operator>() != nullptr && as<Operator>()->site;
  }
};

/// The text of a call's tensors, or of its numbers.
using Names = std::span<const std::string>;
std::string to_string(const Operator& op, Names tensors, Names numbers);
std::string to_string(const Callee& callee, Names tensors, Names numbers);

}  // namespace pliant::ir
