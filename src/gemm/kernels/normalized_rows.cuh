#pragma once

// The RMSNorm before a GEMM of a few rows. Every block works it out, which takes about as long as
// fetching its first stage of input would, and keeps the whole rows in shared memory.

#include "device/copy.cuh"
#include "device/unroll.cuh"
#include "device/warp.cuh"
#include "gemm/kernels/arguments.cuh"
#include "gemm/kernels/pipelines.cuh"

namespace sluice::device {

/// By all consumer threads. K is a multiple of 8, and every operand is aligned to 16 bytes.
template <Tiling kTiling, class Element>
class NormalizedRows {
 public:
  NormalizedRows(const GemmArguments& arguments, const StagePipeline<kTiling>& pipeline)
      : arguments_(arguments), norm_(arguments.norm), pipeline_(pipeline) {}

  /// The weight was last used a whole step ago. Asking L2 for it reads nothing, so need not wait.
  void prefetch() const {
    const int fragment = 2 * (blockIdx.x * kThreads + threadIdx.x);
    if (exists(fragment)) prefetch_to_l2(norm_.weight + 8 * fragment);
  }

  __forceinline__ void fill() {
    uint4 weights[kEach] = {};
    unroll<kEach>([&](auto i) SLUICE_INLINE {
      if (!exists(own(i))) return;
      for_each_row([&](auto row) {
        inputs_[row][i] =
            reinterpret_cast<const uint4*>(arguments_.input + row * arguments_.input_pitch)[own(i)];
      });
      weights[i] = reinterpret_cast<const uint4*>(norm_.weight)[own(i)];
    });
    float means[kRows];
    measure(means);
    for_each_row([&](auto row) SLUICE_INLINE {
      const float factor = rsqrtf(means[row]);
      unroll<kEach>([&](auto i) SLUICE_INLINE {
        const auto scaled = [&](int j) {
          return value(inputs_[row][i], j) * units_[row] * factor *
                 (value(weights[i], j) + norm_.weight_offset);
        };
        const auto pair = [&](int j) { return Element::pair(scaled(j), scaled(j + 1)); };
        store(row, own(i), exists(own(i)) ? uint4{pair(0), pair(2), pair(4), pair(6)} : uint4{});
      });
    });
    sync_consumers<kThreads>();
  }

  /// A function that gives the bits of a row's values.
  [[nodiscard]] auto reader(int row) const {
    return [pipeline = pipeline_, row](int k) {
      return shared_pointer<uint16_t>(address(pipeline, row, k / 8))[k % 8];
    };
  }

 private:
  static constexpr int kRows = kTiling.rows;
  static constexpr int kThreads = kTiling.consumer_threads();
  static constexpr int kWarps = kTiling.consumer_warps();
  static constexpr int kFragments = kTiling.row_bytes / kRows / 16;
  static constexpr int kEach = divide_up(kFragments, kThreads);
  static constexpr int kChunks = kTiling.chunks();
  static_assert(kRows * kWarps <= Tiling::kMostPartialSquares);

  static int own(int index) { return index * kThreads + threadIdx.x; }
  [[nodiscard]] bool exists(int fragment) const { return 8 * fragment < arguments_.weight.k; }

  /// Rows past the input's are left as they are: their accumulators are never stored.
  template <class Visit>
  __forceinline__ void for_each_row(const Visit& visit) const {
    unroll<kRows>([&](auto row) SLUICE_INLINE {
      if (row == 0 || row < arguments_.rows) visit(row);
    });
  }

  static float value(const uint4& fragment, int index) {
    const uint32_t words[] = {fragment.x, fragment.y, fragment.z, fragment.w};
    return Element::to_float(words[index / 2] >> index % 2 * 16);
  }

  /// As if the stages' inputs lay end to end.
  static uint32_t address(const StagePipeline<kTiling>& pipeline, int row, uint32_t fragment) {
    const uint32_t within = fragment / 8 % kChunks;
    return pipeline.rows_at(fragment / 8 - within) +
           swizzled_offset(within * kRows + row, fragment % 8);
  }

  void store(int row, int index, uint4 fragment) const {
    if (index < kFragments) *shared_pointer<uint4>(address(pipeline_, row, index)) = fragment;
    if (norm_.output != nullptr && blockIdx.x == 0 && exists(index))
      reinterpret_cast<uint4*>(norm_.output + int64_t{row} * norm_.output_pitch)[index] = fragment;
  }

  /// Each row's mean square plus epsilon, once it is multiplied by the unit that this chooses.
  __forceinline__ void measure(float (&means)[kRows]) {
    const auto find_means = [&] SLUICE_INLINE {
      sum_squares(means);
      unroll<kRows>([&](auto row) {
        means[row] = means[row] * norm_.inverse_k + norm_.epsilon * units_[row] * units_[row];
      });
    };
    unroll<kRows>([&](auto row) { units_[row] = 1; });
    find_means();
    bool is_in_range = true;
    for_each_row([&](auto row) {
      if (!(means[row] > 0x1p100f || means[row] < 0x1p-100f)) return;
      units_[row] = means[row] > 1 ? 0x1p-80f : 0x1p90f;
      is_in_range = false;
    });
    if (is_in_range) return;
    sync_consumers<kThreads>();
    find_means();
  }

  __forceinline__ void sum_squares(float (&sums)[kRows]) const {
    float* by_warp = shared_pointer<float>(pipeline_.base +
                                           SLUICE_OFFSET(SharedStorage<kTiling>, partial_squares));
    unroll<kRows>([&](auto row) SLUICE_INLINE {
      float halves[2] = {};
      unroll<8 * kEach>([&](auto i) {
        const float scaled = value(inputs_[row][i / 8], i % 8) * units_[row];
        halves[i % 2] = fmaf(scaled, scaled, halves[i % 2]);
      });
      const float of_warp = sum_over_lanes<kWarpSize>(halves[0] + halves[1]);
      if (lane_index() == 0) by_warp[row * kWarps + threadIdx.x / kWarpSize] = of_warp;
    });
    sync_consumers<kThreads>();
    unroll<kRows>([&](auto row) {
      sums[row] = 0;
      unroll<kWarps>([&](auto warp) { sums[row] += by_warp[row * kWarps + warp]; });
    });
  }

  const GemmArguments& arguments_;
  const InputNorm& norm_;
  const StagePipeline<kTiling> pipeline_;
  uint4 inputs_[kRows][kEach] = {};
  /// They bring squares that have left fp32's range back into it.
  float units_[kRows] = {};
};

}  // namespace sluice::device
