#pragma once

// The main loop and the epilogue of a tiling that is by rows. A warp has 16 of each 64 rows, by all
// its warpgroup's channels. accum[slot][4 * tile + i] is channel 4t + i of that tile, in the lane's
// row g + 8 * (slot % 2) of the 64 from 64 * (slot / 2) on.

#include "device/predicated.cuh"
#include "gemm/kernels/terms.cuh"
#include "gemm/kernels/warpgroup_loops.cuh"

namespace sluice::device {

inline int row_of_slot(int warp, int slot) {
  return slot / 2 * 64 + warp % 4 * 16 + slot % 2 * 8 + lane_index() / 4;
}

template <bool kGated, Tiling kTiling, int kSlots, int kAccums>
__forceinline__ void multiply_by_rows(float (&accum)[kSlots][kAccums], auto& pipeline,
                                      WarpPlace<kTiling> place, int stages) {
  constexpr int kBlocks = kTiling.tiles_per_warp;  // Of 64 channels, which share their scales.
  const int first_tile = place.tile_in_block(0) / 4 * 4;
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    pipeline.wait_until_full();
    const uint64_t inputs = place.input_descriptor(pipeline);
    const uint64_t weights = place.weight_descriptor(pipeline);
    unroll<kTiling.chunks_per_warp * kSlots / 2>([&](auto index) SLUICE_INLINE {
      const int chunk = index / (kSlots / 2);
      const int slot = index % (kSlots / 2) * 2;
      float fresh[2 * kAccums];
      multiply_chunk(fresh, inputs + (chunk * kTiling.rows + slot * 32) * kChunkBytes / 16,
                     weights + chunk * place.kBlockTiles * kPlainTileBytes / 16);

      const int at = place.chunk_in_stage(chunk);
      float scales[2][kBlocks][2];
      unroll<2 * kBlocks>([&](auto i) {
        const float row = *shared_pointer<float>(
            pipeline.row_scale(at, row_of_slot(place.along_n, slot + i % 2)));
        const float2 channels =
            *shared_pointer<float2>(pipeline.tile_scales(at, first_tile + i / 2 * 4));
        scales[i % 2][i / 2][0] = row * channels.x;
        scales[i % 2][i / 2][1] = row * (kGated ? channels.y : channels.x);
      });
      warpgroup_wait<0>();
      pin(fresh);
      // Eight columns of B are the even channels of a tile, and the next eight its odd ones.
#pragma unroll
      for (int i = 0; i < 2 * kAccums; ++i) {
        const int odd = i / 4 % 2;
        const int lower = i / 2 % 2;
        accum[slot + lower][i / 8 * 4 + i % 2 * 2 + odd] += fresh[i] * scales[lower][i / 32][odd];
      }
    });
    pipeline.release();
    pipeline.advance();
  }
}

template <class Terms, int kStagedPitch>
struct RowEpilogue {
  using Output = typename Terms::Output;
  using Storage = typename Output::Storage;
  static constexpr int kStep = Terms::kGated ? 2 : 1;  ///< Channels to an output.

  const GemmArguments& arguments;
  const Tile tile;
  const int first_channel;  ///< Of this lane.
  const int warp;
  const float alpha = Terms::alpha(arguments, tile);

  /// Stores kTiles fragments of one slot, kSpacing tiles apart.
  template <int kTiles, int kSpacing = 1>
  __forceinline__ void store(int slot, int first_tile, const float* accum) const {
    const int n = arguments.weight.n;
    const int row = tile.first_row + row_of_slot(warp, slot);
    const int first = first_channel + first_tile * kTileChannels;
    const auto offset = [](int i) { return i / 4 * kSpacing * kTileChannels + i % 4; };
    const auto exists = [&](int i) { return row < tile.end_row && first + offset(i) < n; };

    float values[4 * kTiles];
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) values[i] = accum[i] * alpha;
    if (arguments.bias != nullptr) {
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        values[i] += Terms::bias_value(
            arguments, Terms::bias_bits(arguments, tile, min(first + offset(i), n - 1)));
      }
    }
    if constexpr (Terms::kGated) {
#pragma unroll
      for (int i = 0; i < 4 * kTiles; i += 2)
        values[i] = Terms::combine(arguments, values[i], values[i + 1]);
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) values[i] = Terms::activate(arguments, values[i]);
    }
    if constexpr (kStagedPitch > 0) {
      const uint32_t staged = tile.staged_at<kStagedPitch, kStep>(row, first);
#pragma unroll
      for (int i = 0; i < 4 * kTiles; i += 4) {
        if constexpr (Terms::kGated) {
          *shared_pointer<uint32_t>(staged + offset(i)) = Output::pair(values[i], values[i + 2]);
        } else {
          *shared_pointer<uint2>(staged + 2 * offset(i)) = {
              Output::pair(values[i], values[i + 1]), Output::pair(values[i + 2], values[i + 3])};
        }
      }
      return;
    }
    if (Terms::has_residual(arguments)) {
      const auto* residual = static_cast<const Storage*>(arguments.residual) +
                             row * arguments.residual_stride + first / kStep;
#pragma unroll
      for (int i = 0; i < 4 * kTiles; i += kStep) {
        values[i] += arguments.beta * Terms::residual_if(exists(i), residual + offset(i) / kStep);
      }
    }

    auto* output =
        static_cast<Storage*>(arguments.output) + row * arguments.output_stride + first / kStep;
    if (arguments.output_run >= 4 / kStep && n % 4 == 0) {
#pragma unroll
      for (int i = 0; i < 4 * kTiles; i += 4) {
        if constexpr (Terms::kGated) {
          store_if(exists(i), output + offset(i) / 2, Output::pair(values[i], values[i + 2]));
        } else {
          store_if(exists(i), output + offset(i), Output::pair(values[i], values[i + 1]),
                   Output::pair(values[i + 2], values[i + 3]));
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kTiles; i += kStep) {
        store_if(exists(i), output + offset(i) / kStep, Output::from_float(values[i]));
      }
    }
  }
};

}  // namespace sluice::device
