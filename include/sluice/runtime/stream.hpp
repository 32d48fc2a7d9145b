#pragma once

#include <functional>

#include "sluice/core/buffer.hpp"
#include "sluice/core/handle.hpp"
#include "sluice/runtime/event.hpp"
#include "sluice/runtime/graph.hpp"
#include "sluice/runtime/memory_pool.hpp"

namespace sluice {

class Context;

struct StreamOptions {
  /// As in CUDA, lower runs first: from 0 down to about -5. Clamped to the device's range.
  int priority = 0;
};

/// When the library that lends some memory may use it for something else.
enum class Reuse : uint8_t {
  AfterRelease,  ///< Only once its owner is dropped, so Sluice holds that until the work has ended.
  InStreamOrder,  ///< Only in later work on the lending stream, as a caching allocator does.
};

/// An ordered queue of work on one context. Copies of it are the same stream.
class Stream : public detail::Handle<detail::StreamBackend> {
 public:
  using Handle::Handle;

  [[nodiscard]] Context context() const;
  [[nodiscard]] Device device() const;
  [[nodiscard]] int priority() const;

  /// The driver's CUstream, which is also a cudaStream_t.
  [[nodiscard]] void* native_handle() const;

  /// Uninitialised device memory from the context's pool. It goes back when the last view of it is
  /// gone and all work that used it, on any stream or in any graph, has ended.
  [[nodiscard]] TensorView allocate(DType dtype, const Dims& shape) const;
  [[nodiscard]] TensorView allocate(DType dtype, const Dims& shape, const MemoryPool& pool) const;
  template <class T>
  [[nodiscard]] Buffer<T> allocate(int64_t count) const {
    constexpr auto kElement = detail::Element::of<T>();
    return Buffer<T>(allocate(kElement.storage(), kElement.shape(count)));
  }

  /// Copies between views of one type and shape, each contiguous or a matrix with strided rows.
  /// Host memory must be pinned.
  void copy(const TensorView& destination, const TensorView& source) const;
  /// The same with any host memory; waits for the stream.
  void copy_blocking(const TensorView& destination, const TensorView& source) const;

  /// Sets every element of a device view. Floats are rounded to nearest; integers must fit.
  void fill(const TensorView& destination, double value) const;
  /// Sets every byte of the elements of a device view.
  void fill_bytes(const TensorView& destination, uint8_t byte) const;

  /// Calls `enqueue`, which gives work to another library on native_handle(), with the context
  /// current. The stream, or the graph being captured, keeps `operands` alive for that work.
  void submit(std::span<const TensorView> operands, const std::function<void()>& enqueue) const;

  [[nodiscard]] Event record(const EventOptions& options = {}) const;
  /// Later work on this stream waits for the event. The host does not.
  void wait(const Event& event) const;
  /// Later work on this stream waits for all that other streams have been given to do with the
  /// view. On the host context, the caller waits for the work on a pinned buffer.
  void wait_for_users(const TensorView& view) const;
  /// Also raises the faults that the stream's plans have met: see Status.
  void synchronize() const;

  /// An owner for memory that another library works on in this stream. A call that uses the memory
  /// on another stream takes its place in this one's order: it waits for this stream, which then
  /// waits for it. A graph waits only before its first launch on a stream. In that library's own
  /// capture, InStreamOrder means that the memory is the graph's.
  [[nodiscard]] std::shared_ptr<Owner> lend(std::shared_ptr<Owner> owner, Reuse reuse) const;

  /// Records, without running it, what `body` enqueues on this stream. If `body` throws, the
  /// exception passes on and the stream stays usable.
  [[nodiscard]] Graph capture(const std::function<void()>& body,
                              const CaptureOptions& options = {}) const;
  /// The same in two steps, for code that is not one function.
  [[nodiscard]] Capture begin_capture(const CaptureOptions& options = {}) const;
  [[nodiscard]] bool is_capturing() const;

  /// In a capture, whoever began it: plans captured on this stream from here on use the workspace
  /// of `owner`, and not one of the graph's own. Sluice's graphs then take turns with all else that
  /// uses it. Another library's must never overlap such work.
  void share_workspace(const Stream& owner) const;

  bool operator==(const Stream& other) const;
};

}  // namespace sluice
