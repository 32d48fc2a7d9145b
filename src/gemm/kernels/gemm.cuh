#pragma once

// The dense GEMM, output = input * weight^T. It is warp-specialised, and persistent unless it has
// split-K. Each arrow points at who waits.
//
//   previous kernel --PDL--> loader warps --PDL, near their last stage--> next kernel
//          |           full |  ^ empty       (the first stages' weights come before the PDL wait)
//          +-----PDL---> consumer warps <--split-K: named barrier, mbarrier--> the cluster's others
//
// With multicast, a loader also waits for the consumers of the other block of its pair.

#include "gemm/kernels/consumer.cuh"
#include "gemm/kernels/loaders.cuh"
#include "gemm/kernels/scheduler.cuh"
#include "gemm/kernels/wide_channels.cuh"

namespace sluice::device {

/// In normalized_rows.cuh, for the kernels that have it.
template <Tiling kTiling, class Element>
class NormalizedRows;

template <Tiling kTiling, class Format, class Terms>
struct Gemm {
  static constexpr int kScaleThreads = kTiling.tile.has_block_scales ? kWarpSize : 0;
  using Element = typename Format::Element;
  using Stages = StagePipeline<kTiling>;
  using Loader =
      Choose<kTiling.engine == Engine::Portable,
             PortableLoader<kTiling, Element, kTiling.producer_threads() - kScaleThreads>,
             TmaLoader<kTiling, Element>>;
  static constexpr int kLoaderWarps = Loader::kThreads / kWarpSize;
  static constexpr bool kNormalizes = kTiling.row_bytes > 0;
  static constexpr int kChunks = kTiling.chunks();
  static constexpr int kConsumerWarps = kTiling.consumer_warps();
  static constexpr int kWarps = kTiling.threads() / kWarpSize;
  static constexpr bool kMovesRegisters = kTiling.consumer_registers() > kTiling.launch_registers();

  static __forceinline__ void run(const GemmArguments& arguments) {
    const int warp = warp_index();
    const auto pipeline =
        Stages::create((Loader::kCopies ? Loader::kThreads : 2 - kNormalizes) + kScaleThreads);
    const bool has_no_tile = kTiling.multicasts && blockIdx.x >= arguments.work.count;
    if (warp >= kWarps || has_no_tile) return idle_as_padding();
    if (warp < kConsumerWarps) {
      if constexpr (kMovesRegisters) grow_registers<kTiling.consumer_registers()>();
      consume(arguments, pipeline, warp);
    } else {
      if constexpr (kMovesRegisters) shrink_registers<kTiling.producer_registers()>();
      if (warp < kConsumerWarps + kLoaderWarps) {
        produce(arguments, pipeline,
                Loader{arguments, int(threadIdx.x - kConsumerWarps * kWarpSize)});
      }
      if constexpr (kTiling.tile.has_block_scales) {
        if (warp == kConsumerWarps + kLoaderWarps) {
          produce(arguments, pipeline, ScaleLoader<kTiling, kWarpSize>{arguments, lane_index()});
        }
      }
      if constexpr (kTiling.cluster > 1) {
        arrive_at_cluster();
        wait_for_cluster();
      }
    }
    // The other block may still be releasing this one's stages.
    if constexpr (kTiling.multicasts) arrive_at_cluster(), wait_for_cluster();
  }

  template <class AnyLoader>
  static __forceinline__ void produce(const GemmArguments& arguments, Stages pipeline,
                                      const AnyLoader& loader) {
    DenseScheduler<kTiling> scheduler{arguments};
    Tile tile;
    scheduler.next_to_load(tile);
    int early = min(arguments.pacing.early, tile.stages);
#pragma unroll 1
    for (int stage = 0; stage < early; ++stage) {
      loader.load_weights({{pipeline.base, stage}}, tile, tile.first_chunk + stage * kChunks);
    }
    pdl_wait();
    do {
      const int handover = max(tile.stages - arguments.pacing.handover, 0);
#pragma unroll 1
      for (int stage = 0; stage < tile.stages; ++stage) {
        if (stage == handover) pdl_launch_dependents();
        pipeline.wait_until_empty();
        // A warp may release a stage with its loads still queued, and TMA would overtake them.
        if constexpr (kTiling.engine == Engine::Streaming && !AnyLoader::kCopies)
          fence_proxy_async();
        if (stage >= early) loader.load_weights(pipeline, tile, tile.first_chunk + stage * kChunks);
        if (!kNormalizes) loader.load_inputs(pipeline, tile, tile.first_chunk + stage * kChunks);
        if (AnyLoader::kCopies) cp_async_arrive(pipeline.full());
        pipeline.advance();
      }
      early = 0;
    } while (scheduler.next_to_load(tile));
    if (AnyLoader::kCopies) cp_async_wait_all();
  }

  static __forceinline__ void consume(const GemmArguments& arguments, Stages pipeline, int warp) {
    const int wide_pairs = Format::kHasWideChannels ? *arguments.weight.wide : 0;
    const WarpPlace<kTiling> place(warp);
    DenseScheduler<kTiling> scheduler{arguments};
    Tile tile;
    scheduler.next(tile);
    if constexpr (kNormalizes) NormalizedRows<kTiling, Element>(arguments, pipeline).prefetch();
    pdl_wait();
    if constexpr (kNormalizes) NormalizedRows<kTiling, Element>(arguments, pipeline).fill();
    do {
      pipeline.along_k = tile.first_chunk;
      if constexpr (kTiling.multicasts)
        pipeline.released_rank = blockIdx.x % 2 ^ (lane_index() == 1 && scheduler.has_partner());
      compute<kTiling.rows>(arguments, pipeline, place, tile);
    } while (scheduler.next(tile));

    if constexpr (Format::kHasWideChannels) {
      const auto row_of = [&](int row) {
        if constexpr (kNormalizes) {
          return NormalizedRows<kTiling, Element>(arguments, pipeline).reader(row);
        } else if constexpr (kTiling.is_block_scaled()) {
          return Format::template placed_row<kTiling>(arguments, row);
        } else {
          return stored_row<Element>(arguments, row);
        }
      };
      compute_wide_channels<Format, Terms>(arguments, wide_pairs, warp * gridDim.x + blockIdx.x,
                                           kConsumerWarps * gridDim.x, row_of);
    }
  }

  template <int kWidth>
  static __forceinline__ void compute(const GemmArguments& arguments, Stages& pipeline,
                                      WarpPlace<kTiling> place, const Tile& tile) {
    if constexpr (kWidth > kTiling.rows / kTiling.slices) {
      if (tile.width < kWidth) return compute<kWidth / 2>(arguments, pipeline, place, tile);
    }
    using Work = Consumer<kTiling, Format, Terms, kWidth>;
    const auto epilogue = Work::epilogue(arguments, place, tile);
    typename Work::Accumulators accum = {};
    Work::multiply(accum, pipeline, place, tile.stages);
    Work::template finish<1>(accum, pipeline, place, epilogue, kWidth);
  }
};

}  // namespace sluice::device
