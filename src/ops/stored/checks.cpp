#include "ops/stored/checks.hpp"

#include "formats/matrix_parts.hpp"
#include "ops/pack/packed_state.hpp"
#include "runtime/operands.hpp"

namespace sluice {
namespace {

/// The view itself if it has rows, or else all the memory between its ends.
TensorView footprint(const TensorView& view) {
  if (view.is_contiguous() || (view.rank() == 2 && view.strides[1] == 1)) return view;
  int64_t elements = 1;
  for (int axis = 0; axis < view.rank(); ++axis) {
    elements = checked_add(elements, checked_mul(view.shape[axis] - 1, view.strides[axis]));
  }
  return TensorView::contiguous(view.data, view.dtype, {elements}, view.device);
}

}  // namespace

void require_matrix(const char* operand, const MatrixView& matrix, WeightFormat format,
                    Device device) {
  require(matrix.format == format, operand, ": expected ", format, ", got ", matrix.format);
  try {
    validate(matrix);
    for_each_part(matrix, [&](const char* name, const TensorView& part) {
      const bool by_value = &part == &matrix.global_scale && part.device.is_host();
      if (!by_value) require_device(name, part.device, device);
    });
  } catch (const Error& error) {
    fail(error.code(), operand, ".", error.what());
  }
  require(matrix.n() <= kMaxExtent && matrix.k() <= kMaxExtent, operand,
          ": expected at most 2^30 rows and columns, got ", Dims{matrix.n(), matrix.k()});
}

void require_apart(const char* output_name, const TensorView& output, const char* input_name,
                   const TensorView& input) {
  require_disjoint(output_name, footprint(output), input_name, footprint(input));
}

}  // namespace sluice
