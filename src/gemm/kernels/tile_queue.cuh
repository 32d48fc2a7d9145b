#pragma once

#include "gemm/kernels/shared_storage.cuh"
#include "gemm/kernels/tile.cuh"

namespace sluice::device {

template <Tiling kTiling, class Storage = SharedStorage<kTiling>>
constexpr PipelineLayout kQueueLayout{kTiling.queue, SLUICE_OFFSET(Storage, queue),
                                      kTiling.queue_slot_bytes(),
                                      SLUICE_OFFSET(Storage, queue_barriers), Addressing::Chained};

/// The pipeline through which a grouped GEMM's scheduler hands out tiles.
template <Tiling kTiling>
struct TileQueue : Pipeline<kQueueLayout<kTiling>> {
  using Slot = typename SharedStorage<kTiling>::QueuedTile;

  /// Tells a tile where the tables of its rows lie.
  void attach(Tile& tile) const {
    tile.sources = this->buffer() + SLUICE_OFFSET(Slot, sources);
    tile.row_scales = tile.sources + int{sizeof(Slot::sources)};
  }

  /// After its tables are written. A tile of no width ends the work.
  void push(const Tile& tile) {
    if (lane_index() == 0) {
      words()[0] = {tile.first_channel, tile.first_row, tile.end_row, tile.matrix};
      words()[1] = {tile.width, tile.is_only, tile.scale_shift, 0};
    }
    this->full().arrive();
    this->advance();
  }

  /// False when the work has ended. The tile's tables last until pop().
  __forceinline__ bool peek(Tile& tile, int stages) const {
    this->wait_until_full();
    const int4 place = words()[0];
    const int4 more = words()[1];
    // The shuffle tells the compiler that all lanes branch alike.
    tile = {.first_channel = place.x,
            .first_row = place.y,
            .end_row = place.z,
            .width = __shfl_sync(kAllLanes, more.x, 0),
            .first_chunk = 0,
            .stages = stages,
            .is_only = more.y != 0,
            .matrix = place.w,
            .scale_shift = more.z};
    attach(tile);
    return tile.width > 0;
  }

  /// With the barrier's address formed after the warp has met, when it can be a uniform register.
  void pop() { this->release(), this->advance(); }

  [[nodiscard]] int4* words() const { return shared_pointer<int4>(this->buffer()); }
};

}  // namespace sluice::device
