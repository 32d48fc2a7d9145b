#pragma once

#include <functional>

#include "sluice/core/handle.hpp"
#include "sluice/core/tensor.hpp"
#include "sluice/runtime/event.hpp"
#include "sluice/runtime/graph.hpp"

namespace sluice {

class Context;

/// An ordered queue of work on one context. Copies of it are the same stream.
class Stream : public detail::Handle<detail::StreamBackend> {
 public:
  using Handle::Handle;

  [[nodiscard]] Context context() const;
  [[nodiscard]] Device device() const;

  /// The driver's CUstream, which is also a cudaStream_t.
  [[nodiscard]] void* native_handle() const;

  /// Uninitialised device memory from the context's pool. It goes back when the last view of it is
  /// gone and all work that used it, on any stream or in any graph, has ended.
  [[nodiscard]] TensorView allocate(DType dtype, const Dims& shape) const;

  /// Copies between views of one type and shape, each contiguous or a matrix with strided rows.
  /// Host memory must be pinned.
  void copy(const TensorView& destination, const TensorView& source) const;
  /// The same with any host memory; waits for the stream.
  void copy_blocking(const TensorView& destination, const TensorView& source) const;

  /// Sets every byte of the elements of a device view.
  void fill_bytes(const TensorView& destination, uint8_t byte) const;

  [[nodiscard]] Event record(const EventOptions& options = {}) const;
  /// Later work on this stream waits for the event. The host does not.
  void wait(const Event& event) const;
  void synchronize() const;

  /// Records, without running it, what `body` enqueues on this stream. If `body` throws, the
  /// exception passes on and the stream stays usable.
  [[nodiscard]] Graph capture(const std::function<void()>& body) const;
  [[nodiscard]] bool is_capturing() const;

  bool operator==(const Stream& other) const;
};

}  // namespace sluice
