#pragma once

#include "sluice/core/tensor.hpp"
#include "sluice/runtime/device.hpp"
#include "sluice/runtime/pinned_buffer.hpp"
#include "sluice/runtime/stream.hpp"

namespace sluice {

namespace detail {
class ContextBackend;
}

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
  [[nodiscard]] Stream create_stream() const;

  /// Page-locked host memory, for copies that do not block.
  [[nodiscard]] PinnedBuffer allocate_pinned(DType dtype, const Dims& shape) const;

  /// Waits for all work on the device, and completes the releases that waited for it.
  void synchronize() const;

  bool operator==(const Context&) const = default;

  explicit Context(detail::ContextBackend& backend) : backend_(&backend) {}
  [[nodiscard]] detail::ContextBackend& backend() const { return *backend_; }

 private:
  detail::ContextBackend* backend_;  // Lives as long as the process.
};

}  // namespace sluice
