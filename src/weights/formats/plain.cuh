#pragma once

// Weights of the input's own type, which need no dequantising. In a stage their rows are swizzled
// as the input's are, and wgmma reads them there.

#include "device/copy.cuh"
#include "device/mma.cuh"
#include "weights/packed.cuh"

namespace sluice::device {

template <class Input>
struct Plain {
  using Element = Input;
  static constexpr bool kHasWideChannels = false;

  struct Share {
    static constexpr int kTileBytes = kPlainTileBytes;
    uint32_t tile;
    int lane;

    static Share load(const uint8_t* tile, int lane) { return {shared_address(tile), lane}; }
  };

  static void dequantize(const Share& share, int step, uint32_t* a) {
    load_matrices(a, share.tile + swizzled_offset(share.lane % 16, 2 * step + share.lane / 16));
  }
};

}  // namespace sluice::device
