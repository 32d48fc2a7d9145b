#include "gemm/cost_model.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "gemm/gemm.hpp"

namespace sluice::gemm {
namespace {

using device::divide_up;
using device::Engine;
using device::Tiling;

constexpr CostConstants kFitted;
constexpr double kGroupedL2BytesPerCycle = 30.8;
// In cycles, with nothing to hide them.
constexpr double kLoneWarpStep = 30;
constexpr double kLoneWarpgroupStep = 36;
constexpr double kLoneStage = 100;
constexpr double kLoadLatency = 1500;

/// Cycles for which a stage occupies the busiest of an SM's four sub-partitions.
double stage_cycles(const Tiling& tiling, int rows, const CostConstants& cost) {
  const device::TileKind& tile = tiling.tile;
  double step = cost.mma_step + (tile.promotes ? cost.mma_fp8_per_8_rows : cost.mma_per_8_rows) *
                                    divide_up(rows, 8);
  if (tiling.engine == Engine::Warpgroup) {
    // Either the warp's issue slots, which dequantising takes too, or the tensor cores bound it.
    const double issue = tile.is_plain()         ? cost.issue_plain
                         : tile.has_wide_codes() ? cost.issue_8_bit
                                                 : cost.issue_4_bit;
    step = std::max(issue + cost.issue_per_row * rows, cost.wgmma_step + cost.wgmma_per_row * rows);
    if (tile.is_w4a8()) {
      const int promoted_steps = std::min(tiling.chunks_per_warp, 2) * device::kStepsPerChunk;
      step = cost.issue_w4a8 + (cost.w4a8_per_row + cost.promotion_per_row / promoted_steps) * rows;
    }
    // Narrow wgmmas wait for shared memory, and so do scales for each column.
    if (tile.has_block_scales && !tiling.is_by_rows()) step *= cost.column_scales_factor;
    if (tiling.is_by_rows() && tiling.tiles_per_warp == 1) step *= cost.narrow_wgmma_factor;
    // A lone warpgroup has no other to keep the tensor cores busy while it promotes.
    if (tile.promotes && tiling.consumer_warps() == 4) step *= cost.lone_warpgroup_factor;
  }
  return cost.stage + step * divide_up(tiling.consumer_warps(), 4) * tiling.tiles_per_warp *
                          tiling.chunks_per_warp * device::kStepsPerChunk;
}

/// Microseconds after a tile's last stage: the split-K reduction and the epilogue.
double epilogue_time(const Tiling& tiling, const CostConstants& cost) {
  const double kilobytes = tiling.warps_n * tiling.fragments() * Tiling::kFragmentBytes / 1024.0;
  const double remote = kilobytes * (tiling.cluster - 1) / tiling.cluster;
  const double warps = cost.warp_split_k + cost.warp_split_k_per_warp * tiling.warps_k;
  const double blocks = cost.cluster_split_k + cost.cluster_split_k_per_block * tiling.cluster +
                        cost.cluster_split_k_per_kb * remote;
  return cost.epilogue + (tiling.warps_k > 1 ? warps : 0) + (tiling.cluster > 1 ? blocks : 0);
}

/// Microseconds that a block needs for so many stages, however idle its SM is. Only a
/// batch-invariant GEMM has tilings with so few warps, or such short stages, that this matters.
double latency_bound(const Tiling& tiling, int stages) {
  const double step = tiling.engine == Engine::Warpgroup ? kLoneWarpgroupStep : kLoneWarpStep;
  const double chain = kLoneStage + step * tiling.chunks_per_warp * device::kStepsPerChunk;
  return stages * std::max(chain, kLoadLatency / tiling.stages) / kFitted.cycles_per_us;
}

/// A smooth maximum: near the largest, and a little more where others come close to it.
double bottleneck(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time * time * time;
  return std::pow(sum, 1.0 / 6);
}

/// The ratio of a stage's cycles in a grouped GEMM to those in a dense one.
double grouped_pace(const Tiling& tiling, int own_blocks) {
  if (tiling.engine != Engine::Warpgroup) return 0.876;
  if (tiling.tile.has_block_scales) return tiling.is_by_rows() ? 1.73 : 1.44;
  if (tiling.tile.is_plain()) return 1;
  // More warpgroups hide more dequantising.
  const int warps = tiling.consumer_warps() * own_blocks;
  return warps <= 8 ? 1.04 : warps >= 16 ? 0.911 : 1;
}

/// The tiles of a grouped GEMM, and their mean rows, width and cycles to multiply a stage.
struct TileMix {
  TileMix(const Tiling& tiling, int own_blocks, const Problem& problem,
          const std::vector<GroupHeight>& heights) {
    const int step = tiling.rows / tiling.slices;
    for (const GroupHeight& height : heights) {
      groups += height.groups;
      const int rest = height.rows % tiling.rows;
      for (const auto& [filled, each] :
           {std::pair{tiling.rows, height.rows / tiling.rows}, {rest, rest > 0}}) {
        const double count = height.groups * each * divide_up(problem.n, tiling.channels());
        const int rounded = divide_up(filled, step) * step;
        tiles += count;
        rows += count * filled;
        width += count * rounded;
        // A tall group's short last tile waits for its weights, which the means would hide.
        const double least = height.rows > std::max(filled, 128)
                                 ? tiling.weight_bytes() / kGroupedL2BytesPerCycle
                                 : 0;
        multiply += count * std::max(stage_cycles(tiling, rounded, kFitted), least);
      }
    }
    rows /= tiles;
    width /= tiles;
    const bool gathers_scales =
        tiling.tile.has_block_scales && tiling.feed == device::Feed::Gathered;
    multiply = grouped_pace(tiling, own_blocks) * multiply / tiles +
               (gathers_scales ? 172.0 : 70.0) / own_blocks;
  }

  double groups = 0;
  double tiles = 0;
  double rows = 0;
  double width = 0;
  double multiply = 0;
};

/// Cycles for which a block's loader warps work on a stage.
double feed_cycles(const Tiling& tiling, double rows) {
  if (tiling.feed == device::Feed::Contiguous) return 0;
  const double chunks = rows * tiling.chunks();
  return tiling.feed == device::Feed::Gathered ? 470 + 3.45 * chunks : 680 + 128 * chunks;
}

double grouped_epilogue_cycles(const Tiling& tiling, double width) {
  // GEMMs that gather are most often gated, and store half as much.
  const double outputs =
      tiling.tiles() * (width + 16) * (tiling.feed == device::Feed::Gathered ? 0.5 : 1);
  return 1500 + (tiling.warps_k > 1 ? 845 : 0) +
         (tiling.stages_output ? 386 + 0.785 * outputs : 0.88 * outputs);
}

}  // namespace

int usable_sms(int cluster, const DeviceProperties& device) {
  constexpr int kOf132[] = {0, 132, 132, 117, 120, 110, 102, 105, 120, 81};
  const int of_132 = cluster < std::ssize(kOf132) ? kOf132[cluster] : 7 * cluster;
  return std::max(device.multiprocessors * of_132 / 132, cluster);
}

double estimate_time(const Tiling& tiling, const Problem& problem, const DeviceProperties& device,
                     const CostConstants& cost) {
  const int slots = usable_sms(tiling.cluster, device) / tiling.cluster;
  const device::DenseWork work = dense_work(tiling, problem.rows, problem.n, slots);
  const int chunks = problem.chunks;
  const int stages = divide_up(chunks, tiling.chunks() * tiling.cluster);
  // With an odd number of row tiles, some pairs of blocks differ in their channels.
  const int row_tiles = divide_up(problem.rows, tiling.rows);
  const double shared = tiling.multicasts ? std::floor(row_tiles / 2.0) / row_tiles : 0;
  double multiply = 0;
  double load = 0;
  double epilogue = 0;
  for (const auto& [waves, slices] : {std::pair{work.whole / slots, 1},
                                      {divide_up(work.count - work.whole, slots), work.slices}}) {
    const double scale = 1.0 * waves * stages / cost.cycles_per_us;
    multiply += scale * stage_cycles(tiling, tiling.rows / slices, cost);
    load += scale *
            (cost.input_load_weight * tiling.input_bytes() / slices +
             (1 - shared) * tiling.weight_bytes()) /
            cost.l2_bytes_per_cycle;
    epilogue += waves * epilogue_time(tiling, cost);
  }
  // A narrow tile reads memory in short runs.
  const double memory = (1 + cost.narrow_dram_penalty / tiling.tiles()) *
                        divide_up(problem.n, device::kTileChannels) * chunks * tiling.tile.bytes /
                        cost.dram_bytes_per_us;
  if (problem.batch_invariant)
    multiply = std::max(multiply, divide_up(work.count, slots) * latency_bound(tiling, stages));
  const bool starves = tiling.stages == 3 && tiling.rows > 32;
  return bottleneck({multiply, load, memory}) *
             (starves ? 1 + cost.shallow_pipeline_penalty * tiling.residents : 1) +
         epilogue + (tiling.residents == 2 ? cost.overlapped_launch : cost.launch);
}

double estimate_time(const Tiling& tiling, int own_blocks, const Problem& problem,
                     const std::vector<GroupHeight>& heights, const DeviceProperties& device) {
  const TileMix mix(tiling, own_blocks, problem, heights);
  const bool is_even = heights.size() == 1;
  const bool leaves_room = tiling.residents > own_blocks;
  const double waves = mix.tiles / device.multiprocessors;
  // From cycles for one tile to microseconds on the busiest SM.
  const double scale = (is_even ? std::ceil(waves) : std::max(1.0, waves + 0.6 * own_blocks)) /
                       kFitted.cycles_per_us;
  const int stages = divide_up(problem.chunks, tiling.chunks());

  const double input_rows = tiling.feed == device::Feed::Contiguous ? mix.width : mix.rows;
  const double load =
      (0.53 * device::kChunkBytes * tiling.chunks() * input_rows + tiling.weight_bytes()) /
      kGroupedL2BytesPerCycle;
  const double latency = 2640.0 / (tiling.stages - 1);
  const double consume =
      stages * mix.multiply + grouped_epilogue_cycles(tiling, mix.width) / own_blocks;
  const double memory = (1 + 0.0255 / tiling.tiles()) * mix.groups *
                        divide_up(problem.n, device::kTileChannels) * problem.chunks *
                        tiling.tile.bytes / kFitted.dram_bytes_per_us;
  const double time = bottleneck({scale * consume, scale * stages * load,
                                  scale * stages * feed_cycles(tiling, mix.rows) / own_blocks,
                                  scale * stages * latency / own_blocks, memory});
  const double least =
      problem.batch_invariant ? std::ceil(waves / own_blocks) * latency_bound(tiling, stages) : 0;
  const double drain = 2.43 * mix.multiply / kFitted.cycles_per_us;
  return std::max(time, least) * (tiling.stages == 3 && own_blocks == 1 ? 0.943 : 1) + drain +
         (leaves_room ? 1.3 : 2.8);
}

std::vector<GroupHeight> GroupLoad::heights(int most_rows) const {
  if (is_even || mean_rows >= most_rows) {
    return {{static_cast<int>(std::min<double>(mean_rows, most_rows)), 1.0 * groups}};
  }
  // Some two dozen samples of a Poisson distribution.
  const double reach = 3 * std::sqrt(mean_rows) + 2;
  const int step = 1 + 2 * static_cast<int>(reach / 20);
  std::vector<GroupHeight> heights;
  for (int rows = static_cast<int>(std::max(1.0, mean_rows - reach)); rows < mean_rows + reach;
       rows += step) {
    int sign = 0;
    const double log_share = rows * std::log(mean_rows) - mean_rows - lgamma_r(rows + 1, &sign);
    heights.push_back({std::min(rows, most_rows), std::exp(log_share) * step * groups});
  }
  return heights;
}

GroupedSchedule choose_grouped_schedule(const Problem& problem, const GroupLoad& load,
                                        const DeviceProperties& device,
                                        const device::Tiling& known) {
  const std::vector<GroupHeight> heights = load.heights(problem.rows);
  GroupedSchedule best;
  double least = std::numeric_limits<double>::infinity();
  for (const device::Tiling& tiling : candidate_tilings(problem, device)) {
    for (int own_blocks = 1; own_blocks <= tiling.residents; ++own_blocks) {
      const double time = estimate_time(tiling, own_blocks, problem, heights, device) *
                          (tiling == known ? 0.998 : 1);
      if (time >= least) continue;
      least = time;
      best = {tiling, own_blocks};
    }
  }
  double row_tiles = 0;
  for (const auto& [rows, groups] : heights)
    row_tiles += groups * device::divide_up(rows, best.tiling.rows);
  // A block claims a queue of tiles at once, so with few waves the first would take too many.
  best.draws_tickets = row_tiles * device::divide_up(problem.n, best.tiling.channels()) >
                       (best.tiling.queue + 0.5) * best.own_blocks * device.multiprocessors;
  return best;
}

}  // namespace sluice::gemm
