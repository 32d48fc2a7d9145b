#pragma once

#include "ops/routing/kernels/arguments.cuh"
#include "plan/launches.hpp"
#include "sluice/ops/routing.hpp"

namespace sluice {

inline int64_t slots_of(const RoutingSpec& spec) { return spec.top_k + spec.shared_experts; }
inline int64_t logit_columns(const RoutingSpec& spec) { return spec.experts + spec.gates_shared; }
/// Of a kernel's TokenRoute.
std::string template_arguments(const RoutingSpec& spec);

/// A RoutingPlan's work, for it and for a MoePlan that routes. Operands have been checked.
class Router {
 public:
  static void check(const RoutingSpec& spec);
  static void reference(const RoutingSpec& spec, const RoutingOperands& operands);
  static device::RoutingArguments arguments(const RoutingOperands& o);

  Router(const RoutingSpec& spec, KernelList& kernels);
  void launch(const RoutingOperands& o, Launches& launches) const;

 private:
  KernelId kernel_;
};

}  // namespace sluice
