// The small operations between the products of a step.

#include "plans.hpp"
#include "sluice/ops/advance.hpp"
#include "sluice/ops/rms_norm.hpp"
#include "sluice/ops/sample.hpp"
#include "sluice/ops/select_rows.hpp"

namespace sluice::python {
namespace {

void bind_rms_norm(nb::module_& module) {
  using Spec = RmsNormSpec;
  using Operands = RmsNormOperands;
  auto plan = def_plan<RmsNormPlan>(
      module, "RmsNorm", "Adds a residual, normalises each row, and may quantise the result.",
      Fields(required("k", &Spec::k), required("max_rows", &Spec::max_rows),
             defaulted("dtype", &Spec::dtype), defaulted("weight", &Spec::weight),
             defaulted("format", &Spec::format), defaulted("span", &Spec::span),
             defaulted("power_of_two", &Spec::power_of_two),
             defaulted("scale_layout", &Spec::scale_layout),
             defaulted("poll_faults", &Spec::poll_faults)));
  plan.def("allocate_quantized_output", &RmsNormPlan::allocate_quantized_output, "rows"_a,
           Blocking(), "A new quantised output on the plan's stream, with scales of zero.");
  def_execute(
      plan, Fields(required("input", &Operands::input), defaulted("residual", &Operands::residual),
                   defaulted("weight", &Operands::weight), defaulted("sum", &Operands::sum),
                   defaulted("output", &Operands::output),
                   defaulted("quantized_output", &Operands::quantized_output),
                   defaulted("epsilon", &Operands::epsilon),
                   defaulted("weight_offset", &Operands::weight_offset)));
}

void bind_select_rows(nb::module_& module) {
  using Operands = SelectRowsOperands;
  auto plan = def_plan<SelectRowsPlan>(
      module, "SelectRows", "output = input[indices + index_offset], with zeros for -1.",
      Fields(defaulted("dtype", &SelectRowsSpec::dtype),
             defaulted("poll_faults", &SelectRowsSpec::poll_faults)));
  def_execute(plan,
              Fields(required("input", &Operands::input), required("indices", &Operands::indices),
                     required("output", &Operands::output),
                     defaulted("index_offset", &Operands::index_offset)));
}

void bind_sample(nb::module_& module) {
  using Operands = SampleOperands;
  auto plan = def_plan<SamplePlan>(module, "Sample", "Draws a token for each row of logits.",
                                   Fields(required("vocabulary", &SampleSpec::vocabulary),
                                          defaulted("logits", &SampleSpec::logits),
                                          defaulted("poll_faults", &SampleSpec::poll_faults)));
  def_execute(
      plan,
      Fields(required("logits", &Operands::logits), defaulted("seeds", &Operands::seeds),
             defaulted("temperature", &Operands::temperature), defaulted("top_k", &Operands::top_k),
             defaulted("top_p", &Operands::top_p), required("tokens", &Operands::tokens)));
}

void bind_advance(nb::module_& module) {
  using Operands = AdvanceOperands;
  auto plan = def_plan<AdvancePlan>(
      module, "Advance", "Gives a step's tokens their positions and slots, and adds to lengths.",
      Fields(required("page_size", &AdvanceSpec::page_size),
             defaulted("poll_faults", &AdvanceSpec::poll_faults)));
  def_execute(
      plan,
      Fields(required("query_starts", &Operands::query_starts),
             required("page_table", &Operands::page_table), required("lengths", &Operands::lengths),
             required("positions", &Operands::positions), required("slots", &Operands::slots)));
}

}  // namespace

void bind_step(nb::module_& module) {
  bind_rms_norm(module);
  bind_select_rows(module);
  bind_sample(module);
  bind_advance(module);
}

}  // namespace sluice::python
