#pragma once

// The write and the gather of a latent cache.

#include "attention/kernels/tiling.cuh"
#include "device/unroll.cuh"
#include "device/warp.cuh"
#include "ops/cache/kernels/elements.cuh"

namespace sluice::device::cache {

using attention::kBlockedLatents;
using attention::kBlockedRotaryOffset;
using attention::kScaleBlock;
using attention::Latent;

struct LatentShape {
  int latent_dim;
  int rotary_dim;
  Latent kind;
  bool interleaved = false;
};

/// Block 0 of a token stores it, four latents to a thread, so that a warp has a
/// block of scales. The others rotate its queries.
template <LatentShape kShape, class Element>
struct LatentWriter {
  static constexpr bool kHasScales = kShape.kind == Latent::FP8Blocks;
  static constexpr Pairing kPairing{kShape.rotary_dim, kShape.rotary_dim, kShape.interleaved};
  /// Of a rotary part. Each has two runs of four values.
  static constexpr int kLanes = kShape.rotary_dim / 8;

  const WriteArguments& arguments;
  uint32_t token = blockIdx.x;
  uint32_t block = blockIdx.y;

  void run() const {
    pdl_launch_and_wait();
    const int slot = arguments.slots[token];
    if (block == 0) return write_token(slot);
    if constexpr (kLanes > 0) {
      const int index = (block - 1) * kThreads + threadIdx.x;
      const Part& part = arguments.parts[0];
      const int head = index / kLanes;
      if (head >= arguments.query_heads) return;
      rotate<Element>(part, part.input.at(0, token, head), part.output.at(0, token, head),
                      index % kLanes, slot);
    }
  }

 private:
  static void load_four(const uint8_t* head, int index, float* values) {
    const auto stored = *reinterpret_cast<const Values<Element, 4>*>(head + 2 * index);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = Element::to_float(stored.bits[i]);
  }

  template <class Stored>
  void store_four(const Part& part, uint8_t* head, int index, const float* values) const {
    store_values<Stored, 4>(head, index, values, part.factor);
    if (part.must_fit && largest(values) > kMostThatFits)
      report(arguments.status, Fault::Saturation);
  }

  /// NaN if any is.
  static float largest(const float* values) {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) bits = max(bits, __float_as_uint(values[i]) & 0x7FFFFFFF);
    return __uint_as_float(bits);
  }

  template <class Stored>
  void rotate(const Part& part, const uint8_t* input, uint8_t* output, int lane, int slot) const {
    const int starts[] = {kShape.interleaved ? 8 * lane : 4 * lane,
                          kShape.interleaved ? 8 * lane + 4 : kShape.rotary_dim / 2 + 4 * lane};
    float values[8];
    load_four(input, starts[0], values);
    load_four(input, starts[1], values + 4);
    if (arguments.positions.words != nullptr) {
      const int position = arguments.positions[token];
      const bool can_rotate = arguments.can_rotate(position, slot);
#pragma unroll
      for (int i = 0; can_rotate && i < 4; ++i) {
        Angle::of(arguments, kPairing, position, 4 * lane + i)
            .rotate(values[kShape.interleaved ? 2 * i : i],
                    values[kShape.interleaved ? 2 * i + 1 : 4 + i]);
      }
    }
    store_four<Stored>(part, output, starts[0], values);
    store_four<Stored>(part, output, starts[1], values + 4);
  }

  void write_token(int slot) const {
    const Part& part = arguments.parts[1];
    const uint8_t* input = part.input.at(0, token, 0);
    const int first = 4 * threadIdx.x;
    const bool has_latents = first < kShape.latent_dim;
    float values[4] = {};
    if (has_latents) load_four(input, first, values);
    if (part.norm != nullptr) normalize(part, has_latents ? first : 0, values);
    if (!is_in_cache(slot, arguments.slot_count, arguments.status)) return;

    using Stored = Choose<kShape.kind == Latent::FP8, E4M3, Element>;
    uint8_t* output = slot_address(arguments, part.output, slot, 0);
    if constexpr (kHasScales) {
      const float scale =
          mx_scale<8>(__reduce_max_sync(kAllLanes, __float_as_uint(largest(values)))).step;
      store_values<E4M3, 4>(output, first, values, 1 / scale);
      if (lane_index() == 0)
        reinterpret_cast<float*>(output + kBlockedLatents)[first / kScaleBlock] = scale;
    } else if (has_latents) {
      store_four<Stored>(part, output, first, values);
    }
    if (static_cast<int>(threadIdx.x) >= kLanes) return;
    constexpr int kOffset =
        kHasScales ? kBlockedRotaryOffset : kShape.latent_dim * sizeof(typename Stored::Storage);
    rotate<Stored>(part, input + 2 * kShape.latent_dim, output + kOffset, threadIdx.x, slot);
  }

  void normalize(const Part& part, int first, float (&values)[4]) const {
    __shared__ float warp_squares[kThreads / kWarpSize];
    uint32_t weights[4];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weights[i] = load_float_bits(part.norm, part.norm_type, first + i);
      squares = fmaf(values[i], values[i], squares);
    }
    squares = sum_over_lanes<kWarpSize>(squares);
    if (lane_index() == 0) warp_squares[threadIdx.x / kWarpSize] = squares;
    __syncthreads();
    squares = 0;
    for (const float each : warp_squares) squares += each;
    const float factor = rsqrtf(squares / kShape.latent_dim + arguments.epsilon);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] *= factor * float_from_bits(weights[i], part.norm_type);
  }
};

/// Eight values of a cached token, from `first` on. Zeros if the token is null.
template <LatentShape kShape, class Element>
uint4 read_latents(const uint8_t* token, int first, float scale) {
  if (token == nullptr) return {};
  if constexpr (kShape.kind == Latent::Plain)
    return *reinterpret_cast<const uint4*>(token + 2 * first);
  if constexpr (kShape.kind == Latent::FP8Blocks) {
    if (first >= kBlockedLatents)
      return *reinterpret_cast<const uint4*>(token + kBlockedRotaryOffset +
                                             2 * (first - kBlockedLatents));
    scale = reinterpret_cast<const float*>(token + kBlockedLatents)[first / kScaleBlock];
  }
  const auto pair = [&](uint32_t codes) {
    const float2 values = e4m3_pair_to_float(codes);
    return Element::pair(values.x * scale, values.y * scale);
  };
  const auto [low, high] = *reinterpret_cast<const uint2*>(token + first);
  return {pair(low), pair(low >> 16), pair(high), pair(high >> 16)};
}

/// A warp to a row.
template <LatentShape kShape, class Element>
void gather_latents(const GatherArguments& arguments) {
  pdl_launch_and_wait();
  if (blockIdx.x == 0) arguments.check_starts(threadIdx.x, kThreads);
  const uint32_t row = blockIdx.x * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  if (!arguments.is_gathered(row)) return;
  const uint8_t* token = arguments.source(row);
  const int lane = lane_index();
  const auto read = [&](int first, int end) {
    return read_latents<kShape, Element>(first < end ? token : nullptr, first, arguments.scale);
  };
  const uint4 latents[] = {read(8 * lane, kShape.latent_dim),
                           read(256 + 8 * lane, kShape.latent_dim)};
  const uint4 rotary =
      read(kShape.latent_dim + lane % 8 * 8, kShape.latent_dim + kShape.rotary_dim);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (256 * half + 8 * lane < kShape.latent_dim)
      reinterpret_cast<uint4*>(arguments.latents.at(0, row, 0))[32 * half + lane] = latents[half];
  }
  if (lane % 8 * 8 >= kShape.rotary_dim) return;
  for (int copy = lane / 8; copy < arguments.rotary_copies; copy += 4)
    reinterpret_cast<uint4*>(arguments.rotaries.at(0, row, copy))[lane % 8] = rotary;
}

}  // namespace sluice::device::cache
