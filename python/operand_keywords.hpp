#pragma once

#include "bindings.hpp"
#include "sluice/ops/plan.hpp"

namespace sluice::python {

/// The keywords of a plan's `execute`, from its operand table.
class OperandKeywords {
 public:
  /// The first `positional` rows are not keywords: `parameters` stands for them in the signature.
  OperandKeywords(std::span<const OperandInfo> table, const void* blank_operands, size_t positional,
                  const std::string& parameters);

  void fill(void* operands, const nb::kwargs& keywords, const Stream& stream) const;

  std::string signature;
  std::string help;

 private:
  std::span<const OperandInfo> rows_;
  std::vector<nb::handle> names_;  ///< Interned, and never freed.
  uint64_t required_ = 0;
};

}  // namespace sluice::python
