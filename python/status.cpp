#include "sluice/runtime/status.hpp"

#include "gil.hpp"

namespace sluice::python {

void bind_status(nb::module_& module) {
  nb::enum_<Fault> faults(module, "Fault");
  for (uint32_t bit = 1; name(Fault{bit}) != "unknown"; bit *= 2) {
    faults.value(std::string(name(Fault{bit})).c_str(), Fault{bit});
  }
  nb::class_<Status>(module, "Status", "The faults that a plan's work has met on the device.")
      .def("view", &Status::view, nb::rv_policy::copy, "u32 [1] on the device: the faults' bits.")
      .def("take_blocking", &Status::take_blocking, Blocking(),
           "Waits for the stream, and gives the faults since the last such call.")
      .def("check_blocking", &Status::check_blocking, Blocking(),
           "The same, but raises an error if there are any.");
}

}  // namespace sluice::python
