#pragma once

// What a launch of the GEMM is given. Read by the host and by kernels.

#include "device/vectors.cuh"
#include "weights/packed.cuh"

namespace sluice::device {

/// The tiles of a dense GEMM, largest first, dealt to the blocks in turn: whole tiles; then those
/// of the last, partial wave cut into slices along M; then narrow tiles for leftover rows.
struct DenseWork {
  int channel_tiles;
  int row_tiles;  ///< Without the narrow ones.
  int whole;
  int slices;  ///< Slices to a tile.
  int first_narrow;
  int count;
};

/// How a kernel overlaps its neighbours in the stream, in stages.
struct Pacing {
  int early;     ///< Weights requested before the kernel ahead has ended.
  int handover;  ///< Still to be requested when the next kernel is let in.
};

/// The last two take one channel, and the gates before them a pair.
enum class Gate { None, SwiGLU, GeGLU, GeGLUTanh, ClampedSwiGLU, ReLU2, SoftCap };

/// Which of its scales a quantised input leaves to the epilogue.
enum class LateScale { None, Global, Rows };

/// The input's scales, with strides. FP8 has an f32 for each row, or for each row and chunk. Only a
/// grouped GEMM reads the bytes of a microscaled input.
struct InputScales {
  const void* data;
  int64_t row_stride;
  int64_t chunk_stride;
  bool swizzled;
};

/// For a tiling with row_bytes.
struct InputNorm {
  const uint16_t* weight;
  uint8_t* output;  ///< Null unless the normalised rows are wanted too.
  float inverse_k;
  float epsilon;
  float weight_offset;
  uint32_t output_pitch;
};

/// output = gate(alpha * input weight^T + bias) + beta * residual. Strides count elements.
struct GemmArguments {
  TensorMap weight_map;
  TensorMap input_map;
  /// Dense: for the rows left after the last whole box. A copy that reached past them would take
  /// several times as long.
  TensorMap last_rows_map;
  PackedMatrix weight;
  DenseWork work;
  Pacing pacing;
  const uint8_t* input;
  int64_t input_pitch;  ///< In bytes.
  InputScales input_scales;
  const float* input_global_scale;
  InputNorm norm;
  void* output;
  int64_t output_stride;
  const void* residual;
  int64_t residual_stride;
  const void* bias;
  const float* alphas;  ///< Of a bank's matrices; null for 1.
  float alpha;
  float beta;
  float gate_limit;  ///< Or the soft cap.
  int rows;          ///< Of the input.
  FloatType bias_type;
  bool bias_in_halves;
  bool global_divides;
  /// `input_map` is [chunk][row][128 bytes] and its box a whole stage. Other maps are [1][row][K].
  bool input_by_stage;
  /// So many neighbouring outputs can be stored as one: 1, 2, 4 or 8.
  uint8_t output_run;
  float output_factor;  ///< For an output in e4m3: the reciprocal of its scale.
  /// For one in blocks of 128: [block][row].
  float* output_scales;
  int64_t output_scale_stride;
};

}  // namespace sluice::device
