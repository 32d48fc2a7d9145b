#include "sluice/ops/moe.hpp"

#include "plans.hpp"
#include "sluice/ops/routing.hpp"

namespace sluice::python {

template <>
MoeOperands blank() {
  return {.gate_up = PackedBank(nullptr), .down = PackedBank(nullptr)};
}

namespace {

void bind_routing(nb::module_& module) {
  nb::enum_<Scoring>(module, "Scoring")
      .value("SoftmaxThenTopK", Scoring::SoftmaxThenTopK)
      .value("TopKThenSoftmax", Scoring::TopKThenSoftmax)
      .value("Sigmoid", Scoring::Sigmoid);
  auto plan = def_plan<RoutingPlan>(
      module, "Routing", "Chooses each token's experts, and their weights.",
      Fields(required("experts", &RoutingSpec::experts), required("top_k", &RoutingSpec::top_k),
             defaulted("scoring", &RoutingSpec::scoring),
             defaulted("renormalize", &RoutingSpec::renormalize),
             defaulted("groups", &RoutingSpec::groups),
             defaulted("top_groups", &RoutingSpec::top_groups),
             defaulted("logits", &RoutingSpec::logits)));
  def_execute(plan, Fields(required("logits", &RoutingOperands::logits),
                           defaulted("selection_bias", &RoutingOperands::selection_bias),
                           required("ids", &RoutingOperands::ids),
                           required("weights", &RoutingOperands::weights),
                           defaulted("scale", &RoutingOperands::scale)));
}

}  // namespace

void bind_moe(nb::module_& module) {
  bind_routing(module);
  auto plan = def_plan<MoePlan>(
      module, "Moe", "A whole mixture-of-experts layer, from given routes.",
      Fields(required("gate_up", &MoeSpec::gate_up), required("down", &MoeSpec::down),
             required("top_k", &MoeSpec::top_k), required("max_tokens", &MoeSpec::max_tokens),
             defaulted("gate", &MoeSpec::gate), defaulted("dtype", &MoeSpec::dtype),
             defaulted("portable", &MoeSpec::portable),
             defaulted("poll_faults", &MoeSpec::poll_faults)));
  def_execute(
      plan, Fields(required("input", &MoeOperands::input), required("ids", &MoeOperands::ids),
                   required("weights", &MoeOperands::weights),
                   required("gate_up", &MoeOperands::gate_up), required("down", &MoeOperands::down),
                   defaulted("gate_up_alphas", &MoeOperands::gate_up_alphas),
                   defaulted("down_alphas", &MoeOperands::down_alphas),
                   defaulted("gate_up_bias", &MoeOperands::gate_up_bias),
                   defaulted("down_bias", &MoeOperands::down_bias),
                   defaulted("gate_up_input_scale", &MoeOperands::gate_up_input_scale),
                   defaulted("down_input_scale", &MoeOperands::down_input_scale),
                   defaulted("residual", &MoeOperands::residual),
                   required("output", &MoeOperands::output)));
  plan.def("describe", &MoePlan::describe, "tokens"_a, "Names the kernels for this many tokens.");
}

}  // namespace sluice::python
