#include "ops/lora/schedule.hpp"

#include <numeric>

#include "ops/gate/gating.hpp"
#include "weights/dequantizer.hpp"

namespace sluice::lora {
namespace {

using device::lora::kTileTokens;
using device::lora::kWindow;

/// Up to here a call is taken for a decode step, whose groups are small and whose latency counts.
constexpr int64_t kMostDecodeTokens = 256;

bool is_decode(int64_t tokens) { return tokens <= kMostDecodeTokens; }

/// That one window can have. Tokens with no adapter are a kind of their own.
int64_t most_groups(int64_t tokens, int64_t slots, int token_tiles) {
  const int64_t members = std::min<int64_t>(tokens, kWindow);
  const int64_t kinds = std::min(slots + 1, members);
  return kinds + (members - kinds) / (token_tiles * kTileTokens);
}

LaunchConfig over_windows(Grid grid, int64_t windows, int warps, int cluster = 1) {
  LaunchConfig config = pdl_launch(grid, warps * device::kWarpSize, 0, cluster);
  config.grid.z = static_cast<uint32_t>(windows);
  return config;
}

}  // namespace

std::string kernel_name(const char* operation, int64_t tokens) {
  return concat("lora_", operation, is_decode(tokens) ? "_decode" : "_prefill");
}

ShrinkSchedule::ShrinkSchedule(const LoraShrinkSpec& spec, KernelList& kernels)
    : sms_(kernels.device.multiprocessors),
      steps_(ceil_div(spec.k, device::lora::kStepColumns)),
      row_tiles_(static_cast<int>(spec.parts * ceil_div(spec.rank, device::lora::kTileRows))),
      is_invariant_(spec.batch_invariant) {
  const bool has_clusters = kernels.device.compute_capability == 90 && !spec.portable;
  // Without a count of resident warps, ptxas saves registers by waiting for loads in turn.
  const auto add = [&](int64_t tokens, int resident_warps, device::lora::ShrinkTiling tiling) {
    tiling.has_clusters = has_clusters;
    const std::string body =
        concat("lora::Shrink<lora::ShrinkTiling{", tiling.row_tiles, ", ", tiling.token_tiles, ", ",
               tiling.warps, ", ", tiling.depth, ", ", has_clusters, "}, ",
               element_type(spec.dtype), ">(arguments).run()");
    return Kernel{
        tiling,
        kernels.add(entry_kernel(
            kernel_name("shrink", tokens), "ops/lora/kernels/shrink.cuh", "lora::ShrinkArguments",
            concat(tiling.warps, " * kWarpSize, ", resident_warps / tiling.warps), body))};
  };
  // Small blocks fit beside the base GEMM's. In a full cluster a warp has all its loads in flight
  // at once for a K of 4096, and half of them for 14,336.
  const bool is_short = has_clusters && spec.k <= 4096;
  decode_ = add(1,
                is_short       ? 20
                : has_clusters ? 16
                               : 8,
                {.row_tiles = 1,
                 .token_tiles = 1,
                 .warps = has_clusters || is_invariant_ ? 4 : 8,
                 .depth = is_short ? 4 : 7});
  // A block takes up to four tiles of A, so that the input is seldom read twice.
  prefill_ = add(kMostDecodeTokens + 1, row_tiles_ <= 2 ? 12 : 8,
                 {.row_tiles = std::min(row_tiles_, 4),
                  .token_tiles = 4,
                  .warps = 4,
                  .depth = row_tiles_ == 1 ? 4 : 2});
}

Launch ShrinkSchedule::launch(int64_t tokens, int64_t slots) const {
  const auto& [tiling, kernel] = is_decode(tokens) ? decode_ : prefill_;
  const int64_t windows = ceil_div(tokens, kWindow);
  const int64_t row_blocks = ceil_div(row_tiles_, tiling.row_tiles);
  const int64_t groups = most_groups(tokens, slots, tiling.token_tiles);

  // A decode step leaves half of each SM to the base GEMM, and gives its blocks to the groups
  // first. A prompt's windows mostly have one group, so there they go to split-K first.
  const int64_t warps = (is_decode(tokens) ? 8 : 16) * sms_;
  const int64_t room = warps / (tiling.warps * windows * row_blocks);
  const int64_t least = is_decode(tokens) ? std::min<int64_t>(groups, 10) : 1;
  int cluster = 1;
  while (tiling.has_clusters && cluster < device::lora::kMostCluster &&
         (is_invariant_ || 2 * cluster * least <= room) && 2 * cluster * tiling.warps <= steps_) {
    cluster *= 2;
  }
  return {kernel, over_windows({row_blocks * cluster, std::clamp(room / cluster, least, groups)},
                               windows, tiling.warps, cluster)};
}

ExpandSchedule::ExpandSchedule(const LoraExpandSpec& spec, KernelList& kernels)
    : sms_(kernels.device.multiprocessors), widths_(spec.widths) {
  const RowGate gate{spec.gate, spec.interleaved};
  const bool in_halves = gate.gating() == Gating::Halves;
  if (in_halves) widths_ = {std::reduce(widths_.begin(), widths_.end()) / 2};
  const auto add = [&](int64_t tokens, int token_tiles, int residents) {
    return Kernel{
        token_tiles, residents,
        kernels.add(entry_kernel(
            kernel_name("expand", tokens), "ops/lora/kernels/expand.cuh", "lora::ExpandArguments",
            concat("lora::kExpandWarps * kWarpSize, ", residents),
            concat("lora::Expand<", token_tiles, ", ", element_type(spec.dtype), ", ",
                   gate.device_type(), ">(arguments).run()")))};
  };
  decode_ = add(1, 1, in_halves ? 4 : 5);
  prefill_ = add(kMostDecodeTokens + 1, 2, in_halves ? 2 : 4);
}

Launch ExpandSchedule::launch(int64_t tokens, int64_t slots) const {
  const Kernel& kernel = is_decode(tokens) ? decode_ : prefill_;
  int64_t chunks = 0;
  for (const int64_t width : widths_) chunks += ceil_div(width, device::lora::kChunkColumns);
  const int64_t windows = ceil_div(tokens, kWindow);
  const int64_t column_blocks = ceil_div(chunks, device::lora::kExpandWarps);
  // A window's groups run side by side, as far as one wave of blocks goes.
  const int64_t group_blocks =
      std::clamp<int64_t>(kernel.residents * sms_ / (windows * column_blocks), 1,
                          most_groups(tokens, slots, kernel.token_tiles));
  return {kernel.id,
          over_windows({column_blocks, group_blocks}, windows, device::lora::kExpandWarps)};
}

}  // namespace sluice::lora
