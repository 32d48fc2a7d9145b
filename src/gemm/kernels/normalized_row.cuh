#pragma once

// The RMSNorm before a GEMM of one row. Every block works it out, which takes about as long as
// fetching its first stage of input would, and keeps the whole row in shared memory.

#include "device/copy.cuh"
#include "device/unroll.cuh"
#include "device/warp.cuh"
#include "gemm/kernels/arguments.cuh"
#include "gemm/kernels/pipelines.cuh"

namespace sluice::device {

/// By all consumer threads. K is a multiple of 8, and every operand is aligned to 16 bytes.
template <Tiling kTiling, class Element>
class NormalizedRow {
 public:
  NormalizedRow(const GemmArguments& arguments, const StagePipeline<kTiling>& pipeline)
      : arguments_(arguments), norm_(arguments.norm), pipeline_(pipeline) {}

  /// The weight was last used a whole step ago. Asking L2 for it reads nothing, so need not wait.
  void prefetch() const {
    const int fragment = 2 * (blockIdx.x * kThreads + threadIdx.x);
    if (exists(fragment)) prefetch_to_l2(norm_.weight + 8 * fragment);
  }

  __forceinline__ void fill() {
    uint4 weights[kEach] = {};
    unroll<kEach>([&](auto i) {
      if (!exists(own(i))) return;
      inputs_[i] = reinterpret_cast<const uint4*>(arguments_.input)[own(i)];
      weights[i] = reinterpret_cast<const uint4*>(norm_.weight)[own(i)];
    });
    float unit = 1;
    float mean = mean_square(1);
    if (mean > 0x1p100f || mean < 0x1p-100f) {
      unit = mean > 1 ? 0x1p-80f : 0x1p90f;
      sync_consumers<kThreads>();
      mean = mean_square(unit);
    }
    const float factor = rsqrtf(mean);
    unroll<kEach>([&](auto i) SLUICE_INLINE {
      const auto scaled = [&](int j) {
        return value(inputs_[i], j) * unit * factor * (value(weights[i], j) + norm_.weight_offset);
      };
      const auto pair = [&](int j) { return Element::pair(scaled(j), scaled(j + 1)); };
      const uint4 fragment = exists(own(i)) ? uint4{pair(0), pair(2), pair(4), pair(6)} : uint4{};
      if (own(i) < kFragments) *shared_pointer<uint4>(address(own(i))) = fragment;
      if (norm_.output != nullptr && blockIdx.x == 0 && exists(own(i))) {
        reinterpret_cast<uint4*>(norm_.output)[own(i)] = fragment;
      }
    });
    sync_consumers<kThreads>();
  }

  /// The bits of one value.
  uint16_t operator()(int k) const { return shared_pointer<uint16_t>(address(k / 8))[k % 8]; }

 private:
  static constexpr int kThreads = kTiling.consumer_threads();
  static constexpr int kWarps = kTiling.consumer_warps();
  static constexpr int kFragments = kTiling.row_bytes / 16;
  static constexpr int kEach = divide_up(kFragments, kThreads);
  static constexpr int kChunks = kTiling.chunks();

  static int own(int index) { return index * kThreads + threadIdx.x; }
  [[nodiscard]] bool exists(int fragment) const { return 8 * fragment < arguments_.weight.k; }

  static float value(const uint4& fragment, int index) {
    const uint32_t words[] = {fragment.x, fragment.y, fragment.z, fragment.w};
    return Element::to_float(words[index / 2] >> index % 2 * 16);
  }

  /// As if the stages' inputs lay end to end.
  [[nodiscard]] uint32_t address(uint32_t fragment) const {
    const uint32_t within = fragment / 8 % kChunks;
    return pipeline_.row_at(fragment / 8 - within) + swizzled_offset(within, fragment % 8);
  }

  /// Of the row times `unit`, which brings squares that have left fp32's range back into it.
  __forceinline__ float mean_square(float unit) const {
    float sums[2] = {};
    unroll<8 * kEach>([&](auto i) {
      const float scaled = value(inputs_[i / 8], i % 8) * unit;
      sums[i % 2] = fmaf(scaled, scaled, sums[i % 2]);
    });
    float* by_warp = shared_pointer<float>(
        pipeline_.base + SLUICE_OFFSET(SharedStorage<kTiling>, control.warp_squares));
    const float of_warp = sum_over_lanes<kWarpSize>(sums[0] + sums[1]);
    if (lane_index() == 0) by_warp[threadIdx.x / kWarpSize] = of_warp;
    sync_consumers<kThreads>();
    float sum = 0;
    unroll<kWarps>([&](auto warp) { sum += by_warp[warp]; });
    return sum * norm_.inverse_k + norm_.epsilon * unit * unit;
  }

  const GemmArguments& arguments_;
  const InputNorm& norm_;
  const StagePipeline<kTiling> pipeline_;
  uint4 inputs_[kEach] = {};
};

}  // namespace sluice::device
