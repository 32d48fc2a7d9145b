#pragma once

// The producer warps bring the tiles of a latent cache that TMA cannot: lists of slots, small
// pages, padded tokens, and FP8, which lands in the tile and is widened in place.

#include "attention/kernels/loaders.cuh"

namespace sluice::device::attention {

/// Eight lanes copy a key, 128 bytes at a time. Keys that are not live become zeros.
template <Tiling kTiling, class Element>
struct LatentLoader {
  using Shared = SharedMemory<kTiling>;
  static constexpr int kWarpKeys = kTiling.keys / kTiling.loader_warps();
  static constexpr int kRounds = kWarpKeys / 4;
  static constexpr bool kIsFp8 = kTiling.latent != Latent::Plain;
  static constexpr bool kHasScales = kTiling.latent == Latent::FP8Blocks;
  static constexpr int kBytes = kHasScales ? kBlockedLatents : kTiling.head_dim * (kIsFp8 ? 1 : 2);
  static constexpr int kPieces = divide_up(kBytes, kChunkBytes);
  /// From one piece to the next in the tile.
  static constexpr int kPiecePitch = (kIsFp8 ? 2 : 1) * Shared::kChunkPitch;

  const Arguments& arguments;
  int share = 0;  ///< This warp's of a tile.
  typename Shared::Keys pipeline = Shared::Keys::start();

  static constexpr int kPrefetchedTiles = 0;
  void prefetch(const Work& /*work*/) {}
  void read_likely_pages() {}

  __forceinline__ void load(const Work& work) {
    load(work, [](int /*tiles_done*/) {});
  }

  /// A lane finds one of the warp's keys, a tile ahead, from an entry that it read a tile before.
  template <class Between>
  __forceinline__ void load(const Work& placed, const Between& between_tiles) {
    // A copy, as a read of shared memory would queue behind the tile's writes.
    const Work work = placed;
    int key = work.first_key + share * kWarpKeys + lane_index() % kWarpKeys;
    const auto look_up = [&](int at) {
      return read_page(page_entry<kTiling.listed>(arguments, work, at, 1));
    };
    uint32_t entry = look_up(key);
    uint32_t next_entry = look_up(key + kTiling.keys);
    between_tiles(0);
    int64_t offset = offset_of<kTiling>(arguments, work, arguments.caches[0], key, entry);
#pragma unroll 1
    for (int tile = 1; tile <= work.tiles; ++tile) {
      pipeline.wait_until_empty();
      const float2 scales = copy(offset);
      if constexpr (!kIsFp8) {
        cp_async_arrive(pipeline.full());
        pipeline.advance();
      }
      key += kTiling.keys;
      offset = tile < work.tiles
                   ? offset_of<kTiling>(arguments, work, arguments.caches[0], key, next_entry)
                   : -1;
      next_entry = look_up(key + kTiling.keys);
      if constexpr (kIsFp8) {
        widen(scales);
        pipeline.push();
      }
      between_tiles(tile);
    }
  }

 private:
  /// Of this lane's 16 bytes of a round's first piece. Codes land in one half of their own room:
  /// the odd one in a piece's second chunk, so that all banks are used.
  [[nodiscard]] uint32_t place_of(int round) const {
    const int within = lane_index() % 8;
    return pipeline.buffer() +
           Shared::template tile_offset<0>(share * kWarpKeys + 4 * round + lane_index() / 8,
                                           kIsFp8 ? 2 * within + within / 4 : within);
  }
  static bool has_piece(int piece) { return piece * kChunkBytes + lane_index() % 8 * 16 < kBytes; }

  /// Returns two of the scales of this lane's key: the first or the last two.
  __forceinline__ float2 copy(int64_t offset) const {
    const int lane = lane_index();
    const uint8_t* own = arguments.caches[0].data + max(offset, int64_t{0});
    const uint32_t live = __ballot_sync(kAllLanes, offset >= 0) >> lane / 8;
    const uint8_t* keys[kRounds];
    unroll<kRounds>([&](auto round) {
      keys[round] = reinterpret_cast<const uint8_t*>(
          __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own), 4 * round + lane / 8));
    });
    float2 scales{};
    if (kHasScales && offset >= 0)
      scales = reinterpret_cast<const float2*>(own + kBlockedLatents)[lane / 16];
    unroll<kRounds>([&](auto round) SLUICE_INLINE {
      const bool is_live = live >> 4 * round & 1;
      unroll<kPieces>([&](auto piece) SLUICE_INLINE {
        if (has_piece(piece))
          copy_part(place_of(round) + piece * kPiecePitch, keys[round],
                    piece * kChunkBytes + lane % 8 * 16, is_live);
      });
      if constexpr (kHasScales && kTiling.head_dim > kBlockedLatents) {
        const int key = share * kWarpKeys + 4 * round + lane / 8;
        copy_part(pipeline.buffer() +
                      Shared::template tile_offset<0>(key, kBlockedLatents / 8 + lane % 8),
                  keys[round], kBlockedRotaryOffset + lane % 8 * 16, is_live);
      }
    });
    return scales;
  }

  void copy_part(uint32_t place, const uint8_t* key, int offset, bool is_live) const {
    if constexpr (!kTiling.padded) return cp_async<16>(place, key + offset, is_live ? 16 : 0);
    // A token is a multiple of 8 elements, and is aligned only to those.
    constexpr int kStep = kIsFp8 ? 8 : 16;
#pragma unroll
    for (int byte = 0; byte < 16; byte += kStep) {
      const bool exists = offset + byte < arguments.dims[0] * (kStep / 8);
      cp_async<kStep>(place + byte, key + (exists ? offset + byte : 0),
                      is_live && exists ? kStep : 0);
    }
  }

  /// Each lane rewrites what it copied.
  __forceinline__ void widen(float2 scales) const {
    const bool is_odd = lane_index() % 8 >= 4;
    const uint32_t own_scales = BF16::pair(scales.x, scales.y);
    cp_async_wait_all();
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      const uint32_t place = place_of(round);
      uint4 codes[kPieces] = {};
      uint32_t both_scales[2] = {};
      unroll<kPieces>([&](auto piece) {
        if (has_piece(piece)) codes[piece] = *shared_pointer<uint4>(place + piece * kPiecePitch);
      });
      for (int half = 0; kHasScales && half < 2; ++half)
        both_scales[half] =
            __shfl_sync(kAllLanes, own_scales, 16 * half + 4 * round + lane_index() / 8);
      unroll<kPieces>([&](auto piece) SLUICE_INLINE {
        if (!has_piece(piece)) return;
        const uint32_t scale = broadcast_half(both_scales[piece / 2 % 2], piece % 2);
        const auto [x, y, z, w] = codes[piece];
        *shared_pointer<uint4>(place + piece * kPiecePitch) =
            widened(is_odd ? z : x, is_odd ? w : y, scale);
        *shared_pointer<uint4>((place ^ 16) + piece * kPiecePitch) =
            widened(is_odd ? x : z, is_odd ? y : w, scale);
      });
    }
  }

  static __forceinline__ uint4 widened(uint32_t first, uint32_t second, uint32_t scale) {
    const auto pair = [&](uint32_t word, bool high) {
      const uint32_t wide = widen_e4m3_pair<Element>(word, high);
      return kHasScales ? BF16::multiply(wide, scale) : wide;
    };
    return {pair(first, false), pair(first, true), pair(second, false), pair(second, true)};
  }
};

}  // namespace sluice::device::attention
