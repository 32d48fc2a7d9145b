#include "runtime/cuda/context.hpp"

#include <limits>
#include <map>
#include <mutex>

#include "core/fail.hpp"
#include "runtime/cuda/memory.hpp"
#include "runtime/cuda/stream.hpp"

namespace sluice::cuda {

ContextState::Primary::Primary(int ordinal) {
  SLUICE_CU(cuDeviceGet, &device, ordinal);
  SLUICE_CU(cuDevicePrimaryCtxRetain, &context, device);
}

ContextState::Primary::~Primary() { driver().cuDevicePrimaryCtxRelease(device); }

ContextState& ContextState::of(int ordinal) {
  static auto* const mutex = new std::mutex;
  static auto* const contexts = new std::map<int, ContextState*>;
  const std::lock_guard lock(*mutex);
  if (const auto found = contexts->find(ordinal); found != contexts->end()) return *found->second;
  return *contexts->emplace(ordinal, new ContextState(ordinal)).first->second;
}

ContextState::ContextState(int ordinal)
    : ContextBackend(Device::cuda(ordinal), device_properties(ordinal)), primary_(ordinal) {
  const Housekeeping scope(raw());
  const CUmemPoolProps pool_properties{
      .allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
      .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal},
  };
  SLUICE_CU(cuMemPoolCreate, pool_.out(), &pool_properties);
  // The default of 0 gives all free memory back at every synchronisation.
  cuuint64_t threshold = std::numeric_limits<cuuint64_t>::max();
  SLUICE_CU(cuMemPoolSetAttribute, pool(), CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold);
  SLUICE_CU(cuStreamCreateWithPriority, service_stream_.out(), CU_STREAM_NON_BLOCKING, 0);
}

std::shared_ptr<detail::StreamBackend> ContextState::create_stream() {
  return StreamState::create(*this);
}

detail::Memory ContextState::allocate_pinned(int64_t bytes) {
  auto owner = std::make_shared<PinnedAllocation>(*this, bytes);
  return {owner->data(), owner};
}

bool ContextState::is_pinned(const TensorView& view) {
  if (dynamic_cast<const PinnedAllocation*>(view.owner.get()) != nullptr) return true;
  const CurrentContext scope(raw());
  CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  unsigned type = 0;
  void* result = &type;
  SLUICE_CU(cuPointerGetAttributes, 1, &attribute, &result,
            reinterpret_cast<CUdeviceptr>(view.data));
  return type != 0;
}

void ContextState::synchronize() {
  if (releases_.captures_in_progress > 0) {
    fail(ErrorCode::InvalidCapture, "Context::synchronize cannot be called during a capture");
  }
  const CurrentContext scope(raw());
  // Releasing one thing, such as a graph, can queue the release of others.
  do {
    SLUICE_CU(cuCtxSynchronize);
  } while (releases_.collect(ReleaseQueue::kMayBlock));
}

}  // namespace sluice::cuda
