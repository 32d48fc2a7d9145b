#pragma once

// From Python values to a kernel's arguments.

#include "bindings.hpp"
#include "sluice/runtime/function.hpp"

namespace sluice::python {

/// One entry of a kernel's signature, parsed from text such as "i32" or "const bf16*".
struct KernelParameter {
  enum class Kind : uint8_t { Any, Number, Pointer, TensorMap };

  Kind kind = Kind::Any;
  std::optional<DType> dtype{};
  bool written = false;

  static KernelParameter parse(std::string_view text);
  /// Nothing for Any.
  [[nodiscard]] std::optional<size_t> size() const;
};

/// A struct's bytes, and the memory that its pointers refer to.
struct StructArgument {
  std::string bytes;
  std::vector<TensorView> memory{};
};

/// A copy of what an object with the buffer protocol holds.
std::string bytes_of(nb::handle object);

/// The arguments of one call. With no signature, every parameter is Any.
class KernelArguments {
 public:
  KernelArguments(const Function& function, std::span<const KernelParameter> signature,
                  const nb::args& values, const Stream* stream = nullptr);
  KernelArguments(const KernelArguments&) = delete;
  KernelArguments& operator=(const KernelArguments&) = delete;

  [[nodiscard]] std::span<const Argument> all() const { return arguments_; }

 private:
  struct Storage {
    std::string bytes;
    TensorView view;
  };

  static Argument convert(const KernelParameter& parameter, nb::handle value, Storage& storage,
                          const Stream* stream);

  std::vector<Storage> storage_;
  std::vector<Argument> arguments_;
};

}  // namespace sluice::python
