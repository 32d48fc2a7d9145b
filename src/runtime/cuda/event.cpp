#include "runtime/cuda/event.hpp"

#include "runtime/cuda/context.hpp"

namespace sluice::cuda {

EventState::EventState(ContextState& context, CUstream stream, bool timing)
    : EventBackend(context.device(), timing), context_(context), event_(context.raw()) {
  const CurrentContext scope(context_.raw());
  SLUICE_CU(cuEventCreate, event_.out(), timing ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING);
  SLUICE_CU(cuEventRecord, raw(), stream);
}

EventState::EventState(ContextState& context, CUstream stream, EachReplay /*tag*/)
    : EventBackend(context.device(), false), context_(context), event_(context.raw()) {
  const CurrentContext scope(context_.raw());
  SLUICE_CU(cuEventCreate, event_.out(), CU_EVENT_DISABLE_TIMING);
  SLUICE_CU(cuEventRecordWithFlags, raw(), stream, CU_EVENT_RECORD_EXTERNAL);
}

bool EventState::is_done() {
  const Housekeeping scope(context_.raw());
  const CUresult status = driver().cuEventQuery(raw());
  if (status != CUDA_ERROR_NOT_READY) check(status, "cuEventQuery");
  return status == CUDA_SUCCESS;
}

void EventState::synchronize() {
  const Housekeeping scope(context_.raw());
  SLUICE_CU(cuEventSynchronize, raw());
  context_.releases().collect(ReleaseQueue::kNeverBlock);
}

double EventState::seconds_since(EventBackend& start) {
  const Housekeeping scope(context_.raw());
  float milliseconds = 0;
  SLUICE_CU(cuEventElapsedTime, &milliseconds, static_cast<EventState&>(start).raw(), raw());
  return milliseconds * 1e-3;
}

}  // namespace sluice::cuda
