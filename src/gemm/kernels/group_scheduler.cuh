#pragma once

// One warp of each block finds the block's tiles. It walks the groups 32 at a time, and numbers
// their tiles as it goes.

#include "device/copy.cuh"
#include "device/warp.cuh"
#include "gemm/kernels/groups.cuh"
#include "gemm/kernels/pipelines.cuh"

namespace sluice::device {

template <Tiling kTiling, class Terms, class Inputs>
struct GroupScheduler {
  static constexpr int kRows = kTiling.rows;
  static constexpr int kChannels = kTiling.channels();
  static constexpr int kStep = kRows / kTiling.slices;

  const GemmArguments& arguments;
  const Routes& routes;
  TileQueue<kTiling> queue;
  const int channel_tiles = divide_up(arguments.weight.n, kChannels);

  /// A block's first tile has its own number. Later ones come from `tickets`, unless that is null.
  __forceinline__ void run(unsigned long long* tickets) {
    const int lane = lane_index();
    int64_t index = blockIdx.x;
    int64_t tiles_before = warm_routes();
    for (int first = 0; first < routes.groups; first += kWarpSize) {
      Group group{};
      if (first + lane < routes.groups) group = routes.check(routes.read(first + lane));
      const int row_tiles = divide_up(group.rows, kRows);
      const int64_t end = tiles_before + int64_t{inclusive_sum(row_tiles)} * channel_tiles;
      tiles_before = __shfl_sync(kAllLanes, end, kWarpSize - 1);
      while (index < tiles_before) {
        const int owner = __popc(__ballot_sync(kAllLanes, end <= index));
        const auto owners = [&](int value) { return __shfl_sync(kAllLanes, value, owner); };
        push({owners(group.matrix), owners(group.rows), owners(group.first_row),
              owners(group.first_scale_row)},
             owners(index - end + row_tiles * channel_tiles));
        // Only now, so that a block claims no more than it will soon begin.
        queue.wait_until_empty();
        if (tickets == nullptr) {
          index += gridDim.x;
        } else {
          index = gridDim.x + __shfl_sync(kAllLanes, lane == 0 ? atomicAdd(tickets, 1) : 0, 0);
        }
      }
    }
    // A ticket is drawn after each tile, and whoever has the last knows that it is the last.
    if (tickets != nullptr && lane == 0 && index == gridDim.x + tiles_before - 1) *tickets = 0;
    queue.push({});
  }

  /// Brings 256 groups into L1, so that a walk past empty ones waits only once. Returns 0, in a way
  /// that makes the compiler keep the loads.
  [[nodiscard]] int warm_routes() const {
    const Group group = routes.read(min(8 * lane_index(), routes.groups - 1));
    return (group.matrix | group.rows | group.first_row | group.first_scale_row) &
           routes.groups >> 31;
  }

  __forceinline__ void push(const Group& group, int index) {
    const int row_tiles = divide_up(group.rows, kRows);
    Tile tile{.is_only = row_tiles == 1,
              .matrix = group.matrix,
              .scale_shift = group.first_scale_row - group.first_row};
    place_in_bands<kTiling>(tile, index, channel_tiles, row_tiles);
    const int rows = min(group.rows - tile.first_row, kRows);
    tile.first_row += group.first_row;
    tile.end_row = tile.first_row + rows;
    tile.width = divide_up(rows, kStep) * kStep;
    queue.attach(tile);
    if (kTiling.feed != Feed::Contiguous || Terms::kScalesRows) {
#pragma unroll 4
      for (int row = lane_index(); row < rows; row += kWarpSize) {
        tile.source(row) = routes.source(tile.first_row + row);
      }
    }
    if constexpr (Terms::kScalesRows) {
      __syncwarp();
      Inputs::write_row_scales(arguments, tile);
    }
    queue.push(tile);

    // A main loop over a short K would end before they came from memory.
    const PackedMatrix& weight = arguments.weight;
    if (const int offset = 32 * lane_index(); offset < kChannels + 32) {
      prefetch_to_l2(weight.factors + group.matrix * weight.n +
                     min(tile.first_channel + min(offset, kChannels - 1), weight.n - 1));
    }
  }
};

}  // namespace sluice::device
