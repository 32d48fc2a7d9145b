#pragma once

// A cluster multiplies one group of tokens by some 16-row tiles of its adapter's A. K is split over
// the cluster's warps, which load their operands straight into registers: K may come in any order,
// so a lane takes 8 consecutive values.
//
//   warps --shared memory--> one warp for each fragment --st.async--> the block that stores it

#include "device/copy.cuh"
#include "device/mma.cuh"
#include "device/predicated.cuh"
#include "ops/lora/kernels/groups.cuh"

namespace sluice::device::lora {

template <ShrinkTiling kTiling, class Element>
class Shrink {
  static constexpr int kRowTiles = kTiling.row_tiles;
  static constexpr int kTokenTiles = kTiling.token_tiles;
  static constexpr int kFragments = kRowTiles * kTokenTiles;

 public:
  struct Sums {
    float accum[kFragments][4];
    float scale;
  };

  explicit Shrink(const ShrinkArguments& arguments) : arguments_(arguments) {}

  __forceinline__ void run() {
    pdl_launch_dependents();
    if constexpr (kTiling.has_clusters) {
      if (arguments_.cluster > 1) {
        if (threadIdx.x == 0) arrived().init(1);
        fence_barrier_init();
        __syncthreads();
        arrive_at_cluster();
        wait_for_cluster();
      }
    }
    for_each_group<kTokenTiles * kTileTokens, kTokenTiles == 1>(arguments_.assignment, true, *this);
  }

  void prefetch(const Group& group) const {
    const Place place = place_of(0);
    const int row = lane_index() % kTileRows;
    if (place.row + row >= group.rank) return;
    const uint16_t* values = row_at(group, place, row);
#pragma unroll 1
    for (int column = begin_ + lane_index() / kTileRows * kStepColumns; column < end_;
         column += 2 * kStepColumns) {
      prefetch_to_l2(values + column);
    }
  }

  __forceinline__ void multiply(const Group& group, Sums& sums) const {
    const int own = lane_index() / 4;
    const uint16_t* rows[kRowTiles];
    int rows_left[kRowTiles];
    bool has_rows = false;
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      const Place place = place_of(i);
      rows[i] = row_at(group, place, own);
      rows_left[i] = group.rank - place.row;
      has_rows |= rows_left[i] > 0;
    }
    if (!has_rows) return;
    const uint16_t* tokens[kTokenTiles];
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j)
      tokens[j] = arguments_.input + group.token(kTileTokens * j + own) * arguments_.input_stride;
    sums.scale = arguments_.scales[group.slot];

#pragma unroll 1
    for (int first = begin_; first < end_; first += kTiling.depth * kStepColumns) {
      uint4 a[kTiling.depth][kRowTiles][2], x[kTiling.depth][kTokenTiles];
      unroll<kTiling.depth>([&](auto step) SLUICE_INLINE {
        const int column = first + step * kStepColumns + lane_index() % 4 * 8;
#pragma unroll
        for (int i = 0; i < 2 * kRowTiles; ++i) {
          a[step][i / 2][i % 2] =
              load_or_zero<uint4>(column < end_ && i % 2 * 8 < rows_left[i / 2],
                                  rows[i / 2] + i % 2 * 8 * arguments_.row_stride + column);
        }
#pragma unroll
        for (int j = 0; j < kTokenTiles; ++j) {
          x[step][j] = load_or_zero<uint4>(column < end_ && kTileTokens * j + own < group.count,
                                           tokens[j] + column);
        }
      });
      unroll<kTiling.depth * kFragments>([&](auto index) SLUICE_INLINE {
        constexpr int kStep = index / kFragments, kFragment = index % kFragments;
        const auto& [low, high] = a[kStep][kFragment / kTokenTiles];
        const uint4& inputs = x[kStep][kFragment % kTokenTiles];
        const uint32_t left[] = {low.x, high.x, low.y, high.y, low.z, high.z, low.w, high.w};
        const uint32_t right[] = {inputs.x, inputs.y, inputs.z, inputs.w};
        warp_mma<Element>(sums.accum[kFragment], left, right);
        warp_mma<Element>(sums.accum[kFragment], left + 4, right + 2);
      });
    }
  }

  /// The split-K reduction, in a fixed order. By the whole cluster.
  __forceinline__ void finish(const Group& group, const Sums& sums) {
    __shared__ float4 by_warp[kFragments][kTiling.warps][kWarpSize];
    if (round_ > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const float* accum = sums.accum[i];
      by_warp[i][warp_][lane_index()] = {accum[0], accum[1], accum[2], accum[3]};
    }
    __syncthreads();
    if constexpr (kTiling.has_clusters) {
      if (arguments_.cluster > 1) reduce_over_cluster(group, sums.scale, by_warp);
    }
    if (arguments_.cluster == 1) {
      for (int i = warp_; i < kFragments; i += kTiling.warps)
        store(group, i, sum_of(by_warp[i], kTiling.warps), sums.scale);
    }
    ++round_;
  }

 private:
  /// Where a tile of rows starts. One past the last part has a row that no rank reaches.
  struct Place {
    int part;
    int row;
  };

  [[nodiscard]] Place place_of(int tile) const {
    const int part_tiles = divide_up(arguments_.assignment.pool_rank, kTileRows);
    const int part = (first_tile_ + tile) / part_tiles;
    return {part, part < arguments_.parts ? (first_tile_ + tile - part * part_tiles) * kTileRows
                                          : kMostRank};
  }
  [[nodiscard]] const uint16_t* row_at(const Group& group, Place place, int row) const {
    return arguments_.a + group.slot * arguments_.slot_stride +
           place.part * arguments_.part_stride + (place.row + row) * arguments_.row_stride;
  }

  static Barrier arrived() {
    __shared__ uint64_t barrier;
    return {shared_address(&barrier)};
  }

  static float4 sum_of(const float4 (*partials)[kWarpSize], int count) {
    float4 sum = partials[0][lane_index()];
#pragma unroll
    for (int i = 1; i < 8; ++i) {
      static_assert(kTiling.warps <= 8 && kMostCluster <= 8);
      const auto [x, y, z, w] = i < count ? partials[i][lane_index()] : float4{};
      sum.x += x, sum.y += y, sum.z += z, sum.w += w;
    }
    return sum;
  }

  /// Fragment i goes to block i % cluster, which keeps each sender's apart.
  __forceinline__ void reduce_over_cluster(
      const Group& group, float scale, const float4 (*by_warp)[kTiling.warps][kWarpSize]) const {
    __shared__ float4 by_block[divide_up(kFragments, kMostCluster) * kMostCluster][kWarpSize];
    const int cluster = arguments_.cluster;
    if (round_ > 0) {  // Every block has then read the round before.
      arrive_at_cluster();
      wait_for_cluster();
    }
#pragma unroll 1
    for (int i = warp_; i < kFragments; i += kTiling.warps) {
      const auto [x, y, z, w] = sum_of(by_warp[i], kTiling.warps);
      const float values[] = {x, y, z, w};
      const int owner = i & (cluster - 1);
      store_to_cluster_block(owner, shared_address(&by_block[i - owner + block_][lane_index()]),
                             arrived(), values);
    }
    if (threadIdx.x == 0) {
      const int owned = divide_up(kFragments - block_, cluster);
      arrived().arrive_expecting(owned * cluster * static_cast<int>(sizeof(by_block[0])));
    }
    for (int i = block_ + warp_ * cluster; i < kFragments; i += kTiling.warps * cluster) {
      arrived().wait(round_ % 2);
      store(group, i, sum_of(by_block + i - block_, cluster), scale);
    }
  }

  void store(const Group& group, int fragment, float4 sum, float scale) const {
    const Place place = place_of(fragment / kTokenTiles);
    const Shrunk& output = arguments_.output;
    uint16_t* first = output.data + place.part * output.part_stride + place.row + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int member = fragment % kTokenTiles * kTileTokens + lane_index() % 4 * 2 + i;
      uint16_t* values = first + group.token(member) * output.token_stride;
      const int rows = member < group.count ? group.rank - place.row : 0;
      store_if(rows > 0, values, Element::from_float((i == 0 ? sum.x : sum.y) * scale));
      store_if(rows > 8, values + 8, Element::from_float((i == 0 ? sum.z : sum.w) * scale));
    }
  }

  const ShrinkArguments& arguments_;
  int warp_ = warp_index();
  int block_ = blockIdx.x % arguments_.cluster;  ///< In its cluster.
  int first_tile_ = blockIdx.x / arguments_.cluster * kRowTiles;
  int begin_ = (block_ * kTiling.warps + warp_) * arguments_.warp_steps * kStepColumns;
  int end_ = min(begin_ + arguments_.warp_steps * kStepColumns, arguments_.k);
  int round_ = 0;
};

}  // namespace sluice::device::lora
