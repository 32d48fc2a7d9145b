#include "sluice/ops/matmul.hpp"

#include "plans.hpp"

namespace sluice::python {

void bind_matmul(nb::module_& module) {
  const Fields spec(
      defaulted("input", &MatmulSpec::input), defaulted("output", &MatmulSpec::output),
      defaulted("max_batch", &MatmulSpec::max_batch), required("max_rows", &MatmulSpec::max_rows),
      required("n", &MatmulSpec::n), required("k", &MatmulSpec::k),
      defaulted("transpose_a", &MatmulSpec::transpose_a),
      defaulted("transpose_b", &MatmulSpec::transpose_b));
  def_plan<MatmulPlan>(module, "Matmul", "output = alpha * a @ b + beta * residual", spec);
}

}  // namespace sluice::python
