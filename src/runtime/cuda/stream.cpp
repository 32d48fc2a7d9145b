#include "runtime/cuda/stream.hpp"

#include <bit>

#include "core/fail.hpp"
#include "runtime/cuda/graph.hpp"
#include "runtime/cuda/memory.hpp"
#include "runtime/cuda/submission.hpp"

namespace sluice::cuda {
namespace {

CUdeviceptr address(const detail::Rows& rows) { return reinterpret_cast<CUdeviceptr>(rows.data); }

/// With the driver's two calls for one width of element, which take the pattern's low bits.
void set_rows(auto linear, auto pitched, int element_bytes, const detail::Rows& rows,
              uint64_t pattern, CUstream stream) {
  const size_t width = rows.bytes / element_bytes;
  check(rows.count == 1 ? linear(address(rows), pattern, width, stream)
                        : pitched(address(rows), rows.pitch, pattern, width, rows.count, stream),
        "cuMemset");
}

CUstreamCaptureMode driver_mode(CaptureMode mode) {
  switch (mode) {
    case CaptureMode::ThreadLocal: return CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    case CaptureMode::Global: return CU_STREAM_CAPTURE_MODE_GLOBAL;
    case CaptureMode::Relaxed: return CU_STREAM_CAPTURE_MODE_RELAXED;
  }
  fail(ErrorCode::InvalidArgument, "mode: expected a CaptureMode, got ", static_cast<int>(mode));
}

}  // namespace

std::shared_ptr<StreamState> StreamState::create(ContextState& context, int priority) {
  const Housekeeping scope(context.raw());
  auto stream = std::make_shared<Unique<CUstream, &Driver::cuStreamDestroy>>(context.raw());
  SLUICE_CU(cuStreamCreateWithPriority, stream->out(), CU_STREAM_NON_BLOCKING, priority);
  return std::make_shared<StreamState>(context, stream->get(), stream);
}

std::shared_ptr<Workspace> StreamState::workspace() {
  const std::lock_guard lock(workspace_mutex_);
  auto workspace = workspace_.lock();
  if (!workspace) workspace_ = workspace = std::make_shared<Workspace>(shared(), false);
  return workspace;
}

void StreamState::share_workspace(StreamBackend& owner) {
  const CurrentContext scope(state().raw());
  if (const auto recording = Recording::of(*this)) {
    recording->share_workspace(*this, static_cast<StreamState&>(owner).workspace());
  }
}

void StreamState::adopt(const std::shared_ptr<Owner>& owner) {
  if (!keep_alive_) keep_alive_ = owner;
}

bool StreamState::is_retired() {
  if (!is_ours_ || has_users()) return false;
  const Housekeeping scope(state().raw());
  bool idle = false;
  unless_capturing([&] { idle = driver().cuStreamQuery(raw()) == CUDA_SUCCESS; });
  return idle;
}

int StreamState::priority() {
  const Housekeeping scope(state().raw());
  int priority = 0;
  SLUICE_CU(cuStreamGetPriority, raw(), &priority);
  return priority;
}

detail::Memory StreamState::allocate(int64_t bytes,
                                     const std::shared_ptr<detail::PoolBackend>& pool,
                                     detail::Contents contents) {
  auto owner = std::make_shared<Allocation>(shared(), std::static_pointer_cast<PoolState>(pool),
                                            bytes, contents);
  return {owner->data(), owner};
}

void StreamState::copy(const TensorView& destination, detail::Rows to, const TensorView& source,
                       detail::Rows from) {
  Submission submission(*this);
  submission.use(destination.owner);
  submission.use(source.owner);
  if (to.count == 1) return SLUICE_CU(cuMemcpyAsync, address(to), address(from), to.bytes, raw());
  const CUDA_MEMCPY2D copy{
      .srcMemoryType = CU_MEMORYTYPE_UNIFIED,
      .srcDevice = address(from),
      .srcPitch = static_cast<size_t>(from.pitch),
      .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
      .dstDevice = address(to),
      .dstPitch = static_cast<size_t>(to.pitch),
      .WidthInBytes = static_cast<size_t>(to.bytes),
      .Height = static_cast<size_t>(to.count),
  };
  SLUICE_CU(cuMemcpy2DAsync, &copy, raw());
}

void StreamState::fill(const TensorView& destination, detail::Rows rows, uint64_t pattern) {
  Submission submission(*this);
  submission.use(destination.owner);
  const Driver& calls = driver();
  const auto set_words = [&](const detail::Rows& part, uint64_t word) {
    set_rows(calls.cuMemsetD32Async, calls.cuMemsetD2D32Async, 4, part, word, raw());
  };
  if (pattern == std::rotr(pattern, 8)) {
    set_rows(calls.cuMemsetD8Async, calls.cuMemsetD2D8Async, 1, rows, pattern, raw());
  } else if (pattern == std::rotr(pattern, 16)) {
    set_rows(calls.cuMemsetD16Async, calls.cuMemsetD2D16Async, 2, rows, pattern, raw());
  } else if (pattern == std::rotr(pattern, 32)) {
    set_words(rows, pattern);
  } else {
    // The driver has no wider element: set all words to the low half, then every second one.
    set_words(rows, pattern);
    for (int64_t row = 0; row < rows.count; ++row) {
      set_words({rows.data + row * rows.pitch + 4, rows.bytes / 8, 4, 8}, pattern >> 32);
    }
  }
}

void StreamState::submit(std::span<const TensorView> operands,
                         const std::function<void()>& enqueue) {
  Submission submission(*this);
  for (const TensorView& operand : operands) submission.use(operand.owner);
  enqueue();
}

std::shared_ptr<detail::EventBackend> StreamState::record(const EventOptions& options) {
  return std::make_shared<EventState>(state(), raw(), options.timing);
}

void StreamState::wait(detail::EventBackend& event) {
  const CurrentContext scope(state().raw());
  SLUICE_CU(cuStreamWaitEvent, raw(), static_cast<EventState&>(event).raw(), CU_EVENT_WAIT_DEFAULT);
}

bool StreamState::follow(StreamState& other) {
  return &other == this || other.unless_capturing([&] {
    EventState reached(state(), other.raw());
    wait(reached);
  });
}

void StreamState::wait_for_users(const std::shared_ptr<Owner>& owner) {
  // A capture cannot wait for work outside it. Its graph is ordered when it is launched.
  if (is_capturing()) return;
  auto* const allocation = dynamic_cast<Allocation*>(owner.get());
  for (const auto& user : allocation != nullptr ? allocation->users() : state().streams()) {
    follow(*user);
  }
}

std::shared_ptr<Owner> StreamState::lend(std::shared_ptr<Owner> owner, Reuse reuse) {
  auto lent = std::make_shared<LentMemory>();
  lent->owner = std::move(owner);
  lent->lender = shared();
  lent->reuse = reuse;
  if (reuse == Reuse::InStreamOrder) {
    const CurrentContext scope(state().raw());
    if (const auto recording = Recording::of(*this)) lent->capture = recording;
  }
  return lent;
}

void StreamState::release_after_work(std::shared_ptr<void> payload) noexcept {
  state().releases().add_after(shared(), std::move(payload));
}

void StreamState::synchronize() {
  const Housekeeping scope(state().raw());
  SLUICE_CU(cuStreamSynchronize, raw());
  state().releases().collect(ReleaseQueue::kMayBlock);
}

bool StreamState::is_capturing() {
  const CurrentContext scope(state().raw());
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  SLUICE_CU(cuStreamIsCapturing, raw(), &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

std::unique_ptr<detail::CaptureBackend> StreamState::begin_capture(CaptureMode mode) {
  if (raw() == nullptr) {
    fail(ErrorCode::InvalidCapture, "the legacy default stream cannot capture: create a stream");
  }
  return std::make_unique<CaptureState>(*this, mode);
}

void StreamState::start_capture(CaptureMode mode) {
  const std::lock_guard lock(capture_start_);
  SLUICE_CU(cuStreamBeginCapture, raw(), driver_mode(mode));
  ++state().releases().captures_in_progress;
}

CUresult StreamState::end_capture(CUgraph* graph) {
  const CUresult status = driver().cuStreamEndCapture(raw(), graph);
  --state().releases().captures_in_progress;
  return status;
}

}  // namespace sluice::cuda
