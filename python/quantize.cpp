#include "sluice/ops/quantize.hpp"

#include "fields.hpp"
#include "gil.hpp"
#include "sluice/ops/dequantize.hpp"
#include "sluice/ops/embedding.hpp"
#include "sluice/ops/upload.hpp"

namespace sluice::python {
namespace {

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
  spec.def_static(
      plan, "precompile",
      +[](const Spec& spec, const DeviceProperties& device) {
        const WithoutGil unlocked;
        Plan::precompile(spec, device);
      },
      "Fills the compiler's cache for such a plan on that device. It needs no GPU.", "device"_a);
  return plan.def(nb::init<const Stream&, const Spec&>(), "stream"_a, "spec"_a, Blocking())
      .def("spec", &Plan::spec, nb::rv_policy::copy);
}

}  // namespace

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
             defaulted("given_scale", &QuantizeSpec::given_scale)))
      .def("allocate_output", &QuantizePlan::allocate_output, "rows"_a, Blocking(),
           "A new output on the plan's stream, with scales of zero.")
      .def(
          "execute",
          [](const QuantizePlan& self, const Stream& stream, const Tensor& input,
             const MatrixView& output) {
            const QuantizeOperands operands{view_of(input, "input"), output};
            const WithoutGil unlocked(stream.device());
            self.execute(stream, operands);
          },
          "stream"_a, nb::kw_only(), "input"_a, "output"_a, kExecuteDoc);

  def_plan<DequantizePlan>(module, "Dequantize", "Writes the values of a matrix on the device.",
                           Fields(required("format", &DequantizeSpec::format),
                                  defaulted("output", &DequantizeSpec::output)))
      .def(
          "execute",
          [](const DequantizePlan& self, const Stream& stream, const MatrixView& input,
             const Tensor& output) {
            const DequantizeOperands operands{input, view_of(output, "output")};
            const WithoutGil unlocked(stream.device());
            self.execute(stream, operands);
          },
          "stream"_a, nb::kw_only(), "input"_a, "output"_a, kExecuteDoc);

  def_plan<EmbeddingPlan>(module, "Embedding", "output = table[ids], with zeros for a bad id.",
                          Fields(required("format", &EmbeddingSpec::format),
                                 defaulted("output", &EmbeddingSpec::output)))
      .def(
          "execute",
          [](const EmbeddingPlan& self, const Stream& stream, const MatrixView& table,
             const Tensor& ids, const Tensor& output) {
            const EmbeddingOperands operands{table, view_of(ids, "ids"), view_of(output, "output")};
            const WithoutGil unlocked(stream.device());
            self.execute(stream, operands);
          },
          "stream"_a, nb::kw_only(), "table"_a, "ids"_a, "output"_a, kExecuteDoc);
}

}  // namespace sluice::python
