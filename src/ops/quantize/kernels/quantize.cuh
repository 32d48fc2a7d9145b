#pragma once

// Each kernel reads its input once, but for rows too long for a block's registers.

#include "device/warp.cuh"
#include "ops/quantize/kernels/run.cuh"

namespace sluice::device {

/// The largest of all threads' values, in all of them. Call it once.
inline uint32_t block_max(uint32_t value) {
  __shared__ uint32_t by_warp[kRegionThreads / kWarpSize];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int lane = thread % kWarpSize;
  value = __reduce_max_sync(kAllLanes, value);
  if (lane == 0) by_warp[thread / kWarpSize] = value;
  __syncthreads();
  return __reduce_max_sync(kAllLanes,
                           lane * kWarpSize < blockDim.x * blockDim.y ? by_warp[lane] : 0);
}

template <class T>
void store_scale(const QuantizeArguments& arguments, int row, int column, T scale) {
  const int64_t offset = row * arguments.scale_row_pitch + column * arguments.scale_column_pitch;
  *reinterpret_cast<T*>(arguments.scales + offset) = scale;
}

/// Calls `visit(run)` in all threads alike. A thread keeps its columns and walks down.
template <class Input, class Visitor>
void for_each_run(const QuantizeArguments& arguments, Visitor visit) {
  const int k = (blockIdx.x * blockDim.x + threadIdx.x) * kRun;
  for (int top = blockIdx.y * blockDim.y; top < arguments.rows; top += gridDim.y * blockDim.y) {
    visit(Run<Input>(arguments, top + threadIdx.y, k));
  }
}

/// Writes the tensor's scale. The block that ends last does that, and clears the survey.
template <class Input, StoredFormat kFormat>
void survey_tensor(const QuantizeArguments& arguments) {
  uint32_t largest = 0;
  for_each_run<Input>(arguments,
                      [&](const Run<Input>& run) { largest = max(largest, run.largest_finite()); });
  largest = block_max(largest);
  if (threadIdx.x != 0 || threadIdx.y != 0) return;
  if (const uint32_t blocks = gridDim.x * gridDim.y; blocks > 1) {
    TensorSurvey& survey = *arguments.survey;
    atomicMax(&survey.largest_bits, largest);
    __threadfence();
    if (atomicInc(&survey.blocks_done, blocks - 1) != blocks - 1) return;
    __threadfence();
    largest = atomicExch(&survey.largest_bits, 0);
  }
  *arguments.tensor_scale = format_has<Scaling::NV>(kFormat)
                                ? nvfp4_global_scale(__uint_as_float(largest), arguments.divides)
                                : fp8_scale(__uint_as_float(largest), arguments.power_of_two);
}

/// One that the caller gave may never have been set. One that a survey found is always usable.
inline void check_tensor_scale(const QuantizeArguments& arguments, float scale) {
  if (!is_usable_scale(scale) && blockIdx.x + blockIdx.y + threadIdx.x + threadIdx.y == 0) {
    report(arguments.status, Fault::Scale);
  }
}

/// For scales that a few neighbouring lanes share, and for FP8 under its tensor's scale, which is
/// `given`. Whole warps call it.
template <StoredFormat kFormat, class Input>
void quantize_run(const QuantizeArguments& arguments, const Run<Input>& run, float given) {
  constexpr int kCodeBits = code_bits(kFormat);
  constexpr bool kIsNvfp4 = format_has<Scaling::NV>(kFormat);
  constexpr int kBlock = format_traits(kFormat).block;
  float step = is_usable_scale(given) ? given : quiet_nan();
  if constexpr (!format_has<Scaling::Row>(kFormat)) {
    const uint32_t largest =
        max_over_lanes<kBlock / kRun>(kCodeBits == 4 ? run.largest() : run.largest_finite());
    const bool leads = run.exists() && run.k() % kBlock == 0;
    const int column = run.k() / kBlock;
    if constexpr (format_has<Scaling::Block>(kFormat)) {
      step = fp8_scale(__uint_as_float(largest), arguments.power_of_two);
      if (leads) store_scale(arguments, run.row(), column, step);
    } else {
      constexpr int kTopExponent = kCodeBits == 4 ? 2 : 8;
      const BlockScale scale = kIsNvfp4 ? nvfp4_scale(largest, step, arguments.divides)
                                        : mx_scale<kTopExponent>(largest);
      step = scale.step;
      const int64_t offset = arguments.swizzled
                                 ? swizzled_scale_offset(run.row(), column, arguments.k / kBlock)
                                 : run.row() * arguments.scale_row_pitch + column;
      if (leads) arguments.scales[offset] = scale.byte;
    }
  }
  if (run.exists()) run.template store<kCodeBits>(arguments, step);
}

template <class Input, StoredFormat kFormat>
void quantize_runs(const QuantizeArguments& arguments) {
  constexpr bool kHasTensorScale =
      format_has<Scaling::NV>(kFormat) || format_has<Scaling::Row>(kFormat);
  const float given = kHasTensorScale ? *arguments.tensor_scale : 1;
  for_each_run<Input>(arguments,
                      [&](const Run<Input>& run) { quantize_run<kFormat>(arguments, run, given); });
  check_tensor_scale(arguments, given);
}

/// For FP8 where a block takes all that shares one scale: a row, or a tile of 128 by 128. Short
/// rows have a warp each, along y.
template <class Input, StoredFormat kFormat>
void quantize_region(const QuantizeArguments& arguments) {
  constexpr bool kIsTile = format_has<Scaling::Block>(kFormat);
  constexpr int kTileRuns = 128 / kRun;
  static_assert(kKeptRuns * kRegionThreads == 128 * kTileRuns);
  const uint32_t columns = kIsTile ? divide_up(arguments.k, 128) : 1;
  const int scale_row = kIsTile ? blockIdx.x / columns : blockIdx.x * blockDim.y + threadIdx.y;
  if (!kIsTile && scale_row >= arguments.rows) return;
  const int scale_column = blockIdx.x % columns;
  const auto load = [&](uint32_t index) {
    if (!kIsTile) return Run<Input>(arguments, scale_row, index * kRun);
    return Run<Input>(arguments, scale_row * 128 + index / kTileRuns,
                      scale_column * 128 + index % kTileRuns * kRun);
  };
  const auto for_the_rest = [&](auto visit) {
    for (int index = kKeptRuns * blockDim.x + threadIdx.x; !kIsTile && index * kRun < arguments.k;
         index += blockDim.x) {
      visit(load(index));
    }
  };

  Run<Input> kept[kKeptRuns];
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kKeptRuns; ++i) kept[i] = load(i * blockDim.x + threadIdx.x);
#pragma unroll
  for (const Run<Input>& run : kept) largest = max(largest, run.largest_finite());
  for_the_rest([&](const Run<Input>& run) { largest = max(largest, run.largest_finite()); });

  largest = blockDim.y > 1 ? __reduce_max_sync(kAllLanes, largest) : block_max(largest);
  const float step = fp8_scale(__uint_as_float(largest), arguments.power_of_two);
  if (threadIdx.x == 0) store_scale(arguments, scale_row, scale_column, step);
#pragma unroll
  for (const Run<Input>& run : kept) {
    if (run.exists()) run.template store<8>(arguments, step);
  }
  for_the_rest([&](const Run<Input>& run) { run.template store<8>(arguments, step); });
}

}  // namespace sluice::device
