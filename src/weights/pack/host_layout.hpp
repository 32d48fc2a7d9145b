#pragma once

// On the host context, a packed weight is a copy of the matrices that it was joined from. Its bytes
// hold no address, so they can be copied. Each matrix of a bank has an equal share.

#include "weights/pack/packed_state.hpp"

namespace sluice {

/// Room for one weight that is joined from so many matrices.
int64_t host_packed_bytes(const WeightSpec& spec, int64_t parts, bool is_swizzled);

void store_on_host(const detail::PackedState& state, int64_t index,
                   const std::vector<MatrixView>& matrices);

/// Views of the copies.
std::vector<MatrixView> host_matrices(const detail::PackedState& state, int64_t index = 0);

}  // namespace sluice
