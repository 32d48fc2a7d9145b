#include "sluice/ops/quantize.hpp"

#include "plans.hpp"
#include "sluice/ops/dequantize.hpp"
#include "sluice/ops/embedding.hpp"
#include "sluice/ops/upload.hpp"

namespace sluice::python {

void bind_quantize(nb::module_& module) {
  module.def("upload", upload, "stream"_a, "matrix"_a, Blocking(),
             "The same matrix on the stream's device. It cannot be captured.");

  def_plan<QuantizePlan>(
      module, "Quantize", "Rounds activations or weights on the device, as quantize() does.",
      Fields(required("format", &QuantizeSpec::format), required("k", &QuantizeSpec::k),
             required("max_rows", &QuantizeSpec::max_rows),
             defaulted("input", &QuantizeSpec::input), defaulted("span", &QuantizeSpec::span),
             defaulted("power_of_two", &QuantizeSpec::power_of_two),
             defaulted("scale_layout", &QuantizeSpec::scale_layout),
             defaulted("given_scale", &QuantizeSpec::given_scale),
             defaulted("poll_faults", &QuantizeSpec::poll_faults),
             defaulted("batch_invariant", &QuantizeSpec::batch_invariant)))
      .def("allocate_output", &QuantizePlan::allocate_output, "rows"_a, Blocking(),
           "A new output on the plan's stream, with scales of zero.");

  def_plan<DequantizePlan>(module, "Dequantize", "Writes the values of a matrix on the device.",
                           Fields(required("format", &DequantizeSpec::format),
                                  defaulted("output", &DequantizeSpec::output)));

  def_plan<EmbeddingPlan>(module, "Embedding", "output = table[ids], with zeros for an id of -1.",
                          Fields(required("format", &EmbeddingSpec::format),
                                 defaulted("output", &EmbeddingSpec::output),
                                 defaulted("poll_faults", &EmbeddingSpec::poll_faults)));
}

}  // namespace sluice::python
