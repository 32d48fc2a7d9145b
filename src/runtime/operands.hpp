#pragma once

// Checks that operations share. Each names the operand, what was expected and what came.

#include "sluice/runtime/stream.hpp"

namespace sluice {

/// The alignment of each row of a tensor that feeds a product. Others need only their element's.
constexpr int64_t kInputAlignment = 16;

void require_device(const char* operand, Device actual, Device expected);
void require_writable(const char* operand, const TensorView& view);

/// A vector or matrix on `device` whose rows are consecutive elements, do not overlap, and each
/// start on a multiple of `alignment` bytes.
void require_rows(const char* operand, const TensorView& view, Device device, int64_t alignment);

/// The two views lie apart, or are separate columns of one matrix.
void require_disjoint(const char* output_name, const TensorView& output, const char* input_name,
                      const TensorView& input);

/// `given` is the plan's own stream, or a capturing stream of the same context.
void require_plan_stream(const Stream& own, const Stream& given);

void require_not_capturing(const char* call, const Stream& stream);

}  // namespace sluice
