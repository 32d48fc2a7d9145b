#pragma once

// The outputs of wide channels, in fp64. Trained weights have few or none.

#include "gemm/kernels/terms.cuh"
#include "weights/formats/tile.cuh"
#include "weights/stored/kernels/small_floats.cuh"

namespace sluice::device {

/// The lane's value i of a wide channel.
template <class Format>
double wide_weight(const typename Format::Share& share, int i, bool odd) {
  using Values = LaneValues<Format>;
  const int step = Values::step(i);
  const auto of_channel = [&](int channel) -> double {
    const int pair = Values::pair(i, channel);
    if constexpr (Values::kInRegister == 4) {
      return Format::wide_weight(share, step, pair, Values::within(i));
    } else {
      const int scale =
          Format::scale_pair(share.scales.words, step) >> (16 * channel + Format::kScaleShift);
      const int exponent = 1023 + (scale & 255) - 127 - Format::kCodeExponent;
      return __hiloint2double(exponent << 20, 0) *
             Format::Element::to_float(Format::unpack(share, step, pair) >> i % 2 * 16);
    }
  };
  return odd ? of_channel(1) : of_channel(0);
}

/// By a whole warp, whose lanes all get the sum. `input(k)` gives the bits of a value of the row.
template <class Format, class Row>
double sum_wide_channel(const PackedMatrix& weight, int matrix, int channel, const Row& input) {
  using Values = LaneValues<Format>;
  using Share = typename Format::Share;
  const int lane = lane_index();
  const bool odd = channel % 2 == 1;
  double sum = 0;
  for (int chunk = lane / 4; chunk < weight.chunks; chunk += kWarpSize / 4) {
    const Share share = Share::load(
        weight.data + weight.tile_index(channel / kTileChannels, chunk, matrix) * Share::kTileBytes,
        channel % kTileChannels / 2 * 4 + lane % 4);
#pragma unroll
    for (int i = 0; i < Values::kCount; ++i) {
      const int k = chunk * Values::kChunk + Values::column(i, lane);
      if (k >= weight.k) continue;
      if constexpr (Values::kInRegister == 4) {
        sum += wide_weight<Format>(share, i, odd) * e4m3_to_float(input(k));
      } else {
        sum += wide_weight<Format>(share, i, odd) * Format::Element::to_float(input(k));
      }
    }
  }
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  return sum;
}

/// One row's outputs of the pair of channels from `first` on, by a whole warp.
template <class Format, class Terms, class Row>
void compute_wide_pair(const GemmArguments& arguments, const Tile& tile, int first, int row,
                       const Row& input) {
  using Output = typename Terms::Output;
  using Storage = typename Output::Storage;
  float gate = 0;
#pragma unroll 1
  for (int channel = first; channel < min(first + 2, arguments.weight.n); ++channel) {
    float value = sum_wide_channel<Format>(arguments.weight, tile.matrix, channel, input) *
                      fabsf(Terms::factor(arguments, tile, channel)) *
                      Terms::alpha(arguments, tile) * Terms::row_scale(arguments, tile, row) +
                  Terms::bias_value(arguments, Terms::bias_bits(arguments, tile, channel));
    if constexpr (Terms::kGated) {
      if (channel == first) gate = value;
      value = Terms::combine(arguments, gate, value);
    } else {
      value = Terms::activate(arguments, value);
    }
    if (lane_index() > 0 || (Terms::kGated && channel == first)) continue;
    const int64_t column = Terms::kGated ? channel / 2 : channel;
    if (Terms::has_residual(arguments)) {
      const auto* residual = static_cast<const Storage*>(arguments.residual);
      value += arguments.beta *
               Terms::residual_if(true, residual + row * arguments.residual_stride + column);
    }
    static_cast<Storage*>(arguments.output)[row * arguments.output_stride + column] =
        Output::from_float(value);
  }
}

/// A row of the input, as it lies in memory.
template <class Element>
auto stored_row(const GemmArguments& arguments, int row) {
  const uint8_t* start = arguments.input + row * arguments.input_pitch;
  return [start](int k) { return reinterpret_cast<const typename Element::Storage*>(start)[k]; };
}

/// Of a dense GEMM. A warp takes one row of a pair of channels at a time.
template <class Format, class Terms, class RowOf>
void compute_wide_channels(const GemmArguments& arguments, int pairs, int warp, int warps,
                           const RowOf& row_of) {
  for (int pair = 0; pair < pairs; ++pair) {
    const int first = arguments.weight.wide[1 + pair];
    for (int row = (warp + pair) % warps; row < arguments.rows; row += warps) {
      compute_wide_pair<Format, Terms>(arguments, {.end_row = arguments.rows}, first, row,
                                       row_of(row));
    }
  }
}

}  // namespace sluice::device
