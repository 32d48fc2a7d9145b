#pragma once

// What a launch of the product is given. Read by the host and by kernels.

#include "matmul/kernels/packed.cuh"

namespace sluice::device {

/// The tiles of a dense product, largest first, dealt to the blocks in turn: whole tiles; then
/// those of the last, partial round cut into pieces; then narrow tiles for the rows left over.
struct DenseWork {
  int channel_tiles;
  int row_tiles;  ///< Without the narrow ones.
  int whole;
  int pieces;  ///< To a tile.
  int first_narrow;
  int count;
};

/// How a kernel overlaps its neighbours in the stream, in stages.
struct Pacing {
  int early;     ///< Weights requested before the kernel ahead has ended.
  int handover;  ///< Still to be requested when the next kernel is let in.
};

struct ProductArguments {
  TensorMap weight_map;
  TensorMap input_map;
  PackedMatrix weight;
  DenseWork work;
  const uint16_t* input;
  int64_t input_stride;
  void* output;
  int64_t output_stride;
  const void* bias;
  int rows;
  bool bias_is_f32;
  /// `input_map` is [chunk][row][64] and its box a whole stage. Otherwise it is [1][row][K].
  bool input_by_stage;
  /// Two neighbouring outputs can be stored as one.
  bool paired_output;
  Pacing pacing;
};

}  // namespace sluice::device
