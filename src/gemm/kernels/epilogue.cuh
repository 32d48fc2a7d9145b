#pragma once

#include "device/predicated.cuh"
#include "device/sync.cuh"
#include "gemm/kernels/terms.cuh"

namespace sluice::device {

/// Turns a warp's accumulators into outputs. Make it before the main loop, which then hides its
/// loads. The warp's tiles are kTileSpacing apart.
template <class Format, class Terms, int kTiles, int kTileSpacing, int kRows, int kStagedPitch>
class Epilogue {
 public:
  Epilogue(const GemmArguments& arguments, const Tile& tile, int first_channel)
      : arguments_(arguments),
        tile_(tile),
        first_channel_(first_channel),
        alpha_(Terms::alpha(arguments, tile)) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int channel = min(channel_of(2 * i + lane / kTileChannels, lane % kTileChannels),
                              arguments.weight.n - 1);
      factors_[i] = Terms::factor(arguments, tile, channel);
      biases_[i] = Terms::bias_bits(arguments, tile, channel);
    }
    if constexpr (Terms::kScalesRows && !Terms::kGrouped) {
      warmed_ = __float_as_uint(
          Terms::row_scale(arguments, tile, tile.first_row + min(8 * lane, kRows - 1)));
    }
    if (kRows * kTiles <= kWarpSize && Terms::has_residual(arguments)) {
      warmed_ |= *reinterpret_cast<const uint8_t*>(
          residual_at(min(tile.first_row + lane % kRows, tile.end_row - 1),
                      min(channel_of(lane / kRows % kTiles, 0), arguments.weight.n - 1)));
    }
  }

  /// Stores kGroups fragments of one tile, kSpacing groups apart. By the whole warp.
  template <int kGroups, int kSpacing = 1>
  __forceinline__ void store(int tile, int first_group, const float* accum) const {
    const int lane = lane_index();
    const int channel = channel_of(tile, lane / 4 * 2);
    const Column columns[2] = {column(tile, lane / 4 * 2), column(tile, lane / 4 * 2 + 1)};
    const int row = tile_.first_row + 8 * first_group + lane % 4 * 2;
    // The sign of `rows` is 0, but the compiler does not know, and so must keep those loads.
    const int rows_left = tile_.end_row - row + (warmed_ & arguments_.rows >> 31);

    // The lane has two rows of each group.
    const auto row_offset = [](int i) { return i / 2 * 8 * kSpacing + i % 2; };
    const auto for_each_row = [&](auto* pointer, int64_t stride, auto visit) {
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        visit(i, row_offset(i) < rows_left, pointer);
        pointer += i % 2 == 0 ? stride : (8 * kSpacing - 1) * stride;
        asm("" : "+l"(pointer));  // Or each address would get a 64-bit multiplication.
      }
    };

    float values[2 * kGroups][2];
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const float scale = Terms::row_scale(arguments_, tile_, row + row_offset(i));
      values[i][0] = columns[0].apply(accum[i / 2 * 4 + i % 2] * scale);
      values[i][1] = columns[1].apply(accum[i / 2 * 4 + i % 2 + 2] * scale);
      if constexpr (kGated) {
        values[i][0] = Terms::combine(arguments_, values[i][0], values[i][1]);
      } else {
        values[i][0] = Terms::activate(arguments_, values[i][0]);
        values[i][1] = Terms::activate(arguments_, values[i][1]);
      }
    }
    if constexpr (kStagedPitch > 0) {
      const uint32_t first = tile_.staged_at<kStagedPitch>(row, channel);
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        *shared_pointer<uint32_t>(first + row_offset(i) * kStagedPitch) =
            Output::pair(values[i][0], values[i][1]);
      }
      return;
    }
    // All loads come before the stores, which they could not pass.
    if (Terms::has_residual(arguments_)) {
      for_each_row(residual_at(row, channel), arguments_.residual_stride,
                   [&](int i, bool exists, const Storage* residual) {
#pragma unroll
                     for (int j = 0; j < kOutputs; ++j) {
                       values[i][j] += arguments_.beta *
                                       Terms::residual_if(exists && columns[j].live, residual + j);
                     }
                   });
    }

    const int64_t stride = arguments_.output_stride;
    auto* first = static_cast<Storage*>(arguments_.output) + row * stride + column_of(channel);
    if (!kGated &&
        __all_sync(kAllLanes, arguments_.output_run >= 2 && columns[0].live && columns[1].live)) {
      for_each_row(first, stride, [&](int i, bool exists, Storage* output) {
        store_if(exists, output, Output::pair(values[i][0], values[i][1]));
      });
    } else {
      for_each_row(first, stride, [&](int i, bool exists, Storage* output) {
#pragma unroll
        for (int j = 0; j < kOutputs; ++j) {
          store_if(exists && columns[j].live, output + j, Output::from_float(values[i][j]));
        }
      });
    }
  }

 private:
  using Output = typename Terms::Output;
  using Storage = typename Output::Storage;
  static constexpr bool kGated = Terms::kGated;
  static constexpr int kOutputs = kGated ? 1 : 2;  ///< From two channels.
  /// Lanes hold the terms of two tiles in each of these.
  static constexpr int kHeld = divide_up(kTiles, 2);

  struct Column {
    float factor;
    float bias;
    bool live;

    [[nodiscard]] float apply(float sum) const { return fmaf(sum, factor, bias); }
  };

  [[nodiscard]] int channel_of(int tile, int within) const {
    return first_channel_ + tile * kTileSpacing * kTileChannels + within;
  }
  static int column_of(int channel) { return kGated ? channel / 2 : channel; }
  [[nodiscard]] const Storage* residual_at(int row, int channel) const {
    return static_cast<const Storage*>(arguments_.residual) + row * arguments_.residual_stride +
           column_of(channel);
  }

  [[nodiscard]] Column column(int tile, int within) const {
    const int holder = tile % 2 * kTileChannels + within;
    float factor = 0;
    uint32_t bias = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {  // An index that is not constant would spill the arrays.
      const float held_factor = __shfl_sync(kAllLanes, factors_[i], holder);
      const uint32_t held_bias = __shfl_sync(kAllLanes, biases_[i], holder);
      if (kHeld == 1 || tile / 2 == i) factor = held_factor, bias = held_bias;
    }
    const bool wide = Format::kHasWideChannels && __float_as_int(factor) < 0;
    return {factor * alpha_, Terms::bias_value(arguments_, bias),
            channel_of(tile, within) < arguments_.weight.n && !wide};
  }

  const GemmArguments& arguments_;
  const Tile tile_;
  const int first_channel_;
  const float alpha_;
  /// From loads that only bring scales and residuals into L1. Under load a miss takes a
  /// microsecond, and `prefetch` stops at L2.
  uint32_t warmed_ = 0;
  float factors_[kHeld];
  uint32_t biases_[kHeld];
};

}  // namespace sluice::device
