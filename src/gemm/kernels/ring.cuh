#pragma once

#include "gemm/kernels/shared_storage.cuh"

namespace sluice::device {

template <Tiling kTiling, class Storage = SharedStorage<kTiling>>
constexpr PipelineLayout kStageLayout{kTiling.stages, SLUICE_OFFSET(Storage, main_loop.stages),
                                      kTiling.stage_bytes(), SLUICE_OFFSET(Storage, control.stages),
                                      Addressing::Direct};

/// The main loop's pipeline, whose stages hold inputs, weights and their block scales.
template <Tiling kTiling>
struct Ring : Pipeline<kStageLayout<kTiling>> {
  using Storage = SharedStorage<kTiling>;
  using Stage = typename Storage::Stage;
  using ChunkScales = typename Storage::ChunkScales;
  static constexpr int kChunks = kTiling.chunks();
  static_assert(sizeof(Storage) == kTiling.shared_bytes());

  int along_k = 0;  ///< The stage's first chunk. Only a normalised row needs it.

  /// By the whole block. It also publishes the barriers that thread 0 has made before.
  static Ring create(int producer_arrivals) {
    // Through a shuffle, or the compiler would work the address out again in every loop.
    const Ring ring{{__shfl_sync(kAllLanes, shared_base(), 0)}};
    if (threadIdx.x == 0) {
      ring.init(producer_arrivals, kTiling.consumer_warps());
      ring.partials_received().init(1);
      publish_barriers();
    }
    __syncthreads();
    return ring;
  }

  [[nodiscard]] Barrier partials_received() const {
    return {this->base + SLUICE_OFFSET(Storage, control.partials_received)};
  }
  [[nodiscard]] uint32_t row_at(int first_chunk) const {
    return this->base + SLUICE_OFFSET(Storage, normalized_row) + first_chunk * kChunkBytes;
  }
  [[nodiscard]] uint32_t inputs() const {
    return kTiling.row_bytes > 0 ? row_at(along_k) : this->buffer();
  }
  [[nodiscard]] uint32_t weights() const { return this->buffer() + SLUICE_OFFSET(Stage, weights); }
  [[nodiscard]] uint32_t row_scale(int chunk, int row) const {
    return this->base + SLUICE_OFFSET(Storage, main_loop.scales) +
           (this->stage() * kChunks + chunk) * int{sizeof(ChunkScales)} + 4 * row;
  }
  [[nodiscard]] uint32_t tile_scales(int chunk, int tile) const {
    return row_scale(chunk, SLUICE_OFFSET(ChunkScales, tiles) / 4 + 2 * tile);
  }

  void wait_until_full() const {
    Ring::Pipeline::wait_until_full();
    if constexpr (kTiling.feed == Feed::Gathered && kTiling.engine == Engine::Warpgroup) {
      publish_to_async_units();
    }
  }

  void advance() {
    along_k += kChunks;
    Ring::Pipeline::advance();
  }
};

}  // namespace sluice::device
