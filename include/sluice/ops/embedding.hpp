#pragma once

#include "sluice/formats/matrix.hpp"
#include "sluice/runtime/device.hpp"
#include "sluice/runtime/status.hpp"

namespace sluice {

namespace detail {
struct EmbeddingState;
}

struct EmbeddingSpec {
  WeightFormat format = WeightFormat::BF16;  ///< The table's.
  DType output = DType::BF16;                ///< bf16, f16 or f32.
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const EmbeddingSpec&) const = default;
};

struct EmbeddingOperands {
  /// [N, K] on the stream's device, as upload() or a QuantizePlan leaves it.
  MatrixView table{};
  /// [M] of i32, u32 or i64, on the stream's device.
  TensorView ids{};
  /// [M, K], with any row stride. It overlaps no other operand.
  TensorView output{};
};

/// Row i of the output is row ids[i] of the table as dequantize() gives it, or zeros for an id of
/// -1. Any other id that is not from 0 to N - 1 gives zeros too, and is a fault.
class EmbeddingPlan : public detail::Handle<const detail::EmbeddingState> {
 public:
  /// Checks the spec, and compiles or loads its kernel.
  EmbeddingPlan(const Stream& stream, const EmbeddingSpec& spec);

  /// Fills the compiler's cache for that device. It needs no GPU.
  static void precompile(const EmbeddingSpec& spec, const DeviceProperties& device);

  /// Checks the operands and enqueues; never allocates, compiles or waits. `stream` is the plan's
  /// own, or a capturing stream of the same context.
  void execute(const Stream& stream, const EmbeddingOperands& operands) const;

  [[nodiscard]] const EmbeddingSpec& spec() const;

  /// RowIndex: that row of the output is zeros.
  [[nodiscard]] const Status& status() const;
};

}  // namespace sluice
