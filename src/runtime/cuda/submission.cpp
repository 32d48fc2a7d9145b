#include "runtime/cuda/submission.hpp"

#include "runtime/cuda/memory.hpp"
#include "sluice/core/error.hpp"

namespace sluice::cuda {

void Submission::use(const std::shared_ptr<Owner>& owner) {
  if (!owner) return;
  const bool orders_itself = owner->orders_release_after(stream_);
  if (recording_) {
    const std::lock_guard lock(recording_->mutex);
    recording_->owners.insert(owner);
  } else if (!orders_itself) {
    held_.push_back(owner);
  }
}

void Submission::hold_until_work_ends() noexcept {
  ReleaseQueue& releases = stream_.state().releases();
  std::shared_ptr<EventState> end;
  try {
    end = std::make_shared<EventState>(stream_.state(), stream_.raw());
  } catch (const Error&) {
    driver().cuStreamSynchronize(stream_.raw());  // With no event, only waiting is safe.
    return;
  }
  for (const auto& owner : held_) {
    if (auto* pinned = dynamic_cast<PinnedAllocation*>(owner.get())) {
      pinned->note_use(stream_.raw(), end);
    }
  }
  releases.collect(ReleaseQueue::kNeverBlock);
  releases.add_after(stream_.raw(), std::move(end), std::make_shared<Owners>(std::move(held_)));
}

}  // namespace sluice::cuda
