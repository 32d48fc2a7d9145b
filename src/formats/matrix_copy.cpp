#include "formats/matrix_copy.hpp"

#include "formats/host_matrix.hpp"

namespace sluice {
namespace {

template <int64_t kWidth>
void copy_strided_rows(const TensorView& to, const TensorView& from, int64_t begin, int64_t end) {
  // A transposed side's cache lines then serve the next rows too.
  constexpr int64_t kStripColumns = 64;
  const int64_t to_step = kWidth * to.strides[1];
  const int64_t from_step = kWidth * from.strides[1];
  for (int64_t first = 0; first < to.shape[1]; first += kStripColumns) {
    const int64_t last = std::min(first + kStripColumns, to.shape[1]);
    for (int64_t row = begin; row < end; ++row) {
      uint8_t* target = static_cast<uint8_t*>(to.data) + kWidth * row * to.strides[0];
      const uint8_t* origin = static_cast<uint8_t*>(from.data) + kWidth * row * from.strides[0];
      for (int64_t i = first; i < last; ++i) {
        std::memcpy(target + i * to_step, origin + i * from_step, kWidth);
      }
    }
  }
}

}  // namespace

TensorView swap_axes(TensorView matrix) {
  std::swap(matrix.shape[0], matrix.shape[1]);
  std::swap(matrix.strides[0], matrix.strides[1]);
  return matrix;
}

void copy_matrix(const TensorView& to, const TensorView& from) {
  const int bits = bit_width(to.dtype);
  const auto copy = bits == 32   ? copy_strided_rows<4>
                    : bits == 16 ? copy_strided_rows<2>
                                 : copy_strided_rows<1>;
  parallel_rows(to.shape[0], to.shape[1],
                [&](int64_t begin, int64_t end) { copy(to, from, begin, end); });
}

TensorView contiguous_copy(const TensorView& matrix) {
  TensorView result = allocate_host_tensor(matrix.dtype, matrix.shape);
  copy_matrix(result, matrix);
  return result;
}

}  // namespace sluice
