#include "aten/arguments.h"

#include "aten/tensors.h"

namespace pliant::aten {
namespace {

using ir::Argument;
using Kind = Argument::Items::Kind;

Argument opaque(const c10::IValue& value) { return {Argument::Opaque{value.tagKind()}}; }

Argument to_items(c10::ArrayRef<c10::IValue> values, const MakeHole& hole, Kind kind = Kind::List) {
  Argument::Items items{.kind = kind};
  for (const c10::IValue& value : values) items.all.push_back(to_argument(value, hole));
  return {std::move(items)};
}

c10::IValue from_items(const Argument::Items& given, const c10::Type& type, const Tensors& tensors,
                       at::IntArrayRef numbers) {
  if (type.kind() == c10::TypeKind::OptionalType)
    return from_items(given, *type.expectRef<c10::OptionalType>().getElementType(), tensors,
                      numbers);
  static const std::array<c10::TypePtr, 2> kAny = {c10::AnyType::get(), c10::AnyType::get()};
  const at::ArrayRef<c10::TypePtr> types =
      type.containedTypes().empty() ? kAny : type.containedTypes();
  const std::vector<Argument>& items = given.all;
  const auto item = [&](size_t i) {
    return to_value(items[i], *types[i % types.size()], tensors, numbers);
  };
  if (given.kind == Kind::List) {
    c10::impl::GenericList list(types[0]);
    list.reserve(items.size());
    for (size_t i = 0; i < items.size(); ++i) list.push_back(item(i));
    return list;
  }
  if (given.kind == Kind::Dict) {
    const c10::impl::GenericDict dict(types.front(), types.back());
    for (size_t i = 0; i < items.size(); i += 2) dict.insert(item(i), item(i + 1));
    return dict;
  }
  std::vector<c10::IValue> values;
  for (size_t i = 0; i < items.size(); ++i) values.push_back(item(i));
  return c10::ivalue::Tuple::create(std::move(values));
}

}  // namespace

Argument to_argument(const c10::IValue& value, const MakeHole& hole) {
  if (value.isNone()) return {};
  if (value.isTensor()) {
    return value.toTensor().defined() ? hole(value) : Argument{Argument::UndefinedTensor{}};
  }
  if (value.isSymInt() || value.isSymFloat() || value.isSymBool()) return hole(value);
  if (value.isBool()) return {value.toBool()};
  if (value.isInt()) return {value.toInt()};
  if (value.isUnsigned()) return {value.toUInt()};
  if (value.isDouble()) return {value.toDouble()};
  if (value.isComplexDouble())
    return {Argument::Complex{std::complex<double>(value.toComplexDouble())}};
  if (value.isString()) return {value.toStringRef()};
  if (value.isDevice()) return {Argument::Device{value.toDevice().str()}};
  if (value.isList()) return to_items(value.toListRef(), hole);
  if (value.isTuple()) return to_items(value.toTupleRef().elements(), opaque, Kind::Tuple);
  if (!value.isGenericDict()) return opaque(value);
  Stack entries;
  for (const auto& entry : value.toGenericDict())
    entries.insert(entries.end(), {entry.key(), entry.value()});
  return to_items(entries, opaque, Kind::Dict);
}

c10::IValue to_value(const Argument& argument, const c10::Type& type, const Tensors& tensors,
                     at::IntArrayRef numbers) {
  using Value = c10::IValue;
  const auto number = [](const at::Scalar& scalar, bool is_wrapped) {
    return is_wrapped ? Value(wrap_number(scalar)) : Value(scalar);
  };
  return std::visit(
      ir::Overloaded{
          [](std::monostate) { return Value(); },
          [](const auto& literal) { return Value(literal); },
          [](uint64_t literal) { return Value(at::Scalar(literal)); },
          [](const Argument::Device& device) { return Value(c10::Device(device.name)); },
          [](Argument::UndefinedTensor) { return Value(at::Tensor()); },
          [](const Argument::Opaque& object) -> Value {
            TORCH_CHECK(false, "pliant: an operator is given a ", object.type);
          },
          [&](const Argument::Complex& z) {
            return number(c10::complex<double>(z.value), z.is_wrapped);
          },
          [&](Argument::Tensor hole) { return Value(tensors[hole.operand]); },
          [&](const Argument::Number& hole) {
            return number(to_scalar(hole.type, numbers[hole.index]), hole.is_wrapped);
          },
          [&](const Argument::Items& items) { return from_items(items, type, tensors, numbers); }},
      argument.value);
}

std::vector<Argument> arrange_results(const Stack& results,
                                      const std::function<size_t(const at::Tensor&)>& position) {
  const auto hole = [&](const c10::IValue& value) {
    return value.isTensor() ? Argument{Argument::Tensor{position(value.toTensor())}}
                            : opaque(value);
  };
  return std::get<Argument::Items>(to_items(results, hole).value).all;
}

Stack fill_results(const c10::OperatorHandle& op, std::span<const Argument> results,
                   const Tensors& tensors) {
  Stack stack;
  for (size_t i = 0; i < results.size(); ++i)
    stack.push_back(to_value(results[i], *op.schema().returns()[i].type(), tensors, {}));
  return stack;
}

}  // namespace pliant::aten
