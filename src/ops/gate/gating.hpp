#pragma once

// What the plans that apply a gate outside a GEMM share.

#include <span>

#include "jit/builtin.hpp"
#include "sluice/ops/linear.hpp"

namespace sluice {

/// A gate function or none, and where its two values lie in a row.
struct RowGate {
  std::optional<Gate> gate;
  bool interleaved;

  void check() const;
  [[nodiscard]] Gating gating() const;
  /// How many values make one output.
  [[nodiscard]] int64_t inputs() const { return gating() == Gating::None ? 1 : 2; }
  [[nodiscard]] float limit() const { return gate.value_or(Gate{}).limit; }
  /// A device::GateOf, for a kernel's source.
  [[nodiscard]] std::string device_type() const;
  /// That which applies it alone.
  [[nodiscard]] BuiltinKernel kernel(DType dtype) const;
  /// The outputs of one row, in fp64.
  [[nodiscard]] std::vector<double> apply(std::span<const double> row) const;
};

}  // namespace sluice
