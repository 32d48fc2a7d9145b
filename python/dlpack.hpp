#pragma once

#include "bindings.hpp"
#include "sluice/runtime/stream.hpp"

namespace sluice::python {

/// A view of a TensorView, a PinnedBuffer, a DLPack tensor or its capsule, with no copy. Work on it
/// waits for its producer's, and its memory outlasts that work. `stream` is the one that will use
/// it, if that is known. Errors name `operand`.
TensorView import_tensor(nb::handle object, const char* operand, const Stream* stream = nullptr);

/// The same with no owner, and with nothing ordered.
TensorView borrow_tensor(nb::handle object, const char* operand);

inline TensorView view_of(const Tensor& tensor, const char* operand,
                          const Stream* stream = nullptr) {
  return import_tensor(tensor.object, operand, stream);
}
inline TensorView view_of(const std::optional<Tensor>& tensor, const char* operand,
                          const Stream* stream = nullptr) {
  return tensor ? view_of(*tensor, operand, stream) : TensorView{};
}
std::vector<TensorView> views_of(const std::vector<Tensor>& tensors, const char* operand,
                                 const Stream* stream = nullptr);

/// The stream that DLPack's number names. The legacy default stream stands in for the per-thread
/// one, as each of the two waits for the other.
Stream dlpack_stream(Device device, intptr_t number);

/// Adds __dlpack__ and __dlpack_device__.
void def_dlpack_export(nb::class_<TensorView>& type);

}  // namespace sluice::python
