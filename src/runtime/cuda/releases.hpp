#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/cuda/event.hpp"

namespace sluice::cuda {

class StreamState;

/// Something that nobody refers to any more, but that enqueued work may still use.
struct Release {
  /// Streams whose work so far must end first. Each becomes a fence once it is not capturing.
  std::vector<std::shared_ptr<StreamState>> streams{};
  std::vector<std::shared_ptr<EventState>> fences{};
  /// Dropped when the work has ended.
  std::shared_ptr<void> payload{};
  /// The driver may wait for the whole device when the payload is dropped.
  bool blocks = false;
};

/// Carries out releases as later calls pass by, so that no destructor waits.
class ReleaseQueue {
 public:
  enum Patience { kNeverBlock, kMayBlock };

  explicit ReleaseQueue(ContextState& context) : context_(context) {}

  /// With no streams to fence it calls nothing in the driver, so its callbacks may use it.
  void add(Release release) noexcept;

  /// Drops the payloads whose work has ended. Returns whether there were any.
  bool collect(Patience patience) noexcept;

  /// Waits for all fences, then collects.
  void drain() noexcept;

  std::atomic<int> captures_in_progress = 0;

 private:
  void fence_streams(Release& release);
  bool has_ended(Release& release);

  ContextState& context_;
  std::mutex mutex_;
  std::list<Release> pending_;
};

/// The streams that have used a resource, for its Release.
class StreamSet {
 public:
  [[nodiscard]] bool contains(const detail::StreamBackend& stream);
  void insert(detail::StreamBackend& stream);
  std::vector<std::shared_ptr<StreamState>> take() { return std::move(streams_); }

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<StreamState>> streams_;
};

}  // namespace sluice::cuda
