#pragma once

// wgmma takes an e4m3 cache only with e4m3 queries, and even then wants values transposed. So TMA
// brings such a tile as it is stored, and producer warps rewrite it into its stage.

#include "attention/kernels/shared_storage.cuh"
#include "device/mma.cuh"
#include "device/store_matrices.cuh"
#include "weights/stored/kernels/small_floats.cuh"

namespace sluice::device::attention {

/// A warp takes one chunk of 32 keys at a time.
template <Tiling kTiling, int kSide, class Element>
struct Rewriter {
  using Shared = SharedMemory<kTiling>;
  static constexpr int kStoredSide = kSide + Tiling::kStored;
  static constexpr int kChunks = kTiling.chunks(kStoredSide);
  static constexpr int kColumns = kChunkBytes / 16;

  int share;
  typename Shared::template Tiles<kStoredSide> stored =
      Shared::template Tiles<kStoredSide>::start();
  typename Shared::template Tiles<kSide> tiles = Shared::template Tiles<kSide>::start();

  __forceinline__ void rewrite_tile() {
    stored.wait_until_full();
    tiles.wait_until_empty();
    // A lane has one of 32 keys, so that its loads and stores use all banks.
#pragma unroll 1
    for (uint32_t piece = share; piece < kTiling.keys / kWarpSize * kChunks;
         piece += kTiling.rewriters()) {
      const uint32_t key = piece / kChunks * kWarpSize, chunk = piece % kChunks;
      const uint32_t source = stored.buffer() + Shared::template tile_offset<kStoredSide>(
                                                    key + lane_index(), 8 * chunk);
      if constexpr (kTiling.on_fp8_cores()) {
        transpose(source, key, chunk);
      } else {
        widen(source,
              tiles.buffer() + Shared::template tile_offset<kSide>(key + lane_index(), 16 * chunk));
      }
    }
    fence_proxy_async();
    stored.pop();
    tiles.push_once();
  }

 private:
  static constexpr int kBatch = 4;

  /// From the address of a row's first column.
  static uint32_t at_column(uint32_t row, uint32_t column) {
    return (row ^ column % 8 * 16) + column / 8 * Shared::kChunkPitch;
  }

  static __forceinline__ void widen(uint32_t source, uint32_t target) {
    asm volatile("" : "+r"(source), "+r"(target));  // Or every address would keep a register.
    constexpr auto widened =
        widen_e4m3_words<Choose<kSide == 0 && !kTiling.has_f16_keys(), Element, F16>>;
#pragma unroll
    for (uint32_t batch = 0; batch < kColumns / kBatch; ++batch) {
      uint4 codes[kBatch];
      unroll<kBatch>([&](auto i) {
        codes[i] = *shared_pointer<uint4>(at_column(source, batch * kBatch + i));
      });
      unroll<kBatch>([&](auto i) {
        const uint32_t column = 2 * (batch * kBatch + i);
        *shared_pointer<uint4>(at_column(target, column)) = widened(codes[i].x, codes[i].y);
        *shared_pointer<uint4>(at_column(target, column + 1)) = widened(codes[i].z, codes[i].w);
      });
    }
  }

  /// Of each 16 channels, the even ones become the first 8 rows and the odd ones the rest. Of each
  /// 16 keys, those whose scores a lane has come to lie side by side.
  __forceinline__ void transpose(uint32_t source, uint32_t first_key, uint32_t chunk) const {
    const uint32_t lane = lane_index();
    const uint32_t target = tiles.buffer() + swizzled_offset(chunk * kChunkBytes + lane % 16,
                                                             first_key / 16 + lane / 16);
    unroll<kColumns / kBatch>([&](auto batch) SLUICE_INLINE {
      uint32_t words[kBatch][4];
      unroll<kBatch>([&](auto i) {
        load_transposed_matrices(words[i], at_column(source, batch * kBatch + i));
      });
      unroll<kBatch>([&](auto i) {
        const auto& [a, b, c, d] = words[i];
        store_matrices(target + (batch * kBatch + i) * 16 * kChunkBytes, __byte_perm(a, b, 0x6420),
                       __byte_perm(a, b, 0x7531), __byte_perm(c, d, 0x6420),
                       __byte_perm(c, d, 0x7531));
      });
    });
  }
};

}  // namespace sluice::device::attention
