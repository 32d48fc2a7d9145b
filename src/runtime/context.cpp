#include "sluice/runtime/context.hpp"

#include <nvtx3/nvToolsExt.h>

#include "core/fail.hpp"
#include "runtime/cuda/context.hpp"
#include "runtime/host.hpp"
#include "sluice/runtime/profiler.hpp"

namespace sluice {

Context Context::cuda(int ordinal) { return Context(cuda::ContextState::of(ordinal)); }

Context Context::host() { return Context(host::context()); }

Device Context::device() const { return backend_->device(); }

const DeviceProperties& Context::properties() const { return backend_->properties(); }

Stream Context::create_stream(const StreamOptions& options) const {
  return backend_->create_stream(options)->for_user();
}

Stream Context::wrap_stream(void* handle, std::shared_ptr<Owner> owner) const {
  return backend_->wrap_stream(handle, std::move(owner))->for_user();
}

TensorView Context::wrap_memory(void* data, DType dtype, const Dims& shape,
                                std::shared_ptr<Owner> owner) const {
  TensorView view = TensorView::contiguous(data, dtype, shape, device(), std::move(owner));
  if (view.size() == 0) return view;
  require(data != nullptr, "data: expected memory, got a null pointer");
  require(reinterpret_cast<uintptr_t>(data) % byte_size(dtype, 1) == 0,
          "data: expected an address aligned for ", dtype, ", got ", data);
  backend_->require_resident(data, view.size_bytes());
  return view;
}

MemoryPool Context::memory_pool() const { return MemoryPool(backend_->default_pool()); }

MemoryPool Context::create_memory_pool() const { return MemoryPool(backend_->create_pool()); }

int64_t Context::free_memory_bytes() const { return backend_->free_memory_bytes(); }

PinnedBuffer Context::allocate_pinned(DType dtype, const Dims& shape) const {
  auto [data, owner] = backend_->allocate_pinned(byte_size(dtype, element_count(shape)));
  return PinnedBuffer(TensorView::contiguous(data, dtype, shape, Device::host(), std::move(owner)));
}

void Context::synchronize() const {
  backend_->synchronize();
  backend_->faults().raise(std::nullopt);
}

void Context::start_profiler() const { backend_->start_profiler(); }

void Context::stop_profiler() const { backend_->stop_profiler(); }

void MemoryPool::set_release_threshold(int64_t bytes) const {
  require(bytes >= 0, "bytes: expected 0 or more, got ", bytes);
  backend().set_release_threshold(bytes);
}

void MemoryPool::trim(int64_t keep_bytes) const {
  require(keep_bytes >= 0, "keep_bytes: expected 0 or more, got ", keep_bytes);
  backend().trim(keep_bytes);
}

PoolStatistics MemoryPool::statistics() const { return backend().statistics(); }

std::span<std::byte> PinnedBuffer::wait_for_bytes() const {
  static_cast<detail::PinnedOwner&>(*view_.owner).wait_and_raise();
  return {static_cast<std::byte*>(view_.data), static_cast<size_t>(view_.size_bytes())};
}

ProfilerRange::ProfilerRange(const char* name) { nvtxRangePushA(name); }

ProfilerRange::~ProfilerRange() { nvtxRangePop(); }

}  // namespace sluice
