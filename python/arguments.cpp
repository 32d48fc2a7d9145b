#include "arguments.hpp"

#include "dlpack.hpp"
#include "dlpack_types.hpp"
#include "sluice/formats/numbers.hpp"

namespace sluice::python {
namespace {

/// PyObject_CheckBuffer, which Python 3.10's stable ABI lacks.
bool has_buffer(nb::handle object) {
  constexpr int kGetBufferSlot = 1;
  return PyType_GetSlot(Py_TYPE(object.ptr()), kGetBufferSlot) != nullptr;
}

using Kind = KernelParameter::Kind;

template <class Number>
std::string store(nb::handle value, DType dtype) {
  // A float is never cut down to an integer.
  Number number{};
  if ((std::is_integral_v<Number> && PyIndex_Check(value.ptr()) == 0) ||
      !nb::try_cast(value, number)) {
    refuse(": expected ", dtype, ", got ", nb::repr(value).c_str());
  }
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

std::string store_number(nb::handle value, DType dtype) {
  switch (dtype) {
    case DType::Bool: return store<bool>(value, dtype);
    case DType::U8: return store<uint8_t>(value, dtype);
    case DType::I8: return store<int8_t>(value, dtype);
    case DType::U16: return store<uint16_t>(value, dtype);
    case DType::I16: return store<int16_t>(value, dtype);
    case DType::U32: return store<uint32_t>(value, dtype);
    case DType::I32: return store<int32_t>(value, dtype);
    case DType::U64: return store<uint64_t>(value, dtype);
    case DType::I64: return store<int64_t>(value, dtype);
    default: break;
  }
  std::string bytes = store<double>(value, dtype);
  double number = 0;
  std::memcpy(&number, bytes.data(), sizeof(number));
  encode(dtype, {&number, 1}, bytes.data());
  bytes.resize(byte_size(dtype, 1));
  return bytes;
}

/// Arrays have the buffer protocol too, but go by address.
bool is_plain_bytes(nb::handle value) {
  return has_buffer(value) && !nb::hasattr(value, "__dlpack__");
}

Argument by_value(const std::string& bytes, std::span<const TensorView> memory = {}) {
  return {.bytes = std::as_bytes(std::span(bytes)), .memory = memory};
}

}  // namespace

KernelParameter KernelParameter::parse(std::string_view text) {
  if (text == "struct") return {};
  if (text == "tensor_map") return {Kind::TensorMap};
  constexpr std::string_view kConst = "const ";
  const bool is_const = text.starts_with(kConst);
  const bool is_pointer = text.ends_with('*');
  std::string_view type = text.substr(is_const ? kConst.size() : 0);
  if (is_pointer) type.remove_suffix(1);
  if (is_pointer && type == "void") return {Kind::Pointer, std::nullopt, !is_const};
  for (const DLPackType& each : kDLPackTypes) {
    const DType dtype = each.dtype;
    if (name(dtype) != type) continue;
    if (is_pointer) return {Kind::Pointer, dtype, !is_const};
    if (dtype != DType::E2M1 && dtype != DType::E8M0) return {Kind::Number, dtype};
  }
  refuse("signature: expected a type like 'i32', 'f32*', 'const bf16*', 'void*', 'tensor_map' or ",
         "'struct', got '", text, "'");
}

std::optional<size_t> KernelParameter::size() const {
  if (kind == Kind::Pointer) return sizeof(void*);
  if (kind == Kind::TensorMap) return TensorMap::kBytes;
  if (dtype) return byte_size(*dtype, 1);
  return std::nullopt;
}

std::string bytes_of(nb::handle object) {
  if (!has_buffer(object)) {
    refuse("value: expected bytes, a ctypes struct or a NumPy scalar, got ", type_of(object));
  }
  const auto bytes = nb::steal<nb::bytes>(PyBytes_FromObject(object.ptr()));
  if (!bytes.is_valid()) throw nb::python_error();
  return {bytes.c_str(), bytes.size()};
}

KernelArguments::KernelArguments(const Function& function,
                                 std::span<const KernelParameter> signature, const nb::args& values,
                                 const Stream* stream)
    : storage_(values.size()) {
  const size_t count = function.properties().parameter_sizes.size();
  if (values.size() != count) {
    refuse(function.name(), ": expected ", count, " arguments, got ", values.size());
  }
  arguments_.reserve(count);
  for (size_t index = 0; index < count; ++index) {
    try {
      arguments_.push_back(convert(signature.empty() ? KernelParameter{} : signature[index],
                                   values[index], storage_[index], stream));
    } catch (const Error& error) {
      throw Error(error.code(), join(function.name(), ": argument ", index, error.what()));
    }
  }
}

// Its errors start after the operand's name, which is put together only when there is one.
Argument KernelArguments::convert(const KernelParameter& parameter, nb::handle value,
                                  Storage& storage, const Stream* stream) {
  const auto& [kind, dtype, written] = parameter;
  if (kind == Kind::Number && dtype) return by_value(storage.bytes = store_number(value, *dtype));
  if (kind != Kind::Pointer && nb::isinstance<TensorMap>(value)) {
    return Argument::tensor_map(nb::cast<const TensorMap&>(value));
  }
  if (kind == Kind::TensorMap) refuse(": expected a TensorMap, got ", type_of(value));
  if (kind == Kind::Any) {
    if (nb::isinstance<StructArgument>(value)) {
      const auto& given = nb::cast<const StructArgument&>(value);
      return by_value(given.bytes, given.memory);
    }
    if (is_plain_bytes(value)) return by_value(storage.bytes = bytes_of(value));
    if (PyLong_Check(value.ptr()) || PyFloat_Check(value.ptr())) {
      refuse(": expected a value with a size, such as a NumPy scalar, got ", type_of(value),
             "; a Kernel with the parameter's type takes plain numbers");
    }
  }
  if (!value.is_none()) storage.view = import_tensor(value, "", stream);
  Argument pointer = Argument::pointer(storage.view);
  pointer.dtype = dtype;
  pointer.alignment = dtype ? byte_size(*dtype, 1) : 1;
  pointer.written = written;
  return pointer;
}

}  // namespace sluice::python
