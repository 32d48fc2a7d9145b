#include "sluice/core/buffer.hpp"

#include "core/fail.hpp"

namespace sluice::detail {

TensorView Element::reinterpret(const TensorView& view) const {
  require(view.size_bytes() % size == 0, "buffer: expected a multiple of ", size,
          " bytes, got the ", view.size_bytes(), " of ", view);
  require(reinterpret_cast<uintptr_t>(view.data) % alignment == 0,
          "buffer: expected an address aligned to ", alignment, " bytes, got ", view.data);
  return view.reinterpret(storage(), shape(view.size_bytes() / size));
}

TensorView Element::flatten(const TensorView& view) const {
  require(view.is_set() && view.dtype == storage(), "buffer: expected ", storage(), ", got ", view);
  return reinterpret(view);
}

}  // namespace sluice::detail
