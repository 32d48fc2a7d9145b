#pragma once

// What all plans with a quantised output share on the host.

#include "device/faults.cuh"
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

}  // namespace sluice
