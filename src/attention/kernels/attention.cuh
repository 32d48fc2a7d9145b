#pragma once

// The attention kernel, for decode and prefill. Each arrow points at who waits, and <=> is a
// pipeline, whose ends wait for each other. The lead warp also has one to every warp, for the work.
//
//   next kernel <--PDL-- lead warp  <=keys====>  consumer  <--PDL-- previous kernel, for which
//                        value warp <=values==>  warps              the loaders wait too
//                        query warp <=queries=>
//
//   Decode (stream-K):    warps --named barrier--> block --flag-in-data--> blocks that merge
//   Prefill (persistent): warpgroup <--ping-pong--> warpgroup; the last KV split to end merges
//
// An e4m3 cache may pass through more warps, those of rewriter.cuh.
// A latent cache has no value warp. latent_loop.cuh shows its warpgroups. With batch invariance,
// segments.cuh replaces both merges.

#include "attention/kernels/fp8_loop.cuh"
#include "attention/kernels/latent_loader.cuh"
#include "attention/kernels/latent_loop.cuh"
#include "attention/kernels/loaders.cuh"
#include "attention/kernels/rewriter.cuh"
#include "attention/kernels/schedulers.cuh"
#include "attention/kernels/tree_mask.cuh"
#include "attention/kernels/verify_loop.cuh"
#include "attention/kernels/warp_loop.cuh"
#include "attention/kernels/warpgroup_loop.cuh"

namespace sluice::device::attention {

template <Tiling kTiling, class Element, class Mask>
struct Attention {
  template <int kSide>
  using Loader = Choose<kTiling.tma, TmaLoader<kTiling, kSide>,
                        Choose<kTiling.is_latent(), LatentLoader<kTiling, Element>,
                               PortableLoader<kTiling, kSide, Element>>>;
  using Shared = SharedMemory<kTiling>;
  static constexpr int kConsumers = kTiling.consumer_warps();
  static constexpr int kWarps = kTiling.threads() / kWarpSize;

  static __forceinline__ void run(const Arguments& arguments) {
    const int warp = warp_index();
    if constexpr (kTiling.tma) {
      if (kTiling.is_latent() ? warp == kConsumers : warp == kConsumers || warp == kConsumers + 1) {
        prefetch_tensor_map(arguments.cache_maps[warp - kConsumers]);
      }
    }
    if constexpr (kTiling.has_query_map()) {
      if (warp == kConsumers + 2) prefetch_tensor_map(arguments.query_map);
    }
    Shared::create();
    if (warp >= kWarps) return idle_as_padding();
    if (warp < kConsumers) {
      if constexpr (kTiling.moves_registers() && !kTiling.hands_off())
        grow_registers<kTiling.consumer_registers()>();
      if constexpr (kTiling.has_census()) {
        using Costs = Census<kTiling, Mask>;
        if (Costs::is_taken(arguments.batch)) Costs::template take<Element>(arguments, warp);
      }
      pdl_wait();
      if constexpr (kTiling.verifies()) {
        VerifyLoop<kTiling, Element, Mask>::run(arguments, warp);
      } else if constexpr (kTiling.hands_off()) {
        LatentLoop<kTiling, Element, Mask>::run(arguments, warp);
      } else if constexpr (kTiling.on_fp8_cores()) {
        Fp8Loop<kTiling, Element, Mask>{arguments, warp}.run();
      } else if constexpr (kTiling.warpgroups) {
        WarpgroupLoop<kTiling, Element, Mask> loop{arguments, warp};
        loop.run();
      } else {
        WarpLoop<kTiling, Element, Mask>::run(arguments, warp);
      }
    } else {
      if constexpr (kTiling.moves_registers()) shrink_registers<kTiling.producer_registers()>();
      if (warp != kConsumers) pdl_wait();
      if (warp == kConsumers) {
        lead(arguments);
      } else if constexpr (kTiling.is_latent()) {
        follow_latent(arguments, warp - kConsumers);
      } else if constexpr (kTiling.rewrites(1)) {
        help_to_rewrite(arguments, warp - kConsumers);
      } else if constexpr (kTiling.widens()) {
        help_to_widen(arguments, warp - kConsumers);
      } else if (warp == kConsumers + 1) {
        Loader<1> loader{arguments};
        follow([&](const Work& work) SLUICE_INLINE { loader.load(work); });
      } else if (warp == kConsumers + 2) {
        auto queries = Shared::Queries::start();
        follow([&](const Work& work) { load_queries<kTiling, Element>(arguments, work, queries); });
      }
      if constexpr (!kTiling.tma) cp_async_wait_all();
    }
  }

  static __forceinline__ void lead(const Arguments& arguments) {
    auto works = Shared::Works::start();
    Loader<0> loader{arguments};
    const auto place = [&](int lane, const Work& work) -> const Work& {
      Work& slot = *shared_pointer<Work>(works.buffer());
      works.wait_until_empty();
      if (lane_index() == lane) slot = work;
      return slot;
    };
    const auto start = [&](const Work& placed) SLUICE_INLINE {
      works.push();
      loader.load(placed);
    };
    if constexpr (kTiling.decodes) {
      lead_decode(arguments, loader, place, start);
    } else {
      pdl_wait();
      schedule_prefill<kTiling, Mask>(arguments, Lengths(arguments.batch),
                                      [&](int lane, const Work& work)
                                          SLUICE_INLINE { return start(place(lane, work)), true; });
    }
    // Only now, or its early reads would take bandwidth from ours.
    pdl_launch_dependents();
    place(0, {});
    works.push();
    if constexpr (!kTiling.decodes) leave_tile_counter(*arguments.tile_counter);
  }

  /// It first rehearses, while the kernel before still runs. Lengths and pages may then be stale,
  /// or anything at all, so they are checked as ever and only tell L2 what to fetch. If the lengths
  /// turn out to be right, the first work starts at once.
  template <class Place, class Start>
  static __forceinline__ void lead_decode(const Arguments& arguments, Loader<0>& loader,
                                          const Place& place, const Start& start) {
    bool rehearses = kTiling.tma;
    if (!rehearses) pdl_wait();
    Lengths lengths(arguments.batch);
    const Work* rehearsed = nullptr;
    const auto take = [&](int lane, const Work& work) SLUICE_INLINE {
      if (rehearses) {
        rehearsed = &place(lane, work);
        __syncwarp();
        loader.prefetch(*rehearsed);
        return false;
      }
      if (rehearsed == nullptr) start(place(lane, work));
      rehearsed = nullptr;
      return true;
    };
#pragma unroll 1
    for (;; rehearses = false) {
      FaultRecord* const status = rehearses ? nullptr : arguments.status;
      int tiles = kNoLimit;
      if constexpr (kTiling.invariant) {
        schedule_segments<kTiling, Mask>(arguments, lengths, status, take);
      } else if constexpr (kTiling.is_latent()) {
        tiles = schedule_latent<kTiling, Mask>(arguments, lengths, status, take);
      } else {
        tiles = schedule_decode<kTiling, Mask>(arguments, lengths, status, take);
      }
      if (!rehearses) return;
      pdl_wait();
      if (tiles <= Loader<0>::kPrefetchedTiles) pdl_launch_dependents();
      loader.read_likely_pages();
      if (!lengths.confirm()) rehearsed = nullptr;
      if (rehearsed != nullptr) start(*rehearsed);
    }
  }

  /// Producer 1 loads queries and values. The last few rewrite tiles as the consumers need them.
  static __forceinline__ void help_to_rewrite(const Arguments& arguments, int producer) {
    if (producer == 1) {
      Loader<1> loader{arguments};
      auto queries = Shared::Queries::start();
      return follow([&](const Work& work) SLUICE_INLINE {
        load_queries<kTiling, Element>(arguments, work, queries);
        loader.load(work);
      });
    }
    const int share = producer - (kTiling.producer_warps() - kTiling.rewriters());
    if (share < 0) return;
    Rewriter<kTiling, 0, Element> keys{share};
    Rewriter<kTiling, 1, Element> values{share};
    follow([&](const Work& work) SLUICE_INLINE {
#pragma unroll 1
      for (int tile = 0; tile < work.tiles; ++tile) {
        if constexpr (kTiling.rewrites(0)) keys.rewrite_tile();
        values.rewrite_tile();
      }
    });
  }

  /// Producer 3 takes half of the keys from the leader. Producers 1 and 2 share the values.
  static __forceinline__ void help_to_widen(const Arguments& arguments, int producer) {
    if (producer == 3) {
      Loader<0> loader{arguments, 1};
      return follow([&](const Work& work) SLUICE_INLINE { loader.load(work); });
    }
    Loader<1> loader{arguments, producer - 1};
    auto queries = Shared::Queries::start();
    follow([&](const Work& work) SLUICE_INLINE {
      if (producer == 2) load_queries<kTiling, Element>(arguments, work, queries);
      loader.load(work);
    });
  }

  /// Producer 2 loads the queries. Without TMA, all producers share the tiles.
  static __forceinline__ void follow_latent(const Arguments& arguments, int producer) {
    auto queries = Shared::Queries::start();
    if constexpr (kTiling.tma) {
      if (producer != 2) return;
      follow([&](const Work& work) { load_queries<kTiling, Element>(arguments, work, queries); });
    } else {
      Loader<0> loader{arguments, producer};
      follow([&](const Work& work) SLUICE_INLINE {
        // A stage is free sooner than the one buffer of queries.
        const int tiles_first = queries.index > 0;
        loader.load(work, [&](int tiles_done) {
          if (producer == 2 && tiles_done == tiles_first)
            load_queries<kTiling, Element>(arguments, work, queries);
        });
      });
    }
  }

  template <class Load>
  static __forceinline__ void follow(const Load& load) {
#pragma unroll 1
    for (auto works = Shared::Works::start();; works.pop()) {
      const Work& work = Shared::next_work(works);
      if (work.tiles == 0) return;
      load(work);
    }
  }
};

}  // namespace sluice::device::attention
