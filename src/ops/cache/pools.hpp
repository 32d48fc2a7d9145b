#pragma once

// What the plans of caches share.

#include "core/sizes.hpp"
#include "ops/attention/batch.hpp"
#include "ops/cache/kernels/arguments.cuh"
#include "runtime/vectors.hpp"

namespace sluice::cache {

void require_head_shape(const auto& spec) {
  require_range("kv_heads", spec.kv_heads, 1, 1024);
  attention::require_head_dim("head_dim", spec.head_dim);
  attention::require_head_dim("value_dim", attention::value_dim(spec));
}

/// With three axes, all rows are one page. A view that is not set gives nothing.
inline device::cache::Heads heads_of(const TensorView& view) {
  if (!view.is_set()) return {};
  const int heads = view.rank() - 2;
  return {static_cast<uint8_t*>(view.data), heads > 1 ? pitch_of(view, 0) : 0,
          pitch_of(view, heads - 1), pitch_of(view, heads)};
}

/// The same for a view with no axis of heads: [rows, width] or [pages, page_size, width].
inline device::cache::Heads one_head_of(const TensorView& view) {
  const int rows = view.rank() - 2;
  return {static_cast<uint8_t*>(view.data), rows > 0 ? pitch_of(view, 0) : 0, pitch_of(view, rows)};
}

}  // namespace sluice::cache
