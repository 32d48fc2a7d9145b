#pragma once

#include "gemm/kernels/ring.cuh"
#include "gemm/kernels/tile.cuh"

namespace sluice::device {

/// A warp's place in the queue through which a grouped product's scheduler hands out tiles.
template <Tiling kTiling>
class TileQueue {
 public:
  /// By thread 0, before the ring is created.
  static void create(int reading_warps) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const TileQueue queue(shared_address(shared_memory), slot);
      queue.full().init(kWarpSize);
      queue.empty().init(reading_warps);
    }
  }

  explicit TileQueue(uint32_t base, int slot = 0) : base_(base), slot_(slot) {}

  /// Passes at once on the first round.
  void wait_until_empty() const { empty().wait(parity_ ^ 1); }

  /// Tells a tile where the tables of its rows lie.
  void attach(Tile& tile) const {
    tile.sources = address() + Tiling::kQueuedTileBytes;
    tile.row_scales = tile.sources + 4 * kScaleRows;
  }

  /// After its tables are written. A tile of no width ends the work.
  void push(const Tile& tile) {
    if (lane_index() == 0) {
      words()[0] = {tile.first_channel, tile.first_row, tile.end_row, tile.matrix};
      words()[1] = {tile.width, tile.is_only, tile.scale_shift, 0};
    }
    full().arrive();
    advance();
  }

  /// False when the work has ended. The tile's tables last until pop().
  __forceinline__ bool peek(Tile& tile, int stages) const {
    full().wait(parity_);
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

  void pop() {
    __syncwarp();
    empty().arrive_if(lane_index() == 0);
    advance();
  }

 private:
  static constexpr int kSlots = kTiling.queue;
  static constexpr int kSlotBytes = kTiling.queue_slot_bytes();
  static constexpr int kScaleRows = kTiling.scale_rows();
  static constexpr int kFirstSlot = kTiling.data_bytes() + Tiling::kBarrierBytes;
  /// The ring's barriers take less than the first half of their room.
  static constexpr int kFirstBarrier = kFirstSlot - Tiling::kBarrierBytes / 2;
  static_assert(2 * kSlots * Barrier::kBytes <= Tiling::kBarrierBytes / 2);

  [[nodiscard]] Barrier full() const { return {base_ + kFirstBarrier + slot_ * Barrier::kBytes}; }
  [[nodiscard]] Barrier empty() const { return {full().address + kSlots * Barrier::kBytes}; }
  [[nodiscard]] uint32_t address() const { return base_ + kFirstSlot + slot_ * kSlotBytes; }
  [[nodiscard]] int4* words() const { return shared_pointer<int4>(address()); }

  void advance() {
    if (++slot_ == kSlots) {
      slot_ = 0;
      parity_ ^= 1;
    }
  }

  uint32_t base_;
  int slot_;
  uint32_t parity_ = 0;
};

}  // namespace sluice::device
