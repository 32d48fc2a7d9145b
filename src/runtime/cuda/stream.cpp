#include "runtime/cuda/stream.hpp"

#include "runtime/cuda/graph.hpp"
#include "runtime/cuda/memory.hpp"
#include "runtime/cuda/submission.hpp"

namespace sluice::cuda {
namespace {

CUdeviceptr address(const detail::Rows& rows) { return reinterpret_cast<CUdeviceptr>(rows.data); }

}  // namespace

std::shared_ptr<StreamState> StreamState::create(ContextState& context) {
  const Housekeeping scope(context.raw());
  auto stream = std::make_shared<Unique<CUstream, &Driver::cuStreamDestroy>>(context.raw());
  SLUICE_CU(cuStreamCreateWithPriority, stream->out(), CU_STREAM_NON_BLOCKING, 0);
  return std::make_shared<StreamState>(context, stream->get(), stream);
}

detail::Memory StreamState::allocate(int64_t bytes) {
  auto owner = std::make_shared<Allocation>(
      std::static_pointer_cast<StreamState>(shared_from_this()), bytes);
  return {owner->data(), owner};
}

void StreamState::copy(const TensorView& destination, detail::Rows to, const TensorView& source,
                       detail::Rows from) {
  Submission submission(*this);
  submission.use(destination.owner);
  submission.use(source.owner);
  if (to.count == 1) {
    SLUICE_CU(cuMemcpyAsync, address(to), address(from), to.bytes, raw());
    return;
  }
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

void StreamState::fill(const TensorView& destination, detail::Rows rows, uint8_t byte) {
  Submission submission(*this);
  submission.use(destination.owner);
  if (rows.count == 1) {
    SLUICE_CU(cuMemsetD8Async, address(rows), byte, rows.bytes, raw());
  } else {
    SLUICE_CU(cuMemsetD2D8Async, address(rows), rows.pitch, byte, rows.bytes, rows.count, raw());
  }
}

std::shared_ptr<detail::EventBackend> StreamState::record(const EventOptions& options) {
  return std::make_shared<EventState>(state(), raw(), options.timing);
}

void StreamState::wait(detail::EventBackend& event) {
  const CurrentContext scope(state().raw());
  SLUICE_CU(cuStreamWaitEvent, raw(), static_cast<EventState&>(event).raw(), CU_EVENT_WAIT_DEFAULT);
}

void StreamState::synchronize() {
  const CurrentContext scope(state().raw());
  SLUICE_CU(cuStreamSynchronize, raw());
  state().releases().collect(ReleaseQueue::kMayBlock);
}

bool StreamState::is_capturing() {
  const CurrentContext scope(state().raw());
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  SLUICE_CU(cuStreamIsCapturing, raw(), &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

std::shared_ptr<detail::GraphBackend> StreamState::capture(const std::function<void()>& body) {
  const CurrentContext scope(state().raw());
  auto graph = std::make_shared<GraphState>(*this);
  {
    const std::lock_guard lock(capture_start_);
    SLUICE_CU(cuStreamBeginCapture, raw(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  }
  return graph->record(*this, body) ? graph : nullptr;
}

}  // namespace sluice::cuda
