#pragma once

#include "gemm/tilings.hpp"

namespace sluice::gemm {

/// Fitted to the times of some 6,000 pairs of problem and tiling on an H200. `sluice bench tune`
/// refits them to dense GEMMs.
struct CostConstants {
  double cycles_per_us = 1780;
  double dram_bytes_per_us = 4.85e6;
  double l2_bytes_per_cycle = 26.6;  ///< Into one SM.
  double input_load_weight = 0.64;   ///< What a byte of input costs, where one of weights costs 1.
  double narrow_dram_penalty = 0.11;

  // Cycles in the main loop, of grouped GEMMs too. All but the first are for one step along K.
  double stage = 51;
  double mma_step = 14.9;
  double mma_per_8_rows = 5.8;
  double mma_fp8_per_8_rows = 24;
  double issue_plain = 15;
  double issue_8_bit = 27.5;
  double issue_4_bit = 20.5;
  double issue_per_row = 0.343;
  double issue_w4a8 = 31;
  double w4a8_per_row = 0.48;
  double promotion_per_row = 0.4;  ///< For each promotion of a W4A8 tile.
  double wgmma_step = 5;
  double wgmma_per_row = 0.502;
  double column_scales_factor = 1.7;
  double narrow_wgmma_factor = 1.5;
  double lone_warpgroup_factor = 1.4;
  double shallow_pipeline_penalty = 0.03;

  // Microseconds around the main loop of a dense GEMM.
  double epilogue = 0.26;
  double warp_split_k = 0.07;
  double warp_split_k_per_warp = 0.02;
  double cluster_split_k = 0.08;
  double cluster_split_k_per_block = 0.06;
  double cluster_split_k_per_kb = 0.039;
  double launch = 1.7;
  double overlapped_launch = 1.0;  ///< With room on the SM for the next kernel, under PDL.
};

/// Only the whole chip is sure to have a GPC of more than 8 SMs.
inline int most_cluster_blocks(const DeviceProperties& device) {
  return device.multiprocessors >= 132 ? 16 : 8;
}

/// A cluster of up to 16 blocks stays within one GPC, so some SMs of each GPC are left over.
int usable_sms(int cluster, const DeviceProperties& device);

/// Microseconds that the GEMM should take on Hopper. It serves only to rank tilings.
double estimate_time(const device::Tiling& tiling, const Problem& problem,
                     const DeviceProperties& device, const CostConstants& cost = {});

/// So many groups, on average, have so many rows.
struct GroupHeight {
  int rows;
  double groups;
};

/// The same for a grouped GEMM, with so many of its blocks on an SM.
double estimate_time(const device::Tiling& tiling, int own_blocks, const Problem& problem,
                     const std::vector<GroupHeight>& heights, const DeviceProperties& device);

/// The groups that a schedule is chosen for. It is right for any others too.
struct GroupLoad {
  int groups;
  double mean_rows;
  bool is_even;  ///< Every group has the mean. Otherwise rows fall to groups at random.

  [[nodiscard]] std::vector<GroupHeight> heights(int most_rows) const;
};

struct GroupedSchedule {
  device::Tiling tiling;
  /// Blocks of this kernel on an SM. Two hide each other's epilogues, and one leaves room for the
  /// next kernel.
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
