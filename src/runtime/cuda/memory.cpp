#include "runtime/cuda/memory.hpp"

#include <limits>

#include "core/fail.hpp"

namespace sluice::cuda {

PoolState::PoolState(ContextState& context)
    : PoolBackend(context.device()), context_(context), pool_(context.raw()) {
  const Housekeeping scope(context.raw());
  const CUmemPoolProps properties{
      .allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
      .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device.ordinal},
  };
  SLUICE_CU(cuMemPoolCreate, pool_.out(), &properties);
  // The default of 0 gives all free memory back at every synchronisation.
  set_release_threshold(std::numeric_limits<int64_t>::max());
}

void PoolState::set_release_threshold(int64_t bytes) {
  const Housekeeping scope(context_.raw());
  cuuint64_t threshold = bytes;
  SLUICE_CU(cuMemPoolSetAttribute, raw(), CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold);
}

void PoolState::trim(int64_t keep_bytes) {
  const Housekeeping scope(context_.raw());
  while (context_.releases().collect(ReleaseQueue::kNeverBlock)) {
  }
  SLUICE_CU(cuStreamSynchronize, context_.service_stream());
  SLUICE_CU(cuMemPoolTrimTo, raw(), keep_bytes);
}

PoolStatistics PoolState::statistics() {
  const Housekeeping scope(context_.raw());
  const auto attribute = [&](CUmemPool_attribute which) {
    cuuint64_t value = 0;
    SLUICE_CU(cuMemPoolGetAttribute, raw(), which, &value);
    return static_cast<int64_t>(value);
  };
  return {.used_bytes = attribute(CU_MEMPOOL_ATTR_USED_MEM_CURRENT),
          .reserved_bytes = attribute(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT),
          .peak_used_bytes = attribute(CU_MEMPOOL_ATTR_USED_MEM_HIGH),
          .peak_reserved_bytes = attribute(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)};
}

Allocation::Allocation(std::shared_ptr<StreamState> home, std::shared_ptr<PoolState> pool,
                       int64_t bytes, detail::Contents contents)
    : home_(std::move(home)), pool_(std::move(pool)) {
  ContextState& context = home_->state();
  const Housekeeping scope(context.raw());
  context.releases().collect(ReleaseQueue::kNeverBlock);
  try {
    const bool could_fit = bytes <= context.properties().memory_bytes;
    if (could_fit && take_from_pool(bytes, contents)) return;
    if (could_fit) {
      context.releases().drain();
      SLUICE_CU(cuStreamSynchronize, context.service_stream());
      if (take_from_pool(bytes, contents)) return;
    }
    fail(ErrorCode::OutOfMemory, "out of memory on ", context.device(), ": could not allocate ",
         bytes, " of its ", context.properties().memory_bytes,
         " bytes; drop buffers and graphs, or ask for less");
  } catch (...) {
    if (address_ != 0) release();
    throw;
  }
}

Allocation::~Allocation() { release(); }

bool Allocation::take_from_pool(int64_t bytes, detail::Contents contents) {
  ContextState& context = home_->state();
  const auto take_on = [&](CUstream stream) {
    const CUresult status =
        driver().cuMemAllocFromPoolAsync(&address_, bytes, pool_->raw(), stream);
    if (status == CUDA_ERROR_OUT_OF_MEMORY) return false;
    check(status, "cuMemAllocFromPoolAsync");
    if (!contents) return true;
    SLUICE_CU(cuMemsetD8Async, address_, 0, bytes, stream);
    for (size_t i = 0; i < contents->size(); ++i) {
      const uint32_t word = (*contents)[i];
      if (word != 0) SLUICE_CU(cuMemsetD32Async, address_ + 4 * i, word, 1, stream);
    }
    return true;
  };
  const auto take_in_order = [&] {
    if (take_on(home_->raw())) mark_ready();
  };
  if (home_->unless_capturing(take_in_order)) return ready_ != nullptr;
  // A captured allocation would belong to the graph, and could not outlive it.
  if (!take_on(context.service_stream())) return false;
  SLUICE_CU(cuStreamSynchronize, context.service_stream());
  return true;
}

void Allocation::mark_ready() {
  ready_ = std::make_unique<EventState>(home_->state(), home_->raw());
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

std::vector<std::shared_ptr<StreamState>> Allocation::users() {
  auto streams = guests_.copy();
  streams.push_back(home_);
  return streams;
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

void PinnedAllocation::note_replays(CUstream stream, const std::shared_ptr<EventState>& end) {
  const std::lock_guard lock(mutex_);
  std::erase_if(replays_, [](const auto& replay) { return replay.second.expired(); });
  replays_.emplace_back(stream, end);
}

std::vector<void*> PinnedAllocation::wait_until_idle() {
  std::unique_lock lock(mutex_);
  std::vector<std::pair<CUstream, std::shared_ptr<EventState>>> uses(last_uses_.begin(),
                                                                     last_uses_.end());
  for (const auto& [stream, replay] : replays_) {
    if (auto end = replay.lock()) uses.emplace_back(stream, std::move(end));
  }
  lock.unlock();
  for (const auto& [stream, end] : uses) end->synchronize();
  lock.lock();
  std::vector<void*> streams;
  for (const auto& [stream, end] : uses) {
    streams.push_back(stream);
    std::erase_if(last_uses_,
                  [&, ended = end.get()](const auto& use) { return use.second.get() == ended; });
  }
  return streams;
}

}  // namespace sluice::cuda
