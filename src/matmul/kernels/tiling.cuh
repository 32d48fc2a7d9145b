#pragma once

// How a block divides its work and its shared memory. Read by the host and by kernels.

#include "matmul/kernels/packed.cuh"

namespace sluice::device {

enum class Engine {
  Portable,   ///< cp.async and mma.sync.
  Streaming,  ///< Bulk copies and mma.sync.
  Warpgroup,  ///< Bulk copies and wgmma.
};

struct Tiling {
  Engine engine = Engine::Portable;
  int rows = 8;             ///< Of the input, in a block's tile: 1, 2, 4 or a multiple of 8.
  int warps_n = 1;          ///< Consumer warps side by side along the channels.
  int tiles_per_warp = 1;   ///< Packed tiles, along the channels.
  int warps_k = 1;          ///< Consumer warps that share channels and take turns along K.
  int chunks_per_warp = 1;  ///< In one stage.
  int cluster = 1;          ///< Blocks that share a tile, each with one part of K.
  int stages = 2;
  int pieces = 1;  ///< 2 or 4: the kernel can also work on a half or a quarter of `rows`.
  /// Blocks that fit on a multiprocessor. With 2 the next kernel starts early, and the block may
  /// start with ballast: extra warps, which exit at once. Two such blocks do not fit together, so a
  /// kernel's own blocks spread over all multiprocessors.
  int residents = 1;
  int tile_bytes = 0;

  static constexpr int kRowBytes = 2 * kChunk;
  static constexpr int kFragmentBytes = kWarpSize * 16;  ///< 16 channels by 8 rows of sums.
  static constexpr int kProducerRegisters = 24;
  static constexpr int kBarrierBytes = 512;

  [[nodiscard]] constexpr int tiles() const { return warps_n * tiles_per_warp; }
  [[nodiscard]] constexpr int channels() const { return tiles() * kTileChannels; }
  [[nodiscard]] constexpr int chunks() const { return warps_k * chunks_per_warp; }
  [[nodiscard]] constexpr int consumer_warps() const { return warps_n * warps_k; }
  [[nodiscard]] constexpr int consumer_threads() const { return consumer_warps() * kWarpSize; }
  [[nodiscard]] constexpr int producer_threads() const {
    return engine == Engine::Streaming ? kWarpSize : 4 * kWarpSize;
  }
  [[nodiscard]] constexpr int threads() const { return consumer_threads() + producer_threads(); }

  /// A thread's registers at launch. Each quarter of a multiprocessor has 512 for a lane.
  [[nodiscard]] constexpr int launch_registers() const {
    const int warps = divide_up(threads(), 4 * kWarpSize);
    const int share = 512 / (residents == 2 ? 2 * warps + 1 : warps) / 8 * 8;
    return share < 248 ? share : 248;
  }
  /// With wgmma the producer's warpgroup hands most of its registers to the consumers.
  [[nodiscard]] constexpr int consumer_registers() const {
    if (engine != Engine::Warpgroup || launch_registers() >= 232) return launch_registers();
    return launch_registers() +
           (launch_registers() - kProducerRegisters) * 4 / consumer_warps() / 8 * 8;
  }

  /// By a consumer that holds so many decoded steps of each tile, beside sums and addresses.
  [[nodiscard]] constexpr int registers_needed(int steps) const {
    const int operands =
        engine == Engine::Warpgroup ? 4 * steps * tiles_per_warp : 8 * divide_up(rows, 8) + 6;
    return 4 * fragments() + operands + (pieces > 1 ? 56 : 28);
  }
  /// With wgmma a batch of steps is decoded while the one before runs. ptxas then needs registers
  /// for four batches, or else runs each product alone.
  [[nodiscard]] constexpr int batch_steps() const {
    return registers_needed(8) <= consumer_registers() ? 2 : 1;
  }

  /// Warps whose partial sums make one output.
  [[nodiscard]] constexpr int parts() const { return warps_k * cluster; }
  [[nodiscard]] constexpr int fragments() const { return tiles_per_warp * divide_up(rows, 8); }

  /// A stage is [chunk][row] of the input, then [chunk][tile] of the weight.
  [[nodiscard]] constexpr int input_bytes() const { return chunks() * rows * kRowBytes; }
  [[nodiscard]] constexpr int weight_bytes() const { return chunks() * tiles() * tile_bytes; }
  [[nodiscard]] constexpr int stage_bytes() const {
    return divide_up(input_bytes() + weight_bytes(), 1024) * 1024;
  }
  /// Partial sums are exchanged where the stages were.
  [[nodiscard]] constexpr int block_exchange_bytes() const {
    return warps_k > 1 ? consumer_warps() * fragments() * kFragmentBytes : 0;
  }
  [[nodiscard]] constexpr int cluster_exchange_bytes() const {
    const int slots = divide_up(fragments(), parts()) * cluster;
    return cluster > 1 ? consumer_warps() * slots * kFragmentBytes : 0;
  }
  [[nodiscard]] constexpr int data_bytes() const {
    const int exchange = block_exchange_bytes() + cluster_exchange_bytes();
    return exchange > stages * stage_bytes() ? exchange : stages * stage_bytes();
  }
  [[nodiscard]] constexpr int shared_bytes() const { return data_bytes() + kBarrierBytes; }

  bool operator==(const Tiling&) const = default;
};

}  // namespace sluice::device
