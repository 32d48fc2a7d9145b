#include "sluice/core/tensor.hpp"

#include <ostream>

#include "core/fail.hpp"
#include "core/sizes.hpp"
#include "sluice/core/buffer.hpp"

namespace sluice {

Dims::Dims(std::span<const int64_t> values) : rank_(static_cast<int>(values.size())) {
  require(values.size() <= kMaxRank, "shape: expected at most ", kMaxRank, " axes, got ",
          values.size());
  std::copy(values.begin(), values.end(), values_.begin());
}

int64_t element_count(const Dims& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) {
    require(extent >= 0, "shape: expected no negative extent, got ", shape);
    count = checked_mul(count, extent);
  }
  return count;
}

TensorView TensorView::contiguous(void* data, DType dtype, const Dims& shape, Device device,
                                  std::shared_ptr<Owner> owner) {
  byte_size(dtype, element_count(shape));  // Refuses negative and overflowing shapes.
  Dims strides = shape;
  int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride = checked_mul(stride, shape[axis]);
  }
  return {data, dtype, shape, strides, device, std::move(owner)};
}

TensorView TensorView::contiguous(const void* data, DType dtype, const Dims& shape, Device device,
                                  std::shared_ptr<Owner> owner) {
  TensorView view = contiguous(const_cast<void*>(data), dtype, shape, device, std::move(owner));
  view.read_only = true;
  return view;
}

bool TensorView::is_contiguous() const {
  if (strides.rank() != rank()) return false;
  if (size() == 0) return true;
  int64_t expected = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

TensorView TensorView::slice(int axis, int64_t begin, int64_t end) const {
  require(axis >= 0 && axis < rank(), "slice: expected an axis of ", *this, ", got ", axis);
  require(0 <= begin && begin <= end && end <= shape[axis], "slice: expected a range within [0, ",
          shape[axis], "], got [", begin, ", ", end, ")");
  const int64_t offset_bits = checked_mul(checked_mul(begin, strides[axis]), bit_width(dtype));
  require(offset_bits % 8 == 0, "slice: expected a start on a whole byte, got index ", begin,
          " of ", *this);
  TensorView part = *this;
  part.shape[axis] = end - begin;
  if (data != nullptr) part.data = static_cast<std::byte*>(data) + offset_bits / 8;
  return part;
}

TensorView TensorView::reinterpret(DType new_dtype, const Dims& new_shape) const {
  require(is_contiguous(), "reinterpret: expected a contiguous view, got strides ", strides, " on ",
          *this);
  TensorView view = contiguous(data, new_dtype, new_shape, device, owner);
  require(view.size_bytes() == size_bytes(), "reinterpret: expected the ", size_bytes(),
          " bytes of ", *this, ", got ", view, " of ", view.size_bytes());
  const bool widens = bit_width(new_dtype) > bit_width(dtype);
  require(!widens || reinterpret_cast<uintptr_t>(data) % byte_size(new_dtype, 1) == 0,
          "reinterpret: expected an address aligned for ", new_dtype, ", got ", data);
  view.read_only = read_only;
  return view;
}

std::ostream& operator<<(std::ostream& out, Device device) {
  return device.is_host() ? out << "host" : out << "cuda:" << device.ordinal;
}

std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  out << '[';
  for (int axis = 0; axis < dims.rank(); ++axis) out << (axis > 0 ? ", " : "") << dims[axis];
  return out << ']';
}

std::ostream& operator<<(std::ostream& out, const TensorView& view) {
  return view.is_set() ? out << view.dtype << view.shape : out << "nothing";
}

TensorView detail::Element::reinterpret(const TensorView& view) const {
  require(view.size_bytes() % size == 0, "buffer: expected a multiple of ", size,
          " bytes, got the ", view.size_bytes(), " of ", view);
  require(reinterpret_cast<uintptr_t>(view.data) % alignment == 0,
          "buffer: expected an address aligned to ", alignment, " bytes, got ", view.data);
  return view.reinterpret(storage(), shape(view.size_bytes() / size));
}

TensorView detail::Element::flatten(const TensorView& view) const {
  require(view.is_set() && view.dtype == storage(), "buffer: expected ", storage(), ", got ", view);
  return reinterpret(view);
}

}  // namespace sluice
