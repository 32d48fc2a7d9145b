#pragma once

#include "attention/kernels/arguments.cuh"
#include "attention/schedule.hpp"
#include "plan/launches.hpp"

namespace sluice::attention {

/// The attention kernels of one spec on one GPU, and their launches.
class Core {
 public:
  Core(const CoreSpec& spec, KernelList& list);

  /// For split-KV's partial results.
  struct Workspace {
    float* decode_sums;
    uint32_t* arrivals;
    device::attention::TileCounter* tile_counter;
    float* prefill_sums = nullptr;
    device::attention::MergeSlot* merge_slots = nullptr;
    float* segment_totals = nullptr;
  };

  /// Both are for sequences of up to `longest` queries.
  Workspace workspace(Carver& carver, int64_t longest) const;
  [[nodiscard]] std::string describe(int64_t longest) const;

  /// The kernels for sequences with few queries, that for prefill, or both.
  void launch(const AttentionOperands& operands, Launches& launches) const;

  const CoreSpec spec;

 private:
  [[nodiscard]] KernelId kernel_of(const Launch& launch) const;

  Schedule schedule_;
  std::vector<KernelId> kernels_;
};

}  // namespace sluice::attention
