#pragma once

#include <optional>

#include "jit/builtin.hpp"
#include "runtime/cuda/submission.hpp"
#include "sluice/formats/matrix.hpp"

namespace sluice {

/// What a Dequantizer loads.
std::vector<BuiltinKernel> dequantize_kernels(WeightFormat format, DType output);

/// Row i of an output is row ids[i] of the source, or zeros if there is none.
struct LookUp {
  const TensorView& ids;  ///< Of 32 or 64 bits.
  const Status& status;
};

/// Writes the values of matrices of one format as bf16, f16 or f32, with the bits of dequantize().
class Dequantizer {
 public:
  Dequantizer(cuda::ContextState& context, WeightFormat format, DType output);

  /// A dependent launch that notes the use of its operands, and checks none of them. `source` is
  /// as stored_matrix() wants it, and `output` has its shape, with any row stride.
  void launch(cuda::Submission& submission, const MatrixView& source, const TensorView& output,
              const std::optional<LookUp>& look_up = {}) const;

 private:
  CUfunction kernel_;
};

}  // namespace sluice
