#pragma once

// What the bindings of all plans share.

#include "fields.hpp"
#include "gil.hpp"
#include "sluice/runtime/device.hpp"
#include "sluice/runtime/status.hpp"

namespace sluice::python {

constexpr const char* kExecuteDoc =
    "Checks the operands and enqueues; never allocates, compiles or waits.";

/// Binds NAMESpec, and NAMEPlan with all but its `execute`.
template <class Plan, class Spec, class... Each>
nb::class_<Plan> def_plan(nb::module_& module, const char* name, const char* doc,
                          const Fields<Spec, Each...>& spec) {
  spec.def_class(module, join(name, "Spec").c_str(), "All that selects its plan's code.");
  nb::class_<Plan> plan(module, join(name, "Plan").c_str(), doc);
  spec.def(
      plan, "__init__",
      +[](const Spec& spec, Plan* self, const Stream& stream) {
        const WithoutGil unlocked;
        new (self) Plan(stream, spec);
      },
      "Checks the spec, and compiles or loads its kernels.", "stream"_a);
  if constexpr (requires { &Plan::precompile; }) {
    spec.def_static(
        plan, "precompile",
        +[](const Spec& spec, const DeviceProperties& device) {
          const WithoutGil unlocked;
          Plan::precompile(spec, device);
        },
        "Fills the compiler's cache for such a plan on that device. It needs no GPU.", "device"_a);
  }
  if constexpr (requires { &Plan::status; }) {
    plan.def("status", &Plan::status, nb::rv_policy::copy,
             "The faults that its work has met in values on the device.");
  }
  return plan.def(nb::init<const Stream&, const Spec&>(), "stream"_a, "spec"_a, Blocking())
      .def("spec", &Plan::spec, nb::rv_policy::copy);
}

/// Binds `execute`.
template <class Plan, class Operands, class... Each>
void def_execute(nb::class_<Plan>& plan, const Fields<Operands, Each...>& operands) {
  operands.def(
      plan, "execute",
      +[](const Operands& given, const Plan& self, const Stream& stream) {
        const WithoutGil unlocked(stream.device());
        self.execute(stream, given);
      },
      kExecuteDoc, "stream"_a);
}

}  // namespace sluice::python
