#include "runtime/operands.hpp"

#include "core/sizes.hpp"
#include "runtime/backend.hpp"

namespace sluice {

void require_device(const char* operand, Device actual, Device expected) {
  if (actual != expected) {
    fail(ErrorCode::ContextMismatch, operand, ": expected it on ", expected, ", got it on ",
         actual);
  }
}

void require_writable(const char* operand, const TensorView& view) {
  require(!view.read_only, operand, ": expected writable memory, got a read-only view");
}

void require_rows(const char* operand, const TensorView& view, Device device, int64_t alignment) {
  require_device(operand, view.device, device);
  require(view.strides.rank() == view.rank(), operand, ": expected a stride for each axis of ",
          view, ", got ", view.strides);
  if (view.size() == 0) return;
  require(view.data != nullptr, operand, ": expected memory, got a null pointer");
  const int last = view.rank() - 1;
  require(view.shape[last] == 1 || view.strides[last] == 1, operand,
          ": expected consecutive elements in a row, got strides ", view.strides);
  require(reinterpret_cast<uintptr_t>(view.data) % alignment == 0, operand,
          ": expected an address that is a multiple of ", alignment, ", got ", view.data);
  if (last == 0 || view.shape[0] == 1) return;
  require(view.strides[0] >= view.shape[1], operand, ": expected a row stride of at least ",
          view.shape[1], ", got ", view.strides[0]);
  const int64_t pitch = byte_size(view.dtype, view.strides[0]);
  require(pitch % alignment == 0, operand, ": expected a row stride that is a multiple of ",
          alignment, " bytes, got ", pitch);
  require(pitch < (int64_t{1} << 40), operand, ": expected a row stride under 2^40 bytes, got ",
          pitch);
}

void require_disjoint(const char* output_name, const TensorView& output, const char* input_name,
                      const TensorView& input) {
  require(!may_overlap(output, input), output_name,
          ": expected memory of its own, got memory that overlaps ", input_name);
}

void detail::fail_captured(const char* call) {
  fail(ErrorCode::InvalidCapture, call, " cannot be captured: call it before or after the capture");
}

void require_not_capturing(const char* call, const Stream& stream) {
  if (stream.is_capturing()) detail::fail_captured(call);
}

}  // namespace sluice
