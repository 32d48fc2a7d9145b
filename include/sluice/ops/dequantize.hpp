#pragma once

#include "sluice/formats/matrix.hpp"
#include "sluice/ops/plan.hpp"

namespace sluice {

struct DequantizeSpec {
  WeightFormat format = WeightFormat::NVFP4;
  DType output = DType::BF16;  ///< bf16, f16 or f32.

  bool operator==(const DequantizeSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct DequantizeOperands {
  MatrixView input{};
  TensorView output{};
};

/// Writes the values of a matrix of any shape, with the bits that dequantize() gives.
class DequantizePlan : public Plan<DequantizeSpec, DequantizeOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
