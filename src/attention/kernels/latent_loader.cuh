#pragma once

// Four warps bring the tiles of a latent cache that TMA cannot: lists of slots, small pages, padded
// tokens, and FP8, which they widen on its way through their registers.

#include "attention/kernels/loaders.cuh"

namespace sluice::device::attention {

/// Eight lanes copy a key, a chunk at a time. Keys that are not live become zeros.
template <Tiling kTiling, class Element>
struct LatentLoader {
  using Shared = SharedMemory<kTiling>;
  static constexpr int kWarpKeys = kTiling.keys / kTiling.loader_warps();
  static constexpr int kRounds = kWarpKeys / 4;
  static constexpr int kChunks = kTiling.chunks(0);
  static constexpr bool kHasScales = kTiling.latent == Latent::FP8Blocks;
  static constexpr int kCodeChunks = kHasScales ? kBlockedLatents / 64 : kChunks;

  const Arguments& arguments;
  int share = 0;  ///< This warp's of a tile.
  typename Shared::Keys pipeline = Shared::Keys::start();

  static constexpr int kPrefetchedTiles = 0;
  void prefetch(const Work& /*work*/) {}
  void read_likely_pages() {}

  __forceinline__ void load(const Work& work) {
    load(work, [](int /*tiles_done*/) {});
  }

  template <class Between>
  __forceinline__ void load(const Work& work, const Between& between_tiles) {
    int first_key = work.first_key;
    uint32_t entries[kRounds];
    look_up(work, first_key, entries);
#pragma unroll 1
    for (int tile = 0;; ++tile) {
      between_tiles(tile);
      if (tile == work.tiles) return;
      int64_t offsets[kRounds];
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        offsets[round] = offset_of<kTiling>(arguments, work, arguments.caches[0],
                                            first_key + key_in_tile(round), entries[round]);
      }
      first_key += kTiling.keys;
      look_up(work, first_key, entries);
      if constexpr (kTiling.latent == Latent::Plain) {
        copy(offsets);
      } else {
        Codes codes[kRounds];
        unroll<kRounds>([&](auto round) SLUICE_INLINE { codes[round] = read(offsets[round]); });
        if (tile + 1 < work.tiles) ask_l2(first_key, entries);
        pipeline.wait_until_empty();
        unroll<kRounds>([&](auto round) SLUICE_INLINE { widen(codes[round], place_of(round)); });
        pipeline.push();
      }
    }
  }

 private:
  /// A lane's part of one key.
  struct Codes {
    uint2 chunks[kCodeChunks];
    float scale;  ///< Of block lane % 4.
    uint4 rotary;
  };

  [[nodiscard]] int key_in_tile(int round) const {
    return share * kWarpKeys + 4 * round + lane_index() / 8;
  }
  [[nodiscard]] uint32_t place_of(int round) const {
    return pipeline.buffer() +
           Shared::template tile_offset<0>(key_in_tile(round), lane_index() % 8);
  }
  [[nodiscard]] bool has_chunk(int chunk) const {
    return !kTiling.padded || 64 * chunk + lane_index() % 8 * 8 < arguments.dims[0];
  }

  void look_up(const Work& work, int first_key, uint32_t (&entries)[kRounds]) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      entries[round] =
          read_page(page_entry<kTiling.listed>(arguments, work, first_key + key_in_tile(round), 1));
    }
  }

  __forceinline__ void copy(const int64_t (&offsets)[kRounds]) {
    pipeline.wait_until_empty();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const uint8_t* key = arguments.caches[0].data + max(offsets[round], int64_t{0});
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        cp_async<16>(place_of(round) + chunk * Shared::kChunkPitch,
                     key + (has_chunk(chunk) ? chunk * kChunkBytes + lane_index() % 8 * 16 : 0),
                     offsets[round] >= 0 && has_chunk(chunk) ? 16 : 0);
      }
    }
    cp_async_arrive(pipeline.full());
    pipeline.advance();
  }

  [[nodiscard]] __forceinline__ Codes read(int64_t offset) const {
    Codes codes{};
    if (offset < 0) return codes;
    const int within = lane_index() % 8;
    const uint8_t* key = arguments.caches[0].data + offset;
#pragma unroll
    for (int chunk = 0; chunk < kCodeChunks; ++chunk) {
      if (has_chunk(chunk))
        codes.chunks[chunk] =
            load_past_l1(reinterpret_cast<const uint2*>(key) + 8 * chunk + within);
    }
    if constexpr (kHasScales) {
      codes.scale = reinterpret_cast<const float*>(key + kBlockedLatents)[within % 4];
      if constexpr (kChunks > kCodeChunks)
        codes.rotary = reinterpret_cast<const uint4*>(key + kBlockedRotaryOffset)[within];
    }
    return codes;
  }

  /// For the next tile, whose loads cannot start until these registers are free.
  void ask_l2(int first_key, const uint32_t (&entries)[kRounds]) const {
    const Cache& cache = arguments.caches[0];
    const int bytes = kHasScales
                          ? 2 * arguments.dims[0] - 2 * kBlockedLatents + kBlockedRotaryOffset
                          : arguments.dims[0];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const uint32_t page = entries[round] >> (kTiling.listed ? arguments.page_shift : 0);
      const uint32_t key = kTiling.listed ? entries[round] : first_key + key_in_tile(round);
      if (page >= arguments.pages) continue;
      prefetch_to_l2(cache.data + page * cache.page_pitch +
                     (key & (1 << arguments.page_shift) - 1) * cache.key_pitch +
                     min(lane_index() % 8 * 128, bytes - 1));
    }
  }

  static __forceinline__ void widen(const Codes& codes, uint32_t place) {
    const uint32_t scales = BF16::pair(codes.scale, codes.scale);
#pragma unroll
    for (int chunk = 0; chunk < kCodeChunks; ++chunk) {
      const uint32_t scale =
          kHasScales ? __shfl_sync(kAllLanes, scales, chunk * 64 / kScaleBlock, 4) : 0;
      const auto pair = [&](uint32_t word, bool high) {
        const uint32_t wide = widen_e4m3_pair<Element>(word, high);
        return kHasScales ? BF16::multiply(wide, scale) : wide;
      };
      const auto [first, second] = codes.chunks[chunk];
      *shared_pointer<uint4>(place + chunk * Shared::kChunkPitch) = {
          pair(first, false), pair(first, true), pair(second, false), pair(second, true)};
    }
    if constexpr (kChunks > kCodeChunks)
      *shared_pointer<uint4>(place + kCodeChunks * Shared::kChunkPitch) = codes.rotary;
  }
};

}  // namespace sluice::device::attention
