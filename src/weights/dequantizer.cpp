#include "weights/dequantizer.hpp"

#include <locale>
#include <numeric>

#include "formats/format.hpp"

namespace sluice {

std::string element_type(DType dtype) {
  std::string type(name(dtype));
  for (char& letter : type) letter = std::toupper(letter, std::locale::classic());
  return type;
}

int group_block(const WeightSpec& spec) {
  return spec.group_size >= spec.k ? device::kDequantizedChunk
                                   : std::gcd(spec.group_size, device::kDequantizedChunk);
}

WeightDequantizer dequantizer_of(const WeightSpec& spec) {
  const FormatTraits& format = format_traits(spec.format);
  // Hopper has no tensor cores for microscaled inputs, but bf16 holds their values exactly.
  const bool on_fp8_cores = spec.activation == DType::E4M3 && !format.is_microscaled();
  if (is_plain(spec.format) || on_fp8_cores) {
    return {spec.activation,
            {device::kPlainTileBytes, on_fp8_cores, format.scaling == Scaling::Block},
            "plain.cuh",
            "Plain<" + element_type(spec.activation) + ">"};
  }
  const DType operand = spec.activation == DType::F16 ? DType::F16 : DType::BF16;
  std::string header = format.dequantizer;
  std::string type = header + "<" + element_type(operand);
  for (char& letter : header) letter = std::tolower(letter, std::locale::classic());
  int scale_words = format.scale_words;
  if (has_groups(spec.format)) {
    scale_words *= device::kDequantizedChunk / group_block(spec) * (operand == DType::F16 ? 2 : 1);
    type += ", " + std::to_string(group_block(spec));
  }
  const int tile_bytes = device::quantized_tile_bytes(code_bits(format.code), scale_words);
  return {operand, {tile_bytes}, header + ".cuh", type + ">"};
}

}  // namespace sluice
