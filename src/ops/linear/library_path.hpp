#pragma once

#include <array>

#include "matmul/cublaslt.hpp"
#include "sluice/ops/linear.hpp"

namespace sluice {

/// The products of a plan that go to cuBLASLt: those of more than `above` rows that it can do.
class LibraryPath {
 public:
  LibraryPath(const Stream& stream, const LinearSpec& spec, int64_t above);

  /// For the commonest operands.
  [[nodiscard]] bool serves(int64_t rows) const;

  /// False, with nothing enqueued, if our own kernel must do it.
  bool launch(cuda::Submission& submission, const LinearOperands& operands) const;

 private:
  lt::Multiplier multiplier_;
  int64_t above_;
  /// By whether there is a bias, and whether FP8 has a scale for each row.
  std::array<std::array<lt::AlgorithmTable, 2>, 2> tables_;
};

}  // namespace sluice
