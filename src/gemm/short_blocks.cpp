#include "gemm/short_blocks.hpp"

#include <algorithm>
#include <bit>

namespace sluice::gemm {
namespace {

struct BlockShape {
  int tiles;
  int cluster;
};

/// Quantised weights leave a block no time for more prologues and epilogues.
std::optional<BlockShape> short_block_shape(const Problem& problem, int sms) {
  if (!problem.tile.is_plain() || problem.tile.promotes || problem.is_f32 || problem.portable)
    return {};
  constexpr int kBlockBytes = 128 << 10;
  const int64_t tile_bytes = int64_t{problem.chunks} * problem.tile.bytes;
  const int tiles = device::divide_up(problem.n, device::kTileChannels);
  if (problem.normalizes) {
    // One block's norm also overlaps its neighbour's loads, so even a small weight gains.
    const int width = std::clamp<int>(std::bit_floor<unsigned>(kBlockBytes / tile_bytes), 1, 4);
    if (problem.rows > 2 || 3 * tiles < 2 * sms * width) return {};
    return BlockShape{width, 1};
  }
  if (problem.rows > 32 || tile_bytes < kBlockBytes || tiles < 10 * sms) return {};
  // Narrow tiles would read several rows of input too often, so a cluster cuts K instead.
  return problem.rows == 1 ? BlockShape{1, 1} : BlockShape{8, 4};
}

}  // namespace

std::vector<device::Tiling> prefer_short_blocks(std::vector<device::Tiling> tilings,
                                                const Problem& problem,
                                                const DeviceProperties& device) {
  const std::optional<BlockShape> shape = short_block_shape(problem, device.multiprocessors);
  const auto differs = [&](const device::Tiling& tiling) {
    return !shape || tiling.tiles() != shape->tiles || tiling.cluster != shape->cluster ||
           tiling.k_splits() == 1 || tiling.residents == 1 || tiling.rows < problem.rows;
  };
  if (!std::ranges::all_of(tilings, differs)) std::erase_if(tilings, differs);
  return tilings;
}

}  // namespace sluice::gemm
