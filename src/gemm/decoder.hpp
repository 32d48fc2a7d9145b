#pragma once

#include <string>

#include "gemm/kernels/packed.cuh"
#include "sluice/ops/pack.hpp"

namespace sluice::gemm {

/// How a packed weight reaches the tensor cores.
struct Decoder {
  DType operand;  ///< What they multiply: bf16, f16, e4m3 or f32.
  device::TileKind tile;
  std::string header;  ///< Under gemm/kernels/formats/.
  std::string type;    ///< The struct that it defines.

  [[nodiscard]] int chunk_values() const { return device::kChunkBytes * 8 / bit_width(operand); }
  [[nodiscard]] int chunks(int64_t k) const {
    return device::divide_up(static_cast<int>(k), chunk_values());
  }
};

/// The name that kernels have for an element type.
std::string element_type(DType dtype);

}  // namespace sluice::gemm

namespace sluice {

/// Of a valid spec.
gemm::Decoder decoder_of(const WeightSpec& spec);

/// The most columns, up to a chunk, that always lie in one group.
int group_block(const WeightSpec& spec);

}  // namespace sluice
