#pragma once

#include <optional>

#include "ops/dequantize/dequantizer.hpp"
#include "sluice/runtime/stream.hpp"

namespace sluice {

/// What the dequantiser's plan and the look-up's share: rows of a matrix as plain values, all of
/// them in order or those that ids name, on any context.
class RowReader {
 public:
  RowReader(const Stream& stream, WeightFormat format, DType output);

  static void precompile(WeightFormat format, DType output, const DeviceProperties& device);

  /// Checks all but the ids themselves, and enqueues. `operand` is the caller's name for `source`.
  void execute(const Stream& stream, const char* operand, const MatrixView& source,
               const TensorView& output, const std::optional<LookUp>& look_up = {}) const;

 private:
  Stream stream_;
  WeightFormat format_;
  DType output_;
  std::optional<Dequantizer> dequantizer_;  ///< None on the host context.
};

}  // namespace sluice
