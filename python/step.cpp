// The small operations between the GEMMs of a step.

#include "plans.hpp"
#include "sluice/ops/advance.hpp"
#include "sluice/ops/rms_norm.hpp"
#include "sluice/ops/sample.hpp"
#include "sluice/ops/select_rows.hpp"

namespace sluice::python {
namespace {

void bind_rms_norm(nb::module_& module) {
  using Spec = RmsNormSpec;
  def_plan<RmsNormPlan>(module, "RmsNorm",
                        "Adds a residual, normalises each row, and may quantise the result.",
                        Fields(required("k", &Spec::k), required("max_rows", &Spec::max_rows),
                               defaulted("dtype", &Spec::dtype), defaulted("weight", &Spec::weight),
                               defaulted("format", &Spec::format), defaulted("span", &Spec::span),
                               defaulted("power_of_two", &Spec::power_of_two),
                               defaulted("scale_layout", &Spec::scale_layout),
                               defaulted("poll_faults", &Spec::poll_faults)))
      .def("allocate_quantized_output", &RmsNormPlan::allocate_quantized_output, "rows"_a,
           Blocking(), "A new quantised output on the plan's stream, with scales of zero.");
}

void bind_select_rows(nb::module_& module) {
  def_plan<SelectRowsPlan>(module, "SelectRows",
                           "output = input[indices + index_offset], with zeros for -1.",
                           Fields(defaulted("dtype", &SelectRowsSpec::dtype),
                                  defaulted("poll_faults", &SelectRowsSpec::poll_faults)));
}

void bind_sample(nb::module_& module) {
  def_plan<SamplePlan>(module, "Sample", "Draws a token for each row of logits.",
                       Fields(required("vocabulary", &SampleSpec::vocabulary),
                              defaulted("logits", &SampleSpec::logits),
                              defaulted("poll_faults", &SampleSpec::poll_faults)));
}

void bind_advance(nb::module_& module) {
  def_plan<AdvancePlan>(module, "Advance",
                        "Gives a step's tokens their positions and slots, and adds to lengths.",
                        Fields(required("page_size", &AdvanceSpec::page_size),
                               defaulted("poll_faults", &AdvanceSpec::poll_faults)));
}

}  // namespace

void bind_step(nb::module_& module) {
  bind_rms_norm(module);
  bind_select_rows(module);
  bind_sample(module);
  bind_advance(module);
}

}  // namespace sluice::python
