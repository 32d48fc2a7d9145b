#pragma once

#include <string>

#include "gemm/kernels/tiling.cuh"
#include "sluice/formats/matrix.hpp"

namespace sluice::gemm {

/// How a packed weight reaches the tensor cores.
struct Decoder {
  DType operand;  ///< What they multiply: bf16, f16, e4m3 or f32.
  device::TileKind tile;
  std::string header;  ///< Under kernels/formats.
  std::string type;    ///< The struct that it defines.

  [[nodiscard]] int chunk_values() const { return device::kChunkBytes * 8 / bit_width(operand); }
  [[nodiscard]] int chunks(int64_t k) const {
    return device::divide_up(static_cast<int>(k), chunk_values());
  }
};

/// The most columns, up to a chunk, that always lie in one INT4 group.
int int4_block(int64_t group_size, int64_t k);

/// For a supported pair of weight and activation. `block` is int4_block(), for INT4.
Decoder choose_decoder(WeightFormat format, DType activation, int block);

/// The name that kernels have for an element type.
std::string element_type(DType dtype);

}  // namespace sluice::gemm
