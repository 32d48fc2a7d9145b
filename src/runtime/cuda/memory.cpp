#include "runtime/cuda/memory.hpp"

#include "core/fail.hpp"

namespace sluice::cuda {

Allocation::Allocation(std::shared_ptr<StreamState> home, std::shared_ptr<PoolState> pool,
                       int64_t bytes)
    : home_(std::move(home)), pool_(std::move(pool)) {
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
    return driver().cuMemAllocFromPoolAsync(&address_, bytes, pool_->raw(), stream);
  };
  const bool could_fit = bytes <= context.properties().memory_bytes;
  CUresult status = could_fit ? attempt() : CUDA_ERROR_OUT_OF_MEMORY;
  if (status == CUDA_ERROR_OUT_OF_MEMORY && could_fit) {
    context.releases().drain();
    SLUICE_CU(cuStreamSynchronize, context.service_stream());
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
  CUresult status = CUDA_ERROR_NOT_READY;
  if (guests_.streams().empty()) {
    home_->unless_capturing([&] { status = driver().cuMemFreeAsync(address_, home_->raw()); });
  }
  if (status == CUDA_SUCCESS) return;
  const ReleaseQueue::Payload memory(data(), [&context, pool = pool_](void* address) {
    const Housekeeping later(context.raw());
    driver().cuMemFreeAsync(reinterpret_cast<CUdeviceptr>(address), context.service_stream());
  });
  context.releases().add_after(home_, memory);
  for (const auto& guest : guests_.streams()) context.releases().add_after(guest, memory);
}

bool Allocation::orders_release_after(detail::StreamBackend& stream) {
  if (&stream == home_.get() || guests_.contains(stream)) return true;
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
PinnedAllocation::~PinnedAllocation() { context_.releases().add_blocking(std::move(memory_)); }

void PinnedAllocation::note_use(CUstream stream, std::shared_ptr<EventState> end) {
  const std::lock_guard lock(mutex_);
  last_uses_[stream] = std::move(end);
}

void PinnedAllocation::wait_until_idle() {
  std::unique_lock lock(mutex_);
  const auto uses = last_uses_;
  lock.unlock();
  for (const auto& [stream, end] : uses) end->synchronize();
  lock.lock();
  for (const auto& [stream, end] : uses) {
    std::erase_if(last_uses_,
                  [&, ended = end.get()](const auto& use) { return use.second.get() == ended; });
  }
}

}  // namespace sluice::cuda
