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
    if (warp >= kWarps) return;  // Ballast: see Launch::threads.
    if constexpr (kTiling.bulk) {
      if (warp == kConsumers || warp == kConsumers + 1) {
        prefetch_map(arguments.cache_maps[warp - kConsumers]);
      }
    }
    if constexpr (kTiling.warpgroups) {
      if (warp == kConsumers + 2) prefetch_map(arguments.query_map);
    }
    Shared::create();
    if (warp < kConsumers) {
      if constexpr (kTiling.warpgroups) {
        grow_registers<kConsumers == 8 ? 224 : 160>();
        wait_for_previous_kernel();
        WarpgroupLoop<kTiling, Element> loop{arguments, warp};
        loop.run();
      } else {
        wait_for_previous_kernel();
        WarpLoop<kTiling, Element>::run(arguments, warp);
      }
    } else {
      if constexpr (kTiling.warpgroups) shrink_registers<kConsumers == 8 ? 56 : 32>();
      wait_for_previous_kernel();
      if (warp == kConsumers) {
        lead(arguments);
      } else if (warp == kConsumers + 1) {
        Loader loader{arguments, 1};
        follow([&](const Work& work) SLUICE_INLINE { loader.load(work); });
      } else if (warp == kConsumers + 2) {
        let_next_kernel_start();
        auto queries = Shared::queries();
        follow([&](const Work& work) { load_queries<kTiling>(arguments, work, queries); });
      }
      if constexpr (!kTiling.bulk) wait_for_copies();
    }
  }

  static __forceinline__ void lead(const Arguments& arguments) {
    auto works = Shared::works();
    Loader loader{arguments, 0};
    const auto publish = [&](int lane, const Work& work) -> const Work& {
      Work& place = *shared_pointer<Work>(works.buffer());
      works.wait_until_empty();
      if (lane_index() == lane) place = work;
      works.publish();
      return place;
    };
    const auto start = [&](int lane, const Work& work)
                           SLUICE_INLINE { loader.load(publish(lane, work)); };
    if constexpr (kTiling.decodes) {
      schedule_decode<kTiling>(arguments, start);
    } else {
      schedule_prefill<kTiling>(arguments, start);
    }
    publish(0, {});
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
