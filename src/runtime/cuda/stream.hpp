#pragma once

#include <mutex>

#include "runtime/cuda/context.hpp"
#include "sluice/runtime/stream.hpp"

namespace sluice::cuda {

class StreamState final : public detail::StreamBackend {
 public:
  /// `keep_alive` destroys the handle, if it is ours.
  StreamState(ContextState& context, CUstream stream, std::shared_ptr<void> keep_alive)
      : StreamBackend(context, stream), keep_alive_(std::move(keep_alive)) {}

  static std::shared_ptr<StreamState> create(ContextState& context);
  /// The state of a stream that is known to be on a CUDA device.
  static StreamState& of(const Stream& stream) {
    return static_cast<StreamState&>(stream.backend());
  }

  [[nodiscard]] CUstream raw() const { return static_cast<CUstream>(handle()); }
  [[nodiscard]] ContextState& state() const { return static_cast<ContextState&>(context()); }

  /// Runs housekeeping that must stay out of graphs. Returns false if the stream is capturing.
  template <class Action>
  bool unless_capturing(Action action) {
    const CurrentContext scope(state().raw());
    const std::lock_guard lock(capture_start_);
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    driver().cuStreamIsCapturing(raw(), &status);
    if (status != CU_STREAM_CAPTURE_STATUS_NONE) return false;
    action();
    return true;
  }

  detail::Memory allocate(int64_t bytes) override;
  void copy(const TensorView& destination, detail::Rows to, const TensorView& source,
            detail::Rows from) override;
  void fill(const TensorView& destination, detail::Rows rows, uint8_t byte) override;
  std::shared_ptr<detail::EventBackend> record(const EventOptions& options) override;
  void wait(detail::EventBackend& event) override;
  void synchronize() override;
  bool is_capturing() override;
  std::shared_ptr<detail::GraphBackend> capture(const std::function<void()>& body) override;

 private:
  std::shared_ptr<void> keep_alive_;
  std::mutex capture_start_;
};

}  // namespace sluice::cuda
