#pragma once

// The parts of an RmsNormPlan. Specs and operands have been checked.

#include "plan/launches.hpp"
#include "sluice/ops/quantize.hpp"
#include "sluice/ops/rms_norm.hpp"

namespace sluice {

/// How a spec with a format rounds its output.
inline QuantizeSpec quantizer_of(const RmsNormSpec& spec) {
  return {.format = spec.format.value_or(WeightFormat::BF16),
          .k = spec.k,
          .max_rows = spec.max_rows,
          .input = spec.dtype,
          .span = spec.span,
          .power_of_two = spec.power_of_two,
          .scale_layout = spec.scale_layout,
          .given_scale = spec.format == WeightFormat::NVFP4 || spec.span == ScaleSpan::Tensor};
}

BuiltinKernel rms_norm_kernel(const RmsNormSpec& spec);

void launch_rms_norm(Launches& launches, KernelId kernel, const RmsNormSpec& spec,
                     const RmsNormOperands& operands);

/// In fp64, but for the rounding of the sum and of the output.
void rms_norm_reference(const RmsNormSpec& spec, const RmsNormOperands& operands,
                        device::FaultRecord* status);

}  // namespace sluice
