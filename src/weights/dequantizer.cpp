#include "weights/dequantizer.hpp"

#include <locale>
#include <numeric>

#include "weights/pack/weight_spec.hpp"

namespace sluice {

std::string element_type(DType dtype) {
  std::string type(name(dtype));
  for (char& letter : type) letter = std::toupper(letter, std::locale::classic());
  return type;
}

int group_block(const WeightSpec& spec) {
  const int chunk = is_w4a8(spec) ? device::kChunkBytes : device::kDequantizedChunk;
  return spec.group_size >= spec.k ? chunk : std::gcd(spec.group_size, chunk);
}

WeightDequantizer dequantizer_of(const WeightSpec& spec) {
  const FormatTraits& format = format_traits(spec.format);
  if (is_w4a8(spec)) {
    const bool is_int4 = has_groups(spec.format);
    const int block = is_int4 ? group_block(spec) : format.block;
    const int scale_words = 2 * device::kChunkBytes / block / (is_int4 ? 1 : 4);
    return {DType::E4M3,
            {device::quantized_tile_bytes(8, scale_words), true},
            is_int4 ? "int4_e4m3.cuh" : "folded_fp4.cuh",
            is_int4 ? "Int4AsE4M3" : "FoldedFp4",
            std::to_string(block)};
  }
  // Hopper has no tensor cores for microscaled inputs, but bf16 holds their values exactly.
  const bool on_fp8_cores = spec.activation == DType::E4M3 && !format.is_microscaled();
  if (is_plain(spec.format) || on_fp8_cores) {
    return {spec.activation,
            {device::kPlainTileBytes, on_fp8_cores, format.scaling == Scaling::Block},
            "plain.cuh",
            "Plain"};
  }
  const DType operand = spec.activation == DType::F16 ? DType::F16 : DType::BF16;
  std::string header = format.dequantizer;
  for (char& letter : header) letter = std::tolower(letter, std::locale::classic());
  int scale_words = format.scale_words;
  std::string block;
  if (has_groups(spec.format)) {
    scale_words *= device::kDequantizedChunk / group_block(spec) * (operand == DType::F16 ? 2 : 1);
    block = std::to_string(group_block(spec));
  }
  const int tile_bytes = device::quantized_tile_bytes(code_bits(format.code), scale_words);
  return {operand, {tile_bytes}, header + ".cuh", format.dequantizer, block};
}

}  // namespace sluice
