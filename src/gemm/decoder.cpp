#include "gemm/decoder.hpp"

#include <numeric>

#include "core/fail.hpp"

namespace sluice::gemm {

int int4_block(int64_t group_size, int64_t k) {
  return group_size >= k ? device::kDecodedChunk : std::gcd(group_size, device::kDecodedChunk);
}

std::string element_type(DType dtype) {
  return dtype == DType::BF16  ? "BF16"
         : dtype == DType::F16 ? "F16"
         : dtype == DType::F32 ? "F32"
                               : "E4M3";
}

Decoder choose_decoder(WeightFormat format, DType activation, int block) {
  const bool on_fp8_cores = activation == DType::E4M3 && format != WeightFormat::MXFP8;
  if (is_plain(format) || on_fp8_cores) {
    return {activation,
            {device::kPlainTileBytes, on_fp8_cores, format == WeightFormat::FP8Block},
            "plain.cuh",
            "Plain<" + element_type(activation) + ">"};
  }
  // Hopper has no tensor cores for microscaled inputs, but bf16 holds their values exactly.
  const DType operand = activation == DType::F16 ? DType::F16 : DType::BF16;
  const std::string input = element_type(operand);
  const auto tile = [](int code_bits, int scale_words) {
    return device::TileKind{device::decoded_tile_bytes(code_bits, scale_words)};
  };
  if (format == WeightFormat::INT4) {
    return {operand, tile(4, device::kDecodedChunk / block * (operand == DType::F16 ? 2 : 1)),
            "int4.cuh", concat("Int4<", input, ", ", block, ">")};
  }
  if (format == WeightFormat::NVFP4 || format == WeightFormat::MXFP4) {
    return {operand, tile(4, 32 / scale_block(format)), "fp4.cuh",
            concat("Fp4<", input, ", ", scale_block(format), ">")};
  }
  return {
      operand, tile(8, 1), "fp8.cuh",
      concat("Fp8<", input, format == WeightFormat::FP8Block ? ", Rounded" : ", Power", "Scales>")};
}

}  // namespace sluice::gemm
