#include "runtime/cuda/context.hpp"

#include <array>

#include "core/fail.hpp"
#include "runtime/cuda/memory.hpp"
#include "runtime/cuda/stream.hpp"
#include "runtime/operands.hpp"

namespace sluice::cuda {
namespace {

/// All zero for memory that the driver does not know.
struct PointerAttributes {
  PointerAttributes(CUcontext context, const void* data) {
    const Housekeeping scope(context);
    std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                          CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    std::array<void*, attributes.size()> results{&type, &ordinal, &start, &size};
    const auto address = reinterpret_cast<CUdeviceptr>(data);
    SLUICE_CU(cuPointerGetAttributes, attributes.size(), attributes.data(), results.data(),
              address);
    if (type != 0) bytes_left = static_cast<int64_t>(start + size - address);
  }

  unsigned type = 0;
  int ordinal = 0;
  CUdeviceptr start = 0;
  size_t size = 0;
  int64_t bytes_left = 0;
};

}  // namespace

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
    : ContextBackend(Device::cuda(ordinal), device_properties(ordinal)),
      primary_(ordinal),
      pool_(std::make_shared<PoolState>(*this)) {
  const Housekeeping scope(raw());
  SLUICE_CU(cuStreamCreateWithPriority, service_stream_.out(), CU_STREAM_NON_BLOCKING, 0);
}

void ContextState::remember(const std::shared_ptr<StreamState>& stream) {
  std::erase_if(streams_, [](const auto& entry) { return entry.second.expired(); });
  streams_[stream->handle()] = stream;
}

std::vector<std::shared_ptr<StreamState>> ContextState::streams() {
  std::vector<std::shared_ptr<StreamState>> alive;
  const std::lock_guard lock(streams_mutex_);
  for (const auto& [handle, known] : streams_) {
    if (auto stream = known.lock()) alive.push_back(std::move(stream));
  }
  return alive;
}

std::shared_ptr<detail::StreamBackend> ContextState::create_stream(const StreamOptions& options) {
  auto stream = StreamState::create(*this, options.priority);
  const std::lock_guard lock(streams_mutex_);
  remember(stream);
  return stream;
}

std::shared_ptr<detail::StreamBackend> ContextState::wrap_stream(void* handle,
                                                                 std::shared_ptr<Owner> owner) {
  if (handle == CU_STREAM_PER_THREAD) {
    fail(ErrorCode::Unsupported,
         "handle: expected one stream, got the per-thread default, which is another stream on each "
         "thread");
  }
  auto* const stream = handle == CU_STREAM_LEGACY ? nullptr : static_cast<CUstream>(handle);
  if (stream != nullptr) {
    const Housekeeping scope(raw());
    CUcontext context = nullptr;
    SLUICE_CU(cuStreamGetCtx, stream, &context);
    if (context != raw()) {
      fail(ErrorCode::ContextMismatch, "handle: expected a stream of the primary context of ",
           device(), ", got one of another context");
    }
  }
  const std::lock_guard lock(streams_mutex_);
  auto state = streams_[stream].lock();
  if (!state) remember(state = std::make_shared<StreamState>(*this, stream, nullptr));
  state->adopt(owner);
  return state;
}

void ContextState::require_resident(const void* data, int64_t bytes) {
  const PointerAttributes memory(raw(), data);
  const Device actual =
      memory.type == CU_MEMORYTYPE_DEVICE ? Device::cuda(memory.ordinal) : Device::host();
  require_device("data", actual, device());
  require(bytes <= memory.bytes_left, "data: expected ", bytes,
          " bytes, got an allocation that ends after ", memory.bytes_left);
}

std::shared_ptr<detail::PoolBackend> ContextState::create_pool() {
  return std::make_shared<PoolState>(*this);
}

int64_t ContextState::free_memory_bytes() {
  const Housekeeping scope(raw());
  size_t free = 0;
  size_t total = 0;
  SLUICE_CU(cuMemGetInfo, &free, &total);
  return static_cast<int64_t>(free);
}

void ContextState::start_profiler() {
  const CurrentContext scope(raw());
  SLUICE_CU(cuProfilerStart);
}

void ContextState::stop_profiler() {
  const CurrentContext scope(raw());
  SLUICE_CU(cuProfilerStop);
}

detail::Memory ContextState::allocate_pinned(int64_t bytes) {
  // Or a program that waits only for events would never give pinned memory back.
  releases_.collect(ReleaseQueue::kMayBlock);
  auto owner = std::make_shared<PinnedAllocation>(*this, bytes);
  return {owner->data(), owner};
}

bool ContextState::is_pinned(const TensorView& view) {
  return dynamic_cast<const PinnedAllocation*>(view.owner.get()) != nullptr || view.size() == 0 ||
         PointerAttributes(raw(), view.data).type != 0;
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
