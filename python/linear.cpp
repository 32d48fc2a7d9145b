#include "sluice/ops/linear.hpp"

#include "plans.hpp"
#include "sluice/ops/linear_check.hpp"
#include "sluice/ops/matmul.hpp"

namespace sluice::python {

void bind_linear(nb::module_& module) {
  def_enum<GateFunction>(module, "GateFunction",
                         {"SwiGLU", "GeGLU", "GeGLUTanh", "ClampedSwiGLU", "ReLU2"});
  Fields(defaulted("function", &Gate::function), defaulted("limit", &Gate::limit))
      .def_class(module, "Gate", "How a gate and its partner make one output.");

  def_plan<LinearPlan>(
      module, "Linear", "output = gate(alpha * input @ weight.T + bias) + beta * residual",
      Fields(required("weight", &LinearSpec::weight), required("max_rows", &LinearSpec::max_rows),
             defaulted("output", &LinearSpec::output), defaulted("gate", &LinearSpec::gate),
             defaulted("portable", &LinearSpec::portable),
             defaulted("normalizes", &LinearSpec::normalizes),
             defaulted("soft_cap", &LinearSpec::soft_cap),
             defaulted("batch_invariant", &LinearSpec::batch_invariant)));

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
         defaulted("alpha", &LinearResult::alpha), defaulted("beta", &LinearResult::beta),
         defaulted("soft_cap", &LinearResult::soft_cap),
         defaulted("output_scale", &LinearResult::output_scale))
      .def(
          module, "check_linear",
          +[](const LinearResult& result) {
            const WithoutGil unlocked;
            return check_linear(result);
          },
          "Compares host copies of what a plan was given and what it wrote with fp64.");

  const Fields spec(
      defaulted("input", &MatmulSpec::input), defaulted("output", &MatmulSpec::output),
      defaulted("max_batch", &MatmulSpec::max_batch), required("max_rows", &MatmulSpec::max_rows),
      required("n", &MatmulSpec::n), required("k", &MatmulSpec::k),
      defaulted("transpose_a", &MatmulSpec::transpose_a),
      defaulted("transpose_b", &MatmulSpec::transpose_b));
  def_plan<MatmulPlan>(module, "Matmul", "output = alpha * a @ b + beta * residual", spec);
}

}  // namespace sluice::python
