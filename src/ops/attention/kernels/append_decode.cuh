#pragma once

// The cache write and the decode of short sequences, in one launch and one round trip to memory. A
// cluster has one sequence and one pack of heads. Each warp loads and multiplies its own tiles.
//
//   guess the length, pages and position, and prefetch --> PDL wait
//   --> load tiles, queries and the new token, and check the guess beside them
//   --> norms and RoPE --> block's barrier --> pack_loop.cuh --> merge_cluster.cuh
//
// No block waits for a new token to reach the cache. Whoever loads its slot overwrites that row.

#include "attention/kernels/work.cuh"
#include "ops/attention/kernels/merge_cluster.cuh"
#include "ops/attention/kernels/pack_loop.cuh"
#include "ops/attention/kernels/sequence_words.cuh"
#include "ops/attention/kernels/warp_tiles.cuh"
#include "ops/cache/kernels/head.cuh"

namespace sluice::device::attention {

template <Tiling kTiling, class Element, int kPack, cache::Pairing kPairing, bool kNormsValues>
class AppendDecode {
  using Storage = AppendStorage<kTiling, kPack>;
  using Loop = PackLoop<kTiling, Element>;
  using Merger = ClusterMerger<kTiling, Element, kPack>;
  using Head = cache::Head<kPairing, cache::Norms{false, kNormsValues}, Element>;
  static constexpr int kLanes = kPairing.lanes();
  static constexpr int kColumns = kTiling.head_dim / 8;
  static_assert((kPack + 2) * kLanes <= kTiling.consumer_threads());

 public:
  /// Row y of the grid attends for sequence y, and stores token y, as far as those exist.
  explicit AppendDecode(const AppendArguments& all)
      : arguments_(all.attention),
        write_(all.write),
        cluster_(all.cluster),
        warp_(warp_index()),
        tiles_(arguments_, warp_, warp_ * cluster_ + rank(), kTiling.warps_keys * cluster_) {}

  __forceinline__ void run() {
    tiles_.create();
    if (warp_ < 2) prefetch_tensor_map(arguments_.cache_maps[warp_]);
    if (threadIdx.x == 0) Merger::create();
    fence_barrier_init();
    __syncwarp();
    if (cluster_ > 1) arrive_at_cluster();
    prepare_rows();
    __syncthreads();
    if (warp_ == kTiling.warps_keys - 1) finish_write();
    if (work_.tokens > 0) attend();
  }

 private:
  [[nodiscard]] int rank() const { return blockIdx.x & cluster_ - 1; }
  [[nodiscard]] bool stores_token() const { return blockIdx.y < arguments_.batch.tokens; }
  /// A thread has a part of one of the pack's queries, of the new key or of the new value.
  static int own_row() { return threadIdx.x / kLanes; }

  /// What comes before the wait is only a guess, which is checked as ever. After it, every load is
  /// under way before the first is used.
  __forceinline__ void prepare_rows() {
    const int kind = min(max(own_row() - kPack + 1, cache::kQuery), cache::kValue);
    const bool is_query = kind == cache::kQuery;
#pragma unroll 1
    for (bool is_guess = true;; is_guess = false) {
      const SequenceWords words(arguments_.batch, blockIdx.y);
      const Sequence sequence = words.sequence();
      is_faulty_ = sequence.faulty;
      work_ = whole_work<kTiling, WindowMask<kTiling.chunk>>(arguments_, sequence, 0,
                                                             blockIdx.x >> __ffs(cluster_) - 1);
      const bool exists = is_query ? work_.tokens > 0 && own_row() < work_.heads
                                   : own_row() < kPack + 2 && stores_token();
      const int token = !exists ? 0 : is_query ? work_.first_token : blockIdx.y;
      const cache::LateIndex guessed = position_of(token);
      tiles_.look_up(work_);
      Head head(write_, kind, is_query ? work_.first_head + own_row() : work_.kv_head, exists);
      head.locate(token, guessed.value());
      if (is_guess) {
        tiles_.prefetch();
        head.prefetch();
        if (cluster_ > 1) wait_for_cluster();
        pdl_wait();
      }
      head.load();
      const uint32_t word = words.read_again();
      const uint32_t page = tiles_.read_page_again();
      const cache::LateIndex position = position_of(token);
      const cache::LateIndex slot(write_.slots, min(lane_index(), arguments_.batch.tokens - 1));
      tiles_.start();
      const bool is_same =
          word == words.word() && page == tiles_.page() && position.value() == guessed.value();
      slot_ = lane_index() < arguments_.batch.tokens ? slot.value() : Indices::kNone;
      if (__all_sync(kAllLanes, is_same) || !is_guess) return place_row(head, kind);
      tiles_.discard();
    }
  }

  [[nodiscard]] cache::LateIndex position_of(int token) const {
    return kPairing.rotary_dim > 0 ? cache::LateIndex(write_.positions, token) : cache::LateIndex();
  }

  static __forceinline__ void place_row(Head& head, int kind) {
    Storage& storage = Storage::get();
    head.transform();
    head.template store<Element>([&](uint32_t index) {
      if (kind != cache::kQuery)
        return reinterpret_cast<uint8_t*>(storage.new_token[kind - cache::kKey]) + 2 * index;
      return storage.queries + SharedMemory<kTiling>::query_offset(own_row(), index / 8) +
             index % 8 * 2;
    });
  }

  /// All that nothing waits for. By the last warp, which has the fewest tiles.
  __forceinline__ void finish_write() const {
    if (work_.tokens > 0 && arguments_.sinks != nullptr && lane_index() < work_.heads) {
      prefetch_to_l1(static_cast<const uint8_t*>(arguments_.sinks) +
                     (work_.first_head + lane_index()) * (arguments_.sinks_are_f32 ? 4 : 2));
    }
    if constexpr (kTiling.gate != Gate::None) prefetch_gates<kTiling>(arguments_, work_);
    if (rank() != cluster_ - 1 || work_.first_head != work_.kv_head * arguments_.group) return;
    if (is_faulty_) report(arguments_.status, Fault::SequenceLength);
    const int slot = __shfl_sync(kAllLanes, slot_, blockIdx.y);
    if (!stores_token()) return;
    if (cache::is_in_cache(slot, write_.slot_count, write_.status)) {
      copy_new_token([&](int side, int index) {
        return cache::slot_address(write_, write_.parts[cache::kKey + side].output, slot,
                                   work_.kv_head) +
               2 * index;
      });
    }
    if (kPairing.rotary_dim > 0) (void)write_.can_rotate(write_.positions[blockIdx.y], slot);
  }

  /// By a warp. `place(side, index)` is the address of a value.
  template <class Place>
  static __forceinline__ void copy_new_token(const Place& place) {
#pragma unroll
    for (uint32_t i = lane_index(); i < 2 * kColumns; i += kWarpSize) {
      *reinterpret_cast<uint4*>(place(i / kColumns, i % kColumns * 8)) =
          Storage::get().new_token[i / kColumns][i % kColumns];
    }
  }

  __forceinline__ void attend() {
    Loop loop;
#pragma unroll 1
    for (int tile = 0; tile < tiles_.count(); ++tile) {
      const int first_key = tiles_.first_key(work_, tile);
      const uint32_t row = slot_ - tiles_.first_slot(tile);
      const uint32_t new_tokens = __ballot_sync(kAllLanes, slot_ >= 0 && row < kAppendKeys);
      const uint32_t keys = tiles_.wait(tile);
      if (tile + kTiling.stages >= tiles_.count()) pdl_launch_dependents();
      if (new_tokens != 0) [[unlikely]]
        overwrite(keys, new_tokens, row);
      loop.add_tile(arguments_, shared_address(Storage::get().queries), keys,
                    keys + Storage::kTileBytes,
                    {work_.live.begin - first_key, work_.live.end - first_key});
      tiles_.release(tile);
    }
    Merger::finish(arguments_, work_, loop, warp_, cluster_);
    if (tiles_.has_bad_page()) report(arguments_.status, Fault::PageId);
  }

  /// The rows of these new tokens, in a tile that has landed. Each lane has its token's row.
  __forceinline__ void overwrite(uint32_t keys, uint32_t tokens, uint32_t own_row) const {
#pragma unroll 1
    for (; tokens != 0; tokens &= tokens - 1) {
      const int token = __ffs(tokens) - 1;
      const auto place = [&, row = __shfl_sync(kAllLanes, own_row, token)](int side,
                                                                           uint32_t index) {
        return shared_pointer<uint8_t>(keys + side * Storage::kTileBytes + index % 8 * 2 +
                                       Loop::tile_offset(row, index / 8));
      };
      if (token == blockIdx.y) {
        copy_new_token(place);
        continue;
      }
      // Another sequence's, in a shared page, or one that follows a sequence with no token.
#pragma unroll 1
      for (int side = 0; side < 2; ++side) {
        Head head(write_, cache::kKey + side, work_.kv_head, lane_index() < kLanes);
        head.locate(token, position_of(token).value());
        head.load();
        head.transform();
        head.template store<Element>([&](int index) { return place(side, index); });
      }
    }
    __syncwarp();
  }

  const Arguments& arguments_;
  const cache::WriteArguments& write_;
  const int cluster_;
  const int warp_;
  WarpTiles<kTiling, Storage> tiles_;
  Work work_{};
  bool is_faulty_ = false;
  int slot_ = 0;  ///< Of the token with this lane's number.
};

}  // namespace sluice::device::attention
