#pragma once

// What the bindings of all plans share.

#include "fields.hpp"
#include "gil.hpp"
#include "sluice/ops/plan.hpp"

namespace sluice::python {

/// The keywords of a plan's `execute`, from its operand table.
class OperandKeywords {
 public:
  /// The first `positional` rows are not keywords: `parameters` stands for them in the signature.
  OperandKeywords(std::span<const OperandInfo> table, const void* blank_operands, size_t positional,
                  const std::string& parameters);

  void fill(void* operands, const nb::kwargs& keywords, const Stream& stream) const;

  std::string signature;
  std::string help;

 private:
  std::span<const OperandInfo> rows_;
  std::vector<nb::handle> names_;  ///< Interned, and never freed.
  uint64_t required_ = 0;
};

/// Gives up the GIL only for a call that may be long: on the host, or until kernels are loaded.
template <class Plan>
WithoutGil while_executing(const Plan& plan, const Stream& stream) {
  return WithoutGil(plan.is_ready() ? stream.device() : Device::host());
}

/// Binds NAMESpec, and NAMEPlan with all but its `execute`.
template <class Plan, class Spec, class... Each>
nb::class_<Plan> def_plan_class(nb::module_& module, const char* name, const char* doc,
                                const Fields<Spec, Each...>& spec) {
  spec.def_class(module, join(name, "Spec").c_str(), "All that selects its plan's code.");
  nb::class_<Plan> plan(module, join(name, "Plan").c_str(), doc);
  spec.def(
      plan, "__init__",
      +[](const Spec& spec, Plan* self, const Stream& stream) {
        const WithoutGil unlocked;
        new (self) Plan(stream, spec);
      },
      "Checks the spec, chooses kernels, and loads them or starts to compile them.", "stream"_a);
  spec.def_static(
      plan, "precompile",
      +[](const Spec& spec, const DeviceProperties& device) {
        const WithoutGil unlocked;
        Plan::precompile(spec, device);
      },
      "Fills the compiler's cache for such a plan on that device. It needs no GPU.", "device"_a);
  if constexpr (detail::HasFaults<Spec>) {
    plan.def("status", &Plan::status, nb::rv_policy::copy,
             "The faults that its work has met in values on the device.");
  }
  return plan.def(nb::init<const Stream&, const Spec&>(), "stream"_a, "spec"_a, Blocking())
      .def("spec", &Plan::spec, nb::rv_policy::copy)
      .def("describe", &Plan::describe, "rows"_a = 1,
           "Names the kernels for this many rows or tokens.")
      .def("workspace_bytes", &Plan::workspace_bytes,
           "The most that a call needs of its stream's workspace.")
      .def("is_ready", &Plan::is_ready, "False while `execute` may wait for kernels to compile.");
}

/// Binds `execute`. `Leading` is the type of any positional parameter after the stream, which `set`
/// puts in the first rows of the table.
template <class Plan, class... Leading, class... Names>
void def_execute(nb::class_<Plan>& plan, size_t rows, const char* parameters,
                 void (*set)(typename Plan::Operands&, const Stream&, const Leading&...),
                 const Names&... names) {
  const typename Plan::Operands blank{};
  const OperandKeywords table(Plan::operands(), &blank, rows, parameters);
  plan.def(
      "execute",
      [table, set](const Plan& self, const Stream& stream, const Leading&... leading,
                   const nb::kwargs& keywords) {
        typename Plan::Operands operands;
        set(operands, stream, leading...);
        table.fill(&operands, keywords, stream);
        const WithoutGil unlocked = while_executing(self, stream);
        self.execute(stream, operands);
      },
      "stream"_a, names..., "keywords"_a, nb::sig(table.signature.c_str()), table.help.c_str());
}

/// Binds all of a plan whose operands are all keywords.
template <class Plan, class Spec, class... Each>
nb::class_<Plan> def_plan(nb::module_& module, const char* name, const char* doc,
                          const Fields<Spec, Each...>& spec) {
  nb::class_<Plan> plan = def_plan_class<Plan>(module, name, doc, spec);
  def_execute(
      plan, 0, "", +[](typename Plan::Operands&, const Stream&) {});
  return plan;
}

}  // namespace sluice::python
