#include "sluice/ops/grouped.hpp"

#include "plans.hpp"

namespace sluice::python {

namespace {

void bind_indexed(nb::module_& module) {
  def_enum<IndexedInput>(module, "IndexedInput", {"PerGroup", "Broadcast", "Gathered"});
  auto plan = def_plan_class<IndexedPlan>(
      module, "Indexed", "Groups of equal height, each by the matrix that its index names.",
      Fields(required("bank", &IndexedSpec::bank), required("max_groups", &IndexedSpec::max_groups),
             defaulted("max_group_rows", &IndexedSpec::max_group_rows),
             defaulted("input", &IndexedSpec::input), defaulted("top_k", &IndexedSpec::top_k),
             defaulted("output", &IndexedSpec::output), defaulted("gate", &IndexedSpec::gate),
             defaulted("portable", &IndexedSpec::portable),
             defaulted("poll_faults", &IndexedSpec::poll_faults),
             defaulted("batch_invariant", &IndexedSpec::batch_invariant)));
  def_execute(
      plan, 1, "indices: _Tensor, ",
      +[](IndexedOperands& operands, const Stream& stream, const Tensor& indices) {
        operands.indices = view_of(indices, "indices", &stream);
      },
      "indices"_a);
}

void bind_variable(nb::module_& module) {
  Fields(required("indices", &RowGroups::indices), required("rows", &RowGroups::rows),
         required("offsets", &RowGroups::offsets),
         defaulted("scale_offsets", &RowGroups::scale_offsets))
      .def_class(module, "RowGroups", "Each group's matrix, height and first row, on the device.");
  auto plan = def_plan_class<VariablePlan>(
      module, "Variable", "Groups whose heights and places only the device knows.",
      Fields(
          required("bank", &VariableSpec::bank), required("max_groups", &VariableSpec::max_groups),
          required("max_group_rows", &VariableSpec::max_group_rows),
          required("max_rows", &VariableSpec::max_rows), defaulted("output", &VariableSpec::output),
          defaulted("gate", &VariableSpec::gate), defaulted("portable", &VariableSpec::portable),
          defaulted("poll_faults", &VariableSpec::poll_faults),
          defaulted("batch_invariant", &VariableSpec::batch_invariant)));
  def_execute(
      plan, 4, "groups: sluice.RowGroups, ",
      +[](VariableOperands& operands, const Stream&, const RowGroups& groups) {
        operands.groups = groups;
      },
      "groups"_a);
  plan.def(
      "execute_pair",
      [](const VariablePlan& self, const Stream& stream, const RowGroups& groups,
         const GroupedOperands& gate, const GroupedOperands& up) {
        const WithoutGil unlocked = while_executing(self, stream);
        self.execute_pair(stream, groups, gate, up);
      },
      "stream"_a, "groups"_a, "gate"_a, "up"_a, "Two GEMMs of the same groups, in one launch.");
}

}  // namespace

void bind_grouped(nb::module_& module) {
  Fields(defaulted("input", &GroupedOperands::input),
         defaulted("quantized_input", &GroupedOperands::quantized_input),
         required("bank", &GroupedOperands::bank), defaulted("alphas", &GroupedOperands::alphas),
         defaulted("bias", &GroupedOperands::bias), required("output", &GroupedOperands::output),
         defaulted("output_scale", &GroupedOperands::output_scale))
      .def_class(module, "GroupedOperands", "The tensors of one grouped GEMM.");
  bind_indexed(module);
  bind_variable(module);
}

}  // namespace sluice::python
