#pragma once

#include "ops/attention/batch.hpp"
#include "ops/attention/core.hpp"
#include "ops/attention/reference.hpp"
#include "plan/plan.hpp"

namespace sluice::attention {

/// The base of the Op of a plan that has a core_spec() and core_operands().
template <class PlanType>
struct CoreOp : OpOf<PlanType> {
  using Spec = typename PlanType::Spec;
  using Operands = typename PlanType::Operands;

  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    attention::reference(core_spec(spec), core_operands(o), faults);
  }

  CoreOp(const Spec& spec, KernelList& kernels) : core(core_spec(spec), kernels) {}

  /// Only plain attention has a workspace that depends on it.
  static int64_t size(const Spec& /*spec*/, const Operands& /*o*/) { return 1; }
  auto workspace(const Spec& /*spec*/, Carver& carver, int64_t longest) const {
    return core.workspace(carver, longest);
  }
  [[nodiscard]] std::string describe(const Spec& /*spec*/, int64_t longest) const {
    return core.describe(longest);
  }
  void launch(const Spec& /*spec*/, const Operands& o, Launches& launches) const {
    core.launch(core_operands(o), launches);
  }

  Core core;
};

}  // namespace sluice::attention
