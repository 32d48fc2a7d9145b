#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/cuda/event.hpp"

namespace sluice::cuda {

class StreamState;

/// Holds what nobody refers to any more, but enqueued work may still use. Later calls drop it as
/// they pass by, so that no destructor waits. It is never dropped under a lock: it may be a user's.
class ReleaseQueue {
 public:
  using Payload = std::shared_ptr<void>;
  enum Patience { kNeverBlock, kMayBlock };

  explicit ReleaseQueue(ContextState& context) : context_(context) {}

  /// Calls nothing in the driver, so the driver's callbacks may use it.
  void add(Payload payload) noexcept;
  /// For a payload whose release may make the driver wait for the whole device.
  void add_blocking(Payload payload) noexcept;
  /// Holds it until the stream's work so far has ended. Add it once for each stream that used it.
  void add_after(const std::shared_ptr<StreamState>& stream, Payload payload) noexcept;
  void add_after(CUstream stream, std::shared_ptr<EventState> fence, Payload payload) noexcept;

  /// Drops the payloads whose work has ended. Returns whether there were any.
  bool collect(Patience patience) noexcept;

  /// Waits for all fences, then collects.
  void drain() noexcept;

  std::atomic<int> captures_in_progress = 0;

 private:
  struct Fenced {
    std::shared_ptr<EventState> fence;
    Payload payload;
  };
  /// Waits for its stream to leave a capture, in which a fence would become part of the graph.
  struct Unfenced {
    std::shared_ptr<StreamState> stream;
    Payload payload;
  };

  void fence_waiting();

  ContextState& context_;

  std::mutex mutex_;  // Never held in a driver call, since callbacks take it.
  std::vector<Payload> ready_;
  std::vector<Payload> blocking_;
  std::vector<Unfenced> unfenced_;

  std::mutex fences_mutex_;
  /// Oldest first, so that a pass asks the driver about one unfinished fence of each stream.
  std::map<CUstream, std::deque<Fenced>> fenced_;
};

/// The streams that have used a resource.
class StreamSet {
 public:
  [[nodiscard]] bool contains(const detail::StreamBackend& stream);
  void insert(detail::StreamBackend& stream);
  [[nodiscard]] std::vector<std::shared_ptr<StreamState>> copy();

  /// For the resource's destructor.
  [[nodiscard]] const std::vector<std::shared_ptr<StreamState>>& streams() const {
    return streams_;
  }

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<StreamState>> streams_;
};

}  // namespace sluice::cuda
