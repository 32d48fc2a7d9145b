#pragma once

#include "device/floats.cuh"
#include "device/sync.cuh"
#include "ops/merge_attention/kernels/arguments.cuh"

namespace sluice::device::merge_attention {

/// An online softmax over the parts' LSEs, so that no load waits for another.
template <class Element>
struct RunningSum {
  float top = -0x1.FFFFFEp127f;  ///< Finite, so that differences are not NaN.
  float total = 0;
  float columns[kColumnsPerThread] = {};

  void add(const Results& results, int part, int token, int head) {
    const float lse = results.lse(part, token, head);
    uint4 bits = reinterpret_cast<const uint4*>(results.output(part, token, head))[threadIdx.x];
    if (lse == minus_infinity()) bits = {};
    const float new_top = fmaxf(top, lse);
    const float kept = __expf(top - new_top);
    const float weight = __expf(lse - new_top);
    top = new_top;
    total = fmaf(total, kept, weight);
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < kColumnsPerThread; ++i) {
      const float value = Element::to_float(words[i / 2] >> i % 2 * 16);
      // Scaled down, so that a sum of the largest bf16 values stays finite.
      columns[i] = fmaf(columns[i], kept, weight * kHeadroom * value);
    }
  }

  [[nodiscard]] uint4 mean() const {
    const float factor = total == 0 ? 0 : 1 / (total * kHeadroom);
    const auto pair = [&](int i) {
      return Element::pair(columns[i] * factor, columns[i + 1] * factor);
    };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  static constexpr float kHeadroom = 0x1p-11f;
};

/// A row of the block has one head of one token.
template <class Element>
void merge(const Arguments& arguments) {
  const uint32_t row = blockIdx.x * blockDim.y + threadIdx.y;
  const int token = row / arguments.heads;
  const int head = row % arguments.heads;
  const bool exists = row < arguments.rows;
  pdl_launch_and_wait();
  RunningSum<Element> sum;
  if (exists) {
    sum.add(arguments.first, 0, token, head);
    sum.add(arguments.others, 0, token, head);
#pragma unroll 4
    for (int part = 1; part < arguments.other_parts; ++part) {
      sum.add(arguments.others, part, token, head);
    }
    reinterpret_cast<uint4*>(arguments.merged.output(0, token, head))[threadIdx.x] = sum.mean();
  }
  if (arguments.merged.lses == nullptr) return;
  __syncthreads();  // It may overwrite the first LSE, which the whole row reads.
  if (exists && threadIdx.x == 0) arguments.merged.lse(0, token, head) = sum.top + logf(sum.total);
}

}  // namespace sluice::device::merge_attention
