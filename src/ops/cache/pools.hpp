#pragma once

// What the cache's two plans share.

#include "core/fail.hpp"
#include "ops/attention/heads.hpp"
#include "ops/cache/kernels/arguments.cuh"
#include "runtime/operands.hpp"

namespace sluice::cache {

inline void require_head_shape(int64_t kv_heads, int64_t head_dim) {
  require_range("kv_heads", kv_heads, 1, 1024);
  require(head_dim >= 16 && head_dim <= 512 && head_dim % 16 == 0,
          "head_dim: expected a multiple of 16 up to 512, got ", head_dim);
}

/// Two writable caches of one shape, with any first extent and then `rest`.
inline void require_pools(const TensorView& keys, const TensorView& values, DType dtype,
                          const Dims& rest, Device device) {
  require_heads("key_cache", keys, dtype, rest, device);
  require_heads("value_cache", values, dtype, rest, device);
  require(values.shape == keys.shape, "value_cache: expected the shape of key_cache, ", keys.shape,
          ", got ", values);
  require_output("key_cache", keys);
  require_output("value_cache", values);
  require_disjoint("value_cache", values, "key_cache", keys);
}

inline void require_indices(const char* operand, const TensorView& view, int64_t count,
                            Device device) {
  require_contiguous(operand, view, {DType::I32, DType::U32, DType::I64}, {count}, device);
}

/// With three axes, all rows are one page. A view that is not set gives nothing.
inline device::cache::Heads heads_of(const TensorView& view) {
  if (!view.is_set()) return {};
  const int heads = view.rank() - 2;
  return {static_cast<uint8_t*>(view.data), heads > 1 ? pitch_of(view, 0) : 0,
          pitch_of(view, heads - 1), pitch_of(view, heads)};
}

}  // namespace sluice::cache
