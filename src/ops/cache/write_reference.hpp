#pragma once

#include "ops/cache/kernels/arguments.cuh"
#include "sluice/ops/cache.hpp"

namespace sluice::cache {

inline device::cache::Pairing pairing_of(const CacheWriteSpec& spec) {
  return {static_cast<int>(spec.head_dim),
          static_cast<int>(spec.rotary_dim.value_or(spec.head_dim)), spec.interleaved};
}

/// In fp64, for valid operands on the host and the arguments that were made from them.
void write_reference(const CacheWriteSpec& spec, const CacheWriteOperands& operands,
                     const device::cache::WriteArguments& arguments);

}  // namespace sluice::cache
