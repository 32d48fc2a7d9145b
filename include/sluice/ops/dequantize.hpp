#pragma once

#include "sluice/formats/matrix.hpp"
#include "sluice/runtime/device.hpp"
#include "sluice/runtime/stream.hpp"

namespace sluice {

namespace detail {
struct DequantizeState;
}

struct DequantizeSpec {
  WeightFormat format = WeightFormat::NVFP4;
  DType output = DType::BF16;  ///< bf16, f16 or f32.

  bool operator==(const DequantizeSpec&) const = default;
};

struct DequantizeOperands {
  /// [N, K] on the stream's device, as upload() or a QuantizePlan leaves it.
  MatrixView input{};
  /// [N, K], with any row stride. It overlaps no part of the input.
  TensorView output{};
};

/// Writes the values of a matrix of any shape, with the bits that dequantize() gives.
class DequantizePlan : public detail::Handle<const detail::DequantizeState> {
 public:
  /// Checks the spec, and compiles or loads its kernel.
  DequantizePlan(const Stream& stream, const DequantizeSpec& spec);

  /// Fills the compiler's cache for that device. It needs no GPU.
  static void precompile(const DequantizeSpec& spec, const DeviceProperties& device);

  /// Checks the operands and enqueues; never allocates, compiles or waits. `stream` is the plan's
  /// own, or a capturing stream of the same context.
  void execute(const Stream& stream, const DequantizeOperands& operands) const;

  [[nodiscard]] const DequantizeSpec& spec() const;
};

}  // namespace sluice
