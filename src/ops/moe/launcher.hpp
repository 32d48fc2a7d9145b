#pragma once

#include "ops/moe/input_rounder.hpp"
#include "ops/moe/schedule.hpp"
#include "ops/moe/workspace.hpp"

namespace sluice {

/// A MoePlan's work on CUDA.
class MoeLauncher {
 public:
  /// For a valid spec.
  MoeLauncher(const Stream& stream, const MoeSpec& spec);
  static void precompile(const MoeSpec& spec, const DeviceProperties& device);

  /// For checked operands with at least one token.
  void launch(cuda::Submission& submission, const MoeOperands& operands,
              const MoeWorkspace& workspace, const Status& status) const;

  [[nodiscard]] const MoeSchedule& schedule() const { return schedule_; }

 private:
  void launch_buckets(cuda::Submission& submission, const device::Routes& routes,
                      const device::Slots& slots) const;
  void launch_spread(const cuda::Submission& submission, const GroupedOperands& by_token,
                     const GroupedOperands& by_slot, const int* places, int64_t tokens) const;
  void launch_sum(cuda::Submission& submission, const MoeOperands& operands,
                  const MoeWorkspace& workspace, const int* places) const;

  MoeSchedule schedule_;
  CUfunction short_sum_ = nullptr;
  CUfunction long_sum_ = nullptr;
  CUfunction buckets_ = nullptr;
  CUfunction spread_ = nullptr;
  std::optional<InputRounder> input_quantizer_;
  std::optional<InputRounder> inner_quantizer_;
};

}  // namespace sluice
