#pragma once

// A head's state on its way through a block, and its update by one token in fp32. Each row is one
// value channel, which no other affects. So the block takes a round of rows through all its tokens,
// while the next round arrives.

#include "device/copy.cuh"
#include "device/predicated.cuh"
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

/// One round, in registers. A few lanes share a row, so a dot product takes few shuffles.
template <Shape kShape, class State, bool kTma>
class StateRows {
 public:
  static void prefetch(const Arguments& arguments, int slot, int head, int round, int rounds) {
    constexpr int kLine = 128 / sizeof(Storage), kLines = divide_up(kShape.key_dim, kLine);
    const int end = min((round + rounds) * kRoundRows, kShape.value_dim) * kLines;
    for (int at = round * kRoundRows * kLines + threadIdx.x; at < end; at += kStepThreads)
      prefetch_to_l2(arguments.state_row<Storage>(slot, head, at / kLines) + at % kLines * kLine);
  }

  /// By every thread, before any request.
  static void set_up() {
    if (kTma && lane_index() == 0) landed().init(1), fence_barrier_init();
    __syncwarp();
  }

  /// Into the warp's own shared memory. Plain loads in flight would need room in L1, of which a
  /// kernel that starts beside others has little.
  static __forceinline__ void request(const Arguments& arguments, int slot, int head, int round,
                                      bool exists) {
    if constexpr (kTma) return request_by_tma(arguments, slot, head, round * kRoundRows, exists);
    for_each_vector(arguments, exists ? slot : 0, head, round * kRoundRows,
                    [&](int pass, int vector, const Storage* stored, bool is_inside) {
                      cp_async<sizeof(Vector)>(landing(pass, vector),
                                               is_inside ? stored : arguments.state,
                                               exists && is_inside ? sizeof(Vector) : 0);
                    });
  }

  /// For the request that so many came before.
  static void wait(int before) { kTma ? landed().wait(before % 2) : cp_async_wait_all(); }

  __forceinline__ void take(int round, bool exists) {
    first_ = round * kRoundRows;
#pragma unroll
    for (int i = 0; i < kPasses * kVectors; ++i) {
      const int pass = i / kVectors;
      Vector vector{};
      if (!kTma || (exists && has_row(first_, pass) && column(i % kVectors) < kShape.key_dim))
        vector = *shared_pointer<Vector>(landing(pass, i % kVectors));
      float* const own = values_[i / kVectors][i % kVectors];
      if constexpr (sizeof(Storage) == 4) {
        spread(own, vector);
      } else {
        const float2 low = unpack<State>(vector.x), high = unpack<State>(vector.y);
        spread(own, {low.x, low.y, high.x, high.y});
      }
    }
  }

  /// Between take() and the next request, whose TMA could overtake those loads.
  static void finish_reads() {
    if constexpr (kTma) fence_proxy_async();
  }

  __forceinline__ void store(const Arguments& arguments, int slot, int head) const {
    for_each_vector(
        arguments, slot, head, first_, [&](int pass, int vector, Storage* stored, bool is_inside) {
          const float* const own = values_[pass][vector];
          store_if(is_inside, stored, State::pair(own[0], own[1]), State::pair(own[2], own[3]));
        });
  }

  /// Calls `write(row, output)` once for each row, when its value is no longer needed.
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
    __syncwarp();  // The keys are then read again, which saves their registers.
    float outputs[kPasses] = {}, skipped[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const float known =
          kShape.is_delta() ? key_factor * sum_over_lanes<kLanes>(updates[pass]) : 0;
      const float own = has_row(first_, pass) ? value[row(first_, pass)] : 0;
      updates[pass] = key_factor * token.beta * (own - known);
      skipped[pass] = kShape.is_delta() ? 0 : token.skip * own;
    }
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
      const float output = fmaf(scale, sum_over_lanes<kLanes>(outputs[pass]), skipped[pass]);
      if (threadIdx.x % kLanes == 0 && has_row(first_, pass)) write(row(first_, pass), output);
    }
  }

 private:
  using Storage = typename State::Storage;
  using Vector = Choose<sizeof(Storage) == 4, float4, uint2>;
  static constexpr int kLanes = kShape.row_lanes();
  static constexpr int kRoundRows = kShape.round_rows();
  static constexpr int kPasses = kRowsPerThread;
  static constexpr int kVectors = kShape.row_vectors();

  static int row(int first, int pass) {
    return first + pass * (kStepThreads / kLanes) + threadIdx.x / kLanes;
  }
  static bool has_row(int first, int pass) {
    return kShape.value_dim % kRoundRows == 0 || row(first, pass) < kShape.value_dim;
  }
  static uint32_t column(int vector) { return 4 * (vector * kLanes + threadIdx.x % kLanes); }
  static uint32_t row_landing(int pass) {
    return shared_base() + row(0, pass) * kVectors * kLanes * sizeof(Vector);
  }
  /// TMA copies whole rows. A cp.async is faster where a warp's vectors land side by side.
  static uint32_t landing(int pass, int vector) {
    if constexpr (kTma) return row_landing(pass) + column(vector) * sizeof(Storage);
    return shared_base() +
           ((pass * kVectors + vector) * kStepThreads + threadIdx.x) * sizeof(Vector);
  }
  static Barrier landed() {
    __shared__ uint64_t by_warp[kStepThreads / kWarpSize];
    return {shared_address(by_warp + threadIdx.x / kWarpSize)};
  }

  /// The first lanes of a row copy it, one for each pass. Lines that are loaded as evict_last and
  /// then overwritten cost DRAM less time, as measured, and the store ends that priority.
  static __forceinline__ void request_by_tma(const Arguments& arguments, int slot, int head,
                                             int first, bool exists) {
    constexpr int kBytes = kShape.key_dim * sizeof(Storage);
    const int pass = threadIdx.x % kLanes;
    const bool copies = exists && pass < kPasses && has_row(first, pass);
    const int rows = __popc(__ballot_sync(kAllLanes, copies));
    if (lane_index() == 0) landed().arrive_expecting(rows * kBytes);
    if (!copies) return;
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_last.b64 policy;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], policy; }" ::"r"(row_landing(pass)),
        "l"(arguments.state_row<Storage>(slot, head, row(first, pass))), "n"(kBytes),
        "r"(landed().address)
        : "memory");
  }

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

  static __forceinline__ void for_each_vector(const Arguments& arguments, int slot, int head,
                                              int first, const auto& visit) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      Storage* const stored = arguments.state_row<Storage>(slot, head, row(first, pass));
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        visit(pass, vector, stored + column(vector),
              has_row(first, pass) && column(vector) < kShape.key_dim);
      }
    }
  }

  int first_;
  float values_[kPasses][kVectors][4];
};

}  // namespace sluice::device::recurrent
