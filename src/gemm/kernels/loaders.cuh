#pragma once

// Two ways to fill a stage with the same bytes, with zeros past N and K. Rows past the input's end
// may hold anything. A stage gets its weights first, perhaps long before its inputs. The threads of
// a loader that copies with cp.async must then arrive after their copies.

#include "device/copy.cuh"
#include "gemm/kernels/arguments.cuh"
#include "gemm/kernels/pipelines.cuh"
#include "gemm/kernels/tile.cuh"

namespace sluice::device {

/// With TMA, by one warp.
template <Tiling kTiling, class Element>
class TmaLoader {
 public:
  static constexpr int kThreads = kWarpSize;
  static constexpr bool kCopies = false;

  TmaLoader(const GemmArguments& arguments, int /*thread*/) : arguments_(arguments) {
    if (!kTiling.copies_input_boxes()) return;
    if (!kIsDense || arguments.rows >= kBoxRows) prefetch_tensor_map(arguments.input_map);
    if (kIsDense && arguments.rows % kBoxRows > 0) prefetch_tensor_map(arguments.last_rows_map);
  }

  void load_weights(const StagePipeline<kTiling>& pipeline, const Tile& tile, int chunk) const {
    if (!elect_one_lane()) return;
    pipeline.full().arrive_expecting(kTiling.weight_bytes());
    const int first_tile = tile.first_channel / kTileChannels;
    const TensorMap& map = arguments_.weight_map;
    const uint64_t policy = cache_policy(tile.is_only);
    if constexpr (kTiling.multicasts) {
      // The map's box is half of a stage's tiles or, if it has several, of its chunks.
      const auto load = [&](int half, auto... blocks) {
        tma_load_5d(pipeline.weights() + half * kTiling.weight_bytes() / 2, map,
                    first_tile + (kChunks == 1 ? half * kTiling.tiles() / 2 : 0),
                    chunk + half * (kChunks / 2), pipeline.full(), policy, blocks...);
      };
      tile.shares_weights ? load(blockIdx.x % 2, uint16_t{0b11}) : (load(0), load(1));
    } else if constexpr (kTiling.tile.is_plain()) {
      tma_load_5d(pipeline.weights(), map,
                  arguments_.weight.tile_count() * tile.matrix + first_tile, chunk, pipeline.full(),
                  policy);
    } else {
      tma_load_4d(pipeline.weights(), map, first_tile, chunk, tile.matrix, pipeline.full(), policy);
    }
  }

  void load_inputs(const StagePipeline<kTiling>& pipeline, const Tile& tile, int chunk) const {
    if (!elect_one_lane()) return;
    // A slice past the end takes the last box. If it took none, ptxas would spill in the epilogue.
    const int first = kIsDense && kTiling.slices > 1
                          ? min(tile.first_row, (tile.end_row - 1) / kBoxRows * kBoxRows)
                          : tile.first_row;
    const int rows = kIsDense && kRows > 1 ? min(tile.end_row - first, tile.width) : tile.width;
    pipeline.full().arrive_expecting(kChunks * rows * kChunkBytes);
    if (kTiling.slices == 1 && arguments_.input_by_stage && rows == kRows) {
      tma_load(pipeline.inputs(), arguments_.input_map, 0, first, chunk, pipeline.full(),
               input_policy_);
      return;
    }
#pragma unroll
    for (int row = 0; row < kRows; row += kBoxRows) {
      if (row > 0 && row >= rows) break;
      const TensorMap& map =
          kIsDense && row + kBoxRows > rows ? arguments_.last_rows_map : arguments_.input_map;
#pragma unroll
      for (int index = 0; index < kChunks; ++index) {
        tma_load(pipeline.inputs() + (index * kRows + row) * kChunkBytes, map,
                 (chunk + index) * kChunkValues, first + row, 0, pipeline.full(), input_policy_);
      }
    }
  }

 private:
  static constexpr bool kIsDense = !kTiling.is_grouped();
  static constexpr int kRows = kTiling.rows;
  static constexpr int kBoxRows = kRows / kTiling.slices;
  static constexpr int kChunks = kTiling.chunks();
  static constexpr int kChunkValues = kChunkBytes / sizeof(typename Element::Storage);

  const GemmArguments& arguments_;
  const uint64_t input_policy_ = cache_policy(false);
};

/// With cp.async, by several warps.
template <Tiling kTiling, class Element, int kLoaderThreads>
struct PortableLoader {
  static constexpr int kThreads = kLoaderThreads;
  static constexpr bool kCopies = true;
  static constexpr int kRows = kTiling.rows;
  static constexpr int kTiles = kTiling.tiles();
  static constexpr int kChunks = kTiling.chunks();

  const GemmArguments& arguments;
  const int thread;

  void load_weights(const StagePipeline<kTiling>& pipeline, const Tile& tile, int chunk) const {
    constexpr int kPerTile = kTiling.tile.bytes / 16;
    const PackedMatrix& weight = arguments.weight;
    const uint8_t* data = weight.data + weight.tile_index(0, 0, tile.matrix) * kPerTile * 16;
#pragma unroll 4
    for (int index = thread; index < kChunks * kTiles * kPerTile; index += kThreads) {
      const int along_k = chunk + index / (kTiles * kPerTile);
      const int along_n = tile.first_channel / kTileChannels + index / kPerTile % kTiles;
      int64_t from = (weight.tile_index(along_n, along_k) * kPerTile + index % kPerTile) * 16;
      uint32_t to = index * 16;
      if constexpr (kTiling.tile.is_plain()) {
        const int channel = along_n * kTileChannels + index / 8 % 8 * 2 + index / 64 % 2;
        from = channel * weight.plain_pitch() + int64_t{along_k} * kChunkBytes + index % 8 * 16;
        to = swizzled_offset(index / 8, index % 8);
      }
      const bool valid = along_k < weight.chunks && along_n < weight.tile_count();
      cp_async<16>(pipeline.weights() + to, data + (valid ? from : 0), valid ? 16 : 0);
    }
  }

  void load_inputs(const StagePipeline<kTiling>& pipeline, const Tile& tile, int chunk) const {
    if constexpr (kTiling.is_block_scaled()) return load_placed_inputs(pipeline, tile, chunk);
    constexpr int kSize = sizeof(typename Element::Storage);
#pragma unroll 4
    for (int index = thread; index < kChunks * kRows * 8; index += kThreads) {
      const int row = tile.first_row + index / 8 % kRows;
      const int k = ((chunk + index / 8 / kRows) * 8 + index % 8) * (16 / kSize);
      const bool valid = row < arguments.rows && k < arguments.weight.k;
      const int64_t from = row * arguments.input_pitch + int64_t{k} * kSize;
      cp_async<16>(pipeline.inputs() + swizzled_offset(index / 8, index % 8),
                   arguments.input + (valid ? from : 0),
                   valid ? min(arguments.weight.k - k, 16 / kSize) * kSize : 0);
    }
  }

  /// They are whole chunks, in the stage's own form.
  void load_placed_inputs(const StagePipeline<kTiling>& pipeline, const Tile& tile,
                          int chunk) const {
    constexpr int kPerChunk = kTiling.row_chunk_bytes() / 16;
#pragma unroll 4
    for (int index = thread; index < kChunks * kRows * kPerChunk; index += kThreads) {
      const int row = tile.first_row + index / kPerChunk % kRows;
      const int64_t along_k = chunk + index / kPerChunk / kRows;
      const bool valid = row < arguments.rows && along_k < arguments.weight.chunks;
      const int64_t from =
          row * arguments.input_pitch + (along_k * kPerChunk + index % kPerChunk) * 16;
      cp_async<16>(pipeline.inputs() + index * 16, arguments.input + (valid ? from : 0),
                   valid ? 16 : 0);
    }
  }
};

/// Block scales, beside either of those. The input's may have any strides.
template <Tiling kTiling, int kThreads>
struct ScaleLoader {
  static constexpr bool kCopies = true;
  static constexpr int kRows = kTiling.scale_rows();
  static constexpr int kTiles = kTiling.tiles();
  static constexpr int kChunks = kTiling.chunks();

  const GemmArguments& arguments;
  const int thread;

  void load_weights(const StagePipeline<kTiling>& pipeline, const Tile& tile, int chunk) const {
    const PackedMatrix& weight = arguments.weight;
#pragma unroll 1
    for (int index = thread; index < kChunks * kTiles; index += kThreads) {
      const int along_k = chunk + index / kTiles;
      const int along_n = tile.first_channel / kTileChannels + index % kTiles;
      const bool valid = along_k < weight.chunks && along_n < weight.tile_count();
      cp_async<8>(
          pipeline.tile_scales(index / kTiles, index % kTiles),
          weight.block_scales + (valid ? 2 * weight.tile_index(along_n, along_k, tile.matrix) : 0),
          valid ? 8 : 0);
    }
  }

  void load_inputs(const StagePipeline<kTiling>& pipeline, const Tile& tile, int chunk) const {
    const InputScales& scales = arguments.input_scales;
    // Its instructions compete with the consumers' promotion, so a thread keeps to one chunk.
    constexpr int kSpacing = kThreads / kChunks;
    const int own = uint32_t(thread) / kChunks, within = uint32_t(thread) % kChunks;
    const int rows = chunk + within < arguments.weight.chunks ? tile.end_row - tile.first_row : 0;
    const auto* first = static_cast<const float*>(scales.data);
    const float* column = first + (chunk + within) * scales.chunk_stride;
    const float* next = column + (tile.first_row + own) * scales.row_stride;
#pragma unroll
    for (int i = 0; i < kRows; i += kSpacing, next += kSpacing * scales.row_stride) {
      const int row = i + own;
      if (i + kSpacing > kRows && row >= kRows) break;
      if constexpr (kTiling.feed == Feed::Gathered)
        next = column + tile.source(row) * scales.row_stride;
      cp_async<4>(pipeline.row_scale(within, row), row < rows ? next : first, row < rows ? 4 : 0);
    }
  }
};

}  // namespace sluice::device
