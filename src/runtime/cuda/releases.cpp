#include "runtime/cuda/releases.hpp"

#include <algorithm>

#include "runtime/cuda/stream.hpp"
#include "sluice/core/error.hpp"

namespace sluice::cuda {

void ReleaseQueue::add(Release release) noexcept {
  fence_streams(release);
  const std::lock_guard lock(mutex_);
  pending_.push_back(std::move(release));
}

bool ReleaseQueue::collect(Patience patience) noexcept {
  // Work on a private list: the driver's callbacks and the payloads' destructors call add.
  std::list<Release> waiting;
  {
    const std::lock_guard lock(mutex_);
    waiting.swap(pending_);
  }
  const bool may_block = patience == kMayBlock && captures_in_progress == 0;
  std::list<Release> ended;
  for (auto next = waiting.begin(); next != waiting.end();) {
    const auto release = next++;
    if (has_ended(*release) && (may_block || !release->blocks)) {
      ended.splice(ended.end(), waiting, release);
    }
  }
  {
    const std::lock_guard lock(mutex_);
    pending_.splice(pending_.begin(), waiting);
  }
  return !ended.empty();
}

void ReleaseQueue::drain() noexcept {
  do {
    std::vector<std::shared_ptr<EventState>> fences;
    {
      const std::lock_guard lock(mutex_);
      for (const Release& release : pending_) {
        fences.insert(fences.end(), release.fences.begin(), release.fences.end());
      }
    }
    const Housekeeping scope(context_.raw());
    for (const auto& fence : fences) driver().cuEventSynchronize(fence->raw());
  } while (collect(kNeverBlock));
}

// A driver failure leaves the release waiting: a later call tries again.
void ReleaseQueue::fence_streams(Release& release) {
  std::erase_if(release.streams, [&](const std::shared_ptr<StreamState>& stream) {
    try {
      return stream->unless_capturing(
          [&] { release.fences.push_back(std::make_shared<EventState>(context_, stream->raw())); });
    } catch (const Error&) {
      return false;
    }
  });
}

bool ReleaseQueue::has_ended(Release& release) {
  fence_streams(release);
  std::erase_if(release.fences, [](const std::shared_ptr<EventState>& fence) {
    try {
      return fence->is_done();
    } catch (const Error& error) {
      return error.code() == ErrorCode::DeviceFatal;  // Nothing runs any more.
    }
  });
  return release.streams.empty() && release.fences.empty();
}

bool StreamSet::contains(const detail::StreamBackend& stream) {
  const std::lock_guard lock(mutex_);
  return std::any_of(streams_.begin(), streams_.end(),
                     [&](const auto& known) { return known->handle() == stream.handle(); });
}

void StreamSet::insert(detail::StreamBackend& stream) {
  const std::lock_guard lock(mutex_);
  streams_.push_back(std::static_pointer_cast<StreamState>(stream.shared_from_this()));
}

}  // namespace sluice::cuda
