#pragma once

// An input in NVFP4 or MXFP8, as block_scaled_loop.cuh reads it. A chunk of a row is its 64 codes
// and then their scales. Each run of 16 codes is in the order in which lanes have the weight's.

#include "weights/stored/kernels/fragments.cuh"
#include "weights/stored/kernels/small_floats.cuh"

namespace sluice::device {

/// Run 0 to 3 of a chunk, in NVFP4.
inline void place_run(uint8_t* chunk, int run, Fragment<8> codes, uint32_t scale) {
  uint32_t words[2] = {};
#pragma unroll
  for (int k = 0; k < 16; ++k) {
    const int nibble = k % 2 * 4 + k / 8 * 2 + k / 2 % 2;
    words[k / 4 % 2] |= (codes.words[k / 8] >> k % 8 * 4 & 15) << 4 * nibble;
  }
  const uint32_t signs = (scale >> 7) * 0x88888888;  // The instruction's scales have none.
  reinterpret_cast<uint2*>(chunk)[run] = {words[0] ^ signs, words[1] ^ signs};
  chunk[32 + run] = scale & 0x7F;
}

/// In MXFP8.
inline void place_run(uint8_t* chunk, int run, Fragment<16> codes, uint32_t scale) {
  const auto [a, b, c, d] = codes.words;
  reinterpret_cast<uint4*>(chunk)[run] = {__byte_perm(a, c, 0x5410), __byte_perm(a, c, 0x7632),
                                          __byte_perm(b, d, 0x5410), __byte_perm(b, d, 0x7632)};
  if (run % 2 == 0) chunk[64 + run / 2] = scale;
}

/// The bf16 bits of value k of such a chunk.
inline uint16_t placed_mxfp8(const uint8_t* chunk, int k) {
  const int place = k / 16 * 16 + k % 8 / 2 * 4 + k / 8 % 2 * 2 + k % 2;
  return BF16::from_float(e4m3_to_float(chunk[place]) * e8m0_to_float(chunk[64 + k / 32]));
}

}  // namespace sluice::device
