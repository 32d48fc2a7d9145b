#pragma once

// What the cache's two plans share.

#include "core/sizes.hpp"
#include "ops/cache/kernels/arguments.cuh"
#include "runtime/vectors.hpp"

namespace sluice::cache {

inline void require_head_shape(int64_t kv_heads, int64_t head_dim) {
  require_range("kv_heads", kv_heads, 1, 1024);
  require(head_dim >= 16 && head_dim <= 512 && head_dim % 16 == 0,
          "head_dim: expected a multiple of 16 up to 512, got ", head_dim);
}

/// With three axes, all rows are one page. A view that is not set gives nothing.
inline device::cache::Heads heads_of(const TensorView& view) {
  if (!view.is_set()) return {};
  const int heads = view.rank() - 2;
  return {static_cast<uint8_t*>(view.data), heads > 1 ? pitch_of(view, 0) : 0,
          pitch_of(view, heads - 1), pitch_of(view, heads)};
}

}  // namespace sluice::cache
