#pragma once

#include <algorithm>
#include <bit>

#include "core/sizes.hpp"
#include "sluice/runtime/launch.hpp"

namespace sluice {

/// A PDL launch with a thread for each of `rows` by `across` work items. Blocks are 8 to
/// 64 threads wide. The grid may be too short, so threads must walk on down the rows.
inline LaunchConfig cover_rows(int64_t rows, int64_t across, uint32_t threads) {
  const uint32_t width = std::clamp(std::bit_ceil(static_cast<uint32_t>(across)), 8U, 64U);
  const uint32_t height = threads / width;
  return {.grid = {static_cast<uint32_t>(ceil_div(across, width)),
                   static_cast<uint32_t>(std::min<int64_t>(ceil_div(rows, height), 65535))},
          .block = {width, height},
          .dependent = true};
}

}  // namespace sluice
