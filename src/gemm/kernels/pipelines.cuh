#pragma once

#include "gemm/kernels/shared_storage.cuh"
#include "gemm/kernels/tile.cuh"

namespace sluice::device {

template <Tiling kTiling, class Storage = SharedStorage<kTiling>>
constexpr PipelineLayout kStageLayout{kTiling.stages, SLUICE_OFFSET(Storage, main_loop.stages),
                                      kTiling.stage_bytes(), SLUICE_OFFSET(Storage, control.stages),
                                      Addressing::Direct};

/// The main loop's pipeline, whose stages hold inputs, weights and their block scales.
template <Tiling kTiling>
struct StagePipeline : Pipeline<kStageLayout<kTiling>> {
  using Storage = SharedStorage<kTiling>;
  using Stage = typename Storage::Stage;
  using ChunkScales = typename Storage::ChunkScales;
  static constexpr int kChunks = kTiling.chunks();
  static_assert(sizeof(Storage) == kTiling.shared_bytes());

  int along_k = 0;  ///< The stage's first chunk. Only normalised rows need it.
  /// With multicast, each consumer warp releases a stage twice: lane 0 in its own block, and lane 1
  /// in the other of the pair, if that has a tile too. This is the lane's block.
  int released_rank = 0;

  /// By the whole block. It also publishes the barriers that thread 0 has made before.
  static StagePipeline create(int producer_arrivals) {
    // Through a shuffle, or the compiler would work the address out again in every loop.
    const StagePipeline pipeline{{__shfl_sync(kAllLanes, shared_base(), 0)}};
    if (threadIdx.x == 0) {
      pipeline.init(producer_arrivals, (1 + kTiling.multicasts) * kTiling.consumer_warps());
      pipeline.partials_received().init(1);
      fence_barrier_init();
    }
    __syncthreads();
    if constexpr (kTiling.multicasts) arrive_at_cluster(), wait_for_cluster();
    return pipeline;
  }

  [[nodiscard]] Barrier partials_received() const {
    return {this->base + SLUICE_OFFSET(Storage, control.partials_received)};
  }
  [[nodiscard]] uint32_t rows_at(int first_chunk) const {
    return this->base + SLUICE_OFFSET(Storage, normalized_rows) +
           first_chunk * kTiling.rows * kChunkBytes;
  }
  [[nodiscard]] uint32_t inputs() const {
    return kTiling.row_bytes > 0 ? rows_at(along_k) : this->buffer();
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
    StagePipeline::Pipeline::wait_until_full();
    if constexpr (kTiling.feed == Feed::Gathered && kTiling.engine == Engine::Warpgroup) {
      fence_proxy_async();
    }
  }

  void release(bool condition = true) const {
    if constexpr (!kTiling.multicasts) return StagePipeline::Pipeline::release(condition);
    __syncwarp();
    arrive_in_cluster_block_if(condition && lane_index() < 2, released_rank, this->empty());
  }

  void advance() {
    along_k += kChunks;
    StagePipeline::Pipeline::advance();
  }
};

template <Tiling kTiling, class Storage = SharedStorage<kTiling>>
constexpr PipelineLayout kQueueLayout{kTiling.queue, SLUICE_OFFSET(Storage, queue),
                                      kTiling.queue_slot_bytes(),
                                      SLUICE_OFFSET(Storage, queue_barriers), Addressing::Chained};

/// The pipeline through which a grouped GEMM's scheduler hands out tiles.
template <Tiling kTiling>
struct TileQueue : Pipeline<kQueueLayout<kTiling>> {
  using Slot = typename SharedStorage<kTiling>::QueuedTile;

  /// Tells a tile where the tables of its rows lie.
  void attach(Tile& tile) const {
    tile.sources = this->buffer() + SLUICE_OFFSET(Slot, sources);
    tile.row_scales = tile.sources + int{sizeof(Slot::sources)};
  }

  /// After its tables are written. A tile of no width ends the work.
  void push(const Tile& tile) {
    if (lane_index() == 0) {
      words()[0] = {tile.first_channel, tile.first_row, tile.end_row, tile.matrix};
      words()[1] = {tile.width, tile.is_only, tile.scale_shift, 0};
    }
    this->full().arrive();
    this->advance();
  }

  /// False when the work has ended. The tile's tables last until pop().
  __forceinline__ bool peek(Tile& tile, int stages) const {
    this->wait_until_full();
    const int4 place = words()[0];
    const int4 more = words()[1];
    // The shuffle tells the compiler that all lanes branch alike.
    tile = {.first_channel = place.x,
            .first_row = place.y,
            .end_row = place.z,
            .width = __shfl_sync(kAllLanes, more.x, 0),
            .first_chunk = 0,
            .stages = stages,
            .is_only = more.y != 0,
            .matrix = place.w,
            .scale_shift = more.z};
    attach(tile);
    return tile.width > 0;
  }

  /// Unlike Pipeline's, it finds the barrier after the __syncwarp, and so in a uniform register.
  void pop() { this->release(), this->advance(); }

  [[nodiscard]] int4* words() const { return shared_pointer<int4>(this->buffer()); }
};

}  // namespace sluice::device
