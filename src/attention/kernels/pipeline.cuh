#pragma once

// A block's shared memory: queues of work, queries, keys and values, from producers to consumers.

#include "attention/kernels/arguments.cuh"
#include "device/copy.cuh"

namespace sluice::device::attention {

extern __shared__ __align__(1024) uint8_t shared_memory[];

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
  /// If keys are split, each part leaves partial sums in its slot.
  int part;
  int parts;
  int first_slot;
  int is_last;  ///< Of its block, in decode.
};
static_assert(sizeof(Work) == Tiling::kWorkBytes);

struct Row {
  int token;  ///< Both count from the work's first.
  int head;

  Row(const Arguments& arguments, int row)
      : token(row * arguments.pack_reciprocal >> 16), head(row - token * arguments.pack) {}

  [[nodiscard]] bool is_in(const Work& work) const {
    return token < work.tokens && head < work.heads;
  }
};

/// One warp's place in a ring of buffers.
template <int kDepth, int kPitch>
struct Queue {
  static constexpr int kBarrierBytes = 2 * kDepth * Barrier::kBytes;

  uint32_t buffers;
  uint32_t barriers;
  uint32_t count = 0;

  [[nodiscard]] uint32_t buffer() const { return buffers + count % kDepth * kPitch; }
  [[nodiscard]] Barrier full() const { return {barriers + count % kDepth * Barrier::kBytes}; }
  [[nodiscard]] Barrier empty() const { return {full().address + kDepth * Barrier::kBytes}; }

  /// By a whole warp.
  void init(int producer_arrivals, int consumer_warps) const {
    const int lane = lane_index();
    if (lane < 2 * kDepth) {
      Barrier{barriers + lane * Barrier::kBytes}.init(lane < kDepth ? producer_arrivals
                                                                    : consumer_warps);
    }
  }

  void wait_until_full() const { full().wait(count / kDepth % 2); }
  void wait_until_empty() const { empty().wait(count / kDepth % 2 ^ 1); }

  /// Each is called by a whole warp, hands the buffer over, and goes on to the next.
  void publish() {
    __syncwarp();
    full().arrive();
    ++count;
  }
  void publish_as_one() { arrive_as_one(full()); }
  void release() { arrive_as_one(empty()); }

 private:
  void arrive_as_one(Barrier barrier) {
    __syncwarp();
    barrier.arrive_if(lane_index() == 0);
    ++count;
  }
};

template <Tiling kTiling>
struct Pipeline {
  static constexpr int kTileBytes = kTiling.tile_bytes();
  using WorkQueue = Queue<Tiling::kWorkStages, Tiling::kWorkBytes>;
  using QueryQueue = Queue<kTiling.query_stages, kTiling.query_bytes()>;
  /// Each tile of values follows its tile of keys.
  using TileQueue = Queue<kTiling.stages, 2 * kTileBytes>;

  /// A tile is made of blocks of 8 keys by one chunk. A bulk copy writes consecutive blocks, so a
  /// page's chunks stay together.
  static constexpr int kGroupPitch = kTiling.piece_keys > 0 ? kTiling.key_chunks() * 1024 : 1024;
  static constexpr int kChunkPitch = kTiling.piece_keys > 0 ? 1024 : kTiling.keys* kChunkBytes;
  static constexpr int kQueryChunkPitch = kTiling.rows() * kChunkBytes;

  static constexpr int kTiles = kTiling.query_stages * kTiling.query_bytes();
  static constexpr int kStatistics = kTiles + 2 * kTiling.stages * kTileBytes;
  static constexpr int kWorks = kStatistics + kTiling.statistics_bytes();
  static constexpr int kWorkBarriers = kWorks + Tiling::kWorkStages * Tiling::kWorkBytes;
  static constexpr int kQueryBarriers = kWorkBarriers + WorkQueue::kBarrierBytes;
  static constexpr int kTileBarriers = kQueryBarriers + QueryQueue::kBarrierBytes;
  static constexpr int kLanding = kTileBarriers + 2 * TileQueue::kBarrierBytes;
  static_assert(kLanding + Barrier::kBytes + sizeof(int2) <= kTiling.shared_bytes());

  static uint32_t base() { return shared_address(shared_memory); }
  static WorkQueue works() { return {base() + kWorks, base() + kWorkBarriers}; }
  static QueryQueue queries() { return {base(), base() + kQueryBarriers}; }
  /// 0 for keys, 1 for values.
  static TileQueue tiles(int side) {
    return {base() + kTiles + side * kTileBytes,
            base() + kTileBarriers + side * TileQueue::kBarrierBytes};
  }
  /// For a tile that its producer must touch before it is published.
  static Barrier landing() { return {base() + kLanding}; }
  static RowStatistics* statistics() { return shared_pointer<RowStatistics>(base() + kStatistics); }
  static int2* merge_share() { return shared_pointer<int2>(base() + kLanding + Barrier::kBytes); }

  /// Columns are 16 bytes wide.
  static uint32_t key_offset(uint32_t key, uint32_t column) {
    return key / 8 * kGroupPitch + column / 8 * kChunkPitch + swizzled_offset(key % 8, column % 8);
  }
  static uint32_t query_offset(uint32_t row, uint32_t column) {
    return column / 8 * kQueryChunkPitch + swizzled_offset(row, column % 8);
  }

  /// By the whole block.
  static void create() {
    constexpr int kConsumers = kTiling.consumer_warps();
    constexpr int kLoaders = kTiling.tma ? 1 : kTiling.loader_warps() * kWarpSize;
    if (threadIdx.x < kWarpSize) {
      works().init(kWarpSize, kConsumers + 1 + kTiling.loader_warps());
      queries().init(kTiling.warpgroups ? 1 : kWarpSize, kConsumers);
      tiles(0).init(kLoaders, kConsumers);
      tiles(1).init(kLoaders, kConsumers);
      if (threadIdx.x == 0) landing().init(1);
      publish_barriers();
    }
    __syncthreads();
  }

  /// Waits for it. It stays in place until the queue is released.
  static const Work& next_work(const WorkQueue& queue) {
    queue.wait_until_full();
    return *shared_pointer<Work>(queue.buffer());
  }
};

}  // namespace sluice::device::attention
