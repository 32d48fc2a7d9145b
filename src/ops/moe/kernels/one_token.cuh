#pragma once

// The two GEMMs of a layer with one token. A block has one tile of one slot's expert, so it needs
// no scheduler. Each arrow points at who waits.
//
//   gate and up:  previous kernel --PDL--> loader warp <--full, empty--> consumer warps
//   down:         the same --st.async--> the loader warp of the cluster's first block, which weighs
//                 and adds the slots' partial results
//
// Every warp of both kernels finds the routes for itself, which is sooner than being told. A
// shared expert needs no route, so its first weights come while the router runs.

#include "gemm/kernels/consumer.cuh"
#include "gemm/kernels/loaders.cuh"
#include "gemm/kernels/wide_channels.cuh"
#include "ops/moe/kernels/sum.cuh"
#include "ops/moe/kernels/token_arguments.cuh"
#include "ops/routing/kernels/route.cuh"

namespace sluice::device {

/// Column x of the grid has slot x.
template <Tiling kTiling, class Format, class Terms>
struct SlotGemm {
  using Stages = StagePipeline<kTiling>;
  using Element = typename Format::Element;
  using Loader = TmaLoader<kTiling, Element>;
  using Work = Consumer<kTiling, Format, Terms, 1>;
  static constexpr int kChunks = kTiling.chunks();
  static constexpr int kConsumerWarps = kTiling.consumer_warps();
  static constexpr int kPrefetchedStages = 6;
  static_assert(kTiling.engine == Engine::Streaming && kTiling.rows == 1 && kTiling.cluster == 1);

  const GemmArguments& arguments;
  const int input_row;
  const int warp = warp_index();
  Stages pipeline = Stages::create(2);
  Tile tile{.first_channel = static_cast<int>(blockIdx.y) * kTiling.channels(),
            .first_row = static_cast<int>(blockIdx.x),
            .end_row = static_cast<int>(blockIdx.x) + 1,
            .width = 1,
            .first_chunk = 0,
            .stages = divide_up(arguments.weight.chunks, kChunks),
            .is_only = true};

  [[nodiscard]] bool has_matrix(int id) const {
    return static_cast<uint32_t>(id) < arguments.weight.matrices;
  }

  /// Asks L2 for some stages from `first` on. Only plain weights are then read faster.
  void prefetch(int first) const {
    const int stage = first + lane_index();
    if (!kTiling.tile.is_plain() || lane_index() >= kPrefetchedStages || stage >= tile.stages)
      return;
    const int first_tile =
        arguments.weight.tile_count() * tile.matrix + tile.first_channel / kTileChannels;
    tma_prefetch(arguments.weight_map, {0, 0, 0, first_tile, stage * kChunks});
  }

  /// So many stages' weights come before the wait.
  __forceinline__ void load(const Loader& loader, int early) {
    Tile source = tile;
    source.first_row = input_row;
#pragma unroll 1
    for (int stage = 0; stage < early; ++stage)
      loader.load_weights({{pipeline.base, stage}}, tile, stage * kChunks);
    pdl_wait();
#pragma unroll 1
    for (int stage = 0; stage < tile.stages; ++stage) {
      if (stage == max(tile.stages - arguments.pacing.handover, 0)) pdl_launch_dependents();
      pipeline.wait_until_empty();
      fence_proxy_async();
      if (stage >= early) loader.load_weights(pipeline, tile, stage * kChunks);
      loader.load_inputs(pipeline, source, stage * kChunks);
      pipeline.advance();
    }
  }

  template <int kStagedPitch>
  __forceinline__ void consume() {
    const WarpPlace<kTiling> place(warp);
    const Epilogue<Format, Terms, Work::kTiles, place.kTileSpacing, 1, kStagedPitch> epilogue(
        arguments, tile, tile.first_channel + place.tile_in_block(0) * kTileChannels);
    typename Work::Accumulators accum = {};
    Work::multiply(accum, pipeline, place, tile.stages);
    if (kStagedPitch > 0 && kTiling.k_splits() == 1) sync_consumers<kTiling.consumer_threads()>();
    Work::template finish<1>(accum, pipeline, place, epilogue, 1);
  }

  [[nodiscard]] bool has_wide_channels() const {
    return Format::kHasWideChannels && *arguments.weight.wide > 0;
  }

  /// Into the output. `done` is given the first channel of each pair.
  __forceinline__ void compute_wide(const auto& done) const {
    if constexpr (Format::kHasWideChannels) {
      const int end = min(tile.first_channel + kTiling.channels(), arguments.weight.n);
      for (int first = tile.first_channel + 2 * warp; first < end; first += 2 * kConsumerWarps) {
        if (__float_as_int(Terms::factor(arguments, tile, first)) >= 0) continue;
        compute_wide_pair<Format, Terms>(arguments, tile, first, tile.first_row,
                                         stored_row<Element>(arguments, input_row));
        done(first);
      }
    }
  }
};

/// A warp's view of the first `slots` routes, with TokenRoute's members. Lane j has slot j.
struct GivenRoute {
  GivenRoute(const TokenArguments& all, int slots)
      : sum(all.sum), slot(min(lane_index(), slots - 1)) {}

  static int own_shared_expert() { return Indices::kNone; }
  [[nodiscard]] int chosen() const { return sum.ids[slot]; }
  [[nodiscard]] float weight() const {
    return float_from_bits(load_float_bits(sum.weights, sum.weight_type, slot), sum.weight_type);
  }
  void store(float /*weight*/) const {}

  const SumArguments& sum;
  const int slot;
};

template <RoutingRule kRule, class Logit>
struct ChosenRoute : TokenRoute<kRule, Logit> {
  __forceinline__ ChosenRoute(const TokenArguments& all, int slots)
      : TokenRoute<kRule, Logit>(all.routing, 0, min(slots, kRule.top_k)) {}

  /// It is known before the logits are. kNone in a block whose slot is routed.
  static int own_shared_expert() {
    const int index = static_cast<int>(blockIdx.x) - kRule.top_k;
    return kRule.shared_experts > 0 && index >= 0 ? kRule.experts + index : Indices::kNone;
  }
};

inline int own_expert(const auto& route) {
  return __shfl_sync(kAllLanes, route.chosen(), blockIdx.x);
}

template <Tiling kTiling, class Format, class Terms, class Route>
struct TokenGateUp {
  using Gemm = SlotGemm<kTiling, Format, Terms>;

  static __forceinline__ void run(const TokenArguments& all) {
    Gemm gemm{all.gemm, 0};
    if (gemm.warp > Gemm::kConsumerWarps) return idle_as_padding();
    const typename Gemm::Loader loader(all.gemm, 0);
    if (threadIdx.x == 0) prefetch_tensor_map(all.gemm.weight_map);
    const bool has_wide = gemm.has_wide_channels();
    const bool is_loader = gemm.warp == Gemm::kConsumerWarps;
    int id = Route::own_shared_expert();
    const bool is_shared = id != Indices::kNone;
    if (!is_shared || !is_loader) pdl_wait();
    if (!is_shared) id = own_expert(Route(all, blockIdx.x + 1));
    gemm.tile.matrix = id;
    if (!gemm.has_matrix(id)) {
      if (id != Indices::kNone && threadIdx.x == 0) report(all.status, Fault::MatrixIndex);
      return;
    }
    if (is_loader) {
      const int early = is_shared ? min(all.gemm.pacing.early, gemm.tile.stages) : 0;
      if (is_shared) gemm.prefetch(early);
      return gemm.load(loader, early);
    }
    gemm.template consume<0>();
    if (has_wide) gemm.compute_wide([](int) {});
  }
};

/// A cluster has all slots of one tile of channels.
template <Tiling kTiling, class Format, class Terms, class Route, int kSlots>
struct TokenDown {
  using Gemm = SlotGemm<kTiling, Format, Terms>;
  static constexpr int kFragments = kTiling.channels() / kFragmentSize;
  /// The epilogue stages a whole fragment of rows, where the stages were. Only the first counts.
  static constexpr int kPitch = 2 * kTiling.channels() + 16;
  static_assert(kTiling.block_partial_bytes() + Tiling::kFragmentRows * kPitch <=
                kTiling.pipeline_bytes());

  static __forceinline__ void run(const TokenArguments& all) {
    Gemm gemm{all.gemm, static_cast<int>(blockIdx.x)};
    arrive_at_cluster();
    if (gemm.warp > Gemm::kConsumerWarps) return idle_as_padding();
    // The first GEMM lets this one in only after its own wait, so the routes or their logits are
    // complete, though L1 may hold older ones.
    __threadfence();
    const bool adds = blockIdx.x == 0 && gemm.warp == Gemm::kConsumerWarps;
    Route route(all, adds ? kSlots : blockIdx.x + 1);
    gemm.tile.matrix = own_expert(route);
    const bool has_work = gemm.has_matrix(gemm.tile.matrix);
    if (gemm.warp == Gemm::kConsumerWarps) {
      if (has_work) gemm.load({all.gemm, 0}, min(all.gemm.pacing.early, gemm.tile.stages));
      pdl_wait();
      wait_for_cluster();
      if (!adds) return;
      const float weight = route.weight();
      if (blockIdx.y == 0) route.store(weight);
      return add_slots(all.sum, {gemm.has_matrix(route.chosen()) ? 0 : -1, weight}, gemm);
    }
    const bool has_wide = gemm.has_wide_channels();
    gemm.tile.staged = gemm.pipeline.base + kTiling.block_partial_bytes();
    pdl_wait();
    wait_for_cluster();
    if (!has_work) return;
    gemm.template consume<kPitch>();
    sync_consumers<kTiling.consumer_threads()>();
    if (has_wide) stage_wide(gemm);
    if (threadIdx.x >= kFragments) return;
    const auto [x, y, z, w] = shared_pointer<float4>(gemm.tile.staged)[threadIdx.x];
    const float words[] = {x, y, z, w};
    store_to_cluster_block(0, inbox(gemm, blockIdx.x, threadIdx.x),
                           gemm.pipeline.partials_received(), words);
  }

  static uint32_t inbox(const Gemm& gemm, int slot, int fragment) {
    return gemm.pipeline.base + kTiling.shared_bytes() + (slot * kFragments + fragment) * 16;
  }

  static __forceinline__ void stage_wide(const Gemm& gemm) {
    const GemmArguments& arguments = gemm.arguments;
    const auto* row =
        static_cast<uint16_t*>(arguments.output) + blockIdx.x * arguments.output_stride;
    gemm.compute_wide([&](int first) {
      for (int channel = first; lane_index() == 0 && channel < min(first + 2, arguments.weight.n);
           ++channel)
        shared_pointer<uint16_t>(gemm.tile.staged)[channel - gemm.tile.first_channel] =
            row[channel];
    });
    sync_consumers<kTiling.consumer_threads()>();
  }

  /// By one warp.
  static __forceinline__ void add_slots(const SumArguments& arguments,
                                        const SlotWeights<kSlots>& slots, const Gemm& gemm) {
    const Barrier received = gemm.pipeline.partials_received();
    int senders = 0;
    unroll<kSlots>([&](auto slot) { senders += slots.rows[slot] >= 0; });
    if (lane_index() == 0) received.arrive_expecting(senders * kFragments * 16);
#pragma unroll 1
    for (int fragment = lane_index(); fragment < kFragments; fragment += kWarpSize) {
      const int column = gemm.tile.first_channel + fragment * kFragmentSize;
      if (column >= arguments.hidden) break;
      sum_fragment<typename Terms::Output, false>(arguments, 0, column, slots, 0, [&](int slot) {
        if (slot == 0) received.wait(0);
        return *shared_pointer<uint4>(inbox(gemm, slot, fragment));
      });
    }
  }
};

}  // namespace sluice::device
