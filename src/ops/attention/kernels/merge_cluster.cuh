#pragma once

// A split-KV merge that stays out of global memory. A block adds its warps' accumulators, and deals
// the totals out to the blocks of its cluster, each of which adds and stores its share.

#include "attention/kernels/rows.cuh"
#include "ops/attention/kernels/append_storage.cuh"

namespace sluice::device::attention {

template <Tiling kTiling, class Element, int kPack>
struct ClusterMerger {
  using Storage = AppendStorage<kTiling, kPack>;

  /// By one thread of each block, before the cluster's barrier.
  static void create() { received().init(1); }

  /// By the whole cluster.
  static __forceinline__ void finish(const Arguments& arguments, const Work& work, const auto& loop,
                                     int warp, uint32_t cluster) {
    Storage& storage = Storage::get();
    __syncwarp();
    loop.template leave<kPack, kPitch>(partials_of(warp), storage.statistics[warp]);
    __syncthreads();
    // The last thread most often has no quad.
    if (threadIdx.x == kTiling.consumer_threads() - 1)
      received().arrive_expecting(sizeof(Storage::inbox));
    const Rows<kTiling, Element, false> rows(arguments, work, Place<kTiling>(0));
    const auto store = [&](uint32_t quad, const PartialQuad& total) SLUICE_INLINE {
      rows.store_columns(quad / kRowQuads, quad % kRowQuads * 4, total.accum, total.statistics,
                         true);
    };
    const uint32_t rank = blockIdx.x & cluster - 1;
#pragma unroll 1
    for (uint32_t quad = threadIdx.x; quad < kQuads; quad += kTiling.consumer_threads()) {
      const PartialQuad total = add<kTiling.warps_keys>([&](int from) -> PartialQuad {
        const float* row = partials_of(from) + quad / kRowQuads * kPitch;
        return {{reinterpret_cast<const float4*>(row)[quad % kRowQuads]},
                storage.statistics[from][quad / kRowQuads]};
      });
      cluster == 1 ? store(quad, total) : send(quad & cluster - 1, (quad & -cluster) + rank, total);
    }
#pragma unroll 1
    for (uint32_t first = threadIdx.x * cluster; cluster > 1 && first < kQuads;
         first += kTiling.consumer_threads() * cluster) {
      received().wait(0);
      // A smaller cluster's parts are all taken equally often, which the reference makes up for.
      PartialQuad total = add<kMostAppendCluster>(
          [&](int from) { return storage.inbox[first + (from & cluster - 1)]; });
      total.statistics.reference -= __ffs(kMostAppendCluster) - __ffs(cluster);
      store(first + rank, total);
    }
  }

 private:
  static constexpr uint32_t kRowQuads = kTiling.value_dim / 4;
  static constexpr uint32_t kQuads = kPack * kRowQuads;
  /// The padding spreads a warp's writes over all banks.
  static constexpr int kPitch = kTiling.value_dim + 4;
  static_assert(kRowQuads % kMostAppendCluster == 0 &&
                4 * kMostAppendPack * kPitch <= sizeof(Storage::tiles[0]));

  static Barrier received() { return {shared_address(&Storage::get().received)}; }
  static float* partials_of(int warp) {
    return reinterpret_cast<float*>(Storage::get().tiles[warp]);
  }

  static void send(int rank, int index, const PartialQuad& quad) {
    const auto [x, y, z, w] = quad.accum[0];
    const float words[] = {x, y, z, w, quad.statistics.reference, quad.statistics.sum, 0, 0};
    const uint32_t place = shared_address(Storage::get().inbox + index);
    store_to_cluster_block(rank, place, received(), words);
    store_to_cluster_block(rank, place + 16, received(), words + 4);
  }

  template <int kCount, class PartOf>
  static __forceinline__ PartialQuad add(const PartOf& part_of) {
    float reference = kNoReference;
    unroll<kCount>([&](auto i) { reference = fmaxf(reference, part_of(i).statistics.reference); });
    PartialQuad total{{}, {reference, 0}};
    unroll<kCount>([&](auto i) {
      const PartialQuad part = part_of(i);
      const float weight = fast_exp2(part.statistics.reference - reference);
      add_weighted(total.accum[0], weight, part.accum[0]);
      total.statistics.sum = fmaf(weight, part.statistics.sum, total.statistics.sum);
    });
    return total;
  }
};

}  // namespace sluice::device::attention
