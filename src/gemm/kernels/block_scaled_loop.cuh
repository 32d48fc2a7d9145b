#pragma once

// The consumers' loop over K with the block-scaled mma.sync. The weight is packed as for any other
// kernel, so a warp turns each tile back into codes and scales, once for all its rows.

#include "device/block_scaled_mma.cuh"
#include "gemm/kernels/arguments.cuh"
#include "gemm/kernels/block_scaled_rows.cuh"
#include "gemm/kernels/warp_place.cuh"
#include "ops/quantize/kernels/rounding.cuh"
#include "weights/formats/tile.cuh"

namespace sluice::device {

/// A chunk of an NVFP4 tile as the operand A. One instruction takes it all.
template <class Format>
struct Nvfp4Operand {
  using Share = typename Format::Share;
  static constexpr int kSteps = 1;
  /// The channels' factors expect the weights that dequantize() gives.
  static constexpr float kFactor = 0x1p-7f;

  uint32_t codes[kSteps][4] = {};
  uint32_t scales = 0;

  /// A register must lie in one block, of which each of four lanes was packed with a quarter.
  Nvfp4Operand(const uint8_t* tile, int lane) {
#pragma unroll
    for (int neighbour = 0; neighbour < 2; ++neighbour) {
      const Share theirs = Share::load(tile, lane / 4 * 4 + lane % 2 * 2 + neighbour);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int half = i / 4, pair = i % 4;
        Share block;
        block.code_word(0) =
            lane % 4 < 2 ? theirs.code_word(2 * half) : theirs.code_word(2 * half + 1);
        const uint32_t bits = Format::unpack(block, 0, pair);
        const uint32_t nibbles = (bits >> 6 & 0x00070007) | (bits >> 12 & 0x00080008);
        codes[0][2 * half + pair % 2] |= nibbles << 4 * (pair / 2 * 2 + neighbour);
      }
    }
    const Share own = Share::load(tile, lane);
    const auto scale = [&](int block) {
      return 0x1p-119f *
             BF16::to_float(Format::scale_pair(own.scales.words, block) >> lane % 2 * 16);
    };
    scales = e4m3_pair(scale(0), scale(1)) | e4m3_pair(scale(2), scale(3)) << 16;
  }

  template <bool kNative, int kStep>
  void multiply(float* accum, const uint32_t* b, uint32_t b_scales) const {
    nvfp4_mma<kNative>(accum, codes[kStep], b, scales, b_scales);
  }
};

template <class Format>
struct Mxfp8Operand {
  static constexpr int kSteps = 2;
  static constexpr float kFactor = 1;

  uint32_t codes[kSteps][4];
  uint32_t scales = 0;

  Mxfp8Operand(const uint8_t* tile, int lane) {
    const auto share = Format::Share::load(tile, lane);
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      codes[i / 4][i % 4] = permute(share.code_word(i / 2 * 2), share.code_word(i / 2 * 2 + 1),
                                    i % 2 == 0 ? 0x5410 : 0x7632);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t pair = Format::scale_pair(share.scales.words, 2 * step);
      const uint32_t exponent = pair >> (lane % 2 * 16 + Format::kScaleShift);
      scales |= (exponent + static_cast<uint32_t>(Format::kCodeExponent) & 255) << 8 * step;
    }
  }

  template <bool kNative, int kStep>
  void multiply(float* accum, const uint32_t* b, uint32_t b_scales) const {
    mxfp8_mma<kNative, kStep>(accum, codes[kStep], b, scales, b_scales);
  }
};

/// Stands for a format in a kernel whose tiling is block-scaled.
template <class Format>
struct BlockScaled : Format {
  using Operand = Choose<Format::kScaleBlock == 16, Nvfp4Operand<Format>, Mxfp8Operand<Format>>;

  /// For wide channels, which only MXFP8 has.
  template <Tiling kTiling>
  static auto placed_row(const GemmArguments& arguments, int row) {
    return [start = arguments.input + row * arguments.input_pitch](int k) {
      return placed_mxfp8(start + int64_t{k / kDequantizedChunk} * kTiling.row_chunk_bytes(),
                          k % kDequantizedChunk);
    };
  }

  template <Tiling kTiling, int kTiles, int kAccums>
  static __forceinline__ void multiply(float (&accum)[kTiles][kAccums], auto& pipeline,
                                       WarpPlace<kTiling> place, int stages) {
    constexpr bool kNative = kTiling.block_scaled == BlockScaledMma::Native;
    constexpr int kGroups = kAccums / 4;
    constexpr int kWords = 2 * Operand::kSteps;
    const int lane = lane_index();
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      pipeline.wait_until_full();
#pragma unroll 1
      for (int chunk = 0; chunk < kTiling.chunks_per_warp; ++chunk) {
        uint32_t b[kGroups][kWords + 1];
        unroll<kGroups>([&](auto group) {
          const int row = place.first_input_row(chunk) + 8 * group + lane / 4 % kTiling.rows;
          const auto* words =
              shared_pointer<uint32_t>(pipeline.inputs() + row * kTiling.row_chunk_bytes());
          unroll<kWords>([&](auto i) { b[group][i] = words[4 * i + lane % 4]; });
          b[group][kWords] = words[4 * kWords];
        });
        unroll<kTiles>([&](auto tile) SLUICE_INLINE {
          const Operand a(
              shared_pointer<uint8_t>(pipeline.weights() + place.weight_offset(chunk, tile)), lane);
          unroll<Operand::kSteps * kGroups>([&](auto i) SLUICE_INLINE {
            constexpr int kStep = i / kGroups, kGroup = i % kGroups;
            a.template multiply<kNative, kStep>(accum[tile] + 4 * kGroup, b[kGroup] + 2 * kStep,
                                                b[kGroup][kWords]);
          });
        });
      }
      pipeline.release();
      pipeline.advance();
    }
    unroll<kTiles>([&](auto tile) {
#pragma unroll
      for (float& sum : accum[tile]) sum *= Operand::kFactor;
    });
  }
};

}  // namespace sluice::device
