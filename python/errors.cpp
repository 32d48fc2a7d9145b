#include "bindings.hpp"

namespace sluice::python {
namespace {

void translate(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // Messages quote paths and files, which need not be UTF-8.
    const nb::object message = nb::bytes(error.what()).attr("decode")("utf-8", "backslashreplace");
    const nb::handle error_type(static_cast<PyObject*>(type));
    const nb::object instance = error_type(message);
    instance.attr("code") = error.code();
    PyErr_SetObject(error_type.ptr(), instance.ptr());
  }
}

}  // namespace

void bind_errors(nb::module_& module) {
  nb::enum_<ErrorCode> codes(module, "ErrorCode");
  for (int value = 0; name(static_cast<ErrorCode>(value)) != "unknown"; ++value) {
    const auto code = static_cast<ErrorCode>(value);
    codes.value(std::string(name(code)).c_str(), code);
  }

  PyObject* type =
      PyErr_NewExceptionWithDoc("sluice.Error", "Any failure of Sluice. `code` says which kind.",
                                PyExc_RuntimeError, nullptr);
  if (type == nullptr) throw nb::python_error();
  module.attr("Error") = nb::handle(type);
  nb::register_exception_translator(translate, type);
}

}  // namespace sluice::python
