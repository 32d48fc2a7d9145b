#pragma once

#include "core/sizes.hpp"
#include "formats/format.hpp"
#include "sluice/ops/pack.hpp"
#include "sluice/runtime/device.hpp"
#include "weights/dequantizer.hpp"

namespace sluice {

/// Throws unless weights of this spec can be packed and multiplied.
void validate(const WeightSpec& spec);
void validate(const BankSpec& spec);

/// Whether its inputs come with scales.
inline bool takes_quantized_input(const WeightSpec& spec) {
  return bit_width(spec.activation) <= 8;
}

/// 4-bit weights by e4m3 inputs.
inline bool is_w4a8(const WeightSpec& spec) {
  return spec.activation == DType::E4M3 && code_bits(format_traits(spec.format).code) == 4;
}

/// Of its quantised inputs.
inline WeightFormat input_format(const WeightSpec& spec) {
  return is_w4a8(spec) ? WeightFormat::FP8 : spec.format;
}

/// Such inputs are widened to bf16 before the GEMM.
inline bool takes_microscaled_input(const WeightSpec& spec) {
  return takes_quantized_input(spec) && is_microscaled(input_format(spec));
}

}  // namespace sluice
