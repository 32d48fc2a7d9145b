#pragma once

#include <string>

#include "sluice/core/dtype.hpp"

namespace sluice::device {

/// A specialisation of wgmma_ss or wgmma_rs, which mma.cuh declares.
struct Wgmma {
  DType operand;
  int columns;
  bool a_in_registers = false;
  bool transposes_b = false;
  int instructions = 1;  ///< They share the columns, which must then be 128-byte rows.

  /// For a kernel's source, outside any namespace.
  [[nodiscard]] std::string definition() const;
};

}  // namespace sluice::device
