#pragma once

#include "attention/core_spec.hpp"
#include "attention/kernels/tiling.cuh"
#include "jit/builtin.hpp"
#include "sluice/runtime/launch.hpp"

namespace sluice::attention {

using device::attention::Tiling;

constexpr int kLongPrefill = 2048;

struct Launch {
  Tiling tiling{};
  Dim3 grid{};
  /// Warps past the tiling's are padding.
  int threads = 0;
  /// It is batch invariance's second kernel, which folds what that tiling leaves.
  bool folds = false;
};

struct Schedule {
  /// GQA: query heads that share a read of their keys, and the packs that a KV head has.
  int pack = 0;
  int packs_per_group = 0;
  Launch decode{};
  /// Takes its place where the cache's KV heads lie side by side. A pack is then two of those.
  std::optional<Launch> paired_decode{};
  /// Takes the place of decode in calls with a few more rows in a sequence.
  std::optional<Launch> verify{};
  std::optional<Launch> fold{};
  /// Unless no sequence can have more than `decode_tokens` queries.
  std::optional<Launch> prefill{};
  /// Takes its place in calls whose sequences may have kLongPrefill queries.
  std::optional<Launch> long_prefill{};
  int decode_tokens = 0;

  /// Those that there are, in that order.
  [[nodiscard]] std::vector<const Launch*> launches() const;

  [[nodiscard]] int tile_tokens(const Launch& launch) const {
    return (launch.tiling.pairs_heads ? decode : launch).tiling.rows() / pack;
  }
};

/// What all tilings of a spec with no latent cache start from.
Tiling plain_tiling(const CoreSpec& spec, bool is_hopper);
/// As a kernel's source has it.
std::string initializer(const Tiling& t);

/// For a valid spec and a supported device.
Schedule choose_schedule(const CoreSpec& spec, const DeviceProperties& device);

/// One for each of its launches().
std::vector<BuiltinKernel> kernels(const Schedule& schedule, DType dtype);

}  // namespace sluice::attention
