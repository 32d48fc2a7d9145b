#pragma once

#include "device/floats.cuh"
#include "device/store.cuh"
#include "device/sync.cuh"
#include "matmul/kernels/arguments.cuh"

namespace sluice::device {

/// The bias is loaded long before it is used, and converted only then so that nothing waits.
template <class Input>
struct RawBias {
  uint32_t bits = 0;

  static RawBias load(const ProductArguments& arguments, int channel) {
    if (arguments.bias == nullptr) return {};
    return {arguments.bias_is_f32 ? static_cast<const uint32_t*>(arguments.bias)[channel]
                                  : static_cast<const uint16_t*>(arguments.bias)[channel]};
  }

  [[nodiscard]] float value(const ProductArguments& arguments) const {
    return arguments.bias_is_f32 ? __uint_as_float(bits) : Input::to_float(bits);
  }
};

/// Turns a warp's sums into outputs: sum * factor + bias. Make it before the main loop, which then
/// hides its loads.
template <class Format, class Output, int kTiles>
class Epilogue {
 public:
  Epilogue(const ProductArguments& arguments, int first_channel, int first_row)
      : arguments_(arguments), first_channel_(first_channel), first_row_(first_row) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int channel = min(first_channel + i * kWarpSize + lane_index(), arguments.weight.n - 1);
      factors_[i] = arguments.weight.factors[channel];
      biases_[i] = Bias::load(arguments, channel);
    }
  }

  /// Stores kGroups fragments of one tile, kSpacing groups apart. By the whole warp.
  template <int kGroups, int kSpacing = 1>
  __forceinline__ void store(int tile, int first_group, const float* sums) const {
    const int lane = lane_index();
    const int within = tile * kTileChannels + lane / 4 * 2;
    const int channel = first_channel_ + within;
    const Column columns[2] = {column(tile, within), column(tile, within + 1)};
    const int row = first_row_ + 8 * first_group + lane % 4 * 2;
    const int rows_left = arguments_.rows - row;
    const int64_t stride = arguments_.output_stride;
    auto* output =
        static_cast<typename Output::Storage*>(arguments_.output) + row * stride + channel;

    // Visits the lane's two rows of each group.
    const auto for_each_row = [&](auto write) {
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        const float* pair = sums + i / 2 * 4 + i % 2;
        write(i / 2 * 8 * kSpacing + i % 2 < rows_left, columns[0].apply(pair[0]),
              columns[1].apply(pair[2]));
        output += i % 2 == 0 ? stride : (8 * kSpacing - 1) * stride;
        asm("" : "+l"(output));  // Or each address would get a 64-bit multiplication.
      }
    };
    if (__all_sync(kAllLanes, arguments_.paired_output && columns[0].live && columns[1].live)) {
      for_each_row([&](bool exists, float first, float second) {
        store_if(exists, output, Output::pair(first, second));
      });
    } else {
      for_each_row([&](bool exists, float first, float second) {
        store_if(exists && columns[0].live, output, Output::from_float(first));
        store_if(exists && columns[1].live, output + 1, Output::from_float(second));
      });
    }
  }

 private:
  using Bias = RawBias<typename Format::Element>;
  /// Lane l holds the terms of the warp's channels l, l + 32, ...
  static constexpr int kHeld = divide_up(kTiles * kTileChannels, kWarpSize);

  struct Column {
    float factor;
    float bias;
    bool live;

    [[nodiscard]] float apply(float sum) const { return fmaf(sum, factor, bias); }
  };

  [[nodiscard]] Column column(int tile, int within) const {
    float factor = 0;
    uint32_t bias = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {  // An index that is not constant would spill the arrays.
      const float held_factor = __shfl_sync(kAllLanes, factors_[i], within);
      const uint32_t held_bias = __shfl_sync(kAllLanes, biases_[i].bits, within);
      if (kHeld == 1 || tile / 2 == i) factor = held_factor, bias = held_bias;
    }
    const bool wide = Format::kHasWideChannels && __float_as_int(factor) < 0;
    return {factor, Bias{bias}.value(arguments_),
            first_channel_ + within < arguments_.weight.n && !wide};
  }

  const ProductArguments& arguments_;
  const int first_channel_;
  const int first_row_;
  float factors_[kHeld];
  Bias biases_[kHeld];
};

}  // namespace sluice::device
