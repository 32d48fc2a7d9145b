#pragma once

// A block takes one row, or a few lanes take a short one. Each row is read once.

#include "device/block.cuh"
#include "device/copy.cuh"
#include "ops/quantize/kernels/quantize.cuh"
#include "ops/rms_norm/kernels/arguments.cuh"

namespace sluice::device {

/// `kFormat` is BF16 for no quantised output. `kScalesRows` is for FP8 with a scale for each row.
/// A row has `kLanes` lanes of one warp or, with 0, the whole block. Both sum in the same order.
template <class Element, class Weight, int kRuns, StoredFormat kFormat, bool kScalesRows,
          bool kSandwich, int kLanes>
class RmsNorm {
 public:
  explicit RmsNorm(const RmsNormArguments& arguments)
      : arguments_(arguments), common_(arguments.common) {}

  void run() {
    pdl_launch_dependents();
    prefetch(arguments_.weight);
    if constexpr (kSandwich) prefetch(arguments_.input_weight);
    pdl_wait();
    constexpr bool kReadsScale =
        format_has<Scaling::NV>(kFormat) || (format_has<Scaling::Row>(kFormat) && !kScalesRows);
    const float tensor_scale = kReadsScale ? *common_.tensor_scale : 1;
    if constexpr (kSandwich) {
      load_normalize_and_add();
    } else {
      load_and_add();
    }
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
  /// Registers hold a sandwich's four operands at once only for a short row.
  static constexpr bool kLoadsLate = kSandwich && kRuns > 1;

  /// 1 / rms, as two factors that each fit fp32.
  struct Scale {
    float unit;
    float factor;

    [[nodiscard]] float apply(float value) const { return value * unit * factor; }
  };

  static int row() {
    if constexpr (kLanes > 0) return blockIdx.x * (blockDim.x / kLanes) + threadIdx.x / kLanes;
    return blockIdx.x;
  }
  static int column(int run) {
    if constexpr (kLanes > 0) return threadIdx.x % kLanes * kRun;
    return (run * blockDim.x + threadIdx.x) * kRun;
  }
  static float row_sum(float value) {
    if constexpr (kLanes > 0) return sum_over_lanes<kLanes>(value);
    return block_sum<kRegionThreads>(value);
  }
  static void sync_between_sums() {
    if constexpr (kLanes == 0) __syncthreads();
  }

  /// A weight was last used a whole step ago. Asking L2 for it reads nothing, so need not wait.
  void prefetch(const PlainRows& weight) const {
    if (weight.data == nullptr || blockIdx.x > 0) return;
    constexpr int kSector = 32;
    const int bytes = common_.k * sizeof(typename Weight::Storage);
    for (int offset = threadIdx.x * kSector; offset < bytes; offset += blockDim.x * kSector) {
      prefetch_to_l2(weight.data + offset);
    }
  }

  /// Zeros for an operand that is left out.
  template <class Type>
  [[nodiscard]] Run<Type> load(const PlainRows& rows, int run) const {
    return {common_, row(), rows.data != nullptr ? column(run) : common_.k, rows.row(row())};
  }

  void load_and_add() {
    Run<Element> residuals[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      runs_[i] = Run<Element>(common_, row(), column(i));
      residuals[i] = load<Element>(arguments_.residual, i);
      weights_[i] = load<Weight>(arguments_.weight, i);
    }
    if (arguments_.residual.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      runs_[i].assign([&](int j) { return runs_[i].value(j) + residuals[i].value(j); });
    }
  }

  void load_normalize_and_add() {
    Run<Element> residuals[kRuns];
    Run<Weight> input_weights[kRuns];
    const auto load_terms = [&](int i) {
      residuals[i] = load<Element>(arguments_.residual, i);
      input_weights[i] = load<Weight>(arguments_.input_weight, i);
    };
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      runs_[i] = Run<Element>(common_, row(), column(i));
      if (kLoadsLate) continue;
      load_terms(i);
      weights_[i] = load<Weight>(arguments_.weight, i);
    }
    const Scale scale = inverse_rms();
    const float offset = offset_of(arguments_.input_weight);
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if (kLoadsLate) load_terms(i);
      runs_[i].assign([&](int j) {
        return fmaf(scale.apply(runs_[i].value(j)), input_weights[i].value(j) + offset,
                    residuals[i].value(j)) *
               arguments_.sum_scale;
      });
    }
    sync_between_sums();
  }

  void write(const PlainRows& rows) const {
    if (rows.data == nullptr) return;
#pragma unroll
    for (const Run<Element>& run : runs_) run.write(common_, rows.row(row()));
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
    return row_sum(sums[0] + sums[1]) * arguments_.inverse_k + arguments_.epsilon * unit * unit;
  }

  [[nodiscard]] Scale inverse_rms() const {
    float unit = 1;
    float mean = mean_square(1);
    // The squares have left fp32's range, in all of a row's threads alike.
    const bool is_wild = mean > 0x1p100f || mean < 0x1p-100f;
    if (kLanes > 0 ? __any_sync(kAllLanes, is_wild) : is_wild) {
      if (is_wild) unit = mean > 1 ? 0x1p-80f : 0x1p90f;
      sync_between_sums();
      const float rescaled = mean_square(unit);
      if (is_wild) mean = rescaled;
    }
    return {unit, rsqrtf(mean)};
  }

  [[nodiscard]] float offset_of(const PlainRows& weight) const {
    return arguments_.weight_offset + (weight.data == nullptr ? 1 : 0);
  }

  void normalize() {
    const Scale scale = inverse_rms();
    const float offset = offset_of(arguments_.weight);
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if (kLoadsLate) weights_[i] = load<Weight>(arguments_.weight, i);
      runs_[i].assign(
          [&](int j) { return scale.apply(runs_[i].value(j)) * (weights_[i].value(j) + offset); });
    }
  }

  void quantize_by_row() const {
    uint32_t largest = 0;
#pragma unroll
    for (const Run<Element>& run : runs_) largest = max(largest, run.largest_finite());
    largest = kLanes > 0 ? max_over_lanes<kLanes>(largest) : block_max(largest);
    const float step = fp8_scale(__uint_as_float(largest), common_.power_of_two);
    if (column(0) == 0 && runs_[0].exists()) store_scale(common_, row(), 0, step);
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
