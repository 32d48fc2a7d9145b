#pragma once

#include <vector>

#include "core/fail.hpp"
#include "sluice/sluice.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice::bench {

/// Normally distributed [rows, columns] on the stream's device. Zeros would run faster than real
/// data does.
TensorView random_activations(const Stream& stream, DType dtype, int64_t rows, int64_t columns);

/// A host matrix with scales that vary by a few binades. FP8 has a scale for each row, and INT4 a
/// scale and a zero point for each 128 columns.
MatrixView random_weight(WeightFormat format, int64_t n, int64_t k);

/// A weight format, and the inputs that it is timed with.
struct TimedFormat {
  static constexpr std::string_view kW4A8Suffix = "-a8";

  WeightFormat weights;
  bool is_w4a8 = false;

  static TimedFormat of(const WeightSpec& spec) { return {spec.format, sluice::is_w4a8(spec)}; }
  /// From a name as name() gives it.
  static TimedFormat parse(std::string_view name);
  /// Such as "nvfp4" or "nvfp4-a8".
  [[nodiscard]] std::string name() const { return concat(weights, is_w4a8 ? kW4A8Suffix : ""); }
  /// e4m3 for W4A8, the weights' own type if that is plain or FP8 with float scales, else bf16.
  [[nodiscard]] DType activation() const;
};

/// Refuses a case that needs more bytes than the device has.
void require_memory(const Stream& stream, double bytes);

/// Random inputs for a weight, quantised if it was packed for e4m3, and an output full of NaN.
LinearOperands random_operands(const Stream& stream, const PackedWeight& weight, int64_t rows);

/// Bytes of a matrix as its format stores it.
int64_t stored_bytes(const MatrixView& matrix);

/// Packed copies of a host matrix, enough to leave L2 cold. The host context gets one.
std::vector<PackedWeight> rotated_weights(const Stream& stream, const MatrixView& matrix,
                                          const PackOptions& options);

/// A copy on the stream's device.
TensorView to_device(const Stream& stream, const TensorView& view);
TensorView to_host(const Stream& stream, const TensorView& view);

/// Checks the corners of a GEMM's output and a few random patches; `weight` is from
/// random_weight(). Returns the patch with the worst error.
LinearError check_samples(const Stream& stream, const LinearOperands& operands,
                          const MatrixView& weight);

}  // namespace sluice::bench
