// What all decoding goes through. It tests each index and enum, and counts what it reads: a
// FlatBuffer may refer to one list any number of times, and so stand for far more than its size.
#pragma once

#include "format/enums.h"
#include "format/program.h"

namespace pliant::format {

inline void require(bool condition, const char* complaint) {
  if (!condition) throw Invalid(complaint);
}

inline size_t index_among(uint64_t index, size_t count) {
  require(index < count, "it refers to something that is not there");
  return index;
}

template <class Items>
const auto& at(const Items& items, uint64_t index) {
  return items[index_among(index, items.size())];
}

template <class Own, class Wire>
Own known(Wire value) {
  require(value <= Wire::MAX, "it has a kind of value that this release does not know");
  return static_cast<Own>(value);
}

class Reader {
 public:
  explicit Reader(size_t bytes) : left_(bytes) {}

  void spend(size_t bytes) {
    require(bytes <= left_, "it stands for more than its size allows");
    left_ -= bytes;
  }

  /// An absent list is empty.
  template <class T, class Visit>
  void each(const flatbuffers::Vector<T>* items, const Visit& visit) {
    if (items == nullptr) return;
    require(reinterpret_cast<uintptr_t>(items->Data()) % sizeof(T) == 0, "a list is not aligned");
    spend(items->size() * sizeof(T));
    for (flatbuffers::uoffset_t i = 0; i < items->size(); ++i) {
      if constexpr (std::is_arithmetic_v<T>) {
        visit(items->Get(i));
      } else {
        visit(*items->Get(i));
      }
    }
  }

  template <class T, class Convert = std::identity>
  auto list(const flatbuffers::Vector<T>* items, const Convert& convert = {}) {
    using Item = std::remove_pointer_t<typename flatbuffers::Vector<T>::return_type>;
    std::vector<std::decay_t<std::invoke_result_t<Convert, const Item&>>> converted;
    each(items, [&](const Item& item) { converted.push_back(convert(item)); });
    return converted;
  }

  template <class Index = size_t>
  std::vector<Index> indices(const flatbuffers::Vector<uint32_t>* items, size_t count) {
    return list(items, [&](uint32_t i) { return static_cast<Index>(index_among(i, count)); });
  }

  std::string string(const flatbuffers::String* text) {
    if (text == nullptr) return {};
    spend(text->size());
    return text->str();
  }

  static ir::Autocast autocast(const wire::Autocast& x) {
    return {x.is_on(), known<ir::DType>(x.dtype())};
  }

  std::vector<std::string> texts;

 private:
  size_t left_;
};

}  // namespace pliant::format
