#pragma once

// From a checkpoint's layout to packed tiles. A block takes 16 channels: first a warp surveys each,
// then the warps take turns along K. Signs of scales go into the codes, and a zero scale clears
// them, so that packed scales are positive.

#include "device/sync.cuh"
#include "matmul/kernels/fp4.cuh"
#include "ops/pack/kernels/arguments.cuh"

namespace sluice::device {

template <class Format>
class Fp4Packer {
 public:
  explicit Fp4Packer(const PackArguments& arguments) : arguments_(arguments) {
    float value = arguments.global_value;
    if (arguments.global_scale != nullptr) memcpy(&value, arguments.global_scale, sizeof(value));
    global_ = arguments.global_divides ? 1 / double{value} : value;
  }

  void run() const {
    __shared__ int tops[kTileChannels];
    const int warp = warp_index();
    const int top = survey(blockIdx.x * kTileChannels + warp);
    if (lane_index() == 0) tops[warp] = top;
    __syncthreads();
    for (int chunk = warp; chunk < arguments_.packed.chunk_count(); chunk += kTileChannels) {
      pack_tile(chunk, tops);
    }
  }

 private:
  static constexpr int kBlock = Format::kScaleBlock;
  static constexpr bool kE8M0 = kBlock == 32;
  static constexpr bool kBF16 = Format::Element::kIsBF16;
  /// Binades between a channel's scales beyond which it is wide. In bf16 this keeps products far
  /// from fp32's underflow; in f16 weights stay within three bits of a normal number.
  static constexpr int kWidestSpread = kBF16 ? 40 : 17;
  static constexpr int kWide = -1;

  [[nodiscard]] bool exists(int channel, int k) const {
    return channel < arguments_.packed.n && k < arguments_.packed.k;
  }
  [[nodiscard]] int scale_byte(int channel, int k) const {
    return exists(channel, k) ? arguments_.scales[channel * arguments_.scale_pitch + k / kBlock]
                              : 0;
  }
  [[nodiscard]] int code_byte(int channel, int k) const {
    return exists(channel, k) ? arguments_.codes[channel * arguments_.code_pitch + k / 2] : 0;
  }

  /// Writes the channel's factor. For E8M0, returns the largest scale that matters, or kWide.
  [[nodiscard]] int survey(int channel) const {
    if (!exists(channel, 0)) return 0;
    bool has_nan = false;
    int top = -1;
    int bottom = 255;
    for (int k = lane_index() * kBlock; k < arguments_.packed.k; k += kWarpSize * kBlock) {
      const int scale = scale_byte(channel, k);
      has_nan |= kE8M0 ? scale == 255 : (scale & 0x7F) == 0x7F;
      if constexpr (kE8M0) {
        int magnitudes = 0;
        for (int i = 0; i < kBlock; i += 2) magnitudes |= code_byte(channel, k + i) & 0x77;
        if (magnitudes != 0) top = max(top, scale), bottom = min(bottom, scale);
      }
    }
    has_nan = __any_sync(kAllLanes, has_nan);
    top = __reduce_max_sync(kAllLanes, top);
    bottom = __reduce_min_sync(kAllLanes, bottom);
    if (top < 0) top = 127;

    float factor = ldexp(fabs(global_), kE8M0 ? top - 128 : 7);
    const bool representable = factor >= 0x1p-126f && isfinite(factor);
    const bool wide = kE8M0 && !has_nan && (top - bottom > kWidestSpread || !representable);
    if (wide) factor = __uint_as_float(__float_as_uint(global_) | 0x80000000);
    if (has_nan) factor = __uint_as_float(0x7FC00000);
    if (lane_index() == 0) {
      const PackedMatrix& packed = arguments_.packed;
      packed.factors[channel] = factor;
      if (wide) packed.wide[1 + atomicAdd(packed.wide, 1)] = channel;
    }
    return wide ? kWide : top;
  }

  /// E8M0 relative to the channel's top, which becomes the largest power of two of the activation
  /// type. E4M3 times 2^119 or 2^7, as a normal number with five exponent bits.
  static uint32_t recode_scale(int scale, int top) {
    if constexpr (kE8M0) {
      if (top == kWide) return scale;
      const int below =
          min(max(top - scale, 0), kWidestSpread);  // Blocks of zeros may be anywhere.
      return kBF16 ? 254 - below : (30 - below) << 3;
    } else {
      // As the high bits of an f16, the byte is its value times 2^-8.
      const float value = F16::to_float(min(scale & 0x7F, 0x7E) << 7) * 0x1p8f;
      return Format::Element::from_float(value * (kBF16 ? 0x1p119f : 0x1p7f)) >>
                 Format::kScaleShift &
             255;
    }
  }

  void pack_tile(int chunk, const int* tops) const {
    const int lane = lane_index();
    typename Format::Share share = {};
#pragma unroll
    for (int i = 0; i < 4 * kStepsPerChunk; ++i) {
      const int step = i / 4;
      const int pair = i % 4;
      const int within = lane / 4 * 2 + pair % 2;
      const int channel = blockIdx.x * kTileChannels + within;
      const int k = chunk * kChunk + step * 16 + pair / 2 * 8 + lane % 4 * 2;
      const int scale = scale_byte(channel, k);
      int codes = !kE8M0 && (scale & 0x7F) == 0 ? 0 : code_byte(channel, k);
      if ((global_ < 0) != (!kE8M0 && scale >= 0x80)) codes ^= 0x88;
#pragma unroll
      for (int bit = 0; bit < 8; ++bit) {
        share.codes.steps[step] |= (codes >> bit & 1u)
                                   << (Format::bit_position(pair, bit % 4) + bit / 4 * 16) % 32;
      }
      const int block = step * 16 / kBlock;
      share.scales.words[block / 2] |=
          rotate_right(recode_scale(scale, tops[within]),
                       64 - Format::kScaleShift - block % 2 * 8 - pair % 2 * 16);
    }
    const PackedMatrix& packed = arguments_.packed;
    uint8_t* tile = packed.tiles + packed.tile_index(blockIdx.x, chunk) * packed_tile_bytes(kBlock);
    reinterpret_cast<typename Format::Codes*>(tile)[lane] = share.codes;
    if (lane % 4 == 0) {
      reinterpret_cast<typename Format::Scales*>(tile + kTileCodeBytes)[lane / 4] = share.scales;
    }
  }

  const PackArguments& arguments_;
  double global_;
};

}  // namespace sluice::device
