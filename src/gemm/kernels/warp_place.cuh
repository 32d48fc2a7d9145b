#pragma once

#include "device/mma.cuh"
#include "gemm/kernels/pipelines.cuh"

namespace sluice::device {

/// Which tiles and chunks of a stage are a consumer warp's. Unless the tiling is by rows, weights
/// are the A operand and rows of the input the columns of B, and accum[tile][4 * group + i] belongs
/// to rows 8 * group and up.
template <Tiling kTiling>
struct WarpPlace {
  static constexpr int kBlockTiles = kTiling.tiles();
  /// A warpgroup that reads its tiles from shared memory needs four in a row.
  static constexpr int kTileSpacing =
      kTiling.engine == Engine::Warpgroup && kTiling.tile.is_plain() ? 4 : 1;

  explicit WarpPlace(uint32_t warp)
      : along_n(warp % kTiling.warps_n),
        along_k(kTiling.warps_k > 1 ? warp / kTiling.warps_n : 0) {}

  [[nodiscard]] int chunk_in_stage(int chunk) const {
    return along_k * kTiling.chunks_per_warp + chunk;
  }
  [[nodiscard]] int tile_in_block(int tile) const {
    return along_n / kTileSpacing * kTileSpacing * kTiling.tiles_per_warp + along_n % kTileSpacing +
           tile * kTileSpacing;
  }
  [[nodiscard]] int first_input_row(int chunk) const {
    return chunk_in_stage(chunk) * kTiling.rows;
  }
  [[nodiscard]] uint32_t weight_offset(int chunk, int tile) const {
    return (chunk_in_stage(chunk) * kBlockTiles + tile_in_block(tile)) * kTiling.tile.bytes;
  }
  [[nodiscard]] uint64_t input_descriptor(const StagePipeline<kTiling>& pipeline) const {
    return swizzled_descriptor(pipeline.inputs() + first_input_row(0) * kChunkBytes);
  }
  /// Of the warpgroup's plain tiles.
  [[nodiscard]] uint64_t weight_descriptor(const StagePipeline<kTiling>& pipeline) const {
    return swizzled_descriptor(pipeline.weights() + weight_offset(0, 0) -
                               along_n % 4 * kPlainTileBytes);
  }
  template <class Share>
  [[nodiscard]] Share load(const StagePipeline<kTiling>& pipeline, int chunk, int tile) const {
    static_assert(Share::kTileBytes == kTiling.tile.bytes);
    return Share::load(shared_pointer<uint8_t>(pipeline.weights() + weight_offset(chunk, tile)),
                       lane_index());
  }

  const int along_n;
  const int along_k;
};

}  // namespace sluice::device
