#pragma once

// What a launch of a grouped GEMM is given. Read by the host and by kernels.

#include "device/faults.cuh"
#include "gemm/kernels/arguments.cuh"

namespace sluice::device {

/// Consecutive rows of the output, which one matrix makes.
struct Group {
  int matrix;
  int rows;
  int first_row;
  int first_scale_row;
};

/// A launch's groups. What the arrays hold is not trusted.
struct Routes {
  Indices indices;           ///< Null: group g has matrix g.
  const int* rows;           ///< Null: every group has `most_rows`.
  const int* offsets;        ///< Null: each follows the one before.
  const int* scale_offsets;  ///< Null: as `offsets`.
  /// The input row of each output row r. Null: r / top_k % input_rows.
  const int* sources;
  FaultRecord* status;
  int groups;
  int matrices;
  int most_rows;
  int output_rows;
  int scale_rows;
  int input_rows;
  int top_k;

  /// As it was given.
  [[nodiscard]] constexpr Group read(int group) const {
    const int first_row = offsets != nullptr ? offsets[group] : group * most_rows;
    return {indices.words != nullptr ? indices[group] : group,
            rows != nullptr ? rows[group] : most_rows, first_row,
            scale_offsets != nullptr ? scale_offsets[group] : first_row};
  }

  /// With no rows if it is to be skipped. A fault is reported.
  [[nodiscard]] Group check(Group group) const {
    if (group.rows == 0 || group.matrix == Indices::kNone) return {};
    const auto fits = [&](int first, int end) { return first >= 0 && first <= end - group.rows; };
    Fault fault = Fault::MatrixIndex;
    if (group.matrix >= 0 && group.matrix < matrices) {
      fault = Fault::RowCount;
      if (group.rows > 0 && group.rows <= most_rows) {
        fault = Fault::RowOffset;
        if (fits(group.first_row, output_rows) && fits(group.first_scale_row, scale_rows)) {
          return group;
        }
      }
    }
    report(status, fault);
    return {};
  }

  [[nodiscard]] constexpr int source(uint32_t row) const {
    return sources != nullptr ? sources[row] : static_cast<int>(row / top_k % input_rows);
  }
};

/// Expert ids, for a kernel that makes its groups from them.
struct Slots {
  Indices ids;
  int* places;  ///< Written, unless null: each slot's row of the output, or -1.
  int count;
};

/// Two GEMMs that share their groups each get a row of the grid.
struct GroupedArguments {
  GemmArguments sides[2];
  Routes routes;
  Slots slots;
  /// For each side, 0 between launches. Null deals the tiles to the blocks in turn.
  unsigned long long* tickets;
  /// The routes may be read before the wait. Only for a kernel that follows a grouped GEMM with the
  /// same routes, which lets it in only after its own wait.
  bool routes_are_ready;
};

}  // namespace sluice::device
