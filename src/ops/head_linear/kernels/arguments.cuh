#pragma once

// Read by the host and by the kernel.

#include "ops/cache/kernels/arguments.cuh"
#include "weights/stored/kernels/stored_matrix.cuh"

namespace sluice::device::head_linear {

constexpr int kWarps = 4;
/// A warp holds so much of a head's matrix in its registers.
constexpr int kWarpInputs = 128;
constexpr int kWarpOutputs = 32;
constexpr int kTileTokens = 16;

struct Shape {
  int inputs;
  int outputs;
  bool transposed;

  /// Warps that add up the same outputs.
  [[nodiscard]] constexpr int warps_inputs() const {
    return inputs <= kWarpInputs ? 1 : inputs <= 2 * kWarpInputs ? 2 : 4;
  }
  [[nodiscard]] constexpr int block_outputs() const {
    return kWarps / warps_inputs() * kWarpOutputs;
  }
  [[nodiscard]] constexpr int head_blocks() const { return divide_up(outputs, block_outputs()); }
};

struct Arguments {
  StoredMatrix weight;
  cache::Heads input;
  cache::Heads output;
  int head_rows;
  int first_row;
  int tokens;
  int block_tokens;
  bool by_fragments;  ///< See has_whole_fragments().
};

}  // namespace sluice::device::head_linear
