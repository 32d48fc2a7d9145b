#pragma once

// The gated norm, in place on an output that holds bf16.

#include "device/warp.cuh"
#include "ops/recurrent/kernels/gates.cuh"
#include "ops/recurrent/kernels/spans.cuh"

namespace sluice::device::recurrent {

/// One thread's part of a row of the norm. Every thread of a block takes part in `finish`.
template <Shape kShape, class Element>
struct NormRow {
  static constexpr int kWidth = kShape.norm_width();
  static constexpr int kLanes = kShape.norm_lanes();
  static constexpr int kVectors = divide_up(kWidth, 8 * kLanes);
  static constexpr int kRowsAtOnce = kNormThreads / kLanes;

  uint16_t* row;
  int first_column;
  bool exists;
  uint4 outputs[kVectors];
  uint4 gates[kVectors];

  static int column(int vector) { return 8 * (vector * kLanes + threadIdx.x % kLanes); }

  /// Past L1, since other blocks may have written the row.
  __forceinline__ void load(const Arguments& arguments, int token, int group, bool is_wanted) {
    first_column = group * kWidth;
    row = arguments.output.at(token, first_column);
    exists = is_wanted;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      outputs[i] = gates[i] = {};
      if (!exists || column(i) >= kWidth) continue;
      outputs[i] = __ldcg(reinterpret_cast<const uint4*>(row + column(i)));
      gates[i] =
          *reinterpret_cast<const uint4*>(arguments.gate.at(token, first_column + column(i)));
    }
  }

  __forceinline__ void finish(const Arguments& arguments) const {
    float values[kVectors][8];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int first = (kShape.norm == Norm::AfterSilu ? first_column : 0) + column(i);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const float output = BF16::to_float(half_of(outputs[i], j));
        const float gate = Element::to_float(half_of(gates[i], j));
        const float gated =
            output * (kShape.norm == Norm::ThenSigmoid ? sigmoid(gate) : silu(gate));
        const float measured = kShape.norm == Norm::AfterSilu ? gated : output;
        squares = fmaf(measured, measured, squares);
        values[i][j] = gated * arguments.norm_weight.at(0, column(i) < kWidth ? first + j : 0);
      }
    }
    const float factor = rsqrtf(sum_over_row(squares) / kWidth + arguments.epsilon);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const auto word = [&](int j) {
        return Element::pair(values[i][2 * j] * factor, values[i][2 * j + 1] * factor);
      };
      if (exists && column(i) < kWidth)
        *reinterpret_cast<uint4*>(row + column(i)) = {word(0), word(1), word(2), word(3)};
    }
  }

 private:
  static uint16_t half_of(const uint4& vector, int index) {
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
    return words[index / 2] >> index % 2 * 16;
  }

  static float sum_over_row(float value) {
    if constexpr (kLanes <= kWarpSize) {
      return sum_over_lanes<kLanes>(value);
    } else {
      constexpr int kWarps = kLanes / kWarpSize;
      __shared__ float by_warp[kNormThreads / kWarpSize];
      value = sum_over_lanes<kWarpSize>(value);
      __syncthreads();
      if (lane_index() == 0) by_warp[threadIdx.x / kWarpSize] = value;
      __syncthreads();
      return sum_over_lanes<kWarps>(by_warp[threadIdx.x / kLanes * kWarps + lane_index() % kWarps]);
    }
  }
};

/// A block has some of the rows of one span.
template <Shape kShape, class Element>
__forceinline__ void normalize_span(const Arguments& arguments) {
  using Row = NormRow<kShape, Element>;
  pdl_launch_and_wait();
  const Span span = find_span(arguments.batch, blockIdx.x, kMostSteps);
  if (!span.is_live) return;
  const int groups = arguments.heads * kShape.value_dim / Row::kWidth;
  constexpr int kInFlight = Row::kVectors == 1 ? kNormPasses : 1;
#pragma unroll 1
  for (int pass = 0; pass < kNormPasses; pass += kInFlight) {
    Row rows[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int row =
          (blockIdx.y * kNormPasses + pass + i) * Row::kRowsAtOnce + threadIdx.x / Row::kLanes;
      const int token = span.first + row / groups;
      rows[i].load(arguments, token, row % groups, token < span.end);
    }
#pragma unroll
    for (const Row& row : rows) row.finish(arguments);
  }
}

}  // namespace sluice::device::recurrent
