#pragma once

#include "attention/core_spec.hpp"
#include "attention/kernels/tiling.cuh"
#include "jit/builtin.hpp"
#include "sluice/runtime/launch.hpp"

namespace sluice::attention {

using device::attention::Tiling;

struct Launch {
  Tiling tiling{};
  Dim3 grid{};
  /// Warps past the tiling's are padding.
  int threads = 0;
};

struct Schedule {
  /// GQA: query heads that share a read of their keys, and the packs that a KV head has.
  int pack = 0;
  int packs_per_group = 0;
  Launch decode{};
  /// Unless all tokens always fit a decode tile.
  std::optional<Launch> prefill{};

  [[nodiscard]] int tile_tokens(const Launch& launch) const { return launch.tiling.rows() / pack; }
};

/// For a valid spec and a supported device.
Schedule choose_schedule(const CoreSpec& spec, const DeviceProperties& device);

/// The decode kernel, then the prefill kernel if there is one.
std::vector<BuiltinKernel> kernels(const Schedule& schedule, DType dtype);

}  // namespace sluice::attention
