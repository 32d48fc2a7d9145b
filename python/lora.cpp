#include "sluice/ops/lora.hpp"

#include "plans.hpp"
#include "sluice/ops/gate.hpp"

namespace sluice::python {

void bind_lora(nb::module_& module) {
  def_plan<LoraShrinkPlan>(
      module, "LoraShrink",
      "output[t, part] = scales[s] * input[t] @ a[s, part].T, where s = adapters[t]",
      Fields(required("k", &LoraShrinkSpec::k), required("rank", &LoraShrinkSpec::rank),
             defaulted("parts", &LoraShrinkSpec::parts), defaulted("dtype", &LoraShrinkSpec::dtype),
             defaulted("portable", &LoraShrinkSpec::portable),
             defaulted("poll_faults", &LoraShrinkSpec::poll_faults),
             defaulted("batch_invariant", &LoraShrinkSpec::batch_invariant)));

  def_plan<LoraExpandPlan>(
      module, "LoraExpand",
      "output[t] = gate(base[t] + input[t, part] @ b[s].T), where s = adapters[t]",
      Fields(required("widths", &LoraExpandSpec::widths), required("rank", &LoraExpandSpec::rank),
             defaulted("gate", &LoraExpandSpec::gate),
             defaulted("interleaved", &LoraExpandSpec::interleaved),
             defaulted("dtype", &LoraExpandSpec::dtype),
             defaulted("poll_faults", &LoraExpandSpec::poll_faults)));

  def_plan<GatePlan>(module, "Gate", "A gated activation on its own.",
                     Fields(required("width", &GateSpec::width), defaulted("gate", &GateSpec::gate),
                            defaulted("interleaved", &GateSpec::interleaved),
                            defaulted("dtype", &GateSpec::dtype)));
}

}  // namespace sluice::python
