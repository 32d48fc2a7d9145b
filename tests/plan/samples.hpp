#pragma once

// One or two valid calls of every plan, for the tests that all plans must pass.

#include <functional>

#include "runtime/support/targets.hpp"
#include "support/host_tensors.hpp"

namespace sluice::test {

/// A plan and its operands, whatever their types.
struct Sample {
  using Operands = std::shared_ptr<void>;

  /// A copy of the struct, with the same memory.
  [[nodiscard]] Operands copy() const { return copy_of(operands.get()); }
  /// The same with copies of all that the plan may write.
  [[nodiscard]] Operands with_own_outputs(const Stream& stream) const;
  /// Visits each tensor that is set, and each part of a matrix.
  void for_each_view(const Operands& given,
                     const std::function<void(const OperandInfo&, TensorView&)>& visit) const;
  /// The bytes of all that the plan may write.
  [[nodiscard]] std::vector<uint8_t> outputs(const Stream& stream, const Operands& given) const;

  std::string plan_name;
  const std::vector<OperandInfo>* table;
  Operands operands;
  std::function<Operands(const void*)> copy_of;
  std::function<void(const Stream&, const Operands&)> execute;
  std::string description;
};

/// On a GPU they are large enough to split their work, and so to need their workspace. The fake
/// driver has no cuBLASLt.
std::vector<Sample> all_samples(const Stream& stream, Target target);

}  // namespace sluice::test
