#pragma once

#include "attention/kernels/arguments.cuh"
#include "attention/schedule.hpp"
#include "plan/launches.hpp"

namespace sluice::attention {

/// An AttentionPlan's work on a GPU: the decode kernel, the prefill kernel, or both.
class Launcher {
 public:
  /// For split-KV's partial results.
  struct Workspace {
    float* decode_sums;
    uint32_t* arrivals;
    device::attention::TileCounter* tile_counter;
    float* prefill_sums = nullptr;
    device::attention::MergeSlot* merge_slots = nullptr;
  };

  Launcher(const AttentionSpec& spec, KernelList& kernels);

  /// For sequences of up to `longest` queries.
  Workspace workspace(Carver& carver, int64_t longest) const;
  [[nodiscard]] std::string describe(int64_t longest) const;
  void launch(Launches& launches, const AttentionOperands& operands) const;

 private:
  /// Null if the decode kernel takes so many queries.
  [[nodiscard]] const Launch* prefill_for(int64_t longest) const;
  [[nodiscard]] device::attention::Arguments arguments_for(const AttentionOperands& operands,
                                                           const device::attention::Batch& batch,
                                                           const Workspace& workspace) const;
  void launch_one(Launches& launches, const Launch& launch, KernelId kernel,
                  const AttentionOperands& operands, device::attention::Arguments& arguments) const;

  AttentionSpec spec_;
  Schedule schedule_;
  std::vector<KernelId> kernels_;
};

}  // namespace sluice::attention
