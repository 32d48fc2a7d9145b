#include "sluice/ops/recurrent.hpp"

#include "plans.hpp"

namespace sluice::python {

void bind_recurrent(nb::module_& module) {
  def_enum<Recurrence>(module, "Recurrence", {"GatedDelta", "Kda", "Mamba2"});
  def_enum<GatedNorm>(module, "GatedNorm", {"Off", "ThenSilu", "ThenSigmoid", "AfterSilu"});
  def_plan<RecurrentPlan>(
      module, "Recurrent", "A gated delta net, KDA or Mamba2, between its projections.",
      Fields(defaulted("rule", &RecurrentSpec::rule), required("heads", &RecurrentSpec::heads),
             required("key_heads", &RecurrentSpec::key_heads),
             defaulted("key_dim", &RecurrentSpec::key_dim),
             defaulted("value_dim", &RecurrentSpec::value_dim),
             required("max_tokens", &RecurrentSpec::max_tokens),
             defaulted("max_batch", &RecurrentSpec::max_batch),
             defaulted("conv_width", &RecurrentSpec::conv_width),
             defaulted("norm", &RecurrentSpec::norm),
             defaulted("activated", &RecurrentSpec::activated),
             defaulted("dtype", &RecurrentSpec::dtype), defaulted("state", &RecurrentSpec::state),
             defaulted("portable", &RecurrentSpec::portable),
             defaulted("poll_faults", &RecurrentSpec::poll_faults)));

  def_plan<CausalConvPlan>(
      module, "CausalConv",
      "The short causal convolution of each channel, with its state in slots.",
      Fields(required("channels", &CausalConvSpec::channels),
             required("width", &CausalConvSpec::width), defaulted("silu", &CausalConvSpec::silu),
             defaulted("dtype", &CausalConvSpec::dtype),
             defaulted("poll_faults", &CausalConvSpec::poll_faults)));
}

}  // namespace sluice::python
