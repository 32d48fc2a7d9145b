#pragma once

#include "sluice/core/handle.hpp"

namespace sluice {

struct EventOptions {
  bool timing = false;  ///< Needed by seconds_since, and slower to record.
};

/// A point in a stream's work, made by Stream::record.
class Event : public detail::Handle<detail::EventBackend> {
 public:
  using Handle::Handle;

  [[nodiscard]] bool is_done() const;
  void synchronize() const;

  /// The time from `start` to this event. Both need timing, and must be done.
  [[nodiscard]] double seconds_since(const Event& start) const;
};

}  // namespace sluice
