#pragma once

// What the plans of a latent cache share on the host.

#include <span>

#include "attention/kernels/tiling.cuh"
#include "plan/operand_table.hpp"

namespace sluice::attention {

/// The fields that all their specs have.
struct LatentCache {
  explicit LatentCache(const auto& spec)
      : latent_dim(spec.latent_dim),
        rotary_dim(spec.rotary_dim),
        dtype(spec.dtype),
        stored(spec.cache.value_or(spec.dtype)) {}

  void check() const;
  /// With `both_dims`, and `cache_width`: a token's elements in the cache.
  [[nodiscard]] Symbols symbols(std::initializer_list<Symbol> more) const;
  /// Only a cache of e4m3 has a scale of the caller's.
  void require_scale(float cache_scale) const;
  [[nodiscard]] device::attention::Latent kind() const;

  int64_t latent_dim;
  int64_t rotary_dim;
  DType dtype;
  DType stored;
};

/// A token's latent and rotary values. Returns false if a block's scale is not a power of two.
bool decode_latent(DType stored, const void* token, std::span<double> values);

}  // namespace sluice::attention
