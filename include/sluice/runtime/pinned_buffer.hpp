#pragma once

#include <cstddef>
#include <span>

#include "sluice/core/tensor.hpp"

namespace sluice {

/// Page-locked host memory, made by Context::allocate_pinned. Copies of it share the memory.
class PinnedBuffer {
 public:
  /// For Stream::copy. Do not touch the memory through this view.
  [[nodiscard]] const TensorView& view() const { return view_; }
  operator const TensorView&() const { return view_; }

  /// Waits for the copies and graph launches that use this buffer, then gives its memory. Ask again
  /// after enqueuing more.
  [[nodiscard]] std::span<std::byte> wait_for_bytes() const;

 private:
  friend class Context;
  explicit PinnedBuffer(TensorView view) : view_(std::move(view)) {}

  TensorView view_;
};

}  // namespace sluice
