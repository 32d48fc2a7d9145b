#pragma once

// Two ways to fill a stage with the same bytes, with zeros past every edge. A stage gets its
// weights first, perhaps long before its inputs.

#include "device/copy.cuh"
#include "matmul/kernels/ring.cuh"
#include "matmul/kernels/scheduler.cuh"

namespace sluice::device {

/// With the copy engine, by one warp.
template <Tiling kTiling>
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
    copy_box(ring.weights(), arguments_.weight_map, 0, tile.first_channel / kTileChannels, chunk,
             ring.full(), weight_policy_);
  }

  void load_inputs(const Ring<kTiling>& ring, const Tile& tile, int chunk) const {
    if (!elect_one_lane()) return;
    const TensorMap& map = arguments_.input_map;
    ring.full().arrive_expecting(kChunks * tile.width * Tiling::kRowBytes);
    if (kTiling.pieces == 1 && arguments_.input_by_stage) {
      copy_box(ring.inputs(), map, 0, tile.first_row, chunk, ring.full(), input_policy_);
      return;
    }
#pragma unroll
    for (int index = 0; index < kChunks; ++index) {
#pragma unroll
      for (int row = 0; row < kRows; row += kRows / kTiling.pieces) {
        if (row > 0 && row >= tile.width) break;
        copy_box(ring.inputs() + (index * kRows + row) * Tiling::kRowBytes, map,
                 (chunk + index) * kChunk, tile.first_row + row, 0, ring.full(), input_policy_);
      }
    }
  }

 private:
  static constexpr int kRows = kTiling.rows;
  static constexpr int kChunks = kTiling.chunks();
  static constexpr int kWeightBytes = kTiling.weight_bytes();

  const ProductArguments& arguments_;
  const uint64_t weight_policy_ = cache_policy(arguments_.rows <= kTiling.rows);
  const uint64_t input_policy_ = cache_policy(false);
};

/// With cp.async, by all the producer's threads.
template <Tiling kTiling>
class PortableLoader {
 public:
  static constexpr int kWarps = kTiling.producer_threads() / kWarpSize;
  static constexpr int kArrivals = kWarps * kWarpSize;

  explicit PortableLoader(const ProductArguments& arguments) : arguments_(arguments) {}
  ~PortableLoader() { wait_for_copies(); }

  void load_weights(const Ring<kTiling>& ring, const Tile& tile, int chunk) const {
    constexpr int kPerTile = kTiling.tile_bytes / 16;
    constexpr int kPerChunk = kTiling.tiles() * kPerTile;
    const PackedMatrix& weight = arguments_.weight;
    const int first_tile = tile.first_channel / kTileChannels;
    const int present = min(weight.tile_count() - first_tile, kPerChunk / kPerTile) * kPerTile;
#pragma unroll 4
    for (int index = thread_; index < kChunks * kPerChunk; index += kThreads) {
      const int at = chunk + index / kPerChunk;
      const int64_t offset = weight.tile_index(first_tile, at) * kPerTile + index % kPerChunk;
      const bool valid = at < weight.chunk_count() && index % kPerChunk < present;
      copy_16_bytes(ring.weights() + index * 16, weight.tiles + (valid ? offset * 16 : 0), valid);
    }
  }

  void load_inputs(const Ring<kTiling>& ring, const Tile& tile, int chunk) const {
#pragma unroll 4
    for (int index = thread_; index < kChunks * kRows * 8; index += kThreads) {
      const int row = tile.first_row + index / 8 % kRows;
      const int k = (chunk + index / 8 / kRows) * kChunk + index % 8 * 8;
      const bool valid = row < arguments_.rows && k < arguments_.weight.k;
      copy_16_bytes(ring.inputs() + swizzled_offset(index / 8, index % 8),
                    arguments_.input + (valid ? row * arguments_.input_stride + k : 0), valid);
    }
    arrive_after_copies(ring.full());
  }

 private:
  static constexpr int kThreads = kArrivals;
  static constexpr int kRows = kTiling.rows;
  static constexpr int kChunks = kTiling.chunks();
  static constexpr int kFirstThread = kTiling.consumer_threads();

  const ProductArguments& arguments_;
  const int thread_ = threadIdx.x - kFirstThread;
};

}  // namespace sluice::device
