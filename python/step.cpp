// The small operations between the GEMMs of a step.

#include "plans.hpp"
#include "sluice/ops/advance.hpp"
#include "sluice/ops/cache_move.hpp"
#include "sluice/ops/rms_norm.hpp"
#include "sluice/ops/sample.hpp"
#include "sluice/ops/select_rows.hpp"

namespace sluice::python {

void bind_step(nb::module_& module) {
  def_plan<RmsNormPlan>(
      module, "RmsNorm", "Adds a residual, normalises each row, and may quantise the result.",
      Fields(required("k", &RmsNormSpec::k), required("max_rows", &RmsNormSpec::max_rows),
             defaulted("dtype", &RmsNormSpec::dtype), defaulted("weight", &RmsNormSpec::weight),
             defaulted("format", &RmsNormSpec::format), defaulted("span", &RmsNormSpec::span),
             defaulted("power_of_two", &RmsNormSpec::power_of_two),
             defaulted("scale_layout", &RmsNormSpec::scale_layout),
             defaulted("poll_faults", &RmsNormSpec::poll_faults),
             defaulted("sandwich", &RmsNormSpec::sandwich)))
      .def("allocate_quantized_output", &RmsNormPlan::allocate_quantized_output, "rows"_a,
           Blocking(), "A new quantised output on the plan's stream, with scales of zero.");

  def_plan<SelectRowsPlan>(module, "SelectRows",
                           "output = input[indices + index_offset], with zeros for -1.",
                           Fields(defaulted("dtype", &SelectRowsSpec::dtype),
                                  defaulted("poll_faults", &SelectRowsSpec::poll_faults)));

  def_plan<SamplePlan>(module, "Sample", "Draws a token for each row of logits.",
                       Fields(required("vocabulary", &SampleSpec::vocabulary),
                              defaulted("logits", &SampleSpec::logits),
                              defaulted("poll_faults", &SampleSpec::poll_faults),
                              defaulted("max_rows", &SampleSpec::max_rows),
                              defaulted("processed_logprobs", &SampleSpec::processed_logprobs)));

  def_plan<RejectionSamplePlan>(
      module, "RejectionSample", "Accepts some of each sequence's drafts, and draws a token more.",
      Fields(required("vocabulary", &RejectionSampleSpec::vocabulary),
             required("max_sequences", &RejectionSampleSpec::max_sequences),
             defaulted("logits", &RejectionSampleSpec::logits),
             defaulted("processed_logprobs", &RejectionSampleSpec::processed_logprobs),
             defaulted("poll_faults", &RejectionSampleSpec::poll_faults)));

  def_plan<LogprobsPlan>(module, "Logprobs", "The log-probability of a given token in each row.",
                         Fields(required("vocabulary", &LogprobsSpec::vocabulary),
                                defaulted("logits", &LogprobsSpec::logits),
                                defaulted("poll_faults", &LogprobsSpec::poll_faults)));

  def_plan<AdvancePlan>(module, "Advance",
                        "Gives a step's tokens their positions and slots, and adds to lengths.",
                        Fields(required("page_size", &AdvanceSpec::page_size),
                               defaulted("poll_faults", &AdvanceSpec::poll_faults)));

  def_plan<CacheMovePlan>(module, "CacheMove",
                          "Moves a tree's accepted drafts into place in a cache.",
                          Fields(defaulted("kv_heads", &CacheMoveSpec::kv_heads),
                                 required("head_dim", &CacheMoveSpec::head_dim),
                                 defaulted("cache", &CacheMoveSpec::cache),
                                 defaulted("value_dim", &CacheMoveSpec::value_dim),
                                 defaulted("poll_faults", &CacheMoveSpec::poll_faults)));
}

}  // namespace sluice::python
