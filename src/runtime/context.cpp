#include "sluice/runtime/context.hpp"

#include "runtime/cuda/context.hpp"
#include "runtime/host.hpp"

namespace sluice {

Context Context::cuda(int ordinal) { return Context(cuda::ContextState::of(ordinal)); }

Context Context::host() { return Context(host::context()); }

Device Context::device() const { return backend_->device(); }

const DeviceProperties& Context::properties() const { return backend_->properties(); }

Stream Context::create_stream() const { return Stream(backend_->create_stream()); }

PinnedBuffer Context::allocate_pinned(DType dtype, const Dims& shape) const {
  auto [data, owner] = backend_->allocate_pinned(byte_size(dtype, element_count(shape)));
  return PinnedBuffer(TensorView::contiguous(data, dtype, shape, Device::host(), std::move(owner)));
}

void Context::synchronize() const { backend_->synchronize(); }

std::span<std::byte> PinnedBuffer::wait_for_bytes() const {
  static_cast<detail::PinnedOwner&>(*view_.owner).wait_until_idle();
  return {static_cast<std::byte*>(view_.data), static_cast<size_t>(view_.size_bytes())};
}

}  // namespace sluice
