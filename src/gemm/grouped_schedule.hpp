#pragma once

#include "gemm/cost_model.hpp"

namespace sluice::gemm {

/// The groups that a schedule is chosen for. It is right for any others too.
struct GroupLoad {
  int groups;
  double mean_rows;
  bool is_even;  ///< Every group has the mean. Otherwise rows fall to groups at random.

  [[nodiscard]] std::vector<GroupHeight> heights(int most_rows) const;
};

struct GroupedSchedule {
  device::Tiling tiling;
  /// Blocks of this kernel on an SM. Two hide each other's epilogues, and one leaves room for
  /// the next kernel.
  int own_blocks = 1;
  /// Blocks claim tiles from an atomic counter, which evens out tiles of different widths.
  bool draws_tickets = false;
};

/// The schedule with the least estimated time. It keeps the tiling `known`, and so saves compiling
/// a kernel, if that is nearly as good.
GroupedSchedule choose_grouped_schedule(const Problem& problem, const GroupLoad& load,
                                        const DeviceProperties& device,
                                        const device::Tiling& known);

}  // namespace sluice::gemm
