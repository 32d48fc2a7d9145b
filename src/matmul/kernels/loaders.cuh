#pragma once

// Two ways to fill a stage with the same bytes, with zeros past every edge. A stage gets its
// weights first, perhaps long before its inputs.

#include "device/copy.cuh"
#include "matmul/kernels/ring.cuh"
#include "matmul/kernels/scheduler.cuh"

namespace sluice::device {

/// With the copy engine, by one warp.
template <Tiling kTiling, class Element>
class BulkLoader {
 public:
  static constexpr int kWarps = 1;
  static constexpr int kArrivals = 2;

  explicit BulkLoader(const ProductArguments& arguments) : arguments_(arguments) {
    prefetch_map(arguments.input_map);
  }

  void load_weights(const Ring<kTiling>& ring, const Tile& tile, int chunk) const {
    if (!elect_one_lane()) return;
    ring.full().arrive_expecting(kWeightBytes);
    const int first_tile = tile.first_channel / kTileChannels;
    const TensorMap& map = arguments_.weight_map;
    if constexpr (kTiling.tile.is_plain()) {
      copy_box_5d(ring.weights(), map, first_tile, chunk, ring.full(), weight_policy_);
    } else {
      copy_box(ring.weights(), map, 0, first_tile, chunk, ring.full(), weight_policy_);
    }
  }

  void load_inputs(const Ring<kTiling>& ring, const Tile& tile, int chunk) const {
    if (!elect_one_lane()) return;
    const TensorMap& map = arguments_.input_map;
    ring.full().arrive_expecting(kChunks * tile.width * kChunkBytes);
    if (kTiling.pieces == 1 && arguments_.input_by_stage) {
      copy_box(ring.inputs(), map, 0, tile.first_row, chunk, ring.full(), input_policy_);
      return;
    }
#pragma unroll
    for (int index = 0; index < kChunks; ++index) {
#pragma unroll
      for (int row = 0; row < kRows; row += kRows / kTiling.pieces) {
        if (row > 0 && row >= tile.width) break;
        copy_box(ring.inputs() + (index * kRows + row) * kChunkBytes, map,
                 (chunk + index) * kChunkValues, tile.first_row + row, 0, ring.full(),
                 input_policy_);
      }
    }
  }

 private:
  static constexpr int kRows = kTiling.rows;
  static constexpr int kChunks = kTiling.chunks();
  static constexpr int kChunkValues = kChunkBytes / sizeof(typename Element::Storage);
  static constexpr int kWeightBytes = kTiling.weight_bytes();

  const ProductArguments& arguments_;
  const uint64_t weight_policy_ = cache_policy(arguments_.rows <= kTiling.rows);
  const uint64_t input_policy_ = cache_policy(false);
};

/// With cp.async, by several warps.
template <Tiling kTiling, class Element>
class PortableLoader {
 public:
  static constexpr int kWarps =
      kTiling.producer_threads() / kWarpSize - kTiling.tile.has_block_scales;
  static constexpr int kArrivals = kWarps * kWarpSize;

  explicit PortableLoader(const ProductArguments& arguments) : arguments_(arguments) {}
  ~PortableLoader() { wait_for_copies(); }

  void load_weights(const Ring<kTiling>& ring, const Tile& tile, int chunk) const {
    constexpr int kPerTile = kTiling.tile.bytes / 16;
    const PackedMatrix& weight = arguments_.weight;
#pragma unroll 4
    for (int index = thread_; index < kChunks * kTiles * kPerTile; index += kThreads) {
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
      copy_bytes<16>(ring.weights() + to, weight.data + (valid ? from : 0), valid ? 16 : 0);
    }
  }

  void load_inputs(const Ring<kTiling>& ring, const Tile& tile, int chunk) const {
    constexpr int kSize = sizeof(typename Element::Storage);
#pragma unroll 4
    for (int index = thread_; index < kChunks * kRows * 8; index += kThreads) {
      const int row = tile.first_row + index / 8 % kRows;
      const int k = ((chunk + index / 8 / kRows) * 8 + index % 8) * (16 / kSize);
      const bool valid = row < arguments_.rows && k < arguments_.weight.k;
      const int64_t from = row * arguments_.input_pitch + int64_t{k} * kSize;
      copy_bytes<16>(ring.inputs() + swizzled_offset(index / 8, index % 8),
                     arguments_.input + (valid ? from : 0),
                     valid ? min(arguments_.weight.k - k, 16 / kSize) * kSize : 0);
    }
    arrive_after_copies(ring.full());
  }

 private:
  static constexpr int kThreads = kArrivals;
  static constexpr int kRows = kTiling.rows;
  static constexpr int kTiles = kTiling.tiles();
  static constexpr int kChunks = kTiling.chunks();
  static constexpr int kFirstThread = kTiling.consumer_threads();

  const ProductArguments& arguments_;
  const int thread_ = threadIdx.x - kFirstThread;
};

/// Block scales, by one more warp beside either of those. The input's may have any strides.
template <Tiling kTiling>
class ScaleLoader {
 public:
  static constexpr int kArrivals = kTiling.tile.has_block_scales ? kWarpSize : 0;

  explicit ScaleLoader(const ProductArguments& arguments) : arguments_(arguments) {}
  ~ScaleLoader() { wait_for_copies(); }

  void load_weights(const Ring<kTiling>& ring, const Tile& tile, int chunk) const {
    const PackedMatrix& weight = arguments_.weight;
#pragma unroll 1
    for (int index = lane_index(); index < kChunks * kTiles; index += kWarpSize) {
      const int along_k = chunk + index / kTiles;
      const int along_n = tile.first_channel / kTileChannels + index % kTiles;
      const bool valid = along_k < weight.chunks && along_n < weight.tile_count();
      copy_bytes<8>(ring.tile_scales(index / kTiles, index % kTiles),
                    weight.block_scales + (valid ? 2 * weight.tile_index(along_n, along_k) : 0),
                    valid ? 8 : 0);
    }
  }

  void load_inputs(const Ring<kTiling>& ring, const Tile& tile, int chunk) const {
    const InputScales& scales = arguments_.input_scales;
#pragma unroll 2
    for (int index = lane_index(); index < kChunks * kRows; index += kWarpSize) {
      const int along_k = chunk + index % kChunks;
      const int row = tile.first_row + index / kChunks;
      const bool valid = along_k < arguments_.weight.chunks && row < arguments_.rows;
      const int64_t from = row * scales.row_stride + along_k * scales.chunk_stride;
      copy_bytes<4>(ring.row_scale(index % kChunks, index / kChunks),
                    scales.data + (valid ? from : 0), valid ? 4 : 0);
    }
    arrive_after_copies(ring.full());
  }

 private:
  static constexpr int kRows = kTiling.scale_rows();
  static constexpr int kTiles = kTiling.tiles();
  static constexpr int kChunks = kTiling.chunks();

  const ProductArguments& arguments_;
};

}  // namespace sluice::device
