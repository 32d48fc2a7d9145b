#pragma once

// The split-K reduction of warps that share channels: first within the block, then across the
// cluster, whose links are slow. Each time the fragments are dealt to those warps in turn, written
// to shared memory, and summed in a fixed order.

#include "device/unroll.cuh"
#include "gemm/kernels/warp_place.cuh"

namespace sluice::device {

inline uint32_t fragment_slot(uint32_t base, uint32_t index) {
  return base + index * Tiling::kFragmentBytes + lane_index() * 16;
}

inline void write_fragment(uint32_t slot, const float* values) {
  *shared_pointer<float4>(slot) = {values[0], values[1], values[2], values[3]};
}

template <int kCount>
void sum_fragments(uint32_t first_slot, float* totals) {
  float4 sum = *shared_pointer<float4>(first_slot);
#pragma unroll
  for (int i = 1; i < kCount; ++i) {
    const float4 more = *shared_pointer<float4>(first_slot + i * Tiling::kFragmentBytes);
    sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
  }
  totals[0] = sum.x, totals[1] = sum.y, totals[2] = sum.z, totals[3] = sum.w;
}

template <Tiling kTiling, class Epilogue, int kTiles, int kAccums>
__forceinline__ void reduce_split_k_and_store(const float (&accum)[kTiles][kAccums],
                                              const auto& pipeline, WarpPlace<kTiling> place,
                                              const Epilogue& epilogue) {
  constexpr int kWarps = kTiling.warps_k;
  constexpr int kCluster = kTiling.cluster;
  constexpr int kSplits = kWarps * kCluster;
  constexpr int kGroups = kAccums / 4;
  constexpr int kFragments = kTiles * kGroups;
  constexpr int kAfterBlock = divide_up(kFragments, kWarps);
  constexpr int kAfterCluster = divide_up(kFragments, kSplits);
  constexpr int kConsumers = kTiling.consumer_threads();
  using Storage = SharedStorage<kTiling>;
  const int rank = blockIdx.x % kCluster;
  float totals[kAfterBlock * 4] = {};

  if constexpr (kCluster > 1) arrive_at_cluster();
  sync_consumers<kConsumers>();
  if constexpr (kWarps > 1) {
    const auto slot = [&](int fragment, int from_warp) {
      return fragment_slot(pipeline.base + SLUICE_OFFSET(Storage, epilogue.block_partials),
                           (place.along_n * kFragments + fragment) * kWarps + from_warp);
    };
    unroll<kFragments>([&](auto i) {
      write_fragment(slot(i, place.along_k), accum[i / kGroups] + i % kGroups * 4);
    });
    sync_consumers<kConsumers>();
    unroll<kAfterBlock>([&](auto i) {
      const int fragment = i * kWarps + place.along_k;
      if (fragment < kFragments) sum_fragments<kWarps>(slot(fragment, 0), totals + 4 * i);
    });
  } else {
    unroll<kTiles>([&](auto tile) {
#pragma unroll
      for (int i = 0; i < kAccums; ++i) totals[tile * kAccums + i] = accum[tile][i];
    });
  }

  if constexpr (kCluster > 1) {
    const Barrier received = pipeline.partials_received();
    const int warp = place.along_k * kTiling.warps_n + place.along_n;
    const auto slot = [&](int round, int from_rank) {
      return fragment_slot(pipeline.base + SLUICE_OFFSET(Storage, epilogue.cluster_partials),
                           (warp * kAfterCluster + round) * kCluster + from_rank);
    };
    if (threadIdx.x == 0) {
      received.arrive_expecting(divide_up(kAfterBlock - rank, kCluster) * (kCluster - 1) *
                                kConsumers * 16);
    }
    wait_for_cluster();
    unroll<kAfterBlock>([&](auto i) {
      if (i % kCluster == rank) {
        write_fragment(slot(i / kCluster, rank), totals + 4 * i);
      } else {
        store_to_cluster_block(i % kCluster, slot(i / kCluster, rank), received, totals + 4 * i);
      }
    });
    received.wait(0);
    unroll<kAfterCluster>([&](auto i) {
      if (i * kCluster + rank < kAfterBlock) sum_fragments<kCluster>(slot(i, 0), totals + 4 * i);
    });
  }

  // Where it can, a warp stores all its fragments of a tile with one call.
  constexpr int kRun = kGroups % kSplits == 0 ? kGroups / kSplits : 1;
  unroll<kAfterCluster / kRun>([&](auto run) SLUICE_INLINE {
    const uint32_t first = run * kRun * kSplits + rank * kWarps + place.along_k;
    if (first < kFragments) {
      epilogue.template store<kRun, kSplits>(first / kGroups, first % kGroups,
                                             totals + 4 * kRun * run);
    }
  });
}

}  // namespace sluice::device
