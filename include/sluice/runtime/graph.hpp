#pragma once

#include "sluice/core/handle.hpp"

namespace sluice {

class Stream;

namespace detail {
class GraphBackend;
}

/// Recorded work, made by Stream::capture. It keeps alive all that the work uses, and may itself be
/// dropped while it runs.
class Graph : public detail::Handle<detail::GraphBackend> {
 public:
  using Handle::Handle;

  /// Replays the work on any stream of its context.
  void launch(const Stream& stream) const;
};

}  // namespace sluice
