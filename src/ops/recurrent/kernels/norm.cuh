#pragma once

// The gated norm, in place on an output that holds bf16.

#include "device/warp.cuh"
#include "ops/recurrent/kernels/gates.cuh"
#include "ops/recurrent/kernels/spans.cuh"

namespace sluice::device::recurrent {

/// A thread's columns of one of the norm's groups. Every thread of a block takes part in `finish`.
template <Shape kShape, class Element>
class NormColumns {
 public:
  static constexpr int kWidth = kShape.norm_width();
  static constexpr int kLanes = kShape.norm_lanes();
  static constexpr int kVectors = divide_up(kWidth, 8 * kLanes);
  static constexpr int kRowsAtOnce = kNormThreads / kLanes;

  struct Row {
    uint16_t* first = nullptr;  ///< Null for a token that does not exist.
    uint4 outputs[kVectors] = {};
    uint4 gates[kVectors] = {};
  };

  __forceinline__ NormColumns(const Arguments& arguments, int group)
      : arguments_(arguments), first_column_(group * kWidth) {
    if constexpr (kVectors == 1) load_weights(0);
  }

  /// From `staged` or else past L1, since other blocks may have written the row.
  [[nodiscard]] __forceinline__ Row load(int token, bool exists,
                                         const uint16_t* staged = nullptr) const {
    Row row;
    if (exists) row.first = arguments_.output.at(token, first_column_);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (!exists || column(i) >= kWidth) continue;
      row.outputs[i] = staged != nullptr
                           ? *reinterpret_cast<const uint4*>(staged + column(i))
                           : __ldcg(reinterpret_cast<const uint4*>(row.first + column(i)));
      row.gates[i] =
          *reinterpret_cast<const uint4*>(arguments_.gate.at(token, first_column_ + column(i)));
    }
    return row;
  }

  __forceinline__ void finish(const Row& row) {
    float values[kVectors][8];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if constexpr (kVectors > 1) load_weights(i);
      arguments_.norm_weight.convert(values[i], weights_);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const float output = BF16::to_float(half_of(row.outputs[i], j));
        const float gate = Element::to_float(half_of(row.gates[i], j));
        const float gated =
            output * (kShape.norm == Norm::ThenSigmoid ? sigmoid(gate) : silu(gate));
        const float measured = kShape.norm == Norm::AfterSilu ? gated : output;
        squares = fmaf(measured, measured, squares);
        values[i][j] *= gated;
      }
    }
    const float factor = rsqrtf(sum_over_row(squares) * (1.0F / kWidth) + arguments_.epsilon);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const auto word = [&](int j) {
        return Element::pair(values[i][2 * j] * factor, values[i][2 * j + 1] * factor);
      };
      if (row.first != nullptr && column(i) < kWidth)
        *reinterpret_cast<uint4*>(row.first + column(i)) = {word(0), word(1), word(2), word(3)};
    }
  }

 private:
  static int column(int vector) { return 8 * (vector * kLanes + threadIdx.x % kLanes); }

  __forceinline__ void load_weights(int vector) {
    const int first = kShape.norm == Norm::AfterSilu ? first_column_ : 0;
    arguments_.norm_weight.load(weights_, 0, first + min(column(vector), kWidth - 8),
                                [](int i) { return i; });
  }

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

  const Arguments& arguments_;
  int first_column_;
  uint32_t weights_[8];
};

/// A block has one group, for some of the tokens of one span.
template <Shape kShape, class Element>
__forceinline__ void normalize_span(const Arguments& arguments) {
  using Columns = NormColumns<kShape, Element>;
  pdl_launch_and_wait();
  const int groups = arguments.heads * kShape.value_dim / Columns::kWidth;
  Columns columns(arguments, blockIdx.y % groups);
  const Span span = find_span(arguments.batch, blockIdx.x, kMostSteps);
  if (!span.is_live) return;
  const int first = span.first + blockIdx.y / groups * kNormPasses * Columns::kRowsAtOnce +
                    threadIdx.x / Columns::kLanes;
  constexpr int kInFlight = Columns::kVectors == 1 ? kNormPasses : 1;
#pragma unroll 1
  for (int pass = 0; pass < kNormPasses; pass += kInFlight) {
    typename Columns::Row rows[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int token = first + (pass + i) * Columns::kRowsAtOnce;
      rows[i] = columns.load(token, token < span.end);
    }
#pragma unroll
    for (const auto& row : rows) columns.finish(row);
  }
}

}  // namespace sluice::device::recurrent
