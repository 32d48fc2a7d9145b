#pragma once

#include <string>

#include "sluice/ops/pack.hpp"
#include "weights/packed.cuh"

namespace sluice {

/// The name that kernels have for an element type.
std::string element_type(DType dtype);

/// How a packed weight reaches the tensor cores.
struct WeightDequantizer {
  DType operand;  ///< What they multiply: bf16, f16, e4m3 or f32.
  device::TileKind tile;
  std::string header;   ///< Under weights/formats/.
  std::string name;     ///< The template that it defines.
  std::string block{};  ///< Its argument after the element type, if it has one.

  [[nodiscard]] std::string type() const { return type_for(element_type(operand)); }
  [[nodiscard]] std::string type_for(const std::string& element) const {
    return name + "<" + element + (block.empty() ? "" : ", ") + block + ">";
  }

  [[nodiscard]] int chunk_values() const { return device::kChunkBytes * 8 / bit_width(operand); }
  [[nodiscard]] int chunks(int64_t k) const {
    return device::divide_up(static_cast<int>(k), chunk_values());
  }
};

/// Of a valid spec.
WeightDequantizer dequantizer_of(const WeightSpec& spec);

/// The most columns, up to a chunk, that always lie in one group.
int group_block(const WeightSpec& spec);

}  // namespace sluice
