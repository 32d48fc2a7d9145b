#pragma once

// What DLPack does not say of PyTorch's tensors. PyTorch is reached only through objects that the
// caller has made, and is never imported.

#include "bindings.hpp"

namespace sluice::python::pytorch {

bool is_tensor(nb::handle object);

/// Refuses a tensor whose values are not those in its memory.
void require_materialized(nb::handle tensor, const char* operand);

/// An owner for `view` of a CUDA tensor, with which Sluice's work is like one of PyTorch's
/// operators on its current stream, `handle`: ordered with that stream, and no obstacle to reusing
/// the memory.
std::shared_ptr<Owner> lend(nb::handle tensor, const TensorView& view, void* handle);

}  // namespace sluice::python::pytorch
