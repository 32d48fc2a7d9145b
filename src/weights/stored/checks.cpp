#include "weights/stored/checks.hpp"

#include "formats/matrix_parts.hpp"
#include "runtime/operands.hpp"
#include "weights/pack/packed_state.hpp"

namespace sluice {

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

}  // namespace sluice
