#pragma once

#include "sluice/core/tensor.hpp"
#include "sluice/runtime/device.hpp"
#include "sluice/runtime/memory_pool.hpp"
#include "sluice/runtime/pinned_buffer.hpp"
#include "sluice/runtime/stream.hpp"

namespace sluice {

/// A device to run on. A handle: copy it freely and use it from any thread.
class Context {
 public:
  /// The device's primary context, which the CUDA runtime and PyTorch use too.
  static Context cuda(int ordinal = 0);
  /// Runs all work at once on the calling thread, and every plan through its fp64 reference.
  static Context host();

  [[nodiscard]] Device device() const;
  [[nodiscard]] const DeviceProperties& properties() const;

  /// A stream that never synchronises with the default stream.
  [[nodiscard]] Stream create_stream(const StreamOptions& options = {}) const;

  /// Another library's CUstream or cudaStream_t of this device; null is the legacy default stream.
  /// With no owner, the stream must outlive the buffers, modules, plans and graphs that were used
  /// on it.
  [[nodiscard]] Stream wrap_stream(void* handle, std::shared_ptr<Owner> owner = {}) const;

  /// A contiguous view of another library's memory, checked to lie in one allocation on this
  /// device. To skip the check, or for strides, fill in a TensorView.
  [[nodiscard]] TensorView wrap_memory(void* data, DType dtype, const Dims& shape,
                                       std::shared_ptr<Owner> owner = {}) const;

  /// The pool of Stream::allocate, and of plans.
  [[nodiscard]] MemoryPool memory_pool() const;
  [[nodiscard]] MemoryPool create_memory_pool() const;

  /// Memory that no pool, library or process has reserved.
  [[nodiscard]] int64_t free_memory_bytes() const;

  /// Page-locked host memory, for copies that do not block.
  [[nodiscard]] PinnedBuffer allocate_pinned(DType dtype, const Dims& shape) const;

  /// Waits for all work on the device, and completes the releases that waited for it.
  void synchronize() const;

  /// Marks what a profiler records, as with `nsys --capture-range=cudaProfilerApi`.
  void start_profiler() const;
  void stop_profiler() const;

  bool operator==(const Context&) const = default;

  explicit Context(detail::ContextBackend& backend) : backend_(&backend) {}
  [[nodiscard]] detail::ContextBackend& backend() const { return *backend_; }

 private:
  detail::ContextBackend* backend_;  // Lives as long as the process.
};

}  // namespace sluice
