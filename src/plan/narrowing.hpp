#pragma once

#include "jit/builtin.hpp"
#include "plan/carver.hpp"
#include "plan/kernels/narrow.cuh"
#include "plan/operand_table.hpp"

namespace sluice::detail {

/// What runs before and after an operation whose kernels take only 32-bit indices.
struct Narrowing {
  /// Replaces the i64 indices in `operands` with i32 ones from `room`.
  Narrowing(const OperandTable& table, void* operands, Carver& room);

  static BuiltinKernel kernel();
  /// Its grid is empty if there is nothing to do.
  static LaunchConfig config(const device::NarrowArguments& arguments);

  device::NarrowArguments before{};
  device::NarrowArguments after{.widens = true};
};

}  // namespace sluice::detail
