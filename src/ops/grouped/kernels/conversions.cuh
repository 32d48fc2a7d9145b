#pragma once

// Inputs that a grouped GEMM rewrites on their way to the tensor cores.

#include "gemm/kernels/group_loader.cuh"
#include "weights/stored/kernels/fragments.cuh"
#include "weights/stored/kernels/stored_matrix.cuh"

namespace sluice::device {

/// NVFP4 or MXFP8 becomes bf16, which holds it exactly, short of its global scale.
template <StoredFormat kFormat>
struct WidenedInputs : StoredInputs {
  static constexpr bool kIsFp4 = format_has<CodeType::E2M1>(kFormat);
  static constexpr int kDepth = kIsFp4 ? 8 : 4;
  static constexpr uint32_t kBlock = format_traits(kFormat).block;
  static_assert(kIsFp4 ? format_has<Scaling::NV>(kFormat) : format_has<CodeType::E4M3>(kFormat));

  Fragment<2 * code_bits(kFormat)> codes = {};
  uint32_t scale = 0;

  WidenedInputs() = default;
  WidenedInputs(const GemmArguments& arguments, const Tile& tile, int row, uint32_t k) {
    if (k >= arguments.weight.k) return;
    const int source = tile.source(row);
    codes = reinterpret_cast<const decltype(codes)*>(
        arguments.input + source * arguments.input_pitch)[k / ConvertedRun::kValues];
    const InputScales& scales = arguments.input_scales;
    scale = static_cast<const uint8_t*>(
        scales.data)[scales.swizzled ? swizzled_scale_offset(source + tile.scale_shift, k / kBlock,
                                                             arguments.weight.k / kBlock)
                                     : source * scales.row_stride + k / kBlock];
  }

  [[nodiscard]] ConvertedRun convert(const GemmArguments& /*arguments*/) const {
    return times(kIsFp4 ? e4m3_to_float(scale) : e8m0_to_float(scale));
  }

  [[nodiscard]] ConvertedRun times(float factor) const {
    ConvertedRun run;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (kIsFp4) {
        // Two codes as bf16, times 2^-126.
        const uint32_t byte = codes.words[i / 4] >> i % 4 * 8 & 255;
        const uint32_t tiny = (byte * 0x1001 & 0x000F000F) * 0x1040 & 0x81C081C0;
        run.words[i] = BF16::multiply(BF16::multiply(tiny, 0x7E807E80), BF16::pair(factor, factor));
      } else {
        const float2 pair = e4m3_pair_to_float(codes.words[i / 2] >> i % 2 * 16);
        run.words[i] = BF16::pair(pair.x * factor, pair.y * factor);
      }
    }
    return run;
  }
};

/// For act-order, where each matrix of the bank has its own order of columns.
struct ReorderedInputs : StoredInputs {
  static constexpr int kDepth = 1;

  ConvertedRun run = {};

  ReorderedInputs() = default;
  ReorderedInputs(const GemmArguments& arguments, const Tile& tile, int row, int k) {
    const PackedMatrix& weight = arguments.weight;
    const int* order = weight.order + int64_t{tile.matrix} * weight.k;
    const auto* values = reinterpret_cast<const uint16_t*>(
        arguments.input + tile.source(row) * arguments.input_pitch);
#pragma unroll
    for (int i = 0; i < ConvertedRun::kValues; ++i) {
      const uint32_t bits = values[order[min(k + i, weight.k - 1)]];
      run.words[i / 2] |= k + i < weight.k ? bits << i % 2 * 16 : 0;
    }
  }

  [[nodiscard]] ConvertedRun convert(const GemmArguments& /*arguments*/) const { return run; }
};

}  // namespace sluice::device
