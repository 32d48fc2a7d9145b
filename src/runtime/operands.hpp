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

/// The same, of exactly this type and shape, with its elements' alignment.
void require_tensor(const char* operand, const TensorView& view, DType dtype, const Dims& shape,
                    Device device);

/// The same for either of two types, such as i32 and u32.
void require_tensor(const char* operand, const TensorView& view, std::pair<DType, DType> dtypes,
                    const Dims& shape, Device device);

/// The two views share no element, however they interleave. Either may be left out.
void require_disjoint(const char* output_name, const TensorView& output, const char* input_name,
                      const TensorView& input);

/// The same, unless they are one matrix. They have one type and shape.
void require_same_or_disjoint(const char* output_name, const TensorView& output,
                              const char* input_name, const TensorView& input);

/// Of one of these types and of this shape, on `device`, aligned and with no gaps.
void require_contiguous(const char* operand, const TensorView& view,
                        std::initializer_list<DType> dtypes, const Dims& shape, Device device);

/// `given` is the plan's own stream, or a capturing stream of the same context, and no earlier work
/// on it is known to have met a fault.
void require_plan_stream(const Stream& own, const Stream& given);

void require_not_capturing(const char* call, const Stream& stream);

}  // namespace sluice
