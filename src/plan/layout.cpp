#include "plan/layout.hpp"

#include "core/fail.hpp"
#include "runtime/operands.hpp"

namespace sluice {
namespace {

bool has_distinct_elements(const TensorView& view) {
  for (int outer = 0; outer < view.rank(); ++outer) {
    int64_t inner_span = 1;
    for (int axis = 0; axis < view.rank(); ++axis) {
      if (axis != outer && view.strides[axis] <= view.strides[outer]) {
        inner_span += (view.shape[axis] - 1) * view.strides[axis];
      }
    }
    if (view.shape[outer] > 1 && view.strides[outer] < inner_span) return false;
  }
  return true;
}

}  // namespace

void check_layout(const OperandRow& row, const TensorView& view, Device device, bool is_written) {
  const char* name = row.name.c_str();
  const auto& [shape, strides] = std::tie(view.shape, view.strides);
  require_device(name, view.device, device);
  if (is_written) require_writable(name, view);
  require(strides.rank() == shape.rank(), name, ": expected a stride for each axis of ", view,
          ", got ", strides);
  if (std::ranges::count(shape, 0) > 0) return;
  const int64_t element = bit_width(view.dtype) / 8;
  const int64_t alignment = std::max(row.alignment, element);
  require(view.data != nullptr, name, ": expected memory, got a null pointer");
  require((reinterpret_cast<uintptr_t>(view.data) & (alignment - 1)) == 0, name,
          ": expected an address that is a multiple of ", alignment, ", got ", view.data);
  if (row.is_contiguous) {
    return require(view.is_contiguous(), name, ": expected no gaps, got strides ", strides);
  }
  const int last = shape.rank() - 1;
  require(last < 0 || shape[last] == 1 || strides[last] == 1, name,
          ": expected consecutive elements in a row, got strides ", strides);
  for (int axis = 0; axis < last; ++axis) {
    if (shape[axis] == 1) continue;
    const int64_t stride = strides[axis];
    const int64_t least = axis == last - 1 ? shape[last] : row.broadcasts ? 0 : 1;
    require(stride >= least, name, ": expected a stride of at least ", least, " on axis ", axis,
            ", got strides ", strides);
    require(stride < int64_t{1} << 36 && stride * element < int64_t{1} << 36 &&
                static_cast<double>(stride) * static_cast<double>(shape[axis]) < 0x1p48,
            name, ": expected strides under 2^36 bytes that span under 2^48 elements, got ", view,
            " with strides ", strides);
    require((stride * element & (alignment - 1)) == 0, name,
            ": expected strides that are multiples of ", alignment, " bytes, got ",
            stride * element);
  }
  require(!is_written || last < 2 || has_distinct_elements(view), name,
          ": expected elements that do not overlap, got ", view, " with strides ", strides);
}

bool is_same_view(const TensorView& first, const TensorView& second) {
  if (first.data != second.data || first.size() != second.size()) return false;
  for (int a = first.rank() - 1, b = second.rank() - 1; a >= 0 && b >= 0; --a, --b) {
    if (first.shape[a] > 1 && first.strides[a] != second.strides[b]) return false;
  }
  return true;
}

}  // namespace sluice
