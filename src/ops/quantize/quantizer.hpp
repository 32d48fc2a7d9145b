#pragma once

#include "ops/quantize/kernels/arguments.cuh"
#include "plan/launches.hpp"
#include "sluice/ops/quantize.hpp"

namespace sluice {

void validate(const QuantizeSpec& spec);

/// What the operand table cannot say of a quantised output. Messages name `operand`.
void check_quantized_output(const char* operand, const QuantizeSpec& spec,
                            const MatrixView& output);

/// With scales of zero.
MatrixView allocate_quantized(const Stream& stream, const QuantizeSpec& spec, int64_t rows);

void quantize_on_host(const QuantizeSpec& spec, const TensorView& input, const MatrixView& output,
                      device::FaultRecord* status);

/// All but the survey, for checked operands.
device::QuantizeArguments quantize_arguments(const QuantizeSpec& spec, const TensorView& input,
                                             const MatrixView& output, device::FaultRecord* faults);

/// A kernel of QuantizeArguments that calls `function` once the previous kernel has ended.
BuiltinKernel quantize_kernel(const char* name, const char* header, const char* threads,
                              const std::string& function);

/// The kernels that round rows as a valid spec says.
class Quantizer {
 public:
  Quantizer(const QuantizeSpec& spec, KernelList& kernels);

  /// Null unless it computes a scale of the whole tensor.
  device::TensorSurvey* workspace(Carver& carver) const;
  void launch(Launches& launches, const TensorView& input, const MatrixView& output) const;

 private:
  QuantizeSpec spec_;
  std::optional<KernelId> survey_;
  KernelId round_;
};

}  // namespace sluice
