#pragma once

// The grouped GEMM: groups of rows, each by one matrix of a bank. It is persistent, and all its
// warps wait for the previous kernel. Each arrow points at who waits.
//
//   scheduler warp <--tile queue--> loader warps
//    |      ^                     full |  ^ empty
//    |      +-------tile queue----> consumer warps <--staged output--> TMA stores
//    +--PDL, after its last tile--> next kernel

#include "gemm/kernels/consumer.cuh"
#include "gemm/kernels/group_loader.cuh"
#include "gemm/kernels/group_scheduler.cuh"
#include "gemm/kernels/output_staging.cuh"
#include "gemm/kernels/wide_channels.cuh"

namespace sluice::device {

/// For a kernel that is given its groups. Others make them, in the shared memory at `scratch`.
struct GivenRoutes {
  static const Routes& find(const GroupedArguments& arguments, uint32_t /*scratch*/) {
    return arguments.routes;
  }
};

template <Tiling kTiling, class Format, class Terms, class Inputs, class Router, bool kMayPair>
struct GroupedGemm {
  using Stages = StagePipeline<kTiling>;
  using Queue = TileQueue<kTiling>;
  using Element = typename Format::Element;
  using Loader = GroupLoader<kTiling, Element, Inputs>;
  static constexpr int kRows = kTiling.rows;
  static constexpr int kChunks = kTiling.chunks();
  static constexpr int kConsumerWarps = kTiling.consumer_warps();
  static constexpr bool kStagesOutput = kTiling.stages_output;
  static constexpr int kWarps = kTiling.threads() / kWarpSize;
  static constexpr bool kMovesRegisters = kTiling.consumer_registers() > kTiling.launch_registers();

  static __forceinline__ void run(const GroupedArguments& all) {
    const int warp = warp_index();
    if (threadIdx.x == 0) Queue::start().init(kWarpSize, kConsumerWarps + Loader::kWarps);
    const auto pipeline = Stages::create(Loader::kArrivals);
    if (warp >= kWarps) return idle_as_padding();
    const int side = kMayPair ? blockIdx.y : 0;
    const GemmArguments& arguments = all.sides[side];
    if (warp < kConsumerWarps) {
      if constexpr (kMovesRegisters) grow_registers<kTiling.consumer_registers()>();
      consume(arguments, pipeline, warp);
    } else {
      if constexpr (kMovesRegisters) shrink_registers<kTiling.producer_registers()>();
      if (warp == kWarps - 1) {
        schedule(all, side, pipeline.base);
      } else if (warp < kConsumerWarps + Loader::kWarps) {
        load(arguments, pipeline, warp - kConsumerWarps);
      }
    }
  }

  static __forceinline__ void schedule(const GroupedArguments& all, int side, uint32_t base) {
    if (all.routes_are_ready) {
      __threadfence();  // Drops what L1 holds of earlier routes, as the wait would.
    } else {
      pdl_wait();
    }
    const Routes& routes = Router::find(all, base + kTiling.shared_bytes());
    GroupScheduler<kTiling, Terms, Inputs>{all.sides[side], routes, {{base}}}.run(
        all.tickets != nullptr ? all.tickets + side : nullptr);
    pdl_wait();
    pdl_launch_dependents();
  }

  static __forceinline__ void load(const GemmArguments& arguments, Stages pipeline, int warp) {
    const Loader loader(arguments, warp);
    const int stages = divide_up(arguments.weight.chunks, kChunks);
    const int own_turn = warp % Loader::kTurns;
    Queue queue{{pipeline.base}};
    Tile tile;
    bool has_tile = queue.peek(tile, stages);
    int early = has_tile ? min(arguments.pacing.early, stages) : 0;
#pragma unroll 1
    for (int stage = own_turn; stage < early; stage += Loader::kTurns) {
      loader.load_weights({{pipeline.base, stage}}, tile, stage * kChunks);
    }
    pdl_wait();
    for (int turn = 0; has_tile; has_tile = queue.peek(tile, stages)) {
#pragma unroll 1
      for (int stage = 0; stage < stages; ++stage) {
        if (turn == own_turn) {
          pipeline.wait_until_empty();
          if (stage >= early) loader.load_weights(pipeline, tile, stage * kChunks);
          loader.load_inputs(pipeline, tile, stage * kChunks);
        }
        turn = turn == Loader::kTurns - 1 ? 0 : turn + 1;
        pipeline.advance();
      }
      early = 0;
      queue.pop();
    }
  }

  static __forceinline__ void consume(const GemmArguments& arguments, Stages pipeline, int warp) {
    using Work = Consumer<kTiling, Format, Terms, kRows>;
    const bool has_wide = Format::kHasWideChannels && *arguments.weight.wide > 0;
    const int stages = divide_up(arguments.weight.chunks, kChunks);
    const WarpPlace<kTiling> place(warp);
    const OutputStaging<kTiling> staging(pipeline.base, warp);
    Queue queue{{pipeline.base}};
    pdl_wait();
    for (Tile tile; queue.peek(tile, stages); queue.pop()) {
      if constexpr (kStagesOutput) staging.attach(tile);
      const auto epilogue = Work::epilogue(arguments, place, tile);
      typename Work::Accumulators accum = {};
      multiply<kRows / kTiling.slices>(accum, pipeline, place, tile);
      if constexpr (kStagesOutput) staging.claim();
      Work::template finish<kTiling.slices>(accum, pipeline, place, epilogue, tile.width);
      if constexpr (kStagesOutput && Terms::kGated) {
        Terms::template quantize_staged<kTiling>(arguments, tile);
      } else if constexpr (kStagesOutput) {
        staging.send(arguments, tile);
      }
      if (Format::kHasWideChannels && has_wide) {
        if constexpr (kStagesOutput) staging.wait_until_sent();
        if constexpr (Format::kHasWideChannels) compute_wide(arguments, tile, warp);
      }
    }
    if constexpr (kStagesOutput) staging.wait_until_sent();
  }

  /// Each width has a main loop of its own, and all share the epilogue.
  template <int kWidth, class Accumulators>
  static __forceinline__ void multiply(Accumulators& accum, Stages& pipeline,
                                       WarpPlace<kTiling> place, const Tile& tile) {
    if constexpr (kWidth < kRows) {
      if (tile.width > kWidth) {
        return multiply<kWidth + kRows / kTiling.slices>(accum, pipeline, place, tile);
      }
    }
    using Work = Consumer<kTiling, Format, Terms, kWidth>;
    typename Work::Accumulators narrow = {};
    Work::multiply(narrow, pipeline, place, tile.stages);
    unroll<Work::kRuns>([&](auto run) {
#pragma unroll
      for (int i = 0; i < Work::kAccums; ++i) accum[run][i] = narrow[run][i];
    });
  }

  static __forceinline__ void compute_wide(const GemmArguments& arguments, const Tile& tile,
                                           int warp) {
    const int end = min(tile.first_channel + kTiling.channels(), arguments.weight.n);
    for (int first = tile.first_channel; first < end; first += 2) {
      if (__float_as_int(Terms::factor(arguments, tile, first)) >= 0) continue;
      for (int row = warp; row < tile.end_row - tile.first_row; row += kConsumerWarps) {
        compute_wide_pair<Format, Terms>(arguments, tile, first, tile.first_row + row,
                                         input_row(arguments, tile, row));
      }
    }
  }

  static auto input_row(const GemmArguments& arguments, const Tile& tile, int row) {
    if constexpr (kTiling.feed == Feed::Converted) {
      return [&arguments, &tile, row](int k) {
        const int within = k % ConvertedRun::kValues;
        const ConvertedRun run = Inputs(arguments, tile, row, k - within).convert(arguments);
        constexpr int kInWord = LaneValues<Format>::kInRegister;
        uint32_t word = 0;
        unroll<8>([&](auto i) { word = within / kInWord == i ? run.words[i] : word; });
        return static_cast<typename Element::Storage>(word >> within % kInWord * (32 / kInWord));
      };
    } else {
      return stored_row<Element>(
          arguments, kTiling.feed == Feed::Gathered ? tile.source(row) : tile.first_row + row);
    }
  }
};

}  // namespace sluice::device
