#pragma once

// Read by the host's reference and by the kernel.

#include "device/integers.cuh"

namespace sluice::device::merge_attention {

constexpr int kThreads = 256;
constexpr int kColumnsPerThread = 8;

/// Attention's outputs and LSEs, for one or more sets of keys. Pitches are in bytes.
struct Results {
  uint8_t* outputs;
  uint8_t* lses;
  int64_t part_pitch, token_pitch, head_pitch;
  int64_t lse_part_pitch, lse_token_pitch;

  [[nodiscard]] uint8_t* output(int part, int token, int head) const {
    return outputs + part * part_pitch + token * token_pitch + head * head_pitch;
  }
  [[nodiscard]] float& lse(int part, int token, int head) const {
    return reinterpret_cast<float*>(lses + part * lse_part_pitch + token * lse_token_pitch)[head];
  }
};

struct Arguments {
  Results first, others, merged;
  int other_parts;
  uint32_t heads;
  uint32_t rows;  ///< Tokens times heads.
};

}  // namespace sluice::device::merge_attention
