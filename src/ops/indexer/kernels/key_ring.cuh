#pragma once

#include "device/copy.cuh"
#include "device/mma.cuh"
#include "ops/indexer/kernels/arguments.cuh"

namespace sluice::device::indexer {

/// A warp's own pipeline of cp.async, for its 16 keys of each tile. Keys from `end` on, and those
/// of a bad page, arrive as zeros.
template <Tiling kTiling>
class KeyRing {
 public:
  /// `first` is the warp's first key.
  __forceinline__ KeyRing(const ScoreArguments& arguments, int sequence, int first, int end)
      : arguments_(arguments), sequence_(sequence), next_(first), end_(end) {
#pragma unroll
    for (int stage = 0; stage < kTiling.stages; ++stage) request(stage);
  }

  /// Waits for the next keys, and gives them as A operands, with the scale of key `own`.
  __forceinline__ float take(uint32_t (&a)[kTiling.steps()][4], int own) {
    const int stage = requested_ % kTiling.stages;
    cp_async_wait<kTiling.stages - 1>();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kTiling.steps(); ++step)
      load_matrices(a[step], codes_of(stage) +
                                 swizzled_offset(lane_index() % 16, 2 * step + lane_index() / 16));
    const float scale = shared_pointer<float>(scales_of(stage))[own];
    __syncwarp();
    request(stage);
    return scale;
  }

 private:
  static uint32_t codes_of(int stage) {
    return shared_base() + (stage * kTileKeys + threadIdx.x / kWarpSize * 16) * kMostDim;
  }
  static uint32_t scales_of(int stage) {
    return shared_base() + kTiling.stages * kTileKeys * kMostDim +
           (stage * kTileKeys + threadIdx.x / kWarpSize * 16) * 4;
  }

  /// Of a key that is live. Page 0 stands in for a bad one, which is not read.
  [[nodiscard]] __forceinline__ bool check(uint32_t& page) const {
    if (page < arguments_.pages) return true;
    report(arguments_.status, Fault::PageId);
    page = 0;
    return false;
  }

  __forceinline__ void request(int stage) {
    const int lane = lane_index();
    int live = end_ - next_;
    if (live > 0) {
      uint32_t page = 0;
      if constexpr (kTiling.has_long_pages) {
        // A lane looks up each of the next 32 tiles.
        if (requested_ % kWarpSize == 0)
          pages_ = arguments_.page_of(sequence_, min(next_ + lane * kTileKeys, end_ - 1));
        page = __shfl_sync(kAllLanes, pages_, requested_ % kWarpSize);
        if (!check(page)) live = 0;
      }
      // Gives null for a key that is not to be read.
      const auto find = [&](const cache::Heads& pool, int key) -> const uint8_t* {
        if constexpr (kTiling.has_long_pages) {
          return key < live ? pool.at(page, arguments_.place_of(next_), 0) + key * pool.row_pitch
                            : nullptr;
        }
        if (key >= live) return nullptr;
        page = arguments_.page_of(sequence_, next_ + key);
        return check(page) ? pool.at(page, arguments_.place_of(next_ + key), 0) : nullptr;
      };
#pragma unroll
      for (int key = lane / 8, i = 0; i < 4; key += 4, ++i) {
        const uint8_t* codes = lane % 8 < kTiling.dim / 16 ? find(arguments_.keys, key) : nullptr;
        copy<16>(codes_of(stage) + swizzled_offset(key, lane % 8), codes, lane % 8 * 16);
      }
      if (lane < 16) copy<4>(scales_of(stage) + 4 * lane, find(arguments_.scales, lane), 0);
    }
    cp_async_commit();
    next_ += kTileKeys;
    ++requested_;
  }

  template <int kBytes>
  void copy(uint32_t place, const uint8_t* row, int offset) const {
    cp_async<kBytes>(place, row != nullptr ? row + offset : arguments_.queries.data,
                     row != nullptr ? kBytes : 0);
  }

  const ScoreArguments& arguments_;
  int sequence_;
  int next_;
  int end_;
  uint32_t requested_ = 0;
  uint32_t pages_ = 0;
};

}  // namespace sluice::device::indexer
