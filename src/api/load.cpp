#include "pliant/load.h"

#include "aten/tensors.h"
#include "saved/model.h"

namespace pliant {
namespace {

using c10::IValue;
using format::Literal;
using format::PartKind;
using format::Route;
using saved::Found;
using saved::Handle;

/// From Route::Values to Route::RaggedDim.
struct JaggedParts final : torch::CustomClassHolder {
  explicit JaggedParts(std::span<const IValue> parts) : parts(parts.begin(), parts.end()) {}
  std::vector<IValue> parts;
};

IValue boxed_jagged(std::span<const IValue> parts) {
  return IValue::make_capsule(c10::make_intrusive<JaggedParts>(parts.first(4)));
}

const JaggedParts* jagged_in(const IValue& value) {
  return value.isCapsule() ? dynamic_cast<const JaggedParts*>(value.toCapsule().get()) : nullptr;
}

IValue from_literal(const Literal& literal) {
  return std::visit(ir::Overloaded{[](std::monostate) { return IValue(); },
                                   [](const auto& value) { return IValue(value); }},
                    literal);
}

std::optional<Literal> literal_of(const IValue& value) {
  if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return Literal();
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  return value.isString() ? std::optional(value.toStringRef()) : std::nullopt;
}

const IValue& value_at(Handle handle) { return *static_cast<const IValue*>(handle); }

c10::ArrayRef<IValue> elements_of(const IValue& value) {
  if (value.isTuple()) return value.toTupleRef().elements();
  return value.isList() ? value.toListRef() : c10::ArrayRef<IValue>();
}

class CppCall final : public saved::Call {
 public:
  CppCall(c10::ArrayRef<IValue> arguments, const Keywords& named)
      : arguments_(arguments), named_(named) {
    positional = arguments.size();
    for (const auto& [keyword, value] : named) keywords.push_back(keyword);
    measures_rows = true;
  }

  Handle argument(size_t index) override {
    return index < positional ? &arguments_[index] : &named_[index - positional].second;
  }

  Handle follow(const Found& found, const format::Source& source) override {
    const IValue& parent = value_at(found.handle);
    if (source.route == Route::Item && parent.isGenericDict()) {
      const c10::impl::GenericDict dict = parent.toGenericDict();
      const auto it = source.key == Literal() ? dict.end() : dict.find(from_literal(source.key));
      return it != dict.end() ? &it->value() : nullptr;
    }
    if (source.route == Route::Element) {
      const auto index = static_cast<size_t>(std::get<int64_t>(source.key));
      return index < elements_of(parent).size() ? &elements_of(parent)[index] : nullptr;
    }
    if (source.route == Route::Attributes) {
      static const IValue none = c10::impl::GenericDict(c10::AnyType::get(), c10::AnyType::get());
      return &none;
    }
    const bool is_part = source.route >= Route::Values && source.route <= Route::RaggedDim;
    const auto position = static_cast<size_t>(source.route) - static_cast<size_t>(Route::Values);
    return is_part && found.is_jagged ? &jagged_in(parent)->parts[position] : nullptr;
  }

  Found look_at(Handle handle) override {
    const IValue& value = value_at(handle);
    Found found{handle, value.isPtrType() ? value.internalToPointer() : handle,
                "value of another kind", literal_of(value)};
    if (value.isTensor() && !found.literal) {
      found.class_name = "Tensor";
      found.tensor = value.toTensor();
    } else if (value.isGenericDict()) {
      found.class_name = "dict";
      found.length = value.toGenericDict().size();
    } else if (value.isList() || value.isTuple()) {
      found.class_name = value.isList() ? "list" : "tuple";
      found.length = elements_of(value).size();
    } else if (const JaggedParts* jagged = jagged_in(value)) {
      found.is_jagged = true;
      found.identity = jagged;
    }
    return found;
  }

  std::optional<std::vector<Literal>> keys_of(Handle handle) override {
    if (!value_at(handle).isGenericDict()) return std::nullopt;
    std::vector<Literal> keys;
    for (const auto& entry : value_at(handle).toGenericDict()) {
      const std::optional<Literal> key = literal_of(entry.key());
      if (!key) return std::nullopt;
      keys.push_back(*key);
    }
    return keys;
  }

 private:
  c10::ArrayRef<IValue> arguments_;
  const Keywords& named_;
};

IValue make_part(const format::Part& part, const std::vector<IValue>& in,
                 const saved::Served& served, const saved::Model& model) {
  switch (part.kind) {
    case PartKind::Literal: return from_literal(part.keys[0]);
    case PartKind::Tensor: return served.results.tensors[part.index];
    case PartKind::Weight: return model.weight(part.index);
    case PartKind::Number:
      return aten::to_scalar(served.trace->numbers[part.index].type(),
                             served.results.numbers[part.index]);
    case PartKind::Argument: {
      const Handle found = served.found[part.index].handle;
      return found != nullptr ? value_at(found) : IValue();
    }
    case PartKind::List: {
      const bool has_tensors = std::ranges::all_of(in, &IValue::isTensor);
      const c10::impl::GenericList list(has_tensors ? c10::TypePtr(c10::TensorType::get())
                                                    : c10::AnyType::get());
      for (const IValue& item : in) list.push_back(item);
      return list;
    }
    case PartKind::Tuple: return c10::ivalue::Tuple::create(in);
    case PartKind::Jagged: return boxed_jagged(in);
    case PartKind::Measured: return in[0];
    case PartKind::Dict:
    case PartKind::Object: break;
  }
  const std::vector<Literal>& keys = part.kind == PartKind::Dict ? part.keys : part.fields;
  const c10::impl::GenericDict dict(c10::AnyType::get(), c10::AnyType::get());
  for (size_t i = 0; i < keys.size(); ++i) dict.insert(from_literal(keys[i]), in[i]);
  return dict;
}

}  // namespace

IValue to_ivalue(const Jagged& batch) {
  return boxed_jagged(std::array<IValue, 4>{batch.values, batch.offsets, IValue(), 1});
}

Jagged to_jagged(const IValue& value) {
  const JaggedParts* jagged = jagged_in(value);
  TORCH_CHECK_TYPE(jagged != nullptr, "pliant::to_jagged: expected a jagged batch, and got a ",
                   value.tagKind());
  const std::vector<IValue>& parts = jagged->parts;
  TORCH_CHECK(parts[2].isNone() && parts[3].toInt() == 1,
              "pliant::to_jagged: the batch has holes, or its tokens are not its first dimension. "
              "Have the model return it contiguous");
  return {parts[0].toTensor(), parts[1].toTensor().to(at::kLong)};
}

struct Model::State {
  explicit State(const std::filesystem::path& path) : model(path, {}) {}
  saved::Model model;
};

Model load(const std::filesystem::path& path) {
  try {
    return Model(std::make_shared<const Model::State>(path));
  } catch (const format::Invalid& error) {
    throw LoadError(error.what());
  }
}

IValue Model::call(c10::ArrayRef<IValue> arguments, const Keywords& keywords) const {
  try {
    CppCall call(arguments, keywords);
    const saved::Served served = state_->model.call(call);
    std::vector<IValue> made;
    for (const format::Part& part : served.trace->parts) {
      std::vector<IValue> in;
      for (const size_t operand : part.operands) in.push_back(made[operand]);
      made.push_back(make_part(part, in, served, state_->model));
    }
    return made[served.trace->result];
  } catch (const saved::Unserved& error) {
    throw GuardError(error.what());
  }
}

}  // namespace pliant
