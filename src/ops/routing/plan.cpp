#include "plan/plan.hpp"

#include "ops/routing/router.hpp"

namespace sluice {

template <>
struct Op<RoutingSpec> : OpOf<RoutingPlan> {
  static constexpr const char* kName = "RoutingPlan";

  static void check(const Spec& spec) { Router::check(spec); }
  static Symbols symbols(const Spec& spec) {
    return {{"logits", spec.logits},
            {"experts", spec.experts},
            {"columns", logit_columns(spec)},
            {"slots", slots_of(spec)},
            {"tokens", size_up_to(1 << 25)}};
  }
  static OperandTable table(const Operands& o) {
    return {reads("logits", o.logits, "logits[tokens, columns]",
                  "Up to 2^25 tokens. A column for each expert, and one more with gates_shared."),
            reads("selection_bias", o.selection_bias, "float[experts] | none",
                  "Added to the scores for choosing. It is no part of the weights."),
            writes("ids", o.ids, "index[tokens, slots]",
                   "The top_k, the best first, and then any shared experts.")
                .contiguous(),
            writes("weights", o.weights, "f32[tokens, slots]", "").contiguous(),
            scalar("scale", o.scale, "Multiplies the weights of the top_k, last.")};
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* /*faults*/) {
    Router::reference(spec, o);
  }

  Op(const Spec& spec, KernelList& kernels) : router(spec, kernels) {}
  void launch(const Spec& /*spec*/, const Operands& o, Launches& launches) const {
    router.launch(o, launches);
  }

  Router router;
};

template class Plan<RoutingSpec, RoutingOperands>;

}  // namespace sluice
