#include "runtime/operands.hpp"

#include "core/sizes.hpp"
#include "runtime/backend.hpp"
#include "runtime/overlap.hpp"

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

void require_tensor(const char* operand, const TensorView& view, DType dtype, const Dims& shape,
                    Device device) {
  require(view.is_set(), operand, ": expected ", dtype, shape, ", got none");
  require(view.dtype == dtype && view.shape == shape, operand, ": expected ", dtype, shape,
          ", got ", view);
  require_rows(operand, view, device, byte_size(dtype, 1));
}

void require_tensor(const char* operand, const TensorView& view, std::pair<DType, DType> dtypes,
                    const Dims& shape, Device device) {
  const auto [first, second] = dtypes;
  require(!view.is_set() || view.dtype == first || view.dtype == second, operand, ": expected ",
          first, " or ", second, shape, ", got ", view);
  require_tensor(operand, view, view.is_set() ? view.dtype : first, shape, device);
}

void require_disjoint(const char* output_name, const TensorView& output, const char* input_name,
                      const TensorView& input) {
  require(!may_overlap(output, input), output_name,
          ": expected memory of its own, got memory that overlaps ", input_name);
}

void require_same_or_disjoint(const char* output_name, const TensorView& output,
                              const char* input_name, const TensorView& input) {
  if (input.data != output.data || (output.shape[0] > 1 && input.strides[0] != output.strides[0])) {
    require_disjoint(output_name, output, input_name, input);
  }
}

void require_contiguous(const char* operand, const TensorView& view,
                        std::initializer_list<DType> dtypes, const Dims& shape, Device device) {
  if (!view.is_set() || view.shape != shape || std::ranges::count(dtypes, view.dtype) == 0) {
    std::string names;
    for (const DType& dtype : dtypes) {
      names += concat(names.empty() ? "" : &dtype + 1 == dtypes.end() ? " or " : ", ", dtype);
    }
    fail(ErrorCode::InvalidArgument, operand, ": expected ", names, shape, ", got ",
         view.is_set() ? concat(view) : "none");
  }
  require(view.is_contiguous(), operand, ": expected no gaps, got strides ", view.strides);
  require_rows(operand, view.reshape({view.size()}), device, byte_size(view.dtype, 1));
}

void require_plan_stream(const Stream& own, const Stream& given) {
  if (given != own) {
    require_device("stream", given.device(), own.device());
    if (!given.is_capturing()) {
      fail(ErrorCode::StreamMismatch, "stream: expected the plan's own (", own.native_handle(),
           ") or a capturing one, got ", given.native_handle());
    }
  }
  given.backend().context().faults().raise_if_rung(given.native_handle());
}

void detail::fail_captured(const char* call) {
  fail(ErrorCode::InvalidCapture, call, " cannot be captured: call it before or after the capture");
}

void require_not_capturing(const char* call, const Stream& stream) {
  if (stream.is_capturing()) detail::fail_captured(call);
}

}  // namespace sluice
