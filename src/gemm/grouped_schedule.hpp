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
  /// Of this kernel, on a multiprocessor. Two hide each other's epilogues, and one leaves room for
  /// the next kernel.
  int own_blocks = 1;
  /// Blocks claim tiles as they get to them, which evens out tiles of different widths.
  bool draws_tickets = false;
};

/// The schedule with the least estimated time. It keeps the tiling `known`, and so saves compiling
/// a kernel, if that is nearly as good.
GroupedSchedule choose_grouped_schedule(const Problem& problem, const GroupLoad& load,
                                        const DeviceProperties& device,
                                        const device::Tiling& known);

}  // namespace sluice::gemm
