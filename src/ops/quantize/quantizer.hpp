#pragma once

#include "jit/builtin.hpp"
#include "ops/quantize/kernels/arguments.cuh"
#include "runtime/cuda/submission.hpp"
#include "sluice/ops/quantize.hpp"

namespace sluice {

/// The kernels of a valid spec, in the order that they run.
std::vector<BuiltinKernel> quantize_kernels(const QuantizeSpec& spec);

/// All but the survey, for checked operands. It notes their use.
device::QuantizeArguments quantize_arguments(cuda::Submission& submission, const QuantizeSpec& spec,
                                             const TensorView& input, const MatrixView& output,
                                             const Status& status);

/// A QuantizePlan's work on CUDA.
class Quantizer {
 public:
  /// For a valid spec. If that computes a tensor's scale, this takes a workspace on the stream.
  Quantizer(const Stream& stream, const QuantizeSpec& spec);

  /// Dependent launches that note the use of their operands, and check none of them.
  void launch(cuda::Submission& submission, const TensorView& input, const MatrixView& output,
              const Status& status) const;

 private:
  QuantizeSpec spec_;
  std::vector<CUfunction> kernels_;
  TensorView survey_;
};

}  // namespace sluice
