#pragma once

// The decode of short sequences of a latent cache, in one round trip to memory. A cluster has one
// sequence and one pack of heads, and its blocks take the tiles in turn. The last warp loads them.
//
//   guess the length and pages, and prefetch --> PDL wait --> load tiles, and check the guess
//   --> block's barrier --> chunk_loop.cuh --> merge_chunks.cuh

#include "attention/kernels/work.cuh"
#include "ops/attention/kernels/merge_chunks.cuh"
#include "ops/attention/kernels/sequence_words.cuh"
#include "ops/attention/kernels/warp_tiles.cuh"

namespace sluice::device::attention {

template <Tiling kTiling, class Element>
class LatentDecode {
  using Storage = LatentStorage<kTiling>;
  using Loop = ChunkLoop<kTiling, Element>;
  using Merger = ChunkMerger<kTiling, Element>;
  using Tiles = WarpTiles<kTiling, Storage>;

 public:
  /// Row y of the grid has sequence y.
  explicit LatentDecode(const LatentDecodeArguments& all)
      : arguments_(all.attention),
        cluster_(all.cluster),
        warp_(warp_index()),
        tiles_(arguments_, 0, rank(), cluster_) {}

  __forceinline__ void run() {
    if (is_loader()) {
      prefetch_tensor_map(arguments_.cache_maps[0]);
      tiles_.create();
      if (lane_index() == 0) Merger::create();
      fence_barrier_init();
      __syncwarp();
      if (lane_index() == 0) Merger::expect(cluster_);
    }
    arrive_at_cluster();
    if (is_loader()) {
      start_loads();
    } else {
      wait_for_cluster();
      pdl_wait();
    }
    __syncthreads();
    pdl_launch_dependents();
    const Work work = Storage::get().work;
    if (work.tokens > 0) attend(work);
  }

 private:
  [[nodiscard]] int rank() const { return blockIdx.x & cluster_ - 1; }
  [[nodiscard]] bool is_loader() const { return warp_ == kTiling.chunks(0) - 1; }

  /// What comes before the wait is only a guess.
  __forceinline__ void start_loads() {
    Storage& storage = Storage::get();
#pragma unroll 1
    for (bool is_guess = true;; is_guess = false) {
      const SequenceWords words(arguments_.batch, blockIdx.y);
      const Sequence sequence = words.sequence();
      const Work work = whole_work<kTiling, WindowMask<0>>(arguments_, sequence, 0,
                                                           blockIdx.x >> __ffs(cluster_) - 1);
      tiles_.look_up(work);
      if (lane_index() == 0) {
        storage.work = work;
        storage.tile_count = tiles_.count();
        storage.phases = tiles_.phases();
      }
      if (is_guess) {
        tiles_.prefetch();
        wait_for_cluster();
        pdl_wait();
      }
      const uint32_t word = words.read_again();
      const uint32_t page = tiles_.read_page_again();
      tiles_.start();
      if (__all_sync(kAllLanes, word == words.word() && page == tiles_.page()) || !is_guess) {
        if (sequence.faulty) report(arguments_.status, Fault::SequenceLength);
        if (tiles_.has_bad_page()) report(arguments_.status, Fault::PageId);
        return;
      }
      tiles_.discard();
    }
  }

  __forceinline__ void attend(const Work& work) {
    const Storage& storage = Storage::get();
    const int count = storage.tile_count;
    const bool has_values = warp_ < kLatentPack;
    Loop loop(arguments_, work, warp_);
    tiles_.follow(storage.phases);
#pragma unroll 1
    for (int tile = 0; tile < count; ++tile) loop.score(tile, tiles_.wait(tile));
    // Only the sequence's last tile can be short.
    const int live = (count - 1) * kAppendKeys +
                     min(work.live.end - tiles_.first_key(work, count - 1), kAppendKeys);
    __syncthreads();
    if (has_values) loop.weigh(arguments_, live);
    __syncthreads();
    if (!has_values) return;
    loop.add_values(live);
    Merger::finish(arguments_, work, loop, warp_, cluster_);
  }

  const Arguments& arguments_;
  const int cluster_;
  const int warp_;
  Tiles tiles_;
};

}  // namespace sluice::device::attention
