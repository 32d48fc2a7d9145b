#pragma once

#include "device/pipeline.cuh"
#include "gemm/kernels/tiling.cuh"

namespace sluice::device {

/// A GEMM block's shared memory. The sizes are Tiling's, since the host picks tilings by them.
template <Tiling kTiling>
struct SharedStorage {
  struct Stage {
    SLUICE_OPTIONAL(uint8_t, kTiling.weight_offset()) inputs;          ///< [chunk][row]
    uint8_t weights[kTiling.stage_bytes() - kTiling.weight_offset()];  ///< [chunk][tile]
  };
  struct ChunkScales {
    float rows[kTiling.scale_rows()];
    float tiles[kTiling.tiles()][2];
  };
  struct MainLoop {
    Stage stages[kTiling.stages];
    SLUICE_OPTIONAL(ChunkScales, kTiling.tile.has_block_scales* kTiling.stages* kTiling.chunks())
    scales;
  };
  struct Epilogue {
    SLUICE_OPTIONAL(uint8_t, kTiling.epilogue_offset()) next_main_loop;
    SLUICE_OPTIONAL(uint8_t, kTiling.block_partial_bytes()) block_partials;
    SLUICE_OPTIONAL(uint8_t, kTiling.cluster_partial_bytes()) cluster_partials;
    SLUICE_OPTIONAL(uint8_t, kTiling.rows* kTiling.staged_pitch()) staged_output;
  };
  struct Control {
    PipelineBarriers<kTiling.stages> stages;
    uint64_t partials_received;  ///< An mbarrier.
  };
  struct QueuedTile {
    int words[Tiling::kQueuedTileBytes / 4];
    int sources[kTiling.scale_rows()];
    SLUICE_OPTIONAL(float, kTiling.queued_scales()) row_scales;
  };

  union {
    MainLoop main_loop;
    Epilogue epilogue;
  };
  Control control;
  SLUICE_OPTIONAL(uint8_t, Tiling::kBarrierBytes / 2 - sizeof(Control)) unused;
  union {
    uint64_t queue_barriers[Tiling::kBarrierBytes / 2 / Barrier::kBytes];
    float partial_squares[Tiling::kMostPartialSquares];  ///< Of the fused RMSNorm.
  };
  SLUICE_OPTIONAL(uint8_t, kTiling.row_bytes) normalized_rows;
  SLUICE_OPTIONAL(QueuedTile, kTiling.queue) queue;
};

}  // namespace sluice::device
