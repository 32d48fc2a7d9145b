#pragma once

#include "matmul/decoder.hpp"
#include "sluice/ops/pack.hpp"
#include "sluice/runtime/device.hpp"

namespace sluice {

/// The largest N, K or row count. Kernels count them in 32 bits, with room to round up.
constexpr int64_t kMaxExtent = int64_t{1} << 30;

/// Throws unless weights of this spec can be packed and multiplied.
void validate(const WeightSpec& spec);

/// Throws Unsupported on a card too old for our kernels.
void require_supported(const DeviceProperties& device);

/// Whether its inputs come with scales.
inline bool takes_quantized_input(const WeightSpec& spec) {
  return bit_width(spec.activation) <= 8;
}

/// Of a valid spec.
matmul::Decoder decoder_of(const WeightSpec& spec);

}  // namespace sluice
