#pragma once

// From a warp's accumulators to the output, or to partial sums that are added later.

#include "attention/kernels/output_gate.cuh"
#include "attention/kernels/softmax.cuh"
#include "device/predicated.cuh"
#include "device/unroll.cuh"

namespace sluice::device::attention {

inline void add_weighted(float4& sum, float weight, float4 more) {
  sum = {fmaf(weight, more.x, sum.x), fmaf(weight, more.y, sum.y), fmaf(weight, more.z, sum.z),
         fmaf(weight, more.w, sum.w)};
}

template <Tiling kTiling>
struct Place {
  int row_group;
  int along_keys;
  int along_columns;

  explicit Place(uint32_t warp)
      : row_group(kTiling.warps_rows > 1 ? warp / kTiling.row_group_warps() : 0),
        along_keys(warp % kTiling.warps_keys),
        along_columns(warp / kTiling.warps_keys % kTiling.warps_columns) {}

  [[nodiscard]] int first_row() const { return row_group * kWarpRows; }
};

/// Of each 16 columns, a lane has 2t, 2t + 1, 2t + 8 and 2t + 9; or with kAdjacent, 4t to 4t + 3.
template <Tiling kTiling, class Element, bool kAdjacent>
struct Rows {
  static constexpr int kDim = kTiling.value_dim;
  static constexpr int kGroups = kDim / 16 / kTiling.warps_columns;
  static constexpr int kPartialFloats = kWarpRows * kDim;
  using Accumulators = float[8 * kGroups];

  Rows(const Arguments& arguments, const Work& work, Place<kTiling> place)
      : arguments(arguments), work(work), place(place) {}

  const Arguments& arguments;
  const Work& work;
  Place<kTiling> place;

  /// Partial sums are [kDim / 16][kWarpRows][16].
  static int partial_offset(int row, int column) {
    return (column / 16 * kWarpRows + row) * 16 + column % 16;
  }

  [[nodiscard]] int row_count() const {
    return min(work.tokens * arguments.pack - place.first_row(), kWarpRows);
  }
  [[nodiscard]] uint16_t* output(Row row) const {
    return arguments.output + (work.first_token + row.token) * arguments.output_stride +
           (work.first_head + row.head) * arguments.output_head_stride;
  }

  [[nodiscard]] bool has_column(int column) const {
    return !kTiling.padded || column < arguments.dims[1];
  }

  /// The gates of two or four columns of a row, if each output has one. Load all before the first
  /// store, which they could not pass.
  template <class Words>
  [[nodiscard]] Words load_gates(Row row, int column) const {
    if constexpr (!kTiling.gates_each_output()) return {};
    return *reinterpret_cast<const Words*>(gates_of(arguments, work, row) +
                                           (has_column(column) ? 2 * column : 0));
  }

  /// Two outputs, rounded.
  static uint32_t gated_pair(float first, float second, uint32_t gates) {
    if constexpr (kTiling.gates_each_output()) {
      first *= gate_factor<kTiling.gate>(Element::to_float(gates));
      second *= gate_factor<kTiling.gate>(Element::to_float(gates >> 16));
    }
    return Element::pair(first, second);
  }

  /// Returns what a row's accumulators are multiplied by.
  float conclude(Row row, RowStatistics total, bool writes_lse) const {
    constexpr float kLn2 = 0.693147181f;
    float share = 1;
    if (arguments.sinks != nullptr) {
      const int head = work.first_head + min(row.head, work.heads - 1);
      // Every kernel must round it alike, so it may not become part of an FMA.
      const float sink =
          __fmul_rn(arguments.sinks_are_f32
                        ? static_cast<const float*>(arguments.sinks)[head]
                        : Element::to_float(static_cast<const uint16_t*>(arguments.sinks)[head]),
                    1 / kLn2);
      const float reference = fmaxf(total.reference, sink);
      share = fast_exp2(total.reference - reference);
      total = {reference, fmaf(total.sum, share, fast_exp2(sink - reference))};
    }
    if (writes_lse && arguments.lse != nullptr) {
      arguments
          .lse[(work.first_token + row.token) * arguments.lse_stride + work.first_head + row.head] =
          (total.reference + __log2f(total.sum)) * kLn2;
    }
    const float factor = total.sum == 0 ? 0 : __fdividef(share * arguments.value_scale, total.sum);
    if constexpr (!kTiling.gate_per_head) return factor;
    const FloatType type = arguments.gates.type;
    const uint32_t bits = load_float_bits(gates_of(arguments, work, row), type, 0);
    return factor * gate_factor<kTiling.gate>(float_from_bits(bits, type));
  }

  __forceinline__ void store(const Accumulators& accum, const RowStatistics (&rows)[2]) const {
    const int lane = lane_index();
    const bool odd = lane % 2 == 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row(arguments, place.first_row() + lane / 4 + 8 * half);
      const bool exists = row.is_in(work);
      const float factor = conclude(row, {rows[half].reference, sum_over_lanes<4>(rows[half].sum)},
                                    exists && lane % 4 == 0 && place.along_columns == 0);
      const int first_column = place.along_columns * kGroups * 16;
      const int own_column = kAdjacent ? lane % 4 * 4 : lane % 2 * 8 + lane / 2 % 2 * 4;
      uint16_t* columns = output(row) + first_column + own_column;
      uint32_t gates[2 * kGroups];
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        const int within = kAdjacent ? lane % 4 * 4 + i % 2 * 2 : lane % 4 * 2 + i % 2 * 8;
        gates[i] = load_gates<uint32_t>(row, first_column + i / 2 * 16 + within);
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const float* own = accum + 8 * group + 2 * half;
        uint32_t first = gated_pair(own[0] * factor, own[1] * factor, gates[2 * group]);
        uint32_t second = gated_pair(own[4] * factor, own[5] * factor, gates[2 * group + 1]);
        if constexpr (!kAdjacent) {
          // Neighbours swap a word, so that four lanes write a whole sector.
          const uint32_t theirs = __shfl_xor_sync(kAllLanes, odd ? first : second, 1);
          first = odd ? theirs : first;
          second = odd ? second : theirs;
        }
        store_if(exists && has_column(first_column + own_column + 16 * group), columns + 16 * group,
                 first, second);
      }
    }
  }

  __forceinline__ void leave(const Accumulators& accum, const RowStatistics (&rows)[2],
                             float* partial, RowStatistics* statistics) const {
    const int lane = lane_index();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane / 4 + 8 * half;
      const float sum = sum_over_lanes<4>(rows[half].sum);
      if (row >= row_count()) continue;
      if (lane % 4 == 0 && place.along_columns == 0) statistics[row] = {rows[half].reference, sum};
      float* columns = partial + (place.along_columns * kGroups * kWarpRows + row) * 16 +
                       lane % 4 * (kAdjacent ? 4 : 2);
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        *reinterpret_cast<float2*>(columns + i / 2 * kWarpRows * 16 +
                                   i % 2 * (kAdjacent ? 2 : 8)) = {accum[4 * i + 2 * half],
                                                                   accum[4 * i + 2 * half + 1]};
      }
    }
  }

  /// Consecutive columns of one of the row group's rows.
  template <int kQuads>
  __forceinline__ void store_columns(int index, int column, const float4 (&accum)[kQuads],
                                     RowStatistics total, bool is_own) const {
    const Row row(arguments, place.first_row() + index);
    const bool exists = is_own && row.is_in(work);
    uint2 gates[kQuads];
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad)
      gates[quad] = load_gates<uint2>(row, column + 4 * quad);
    const float factor = conclude(row, total, exists && column == 0);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const auto [x, y, z, w] = accum[quad];
      store_if(exists && has_column(column + 4 * quad), output(row) + column + 4 * quad,
               gated_pair(x * factor, y * factor, gates[quad].x),
               gated_pair(z * factor, w * factor, gates[quad].y));
    }
  }
};

}  // namespace sluice::device::attention
