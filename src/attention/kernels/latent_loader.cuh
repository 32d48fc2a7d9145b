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
    const auto offset = [&](int round) {
      return offset_of<kTiling>(arguments, work, arguments.caches[0],
                                first_key + key_in_tile(round), entries[round]);
    };
    const auto next_tile = [&] { look_up(work, first_key += kTiling.keys, entries); };
    between_tiles(0);
    if constexpr (kTiling.latent == Latent::Plain) {
#pragma unroll 1
      for (int tile = 1; tile <= work.tiles; ++tile) {
        int64_t offsets[kRounds];
        unroll<kRounds>([&](auto round) SLUICE_INLINE { offsets[round] = offset(round); });
        next_tile();
        copy(offsets);
        between_tiles(tile);
      }
    } else {
      // The registers are a third stage: each round's are filled again as soon as they are free.
      Codes codes[kRounds];
      unroll<kRounds>([&](auto round) SLUICE_INLINE { codes[round] = read(offset(round)); });
#pragma unroll 1
      for (int tile = 1; tile <= work.tiles; ++tile) {
        next_tile();
        pipeline.wait_until_empty();
        unroll<kRounds>([&](auto round) SLUICE_INLINE {
          widen(codes[round], place_of(round));
          if (round + 1 == kRounds) pipeline.push();
          codes[round] = read(tile < work.tiles ? offset(round) : -1);
        });
        between_tiles(tile);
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

  static __forceinline__ void widen(const Codes& codes, uint32_t place) {
    const uint32_t scales = BF16::pair(codes.scale, codes.scale);
    uint32_t carries = 0;
#pragma unroll
    for (int chunk = kCodeChunks - 1; chunk >= 0; --chunk) {
      const uint32_t scale =
          kHasScales ? __shfl_sync(kAllLanes, scales, chunk * 64 / kScaleBlock, 4) : 0;
      const auto pair = [&](uint32_t word, bool high) {
        if constexpr (!Element::kIsBF16) return widen_e4m3_pair<F16>(word, high);
        if (high) carries |= (word & 0x7F7F7F7F) + 0x01010101;
        const uint32_t wide = widen_finite_e4m3_pair(word, high);
        return kHasScales ? BF16::multiply(wide, scale) : wide;
      };
      const auto [first, second] = codes.chunks[chunk];
      uint4 words{pair(first, false), pair(first, true), pair(second, false), pair(second, true)};
      // A NaN anywhere in a key makes its logits NaN, so one will do for all.
      if (chunk == 0 && (carries & 0x80808080) != 0) words.x = ~0U;
      *shared_pointer<uint4>(place + chunk * Shared::kChunkPitch) = words;
    }
    if constexpr (kChunks > kCodeChunks)
      *shared_pointer<uint4>(place + kCodeChunks * Shared::kChunkPitch) = codes.rotary;
  }
};

}  // namespace sluice::device::attention
