#pragma once

// output = input * weight^T. The last warps of a block fill a ring of stages from global memory,
// and the others multiply what it holds.

#include "matmul/kernels/by_rows.cuh"
#include "matmul/kernels/epilogue.cuh"
#include "matmul/kernels/exchange.cuh"
#include "matmul/kernels/loaders.cuh"
#include "matmul/kernels/warp_loop.cuh"
#include "matmul/kernels/wide_channels.cuh"

namespace sluice::device {

template <Tiling kTiling, class Format, class Terms, class Loader>
struct Product {
  static constexpr int kChunks = kTiling.chunks();
  static constexpr int kConsumerWarps = kTiling.consumer_warps();
  static constexpr int kWarps = kTiling.threads() / kWarpSize;
  static constexpr int kConsumerRegisters = kTiling.consumer_registers();
  static constexpr bool kMovesRegisters = kConsumerRegisters > kTiling.launch_registers();

  static __forceinline__ void run(const ProductArguments& arguments) {
    const int warp = warp_index();
    if (warp >= kWarps) return;  // Ballast: see Tiling::residents.
    const auto ring = Ring<kTiling>::create(Loader::kArrivals + ScaleLoader<kTiling>::kArrivals);
    if (warp < kConsumerWarps) {
      if constexpr (kMovesRegisters) grow_registers<kConsumerRegisters>();
      consume(arguments, ring, warp);
    } else {
      if constexpr (kMovesRegisters) shrink_registers<kTiling.producer_registers()>();
      if (warp < kConsumerWarps + Loader::kWarps) produce<Loader>(arguments, ring);
      if constexpr (kTiling.tile.has_block_scales) {
        if (warp == kConsumerWarps + Loader::kWarps) produce<ScaleLoader<kTiling>>(arguments, ring);
      }
      if constexpr (kTiling.cluster > 1) {
        arrive_at_cluster();
        wait_for_cluster();
      }
    }
  }

  template <class AnyLoader>
  static __forceinline__ void produce(const ProductArguments& arguments, Ring<kTiling> ring) {
    const AnyLoader loader(arguments);
    DenseScheduler<kTiling> scheduler(arguments);
    Tile tile;
    scheduler.next(tile);
    int early = min(arguments.pacing.early, tile.stages);
#pragma unroll 1
    for (int stage = 0; stage < early; ++stage) {
      loader.load_weights({ring.base, stage}, tile, tile.first_chunk + stage * kChunks);
    }
    wait_for_previous_kernel();
    do {
      const int handover = max(tile.stages - arguments.pacing.handover, 0);
#pragma unroll 1
      for (int stage = 0; stage < tile.stages; ++stage) {
        if (stage == handover) let_next_kernel_start();
        ring.wait_until_empty();
        if (stage >= early) loader.load_weights(ring, tile, tile.first_chunk + stage * kChunks);
        loader.load_inputs(ring, tile, tile.first_chunk + stage * kChunks);
        ring.advance();
      }
      early = 0;
    } while (scheduler.next(tile));
  }

  static __forceinline__ void consume(const ProductArguments& arguments, Ring<kTiling> ring,
                                      int warp) {
    const int wide_pairs = Format::kHasWideChannels ? *arguments.weight.wide : 0;
    const WarpPlace<kTiling> place(warp);
    DenseScheduler<kTiling> scheduler(arguments);
    Tile tile;
    scheduler.next(tile);
    wait_for_previous_kernel();
    do {
      compute<kTiling.rows>(arguments, ring, place, tile);
    } while (scheduler.next(tile));

    if constexpr (Format::kHasWideChannels) {
      compute_wide_channels<Format, Terms>(arguments, wide_pairs, warp * gridDim.x + blockIdx.x,
                                           kConsumerWarps * gridDim.x);
    }
  }

  template <int kWidth>
  static __forceinline__ void compute(const ProductArguments& arguments, Ring<kTiling>& ring,
                                      WarpPlace<kTiling> place, const Tile& tile) {
    if constexpr (kWidth > kTiling.rows / kTiling.pieces) {
      if (tile.width < kWidth) return compute<kWidth / 2>(arguments, ring, place, tile);
    }
    constexpr int kTiles = kTiling.tiles_per_warp;
    const int first_tile = place.tile_in_block(0);
    if constexpr (kTiling.is_by_rows()) {
      float sums[kWidth / 32][16 * kTiles] = {};
      multiply_by_rows<Terms::kGated>(sums, ring, place, tile.stages);
      finish(sums, ring, place,
             RowEpilogue<Terms>(arguments, tile.first_channel + first_tile / 4 * 4 * kTileChannels,
                                tile.first_row, place.along_n));
    } else {
      const Epilogue<Format, Terms, kTiles, place.kTileSpacing, kWidth> epilogue(
          arguments, tile.first_channel + first_tile * kTileChannels, tile.first_row);
      float sums[kTiles][4 * divide_up(kWidth, 8)] = {};
      if constexpr (kTiling.engine != Engine::Warpgroup) {
        multiply_by_warps<Format, Terms::kGated>(sums, ring, place, tile.stages);
      } else if constexpr (kTiling.tile.is_plain()) {
        multiply_plain<Terms::kGated>(sums, ring, place, tile.stages);
      } else {
        multiply_decoded<Format>(sums, ring, place, tile.stages);
      }
      finish(sums, ring, place, epilogue);
    }
  }

  template <int kRuns, int kSums, class AnyEpilogue>
  static __forceinline__ void finish(const float (&sums)[kRuns][kSums], const Ring<kTiling>& ring,
                                     WarpPlace<kTiling> place, const AnyEpilogue& epilogue) {
    if constexpr (kTiling.parts() > 1) {
      exchange_and_store(sums, ring, place, epilogue);
    } else {
      unroll<kRuns>([&](auto i)
                        SLUICE_INLINE { epilogue.template store<kSums / 4>(i, 0, sums[i]); });
    }
  }
};

}  // namespace sluice::device
