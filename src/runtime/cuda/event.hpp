#pragma once

#include "runtime/backend.hpp"
#include "runtime/cuda/scopes.hpp"

namespace sluice::cuda {

class ContextState;

class EventState final : public detail::EventBackend {
 public:
  /// Marks the work enqueued on `stream` so far.
  EventState(ContextState& context, CUstream stream, bool timing = false);

  struct EachReplay {};
  /// In a capture: marks that point of the graph's latest launch, where the host can wait for it.
  EventState(ContextState& context, CUstream stream, EachReplay);

  [[nodiscard]] CUevent raw() const { return event_.get(); }

  bool is_done() override;
  void synchronize() override;
  double seconds_since(EventBackend& start) override;

 private:
  ContextState& context_;
  Unique<CUevent, &Driver::cuEventDestroy> event_;
};

}  // namespace sluice::cuda
