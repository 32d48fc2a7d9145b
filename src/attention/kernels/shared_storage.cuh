#pragma once

// A block's shared memory: the pipelines of work, queries, keys and values.

#include "attention/kernels/arguments.cuh"
#include "device/copy.cuh"
#include "device/pipeline.cuh"

namespace sluice::device::attention {

/// One tile of rows, against some tiles of keys.
struct alignas(16) Work {
  int tiles;  ///< 0 tells the block to stop.
  int first_key;
  /// What any query of the sequence sees. Other keys may hold anything, or lie on no page.
  KeyRange live;
  int origin;
  int kv_head;
  int first_token;
  int tokens;
  int first_head;
  int heads;
  int position;  ///< The key that the first token is aligned with.
  /// If keys are split, each KV split leaves partial sums in its slot.
  int split;
  int splits;
  int first_slot;
  int is_last;  ///< Of its block, in decode.
  struct {
    uint16_t sequence;
    short token;  ///< The work's first, counted from the root. Negative if there is no tree.
  } tree;
};

struct Row {
  int token;  ///< Both count from the work's first.
  int head;

  Row(const Arguments& arguments, int row)
      : token(row * arguments.pack_reciprocal >> 16), head(row - token * arguments.pack) {}

  [[nodiscard]] bool is_in(const Work& work) const {
    return token < work.tokens && head < work.heads;
  }
  /// Of a pair of KV heads.
  [[nodiscard]] bool has_second_head(const Arguments& arguments) const {
    return 2 * head >= arguments.pack;
  }
};

template <Tiling kTiling>
struct SharedStorage {
  uint8_t queries[kTiling.query_stages][kTiling.query_bytes()];
  uint8_t tiles[kTiling.stages][kTiling.stage_bytes()];  ///< Keys, then values.
  SLUICE_OPTIONAL(uint8_t, kTiling.stored_bytes(0) + kTiling.stored_bytes(1)) stored;
  SLUICE_OPTIONAL(uint8_t, kTiling.handoff_bytes()) handoff;
  SLUICE_OPTIONAL(uint8_t, kTiling.scratch_bytes()) scratch;
  RowStatistics statistics[kTiling.warps_keys][kWarpRows];
  SLUICE_OPTIONAL(uint8_t, kTiling.census_bytes()) census;
  Work works[Tiling::kWorkStages];
  PipelineBarriers<Tiling::kWorkStages> work_barriers;
  PipelineBarriers<kTiling.query_stages> query_barriers;
  PipelineBarriers<kTiling.stages> tile_barriers[2];
  uint64_t landing;  ///< The mbarrier of a tile that its producer must touch before it is pushed.
  int2 merge_share;  ///< The units of the split-KV merge that fall to this block.
  PipelineBarriers<kTiling.stored_stages()> stored_barriers[2];
};

/// The way to the members of SharedStorage.
template <Tiling kTiling>
struct SharedMemory {
  using Storage = SharedStorage<kTiling>;
  static_assert(sizeof(Storage) <= kTiling.shared_bytes());
  using Works = Pipeline<PipelineLayout{Tiling::kWorkStages, SLUICE_OFFSET(Storage, works),
                                        sizeof(Work), SLUICE_OFFSET(Storage, work_barriers)}>;
  using Queries =
      Pipeline<PipelineLayout{kTiling.query_stages, SLUICE_OFFSET(Storage, queries),
                              kTiling.query_bytes(), SLUICE_OFFSET(Storage, query_barriers)}>;
  template <int kSide, int kOwn = kSide % Tiling::kStored>
  using Tiles =
      Pipeline<kSide == kOwn
                   ? PipelineLayout{kTiling.stages,
                                    SLUICE_OFFSET(Storage, tiles) + kOwn* kTiling.tile_bytes(0),
                                    kTiling.stage_bytes(),
                                    SLUICE_OFFSET(Storage, tile_barriers[kOwn])}
                   : PipelineLayout{kTiling.stored_stages(),
                                    SLUICE_OFFSET(Storage, stored) + kOwn* kTiling.stored_bytes(0),
                                    kTiling.tile_bytes(kSide),
                                    SLUICE_OFFSET(Storage, stored_barriers[kOwn])}>;
  using Keys = Tiles<0>;
  using Values = Tiles<1>;
  /// It has the barriers of the values, which a latent cache lacks.
  using Handoff = Pipeline<PipelineLayout{1, SLUICE_OFFSET(Storage, handoff), 0,
                                          SLUICE_OFFSET(Storage, tile_barriers[1])}>;

  /// A tile is made of blocks of 8 keys by one chunk. TMA writes consecutive blocks, so a page's
  /// chunks stay together.
  template <int kSide>
  static constexpr int kGroupPitch = kTiling.box_keys > 0 ? kTiling.chunks(kSide) * 1024 : 1024;
  static constexpr int kChunkPitch = kTiling.box_keys > 0 ? 1024 : kTiling.keys* kChunkBytes;
  static constexpr int kQueryChunkPitch = kTiling.rows() * kChunkBytes;

  static Barrier landing() { return {shared_base() + SLUICE_OFFSET(Storage, landing)}; }
  static auto* statistics() {
    return shared_pointer<RowStatistics>(shared_base() + SLUICE_OFFSET(Storage, statistics));
  }
  static uint32_t scratch() { return shared_base() + SLUICE_OFFSET(Storage, scratch); }
  static int* census(bool of_rehearsal) {
    return shared_pointer<int>(shared_base() + SLUICE_OFFSET(Storage, census)) +
           of_rehearsal * kWarpSize;
  }
  static int2* merge_share() {
    return shared_pointer<int2>(shared_base() + SLUICE_OFFSET(Storage, merge_share));
  }

  /// Columns are 16 bytes wide.
  template <int kSide>
  static uint32_t tile_offset(uint32_t key, uint32_t column) {
    return key / 8 * kGroupPitch<kSide> + column / 8 * kChunkPitch +
           swizzled_offset(key % 8, column % 8);
  }
  static uint32_t query_offset(uint32_t row, uint32_t column) {
    return column / 8 * kQueryChunkPitch + swizzled_offset(row, column % 8);
  }

  /// By the whole block.
  static void create() {
    constexpr int kConsumers = kTiling.consumer_warps();
    constexpr int kLoaders = kTiling.tma ? 1 : kTiling.loader_warps() * kWarpSize;
    if (threadIdx.x < kWarpSize) {
      Works::start().init_by_warp(kWarpSize, kConsumers + kTiling.followers());
      Queries::start().init_by_warp(kTiling.has_query_map() ? 1 : kWarpSize,
                                    kTiling.hands_off() ? 4 : kConsumers);
      Keys::start().init_by_warp(kTiling.rewrites(0) ? kTiling.rewriters() : kLoaders, kConsumers);
      if constexpr (kTiling.hands_off()) {
        Handoff::start().init_by_warp(4 * kWarpSize, 4);
      } else {
        Values::start().init_by_warp(kTiling.rewrites(1) ? kTiling.rewriters() : kLoaders,
                                     kConsumers);
      }
      unroll<2>([](auto side) {
        if constexpr (kTiling.rewrites(side))
          Tiles<side + Tiling::kStored>::start().init_by_warp(1, kTiling.rewriters());
      });
      if (threadIdx.x == 0) landing().init(1);
      fence_barrier_init();
    }
    __syncthreads();
  }

  /// Waits for it. It stays in place until it is popped.
  static const Work& next_work(const Works& pipeline) {
    pipeline.wait_until_full();
    return *shared_pointer<Work>(pipeline.buffer());
  }
};

}  // namespace sluice::device::attention
