#pragma once

// Operands whose type or layout is known only at a launch, as kernels take them.

#include "device/vectors.cuh"
#include "sluice/core/tensor.hpp"

namespace sluice {

/// Bytes between neighbours along an axis. An axis of one element may have any stride, so it gets
/// one that TMA takes.
inline int64_t pitch_of(const TensorView& view, int axis) {
  return view.shape[axis] > 1 ? byte_size(view.dtype, view.strides[axis]) : 16;
}

/// For bf16, f16 or f32.
inline device::FloatType float_type(DType dtype) {
  using enum device::FloatType;
  return dtype == DType::BF16 ? BF16 : dtype == DType::F16 ? F16 : F32;
}

/// Of a contiguous view of i32, u32 or i64.
inline device::Indices indices_of(const TensorView& view) {
  return {static_cast<const int*>(view.data), view.dtype == DType::I64};
}

}  // namespace sluice
