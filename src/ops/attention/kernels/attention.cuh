#pragma once

// The attention kernel. The first warps of a block are consumers. Of the rest, one finds the work
// and loads its keys, and two follow it with the values and the queries.

#include "ops/attention/kernels/loaders.cuh"
#include "ops/attention/kernels/schedulers.cuh"
#include "ops/attention/kernels/warp_loop.cuh"
#include "ops/attention/kernels/warpgroup_loop.cuh"

namespace sluice::device::attention {

template <Tiling kTiling, class Element, class Loader>
struct Attention {
  using Shared = Pipeline<kTiling>;
  static constexpr int kConsumers = kTiling.consumer_warps();
  static constexpr int kWarps = kTiling.threads() / kWarpSize;

  static __forceinline__ void run(const Arguments& arguments) {
    const int warp = warp_index();
    if constexpr (kTiling.bulk) {
      if (warp == kConsumers || warp == kConsumers + 1) {
        prefetch_map(arguments.cache_maps[warp - kConsumers]);
      }
    }
    if constexpr (kTiling.warpgroups) {
      if (warp == kConsumers + 2) prefetch_map(arguments.query_map);
    }
    Shared::create();
    if (warp >= kWarps) return weigh_down();
    if (warp < kConsumers) {
      if constexpr (kTiling.moves_registers()) grow_registers<kTiling.consumer_registers()>();
      wait_for_previous_kernel();
      if constexpr (kTiling.warpgroups) {
        WarpgroupLoop<kTiling, Element> loop{arguments, warp};
        loop.run();
      } else {
        WarpLoop<kTiling, Element>::run(arguments, warp);
      }
    } else {
      if constexpr (kTiling.moves_registers()) shrink_registers<kTiling.producer_registers()>();
      if (warp != kConsumers) wait_for_previous_kernel();
      if (warp == kConsumers) {
        lead(arguments);
      } else if (warp == kConsumers + 1) {
        Loader loader{arguments, 1};
        follow([&](const Work& work) SLUICE_INLINE { loader.load(work); });
      } else if (warp == kConsumers + 2) {
#ifdef EARLY
        let_next_kernel_start();
#endif
        auto queries = Shared::queries();
        follow([&](const Work& work) { load_queries<kTiling>(arguments, work, queries); });
      }
      if constexpr (!kTiling.bulk) wait_for_copies();
    }
  }

  /// Decode first rehearses, while the kernel before still runs. Its lengths and pages may then be
  /// stale or anything at all, so they are checked as ever and only tell L2 what to fetch.
  static __forceinline__ void lead(const Arguments& arguments) {
    auto works = Shared::works();
    Loader loader{arguments, 0};
#ifdef NO_REHEARSAL
    bool rehearses = false;
#else
    bool rehearses = kTiling.decodes && kTiling.bulk;
#endif
    const auto start = [&](int lane, const Work& work) SLUICE_INLINE {
      Work& place = *shared_pointer<Work>(works.buffer());
      works.wait_until_empty();
      if (lane_index() == lane) place = work;
      if (rehearses) {
        __syncwarp();
        loader.prefetch(place);
        __syncwarp();
        return false;
      }
      works.publish();
      loader.load(place);
      return true;
    };
#pragma unroll 1
    for (;; rehearses = false) {
      if (!rehearses) {
        wait_for_previous_kernel();
        loader.read_likely_pages();
      }
      uint32_t* status = rehearses ? nullptr : arguments.status;
      if constexpr (kTiling.decodes) {
        schedule_decode<kTiling>(arguments, status, start);
      } else {
        schedule_prefill<kTiling>(arguments, status, start);
      }
      if (!rehearses) break;
    }
    // Only now, or its early reads would take bandwidth from ours.
    let_next_kernel_start();
    works.wait_until_empty();
    if (lane_index() == 0) *shared_pointer<Work>(works.buffer()) = {};
    works.publish();
    if constexpr (!kTiling.decodes) leave_dealer(*arguments.dealer);
  }

  template <class Load>
  static __forceinline__ void follow(const Load& load) {
#pragma unroll 1
    for (auto works = Shared::works();; works.release()) {
      const Work& work = Shared::next_work(works);
      if (work.tiles == 0) return;
      load(work);
    }
  }
};

}  // namespace sluice::device::attention
