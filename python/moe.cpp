#include "sluice/ops/moe.hpp"

#include "plans.hpp"
#include "sluice/ops/routing.hpp"

namespace sluice::python {

void bind_moe(nb::module_& module) {
  def_enum<Scoring>(module, "Scoring", {"SoftmaxThenTopK", "TopKThenSoftmax", "Sigmoid"});
  def_plan<RoutingPlan>(
      module, "Routing", "Chooses each token's experts, and their weights.",
      Fields(required("experts", &RoutingSpec::experts), required("top_k", &RoutingSpec::top_k),
             defaulted("scoring", &RoutingSpec::scoring),
             defaulted("renormalize", &RoutingSpec::renormalize),
             defaulted("groups", &RoutingSpec::groups),
             defaulted("top_groups", &RoutingSpec::top_groups),
             defaulted("logits", &RoutingSpec::logits),
             defaulted("shared_experts", &RoutingSpec::shared_experts),
             defaulted("gates_shared", &RoutingSpec::gates_shared)));

  def_plan<MoePlan>(
      module, "Moe", "A whole mixture-of-experts layer, from routes or logits.",
      Fields(required("gate_up", &MoeSpec::gate_up), required("down", &MoeSpec::down),
             required("top_k", &MoeSpec::top_k), required("max_tokens", &MoeSpec::max_tokens),
             defaulted("gate", &MoeSpec::gate), defaulted("dtype", &MoeSpec::dtype),
             defaulted("portable", &MoeSpec::portable),
             defaulted("poll_faults", &MoeSpec::poll_faults),
             defaulted("shared_expert", &MoeSpec::shared_expert),
             defaulted("batch_invariant", &MoeSpec::batch_invariant),
             defaulted("quantized_input", &MoeSpec::quantized_input),
             defaulted("given_inner_scale", &MoeSpec::given_inner_scale),
             defaulted("routing", &MoeSpec::routing)));
}

}  // namespace sluice::python
