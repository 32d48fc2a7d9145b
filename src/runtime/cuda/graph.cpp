#include "runtime/cuda/graph.hpp"

#include <algorithm>
#include <utility>

#include "runtime/cuda/memory.hpp"

namespace sluice::cuda {
namespace {

/// Before a stream's first launch with this memory: the memory learns of its user, and the stream
/// waits for its lenders.
template <class Range>
void introduce(const Range& owners, StreamState& stream) {
  const StreamState* followed = nullptr;
  for (const auto& owner : owners) {
    if (owner->orders_release_after(stream)) continue;
    const auto* lent = dynamic_cast<const LentMemory*>(owner.get());
    if (lent == nullptr || lent->lender.get() == followed) continue;
    stream.follow(*lent->lender);
    followed = lent->lender.get();
  }
}

/// Launches with each of these shared workspaces locked, and after the work that last used it.
template <class Iterator>
void launch_in_turn(Iterator next, Iterator end, CUgraphExec graph, StreamState& stream) {
  if (next == end) return SLUICE_CU(cuGraphLaunch, graph, stream.raw());
  Workspace::Turn turn = next->first->acquire();
  turn.start(stream);
  launch_in_turn(++next, end, graph, stream);
}

}  // namespace

GraphState::GraphState(StreamState& stream)
    : GraphBackend(stream.state().device()),
      context_(stream.state()),
      start_(context_, stream.raw()) {}

GraphState::~GraphState() {
  if (last_stream_) context_.releases().add_after(last_stream_, std::move(recording_));
}

bool GraphState::end_capture(StreamState& stream, std::shared_ptr<Recording> recording) {
  recording_ = std::move(recording);
  const CurrentContext current(context_.raw());
  check(stream.end_capture(graph_.out()), "cuStreamEndCapture");

  const Housekeeping scope(context_.raw());
  size_t nodes = 0;
  SLUICE_CU(cuGraphGetNodes, graph_.get(), nullptr, &nodes);
  if (nodes == 0) return false;
  SLUICE_CU(cuGraphInstantiateWithFlags, instance_.out(), graph_.get(),
            CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY);
  for (const auto& owner : recording_->owners) {
    note_pinned(owner);
    if (auto alarm = std::dynamic_pointer_cast<detail::AlarmOwner>(owner)) alarms.push_back(alarm);
  }
  for (const KernelRecord& kernel : recording_->kernels) {
    for (const auto& owner : kernel.owners) note_pinned(owner);
  }
  return true;
}

void GraphState::note_pinned(const std::shared_ptr<Owner>& owner) {
  if (dynamic_cast<PinnedAllocation*>(owner.get()) != nullptr) pinned_.push_back(owner);
}

void GraphState::launch(detail::StreamBackend& stream) {
  auto& state = static_cast<StreamState&>(stream);
  Submission submission(state);
  if (submission.recording() != nullptr) detail::fail_captured("a graph launch");
  const auto& shared = recording_->shared_workspaces;
  std::shared_ptr<StreamState> previous;  // Dropped after the lock.
  const std::lock_guard lock(mutex_);
  for (const auto& owner : pinned_) submission.use(owner);
  if (last_stream_.get() != &state && !streams_.contains(state)) {
    introduce(recording_->owners, state);
    for (const KernelRecord& kernel : recording_->kernels) introduce(kernel.owners, state);
    streams_.insert(state);
  }
  for (const size_t index : updated_) introduce(recording_->kernels[index].owners, state);
  if (!last_stream_) SLUICE_CU(cuStreamWaitEvent, state.raw(), start_.raw(), CU_EVENT_WAIT_DEFAULT);
  launch_in_turn(shared.begin(), shared.end(), instance_.get(), state);
  updated_.clear();
  if (last_stream_.get() != &state) previous = std::exchange(last_stream_, state.shared());
}

std::vector<detail::CapturedKernel> GraphState::kernels() {
  std::vector<detail::CapturedKernel> kernels;
  kernels.reserve(recording_->kernels.size());
  for (const KernelRecord& kernel : recording_->kernels) kernels.push_back(kernel.launch);
  return kernels;
}

void GraphState::update(size_t index, const CUDA_KERNEL_NODE_PARAMS& parameters, Owners owners) {
  KernelRecord& kernel = recording_->kernels[index];
  const Housekeeping scope(context_.raw());
  const std::lock_guard lock(mutex_);
  SLUICE_CU(cuGraphExecKernelNodeSetParams, instance_.get(), kernel.node, &parameters);
  if (owners == kernel.owners) return;

  auto replaced = std::make_shared<Owners>(std::exchange(kernel.owners, std::move(owners)));
  for (const auto& owner : *replaced) {
    const auto found = std::find(pinned_.begin(), pinned_.end(), owner);
    if (found != pinned_.end()) pinned_.erase(found);
  }
  for (const auto& owner : kernel.owners) note_pinned(owner);
  if (std::ranges::count(updated_, index) == 0) updated_.push_back(index);
  if (last_stream_) {
    context_.releases().add_after(last_stream_, std::move(replaced));
  } else {
    context_.releases().add(std::move(replaced));
  }
}

CaptureState::CaptureState(StreamState& stream, CaptureMode mode)
    : stream_(stream.shared()), graph_(std::make_shared<GraphState>(stream)) {
  const CurrentContext scope(stream.state().raw());
  stream.start_capture(mode);
  try {
    recording_ = Recording::of(stream, Recording::Holder::kCaller);
  } catch (...) {
    discard();
    throw;
  }
}

CaptureState::~CaptureState() {
  if (graph_) discard();
}

void CaptureState::discard() noexcept {
  const CurrentContext scope(stream_->state().raw());
  Unique<CUgraph, &Driver::cuGraphDestroy> partial(stream_->state().raw());
  stream_->end_capture(partial.out());
}

std::shared_ptr<detail::GraphBackend> CaptureState::finish() {
  const auto graph = std::move(graph_);
  return graph->end_capture(*stream_, std::move(recording_)) ? graph : nullptr;
}

}  // namespace sluice::cuda
