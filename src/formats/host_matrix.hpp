#pragma once

#include "core/fail.hpp"
#include "sluice/formats/matrix.hpp"

namespace sluice {

/// A new contiguous host tensor that owns its memory, which is not initialised.
inline TensorView allocate_host_tensor(DType dtype, const Dims& shape) {
  struct Memory : Owner {
    std::unique_ptr<std::byte[]> bytes;
  };
  auto memory = std::make_shared<Memory>();
  memory->bytes.reset(new std::byte[byte_size(dtype, element_count(shape))]);
  return TensorView::contiguous(memory->bytes.get(), dtype, shape, Device::host(), memory);
}

inline uint8_t* row_start(const TensorView& view, int64_t row) {
  return static_cast<uint8_t*>(view.data) + byte_size(view.dtype, row * view.strides[0]);
}

inline void require_host(const MatrixView& matrix) {
  for (const TensorView* part : {&matrix.codes, &matrix.scales, &matrix.global_scale}) {
    require(part->device.is_host(), "matrix: expected host memory, got ", part->device);
  }
}

inline void require_plain_dtype(DType dtype) {
  require(dtype == DType::BF16 || dtype == DType::F16 || dtype == DType::F32,
          "dtype: expected bf16, f16 or f32, got ", dtype);
}

/// The type of a format's block scales, which a view may also give as u8.
DType scale_dtype(WeightFormat format);

}  // namespace sluice
