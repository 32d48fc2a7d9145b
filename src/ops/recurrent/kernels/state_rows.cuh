#pragma once

// One head's state in a block's registers, and its update by one token in fp32.

#include "device/copy.cuh"
#include "device/warp.cuh"
#include "ops/recurrent/kernels/gates.cuh"

namespace sluice::device::recurrent {

/// What one token brings to one head.
template <Shape kShape>
struct alignas(16) StagedToken {
  static constexpr int kDecays = kShape.is_kda() ? kShape.key_dim : 1;

  float channels[2 * kShape.key_dim + kShape.value_dim];  ///< The query, the key, the value.
  /// The decay less 1. A decay near 1 would be rounded the same way at every step, and drift.
  float losses[kDecays];
  float beta;
  float skip;
};

/// A few lanes share a row, which is one value channel, so a dot product takes few shuffles.
template <Shape kShape, class State>
class StateRows {
 public:
  static void prefetch(const Arguments& arguments, int slot, int head) {
    constexpr int kLine = 128 / sizeof(Storage), kLines = divide_up(kShape.key_dim, kLine);
    for (int at = threadIdx.x; at < kShape.value_dim * kLines; at += kStepThreads)
      prefetch_to_l2(arguments.state_row<Storage>(slot, head, at / kLines) + at % kLines * kLine);
  }

  __forceinline__ void load(const Arguments& arguments, int slot, int head, bool exists) {
    for_each_vector(arguments, slot, head, [&](float* own, const Storage* stored, bool is_inside) {
      Vector vector{};
      if (exists && is_inside) vector = __ldcs(reinterpret_cast<const Vector*>(stored));
      if constexpr (sizeof(Storage) == 4) {
        spread(own, vector);
      } else {
        const float2 low = unpack<State>(vector.x), high = unpack<State>(vector.y);
        spread(own, {low.x, low.y, high.x, high.y});
      }
    });
  }

  __forceinline__ void store(const Arguments& arguments, int slot, int head) {
    for_each_vector(arguments, slot, head, [](const float* own, Storage* stored, bool is_inside) {
      if (!is_inside) return;
      if constexpr (sizeof(Storage) == 4) {
        *reinterpret_cast<Vector*>(stored) = {own[0], own[1], own[2], own[3]};
      } else {
        *reinterpret_cast<Vector*>(stored) = {State::pair(own[0], own[1]),
                                              State::pair(own[2], own[3])};
      }
    });
  }

  /// Calls `write(row, output)` once for each row.
  __forceinline__ void advance(const StagedToken<kShape>& token, float scale, const auto& write) {
    const float* const query = token.channels;
    const float* const key = query + kShape.key_dim;
    const float* const value = key + kShape.key_dim;
    float updates[kPasses] = {};
    float key_squares = 0, query_squares = 0;
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      float keys[4], losses[4];
      read(keys, key, vector);
      if constexpr (kShape.is_kda()) read(losses, token.losses, vector);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        key_squares = fmaf(keys[i], keys[i], key_squares);
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          float& own = values_[pass][vector][i];
          own = fmaf(own, kShape.is_kda() ? losses[i] : token.losses[0], own);
          updates[pass] = fmaf(own, keys[i], updates[pass]);
        }
      }
    }
    const float key_factor = unit_factor(key_squares);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const float known =
          kShape.is_delta() ? key_factor * sum_over_lanes<kLanes>(updates[pass]) : 0;
      updates[pass] = key_factor * token.beta * (value[row(pass) % kShape.value_dim] - known);
    }
    float outputs[kPasses] = {};
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      float keys[4], queries[4];
      read(keys, key, vector);
      read(queries, query, vector);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        query_squares = fmaf(queries[i], queries[i], query_squares);
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          float& own = values_[pass][vector][i];
          own = fmaf(updates[pass], keys[i], own);
          outputs[pass] = fmaf(own, queries[i], outputs[pass]);
        }
      }
    }
    scale *= unit_factor(query_squares);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const float output = scale * sum_over_lanes<kLanes>(outputs[pass]);
      if (threadIdx.x % kLanes == 0 && row(pass) < kShape.value_dim)
        write(row(pass), kShape.is_delta() ? output : fmaf(token.skip, value[row(pass)], output));
    }
  }

 private:
  using Storage = typename State::Storage;
  using Vector = Choose<sizeof(Storage) == 4, float4, uint2>;
  static constexpr int kLanes = kShape.row_lanes();
  static constexpr int kPasses = kShape.row_passes();
  static constexpr int kVectors = kShape.row_vectors();

  static uint32_t row(int pass) {
    return pass * (kStepThreads / kLanes) + threadIdx.x % kStepThreads / kLanes;
  }
  static uint32_t column(int vector) { return 4 * (vector * kLanes + threadIdx.x % kLanes); }

  static void spread(float* four, float4 vector) {
    four[0] = vector.x, four[1] = vector.y, four[2] = vector.z, four[3] = vector.w;
  }
  static void read(float* four, const float* from, int vector) {
    spread(four, column(vector) < kShape.key_dim
                     ? *reinterpret_cast<const float4*>(from + column(vector))
                     : float4{});
  }
  static float unit_factor(float squares) {
    return kShape.is_delta() ? rsqrtf(sum_over_lanes<kLanes>(squares) + kL2Epsilon) : 1;
  }

  __forceinline__ void for_each_vector(const Arguments& arguments, int slot, int head,
                                       const auto& visit) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      Storage* const stored = arguments.state_row<Storage>(slot, head, row(pass));
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        visit(values_[pass][vector], stored + column(vector),
              row(pass) < kShape.value_dim && column(vector) < kShape.key_dim);
      }
    }
  }

  float values_[kPasses][kVectors][4];
};

}  // namespace sluice::device::recurrent
