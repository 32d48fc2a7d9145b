#include "gil.hpp"

#include <unistd.h>

namespace sluice::python {
namespace {

template <class Step>
void run_or_park(const Step& step) noexcept {
  try {
    step();
  } catch (...) {
    for (;;) pause();
  }
}

}  // namespace

WithoutGil::~WithoutGil() {
  if (state_ != nullptr) run_or_park([this] { PyEval_RestoreThread(state_); });
}

WithGil::WithGil() {
  run_or_park([this] { state_ = PyGILState_Ensure(); });
}

nb::object call(nb::handle callable, const nb::tuple& arguments, nb::handle keywords) {
  PyObject* result = nullptr;
  run_or_park([&] { result = PyObject_Call(callable.ptr(), arguments.ptr(), keywords.ptr()); });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::object call_method(nb::handle object, nb::handle name, nb::handle argument) {
  PyObject* result = nullptr;
  run_or_park([&] {
    result = PyObject_CallMethodObjArgs(object.ptr(), name.ptr(), argument.ptr(), nullptr);
  });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

std::shared_ptr<Owner> python_owner(void* resource, void (*release)(void*)) {
  auto drop = [release](void* held) {
    if (Py_IsInitialized() == 0) return;
    const WithGil lock;
    run_or_park([&] { release(held); });
  };
  return make_owner(std::unique_ptr<void, decltype(drop)>(resource, drop));
}

std::shared_ptr<Owner> python_owner(nb::handle object) {
  if (object.is_none()) return nullptr;
  return python_owner(object.inc_ref().ptr(),
                      [](void* held) { Py_DECREF(static_cast<PyObject*>(held)); });
}

}  // namespace sluice::python
