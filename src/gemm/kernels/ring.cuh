#pragma once

#include "device/sync.cuh"
#include "gemm/kernels/tiling.cuh"

namespace sluice::device {

extern __shared__ __align__(1024) uint8_t shared_memory[];

/// A thread's place in the ring of stages that the producer fills and the consumers empty.
template <Tiling kTiling>
struct Ring {
  static constexpr int kStages = kTiling.stages;
  static constexpr int kStageBytes = kTiling.stage_bytes();
  static constexpr int kWeightOffset = kTiling.weight_offset();
  static constexpr int kChunks = kTiling.chunks();
  static constexpr int kScaleRows = kTiling.scale_rows();
  static constexpr int kChunkScaleBytes = kTiling.chunk_scale_bytes();
  static constexpr int kDataBytes = kTiling.data_bytes();
  static constexpr int kConsumerWarps = kTiling.consumer_warps();
  static_assert((2 * kStages + 1) * Barrier::kBytes <= Tiling::kBarrierBytes);

  uint32_t base;
  int stage = 0;
  uint32_t parity = 0;
  int along_k = 0;  ///< The stage's first chunk. It is kept only for a row that lies whole.

  /// By the whole block. It also publishes the barriers that thread 0 has made before.
  static Ring create(int producer_arrivals) {
    // Through a shuffle, or the compiler would work the address out again in every loop.
    const Ring ring{__shfl_sync(kAllLanes, shared_address(shared_memory), 0)};
    if (threadIdx.x == 0) {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
        ring.barrier(stage).init(producer_arrivals);
        ring.barrier(kStages + stage).init(kConsumerWarps);
      }
      ring.exchange_barrier().init(1);
      publish_barriers();
    }
    __syncthreads();
    return ring;
  }

  [[nodiscard]] Barrier barrier(int index) const {
    return {base + kDataBytes + index * Barrier::kBytes};
  }
  [[nodiscard]] Barrier full() const { return barrier(stage); }
  [[nodiscard]] Barrier empty() const { return barrier(kStages + stage); }
  [[nodiscard]] Barrier exchange_barrier() const { return barrier(2 * kStages); }
  [[nodiscard]] uint32_t row_at(int first_chunk) const {
    return base + kDataBytes + Tiling::kBarrierBytes + first_chunk * kChunkBytes;
  }
  [[nodiscard]] uint32_t inputs() const {
    return kTiling.row_bytes > 0 ? row_at(along_k) : base + stage * kStageBytes;
  }
  [[nodiscard]] uint32_t weights() const { return base + stage * kStageBytes + kWeightOffset; }
  [[nodiscard]] uint32_t row_scale(int chunk, int row) const {
    return base + kStages * kStageBytes + (stage * kChunks + chunk) * kChunkScaleBytes + 4 * row;
  }
  [[nodiscard]] uint32_t tile_scales(int chunk, int tile) const {
    return row_scale(chunk, kScaleRows + 2 * tile);
  }

  void wait_until_full() const {
    full().wait(parity);
    if constexpr (kTiling.feed == Feed::Gathered && kTiling.engine == Engine::Warpgroup) {
      publish_to_async_units();
    }
  }
  /// Passes at once on the first round.
  void wait_until_empty() const { empty().wait(parity ^ 1); }

  /// By a whole consumer warp.
  void release(bool condition = true) const {
    __syncwarp();
    empty().arrive_if(condition && lane_index() == 0);
  }

  void advance() {
    along_k += kChunks;
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

}  // namespace sluice::device
