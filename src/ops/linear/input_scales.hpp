#pragma once

#include "formats/host_matrix.hpp"
#include "gemm/gemm.hpp"

namespace sluice {

/// Gives a GEMM the scales of its checked, quantised input.
inline void add_input_scales(gemm::GemmCall& call, const MatrixView& input) {
  const ScaleGrid grid = scale_grid(input);
  call.input_scales = {input.scales.data, grid.rows > 1 ? grid.row_stride : 0, grid.column_stride,
                       grid.swizzled};
  const TensorView& global = input.global_scale;
  if (!global.is_set()) return;
  call.global_divides = input.global_scale_rule == GlobalScaleRule::Divide;
  if (global.device.is_host()) {
    const float value = read_float(DType::F32, global.data);
    call.alpha = call.global_divides ? call.alpha / value : call.alpha * value;
  } else {
    call.input_global_scale = static_cast<const float*>(global.data);
  }
}

}  // namespace sluice
