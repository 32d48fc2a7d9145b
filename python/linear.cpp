#include "sluice/ops/linear.hpp"

#include "plans.hpp"
#include "sluice/ops/linear_check.hpp"

namespace sluice::python {
namespace {

void bind_linear_check(nb::module_& module) {
  Fields(required("worst_share_of_bound", &LinearError::worst_share_of_bound),
         required("worst_row", &LinearError::worst_row),
         required("worst_column", &LinearError::worst_column),
         required("relative_norm", &LinearError::relative_norm))
      .def_class(module, "LinearError", "How far an output is from its exact value.")
      .def("is_within_bound", &LinearError::is_within_bound);

  Fields(defaulted("input", &LinearResult::input),
         defaulted("quantized_input", &LinearResult::quantized_input),
         required("weights", &LinearResult::weights), defaulted("gating", &LinearResult::gating),
         defaulted("gate", &LinearResult::gate), defaulted("bias", &LinearResult::bias),
         defaulted("residual", &LinearResult::residual), required("output", &LinearResult::output),
         defaulted("alpha", &LinearResult::alpha), defaulted("beta", &LinearResult::beta))
      .def(
          module, "check_linear",
          +[](const LinearResult& result) {
            const WithoutGil unlocked;
            return check_linear(result);
          },
          "Compares host copies of what a plan was given and what it wrote with fp64.");
}

}  // namespace

void bind_linear(nb::module_& module) {
  nb::enum_<GateFunction>(module, "GateFunction")
      .value("SwiGLU", GateFunction::SwiGLU)
      .value("GeGLU", GateFunction::GeGLU)
      .value("GeGLUTanh", GateFunction::GeGLUTanh)
      .value("ClampedSwiGLU", GateFunction::ClampedSwiGLU);
  Fields(defaulted("function", &Gate::function), defaulted("limit", &Gate::limit))
      .def_class(module, "Gate", "How a gate and its partner make one output.");

  auto plan = def_plan<LinearPlan>(
      module, "Linear", "output = gate(alpha * input @ weight.T + bias) + beta * residual",
      Fields(required("weight", &LinearSpec::weight), required("max_rows", &LinearSpec::max_rows),
             defaulted("output", &LinearSpec::output), defaulted("gate", &LinearSpec::gate),
             defaulted("portable", &LinearSpec::portable)));
  plan.def(
      "execute",
      [](const LinearPlan& self, const Stream& stream, const std::optional<Tensor>& input,
         const MatrixView* quantized_input, const PackedWeight& weight,
         const std::optional<Tensor>& bias, const std::optional<Tensor>& residual,
         const Tensor& output, float alpha, float beta) {
        const LinearOperands operands{
            .input = view_of(input, "input"),
            .quantized_input = quantized_input != nullptr ? *quantized_input : MatrixView{},
            .weight = weight,
            .bias = view_of(bias, "bias"),
            .residual = view_of(residual, "residual"),
            .output = view_of(output, "output"),
            .alpha = alpha,
            .beta = beta,
        };
        const WithoutGil unlocked(stream.device());
        self.execute(stream, operands);
      },
      "stream"_a, nb::kw_only(), "input"_a = nb::none(), "quantized_input"_a = nb::none(),
      "weight"_a, "bias"_a = nb::none(), "residual"_a = nb::none(), "output"_a, "alpha"_a = 1.0,
      "beta"_a = 1.0, kExecuteDoc);
  plan.def("describe", &LinearPlan::describe, "rows"_a, "Names the kernel for this many rows.");

  bind_linear_check(module);
}

}  // namespace sluice::python
