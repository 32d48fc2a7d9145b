#include "runtime/cuda/pool.hpp"

#include <limits>

#include "runtime/cuda/context.hpp"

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

}  // namespace sluice::cuda
