#include "gemm/tilings.hpp"

#include <algorithm>
#include <bit>

#include "core/fail.hpp"

namespace sluice::gemm {
namespace {

using device::divide_up;
using device::Engine;
using device::Tiling;

constexpr int kPortableSharedBytes = 99 << 10;
constexpr int kReservedSharedBytes = 1 << 10;  // By the driver, for each block.
constexpr int kMaxStages = 8;

/// Rows of a tile: all of the input, or an equal share of it.
std::vector<int> tile_heights(int rows, int most, device::TileKind tile) {
  if (rows <= 8) return {static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows)))};
  if (rows > 2 * most) {
    // Its two sets of sums fill the registers, so half of its height is a poor choice.
    if (tile.is_w4a8() && most > 128) return {most, most - 16, 128, 64};
    std::vector heights{most, most / 2, most / 4};
    if (rows > 512 && rows <= 3 * most) heights.push_back(divide_up(rows, 8 * 4) * 8);
    return heights;
  }
  std::vector<int> heights;
  for (int tiles = divide_up(rows, most); tiles <= 4 && (heights.empty() || rows / tiles >= 32);
       ++tiles) {
    heights.push_back(divide_up(rows, 8 * tiles) * 8);
  }
  return heights;
}

/// Ways to arrange the consumer warps.
std::vector<Tiling> warp_layouts(Engine engine, const Problem& problem) {
  const device::TileKind tile = problem.tile;
  std::vector<Tiling> layouts;
  const auto add = [&](int warps_n, int warps_k, int most_tiles, int fewest_tiles = 1) {
    for (int tiles = fewest_tiles; tiles <= most_tiles; ++tiles) {
      layouts.push_back({.engine = engine,
                         .warps_n = warps_n,
                         .tiles_per_warp = tiles,
                         .warps_k = warps_k,
                         .tile = tile,
                         .block_scaled = problem.block_scaled});
    }
  };
  if (engine == Engine::Warpgroup) {
    if (tile.is_plain() || problem.batch_invariant) add(4, 1, tile.is_plain() ? 3 : 1);
    add(4, 2, 1);
    add(8, 1, 3);
    for (const int warps : {12, 16, 20, 28}) add(warps, 1, 1);
  } else {
    add(1, 8, 1);
    for (const int warps : {2, 4, 7, 8}) add(warps, 8 / warps, 4);
    add(3, 3, 3);
    if (!tile.is_plain()) add(5, 2, 4);
    if (tile.has_wide_codes()) {
      add(3, 2, 1);
      add(6, 1, 1);
    }
    if (problem.needs_one_wave && tile.is_plain()) {
      for (const auto& [warps, tiles] : {std::pair{5, 2}, {11, 1}, {6, 2}})
        add(warps, 1, tiles, tiles);
    }
    if (problem.batch_invariant) {
      // With K split less, narrow blocks fill the GPU.
      for (const int warps : {1, 2, 3, 4, 5}) add(warps, 1, 1);
      if (!tile.has_wide_codes()) add(6, 1, 1);
    }
  }
  if (problem.batch_invariant && problem.feed != device::Feed::Dense)
    std::erase_if(layouts, [](const Tiling& layout) { return layout.warps_k > 1; });
  return layouts;
}

bool fits_registers(const Tiling& tiling) {
  // ptxas wants a wgmma to fit the registers of the launch, and only some can be cut in two.
  const int instruction = tiling.columns() / (tiling.columns() % 16 == 0 ? 4 : 2) + 30;
  return tiling.registers_needed(4) <= tiling.consumer_registers() &&
         (tiling.engine != Engine::Warpgroup || instruction <= tiling.launch_registers());
}

/// Tilings that fit by their count of registers, and yet spill.
bool spills(const Tiling& tiling, const Problem& problem) {
  const bool is_w4a8 = tiling.tile.is_w4a8();
  if (tiling.engine == Engine::Portable) return is_w4a8 && tiling.fragments() > 8;
  const bool scales_rows =
      is_w4a8 || (tiling.multicasts && tiling.tile.promotes && !tiling.tile.has_block_scales);
  return scales_rows && problem.has_f32_output && !tiling.is_grouped() &&
         tiling.registers_needed(4) + 8 > tiling.consumer_registers();
}

/// Adds the tiling with each size of stage that suits it, and as many stages as fit.
void add_with_stages(std::vector<Tiling>& tilings, Tiling tiling, const Problem& problem,
                     const DeviceProperties& device) {
  if (!tiling.stores_only_own_rows() || !fits_registers(tiling) || spills(tiling, problem)) return;
  const int room =
      std::min(
          {tiling.engine == Engine::Portable ? kPortableSharedBytes : device.shared_bytes_per_block,
           device.shared_bytes_per_block,
           device.shared_bytes_per_multiprocessor / tiling.residents - kReservedSharedBytes}) -
      problem.scratch_bytes;
  for (; tiling.chunks_per_warp <= 8; tiling.chunks_per_warp *= 2) {
    if (problem.normalizes) {
      tiling.row_bytes = divide_up(problem.chunks, tiling.chunks()) * tiling.input_bytes();
    }
    const int stage_bytes = tiling.stage_bytes() + tiling.chunks() * tiling.chunk_scale_bytes();
    int others = Tiling::kBarrierBytes + tiling.row_bytes;
    if (tiling.is_grouped()) {
      // The scheduler keeps one tile ahead of those in the pipeline.
      const int pipeline_chunks = std::min(room / stage_bytes, kMaxStages) * tiling.chunks();
      tiling.queue =
          std::min(2 + 2 * pipeline_chunks / std::max(problem.chunks, tiling.chunks()), 6);
      others += tiling.queue * tiling.queue_slot_bytes() + tiling.block_partial_bytes() +
                tiling.rows * tiling.staged_pitch() + 16;
    }
    const int fit = (room - others) / stage_bytes;
    tiling.stages = std::min(fit, kMaxStages);
    // ptxas would serialise the wgmmas of converted inputs, or fail. Grouped W4A8 is three times as
    // slow.
    const bool needs_short_stages =
        tiling.feed == device::Feed::Converted || (tiling.tile.is_w4a8() && tiling.is_grouped());
    if (needs_short_stages && tiling.engine == Engine::Warpgroup &&
        (tiling.tile.promotes || tiling.tiles_per_warp > 1) &&
        tiling.tiles_per_warp * tiling.chunks_per_warp > 4) {
      break;
    }
    // A short stage spends its time on barriers, and a shallow pipeline leaves DRAM idle.
    const bool spans_k = tiling.is_grouped() && 2 * tiling.chunks() > problem.chunks;
    // But a cluster cuts K between stages, so a SumOrder may need short ones.
    const bool is_short = fit > kMaxStages && tiling.chunks_per_warp < 8 && !spans_k &&
                          !(problem.batch_invariant && tiling.cluster > 1);
    if (!is_short && fit >= (tiling.tile.has_wide_codes() || tiling.is_grouped() ? 3 : 4) &&
        tiling.shared_bytes() <= room)
      tilings.push_back(tiling);
    if (spans_k) break;
  }
}

/// Wide tiles of unquantised or FP8 weights are bound by L2 if several tiles of rows read them.
bool gains_from_multicast(const Tiling& tiling, const Problem& problem) {
  return tiling.tile.is_plain() && tiling.engine == Engine::Warpgroup && tiling.k_splits() == 1 &&
         tiling.channels() >= 128 && problem.rows > std::max(tiling.rows, 64);
}

void add_hopper_tilings(std::vector<Tiling>& tilings, Tiling tiling, const Problem& problem,
                        const DeviceProperties& device) {
  for (const int cluster : {1, 2, 3, 4, 5}) {
    tiling.cluster = cluster;
    const bool has_waves = problem.rows > 256 && tiling.k_splits() == 1 && tiling.rows % 128 == 0;
    tiling.slices = !has_waves ? 1 : tiling.is_by_rows() ? tiling.rows / 64 : 4;
    const int fewest = tiling.engine == Engine::Warpgroup ? 1 : 2;
    for (tiling.residents = fewest; tiling.residents <= 2; ++tiling.residents) {
      tiling.multicasts = tiling.residents == 1 && gains_from_multicast(tiling, problem);
      add_with_stages(tilings, tiling, problem, device);
    }
  }
}

/// With every height that a group could fill. The blocks are persistent, so there is no cluster.
void add_grouped_tilings(std::vector<Tiling>& tilings, Tiling tiling, const Problem& problem,
                         int tallest, const DeviceProperties& device) {
  const bool is_warpgroup = tiling.engine == Engine::Warpgroup;
  tiling.feed = problem.feed;
  for (const int height : {1, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256}) {
    tiling.rows = height;
    if (height == 1 && (problem.rows > 1 || is_warpgroup)) continue;
    if (height > (tiling.engine == Engine::Streaming ? 16 : tallest)) break;
    const int step = tiling.is_by_rows() ? 64 : height > 128 ? 32 : height > 32 ? 16 : 8;
    tiling.slices = divide_up(height, step);
    const int fewest = tiling.engine == Engine::Streaming ? 2 : 1;
    for (tiling.residents = fewest; tiling.residents <= (problem.portable ? 1 : 2);
         ++tiling.residents) {
      if (tiling.launch_registers() < tiling.producer_registers()) continue;
      add_with_stages(tilings, tiling, problem, device);
      if (!problem.may_stage_output || !is_warpgroup || tiling.warps_k > 1 || height < 32) continue;
      Tiling staged = tiling;
      staged.stages_output = true;
      add_with_stages(tilings, staged, problem, device);
    }
    if (height >= problem.rows) break;
  }
}

std::vector<Tiling> tilings_up_to(int tallest, const Problem& problem,
                                  const DeviceProperties& device) {
  const bool is_grouped = problem.feed != device::Feed::Dense;
  std::vector<Engine> engines;
  if (problem.portable) {
    engines.push_back(Engine::Portable);
  } else {
    // In FP8, wgmma keeps fewer bits of a sum than mma.sync does.
    // And an FP8 mma.sync, which widens its operands, could not keep up with 4-bit weights.
    const bool may_stream =
        !(problem.batch_invariant && problem.tile.promotes) && !problem.tile.is_w4a8();
    if (may_stream &&
        (problem.rows <= (problem.tile.promotes ? 8 : 16) || problem.is_f32 || is_grouped))
      engines.push_back(Engine::Streaming);
    const bool suits_wgmma = problem.rows > 8 || problem.tile.is_plain() || problem.tile.promotes;
    if (suits_wgmma && !problem.is_f32 && !problem.normalizes) engines.push_back(Engine::Warpgroup);
  }

  std::vector<Tiling> tilings;
  for (const Engine engine : engines) {
    for (Tiling tiling : warp_layouts(engine, problem)) {
      if (is_grouped) {
        add_grouped_tilings(tilings, tiling, problem, tallest, device);
        continue;
      }
      const int rows = std::max(problem.rows, engine == Engine::Warpgroup ? 8 : 1);
      for (const int height : tile_heights(rows, tallest, problem.tile)) {
        tiling.rows = height;
        // Taller tiles need no such promise, and so share their kernels among row counts.
        tiling.holds_all_rows = height < Tiling::kFragmentRows && rows <= height;
        if (problem.portable) {
          add_with_stages(tilings, tiling, problem, device);
        } else {
          add_hopper_tilings(tilings, tiling, problem, device);
        }
      }
    }
  }
  return tilings;
}

}  // namespace

std::vector<Tiling> candidate_tilings(const Problem& problem, const DeviceProperties& device) {
  const int tallest = problem.is_f32           ? 16
                      : problem.portable       ? 64
                      : problem.tile.is_w4a8() ? (problem.feed == device::Feed::Dense ? 192 : 160)
                      : problem.tile.promotes  ? 128
                                               : 256;
  std::vector<Tiling> tilings = tilings_up_to(tallest, problem, device);
  // Some row counts are not worth splitting, yet one tile of them may not fit the registers.
  if (tilings.empty()) tilings = tilings_up_to(tallest / 2, problem, device);
  if (tilings.empty()) {
    fail(ErrorCode::Unsupported, "device: expected 99 KB of shared memory for a block, got ",
         device.shared_bytes_per_block, " bytes");
  }
  return tilings;
}

std::optional<Tiling> with_block_fp8_output(Tiling tiling, const DeviceProperties& device) {
  if (!tiling.is_by_rows() || tiling.channels() != 256 || tiling.warps_k > 1 ||
      tiling.residents > 1)
    return {};
  tiling.stages_output = true;
  while (tiling.shared_bytes() > device.shared_bytes_per_block) --tiling.stages;
  return tiling.stages >= 3 ? std::optional(tiling) : std::nullopt;
}

std::string describe(const Tiling& tiling) {
  const char* engine = tiling.block_scaled == device::BlockScaledMma::Native ? "block-scaled mma"
                       : tiling.is_block_scaled()           ? "emulated block-scaled mma"
                       : tiling.engine == Engine::Portable  ? "portable"
                       : tiling.engine == Engine::Streaming ? "streaming"
                                                            : "wgmma";
  return concat(tiling.row_bytes > 0 ? "normalising " : "", engine, " ", tiling.rows, "x",
                tiling.channels(),
                tiling.cluster > 1 ? concat(", K over ", tiling.cluster, " blocks") : "",
                tiling.multicasts ? ", multicast" : "");
}

}  // namespace sluice::gemm
