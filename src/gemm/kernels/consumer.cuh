#pragma once

// What a consumer warp does with one tile, in the main loop and epilogue that its tiling asks for.

#include "gemm/kernels/by_rows.cuh"
#include "gemm/kernels/epilogue.cuh"
#include "gemm/kernels/split_k.cuh"
#include "gemm/kernels/w4a8_loop.cuh"
#include "gemm/kernels/warp_loop.cuh"

namespace sluice::device {

/// For a tile of kWidth rows. A warp's accumulators are runs of fragments: a run for each packed
/// tile or, by rows, for each slot.
template <Tiling kTiling, class Format, class Terms, int kWidth>
struct Consumer {
  static_assert(kTiling.stores_only_own_rows(), "a tile must not end inside a fragment");

  static constexpr bool kByRows = kTiling.is_by_rows();
  static constexpr int kTiles = kTiling.tiles_per_warp;
  static constexpr int kRuns = kByRows ? kWidth / 32 : kTiles;
  static constexpr int kAccums = kByRows ? 16 * kTiles : 4 * divide_up(kWidth, 8);
  static constexpr int kStagedPitch = kTiling.staged_pitch();
  using Accumulators = float[kRuns][kAccums];

  static __forceinline__ auto epilogue(const GemmArguments& arguments, WarpPlace<kTiling> place,
                                       const Tile& tile) {
    const int first_tile = place.tile_in_block(0);
    if constexpr (kByRows) {
      return RowEpilogue<Terms, kStagedPitch>{
          arguments, tile,
          tile.first_channel + first_tile / 4 * 4 * kTileChannels + lane_index() % 4 * 4,
          place.along_n};
    } else {
      return Epilogue<Format, Terms, kTiles, place.kTileSpacing, kWidth, kStagedPitch>(
          arguments, tile, tile.first_channel + first_tile * kTileChannels);
    }
  }

  static __forceinline__ void multiply(Accumulators& accum, auto& pipeline,
                                       WarpPlace<kTiling> place, int stages) {
    if constexpr (kByRows) {
      multiply_by_rows<Terms::kGated>(accum, pipeline, place, stages);
    } else if constexpr (kTiling.is_block_scaled()) {
      Format::multiply(accum, pipeline, place, stages);
    } else if constexpr (kTiling.engine != Engine::Warpgroup) {
      multiply_by_warps<Format, Terms::kGated>(accum, pipeline, place, stages);
    } else if constexpr (kTiling.tile.is_plain()) {
      multiply_plain<Terms::kGated>(accum, pipeline, place, stages);
    } else if constexpr (kTiling.tile.is_w4a8()) {
      multiply_w4a8<Format>(accum, pipeline, place, stages);
    } else {
      multiply_dequantized<Format>(accum, pipeline, place, stages);
    }
  }

  /// Stores in kSlices slices of rows, and leaves out those past `width`.
  template <int kSlices, class AnyEpilogue>
  static __forceinline__ void finish(const Accumulators& accum, const auto& pipeline,
                                     WarpPlace<kTiling> place, const AnyEpilogue& epilogue,
                                     int width) {
    if constexpr (kTiling.k_splits() > 1) {
      reduce_split_k_and_store(accum, pipeline, place, epilogue);
    } else {
      constexpr int kSliceRuns = kByRows ? kRuns / kSlices : kRuns;
      constexpr int kGroups = kByRows ? kAccums / 4 : kAccums / 4 / kSlices;
      unroll<kSlices>([&](auto slice) SLUICE_INLINE {
        if (slice > 0 && slice * (kWidth / kSlices) >= width) return;
        const int group = kByRows ? 0 : slice * kGroups;
        unroll<kSliceRuns>([&](auto i) SLUICE_INLINE {
          const int run = kByRows ? slice * kSliceRuns + i : i;
          epilogue.template store<kGroups>(run, group, accum[run] + 4 * group);
        });
      });
    }
  }
};

}  // namespace sluice::device
