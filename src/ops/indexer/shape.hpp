#pragma once

#include "core/sizes.hpp"
#include "ops/cache/pools.hpp"
#include "ops/indexer/kernels/arguments.cuh"

namespace sluice::indexer {

void require_shape(const auto& spec) {
  require_range("heads", spec.heads, 1, device::indexer::kMostHeads);
  require(
      spec.head_dim >= 16 && spec.head_dim <= device::indexer::kMostDim && spec.head_dim % 16 == 0,
      "head_dim: expected a multiple of 16 up to 128, got ", spec.head_dim);
}

/// Of f32 [pages, page_size].
inline device::cache::Heads scales_of(const TensorView& view) {
  return {static_cast<uint8_t*>(view.data), pitch_of(view, 0), sizeof(float)};
}

}  // namespace sluice::indexer
