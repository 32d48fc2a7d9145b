#pragma once

#include <array>
#include <concepts>
#include <initializer_list>

#include "sluice/core/buffer.hpp"
#include "sluice/runtime/module.hpp"

namespace sluice {

namespace detail {

template <class From, class To>
concept Lossless = std::convertible_to<const From&, To> && requires(const From& from) {
  To{from};
};

/// What a parameter of type T accepts. It lives only for the call.
template <class T>
class Parameter {
 public:
  static constexpr size_t kBytes = sizeof(T);

  template <Lossless<T> From>
  Parameter(const From& value) : value_(value) {}
  /// A struct, and the memory that its pointers refer to.
  Parameter(const T& value, std::initializer_list<TensorView> memory)
      : value_(value), memory_(memory) {}

  [[nodiscard]] Argument argument() const { return Argument::value(value_, memory_); }

 private:
  T value_;
  std::span<const TensorView> memory_;
};

template <class T>
class Parameter<T*> {
 public:
  static constexpr size_t kBytes = sizeof(void*);

  Parameter(T* pointer) : pointer_(pointer) {}
  template <class U>
  requires std::convertible_to<U*, T*> Parameter(const Buffer<U>& buffer)
      : pointer_(buffer.data()), memory_(&buffer.view(), 1) {}
  /// Its type is checked at run time.
  Parameter(const TensorView& view) : pointer_(static_cast<T*>(view.data)), memory_(&view, 1) {}

  [[nodiscard]] Argument argument() const {
    Argument argument = Argument::value(pointer_, memory_);
    argument.written = !std::is_const_v<T>;
    if constexpr (!std::is_void_v<T>) {
      argument.dtype = kDTypeOf<std::remove_cv_t<T>>;
      argument.alignment = alignof(T);
    }
    return argument;
  }

 private:
  T* pointer_;
  std::span<const TensorView> memory_;
};

template <>
class Parameter<TensorMap> {
 public:
  static constexpr size_t kBytes = TensorMap::kBytes;

  Parameter(const TensorMap& map) : map_(map) {}
  [[nodiscard]] Argument argument() const { return Argument::tensor_map(map_); }

 private:
  const TensorMap& map_;
};

}  // namespace detail

/// A kernel with its signature, as in Kernel<float*, const float*, int>. A pointer takes a Buffer,
/// a TensorView or a raw pointer; any other parameter takes what converts to it without narrowing.
template <class... Parameters>
class Kernel : public Function {
 public:
  /// Checks the number and sizes of the parameters against the binary.
  explicit Kernel(const Function& function) : Function(function) {
    require_parameter_sizes(
        std::array<size_t, sizeof...(Parameters)>{detail::Parameter<Parameters>::kBytes...});
  }
  Kernel(const Module& module, const std::string& name) : Kernel(module.function(name)) {}

  void launch(const Stream& stream, const LaunchConfig& config,
              const detail::Parameter<Parameters>&... arguments) const {
    Function::launch(stream, config, Arguments{arguments.argument()...});
  }

  void update(const Graph& graph, const KernelNode& node, const LaunchConfig& config,
              const detail::Parameter<Parameters>&... arguments) const {
    Function::update(graph, node, config, Arguments{arguments.argument()...});
  }

 private:
  using Arguments = std::array<Argument, sizeof...(Parameters)>;
};

}  // namespace sluice
