#pragma once

// A block takes one row, and reads it once.

#include "device/copy.cuh"
#include "device/warp.cuh"
#include "ops/quantize/kernels/quantize.cuh"
#include "ops/rms_norm/kernels/arguments.cuh"

namespace sluice::device {

/// The sum of all threads' values, in all of them. Synchronise the block between calls.
inline float block_sum(float value) {
  constexpr int kWarps = kRegionThreads / kWarpSize;
  __shared__ float by_warp[kWarps];
  value = sum_over_lanes<kWarpSize>(value);
  if (lane_index() == 0) by_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp * kWarpSize < blockDim.x) sum += by_warp[warp];
  }
  return sum;
}

/// `kFormat` is BF16 for no quantised output. `kScalesRows` is for FP8 with a scale for each row.
template <class Element, class Weight, int kRuns, StoredFormat kFormat, bool kScalesRows>
class RmsNorm {
 public:
  explicit RmsNorm(const RmsNormArguments& arguments)
      : arguments_(arguments), common_(arguments.common) {}

  void run() {
    pdl_launch_dependents();
    prefetch_weight();
    pdl_wait();
    constexpr bool kReadsScale =
        format_has<Scaling::NV>(kFormat) || (format_has<Scaling::Row>(kFormat) && !kScalesRows);
    const float tensor_scale = kReadsScale ? *common_.tensor_scale : 1;
    load_and_add();
    write(arguments_.sum);
    normalize();
    write(arguments_.output);
    if constexpr (kScalesRows) {
      quantize_by_row();
    } else if constexpr (!format_has<Scaling::None>(kFormat)) {
#pragma unroll
      for (const Run<Element>& run : runs_) quantize_run<kFormat>(common_, run, tensor_scale);
      check_tensor_scale(common_, tensor_scale);
    }
  }

 private:
  static int column(int run) { return (run * blockDim.x + threadIdx.x) * kRun; }

  /// The weight was last used a whole step ago. Asking L2 for it reads nothing, so need not wait.
  void prefetch_weight() const {
    if (arguments_.weight.data == nullptr || blockIdx.x > 0) return;
    constexpr int kSector = 32;
    const int bytes = common_.k * sizeof(typename Weight::Storage);
    for (int offset = threadIdx.x * kSector; offset < bytes; offset += blockDim.x * kSector) {
      prefetch_to_l2(arguments_.weight.data + offset);
    }
  }

  /// Zeros for an operand that is left out.
  template <class Type>
  [[nodiscard]] Run<Type> load(const PlainRows& rows, int run) const {
    return {common_, static_cast<int>(blockIdx.x), rows.data != nullptr ? column(run) : common_.k,
            rows.row(blockIdx.x)};
  }

  void load_and_add() {
    Run<Element> residuals[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      runs_[i] = Run<Element>(common_, blockIdx.x, column(i));
      residuals[i] = load<Element>(arguments_.residual, i);
      weights_[i] = load<Weight>(arguments_.weight, i);
    }
    if (arguments_.residual.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      runs_[i].assign([&](int j) { return runs_[i].value(j) + residuals[i].value(j); });
    }
  }

  void write(const PlainRows& rows) const {
    if (rows.data == nullptr) return;
#pragma unroll
    for (const Run<Element>& run : runs_) run.write(common_, rows.row(blockIdx.x));
  }

  /// The mean square, and epsilon, of the row times `unit`.
  [[nodiscard]] float mean_square(float unit) const {
    float sums[2] = {};
#pragma unroll
    for (const Run<Element>& run : runs_) {
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        const float value = run.value(j) * unit;
        sums[j % 2] = fmaf(value, value, sums[j % 2]);
      }
    }
    return block_sum(sums[0] + sums[1]) * arguments_.inverse_k + arguments_.epsilon * unit * unit;
  }

  void normalize() {
    float unit = 1;
    float mean = mean_square(1);
    // The squares have left fp32's range, in every thread alike.
    if (mean > 0x1p100f || mean < 0x1p-100f) {
      unit = mean > 1 ? 0x1p-80f : 0x1p90f;
      __syncthreads();
      mean = mean_square(unit);
    }
    const float factor = rsqrtf(mean);
    const float offset = arguments_.weight_offset + (arguments_.weight.data == nullptr ? 1 : 0);
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      runs_[i].assign([&](int j) {
        return runs_[i].value(j) * unit * factor * (weights_[i].value(j) + offset);
      });
    }
  }

  void quantize_by_row() const {
    uint32_t largest = 0;
#pragma unroll
    for (const Run<Element>& run : runs_) largest = max(largest, run.largest_finite());
    const float step = fp8_scale(__uint_as_float(block_max(largest)), common_.power_of_two);
    if (threadIdx.x == 0) store_scale(common_, blockIdx.x, 0, step);
#pragma unroll
    for (const Run<Element>& run : runs_) {
      if (run.exists()) run.template store<8>(common_, step);
    }
  }

  const RmsNormArguments& arguments_;
  const QuantizeArguments& common_;
  Run<Element> runs_[kRuns];
  Run<Weight> weights_[kRuns];
};

}  // namespace sluice::device
