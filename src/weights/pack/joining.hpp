#pragma once

// What matrices must agree on to be packed as one.

#include "sluice/ops/pack.hpp"

namespace sluice {

struct Joined {
  WeightSpec spec;
  std::vector<MatrixView> matrices;
  /// With act-order: the columns, sorted by group.
  std::vector<int32_t> order;

  /// Gives it act-order, if only with the columns as they are.
  void take_order();
};

/// Checks the matrices and the options. It waits for the stream if a group_index is on the device.
Joined join(const Stream& stream, const std::vector<MatrixView>& matrices,
            const PackOptions& options);

/// The same for each matrix of the banks. All get one spec.
std::vector<Joined> join_banks(const Stream& stream,
                               const std::vector<std::vector<MatrixView>>& banks,
                               const PackOptions& options);

}  // namespace sluice
