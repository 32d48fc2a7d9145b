#include "runtime/cuda/memory.hpp"

#include "core/fail.hpp"

namespace sluice::cuda {

Allocation::Allocation(std::shared_ptr<StreamState> home, int64_t bytes) : home_(std::move(home)) {
  ContextState& context = home_->state();
  const Housekeeping scope(context.raw());
  context.releases().collect(ReleaseQueue::kNeverBlock);
  try {
    if (home_->is_capturing()) {
      // A captured allocation would belong to the graph, and could not outlive it.
      take_from_pool(context.service_stream(), bytes);
      SLUICE_CU(cuStreamSynchronize, context.service_stream());
    } else {
      take_from_pool(home_->raw(), bytes);
      ready_ = std::make_unique<EventState>(context, home_->raw());
    }
  } catch (...) {
    if (address_ != 0) release();
    throw;
  }
}

Allocation::~Allocation() { release(); }

void Allocation::take_from_pool(CUstream stream, int64_t bytes) {
  ContextState& context = home_->state();
  const auto attempt = [&] {
    return driver().cuMemAllocFromPoolAsync(&address_, bytes, context.pool(), stream);
  };
  CUresult status = attempt();
  if (status == CUDA_ERROR_OUT_OF_MEMORY) {
    context.releases().drain();
    status = attempt();
  }
  if (status == CUDA_ERROR_OUT_OF_MEMORY) {
    fail(ErrorCode::OutOfMemory, "out of memory on ", context.device(), ": could not allocate ",
         bytes, " of its ", context.properties().memory_bytes,
         " bytes; drop buffers and graphs, or ask for less");
  }
  check(status, "cuMemAllocFromPoolAsync");
}

void Allocation::release() noexcept {
  ContextState& context = home_->state();
  const Housekeeping scope(context.raw());
  auto streams = guests_.take();
  CUresult status = CUDA_ERROR_NOT_READY;
  if (streams.empty()) {
    home_->unless_capturing([&] { status = driver().cuMemFreeAsync(address_, home_->raw()); });
  }
  if (status == CUDA_SUCCESS) return;
  streams.push_back(home_);
  const auto free_later = [&context](void* memory) {
    const Housekeeping later(context.raw());
    driver().cuMemFreeAsync(reinterpret_cast<CUdeviceptr>(memory), context.service_stream());
  };
  context.releases().add({.streams = std::move(streams), .payload = {data(), free_later}});
}

bool Allocation::orders_release_after(detail::StreamBackend& stream) {
  if (stream.handle() == home_->handle() || guests_.contains(stream)) return true;
  const bool capturing = stream.is_capturing();
  if (ready_ && !ready_->is_done()) {
    SLUICE_CU(cuStreamWaitEvent, static_cast<CUstream>(stream.handle()), ready_->raw(),
              capturing ? CU_EVENT_WAIT_EXTERNAL : CU_EVENT_WAIT_DEFAULT);
  }
  if (!capturing) guests_.insert(stream);
  return true;
}

PinnedAllocation::PinnedAllocation(ContextState& context, int64_t bytes)
    : context_(context), memory_(std::make_shared<HostMemory>(context.raw())) {
  const Housekeeping scope(context.raw());
  if (bytes > 0) SLUICE_CU(cuMemHostAlloc, memory_->out(), bytes, CU_MEMHOSTALLOC_PORTABLE);
}

// Streams and graphs have let go, so no work uses it; but freeing it waits for the device.
PinnedAllocation::~PinnedAllocation() {
  context_.releases().add({.payload = std::move(memory_), .blocks = true});
}

void PinnedAllocation::note_use(CUstream stream, std::shared_ptr<EventState> end) {
  const std::lock_guard lock(mutex_);
  last_uses_[stream] = std::move(end);
}

void PinnedAllocation::wait_until_idle() {
  const std::lock_guard lock(mutex_);
  for (const auto& [stream, end] : last_uses_) end->synchronize();
  last_uses_.clear();
}

}  // namespace sluice::cuda
