#pragma once

#include "ops/head_linear/kernels/arguments.cuh"
#include "plan/launches.hpp"
#include "sluice/ops/head_linear.hpp"

namespace sluice {

/// HeadLinearPlan's GEMM, for the plans whose kernels have it.
class HeadGemm {
 public:
  explicit HeadGemm(const HeadLinearSpec& spec);

  /// Of a head's matrix, as it is stored, and of all that the weight has for a head.
  [[nodiscard]] int64_t matrix_rows() const {
    return spec_.transposed ? spec_.input_dim : spec_.output_dim;
  }
  [[nodiscard]] int64_t head_rows() const { return spec_.head_rows.value_or(matrix_rows()); }

  /// In fp64, with the weights that dequantize() gives in the spec's type.
  void reference(const HeadLinearOperands& operands) const;

  /// As a kernel's source has them.
  [[nodiscard]] std::string type() const;
  [[nodiscard]] std::string launch_bounds() const;

  [[nodiscard]] int64_t columns() const { return spec_.heads * shape_.head_blocks(); }
  /// The grid has so many columns(), and a row for each `block_tokens`.
  [[nodiscard]] device::head_linear::Arguments arguments(const HeadLinearOperands& operands,
                                                         const DeviceProperties& device) const;

 private:
  HeadLinearSpec spec_;
  device::head_linear::Shape shape_;
};

}  // namespace sluice
