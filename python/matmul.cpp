#include "sluice/ops/matmul.hpp"

#include "fields.hpp"
#include "gil.hpp"

namespace sluice::python {

void bind_matmul(nb::module_& module) {
  const Fields spec(
      defaulted("input", &MatmulSpec::input), defaulted("output", &MatmulSpec::output),
      defaulted("max_batch", &MatmulSpec::max_batch), required("max_rows", &MatmulSpec::max_rows),
      required("n", &MatmulSpec::n), required("k", &MatmulSpec::k),
      defaulted("transpose_a", &MatmulSpec::transpose_a),
      defaulted("transpose_b", &MatmulSpec::transpose_b));
  spec.def_class(module, "MatmulSpec", "All that selects a MatmulPlan's code.");

  nb::class_<MatmulPlan> plan(module, "MatmulPlan", "output = alpha * a @ b + beta * residual");
  spec.def(
      plan, "__init__",
      +[](const MatmulSpec& spec, MatmulPlan* self, const Stream& stream) {
        const WithoutGil unlocked;
        new (self) MatmulPlan(stream, spec);
      },
      "Checks the spec, and chooses cuBLASLt's kernels.", "stream"_a);
  plan.def(nb::init<const Stream&, const MatmulSpec&>(), "stream"_a, "spec"_a, Blocking())
      .def("spec", &MatmulPlan::spec, nb::rv_policy::copy);
  Fields(required("a", &MatmulOperands::a), required("b", &MatmulOperands::b),
         defaulted("residual", &MatmulOperands::residual),
         required("output", &MatmulOperands::output), defaulted("alpha", &MatmulOperands::alpha),
         defaulted("beta", &MatmulOperands::beta))
      .def(
          plan, "execute",
          +[](const MatmulOperands& operands, const MatmulPlan& self, const Stream& stream) {
            const WithoutGil unlocked(stream.device());
            self.execute(stream, operands);
          },
          "Checks the operands and enqueues.", "stream"_a);
}

}  // namespace sluice::python
