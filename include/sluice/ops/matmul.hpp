#pragma once

#include <optional>

#include "sluice/runtime/stream.hpp"

namespace sluice {

namespace detail {
struct MatmulState;
}

struct MatmulSpec {
  DType input = DType::BF16;  ///< bf16, f16 or f32.
  /// f32, or by default the input's type.
  std::optional<DType> output{};
  int64_t max_batch = 1;
  int64_t max_rows = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool transpose_a = false;
  bool transpose_b = false;

  bool operator==(const MatmulSpec&) const = default;
};

/// Each is a batch of matrices, or one matrix that stands for the whole batch. Elements of a row
/// are consecutive; other strides are free, but rows on 16-byte boundaries are fastest.
struct MatmulOperands {
  /// [B, M, K], or [B, K, M] if it is transposed.
  TensorView a{};
  /// [B, K, N], or [B, N, K] if it is transposed.
  TensorView b{};
  /// [B, M, N] of the output's type. It may be the output itself. Optional.
  TensorView residual{};
  /// [B, M, N]. It overlaps neither a nor b.
  TensorView output{};
  float alpha = 1;
  float beta = 1;  ///< With 0 the residual is not read.
};

/// output = alpha * a * b + beta * residual, for strided batches of plain matrices, by cuBLASLt
/// with sums in fp32. Neither side is packed, so both may change from call to call.
class MatmulPlan : public detail::Handle<const detail::MatmulState> {
 public:
  MatmulPlan(const Stream& stream, const MatmulSpec& spec);

  /// Checks the operands and enqueues. `stream` is the plan's own, or a capturing stream of the
  /// same context.
  void execute(const Stream& stream, const MatmulOperands& operands) const;

  [[nodiscard]] const MatmulSpec& spec() const;
};

}  // namespace sluice
