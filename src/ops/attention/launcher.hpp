#pragma once

#include "attention/kernels/arguments.cuh"
#include "attention/schedule.hpp"
#include "runtime/cuda/submission.hpp"

namespace sluice::attention {

/// An AttentionPlan's work on CUDA.
class Launcher {
 public:
  /// For a valid spec. It takes a workspace on the stream.
  Launcher(const Stream& stream, const AttentionSpec& spec);

  /// One or two dependent launches for valid operands that are not empty. It notes their use.
  void launch(cuda::Submission& submission, const AttentionOperands& operands,
              const Status& status) const;

 private:
  [[nodiscard]] device::attention::Arguments arguments_for(const AttentionOperands& operands) const;
  void launch_one(const cuda::Submission& submission, const Launch& launch, CUfunction kernel,
                  const AttentionOperands& operands, device::attention::Arguments& arguments) const;

  AttentionSpec spec_;
  Schedule schedule_;
  std::vector<CUfunction> kernels_;
  TensorView decode_sums_;
  TensorView arrivals_;
  TensorView prefill_sums_;
  TensorView merge_slots_;
  TensorView dealer_;
};

}  // namespace sluice::attention
