#pragma once

#include "ops/moe/input_rounder.hpp"
#include "ops/moe/schedule.hpp"
#include "ops/moe/workspace.hpp"

namespace sluice {

/// A MoePlan's work on a GPU.
class MoeLauncher {
 public:
  MoeLauncher(const MoeSpec& spec, KernelList& kernels);

  void prepare(const MoeSpec& spec, detail::PlanCore& plan);
  MoeWorkspace workspace(const MoeSpec& spec, Carver& carver, int64_t tokens) const {
    return {spec, carver, tokens, one_};
  }
  [[nodiscard]] std::string describe(const MoeSpec& spec, int64_t tokens) const;
  void launch(const MoeSpec& spec, const MoeOperands& operands, Launches& launches) const;

 private:
  void launch_buckets(Launches& launches, const device::Routes& routes,
                      const device::Slots& slots) const;
  void launch_spread(Launches& launches, const GroupedOperands& by_token,
                     const GroupedOperands& by_slot, const int* places, int64_t tokens) const;
  void launch_sum(Launches& launches, const MoeOperands& operands, const MoeWorkspace& workspace,
                  const int* places) const;

  MoeSchedule schedule_;
  KernelId short_sum_;
  KernelId long_sum_;
  KernelId buckets_;
  KernelId spread_;
  std::optional<InputRounder> input_quantizer_;
  std::optional<InputRounder> inner_quantizer_;
  const float* one_ = nullptr;
};

}  // namespace sluice
