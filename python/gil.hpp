#pragma once

// The interpreter's lock. Once Python has begun to exit, it ends any other thread that asks for the
// lock by unwinding it, which aborts the process in a destructor. These park the thread instead.

#include "bindings.hpp"

namespace sluice::python {

/// Lets other Python threads run.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  /// For calls that enqueue: only the host context does the work before it returns.
  explicit WithoutGil(Device device) : state_(device.is_host() ? PyEval_SaveThread() : nullptr) {}
  ~WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_;
};

/// Marks a function that waits or works for long, and touches no Python object.
using Blocking = nb::call_guard<WithoutGil>;

/// Holds the lock, whether or not this thread had it.
class WithGil {
 public:
  WithGil();
  ~WithGil() { PyGILState_Release(state_); }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;

 private:
  PyGILState_STATE state_{};
};

/// Calls Python code, which may give up the lock and ask for it again.
nb::object call(nb::handle callable, const nb::tuple& arguments = nb::tuple(),
                nb::handle keywords = {});

/// The same for a method with one argument or none, and quicker.
nb::object call_method(nb::handle object, nb::handle name, nb::handle argument = {});

/// Calls `release(resource)` with the lock when dropped, on any thread; not at all during exit.
std::shared_ptr<Owner> python_owner(void* resource, void (*release)(void*));

/// Holds a reference to the object. Null for None.
std::shared_ptr<Owner> python_owner(nb::handle object);

}  // namespace sluice::python
