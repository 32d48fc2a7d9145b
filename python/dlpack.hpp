#pragma once

#include "bindings.hpp"

namespace sluice::python {

/// A view of a TensorView, a PinnedBuffer, a DLPack tensor or its capsule, which it keeps alive.
/// Nothing is copied and no stream waits. Errors name `operand`.
TensorView import_tensor(nb::handle object, const char* operand);

inline TensorView view_of(const Tensor& tensor, const char* operand) {
  return import_tensor(tensor.object, operand);
}
inline TensorView view_of(const std::optional<Tensor>& tensor, const char* operand) {
  return tensor ? view_of(*tensor, operand) : TensorView{};
}
std::vector<TensorView> views_of(const std::vector<Tensor>& tensors, const char* operand);

/// Adds __dlpack__ and __dlpack_device__.
void def_dlpack_export(nb::class_<TensorView>& type);

}  // namespace sluice::python
