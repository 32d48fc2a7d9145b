#pragma once

#include <cstring>
#include <functional>

#include "formats/matrix_parts.hpp"
#include "sluice/formats/numbers.hpp"

namespace sluice {

/// A new contiguous host tensor that owns its memory, which is not initialised.
inline TensorView allocate_host_tensor(DType dtype, const Dims& shape) {
  std::unique_ptr<std::byte[]> bytes(new std::byte[byte_size(dtype, element_count(shape))]);
  void* const data = bytes.get();
  return TensorView::contiguous(data, dtype, shape, Device::host(), make_owner(std::move(bytes)));
}

inline uint8_t* row_start(const TensorView& view, int64_t row) {
  return static_cast<uint8_t*>(view.data) + byte_size(view.dtype, row * view.strides[0]);
}

/// The element at an offset from the start of a view, which need not be aligned.
inline int32_t read_i32(const TensorView& view, int64_t offset) {
  int32_t value = 0;
  std::memcpy(&value, static_cast<const uint8_t*>(view.data) + 4 * offset, 4);
  return value;
}

inline float read_float(DType dtype, const void* element) {
  double value = 0;
  decode(dtype, element, {&value, 1});
  return static_cast<float>(value);
}

/// A factor or a divisor, as the matrix's rule says.
inline float stored_global_scale(const MatrixView& matrix) {
  return matrix.global_scale.is_set() ? read_float(DType::F32, matrix.global_scale.data) : 1;
}

inline void require_host(const MatrixView& matrix) {
  for_each_part(matrix, [](const char* name, const TensorView& part) {
    require(part.device.is_host(), name, ": expected host memory, got ", part.device);
  });
}

inline void require_plain_dtype(DType dtype) {
  require(is_plain_dtype(dtype), "dtype: expected bf16, f16 or f32, got ", dtype);
}

/// As dequantize(), for one row of a valid matrix and before the rounding to its type.
void dequantize_row(const MatrixView& matrix, int64_t row, std::span<double> values);

/// As dequantize(), for a valid matrix, into rows [N, K] that exist.
void dequantize_into(const MatrixView& matrix, const TensorView& result);

/// Calls `visit(begin, end)` for ranges that cover the rows of an [n, k] matrix, on as many threads
/// as pay off and OMP_NUM_THREADS allows. `visit` must not throw.
void parallel_rows(int64_t n, int64_t k, const std::function<void(int64_t, int64_t)>& visit);

}  // namespace sluice
