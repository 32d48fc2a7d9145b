#include "ops/attention/heads.hpp"

#include <cmath>

#include "core/sizes.hpp"
#include "runtime/operands.hpp"

namespace sluice {
namespace {

Dims after_first(const Dims& dims) { return Dims(std::span(dims.begin() + 1, dims.end())); }

uintptr_t address_of(const TensorView& view) { return reinterpret_cast<uintptr_t>(view.data); }

}  // namespace

void require_range(const char* field, int64_t value, int64_t least, int64_t most) {
  require(value >= least && value <= most, field, ": expected ", least, " to ", most, ", got ",
          value);
}

void require_scale(const char* name, float scale) {
  require(scale >= 0x1p-40F && scale <= 0x1p40F, name, ": expected 2^-40 to 2^40, got ", scale);
}

void require_attention_types(DType dtype, std::optional<DType> cache) {
  require(dtype == DType::BF16 || dtype == DType::F16, "dtype: expected bf16 or f16, got ", dtype);
  const DType stored = cache.value_or(dtype);
  require(stored == dtype || stored == DType::E4M3, "cache: expected ", dtype, " or e4m3, got ",
          stored);
}

void require_heads(const char* operand, const TensorView& view, DType dtype, const Dims& rest,
                   Device device) {
  if (view.dtype != dtype || view.rank() != rest.rank() + 1 || after_first(view.shape) != rest) {
    fail(ErrorCode::InvalidArgument, operand, ": expected ", dtype, "[any, ",
         concat(rest).substr(1), ", got ", view.is_set() ? concat(view) : "none");
  }
  require_device(operand, view.device, device);
  require(view.strides.rank() == view.rank(), operand, ": expected a stride for each axis of ",
          view, ", got ", view.strides);
  require(view.shape[0] >= 0 && view.shape[0] < 1 << 30, operand,
          ": expected a first extent under 2^30, got ", view);
  if (view.shape[0] == 0) return;
  require(view.data != nullptr && address_of(view) % kInputAlignment == 0, operand,
          ": expected an address that is a multiple of 16, got ", view.data);
  require(view.strides[rest.rank()] == 1, operand,
          ": expected consecutive elements in a head, got strides ", view.strides);
  for (int axis = 0; axis < rest.rank(); ++axis) {
    if (view.shape[axis] == 1) continue;
    const int64_t stride = view.strides[axis];
    require(stride > 0 && stride < int64_t{1} << 35 && pitch_of(view, axis) % kInputAlignment == 0,
            operand, ": expected strides of a positive multiple of 16 bytes, under 2^35, got ",
            view.strides);
    require(checked_mul(view.shape[axis], stride) < int64_t{1} << 48, operand,
            ": expected it to span under 2^48 elements, got ", view, " with strides ",
            view.strides);
  }
}

void require_output(const char* operand, const TensorView& view) {
  require_writable(operand, view);
  if (view.size() == 0) return;
  for (int outer = 0; outer < view.rank(); ++outer) {
    int64_t inner_span = 1;
    for (int axis = 0; axis < view.rank(); ++axis) {
      if (axis != outer && view.strides[axis] <= view.strides[outer]) {
        inner_span += (view.shape[axis] - 1) * view.strides[axis];
      }
    }
    require(view.shape[outer] == 1 || view.strides[outer] >= inner_span, operand,
            ": expected heads that do not overlap, got strides ", view.strides, " for ", view);
  }
}

}  // namespace sluice
