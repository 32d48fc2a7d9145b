#pragma once

// A C++ aggregate is keyword arguments in Python. List its fields once, and bind from the list.

#include <tuple>

#include "dlpack.hpp"
#include "sluice/formats/matrix.hpp"

namespace sluice::python {

template <class T, class Member, bool kRequired>
struct Field {
  static constexpr bool kIsTensor = std::is_same_v<Member, TensorView>;
  /// Left out, such a field is None.
  static constexpr bool kIsOptionalMatrix = std::is_same_v<Member, MatrixView> && !kRequired;
  using Parameter =
      std::conditional_t<kIsTensor, std::conditional_t<kRequired, Tensor, std::optional<Tensor>>,
                         std::conditional_t<kIsOptionalMatrix, std::optional<Member>, Member>>;

  const char* name;
  Member T::*member;

  [[nodiscard]] auto keyword() const {
    if constexpr (kRequired) {
      return nb::arg(name);
    } else {
      return nb::arg(name) = get(T{});
    }
  }

  [[nodiscard]] auto get(const T& aggregate) const {
    const Member& value = aggregate.*member;
    if constexpr (kIsTensor && !kRequired) {
      return value.is_set() ? std::optional(value) : std::nullopt;
    } else if constexpr (kIsOptionalMatrix) {
      return value.codes.is_set() ? std::optional(value) : std::nullopt;
    } else {
      return value;
    }
  }

  void set(T& aggregate, const Parameter& value, const Stream* stream) const {
    if constexpr (kIsTensor) {
      aggregate.*member = view_of(value, name, stream);
    } else if constexpr (kIsOptionalMatrix) {
      if (value) aggregate.*member = *value;
    } else {
      aggregate.*member = value;
    }
  }
};

template <class T, class Member>
constexpr Field<T, Member, true> required(const char* name, Member T::*member) {
  return {name, member};
}

/// Its default is the one that C++ gives it.
template <class T, class Member>
constexpr Field<T, Member, false> defaulted(const char* name, Member T::*member) {
  return {name, member};
}

/// Gives repr, copying and pickling to a class that is constructed from its attributes, `names`.
void def_record_methods(nb::handle type, const std::vector<std::string>& names);

template <class Parameter>
void take_if_stream(const Stream*& stream, const Parameter& parameter) {
  if constexpr (std::is_same_v<Parameter, Stream>) stream = &parameter;
}

template <class T, class... Each>
class Fields {
 public:
  constexpr explicit Fields(Each... each) : each_(each...) {}

  /// Defines a function or method. `body` takes the aggregate, then the positional parameters that
  /// `extras` name. Pass a lambda with a + before it.
  template <class Scope, class Result, class... Leading, class... Extras>
  void def(Scope&& scope, const char* name, Result (*body)(const T&, Leading...),
           const Extras&... extras) const {
    apply([&](const Each&... each) {
      scope.def(name, spread(body), extras..., nb::kw_only(), each.keyword()...);
    });
  }

  template <class Scope, class Result, class... Leading, class... Extras>
  void def_static(Scope&& scope, const char* name, Result (*body)(const T&, Leading...),
                  const Extras&... extras) const {
    apply([&](const Each&... each) {
      scope.def_static(name, spread(body), extras..., nb::kw_only(), each.keyword()...);
    });
  }

  /// Defines the aggregate as an immutable class. `check` may refuse what a caller constructs.
  template <void (*check)(const T&) = nullptr>
  nb::class_<T> def_class(nb::handle scope, const char* name, const char* doc) const {
    nb::class_<T> type(scope, name, doc);
    def(
        type, "__init__", +[](const T& value, T* self) {
          if constexpr (check != nullptr) check(value);
          new (self) T(value);
        });
    apply([&](const Each&... each) {
      (type.def_prop_ro(each.name, [each](const T& self) { return each.get(self); }), ...);
      def_record_methods(type, {each.name...});
    });
    if constexpr (std::equality_comparable<T>) {
      def_equality(type, [](nb::handle_t<T> self) { return nb::hash(nb::repr(self)); });
    }
    return type;
  }

 private:
  template <class Visit>
  void apply(const Visit& visit) const {
    std::apply(visit, each_);
  }

  template <class Result, class... Leading>
  auto spread(Result (*body)(const T&, Leading...)) const {
    return [*this, body](Leading... leading, const typename Each::Parameter&... values) {
      const Stream* stream = nullptr;
      (take_if_stream(stream, leading), ...);
      T aggregate{};
      apply([&](const Each&... each) { (each.set(aggregate, values, stream), ...); });
      return body(aggregate, std::forward<Leading>(leading)...);
    };
  }

  std::tuple<Each...> each_;
};

template <class T, class... Members, bool... kRequired>
Fields(Field<T, Members, kRequired>...) -> Fields<T, Field<T, Members, kRequired>...>;

}  // namespace sluice::python
