// Compiles a C++ function of tensors, once for every size. docs/cpp.md is its manual.
#pragma once

#include <bit>
#include <functional>
#include <memory>
#include <tuple>
#include <vector>

#include "pliant/jagged.h"

namespace pliant {

struct Options {
  /// Throw CaptureError for what cannot be captured. By default it runs eagerly, with a warning.
  bool fullgraph = false;
  /// The most calls that may be traced. After those, what fits no trace is not compiled.
  size_t recompile_limit = 64;
  /// Promises that the callable's ops follow from its arguments, and that it has no side effect but
  /// on tensors. It is then run only to be traced, which spares each call some time for each op.
  bool pure = false;
};

struct Stats {
  int64_t calls = 0;
  int64_t captures = 0;     // times that the function was traced
  int64_t compiles = 0;     // distinct forward graphs
  int64_t eager_calls = 0;  // calls that fell back
};

struct PLIANT_API CaptureError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

namespace detail {

/// Arguments or results, taken apart.
struct Flat {
  std::vector<at::Tensor> tensors;
  std::vector<int64_t> numbers;
};

class Reader {
 public:
  explicit Reader(const Flat& flat) : flat_(flat) {}
  at::Tensor tensor() { return flat_.tensors[tensors_++]; }
  int64_t number() { return flat_.numbers[numbers_++]; }

 private:
  const Flat& flat_;
  size_t tensors_ = 0, numbers_ = 0;
};

template <class T>
struct Codec {
  static_assert(std::is_arithmetic_v<T> || std::is_enum_v<T>,
                "a compiled function takes and returns tensors, Jagged, numbers, and vectors and "
                "tuples of those");
  static constexpr bool kIsReal = std::is_floating_point_v<T>;
  static void write(T value, Flat& flat) {
    if constexpr (kIsReal) {
      flat.numbers.push_back(std::bit_cast<int64_t>(static_cast<double>(value)));
    } else {
      flat.numbers.push_back(static_cast<int64_t>(value));
    }
  }
  static T read(Reader& reader) {
    if constexpr (kIsReal) {
      return static_cast<T>(std::bit_cast<double>(reader.number()));
    } else {
      return static_cast<T>(reader.number());
    }
  }
};

template <>
struct Codec<at::Tensor> {
  static void write(const at::Tensor& value, Flat& flat) {
    flat.numbers.push_back(value.defined() ? 1 : 0);
    if (value.defined()) flat.tensors.push_back(value);
  }
  static at::Tensor read(Reader& reader) {
    return reader.number() != 0 ? reader.tensor() : at::Tensor();
  }
};

template <>
struct Codec<Jagged> {
  static void write(const Jagged& value, Flat& flat) {
    Codec<at::Tensor>::write(value.values, flat);
    Codec<at::Tensor>::write(value.offsets, flat);
  }
  static Jagged read(Reader& reader) {
    return {Codec<at::Tensor>::read(reader), Codec<at::Tensor>::read(reader)};
  }
};

template <class T>
struct Codec<std::vector<T>> {
  static void write(const std::vector<T>& items, Flat& flat) {
    flat.numbers.push_back(std::ssize(items));
    for (const T& item : items) Codec<T>::write(item, flat);
  }
  static std::vector<T> read(Reader& reader) {
    std::vector<T> items;
    for (int64_t left = reader.number(); left > 0; --left) items.push_back(Codec<T>::read(reader));
    return items;
  }
};

template <class... T>
struct Codec<std::tuple<T...>> {
  static void write(const std::tuple<T...>& items, Flat& flat) {
    std::apply([&](const T&... item) { (Codec<T>::write(item, flat), ...); }, items);
  }
  static std::tuple<T...> read([[maybe_unused]] Reader& reader) {
    return std::tuple<T...>{Codec<T>::read(reader)...};
  }
};

class PLIANT_API Function {
 public:
  using Body = std::function<Flat(const Flat&)>;

  Function(const Body& body, const Options& options);
  Flat operator()(const Flat& arguments) const;
  [[nodiscard]] Stats stats() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace detail

template <class Signature>
class Compiled;

/// Any thread may call it. Copies share their traces.
template <class Result, class... Arguments>
class Compiled<Result(Arguments...)> {
 public:
  Compiled(std::function<Result(Arguments...)> function, const Options& options)
      : function_(flattened(std::move(function)), options) {}

  Result operator()(const std::decay_t<Arguments>&... arguments) const {
    detail::Flat given;
    (detail::Codec<std::decay_t<Arguments>>::write(arguments, given), ...);
    const detail::Flat results = function_(given);
    if constexpr (!std::is_void_v<Result>) {
      detail::Reader reader(results);
      return detail::Codec<Result>::read(reader);
    }
  }

  [[nodiscard]] Stats stats() const { return function_.stats(); }

 private:
  static detail::Function::Body flattened(std::function<Result(Arguments...)> function) {
    return [function = std::move(function)](const detail::Flat& given) {
      detail::Reader reader(given);
      const auto arguments = detail::Codec<std::tuple<std::decay_t<Arguments>...>>::read(reader);
      detail::Flat results;
      if constexpr (std::is_void_v<Result>) {
        std::apply(function, arguments);
      } else {
        detail::Codec<Result>::write(std::apply(function, arguments), results);
      }
      return results;
    };
  }

  detail::Function function_;
};

/// The callable must have one signature, with parameters by value or by const reference. The work
/// is done in its first call.
template <class Callable>
auto compile(Callable callable, const Options& options = {}) {
  return [&]<class Signature>(std::function<Signature> function) {
    return Compiled<Signature>(std::move(function), options);
  }(std::function(std::move(callable)));
}

}  // namespace pliant
