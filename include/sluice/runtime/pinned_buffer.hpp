#pragma once

#include <cstddef>
#include <span>

#include "sluice/core/buffer.hpp"

namespace sluice {

/// Page-locked host memory, made by Context::allocate_pinned. Copies of it share the memory.
class PinnedBuffer {
 public:
  /// For copies and kernels. Do not touch the memory through this view.
  [[nodiscard]] const TensorView& view() const { return view_; }
  operator const TensorView&() const { return view_; }

  /// Waits for the copies, kernels and graphs that use this buffer, then gives its memory. Ask
  /// again after enqueuing more.
  [[nodiscard]] std::span<std::byte> wait_for_bytes() const;

  /// The same as elements of the buffer's type.
  template <class T>
  [[nodiscard]] std::span<T> wait_for() const {
    const Buffer<T> elements(view_);
    return {reinterpret_cast<T*>(wait_for_bytes().data()), static_cast<size_t>(elements.size())};
  }

 private:
  friend class Context;
  explicit PinnedBuffer(TensorView view) : view_(std::move(view)) {}

  TensorView view_;
};

}  // namespace sluice
