#include "runtime/cuda/releases.hpp"

#include <algorithm>

#include "runtime/cuda/stream.hpp"
#include "sluice/core/error.hpp"

namespace sluice::cuda {
namespace {

// After any other failure a later pass asks again.
bool has_ended(EventState& fence) {
  try {
    return fence.is_done();
  } catch (const Error& error) {
    return error.code() == ErrorCode::DeviceFatal;  // Nothing runs any more.
  }
}

}  // namespace

void ReleaseQueue::add(Payload payload) noexcept {
  const std::lock_guard lock(mutex_);
  ready_.push_back(std::move(payload));
}

void ReleaseQueue::add_blocking(Payload payload) noexcept {
  const std::lock_guard lock(mutex_);
  blocking_.push_back(std::move(payload));
}

void ReleaseQueue::add_after(const std::shared_ptr<StreamState>& stream, Payload payload) noexcept {
  std::shared_ptr<EventState> fence;
  try {
    stream->unless_capturing(
        [&] { fence = std::make_shared<EventState>(context_, stream->raw()); });
  } catch (const Error&) {  // A later pass tries again.
  }
  if (fence) return add_after(stream->raw(), std::move(fence), std::move(payload));
  const std::lock_guard lock(mutex_);
  unfenced_.push_back({stream, std::move(payload)});
}

void ReleaseQueue::add_after(CUstream stream, std::shared_ptr<EventState> fence,
                             Payload payload) noexcept {
  const std::lock_guard lock(fences_mutex_);
  fenced_[stream].push_back({std::move(fence), std::move(payload)});
}

void ReleaseQueue::fence_waiting() {
  std::vector<Unfenced> waiting;
  {
    const std::lock_guard lock(mutex_);
    waiting.swap(unfenced_);
  }
  for (auto& [stream, payload] : waiting) add_after(stream, std::move(payload));
}

bool ReleaseQueue::collect(Patience patience) noexcept {
  fence_waiting();
  std::vector<Fenced> ended;
  {
    const std::lock_guard lock(fences_mutex_);
    for (auto& [stream, queue] : fenced_) {
      for (; !queue.empty() && has_ended(*queue.front().fence); queue.pop_front()) {
        ended.push_back(std::move(queue.front()));
      }
    }
    std::erase_if(fenced_, [](const auto& entry) { return entry.second.empty(); });
  }
  std::vector<Payload> ready;
  std::vector<Payload> blocking;
  {
    const std::lock_guard lock(mutex_);
    ready.swap(ready_);
    if (patience == kMayBlock && captures_in_progress == 0) blocking.swap(blocking_);
  }
  return !ended.empty() || !ready.empty() || !blocking.empty();
}

void ReleaseQueue::drain() noexcept {
  do {
    fence_waiting();
    std::vector<std::shared_ptr<EventState>> fences;
    {
      const std::lock_guard lock(fences_mutex_);
      for (const auto& [stream, queue] : fenced_) {
        for (const Fenced& entry : queue) fences.push_back(entry.fence);
      }
    }
    const Housekeeping scope(context_.raw());
    for (const auto& fence : fences) driver().cuEventSynchronize(fence->raw());
  } while (collect(kMayBlock));
}

bool StreamSet::contains(const detail::StreamBackend& stream) {
  const std::lock_guard lock(mutex_);
  return std::any_of(streams_.begin(), streams_.end(),
                     [&](const auto& known) { return known.get() == &stream; });
}

std::vector<std::shared_ptr<StreamState>> StreamSet::copy() {
  const std::lock_guard lock(mutex_);
  return streams_;
}

void StreamSet::insert(detail::StreamBackend& stream) {
  const std::lock_guard lock(mutex_);
  // Or a long-lived resource would keep every short-lived stream that ever used it.
  std::erase_if(streams_, [](const auto& known) { return known->is_retired(); });
  streams_.push_back(static_cast<StreamState&>(stream).shared());
}

}  // namespace sluice::cuda
