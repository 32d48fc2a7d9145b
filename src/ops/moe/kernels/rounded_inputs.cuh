#pragma once

// Quantises a few rows inside the GEMM that multiplies them, 8-bit ones to the bits that a
// QuantizePlan gives. Every tile does so again, which for a few rows costs less than a launch.

#include "ops/grouped/kernels/conversions.cuh"
#include "ops/moe/kernels/fp4_step.cuh"
#include "ops/quantize/kernels/quantize.cuh"

namespace sluice::device {

/// A block on NVFP4's grid, as bf16 and short of the global scale.
template <class Input>
__forceinline__ ConvertedRun round_to_fp4(const Run<Input>& run, float global) {
  const float scale = unbounded_fp4_scale(__uint_as_float(run.largest()), global);
  WidenedInputs<StoredFormat::NVFP4> rounded;
  rounded.codes = run.template codes<4>(__fmul_rn(scale, global));
  return rounded.times(scale);
}

/// The same for many rows, ahead of the GEMM. `codes` are the bf16 rows, on 16-byte boundaries.
template <class Input>
void round_rows_to_fp4(const QuantizeArguments& arguments) {
  const float global = *arguments.tensor_scale;
  for_each_run<Input>(arguments, [&](const Run<Input>& run) {
    if (!run.exists()) return;
    const ConvertedRun values = round_to_fp4(run, global);
    auto* target = reinterpret_cast<uint4*>(arguments.codes + run.row() * arguments.code_pitch);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t* words = values.words + 4 * half;
      target[run.k() / 8 + half] = {words[0], words[1], words[2], words[3]};
    }
  });
}

template <class Input, StoredFormat kFormat>
class RoundedInputs {
 public:
  static constexpr Scaling kScaling = format_traits(kFormat).scaling;
  static constexpr int kDepth = kScaling == Scaling::Block ? 2 : 1;

  RoundedInputs() = default;
  RoundedInputs(const GemmArguments& arguments, const Tile& tile, int row, int k)
      : run_(load(arguments, tile, row, k)) {
    if (kScaling == Scaling::Row) known_ = __float_as_uint(tile.row_scale(row));
    if (kScaling == Scaling::MX) known_ = load(arguments, tile, row, k ^ kRun).largest_finite();
  }

  static void write_row_scales(const GemmArguments& arguments, const Tile& tile) {
    for (int row = 0; row < tile.end_row - tile.first_row; ++row) {
      uint32_t largest = 0;
#pragma unroll 2
      for (int k = lane_index() * kRun; k < arguments.weight.k; k += kWarpSize * kRun) {
        largest = max(largest, load(arguments, tile, row, k).largest_finite());
      }
      largest = __reduce_max_sync(kAllLanes, largest);
      if (lane_index() == 0) tile.row_scale(row) = fp8_scale(__uint_as_float(largest), false);
    }
  }

  [[nodiscard]] __forceinline__ ConvertedRun convert(const GemmArguments& arguments) const {
    if constexpr (kScaling == Scaling::Row || kScaling == Scaling::Block) {
      float step = __uint_as_float(known_);
      if constexpr (kScaling == Scaling::Block) {
        step = fp8_scale(__uint_as_float(max_over_lanes<128 / kRun>(run_.largest_finite())), false);
      }
      const Fragment<16> codes = run_.template codes<8>(step);
      return {{codes.words[0], codes.words[1], codes.words[2], codes.words[3]}, step};
    } else if constexpr (kScaling == Scaling::NV) {
      static_assert(format_traits(kFormat).block == kRun);
      return round_to_fp4(run_, *arguments.input_global_scale);
    } else {
      static_assert(kScaling == Scaling::MX && format_traits(kFormat).block == 2 * kRun);
      const BlockScale scale = mx_scale<8>(max(known_, run_.largest_finite()));
      WidenedInputs<kFormat> rounded;
      rounded.codes = run_.template codes<code_bits(kFormat)>(scale.step);
      rounded.scale = scale.byte;
      return rounded.convert(arguments);
    }
  }

 private:
  static Run<Input> load(const GemmArguments& arguments, const Tile& tile, int row, int k) {
    const uint8_t* start = arguments.input + tile.source(row) * arguments.input_pitch;
    return {{.input = start, .rows = 1, .k = arguments.weight.k, .aligned = true}, 0, k};
  }

  Run<Input> run_;
  /// FP8: the row's scale. MXFP8: the largest magnitude in the other half of the block.
  uint32_t known_ = 0;
};

}  // namespace sluice::device
