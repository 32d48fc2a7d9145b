#pragma once

#include "device/warp.cuh"
#include "ops/cache/kernels/elements.cuh"
#include "ops/indexer/kernels/arguments.cuh"

namespace sluice::device::indexer {

/// A warp has one head of a token's query or, after the last of those, its key. A lane has two
/// pairs.
template <cache::Pairing kPairing, class Element>
struct Writer {
  const WriteArguments& arguments;
  const cache::WriteArguments& common = arguments.common;
  uint32_t token = blockIdx.x;
  float values[4] = {};

  /// The column of this lane's value i, which may be past the head.
  static int column(int i) {
    const int pair = lane_index() + i / 2 * kWarpSize;
    const bool is_split = kPairing.has_rope(pair) && !kPairing.interleaved;
    return is_split ? pair + i % 2 * (kPairing.rotary_dim / 2) : 2 * pair + i % 2;
  }

  template <class Body>
  static __forceinline__ void for_own_values(const Body& body) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column(i) < kPairing.head_dim) body(i);
    }
  }

  __forceinline__ void run() {
    pdl_launch_and_wait();
    const int head = blockIdx.y * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
    if (head > common.query_heads) return;
    const bool is_key = head == common.query_heads;
    const cache::Part& part = common.parts[is_key];
    const auto* input = reinterpret_cast<const uint16_t*>(part.input.at(0, token, head));
    for_own_values([&](int i) { values[i] = Element::to_float(input[column(i)]); });
    const int slot = common.slots[token];
    if (part.norm != nullptr) layer_norm(part);
    if constexpr (kPairing.rotary_dim > 0) rotate(slot);

    uint32_t largest = 0;
    for (const float value : values) largest = max(largest, __float_as_uint(value) & 0x7FFFFFFF);
    const float scale = mx_scale<8>(__reduce_max_sync(kAllLanes, largest)).step;
    if (is_key && !cache::is_in_cache(slot, common.slot_count, common.status)) return;
    uint8_t* codes =
        is_key ? cache::slot_address(common, part.output, slot, 0) : part.output.at(0, token, head);
    const float factor = 1 / scale;
    for_own_values([&](int i) { codes[column(i)] = e4m3_pair(values[i] * factor, 0); });
    if (lane_index() != 0) return;
    if (is_key) {
      *reinterpret_cast<float*>(cache::slot_address(common, common.parts[2].output, slot, 0)) =
          scale;
    } else {
      const float weight =
          read(arguments.weights, arguments.weight_type, token * arguments.weight_stride + head);
      arguments.weights_output[token * arguments.weights_output_stride + head] =
          weight * arguments.weight_factor * scale;
    }
  }

  static float read(const void* data, FloatType type, int64_t index) {
    return float_from_bits(load_float_bits(data, type, index), type);
  }

  __forceinline__ void layer_norm(const cache::Part& part) {
    const float mean = sum_over_lanes<kWarpSize>(values[0] + values[1] + values[2] + values[3]) /
                       kPairing.head_dim;
    float squares = 0;
    for_own_values([&](int i) {
      values[i] -= mean;
      squares = fmaf(values[i], values[i], squares);
    });
    const float factor =
        rsqrtf(sum_over_lanes<kWarpSize>(squares) / kPairing.head_dim + common.epsilon);
    for_own_values([&](int i) {
      values[i] *= factor * read(part.norm, part.norm_type, column(i));
      if (arguments.norm_bias != nullptr)
        values[i] += read(arguments.norm_bias, arguments.bias_type, column(i));
    });
  }

  __forceinline__ void rotate(int slot) {
    const int position = common.positions[token];
    if (!common.can_rotate(position, slot)) return;
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const int pair = lane_index() + i / 2 * kWarpSize;
      if (kPairing.has_rope(pair))
        cache::Angle::of(common, kPairing, position, pair).rotate(values[i], values[i + 1]);
    }
  }
};

}  // namespace sluice::device::indexer
