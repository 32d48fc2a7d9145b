#pragma once

// With a short K, storing a tile's outputs from registers takes as long as making them. Consumers
// then write them to shared memory and go on, while TMA stores whole rows.

#include "device/copy.cuh"
#include "gemm/kernels/arguments.cuh"
#include "gemm/kernels/shared_storage.cuh"
#include "gemm/kernels/tile.cuh"

namespace sluice::device {

/// All consumer warps call these together.
template <Tiling kTiling>
class OutputStaging {
 public:
  OutputStaging(uint32_t base, int warp) : base_(base), warp_(warp) {}

  void attach(Tile& tile) const { tile.staged = base_ + kOffset; }

  /// Before the epilogue writes.
  void claim() const {
    tma_store_wait_read();
    sync_consumers<kThreads>();
  }

  __forceinline__ void send(const GemmArguments& arguments, const Tile& tile) const {
    fence_proxy_async();
    sync_consumers<kThreads>();
    const int rows = tile.end_row - tile.first_row;
    const int columns = min(arguments.weight.n - tile.first_channel, kChannels);
    const int by_tma = arguments.output_run == 8 ? columns / 8 * 8 : 0;
    const auto output = [&](int row) {
      return static_cast<uint16_t*>(arguments.output) +
             (tile.first_row + row) * arguments.output_stride + tile.first_channel;
    };
    if (by_tma > 0 && elect_one_lane()) {
#pragma unroll 2
      for (int row = warp_; row < rows; row += kWarps) {
        tma_store(output(row), tile.staged + row * kPitch, 2 * by_tma);
      }
      tma_store_commit();
    }
#pragma unroll 1
    for (int row = warp_; by_tma < columns && row < rows; row += kWarps) {
#pragma unroll 1
      for (int column = by_tma + lane_index(); column < columns; column += kWarpSize) {
        output(row)[column] = shared_pointer<uint16_t>(tile.staged + row * kPitch)[column];
      }
    }
  }

  void wait_until_sent() const {
    tma_store_wait();
    sync_consumers<kThreads>();
  }

 private:
  static constexpr int kWarps = kTiling.consumer_warps();
  static constexpr int kThreads = kTiling.consumer_threads();
  static constexpr int kChannels = kTiling.channels();
  static constexpr int kOffset = SLUICE_OFFSET(SharedStorage<kTiling>, epilogue.staged_output);
  static constexpr int kPitch = kTiling.staged_pitch();

  uint32_t base_;
  int warp_;
};

}  // namespace sluice::device
