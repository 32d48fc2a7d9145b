#pragma once

// A warp that loads its own tiles by TMA, and so needs no other warp's word to refill a stage.

#include "attention/kernels/loaders.cuh"
#include "ops/attention/kernels/arguments.cuh"

namespace sluice::device::attention {

/// The warps of a cluster take a sequence's tiles in turn. Lane i loads the warp's tile i.
template <Tiling kTiling, class Storage>
class WarpTiles {
 public:
  WarpTiles(const Arguments& arguments, int warp, int turn, int turns)
      : arguments_(arguments), warp_(warp), turn_(turn), turns_(turns) {}

  void create() const {
    if (lane_index() < kStages) landed(lane_index()).init(1);
  }

  /// Finds the tiles and their pages.
  __forceinline__ void look_up(const Work& work) {
    const int key = work.first_key + (lane_index() * turns_ + turn_) * kAppendKeys;
    const bool exists = work.tokens > 0 && key < work.live.end;
    count_ = __popc(__ballot_sync(kAllLanes, exists));
    entry_ = exists ? page_entry(arguments_, work, key, kAppendKeys) : nullptr;
    page_ = read_page(entry_);
    const int place = arguments_.page_size.place_of(key);
    const bool is_in_pool = page_ < arguments_.pages;
    first_slot_ = is_in_pool ? page_ * arguments_.page_size.keys + place : kNoSlot;
    // A page outside the pool arrives as zeros. The maps count 8-byte words.
    box_ = {static_cast<int>(work.kv_head * arguments_.caches[0].head_pitch / 8),
            static_cast<int>(work.kv_head * arguments_.caches[1].head_pitch / 8), place >> 3,
            static_cast<int>(is_in_pool ? page_ : arguments_.pages + 1)};
    asm volatile("" : "+r"(box_.x), "+r"(box_.y), "+r"(box_.z), "+r"(box_.w), "+r"(first_slot_));
  }
  [[nodiscard]] uint32_t page() const { return page_; }
  [[nodiscard]] uint32_t read_page_again() const { return read_page(entry_); }
  [[nodiscard]] bool has_bad_page() const { return entry_ != nullptr && first_slot_ == kNoSlot; }

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] int first_key(const Work& work, int tile) const {
    return work.first_key + (tile * turns_ + turn_) * kAppendKeys;
  }
  /// Of the tile's first key. With a bad page it is far from every slot.
  [[nodiscard]] uint32_t first_slot(int tile) const {
    return __shfl_sync(kAllLanes, first_slot_, tile);
  }

  /// Asks L2 for the first tiles.
  void prefetch() const {
    if (lane_index() >= min(count_, kPrefetched) || first_slot_ == kNoSlot) return;
    tma_prefetch(arguments_.cache_maps[0], {box_.x, 0, 0, box_.z, box_.w});
    if (kSides > 1) tma_prefetch(arguments_.cache_maps[1], {box_.y, 0, 0, box_.z, box_.w});
  }

  /// Fills all stages.
  void start() const {
    if (lane_index() < min(count_, kStages)) load();
  }
  /// Lets what start() asked for land, unused.
  void discard() {
#pragma unroll 1
    for (int tile = 0; tile < min(count_, kStages); ++tile) wait(tile);
    __syncwarp();
  }

  /// Other warps can wait for the same tiles, once they have taken over the phases.
  [[nodiscard]] uint32_t phases() const { return phases_; }
  void follow(uint32_t phases) { phases_ = phases; }

  /// Returns the address of the tile's keys, which its values follow.
  uint32_t wait(uint32_t tile) {
    const int stage = tile % kStages;
    landed(stage).wait(phases_ >> stage & 1);
    phases_ ^= 1 << stage;
    return buffer(stage);
  }

  /// Its stage then takes a later tile.
  void release(int tile) const {
    if (tile + kStages >= count_) return;
    fence_proxy_async();
    __syncwarp();
    if (lane_index() == tile + kStages) load();
  }

 private:
  static constexpr int kStages = kTiling.stages;
  static constexpr int kSides = kTiling.is_latent() ? 1 : 2;
  static constexpr int kPrefetched = kTiling.is_latent() ? kStages : 2;
  static constexpr uint32_t kNoSlot = 0x80000000;

  [[nodiscard]] Barrier landed(int stage) const {
    return {shared_address(&Storage::get().landed[warp_][stage])};
  }
  [[nodiscard]] uint32_t buffer(int stage) const {
    return shared_address(Storage::get().tiles[warp_][stage]);
  }

  void load() const {
    const int stage = static_cast<uint32_t>(lane_index()) % kStages;
    const uint64_t policy = cache_policy(arguments_.packs_per_group == 1);
    landed(stage).arrive_expecting(kSides * Storage::kTileBytes);
    tma_load(buffer(stage), arguments_.cache_maps[0], {box_.x, 0, 0, box_.z, box_.w}, landed(stage),
             policy);
    if (kSides == 1) return;
    tma_load(buffer(stage) + Storage::kTileBytes, arguments_.cache_maps[1],
             {box_.y, 0, 0, box_.z, box_.w}, landed(stage), policy);
  }

  const Arguments& arguments_;
  const int warp_;
  const int turn_;
  const int turns_;
  int count_ = 0;
  uint32_t phases_ = 0;  ///< A bit for each stage.
  // Of the lane's tile.
  const uint32_t* entry_ = nullptr;
  uint32_t page_ = 0;
  uint32_t first_slot_ = 0;
  int4 box_{};  ///< TMA's coordinates: the head in keys and in values, the group of 8 keys, the
                ///< page.
};

}  // namespace sluice::device::attention
