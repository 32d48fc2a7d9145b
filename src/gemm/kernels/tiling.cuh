#pragma once

// How a block divides its work and its shared memory. Read by the host and by kernels.

#include "weights/packed.cuh"

namespace sluice::device {

enum class Engine {
  Portable,   ///< cp.async and mma.sync.
  Streaming,  ///< TMA and mma.sync.
  Warpgroup,  ///< TMA and wgmma.
};

/// How rows of the input reach a stage. All but the first are for grouped GEMMs.
enum class Feed {
  Dense,
  Contiguous,  ///< A tile's rows follow one another.
  Gathered,    ///< Each lies anywhere.
  Converted,   ///< The same, and passes through registers to be rewritten.
};

/// Whether a portable kernel multiplies NVFP4 or MXFP8 inputs as they are, and by what.
enum class BlockScaledMma { None, Emulated, Native };

struct Tiling {
  Engine engine = Engine::Portable;
  int rows = 8;             ///< Of the input, in a block's tile: 1, 2, 4 or a multiple of 8.
  int warps_n = 1;          ///< Consumer warps side by side along the channels.
  int tiles_per_warp = 1;   ///< Packed tiles, along the channels.
  int warps_k = 1;          ///< Consumer warps that share channels and take turns along K.
  int chunks_per_warp = 1;  ///< In one stage.
  int cluster = 1;          ///< Blocks that share a tile, each with one split of K.
  int stages = 2;
  /// Slices of a tile along M. Dense: 1, 2 or 4. Grouped: a tile's width is any number of them.
  int slices = 1;
  /// Blocks that fit on an SM. With 2 the next kernel starts early (PDL), and the block may have
  /// padding warps, so that a kernel's own blocks spread over all SMs.
  int residents = 1;
  TileKind tile{};
  Feed feed = Feed::Dense;
  int queue = 0;  ///< Grouped: tiles that the scheduler may have handed out at once.
  /// Grouped, for 16-bit outputs: TMA stores a tile during the next one. After a gate, the tile is
  /// quantised instead.
  bool stages_output = false;
  /// Unless 0, the input is one tile of rows that the block normalises. They lie whole after the
  /// barriers, in so many bytes, and not in the stages.
  int row_bytes = 0;
  /// Dense: the input is never taller than a tile, which may then have 1, 2 or 4 rows.
  bool holds_all_rows = false;
  BlockScaledMma block_scaled = BlockScaledMma::None;
  /// Dense: blocks run in pairs. Where both have the same channels, each loads half of the weights.
  bool multicasts = false;

  static constexpr int kFragmentRows = 8;
  static constexpr int kFragmentBytes = kWarpSize * 16;  ///< 16 channels by 8 rows of accumulators.
  static constexpr int kBarrierBytes = 512;
  static constexpr int kQueuedTileBytes = 32;
  static constexpr int kMostPartialSquares = kBarrierBytes / 2 / 4;

  [[nodiscard]] constexpr bool is_grouped() const { return feed != Feed::Dense; }
  [[nodiscard]] constexpr bool copies_input_boxes() const {
    return feed <= Feed::Contiguous && row_bytes == 0;
  }
  [[nodiscard]] constexpr int tiles() const { return warps_n * tiles_per_warp; }
  [[nodiscard]] constexpr int channels() const { return tiles() * kTileChannels; }
  [[nodiscard]] constexpr int chunks() const { return warps_k * chunks_per_warp; }
  [[nodiscard]] constexpr int consumer_warps() const { return warps_n * warps_k; }
  [[nodiscard]] constexpr int consumer_threads() const { return consumer_warps() * kWarpSize; }
  [[nodiscard]] constexpr int producer_threads() const {
    return (engine == Engine::Streaming && !is_grouped() ? 1 + tile.has_block_scales : 4) *
           kWarpSize;
  }
  [[nodiscard]] constexpr int producer_registers() const {
    return feed == Feed::Converted                               ? 56
           : tile.has_block_scales || is_grouped() || multicasts ? 40
                                                                 : 24;
  }
  [[nodiscard]] constexpr int threads() const { return consumer_threads() + producer_threads(); }

  /// Rows of the input are A and channels B, which is otherwise the other way round. A lane's
  /// accumulators then share a few block scales, where they would each need their own.
  [[nodiscard]] constexpr bool is_by_rows() const {
    return engine == Engine::Warpgroup && tile.has_block_scales && rows % 64 == 0 &&
           rows * tiles_per_warp > 64;
  }
  /// Of one wgmma.
  [[nodiscard]] constexpr int columns() const { return is_by_rows() ? 64 * tiles_per_warp : rows; }

  /// An epilogue stores whole fragments, up to the last row of the input or of a grouped tile. So a
  /// tile, or a slice of one, that ended inside a fragment would overwrite the rows of the next.
  [[nodiscard]] constexpr bool stores_only_own_rows() const {
    if (rows % (slices * (is_by_rows() ? 64 : kFragmentRows)) == 0) return true;
    return rows < kFragmentRows && slices == 1 && engine != Engine::Warpgroup &&
           (holds_all_rows || is_grouped());
  }

  /// A thread's registers at launch. Each quarter of an SM has 512 for a lane.
  [[nodiscard]] constexpr int launch_registers() const {
    const int warps = divide_up(threads(), 4 * kWarpSize);
    const int share = 512 / (residents == 2 ? 2 * warps + 1 : warps) / 8 * 8;
    return share < 248 ? share : 248;
  }
  /// With wgmma the producer's warpgroup hands most of its registers to the consumers.
  [[nodiscard]] constexpr int consumer_registers() const {
    if (engine != Engine::Warpgroup || launch_registers() >= 232) return launch_registers();
    return launch_registers() +
           (launch_registers() - producer_registers()) * 4 / consumer_warps() / 8 * 8;
  }

  /// By a consumer that holds so many dequantised steps of each tile, and all else that it needs.
  [[nodiscard]] constexpr int registers_needed(int steps) const {
    if (tile.is_w4a8() && engine == Engine::Warpgroup) return 4 * fragments() + rows / 2 + 48;
    const int dequantized =
        tile.is_plain() ? 0 : 4 * (steps + tile.has_wide_codes()) * tiles_per_warp;
    const int promoted = tile.promotes ? 4 * divide_up(columns(), 8) + 8 : 0;
    const int operands = engine == Engine::Warpgroup ? dequantized : 8 * divide_up(rows, 8) + 6;
    const int others = slices > 1 && dequantized > 0 && !is_grouped() ? 56 : 28;
    return 4 * fragments() + promoted + operands + others;
  }
  /// With wgmma a batch of steps is dequantised while the one before runs. ptxas then needs
  /// registers for four batches, or else runs each wgmma alone.
  [[nodiscard]] constexpr int batch_steps() const {
    return registers_needed(8) <= consumer_registers() ? 2 : 1;
  }

  /// Whether a warpgroup ends its wgmmas with each stage. A batch that runs on into the next holds
  /// its registers through the whole kernel, once for each width's main loop.
  [[nodiscard]] constexpr bool drains() const {
    const int held = 4 * batch_steps() * tiles_per_warp * slices;
    return is_grouped() && registers_needed(4 * batch_steps()) + held > consumer_registers();
  }

  /// Split-K: the warps whose partial sums make one output.
  [[nodiscard]] constexpr int k_splits() const { return warps_k * cluster; }
  [[nodiscard]] constexpr int fragments() const { return tiles_per_warp * divide_up(rows, 8); }

  [[nodiscard]] constexpr bool is_block_scaled() const {
    return block_scaled != BlockScaledMma::None;
  }
  /// In a stage. Codes and scales are padded so that eight rows use different banks.
  [[nodiscard]] constexpr int row_chunk_bytes() const {
    return !is_block_scaled() ? kChunkBytes : tile.has_wide_codes() ? 80 : 48;
  }

  // The sizes of SharedStorage's members.
  [[nodiscard]] constexpr int input_bytes() const { return chunks() * rows * row_chunk_bytes(); }
  [[nodiscard]] constexpr int weight_bytes() const { return chunks() * tiles() * tile.bytes; }
  [[nodiscard]] constexpr int weight_offset() const {
    if (row_bytes > 0) return 0;
    return tile.is_plain() ? divide_up(input_bytes(), 1024) * 1024 : input_bytes();
  }
  [[nodiscard]] constexpr int stage_bytes() const {
    return divide_up(weight_offset() + weight_bytes(), 1024) * 1024;
  }
  [[nodiscard]] constexpr int scale_rows() const { return divide_up(rows, 8) * 8; }
  [[nodiscard]] constexpr int chunk_scale_bytes() const {
    return tile.has_block_scales ? 4 * scale_rows() + 8 * tiles() : 0;
  }
  [[nodiscard]] constexpr int pipeline_bytes() const {
    return stages * (stage_bytes() + chunks() * chunk_scale_bytes());
  }
  /// The split-K reduction lies where the stages were, unless the block goes on to another tile.
  [[nodiscard]] constexpr int epilogue_offset() const {
    return is_grouped() ? divide_up(pipeline_bytes(), 16) * 16 : 0;
  }
  [[nodiscard]] constexpr int block_partial_bytes() const {
    return warps_k > 1 ? consumer_warps() * fragments() * kFragmentBytes : 0;
  }
  [[nodiscard]] constexpr int cluster_partial_bytes() const {
    const int slots = divide_up(fragments(), k_splits()) * cluster;
    return cluster > 1 ? consumer_warps() * slots * kFragmentBytes : 0;
  }
  /// A staged tile lies there instead. The padding spreads a warp's writes over all banks.
  [[nodiscard]] constexpr int staged_pitch() const {
    return stages_output ? 2 * channels() + (is_by_rows() ? 32 : 16) : 0;
  }
  [[nodiscard]] constexpr int data_bytes() const {
    const int epilogue =
        epilogue_offset() + rows * staged_pitch() + block_partial_bytes() + cluster_partial_bytes();
    return epilogue > pipeline_bytes() ? epilogue : pipeline_bytes();
  }
  /// The scales of a queued tile's rows, if the epilogue applies any.
  [[nodiscard]] constexpr int queued_scales() const {
    return tile.promotes && !tile.has_block_scales ? scale_rows() : 0;
  }
  [[nodiscard]] constexpr int queue_slot_bytes() const {
    return kQueuedTileBytes + 4 * (scale_rows() + queued_scales());
  }
  [[nodiscard]] constexpr int shared_bytes() const {
    return data_bytes() + kBarrierBytes + row_bytes + queue * queue_slot_bytes();
  }

  bool operator==(const Tiling&) const = default;
};

}  // namespace sluice::device
