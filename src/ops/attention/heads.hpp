#pragma once

// Checks of tensors whose last axis is a head, for attention and for its cache.

#include <optional>

#include "sluice/core/tensor.hpp"

namespace sluice {

void require_range(const char* field, int64_t value, int64_t least, int64_t most);
void require_scale(const char* name, float scale);

/// bf16 or f16, with a cache of the same type or of e4m3.
void require_attention_types(DType dtype, std::optional<DType> cache);

/// Of this type, with any first extent and then `rest`. Each head is consecutive and starts on a
/// 16-byte boundary.
void require_heads(const char* operand, const TensorView& view, DType dtype, const Dims& rest,
                   Device device);

/// Writable, with a place of its own for each element.
void require_output(const char* operand, const TensorView& view);

/// Bytes between neighbours along an axis. An axis of one element may have any stride, so it gets
/// one that the copy engine takes.
inline int64_t pitch_of(const TensorView& view, int axis) {
  return view.shape[axis] > 1 ? byte_size(view.dtype, view.strides[axis]) : 16;
}

}  // namespace sluice
