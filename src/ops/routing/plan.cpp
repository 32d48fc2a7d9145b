#include "plan/plan.hpp"
#include "ops/routing/kernels/arguments.cuh"
#include "ops/routing/reference.hpp"
#include "runtime/vectors.hpp"
#include "weights/dequantizer.hpp"

namespace sluice {

template <>
struct Op<RoutingSpec> : OpOf<RoutingPlan> {
  static constexpr const char* kName = "RoutingPlan";

  static void check(const Spec& spec) {
    require_range("experts", spec.experts, 1, 1024);
    require(spec.scoring <= Scoring::Sigmoid, "scoring: expected a Scoring, got the value ",
            static_cast<int>(spec.scoring));
    require(spec.groups >= 1 && spec.groups <= 32 && spec.experts % spec.groups == 0,
            "groups: expected 1 to 32 that divide ", spec.experts, " experts, got ", spec.groups);
    require_range("top_groups", spec.top_groups, 1, spec.groups);
    require_range("top_k", spec.top_k, 1,
                  std::min<int64_t>(spec.experts / spec.groups * spec.top_groups, 32));
    require(is_plain_dtype(spec.logits), "logits: expected bf16, f16 or f32, got ", spec.logits);
  }
  static Symbols symbols(const Spec& spec) {
    return {{"logits", spec.logits},
            {"experts", spec.experts},
            {"top_k", spec.top_k},
            {"tokens", size_up_to(1 << 25)}};
  }
  static OperandTable table(const Operands& o) {
    return {reads("logits", o.logits, "logits[tokens, experts]", "Up to 2^25 tokens."),
            reads("selection_bias", o.selection_bias, "float[experts] | none",
                  "Added to the scores for choosing. It is no part of the weights."),
            writes("ids", o.ids, "index[tokens, top_k]", "The best first.").contiguous(),
            writes("weights", o.weights, "f32[tokens, top_k]", "").contiguous(),
            scalar("scale", o.scale, "Multiplies the weights, last.")};
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* /*faults*/) {
    routing_reference(spec, o);
  }

  Op(const Spec& spec, KernelList& kernels) {
    static_assert(static_cast<int>(device::Scoring::Sigmoid) == static_cast<int>(Scoring::Sigmoid));
    kernel = kernels.add(entry_kernel(
        "route", "ops/routing/kernels/route.cuh", "RoutingArguments", "kRoutingWarps * kWarpSize",
        concat("route<RoutingRule{", spec.experts, ", ", spec.top_k, ", ", spec.groups, ", ",
               spec.top_groups, ", Scoring(", static_cast<int>(spec.scoring), "), ",
               spec.renormalize, "}, ", element_type(spec.logits), ">(arguments)")));
  }
  void launch(const Spec& /*spec*/, const Operands& o, Launches& launches) const {
    const device::RoutingArguments arguments{.logits = o.logits.data,
                                             .selection_bias = o.selection_bias.data,
                                             .ids = static_cast<int*>(o.ids.data),
                                             .weights = static_cast<float*>(o.weights.data),
                                             .logit_stride = o.logits.strides[0],
                                             .tokens = static_cast<int>(o.logits.shape[0]),
                                             .scale = o.scale,
                                             .bias_type = float_type(o.selection_bias.dtype)};
    const int64_t blocks = ceil_div(arguments.tokens, device::kRoutingWarps);
    launches.add(kernel, pdl_launch({blocks}, device::kRoutingWarps * device::kWarpSize),
                 arguments);
  }

  KernelId kernel;
};

template class Plan<RoutingSpec, RoutingOperands>;

}  // namespace sluice
