#pragma once

// From checked operands to what the attention kernels are given.

#include "attention/kernels/arguments.cuh"
#include "attention/schedule.hpp"

namespace sluice::attention {

using device::attention::Arguments;

/// With no workspace and no tensor maps. `anywhere` is device memory that stands for an empty
/// cache.
Arguments arguments_for(const CoreSpec& spec, const Schedule& schedule,
                        const AttentionOperands& operands, const device::attention::Batch& batch,
                        const void* anywhere);

void encode_cache_maps(Arguments& arguments, const CoreSpec& spec, const Tiling& tiling);
void encode_query_map(Arguments& arguments, const TensorView& query);

}  // namespace sluice::attention
