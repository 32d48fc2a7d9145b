#pragma once

// The split-KV merge of chunk_loop.cuh's accumulators, within a cluster. Groups of 16 columns are
// dealt out to its blocks, where a warp adds and stores each.

#include "attention/kernels/rows.cuh"
#include "ops/attention/kernels/chunk_loop.cuh"

namespace sluice::device::attention {

template <Tiling kTiling, class Element>
struct ChunkMerger {
  using Storage = LatentStorage<kTiling>;
  using Loop = ChunkLoop<kTiling, Element>;

  /// By one thread of each block, before the cluster's barrier, as is expect().
  static void create() { received().init(1); }
  static void expect(int cluster) {
    received().arrive_expecting(sizeof(Storage::inbox) + cluster * sizeof(Storage::statistics[0]));
  }

  /// By the cluster's warps that have values.
  static __forceinline__ void finish(const Arguments& arguments, const Work& work, const Loop& loop,
                                     int warp, int cluster) {
    Storage& storage = Storage::get();
    const int rank = blockIdx.x & cluster - 1;
    unroll<Loop::kSteps>([&](auto step) {
      const int group = warp * Loop::kSteps + step;
      store_to_cluster_block(
          group & cluster - 1,
          shared_address(storage.inbox[(group & -cluster) + rank] + lane_index()), received(),
          loop.accum[step]);
    });
    const float words[4] = {loop.head.reference, sum_over_lanes<kWarpSize>(loop.head.sum)};
    if (lane_index() < cluster) {
      store_to_cluster_block(lane_index(), shared_address(storage.statistics[rank] + warp),
                             received(), words);
    }
#pragma unroll 1
    for (int first = warp * cluster; first < kGroups; first += kLatentPack * cluster) {
      received().wait(0);
      add_and_store(arguments, work, first, cluster, 16 * (first + rank));
    }
  }

 private:
  static constexpr int kGroups = kTiling.value_dim / 16;

  static Barrier received() { return {shared_address(&Storage::get().received)}; }

  /// Lane 4g + t weighs parts g and g + 8 for heads 2t and 2t + 1, and then stores head g.
  static __forceinline__ void add_and_store(const Arguments& arguments, const Work& work, int first,
                                            int cluster, int column) {
    const Storage& storage = Storage::get();
    const Rows<kTiling, Element, false> rows(arguments, work, Place<kTiling>(0));
    const int lane = lane_index();
    float weights[2][2];
    RowStatistics totals[2];
    unroll<2>([&](auto i) {
      RowStatistics parts[2];
      unroll<2>([&](auto half) {
        const int part = lane / 4 + 8 * half;
        parts[half] = part < cluster ? storage.statistics[part][lane % 4 * 2 + i].row
                                     : RowStatistics{kNoReference, 0};
      });
      float reference = fmaxf(parts[0].reference, parts[1].reference);
      across_groups([&](int bit) {
        reference = fmaxf(reference, __shfl_xor_sync(kAllLanes, reference, bit));
      });
      unroll<2>(
          [&](auto half) { weights[half][i] = fast_exp2(parts[half].reference - reference); });
      float sum = fmaf(weights[0][i], parts[0].sum, weights[1][i] * parts[1].sum);
      across_groups([&](int bit) { sum += __shfl_xor_sync(kAllLanes, sum, bit); });
      totals[i] = {reference, sum};
    });

    float sums[4] = {};
    // Parts past the cluster have no weight, unless no part has a key, and then all are zeros.
    unroll<kMostLatentCluster>([&](auto part) {
      const auto [x, y, z, w] = storage.inbox[first + (part & cluster - 1)][lane];
      const auto weight = [&](int i) {
        return __shfl_sync(kAllLanes, weights[part / 8][i], part % 8 * 4 + lane % 4);
      };
      const float even = weight(0), odd = weight(1);
      sums[0] = fmaf(even, x, sums[0]), sums[1] = fmaf(odd, y, sums[1]);
      sums[2] = fmaf(even, z, sums[2]), sums[3] = fmaf(odd, w, sums[3]);
    });

    float factors[2];
    unroll<2>([&](auto i) {
      const Row row(arguments, lane % 4 * 2 + i);
      factors[i] = rows.conclude(row, totals[i], row.is_in(work) && column == 0 && lane < 4);
    });
    const Row row(arguments, lane / 4);
    unroll<2>([&](auto half) {
      const uint32_t pair = transpose_matrix(
          Element::pair(sums[2 * half] * factors[0], sums[2 * half + 1] * factors[1]));
      if (row.is_in(work))
        reinterpret_cast<uint32_t*>(rows.output(row) + column)[4 * half + lane % 4] = pair;
    });
  }

  template <class Step>
  static __forceinline__ void across_groups(const Step& step) {
    step(4), step(8), step(16);
  }
};

}  // namespace sluice::device::attention
