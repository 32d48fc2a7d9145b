#pragma once

#include "matmul/kernels/epilogue.cuh"

namespace sluice::device {

/// The outputs of wide channels, in fp64, a warp to each. Trained weights have few or none.
template <class Format, class Output>
void compute_wide_channels(const ProductArguments& arguments, int wide_count, int warp, int warps) {
  using Input = typename Format::Element;
  const PackedMatrix& weight = arguments.weight;
  const int lane = lane_index();
  for (int64_t item = warp; item < int64_t{wide_count} * arguments.rows; item += warps) {
    const int channel = weight.wide[1 + item / arguments.rows];
    const int64_t row = item % arguments.rows;
    const uint16_t* input = arguments.input + row * arguments.input_stride;
    const int half = channel % 2;
    double sum = 0;
    for (int chunk = lane / 4; chunk < weight.chunk_count(); chunk += kWarpSize / 4) {
      const uint8_t* tile = weight.tiles + weight.tile_index(channel / kTileChannels, chunk) *
                                               packed_tile_bytes(Format::kScaleBlock);
      const auto share = Format::load(tile, channel % kTileChannels / 2 * 4 + lane % 4);
#pragma unroll
      for (int step = 0; step < kStepsPerChunk; ++step) {
        const int first = chunk * kChunk + step * 16 + lane % 4 * 2;
        if (first >= weight.k) break;
        const int scale =
            Format::scale_pair(share.scales, step) >> (16 * half + Format::kScaleShift) & 255;
        const double unit = __hiloint2double((1023 + scale - 127 - Format::kCodeExponent) << 20, 0);
#pragma unroll 1
        for (int i = 0; i < 4; ++i) {
          const uint32_t codes = Format::unpack(share.codes.steps[step], i / 2 * 2 + half);
          sum += unit * Input::to_float(codes >> i % 2 * 16) *
                 Input::to_float(input[first + i / 2 * 8 + i % 2]);
        }
      }
    }
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    if (lane == 0) {
      const float bias = RawBias<Input>::load(arguments, channel).value(arguments);
      auto* output = static_cast<typename Output::Storage*>(arguments.output);
      output[row * arguments.output_stride + channel] =
          Output::from_float(sum * fabsf(weight.factors[channel]) + bias);
    }
  }
}

}  // namespace sluice::device
